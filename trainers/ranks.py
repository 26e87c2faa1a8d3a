"""The processes of a run, which are called ranks: the device of each, and the little that they tell each other."""

import datetime
import os
import re
import resource
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from datakit.errors import DatakitError
from datakit.trainers.settings import Precision
from datakit.wording import first_line

T = TypeVar("T")

_PATIENCE = datetime.timedelta(hours=2)  # For a rank that downloads, compiles or saves.
_SECONDS_TO_PRINT_AN_ERROR = 5
# The makers' dense TFLOPS in half precision, for one device. The first name that matches counts.
_PEAK_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H[12]00 NVL": 835,
    "H100 PCIe": 756,
    "H100|G?H200": 989,
    "A100": 312,
    "A10|V100": 125,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "T4": 65,
    "RTX 4090": 165,
    "RTX 3090": 71,
    "MI300X": 1307,
    "TPU v4": 275,
    "TPU v5( lite|e)": 197,
    "TPU v5p?": 459,
    "TPU v6( lite|e)": 918,
}


def process_peak_memory() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024  # Linux counts kibibytes.


@dataclass
class Ranks:
    """This process among the others. Ranks with the same `data_rank` share one model, and read the same rows."""

    device_name: str
    rank: int = 0
    world_size: int = 1
    data_rank: int = 0
    data_size: int = 1
    devices: int = 1  # Of all ranks together.
    # Each value summed over all ranks. It is also where the others wait while rank 0 saves, maybe for hours.
    sum: Callable[[Sequence[float]], list[float]] = list
    peak_memory: Callable[[], int] = process_peak_memory
    hosts: Any = None  # With torch, a process group of the ranks' CPUs.
    leave: Callable[[], object] = lambda: None

    def barrier(self) -> None:
        self.sum([0])

    def sum_over_data(self, *values: float) -> list[float]:
        """Sums in which the ranks that read the same rows count as one."""
        copies = self.world_size // self.data_size
        return [total / copies for total in self.sum([float(value) for value in values])]

    def on_first(self, action: Callable[[], T]) -> T | None:
        """Act on rank 0 while the others wait, and get None. If it fails there, they all stop."""
        if self.rank != 0:
            (failed,) = self.sum([0])
            if failed:
                time.sleep(_SECONDS_TO_PRINT_AN_ERROR)  # A launcher kills rank 0 as soon as another rank exits.
                raise SystemExit(1)
            return None
        try:
            result = action()
        except Exception:
            self.sum([1])
            raise
        self.sum([0])
        return result


def local_device() -> torch.device:
    """This rank's GPU, made the current one, or else the CPU."""
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true":
        return torch.device("cpu")
    if device.type == "mps":  # A Mac has one GPU, and no way to choose.
        return device
    device = torch.device(device.type, int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count())
    torch.accelerator.set_device_index(device)
    return device


def best_precision(device: torch.device) -> Precision:
    """bf16 wherever the hardware computes in it, and fp16 on older GPUs with tensor cores."""
    if device.type != "cuda":
        return "bf16" if device.type in ("neuron", "xla") else "fp32"
    major, _minor = torch.cuda.get_device_capability(device)
    if major >= 8:  # Ampere and later, and AMD's GPUs.
        return "bf16"
    return "fp16" if major == 7 else "fp32"


def device_name(device: torch.device) -> str:
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type


def peak_flops(name: str) -> float | None:
    """Of one device in half precision. None for a device that is not in the table, or is only a part of one."""
    if re.search("MIG|Laptop", name):
        return None
    for pattern, tflops in _PEAK_TFLOPS.items():
        if re.search(rf"\b({pattern})\b", name):
            return tflops * 1e12
    return None


def join_ranks(device: torch.device, backend: str | None = None, needs_group: bool = True) -> Ranks:
    """Start torch's process group, unless the caller has. A process that no launcher started is the only rank."""
    ranks = Ranks(device_name(device))
    ranks.peak_memory = getattr(getattr(torch, device.type, None), "max_memory_allocated", process_peak_memory)
    is_launched = "RANK" in os.environ
    if not (needs_group or is_launched or dist.is_initialized()):
        return ranks

    starts_here = not dist.is_initialized()
    try:
        if starts_here:
            alone = {} if is_launched else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
            dist.init_process_group(backend or dist.get_default_backend_for_device(device), **alone)
        # Counts and barriers stay off the devices, whose collectives give up on a long wait.
        ranks.hosts = dist.new_group(backend="gloo", timeout=_PATIENCE)
    except (RuntimeError, ValueError) as error:
        raise DatakitError(
            f"The ranks cannot reach each other ({first_line(error)}). Check MASTER_ADDR and MASTER_PORT. On several "
            "nodes, set GLOO_SOCKET_IFNAME to the network interface that joins them, such as eth0."
        ) from None

    def sum_over_hosts(values: Sequence[float]) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(totals, group=ranks.hosts)
        return list(totals.tolist())

    ranks.rank = ranks.data_rank = dist.get_rank()
    ranks.world_size = ranks.data_size = ranks.devices = dist.get_world_size()
    ranks.sum = sum_over_hosts
    ranks.leave = lambda: dist.destroy_process_group(None if starts_here else ranks.hosts)  # None is all groups.
    return ranks
