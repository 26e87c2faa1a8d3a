"""Weights and optimizer state on disk: in a checkpoint, and as a transformers model.

`ddp` and `trainium` write a torch.distributed.checkpoint into `shards/`, which loads on any number of ranks, however
they split the model. A weight's key is `model/NAME`, and each part of its optimizer state has a key such as
`exp_avg/NAME`. With LoRA only the trained weights are there. Two earlier formats are still read.
"""

import contextlib
import functools
import json
import os
import shutil
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors import safe_open
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from datakit import storage
from datakit.errors import DatakitError, require
from datakit.trainers import checkpoint
from datakit.trainers.model import gather, is_out_of_memory, towers, vocabulary_weights
from datakit.trainers.plan import ModelPlan, load_config, trained_sentinel_ids
from datakit.trainers.ranks import Ranks
from datakit.trainers.run_folder import ADAPTER
from datakit.wording import first_line

Tensors = dict[str, Tensor]

_WEIGHT = "model"
_SHARDS = "shards"
_SCALER = "scaler.json"


@contextlib.contextmanager
def reading(folder: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged file can raise nearly anything.
        if isinstance(error, DatakitError) or is_out_of_memory(error):
            raise
        raise DatakitError(
            f"{folder}: cannot be loaded ({first_line(error)}). Leave out any --model-config that changes a shape. If "
            "the checkpoint is damaged, remove it to go on from the one before."
        ) from None


def save_checkpoint(folder: str, model: Any, optimizer: Any, scaler: Any, ranks: Ranks) -> None:
    state = {f"{_WEIGHT}/{name}": weight.detach() for name, weight in _saved_weights(model).items()}
    for name, parameter in model.named_parameters():
        state |= {f"{kind}/{name}": value for kind, value in optimizer.state.get(parameter, {}).items()}
    with _calling_dcp():
        path = os.path.join(folder, _SHARDS)
        dcp.save(state, checkpoint_id=path, process_group=ranks.hosts, no_dist=ranks.hosts is None)
    if ranks.rank == 0:
        storage.write_json(os.path.join(folder, _SCALER), scaler.state_dict())


@torch.no_grad()
def load_checkpoint(folder: str, model: Any, optimizer: Any, scaler: Any) -> None:
    """Fill the weights and the state of any optimizer. Its settings, such as the learning rate, stay this run's own.

    If the data has brought new sentinels, some weights have gained rows. Those start with an optimizer state of zero.
    """
    with reading(folder):
        saved = SavedTensors(folder, _first_release_names(model))
        weights = _saved_weights(model)
        saved_rows = _place_saved_rows(folder, model, saved)
        targets = {f"{_WEIGHT}/{name}": weight.detach() for name, weight in weights.items()}
        targets |= _empty_optimizer_state(saved, weights, optimizer)
        unchanged = {}
        for key, target in targets.items():
            name = key.partition("/")[2]
            if saved_rows.get(name) == []:  # All its rows are new.
                continue
            if key not in saved.shapes:
                raise ValueError(f"it lacks the weight {name}")
            if target is None or target.shape == saved.shapes[key]:
                unchanged[key] = target
            elif name in saved_rows:
                grown = gather(target)
                grown[saved_rows[name]] = saved.read(key).to(grown)
                _fill(target, grown)
            else:
                raise ValueError(f"its {name} has the shape {list(saved.shapes[key])}, not {list(target.shape)}")
        saved.read_into(unchanged)
        for key, value in (targets | unchanged).items():
            kind, _, name = key.partition("/")
            if kind != _WEIGHT:
                optimizer.state[weights[name]][kind] = value
        scaler.load_state_dict(saved.scaler)


def _saved_weights(model: Any) -> Tensors:
    """Tied weights appear once."""
    if hasattr(model, "peft_config"):
        return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    first_names: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(tensor, name)
    return {name: tensor for tensor, name in first_names.items()}


def _empty_optimizer_state(saved: "SavedTensors", weights: Tensors, optimizer: Any) -> dict[str, Any]:
    """A place for each saved part of it. What has the shape of its weight is sharded as the weight is."""
    state: dict[str, Any] = {}
    for key, shape in saved.shapes.items():
        kind, _, name = key.partition("/")
        if kind == _WEIGHT or name not in weights or not weights[name].requires_grad:
            continue
        if shape is None:  # Not a tensor.
            state[key] = None
        elif shape == saved.shapes[f"{_WEIGHT}/{name}"]:
            state[key] = torch.zeros_like(weights[name])
        else:
            stays_on_cpu = kind == "step" and not optimizer.defaults.get("fused")
            state[key] = torch.zeros(shape, device="cpu" if stays_on_cpu else weights[name].device)
    return state


def _place_saved_rows(folder: str, model: Any, saved: "SavedTensors") -> dict[str, list[int]]:
    """For each weight that may have gained rows, where its saved rows belong."""
    if hasattr(model, "peft_config"):
        ids = getattr(model.get_input_embeddings(), "sentinel_ids", torch.empty(0)).tolist()
        places = [ids.index(number) for number in trained_sentinel_ids(folder)]
        return {name: places for name, _ in model.named_parameters() if "trainable_tokens" in name}
    rows = {}
    tables = vocabulary_weights(model)
    for name, table in model.named_parameters():
        key = f"{_WEIGHT}/{name}"
        if table in tables and saved.shapes[key][0] < len(table):
            _fill(table, saved.read(key).mean(0).expand(table.shape))  # The new rows start from the mean.
            rows[name] = list(range(saved.shapes[key][0]))
    return rows


def _fill(target: Tensor, whole: Tensor) -> None:
    if isinstance(target, DTensor):
        whole = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(whole)


@contextlib.contextmanager
def _calling_dcp() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except dcp.CheckpointException as error:  # It wraps the ranks' errors, and is no `Exception`.
            cause, _traceback = next(iter(error.failures.values()))
            raise cause from None


class SavedTensors:
    """A checkpoint's tensors, read when they are asked for. `shapes` has a key for each."""

    def __init__(self, folder: str, first_release_names: Sequence[str] = ()) -> None:
        self.shapes: dict[str, Any] = {}
        self._shards = os.path.join(folder, _SHARDS)
        self._readers: dict[str, Callable[[], Tensor]] = {}  # Only for the earlier formats.
        if os.path.exists(os.path.join(folder, "training.pt")):
            self._open_single_file(os.path.join(folder, "training.pt"), first_release_names)
        elif os.path.exists(os.path.join(folder, "optimizer.json")):
            self._open_rank_files(folder)
        else:
            entries = dcp.FileSystemReader(self._shards).read_metadata().state_dict_metadata
            self.shapes = {key: getattr(entry, "size", None) for key, entry in entries.items()}
            self.scaler = storage.read_json(os.path.join(folder, _SCALER))

    def read(self, key: str) -> Tensor:
        """A whole tensor, on the CPU."""
        tensor = torch.empty(self.shapes[key])
        self.read_into({key: tensor})
        return tensor

    def read_into(self, targets: Tensors) -> None:
        """Fill tensors of the saved shapes. For a sharded one, only this rank's part is read."""
        if self._readers:
            for key, target in targets.items():
                _fill(target, self._readers[key]())
            return
        with _calling_dcp():
            dcp.load(targets, checkpoint_id=self._shards, no_dist=True)

    def _add(self, key: str, tensor: Tensor) -> None:
        self.shapes[key] = tensor.shape
        self._readers[key] = lambda: tensor

    def _open_single_file(self, path: str, first_release_names: Sequence[str]) -> None:
        """`ddp` of datakit 0.1. `moments` is Adam's state by the number of its weight."""
        state = torch.load(path, "cpu", weights_only=True, mmap=True)
        self.scaler = state["scaler"]
        for name, weight in state["model"].items():
            self._add(f"{_WEIGHT}/{name}", weight)
        for number, name in enumerate(state.get("names", first_release_names)):
            for kind, tensor in state["moments"].get(number, {}).items():
                self._add(f"{kind}/{name}", tensor)

    def _open_rank_files(self, folder: str) -> None:
        """`trainium` of datakit 0.1. Each rank's file has blocks of tensors, and says where their corners lie."""
        about = storage.read_json(os.path.join(folder, "optimizer.json"))
        self.scaler = about["scaler"]
        blocks = defaultdict(list)
        for rank in range(about["ranks"]):
            file = safe_open(os.path.join(folder, f"rank-{rank:05d}.safetensors"), "pt")
            for name, corner in json.loads(file.metadata()["corners"]).items():
                lazy = file.get_slice(name)
                place = tuple(slice(start, start + size) for start, size in zip(corner, lazy.get_shape(), strict=True))
                blocks[name].append((place, lazy))
        for name, parts in blocks.items():
            weight, _, kind = name.rpartition(".")
            key = f"{kind}/{weight}" if kind.startswith("exp_avg") else f"{_WEIGHT}/{name}"
            sides = zip(*(place for place, _ in parts), strict=True)
            self.shapes[key] = torch.Size(max(each.stop for each in side) for side in sides)
            self._readers[key] = functools.partial(_join_blocks, self.shapes[key], parts)
            if kind == "exp_avg":
                self._add(f"step/{weight}", torch.tensor(about["updates"]))


def _join_blocks(shape: torch.Size, blocks: list[tuple[Any, Any]]) -> Tensor:
    whole = torch.empty(shape)
    for place, lazy in blocks:
        whole[place] = lazy[:]
    return whole


def _first_release_names(model: Any) -> list[str]:
    """The first release did not save the names of the optimizer's weights. They were these, matrices first."""
    in_towers = {parameter for tower in towers(model) for parameter in tower.parameters()}
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad or p in in_towers}
    return sorted(trained, key=lambda name: trained[name].ndim <= 1)


def check_same_embeddings(folder: str, plan: ModelPlan) -> None:
    """For the trainers whose checkpoints cannot be loaded into a model with more embeddings."""
    saved = load_config(folder).get_text_config().vocab_size if checkpoint.has_config(folder) else None
    if saved and saved < plan.vocab_size:
        raise DatakitError(
            f"{folder}: has {saved:,} embeddings, and the data's new sentinels need {plan.vocab_size:,}. "
            "Name it as --model, which grows them and starts a new optimizer."
        )


def open_as_model(folder: str, config: Any, dtype: Any = torch.float32) -> Any:
    """Any trainer's checkpoint as a transformers model on the CPU, with LoRA merged. One process can read any."""
    transformers.logging.disable_progress_bar()
    with reading(folder):
        model, report = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
            None, config=config, state_dict=_read_weights(folder, config), dtype=dtype, output_loading_info=True
        )
        if report["missing_keys"]:  # transformers would go on with random values for them.
            raise ValueError(f"it lacks the weight {min(report['missing_keys'])}")
    return model


def _read_weights(folder: str, config: Any) -> Tensors:
    settings = checkpoint.read_state(folder).settings
    if settings["trainer"] == "zero":
        require("deepspeed", "zero")
        from datakit.trainers import deepspeed_engine

        return deepspeed_engine.read_weights(folder)
    if settings["trainer"] == "tpu":
        require("orbax.checkpoint", "tpu")
        from datakit.trainers.jax import arrays

        return arrays.read_weights(folder)
    if settings.get("backend") == "nxd":
        raise DatakitError(
            f"{folder}: is in the format of neuronx-distributed, which only its own ranks can read. "
            "Name the run's OUT/final, or go on from it with --from-checkpoint."
        )
    if settings.get("lora_rank"):
        require("peft", "ddp")
        from datakit.trainers.lora import merged_model

        return merged_model(os.path.join(folder, ADAPTER), config).state_dict()
    saved = SavedTensors(folder)
    tensors = {key: torch.empty(shape) for key, shape in saved.shapes.items() if key.startswith(f"{_WEIGHT}/")}
    saved.read_into(tensors)
    return {key.removeprefix(f"{_WEIGHT}/"): tensor for key, tensor in tensors.items()}


def write_as_model(source: str, folder: str) -> None:
    """Turn a checkpoint into a folder for `from_pretrained`, with its tokenizer, generation config and history."""
    open_as_model(source, load_config(source)).save_pretrained(folder)
    for path in Path(source).iterdir():
        if path.name.startswith(("tokeniz", "generation_config", "training_stages")):
            shutil.copyfile(path, os.path.join(folder, path.name))


def save_model(folder: str, model: Any, dtype: torch.dtype, ranks: Ranks, whole: Callable[..., Any] = gather) -> None:
    """Write a transformers model. The weights pass through the devices one at a time, and meet in rank 0's memory.

    `whole` gathers a weight from the ranks.
    """
    weights = {}
    for name, tensor in _saved_weights(model).items():
        gathered = whole(tensor)
        if ranks.rank == 0:
            weights[name] = gathered.to("cpu", dtype if isinstance(tensor, torch.nn.Parameter) else tensor.dtype)
    if ranks.rank == 0:
        write_model(folder, model, weights, dtype)


def write_model(folder: str, model: Any, weights: Tensors, dtype: torch.dtype) -> None:
    """Write `weights` with the config of `model`, whose own weights are not read."""
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder, state_dict=weights)
    model.config.dtype = dtype  # It has noted the type of its own weights.
    model.config.save_pretrained(folder)
