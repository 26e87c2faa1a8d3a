"""The output layer and the cross-entropy as one operation, a few tokens at a time.

The logits of a whole micro-batch are the largest tensor of a step (0.4 GB a row at 2,048 tokens and 51,200 ids), and
autograd keeps several copies. Here they never exist at once. For each chunk of tokens:

1. Compute the logits, and from them the loss and the probabilities.
2. The loss's gradient by the logits is the probabilities, less 1 at the target.
3. Multiply that out to the gradients of the hidden states and of the weights that are trained.

The backward pass then only scales these gradients.

torch's `linear_cross_entropy` works alike, but in bf16 it also sums the loss in bf16, which made a loss of 6.94 read
6.84. It has no soft cap either, and cannot train a few rows of a frozen output layer, as LoRA does for sentinels.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# Logits held at once: on a CPU few enough to stay in its cache, and elsewhere enough to fill the device.
_CPU_LOGITS = 1 << 22
_DEVICE_LOGITS = 1 << 27
_CHUNK_UNIT = 64


class Head(NamedTuple):
    """An output layer without a bias. With LoRA `weight` is frozen, and `rows` take the place of its rows `row_ids`."""

    weight: Tensor
    row_ids: Tensor | None = None
    rows: Tensor | None = None
    softcap: float | None = None  # Logits become softcap * tanh(logit / softcap).

    def logits(self, hidden: Tensor) -> Tensor:
        """Computed plainly, for comparing with a model's own."""
        weight = self.weight
        if self.rows is not None:
            weight = weight.index_copy(0, self.row_ids, self.rows.to(weight.dtype))
        logits = torch.nn.functional.linear(hidden, weight)
        return self.softcap * torch.tanh(logits / self.softcap) if self.softcap else logits


def head_loss(hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
    """`cross_entropy(head.logits(hidden), targets, reduction="sum")` for `hidden` of shape [tokens, width]."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
    with torch.autocast(device, enabled=False):
        return _HeadLoss.apply(hidden.to(dtype), *head, targets, torch.is_grad_enabled())


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        row_ids: Tensor | None,
        rows: Tensor | None,
        softcap: float | None,
        targets: Tensor,
        with_gradients: bool,
    ) -> Tensor:
        matrix = weight.to(hidden.dtype)
        d_hidden = torch.empty_like(hidden) if with_gradients else None
        d_weight = _zero_gradient(weight, with_gradients)
        d_rows = _zero_gradient(rows, with_gradients)
        if rows is not None:
            rows = rows.to(hidden.dtype)

        size = _chunk_size(len(weight), hidden.is_cpu)
        buffer = hidden.new_empty(min(size, len(hidden)), len(weight))
        loss = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            states = hidden[chunk]
            logits = torch.mm(states, matrix.T, out=buffer[: len(states)])
            if rows is not None:
                logits.index_copy_(1, row_ids, states @ rows.T)
            chunk_loss, d_logits = _cross_entropy(logits.float(), targets[chunk, None], softcap)
            loss += chunk_loss
            if d_hidden is None:
                continue

            d_logits = d_logits.to(hidden.dtype)
            d_states = d_hidden[chunk].zero_()
            if rows is not None:
                d_row_logits = d_logits.index_select(1, row_ids)
                d_logits.index_fill_(1, row_ids, 0)
                d_states.addmm_(d_row_logits, rows)
                _add_product(d_rows, d_row_logits.T, states)
            d_states.addmm_(d_logits, matrix)
            _add_product(d_weight, d_logits.T, states)
        context.save_for_backward(d_hidden, d_weight, d_rows)
        return loss

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_weight, d_rows = (None if saved is None else saved * scale for saved in context.saved_tensors)
        return d_hidden, d_weight, None, d_rows, None, None, None


def _chunk_size(vocabulary: int, on_cpu: bool) -> int:
    tokens = (_CPU_LOGITS if on_cpu else _DEVICE_LOGITS) // vocabulary
    return max(1, tokens // _CHUNK_UNIT) * _CHUNK_UNIT


def _zero_gradient(weight: Tensor | None, with_gradients: bool) -> Tensor | None:
    if with_gradients and weight is not None and weight.requires_grad:
        return torch.zeros_like(weight, dtype=torch.float32)
    return None


def _cross_entropy(logits: Tensor, targets: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
    """The summed loss, and its gradient by the logits, which takes their memory."""
    slope = None
    if softcap:
        logits.div_(softcap).tanh_()
        slope = 1 - logits.square()
        logits.mul_(softcap)
    # By way of the likeliest token, whose probability cannot underflow: loss = best - target - log p(best).
    gaps = logits.amax(1, keepdim=True) - logits.gather(1, targets)
    probabilities = torch.softmax(logits, 1, out=logits)
    loss = gaps.sum() - probabilities.amax(1).log().sum()
    gradient = probabilities.scatter_(1, targets, probabilities.gather(1, targets) - 1)
    return loss, gradient if slope is None else gradient.mul_(slope)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> None:
    if total is None:
        return
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right
