"""JAX's hosts and devices: joining them, laying them out, and which host feeds which. A rank is a host."""

import logging
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from datakit.errors import DatakitError, UsageError
from datakit.trainers.ranks import Ranks, process_peak_memory
from datakit.wording import first_line

if TYPE_CHECKING:
    from datakit.trainers.tpu import Settings

log = logging.getLogger(__name__)

ROWS = ("dp", "fsdp")  # The axes along which devices hold different rows.


def open_mesh(settings: "Settings") -> Mesh:
    """Call this before anything else asks JAX for a device."""
    from easydel import EasyDeLBaseConfig  # Reading a checkpoint's weights does without this slow import.

    if settings.multi_host and not jax.distributed.is_initialized():
        _join_hosts()
    try:
        devices = jax.device_count()
    except RuntimeError as error:
        raise DatakitError(
            f"JAX cannot open its devices ({first_line(error)}). Stop any other program that holds them, or set "
            "JAX_PLATFORMS=cpu to train on the CPU."
        ) from None
    if jax.process_count() > 1 and not settings.multi_host:
        raise UsageError(f"These devices belong to {jax.process_count()} hosts. Add --multi-host on each of them.")
    shape = settings.mesh_shape(devices)
    try:
        return EasyDeLBaseConfig.create_mesh((shape["dp"], shape["fsdp"], 1, shape["tp"], 1))
    except (ValueError, NotImplementedError, AssertionError) as error:
        raise UsageError(
            f"--mesh {settings.mesh} cannot be laid over these hosts ({first_line(error)}). Choose other sizes."
        ) from None


def host_ranks(mesh: Mesh) -> Ranks:
    shape = ",".join(f"{axis}={mesh.shape[axis]}" for axis in (*ROWS, "tp"))
    ranks = Ranks(f"{jax.devices()[0].device_kind} x {mesh.size} ({shape})", jax.process_index(), jax.process_count())
    ranks.data_rank, ranks.data_size = _host_slice(mesh)
    ranks.devices = mesh.size
    ranks.peak_memory = _peak_memory
    if ranks.world_size > 1:
        ranks.sum = _sum_over_hosts
    ranks.leave = ranks.barrier  # JAX ends all hosts if one is late to leave, and the first may still be uploading.
    return ranks


def local_copies(mesh: Mesh, ranks: Ranks) -> int:
    """How many ways this host's rows are divided: among its devices, with a tensor-parallel group as one."""
    return math.prod(mesh.shape[axis] for axis in ROWS) // ranks.data_size


def micro_batch_shape(settings: "Settings", ranks: Ranks, copies: int) -> tuple[int, int]:
    """The fewest micro-batches that --micro-batch-size allows, and then the fewest of this host's rows in each."""
    rows = settings.global_batch_size // ranks.data_size
    count = math.ceil(rows / (settings.micro_batch_size * copies))
    size = math.ceil(rows / (count * copies)) * copies
    idle = (count * size - rows) * ranks.data_size
    if idle:
        log.warning(
            f"Each step is filled up with {idle} untrained rows. To waste none, make --global-batch-size a "
            f"multiple of {size * ranks.data_size}."
        )
    return count, size


def _sum_over_hosts(values: Sequence[float]) -> list[float]:
    bits = np.array(values, np.float64).view(np.uint32)  # JAX would round float64 to float32.
    by_host = np.array(multihost_utils.process_allgather(bits)).view(np.float64)
    return list(by_host.sum(0).tolist())


def _peak_memory() -> int:
    peaks = [(device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in jax.local_devices()]
    return max(peaks) or process_peak_memory()


def _host_slice(mesh: Mesh) -> tuple[int, int]:
    """Which slice of a batch this host reads, and of how many. Hosts that share a tensor-parallel group read alike."""
    first_group_of_host: dict[int, int] = {}
    for number, group in enumerate(mesh.devices.reshape(-1, mesh.shape["tp"])):
        for device in group:
            first_group_of_host.setdefault(device.process_index, number)
    slices = sorted(set(first_group_of_host.values()))
    return slices.index(first_group_of_host[jax.process_index()]), len(slices)


def _join_hosts() -> None:
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM, on which the loop saves.
    try:
        count = _number_from_environment("WORLD_SIZE")
        index = _number_from_environment("RANK")
        # The time limit is how long a host that has failed waits for the others before it takes them down.
        jax.distributed.initialize(num_processes=count, process_id=index, shutdown_timeout_seconds=60)
    except (ValueError, IndexError, RuntimeError) as error:
        raise DatakitError(
            f"--multi-host: cannot join the other hosts ({first_line(error)}). Outside Cloud TPU and Slurm, set "
            "JAX_COORDINATOR_ADDRESS (the first host's HOST:PORT), WORLD_SIZE and RANK."
        ) from None


def _number_from_environment(name: str) -> int | None:
    return int(os.environ[name]) if name in os.environ else None
