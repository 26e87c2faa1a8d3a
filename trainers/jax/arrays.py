"""Arrays on their way to the devices and to disk. A checkpoint is in Orbax's format."""

import os
from typing import Any

import jax
import numpy as np
import torch
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint import AsyncOptions, PyTreeCheckpointer, RestoreArgs, StandardCheckpointer, args

from datakit.loading.rows import Batch
from datakit.trainers.data import fixed_shape
from datakit.trainers.jax.devices import ROWS
from datakit.trainers.weights import Tensors, reading, write_model

_SAVE_TIMEOUT_SECONDS = 6 * 3600  # A large model on a shared disk can outlast Orbax's own limit.


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def place_weights(torch_model: Any, mesh: Mesh) -> dict[str, jax.Array]:
    def place(name: str, values: np.ndarray) -> jax.Array:
        sharding = _weight_sharding(name, values.shape, mesh)
        return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index].copy())

    return {name: place(name, weight.detach().numpy()) for name, weight in torch_model.named_parameters()}


def _weight_sharding(name: str, shape: tuple[int, ...], mesh: Mesh) -> NamedSharding:
    """A matrix is [outputs, inputs]. `tp` cuts the side of the heads, the MLP or the vocabulary; `fsdp` the other."""
    if len(shape) < 2:
        return replicated(mesh)
    axes = ("fsdp", "tp") if name.endswith(("o_proj.weight", "down_proj.weight")) else ("tp", "fsdp")
    fitting = [None if size % mesh.shape[axis] else axis for size, axis in zip(shape, axes, strict=True)]
    return NamedSharding(mesh, PartitionSpec(*fitting))


def on_all_devices(state: Any, mesh: Mesh) -> Any:
    """An optimizer makes its counters on one device."""
    return jax.tree.map(lambda leaf: leaf if leaf.ndim else jax.device_put(np.asarray(leaf), replicated(mesh)), state)


def place_rows(batch: Batch, mesh: Mesh, *shape: int) -> dict[str, jax.Array]:
    """This host's rows, filled up to `shape` with untrained ones, as its share of arrays that span all hosts."""
    local = {name: array.astype(np.int32) for name, array in fixed_shape(batch, *shape).items()}
    unsplit = [None for _ in shape[:-1]]
    return dict(jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec(*unsplit, ROWS)), local))


def save_checkpoint(folder: str, state: Any) -> None:
    with StandardCheckpointer(async_options=AsyncOptions(timeout_secs=_SAVE_TIMEOUT_SECONDS)) as checkpointer:
        checkpointer.save(_arrays_path(folder), state)


def load_checkpoint(folder: str, state: Any) -> Any:
    """A state that is shaped and sharded like this one, which is deleted: the devices may have no room for two."""
    outline = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding), state)
    for leaf in jax.tree.leaves(state):
        leaf.delete()
    with reading(folder), StandardCheckpointer() as checkpointer:
        return checkpointer.restore(_arrays_path(folder), outline)


def save_model(folder: str, weights: dict[str, jax.Array], outline: Any, dtype: torch.dtype) -> None:
    """The weights meet in the first host's memory. `outline` is the torch model, on the meta device."""
    tensors = {}
    for name, array in weights.items():
        whole = multihost_utils.process_allgather(array, tiled=True)
        if jax.process_index() == 0:
            tensors[name] = torch.tensor(whole, dtype=dtype)
    if jax.process_index() == 0:
        write_model(folder, outline, tensors, dtype)


def read_weights(folder: str) -> Tensors:
    """Whole and on the CPU, whatever devices wrote them, and without the optimizer."""
    with PyTreeCheckpointer() as checkpointer:
        wanted = {"weights": checkpointer.metadata(_arrays_path(folder)).item_metadata.tree["weights"]}
        as_numpy = jax.tree.map(lambda _: RestoreArgs(restore_type=np.ndarray), wanted)
        restore = args.PyTreeRestore(wanted, restore_args=as_numpy, partial_restore=True)
        weights = checkpointer.restore(_arrays_path(folder), restore)["weights"]
    return {name: torch.from_numpy(array) for name, array in weights.items()}


def _arrays_path(folder: str) -> str:
    return os.path.abspath(os.path.join(folder, "arrays"))
