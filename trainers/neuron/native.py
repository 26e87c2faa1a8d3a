"""The `native` back end of `trainium`: plain PyTorch, with DTensor for tensor parallelism and FSDP2 for ZeRO-1."""

import glob
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

from datakit.errors import DatakitError
from datakit.trainers.model import DTYPES, mixed_precision, skeleton, wrap_layers
from datakit.trainers.neuron import llama
from datakit.trainers.neuron.initial_weights import initial_weights
from datakit.trainers.plan import ModelPlan
from datakit.trainers.ranks import local_device

if TYPE_CHECKING:
    from datakit.trainers.trainium import Settings

NEURON_DEVICES = "/dev/neuron[0-9]*"


def find_device() -> torch.device:
    """torch loads torch-neuronx by itself. Its runtime must not start before the process group, so nothing asks it."""
    if not glob.glob(NEURON_DEVICES):
        return local_device()
    if not hasattr(torch, "neuron"):
        raise DatakitError(
            "This machine has Neuron devices, and this torch cannot use them. On Trn1, add --backend nxd. On Trn2 or "
            "Trn3, install the native torch-neuronx from AWS: see docs/trainium.md."
        )
    return torch.device("neuron")


def build_model(plan: ModelPlan, settings: "Settings", mesh: DeviceMesh, device: torch.device) -> Any:
    """`mesh` has the dimensions "data" and "tensor". Each rank reads or draws only its own share of the weights."""
    dtype = DTYPES[settings.precision]
    tensor_mesh = mesh["tensor"]
    model = skeleton(plan.config, plan.vocab_size)
    _split(model, tensor_mesh, settings.sequence_parallel)
    for name, values in initial_weights(plan, settings.seed, tensor_mesh.get_local_rank(), tensor_mesh.size()):
        empty = model.get_parameter(name)
        weight = DTensor.from_local(
            values.to(device), tensor_mesh, empty.placements, shape=empty.shape, stride=empty.stride()
        )
        llama.set_parameter(model, name, torch.nn.Parameter(weight))

    module = llama.SplitLlama(model, plan.seq_len, settings.attention == "eager", dtype, device)
    wrap_layers(model, settings, backend="neuron" if device.type == "neuron" else "inductor", dynamic=False)
    model.model.rotary_emb = None  # It is not used, and its buffers have no values to move to the device.
    for unit in *model.model.layers, module:
        fully_shard(unit, mesh=mesh["data"], reshard_after_forward=False, mp_policy=mixed_precision(dtype))
    return module


def reshard(module: Any) -> None:
    """After a forward pass with no backward pass, which has left the weights whole."""
    for part in module.modules():
        if isinstance(part, FSDPModule):
            part.reshard()


def _split(model: Any, mesh: DeviceMesh, splits_tokens: bool) -> None:
    """Make the layers of a model on the meta device parallel."""
    between_layers = Shard(0) if splits_tokens else Replicate()

    def as_dtensor(_module: Any, inputs: tuple[Tensor], _mesh: Any) -> DTensor:
        return DTensor.from_local(inputs[0], mesh, [between_layers])

    def with_all_tokens(_module: Any, normed: DTensor, _mesh: Any) -> DTensor:
        return normed.redistribute(placements=[Replicate()])  # Here, so that the next projections share one exchange.

    for name, module in list(model.named_modules()):
        if name.endswith(llama.COLUMN_PARALLEL):
            parallelize_module(module, mesh, ColwiseParallel(use_local_output=name != "lm_head"))
        elif name.endswith(llama.ROW_PARALLEL):
            parallelize_module(module, mesh, RowwiseParallel(output_layouts=between_layers))
        elif name.endswith("norm"):
            distribute_module(module, mesh, input_fn=as_dtensor, output_fn=with_all_tokens)
    table = parallelize_module(model.model.embed_tokens, mesh, RowwiseParallel()).weight
    ids = llama.share(len(table), mesh.get_local_rank(), mesh.size())
    model.model.embed_tokens = _SplitEmbedding(table, ids, llama.frozen_row(model.config, ids), between_layers)


class _SplitEmbedding(torch.nn.Module):
    """Each rank looks up the ids in its own rows. DTensor's embedding would give each the gradient of all rows."""

    def __init__(self, weight: Any, ids: range, frozen_row: int | None, placement: Any) -> None:
        super().__init__()
        self.weight = weight
        self.ids = ids
        self.frozen_row = frozen_row
        self.placement = placement

    def forward(self, ids: Tensor) -> Tensor:
        mine = (ids >= self.ids.start) & (ids < self.ids.stop)
        found = functional.embedding((ids - self.ids.start) * mine, self.weight.to_local(), self.frozen_row)
        total = DTensor.from_local(found * mine[:, None], self.weight.device_mesh, [Partial()])
        return total.redistribute(placements=[self.placement]).to_local()
