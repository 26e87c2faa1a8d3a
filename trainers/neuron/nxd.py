"""The `nxd` back end of `trainium`: the layers, the ZeRO-1 optimizer and the checkpoints of neuronx-distributed.

The weights have the type of --precision. The optimizer keeps fp32 copies of them, and sums gradients in fp32.
"""

import functools
import importlib
import itertools
import logging
import math
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from datakit import storage
from datakit.errors import DatakitError
from datakit.shards.examples import IGNORED
from datakit.trainers.data import trained_tokens
from datakit.trainers.model import DTYPES, skeleton
from datakit.trainers.neuron import llama
from datakit.trainers.neuron.initial_weights import initial_weights
from datakit.trainers.plan import ModelPlan
from datakit.trainers.ranks import Ranks
from datakit.trainers.run import Evaluate, Run, Step
from datakit.trainers.weights import reading, write_model
from datakit.wording import first_line

if TYPE_CHECKING:
    from datakit.trainers.trainium import Settings

log = logging.getLogger(__name__)

_TAG = "nxd"
_RANKS_FILE = "ranks.json"
_DRY_RUN_STEPS = 3  # The first step makes the optimizer's state, so only later ones have the graphs that recur.
_NEVER_PREDICTED = -1e30  # The logit of an id that only pads the vocabulary.


def import_libraries() -> tuple[Any, Any]:
    """neuronx-distributed and torch-xla."""
    # Its pipeline parallelism, which is not used here, derives a class from one that transformers 5 no longer has.
    tracing: Any = ModuleType("transformers.utils.fx")
    tracing.HFTracer = type("HFTracer", (), {})
    sys.modules[tracing.__name__] = tracing
    try:
        library = importlib.import_module("neuronx_distributed")
        for name in (
            "neuronx_distributed.optimizer",
            "torch_xla.distributed.xla_backend",
            "torch_xla.utils.checkpoint",
        ):
            importlib.import_module(name)
    except Exception as error:  # The placeholders on PyPI raise, and a mismatched torch-xla fails to link.
        raise DatakitError(
            f"--backend nxd cannot import neuronx-distributed ({first_line(error)}). Install it from AWS's package "
            "index, not from PyPI: see docs/trainium.md."
        ) from None
    finally:
        del sys.modules[tracing.__name__]
    return library, sys.modules["torch_xla"]


class NxdLoss(torch.nn.Module):
    """The summed loss of a Llama with the library's layers. Its vocabulary is padded until the ranks divide it."""

    def __init__(self, library: Any, xla: Any, plan: ModelPlan, settings: "Settings") -> None:
        super().__init__()
        self.layers = library.parallel_layers
        self.tensor_rank = self.layers.parallel_state.get_tensor_model_parallel_rank()
        dtype = DTYPES[settings.precision]
        device = xla.device()
        size = settings.tensor_parallel
        rows = math.ceil(plan.vocab_size / size)
        ids = range(self.tensor_rank * rows, (self.tensor_rank + 1) * rows)
        # A tensor, and not a test of the rank: XLA wants one graph for all ranks.
        self.real_ids = (torch.tensor(ids) < plan.vocab_size).to(device)

        model = skeleton(plan.config, rows * size)
        _split(model, self.layers, dtype, settings.sequence_parallel and size > 1)
        model.model.embed_tokens.padding_idx = llama.frozen_row(plan.config, ids)  # Its constructor takes 0 for none.
        for name, values in initial_weights(plan, settings.seed, self.tensor_rank, size):
            if name in (llama.EMBEDDING, llama.HEAD):
                values = torch.nn.functional.pad(values, (0, 0, 0, rows - len(values)))
            parameter = torch.nn.Parameter(values.to(dtype).to(device))
            vars(parameter).update(vars(model.get_parameter(name)))  # These tell the library how it is split.
            llama.set_parameter(model, name, parameter)
        # Written out, attention stays in bf16, and Neuron's compiler knows its softmax.
        self.llama = llama.SplitLlama(model, plan.seq_len, settings.attention != "sdpa", dtype, device)
        if settings.activation_checkpointing:
            for layer in model.model.layers:
                layer.forward = functools.partial(_recomputed, xla, layer.forward)

    def forward(self, input_ids: Tensor, position_ids: Tensor, targets: Tensor) -> Tensor:
        logits = torch.where(self.real_ids, self.llama(input_ids, position_ids), _NEVER_PREDICTED)
        targets = targets.flatten()
        return (self.layers.parallel_cross_entropy(logits, targets) * (targets != IGNORED)).sum()


def _recomputed(xla: Any, forward: Any, *inputs: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return forward(*inputs)
    # With torch's own checkpointing, the compiler would merge the second forward pass into the first.
    return xla.utils.checkpoint.checkpoint(forward, *inputs, use_reentrant=True)


def _split(model: Any, layers: Any, dtype: torch.dtype, splits_tokens: bool) -> None:
    """Make the layers of a model on the meta device parallel."""
    options = {
        "dtype": dtype,
        # With a wider one, the library sums a copy of a column layer's input gradient and returns the original.
        "reduce_dtype": dtype,
        "sequence_parallel_enabled": splits_tokens,
        "sequence_dimension": 0,
    }
    with torch.device("meta"):
        for name, old in list(model.named_modules()):
            if name.endswith(llama.COLUMN_PARALLEL):
                model.set_submodule(name, layers.ColumnParallelLinear(*_sizes(old), gather_output=False, **options))
            elif name.endswith(llama.ROW_PARALLEL):
                model.set_submodule(name, layers.RowParallelLinear(*_sizes(old), input_is_parallel=True, **options))
            elif name.endswith("norm"):
                old.weight.sequence_parallel_enabled = splits_tokens
        # Its own way to split the tokens expects them in rows, and here they are flat.
        shape = model.model.embed_tokens.weight.shape
        embedding = layers.ParallelEmbedding(*shape, dtype=dtype, collect_output=not splits_tokens)
    if splits_tokens:
        scatter = layers.mappings.reduce_scatter_to_sequence_parallel_region
        embedding.register_forward_hook(lambda _module, _inputs, output: scatter(output))
    model.model.embed_tokens = embedding


def _sizes(linear: torch.nn.Linear) -> tuple[int, int, bool]:
    """The first arguments of the library's linear layers."""
    return linear.in_features, linear.out_features, linear.bias is not None


def save_checkpoint(library: Any, folder: str, model: Any, optimizer: Any, ranks: Ranks) -> None:
    library.save_checkpoint(folder, _TAG, model, optimizer, use_xser=True)
    if ranks.rank == 0:
        storage.write_json(os.path.join(folder, _RANKS_FILE), [ranks.world_size, ranks.world_size // ranks.data_size])


def load_checkpoint(library: Any, folder: str, model: Any, optimizer: Any, ranks: Ranks) -> None:
    """The optimizer's settings stay this run's own, so that --allow-changes takes effect."""
    own = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    with reading(folder):
        world_size, degree = storage.read_json(os.path.join(folder, _RANKS_FILE))
        if (world_size, degree) != (ranks.world_size, ranks.world_size // ranks.data_size):
            raise DatakitError(
                f"{folder}: was written by {world_size} ranks with --tensor-parallel {degree}, and --backend nxd "
                "cannot split it anew. Resume with those."
            )
        library.load_checkpoint(folder, _TAG, model, optimizer)
    for group, options in zip(optimizer.param_groups, own, strict=True):
        group.update(options)


def save_model(folder: str, loss: NxdLoss, outline: Any, dtype: torch.dtype, ranks: Ranks) -> None:
    """The shares meet in rank 0's memory by way of the CPUs, so the devices need no compiled graph for it."""
    weights = {}
    for name, whole in outline.named_parameters():
        own = loss.llama.model.get_parameter(name).detach().cpu() if ranks.data_rank == 0 else None
        received: list[Any] = [None] * ranks.world_size
        dist.gather_object((loss.tensor_rank, own), received if ranks.rank == 0 else None, 0, ranks.hosts)
        if ranks.rank == 0:
            by_rank = {rank: share for rank, share in received if share is not None}
            dimension = llama.split_dimension(name)
            joined = by_rank[0] if dimension is None else torch.cat([by_rank[r] for r in sorted(by_rank)], dimension)
            weights[name] = joined[: len(whole)].clone()  # Without the padding of the vocabulary.
    if ranks.rank == 0:
        write_model(folder, outline, weights, dtype)


class DryRun(Run):
    """For `neuron_parallel_compile`, which only collects graphs and returns made-up numbers. It writes nothing."""

    def _convert_checkpoint(self, source: str) -> None:
        self.plan.weights = None

    def start(self, evaluate: Evaluate) -> None:
        for _, batch in itertools.islice(self.data.validation_batches(), 1):
            evaluate(batch)

    def steps(self) -> Iterator[Step]:
        for number in range(_DRY_RUN_STEPS):
            batch = self.data.loader.batch(number)
            yield Step(batch, self.settings.lr / (number + 1), max(trained_tokens(batch), 1), seed=number)
        log.info("This was a dry run: nothing was saved.")

    def log(self, summed_loss: Any, grad_norm: Any) -> None:
        """Reading a value runs its graph."""
        float(summed_loss)
        float(grad_norm)

    def should_validate(self) -> bool:
        return False

    def should_save(self) -> bool:
        return False

    def should_save_model(self) -> bool:
        return False

    def finish(self) -> str:
        return ""
