"""The `nxd` back end: the layers, the ZeRO-1 optimizer and the checkpoints of neuronx-distributed, on XLA."""

import contextlib
import importlib
import os
import sys
from types import ModuleType
from typing import Any

import torch

from datakit import storage
from datakit.errors import DatakitError
from datakit.shards.schema import IGNORED
from datakit.trainers.core.blueprint import Blueprint
from datakit.trainers.pytorch.backend import DTYPES, join_ranks, reading, writing
from datakit.trainers.trainium.backend import SplitBackend
from datakit.trainers.trainium.llama import COLUMN_PARALLEL, ROW_PARALLEL
from datakit.trainers.trainium.settings import TrainiumSettings
from datakit.wording import first_line

_TAG = "nxd"
_RANKS_FILE = "ranks.json"
_DRY_RUN_STEPS = 3  # The first step makes the optimizer's state, so only later ones have the graphs that recur.


def _import_library() -> Any:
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
    return library


class NxdBackend(SplitBackend):
    """The weights have the type of the arithmetic. The optimizer keeps fp32 copies, and sums gradients in fp32."""

    default_attention = "eager"  # Written out, it stays in bf16 and Neuron's compiler knows its softmax.

    def __init__(self, settings: TrainiumSettings) -> None:
        self.nxd = _import_library()
        self.xla = sys.modules["torch_xla"]
        self.layers = self.nxd.parallel_layers
        join_ranks("xla")
        super().__init__(settings, self.xla.device())
        self.device_name = f"xla ({self.xla.runtime.device_type()})"
        self.layers.initialize_model_parallel(settings.tensor_parallel)
        # Asked and not computed: on Trn1, the ranks of a group of four are not neighbours.
        self.tensor_rank = self.layers.parallel_state.get_tensor_model_parallel_rank()
        self.data_rank = self.layers.parallel_state.get_data_parallel_rank()
        self.weight_dtype = DTYPES[settings.precision]
        if os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY", "0") not in ("", "0"):  # Set by neuron_parallel_compile.
            self.dry_run_steps = _DRY_RUN_STEPS

    def build(self, blueprint: Blueprint) -> None:
        super().build(blueprint)
        state = self.layers.parallel_state
        mixed = self.weight_dtype != torch.float32
        self.optimizer = self.nxd.optimizer.NeuronZero1Optimizer(
            self.parameter_groups(self.model.parameters()),
            torch.optim.AdamW,
            max_norm=self.settings.max_grad_norm or torch.finfo().max,  # It measures the norm only in order to clip.
            pin_layout=False,
            sharding_groups=state.get_data_parallel_replica_groups(),
            grad_norm_groups=state.get_tensor_model_parallel_replica_groups(),
            use_grad_acc_hook=mixed,
            higher_cc_precision=mixed,
            save_master_weights=True,
            **self.adam_options(),
        )
        self.mark_step()

    def split(self, model: Any) -> None:
        layers = self.layers
        options = {
            "dtype": self.weight_dtype,
            # With a wider one, the library sums a copy of a column layer's input gradient and returns the original.
            "reduce_dtype": self.weight_dtype,
            "sequence_parallel_enabled": self.splits_tokens,
            "sequence_dimension": 0,
        }
        with torch.device("meta"):
            for name, old in list(model.named_modules()):
                if name.endswith(COLUMN_PARALLEL):
                    model.set_submodule(name, layers.ColumnParallelLinear(*_sizes(old), gather_output=False, **options))
                elif name.endswith(ROW_PARALLEL):
                    model.set_submodule(name, layers.RowParallelLinear(*_sizes(old), input_is_parallel=True, **options))
                elif name.endswith("norm"):
                    old.weight.sequence_parallel_enabled = self.splits_tokens
            # Its own way to split the tokens expects them in rows, and here they are flat.
            embedding = layers.ParallelEmbedding(
                *model.model.embed_tokens.weight.shape, dtype=self.weight_dtype, collect_output=not self.splits_tokens
            )
        if self.splits_tokens:
            scatter = layers.mappings.reduce_scatter_to_sequence_parallel_region
            embedding.register_forward_hook(lambda _module, _inputs, output: scatter(output))
        embedding.padding_idx = self.layout.frozen_row  # The constructor would take token 0 for no token.
        model.model.embed_tokens = embedding

    def parameter(self, empty: Any, values: torch.Tensor) -> torch.nn.Parameter:
        parameter = torch.nn.Parameter(values)
        vars(parameter).update(vars(empty))  # These tell the library how it is split.
        return parameter

    def cross_entropy(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return (self.layers.parallel_cross_entropy(logits, targets) * (targets != IGNORED)).sum()

    def recompute(self, block: Any, *inputs: torch.Tensor) -> torch.Tensor:
        # With torch's own, the compiler would merge the second forward pass into the first.
        return self.xla.utils.checkpoint.checkpoint(block, *inputs, use_reentrant=True)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def update(self) -> Any:
        self.layers.grads.allreduce_sequence_parallel_gradients(self.optimizer)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self.optimizer.grad_norm

    def mark_step(self) -> None:
        self.xla.sync()

    def save(self, folder: str) -> None:
        with writing(folder):
            self.nxd.save_checkpoint(folder, _TAG, self.model, self.optimizer, use_xser=True)
            if self.rank == 0:
                storage.write_json(os.path.join(folder, _RANKS_FILE), [self.world_size, self.layout.size])

    def load(self, folder: str) -> None:
        with reading(folder):
            ranks, degree = storage.read_json(os.path.join(folder, _RANKS_FILE))
        if (ranks, degree) != (self.world_size, self.layout.size):
            raise DatakitError(
                f"{folder}: was written by {ranks} ranks with --tensor-parallel {degree}, and --backend nxd cannot "
                "split it anew. Resume with those."
            )
        own = [{key: value for key, value in group.items() if key != "params"} for group in self.optimizer.param_groups]
        with reading(folder):
            self.nxd.load_checkpoint(folder, _TAG, self.model, self.optimizer)
        for group, options in zip(self.optimizer.param_groups, own, strict=True):
            group.update(options)  # So that --allow-changes takes effect.
        self.mark_step()


def _sizes(linear: torch.nn.Linear) -> tuple[int, int, bool]:
    """The first arguments of the library's linear layers."""
    return linear.in_features, linear.out_features, linear.bias is not None
