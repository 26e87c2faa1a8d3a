"""A tensor-parallel rank's share of a new or pretrained Llama, drawn or read without ever holding the whole."""

import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from datakit.errors import DatakitError
from datakit.trainers.model import skeleton
from datakit.trainers.neuron.llama import EMBEDDING, HEAD, Box, own_box
from datakit.trainers.plan import ModelPlan, find_file, read_json_of
from datakit.wording import first_line

_TILE = 256


def initial_weights(plan: ModelPlan, seed: int, rank: int, size: int) -> Iterator[tuple[str, Tensor]]:
    """Each weight's name and this rank's share of it, in fp32. An output layer that is tied is left out."""
    stored = _open_pretrained(plan) if plan.weights else None
    for name, weight in skeleton(plan.config, plan.vocab_size).named_parameters():
        box = own_box(name, weight.shape, rank, size)
        if stored is None:
            yield name, _random(name, box, seed, plan.config.initializer_range)
        elif name in (EMBEDDING, HEAD):
            yield name, _embeddings(stored[name], box[0], plan)
        else:
            yield name, stored[name][_slices(box)].to(torch.float32, copy=True).contiguous()


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(indices.start, indices.stop) for indices in box)


def _random(name: str, box: Box, seed: int, deviation: float) -> Tensor:
    """Distributed as transformers draws them. Each tile has its own generator, so the ranks' number has no effect."""
    if len(box) == 1:
        return torch.full([len(box[0])], 1.0 if name.endswith("norm.weight") else 0.0)
    tops, lefts = (range(indices.start // _TILE * _TILE, indices.stop, _TILE) for indices in box)
    tiles = np.empty((len(tops), _TILE, len(lefts), _TILE), np.float32)
    for (row, top), (column, left) in itertools.product(enumerate(tops), enumerate(lefts)):
        generator = np.random.default_rng([seed, zlib.crc32(name.encode()), top, left])
        tiles[row, :, column] = generator.standard_normal((_TILE, _TILE), np.float32)
    values = torch.from_numpy(tiles).view(len(tops) * _TILE, -1)
    rows, columns = box
    return values.narrow(0, rows.start % _TILE, len(rows)).narrow(1, columns.start % _TILE, len(columns)) * deviation


def _embeddings(table: Any, rows: range, plan: ModelPlan) -> Tensor:
    """The rows of added sentinels, whether spare or new, start from the mean of the rows before the first of them."""
    stored_rows = plan.config.vocab_size
    values = torch.zeros(len(rows), plan.config.hidden_size)
    known = range(stored_rows)[rows.start : rows.stop]
    if known:
        values[: len(known)] = table[known.start : known.stop]
    sentinels = [*plan.spare_ids, *range(stored_rows, plan.vocab_size)]
    places = [rows.index(sentinel) for sentinel in sentinels if sentinel in rows]
    if places:
        first = sentinels[0]
        sums = (table[start : min(start + _TILE, first)].float().sum(0) for start in range(0, first, _TILE))
        values[places] = sum(sums) / first
    return values


def _open_pretrained(plan: ModelPlan) -> dict[str, Any]:
    """Its weights by name, mapped from their files. Slicing one reads that part."""
    model = str(plan.weights)
    stored: dict[str, Any] = {}
    try:
        for path in _weight_files(model):
            if path.endswith(".safetensors"):
                file = safe_open(path, "pt")
                stored |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            else:
                stored |= torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception as error:  # safetensors, the unpickler and the hub client all have errors of their own.
        raise DatakitError(
            f"--model {model}: cannot read its weights ({first_line(error)}). Add --from-scratch if it has none."
        ) from None
    if plan.config.tie_word_embeddings and HEAD in stored:
        stored.setdefault(EMBEDDING, stored[HEAD])
    for name, weight in skeleton(plan.config).named_parameters():
        found = _shape(stored[name]) if name in stored else "none"
        if found != tuple(weight.shape):
            raise DatakitError(
                f"--model {model}: its config asks for {name} of shape {tuple(weight.shape)}, and its weights have "
                f"{found}. Make the two agree, or add --from-scratch."
            )
    return stored


def _shape(weight: Any) -> tuple[int, ...]:
    return tuple(weight.shape if isinstance(weight, Tensor) else weight.get_shape())


def _weight_files(model: str) -> list[str]:
    for name in "model.safetensors", "pytorch_model.bin":
        index = read_json_of(model, f"{name}.index.json")
        paths = [find_file(model, file) for file in sorted(set(index["weight_map"].values()) if index else [name])]
        if all(paths):
            return [str(path) for path in paths]
    raise FileNotFoundError("model.safetensors, or a file that its index names, is missing")
