"""What the two back ends of `trainium` share: a model that is built and written share by share.

The model is laid out on the meta device, and each rank reads or draws only its own slices of the weights. Every
micro-batch has one shape: rows keep their padding, and a short last micro-batch is filled with untrained rows.
"""

import math
import os
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import torch

from datakit import storage
from datakit.loading.sources import Batch
from datakit.trainers.core.blueprint import Blueprint
from datakit.trainers.core.reporting import log
from datakit.trainers.pytorch import costs
from datakit.trainers.pytorch.backend import DTYPES, TorchBackend, writing
from datakit.trainers.trainium import weights
from datakit.trainers.trainium.boxes import Piece, Stored, rank_file, write_boxes
from datakit.trainers.trainium.llama import Layout, SplitLlama
from datakit.trainers.trainium.settings import TrainiumSettings


class SplitBackend(TorchBackend):
    """A subclass joins the ranks first, and sets `tensor_rank` and `data_rank` after this constructor."""

    name = "trainium"
    settings: TrainiumSettings
    tensor_rank: int
    weight_dtype = torch.float32
    default_attention = "sdpa"

    def __init__(self, settings: TrainiumSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.data_size = self.world_size // settings.tensor_parallel
        if device.type == "cuda" and settings.precision != "fp32":
            self.peak_flops = costs.peak_flops(torch.cuda.get_device_name(device))
        self.splits_tokens = settings.sequence_parallel and settings.tensor_parallel > 1

    @abstractmethod
    def split(self, model: Any) -> None:
        """Make the layers of a model on the meta device parallel."""

    @abstractmethod
    def parameter(self, empty: Any, values: torch.Tensor) -> torch.nn.Parameter:
        """The parameter that replaces a meta one. `values` is this rank's share."""

    @abstractmethod
    def cross_entropy(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The summed loss, from this rank's columns of the logits."""

    @abstractmethod
    def recompute(self, block: Any, *inputs: torch.Tensor) -> torch.Tensor:
        """`block(*inputs)`, to be run again in the backward pass."""

    def check(self, blueprint: Blueprint) -> None:
        self.settings.check_model(blueprint.config, blueprint.seq_len)
        layout = Layout(blueprint, self.tensor_rank, self.settings.tensor_parallel)
        self.size = costs.ModelSize(layout.skeleton(blueprint.vocab_size))

    def expected_memory(self, blueprint: Blueprint) -> str:
        settings = self.settings
        parameters = self.size.parameters / settings.tensor_parallel
        weights = parameters * self.weight_dtype.itemsize
        # Adam's two moments, and a copy in fp32 of weights that are narrower.
        copies = 2 if self.weight_dtype == torch.float32 else 3
        optimizer = parameters * copies * costs.FP32_BYTES / self.data_size
        rows = min(settings.micro_batch_size, settings.global_batch_size // self.data_size)
        activations = self.size.activations(
            rows * blueprint.seq_len, DTYPES[settings.precision].itemsize, settings.activation_checkpointing, False
        )
        gradients = parameters * costs.FP32_BYTES
        return costs.Memory(weights, gradients, optimizer, activations / settings.tensor_parallel).describe()

    def ways_to_save_memory(self) -> list[str]:
        ways = [*super().ways_to_save_memory(), "a higher --tensor-parallel"]
        if not self.settings.sequence_parallel:
            ways.append("--sequence-parallel")
        return ways

    def flops(self, batch: Batch) -> float:
        return self.size.flops(batch)

    def build(self, blueprint: Blueprint) -> None:
        """A subclass adds the optimizer."""
        settings = self.settings
        layout = Layout(blueprint, self.tensor_rank, settings.tensor_parallel)
        self.layout = layout
        if blueprint.weights is None:
            source = weights.random_weights(layout, settings.seed)
        else:
            source = weights.pretrained_weights(blueprint, layout)
        model = layout.skeleton(len(layout.vocabulary) * layout.size)
        self.split(model)
        for name in layout.shapes:
            module, _, kind = name.rpartition(".")
            values = source(name, layout.box(name)).to(self.weight_dtype).to(self.device)
            setattr(model.get_submodule(module), kind, self.parameter(model.get_parameter(name), values))
        if layout.config.tie_word_embeddings:
            model.lm_head.weight = model.model.embed_tokens.weight
        eager = (settings.attention or self.default_attention) == "eager"
        recompute = self.recompute if settings.activation_checkpointing else None
        self.model = model
        self.module = SplitLlama(model, layout, blueprint.seq_len, eager, self.cross_entropy, recompute)
        log.info(
            f"LlamaForCausalLM with {sum(map(math.prod, layout.shapes.values())):,} parameters, "
            f"tensor-parallel size {layout.size}, {settings.backend} back end"
        )

    def local(self, parameter: torch.Tensor) -> torch.Tensor:
        """This rank's share of a parameter, as a plain tensor."""
        return parameter.detach()

    def export(self, folder: str) -> None:
        """The shares meet on disk, so the devices need neither memory nor a compiled graph for it."""
        shares = os.path.join(folder, "shares")
        if self.data_rank == 0:
            with writing(folder):
                os.makedirs(shares, exist_ok=True)
                write_boxes(rank_file(shares, self.layout.rank), self._owned_weights())
        self.sum([0])
        if self.rank == 0:
            with writing(folder):
                stored = Stored(rank_file(shares, rank) for rank in range(self.layout.size))
                weights.write_model(folder, stored, self.layout, DTYPES[self.settings.precision])
                storage.remove(shares)

    def _owned_weights(self) -> Iterator[Piece]:
        for name, shape in self.layout.shapes.items():
            if self.layout.owns(name):
                yield Piece(name, self.layout.box(name), shape, self.local(self.model.get_parameter(name)))
