"""Training flags that suit the device and the model, and whether the model fits. It reads the config, no weights."""

import contextlib
import math
import os
from pathlib import Path
from typing import NamedTuple

import torch

from datakit.adapting.folder import AdaptFolder
from datakit.adapting.request import Flags, Request
from datakit.errors import DatakitError, UsageError
from datakit.settings import build
from datakit.trainers.core.blueprint import Blueprint
from datakit.trainers.core.configs import load_config, max_positions
from datakit.trainers.pytorch.ddp import DdpBackend
from datakit.trainers.pytorch.settings import DdpSettings


class _Shape(NamedTuple):
    seq_len: int
    rows: int  # In a step.


# A CPU gets through so few tokens that only short rows and small batches give it enough steps.
_ON_CPU = _Shape(seq_len=128, rows=4)
_ON_GPU = _Shape(seq_len=2048, rows=16)  # The usual values. The GPU path has not been run.

_LARGE_MODEL = 1e9  # Parameters.
_RATE_OF_LARGE = 2e-4
_RATE_OF_SMALL = 1e-3
_USABLE_MEMORY = 0.85  # The estimate leaves out the program itself and the allocator's waste.
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")

# Rough speeds, only for planning: the clock ends the training, whatever they say.
_FLOPS_PER_PARAMETER = 4  # For each token, with frozen weights.
_CORE_FLOPS = 6e10  # From SmolLM2-135M, at 110 tokens a second on one core.
_UNKNOWN_GPU_FLOPS = 1e14
_GPU_UTILISATION = 0.3


class Fit(NamedTuple):
    device: str
    parameters: int
    seq_len: int
    train: Flags  # All flags of the trainer, but for when it validates and saves.
    needed_bytes: float
    memory_bytes: int
    tokens_per_second: float


def fit_to_device(request: Request, folder: AdaptFolder) -> Fit:
    """Refuses a model that does not fit even one row at a time, with its activations recomputed."""
    on_gpu = torch.cuda.is_available()
    shape = _ON_GPU if on_gpu else _ON_CPU
    config = load_config(request.model, request.train.get("model_config", ()))
    seq_len = _seq_len(request, shape.seq_len, max_positions(config))
    flags: Flags = {"data": (folder.data,), "model": request.model, "out": folder.path}
    flags |= {"precision": _precision(on_gpu), "global_batch_size": shape.rows} | request.train

    # The rate follows from the model's size, which the back end is about to count.
    backend = DdpBackend(build(DdpSettings, {"lr": _RATE_OF_SMALL} | flags))
    backend.check(Blueprint(request.model, config, config.get_text_config().vocab_size, seq_len))
    parameters = backend.size.parameters
    flags.setdefault("lr", _RATE_OF_LARGE if parameters > _LARGE_MODEL else _RATE_OF_SMALL)

    memory = _memory(backend.device)
    for choice in _fastest_first(flags["global_batch_size"]):
        chosen = choice | flags
        needed = _needed_bytes(backend, chosen, seq_len)
        if needed <= _USABLE_MEMORY * memory:
            speed = _flops(backend) / (_FLOPS_PER_PARAMETER * parameters)
            return Fit(backend.device_name, parameters, seq_len, chosen, needed, memory, speed)
    raise DatakitError(
        f"{request.model} does not fit: training it needs about {needed / 1e9:,.1f} GB, and {backend.device_name} has "
        f"{_USABLE_MEMORY * memory / 1e9:,.1f} GB to spare. Choose a smaller --model, or a lower --seq-len."
    )


def _seq_len(request: Request, default: int, positions: int | None) -> int:
    seq_len: int = request.infill.get("seq_len") or min(default, positions or default)
    if positions and seq_len > positions:
        raise UsageError(f"{request.model} has {positions} positions, fewer than --seq-len {seq_len}. Lower it.")
    return seq_len


def _precision(on_gpu: bool) -> str:
    if not on_gpu:
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def _fastest_first(rows: int) -> list[Flags]:
    sizes = [size for size in range(rows, 0, -1) if rows % size == 0]
    return [
        {"micro_batch_size": size, "activation_checkpointing": recomputes}
        for recomputes in (False, True)
        for size in sizes
    ]


def _needed_bytes(backend: DdpBackend, flags: Flags, seq_len: int) -> float:
    tokens = min(flags["micro_batch_size"], flags["global_batch_size"]) * seq_len
    recomputes = flags["activation_checkpointing"]
    activations = backend.size.activations(tokens, backend.dtype.itemsize, recomputes, backend.may_fuse_head)
    return math.fsum([*backend.state_memory(), activations])


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        return int(free)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # Without a limit, the file is missing or says "max".
        memory = min(memory, int(_CONTAINER_LIMIT.read_text()))
    return memory


def _flops(backend: DdpBackend) -> float:
    if backend.device.type == "cpu":
        return float(_CORE_FLOPS * torch.get_num_threads())
    return _GPU_UTILISATION * (backend.peak_flops or _UNKNOWN_GPU_FLOPS)
