"""A transformers model's loss on packed rows: summed over the trained tokens, with each example seeing only itself."""

import contextlib
import enum
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from datakit.loading.rows import Batch
from datakit.shards.examples import IGNORED
from datakit.trainers.attention import ExampleBounds, to_device
from datakit.trainers.head_loss import Head, head_loss

_ALIGNMENT = 8  # Matrix units are fastest on multiples of it.


class Packing(enum.Enum):
    """How the examples of a micro-batch are given to a model."""

    JOINED = "all examples in one sequence, with their boundaries beside it"
    ROWS = "the rows as they are, for transformers to make a mask from the positions"
    ALONE = "one pass through the model for each example"


class MicroBatch:
    """Some rows on the device. All counting is done here, on the CPU, so that a step never waits for the device.

    `trained` holds the places, in the joined rows, whose next token is trained, and `targets` holds those tokens.
    With `full_rows` the micro-batch is padded to that many rows' worth of tokens, so that its shape never changes.
    """

    def __init__(self, rows: Batch, packing: Packing, device: torch.device, full_rows: int = 0) -> None:
        rows = _as_rows(rows, full_rows) if packing is Packing.ROWS else _as_sequence(rows, full_rows)
        self.input_ids = to_device(rows["input_ids"].astype(np.int64), device)
        self.position_ids = to_device(rows["position_ids"].astype(np.int64), device)

        starts = np.flatnonzero(rows["position_ids"] == 0)
        self.examples = ExampleBounds(np.diff(starts, append=rows["position_ids"].size).tolist(), device)

        # An example's first label is always ignored, so nothing is predicted across a boundary.
        next_labels = rows["labels"].reshape(-1)[1:]
        trained = np.flatnonzero(next_labels != IGNORED)
        self.trained = to_device(trained, device)
        self.targets = to_device(next_labels[trained].astype(np.int64), device)


def _as_rows(rows: Batch, full_rows: int) -> Batch:
    count, seq_len = rows["labels"].shape
    if full_rows:
        padding = _padding((full_rows - count) * seq_len, seq_len)
        return {name: np.concatenate([rows[name], array.reshape(-1, seq_len)]) for name, array in padding.items()}
    used = int(np.count_nonzero(rows["segment_ids"], axis=1).max())
    width = (used // _ALIGNMENT + 1) * _ALIGNMENT
    return {name: array[:, :width] for name, array in rows.items()}


def _as_sequence(rows: Batch, full_rows: int) -> Batch:
    seq_len = rows["labels"].shape[1]
    real = rows["segment_ids"] > 0
    tokens = int(np.count_nonzero(real))
    # Even rows of mere padding are run, since a sharded model needs every rank in every pass.
    size = full_rows * seq_len or tokens or _ALIGNMENT
    padding = _padding(size - tokens, seq_len)
    return {name: np.concatenate([rows[name][real], array])[None] for name, array in padding.items()}


def _padding(tokens: int, seq_len: int) -> Batch:
    return {
        "input_ids": np.zeros(tokens, np.int64),
        "position_ids": np.arange(tokens) % seq_len,
        "labels": np.full(tokens, IGNORED),
    }


class PackedLoss(torch.nn.Module):
    """Call it with each of `micro_batches`. At first it runs the model in a slow way that is right for any model.

    `probe` then turns on what is faster. With an `autocast_dtype` other than fp32, it runs under autocast.
    """

    def __init__(self, model: Any, device: torch.device, autocast_dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.model = model
        self.device = device
        self.autocast_dtype = autocast_dtype
        self.arguments = set(inspect.signature(model.forward).parameters)
        self.packing = Packing.ALONE
        self.own_attention = False  # Whether the model calls `attention.attend`.
        self.fuses_head = False  # Whether `head_loss` takes the place of the output layer.
        self.fixed_shapes = False  # For a compiled model.
        self.router_weight = 0.0  # Of the balancing loss of a mixture of experts.

    def micro_batches(self, batch: Batch, size: int) -> list[MicroBatch]:
        rows = len(batch["labels"])
        full_rows = min(size, rows) if self.fixed_shapes else 0
        parts = []
        for start in range(0, rows, size):
            part = {name: array[start : start + size] for name, array in batch.items()}
            parts.append(MicroBatch(part, self.packing, self.device, full_rows))
        return parts

    def forward(self, batch: MicroBatch) -> Tensor:
        """Its value is the cross-entropy. For a mixture of experts, its gradient also has that of the router's loss."""
        balances = self.router_weight > 0 and self.training
        options: dict[str, Any] = {"output_router_logits": balances} if self.router_weight else {}
        trims_logits = not self.fuses_head and self.packing is Packing.JOINED and "logits_to_keep" in self.arguments
        if trims_logits:
            options["logits_to_keep"] = batch.trained
        with self.autocast():
            outputs = self.run(self.model.base_model if self.fuses_head else self.model, batch, **options)
            head = self.head() if self.fuses_head else None
            if head:
                hidden = by_token([output[0] for output in outputs]).index_select(0, batch.trained)
                loss = head_loss(hidden, head, batch.targets)
            else:
                logits = by_token([output.logits for output in outputs])
                if not trims_logits:
                    logits = logits.index_select(0, batch.trained)
                loss = functional.cross_entropy(logits.float(), batch.targets, reduction="sum")
        if balances:
            router_loss = self.router_weight * self._router_loss(outputs, batch)
            loss = loss + (router_loss - router_loss.detach())
        return loss

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.autocast_dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.autocast_dtype)

    def run(self, model: Callable[..., Any], batch: MicroBatch, **options: Any) -> list[Any]:
        """The outputs of the passes that the packing needs."""
        examples = batch.examples
        options["use_cache"] = False  # With a cache or a mask, transformers would let the examples see each other.
        if self.packing is Packing.ALONE:
            return [model(input_ids=ids, **options) for ids in batch.input_ids.split(examples.lengths, dim=1)]
        if self.own_attention:
            options["examples"] = examples
        elif self.packing is Packing.JOINED:  # For transformers' own calls of FlashAttention.
            options["cu_seq_lens_q"] = options["cu_seq_lens_k"] = examples.offsets
            options["max_length_q"] = options["max_length_k"] = examples.longest
        return [model(input_ids=batch.input_ids, position_ids=batch.position_ids, **options)]

    def head(self) -> Head | None:
        """The output layer's weights, if it is a plain one. They are looked up anew, since FSDP swaps them."""
        layer = self.model.get_output_embeddings()
        softcap = getattr(self.model.config.get_text_config(), "final_logit_softcapping", None)
        row_ids = None
        rows = None
        if hasattr(layer, "sentinel_ids"):
            row_ids = layer.sentinel_ids
            (rows,) = layer.token_adapter.trainable_tokens_delta.values()
            layer = layer.original_module
        if type(layer) is not torch.nn.Linear or layer.bias is not None:
            return None
        return Head(layer.weight, row_ids, rows, softcap)

    def call(self, function: Callable[[], None]) -> None:
        """Run a function that uses the model. FSDP gathers this module's weights around it."""
        function()

    def _router_loss(self, outputs: list[Any], batch: MicroBatch) -> Tensor:
        """The Switch Transformer's loss, which keeps a router from sending all tokens to a few experts.

        For one example it is experts * sum over the experts of (share of tokens sent there * mean probability). It
        counts once for each of the example's trained tokens. transformers takes it over a whole micro-batch, which
        would make a step depend on --micro-batch-size and on the number of ranks.
        """
        examples = batch.examples
        layers = [by_token(logits) for logits in zip(*(output.router_logits for output in outputs), strict=True)]
        probabilities = torch.stack(layers).float().softmax(-1)
        experts = probabilities.shape[-1]
        best = probabilities.topk(self.model.config.get_text_config().num_experts_per_tok).indices
        chosen = torch.zeros_like(probabilities).scatter_(-1, best, 1)
        lengths = examples.offsets.diff()[:, None]

        def mean_by_example(values: Tensor) -> Tensor:
            return values.new_zeros(len(lengths), experts).index_add(0, examples.owners, values.mean(0)) / lengths

        losses = experts * (mean_by_example(chosen) * mean_by_example(probabilities)).sum(1)
        return losses[examples.owners[batch.trained]].sum()


def by_token(tensors: Sequence[Tensor]) -> Tensor:
    """The results of several passes as one tensor, with a row for each token."""
    rows = [tensor.flatten(0, -2) for tensor in tensors]
    return rows[0] if len(rows) == 1 else torch.cat(rows)
