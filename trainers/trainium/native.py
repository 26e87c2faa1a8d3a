"""The `native` back end: DTensor and ZeRO-1 in plain PyTorch, on whichever device there is."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from datakit import storage
from datakit.shards.schema import IGNORED
from datakit.trainers.core.blueprint import Blueprint
from datakit.trainers.core.reporting import log
from datakit.trainers.pytorch.backend import DTYPES, Tensors, join_ranks, reading, writing
from datakit.trainers.trainium.backend import SplitBackend
from datakit.trainers.trainium.boxes import Box, Piece, Stored, rank_file, whole, write_boxes
from datakit.trainers.trainium.llama import COLUMN_PARALLEL, ROW_PARALLEL, share
from datakit.trainers.trainium.settings import TrainiumSettings

_PROCESS_GROUPS = {"neuron": "neuron", "cuda": "nccl", "cpu": "gloo"}
_MOMENTS = ("exp_avg", "exp_avg_sq")
_OPTIMIZER_FILE = "optimizer.json"
_CLIP_EPSILON = 1e-6  # As in torch's own clipping.
# Newer versions of torch have renamed these two, and warn of the old names.
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


@dataclass(frozen=True)
class OptimizerShard:
    """The rows of a weight that one rank updates, and keeps the moments of: ZeRO-1."""

    name: str
    parameter: Any
    rows: torch.Tensor  # A view of the parameter. The last data ranks may have fewer rows than the others, or none.
    box: Box  # Where they lie in the whole weight.


class _OptimizerFile(msgspec.Struct):
    ranks: int
    updates: float
    scaler: dict[str, Any]


class NativeBackend(SplitBackend):
    def __init__(self, settings: TrainiumSettings) -> None:
        # torch loads torch-neuronx by itself. Its runtime must not start before the process group, so nothing asks it.
        self.has_trainium = bool(glob.glob("/dev/neuron[0-9]*"))
        if self.has_trainium and hasattr(torch, "neuron"):
            device = torch.device("neuron")
        elif torch.cuda.is_available():
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(device)
        else:
            device = torch.device("cpu")
        join_ranks(_PROCESS_GROUPS[device.type])
        super().__init__(settings, device)
        mesh = init_device_mesh(
            device.type, (self.data_size, settings.tensor_parallel), mesh_dim_names=("data", "tensor")
        )
        self.tensor_mesh = mesh["tensor"]
        self.data_group = mesh.get_group("data")
        self.data_rank, self.tensor_rank = mesh.get_coordinate()

    def build(self, blueprint: Blueprint) -> None:
        if self.has_trainium and self.device.type != "neuron":
            log.warning(
                "This machine's Neuron devices are not used, because torch has no neuron device. "
                "On Trn1, add --backend nxd. On Trn2 or Trn3, install the native torch-neuronx from AWS."
            )
        super().build(blueprint)
        on_neuron = self.device.type == "neuron"
        if self.settings.compile:
            for block in self.module.blocks:
                block.compile(backend="neuron" if on_neuron else "inductor", dynamic=False)
        self.shards = [self._optimizer_shard(name) for name in self.layout.shapes]
        groups = self.parameter_groups(shard.rows for shard in self.shards)
        self.optimizer = torch.optim.AdamW(groups, **self.adam_options(), fused=not on_neuron)
        for shard in self.shards:  # Made now, so that a checkpoint always has them to write and to read into.
            self.optimizer.state[shard.rows] = {key: torch.zeros_like(shard.rows) for key in _MOMENTS}
            self.optimizer.state[shard.rows]["step"] = torch.zeros((), device="cpu" if on_neuron else self.device)

    def split(self, model: Any) -> None:
        mesh = self.tensor_mesh
        between_layers = Shard(0) if self.splits_tokens else Replicate()

        def replicate(_module: Any, _inputs: Any, normed: torch.Tensor) -> DTensor:
            # Here, so that the projections which follow share one exchange, and in the type that they compute in.
            normed = normed.to(DTYPES[self.settings.precision])
            return DTensor.from_local(normed, mesh, [between_layers]).redistribute(placements=[Replicate()])

        for name, module in list(model.named_modules()):
            if name.endswith(COLUMN_PARALLEL):
                parallelize_module(module, mesh, ColwiseParallel())
            elif name.endswith(ROW_PARALLEL):
                parallelize_module(module, mesh, RowwiseParallel(output_layouts=between_layers))
            elif name.endswith("norm"):
                module.register_forward_hook(replicate)
        table = parallelize_module(model.model.embed_tokens, mesh, RowwiseParallel()).weight
        model.model.embed_tokens = _Embedding(table, self.layout.vocabulary, self.layout.frozen_row, between_layers)

    def parameter(self, empty: Any, values: torch.Tensor) -> torch.nn.Parameter:
        if isinstance(empty, DTensor):
            values = DTensor.from_local(values, empty.device_mesh, empty.placements)
        return torch.nn.Parameter(values)

    def local(self, parameter: Any) -> torch.Tensor:
        return (parameter.to_local() if isinstance(parameter, DTensor) else parameter).detach()

    def cross_entropy(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = DTensor.from_local(logits, self.tensor_mesh, [Shard(1)])
        return functional.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum").to_local()

    def recompute(self, block: Any, *inputs: torch.Tensor) -> torch.Tensor:
        return checkpoint(block, *inputs, use_reentrant=False)

    def loss(self, part: Tensors) -> torch.Tensor:
        with loss_parallel():
            return super().loss(part)

    def backward(self, loss: torch.Tensor) -> None:
        with loss_parallel():
            super().backward(loss)

    @torch.no_grad()
    def update(self) -> Any:
        for shard in self.shards:
            gradient = self._take_gradient(shard.parameter)
            shard.rows.grad = self._average(gradient)[: len(shard.rows)]
        norm = self.clip()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self._exchange_rows()
        return norm

    def clip(self) -> Any:
        owned = [shard for shard in self.shards if self.layout.owns(shard.name)]
        total = torch.stack([shard.rows.grad.square().sum() for shard in owned]).sum(0, keepdim=True)
        dist.all_reduce(total)
        norm = total[0].sqrt() / self.scaler.get_scale()
        factor = ((self.settings.max_grad_norm or float("inf")) / (norm + _CLIP_EPSILON)).clamp(max=1)
        factor += norm * 0  # After an overflow on any rank this is NaN on all, so they all skip the fp16 step.
        for shard in self.shards:
            shard.rows.grad.mul_(factor)
        return norm

    def save(self, folder: str) -> None:
        owned = [piece for shard in self.shards if self.layout.owns(shard.name) for piece in self._state(shard)]
        with writing(folder):
            write_boxes(rank_file(folder, self.rank), owned)
            if self.rank == 0:
                updates = float(self.optimizer.state[self.shards[0].rows]["step"])
                saved = _OptimizerFile(self.world_size, updates, self.scaler.state_dict())
                storage.write_json(os.path.join(folder, _OPTIMIZER_FILE), msgspec.to_builtins(saved))

    @torch.no_grad()
    def load(self, folder: str) -> None:
        with reading(folder):
            saved, stored = _open_checkpoint(folder)
            for shard in self.shards:
                for piece in self._state(shard):
                    if stored.shape(piece.name) != piece.shape:
                        raise ValueError(f"{piece.name} has the shape {stored.shape(piece.name)}, not {piece.shape}")
                    piece.values.copy_(stored.read(piece.name, piece.box, piece.shape))
                self.optimizer.state[shard.rows]["step"].fill_(saved.updates)
            self.scaler.load_state_dict(saved.scaler)
        self._exchange_rows()

    def peak_memory(self) -> int:
        measure = getattr(getattr(torch, self.device.type), "max_memory_allocated", super().peak_memory)
        return int(measure())

    def _optimizer_shard(self, name: str) -> OptimizerShard:
        parameter = self.model.get_parameter(name)
        local_rows, *other_dimensions = self.layout.box(name)
        own = share(len(local_rows), self.data_rank, self.data_size)
        rows = self.local(parameter)[own.start : own.stop].requires_grad_()
        return OptimizerShard(name, parameter, rows, (local_rows[own.start : own.stop], *other_dimensions))

    def _state(self, shard: OptimizerShard) -> Iterator[Piece]:
        """Its rows of the weight and of Adam's moments, under their names in a checkpoint."""
        shape = self.layout.shapes[shard.name]
        yield Piece(shard.name, shard.box, shape, shard.rows)
        for moment in _MOMENTS:
            yield Piece(f"{shard.name}.{moment}", shard.box, shape, self.optimizer.state[shard.rows][moment])

    def _take_gradient(self, parameter: Any) -> torch.Tensor:
        gradient = parameter.grad
        parameter.grad = None
        if isinstance(gradient, DTensor):
            return gradient.redistribute(placements=parameter.placements, async_op=False).to_local()
        if self.splits_tokens:  # A norm has seen only this rank's tokens.
            dist.all_reduce(gradient, group=self.tensor_mesh.get_group())
        return gradient

    def _average(self, gradient: torch.Tensor) -> torch.Tensor:
        """This rank's rows of the mean over the data ranks."""
        if self.data_size == 1:
            return gradient.contiguous()
        each = len(share(len(gradient), 0, self.data_size))
        total = gradient.new_empty(each, *gradient.shape[1:])
        _reduce_scatter(total, _padded(gradient, each * self.data_size), group=self.data_group)
        return total.div_(self.data_size)

    def _exchange_rows(self) -> None:
        """Give every data rank the rows that the others have updated."""
        if self.data_size == 1:
            return
        for shard in self.shards:
            weight = self.local(shard.parameter)
            each = len(share(len(weight), 0, self.data_size))
            gathered = weight.new_empty(each * self.data_size, *weight.shape[1:])
            _all_gather(gathered, _padded(shard.rows.detach(), each), group=self.data_group)
            weight.copy_(gathered[: len(weight)])


class _Embedding(torch.nn.Module):
    """Each rank looks up the ids in its own rows. DTensor's embedding would give each the gradient of all rows."""

    def __init__(self, weight: Any, ids: range, frozen_row: int | None, placement: Any) -> None:
        super().__init__()
        self.weight = weight
        self.ids = ids
        self.frozen_row = frozen_row
        self.placement = placement

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        mine = (ids >= self.ids.start) & (ids < self.ids.stop)
        found = functional.embedding((ids - self.ids.start) * mine, self.weight.to_local(), self.frozen_row)
        total = DTensor.from_local(found * mine[:, None], self.weight.device_mesh, [Partial()])
        return total.redistribute(placements=[self.placement]).to_local()


def read_weights(checkpoint: str) -> Tensors:
    with reading(checkpoint):
        _, stored = _open_checkpoint(checkpoint)
        shapes = {name: stored.shape(name) for name in stored.boxes if not name.endswith(_MOMENTS)}
        return {name: stored.read(name, whole(shape), shape) for name, shape in shapes.items()}


def _open_checkpoint(folder: str) -> tuple[_OptimizerFile, Stored]:
    saved = msgspec.json.decode(storage.read_bytes(os.path.join(folder, _OPTIMIZER_FILE)), type=_OptimizerFile)
    return saved, Stored(rank_file(folder, rank) for rank in range(saved.ranks))


def _padded(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    if len(tensor) == rows:
        return tensor.contiguous()
    return torch.cat([tensor, tensor.new_zeros(rows - len(tensor), *tensor.shape[1:])])
