"""Attention over each example alone, as a function of transformers' attention interface.

transformers makes no mask for it, so a row costs what its examples cost, however long the row is.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

NAME = "datakit"

# cuDNN is left out: it builds and keeps a graph for each length.
_SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE, SDPBackend.MATH]
_VARIABLE_LENGTH_HEAD_SIZES = range(8, 257, 8)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy that does not wait for the work that the device has queued."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class ExampleBounds:
    """Where the examples of a micro-batch lie, once its rows are joined. A stretch of padding counts as an example."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        self.longest = max(lengths)
        self.device = device
        self.unsupported: str | None = None  # What a model asked of `attend` that it cannot do.

    @functools.cached_property
    def offsets(self) -> Tensor:
        """Each example's start, and then the end of the last."""
        return to_device(np.cumsum([0, *self.lengths], dtype=np.int32), self.device)

    @functools.cached_property
    def owners(self) -> Tensor:
        """For each token, the number of its example."""
        return to_device(np.repeat(np.arange(len(self.lengths)), self.lengths), self.device)


class AttentionOptions(NamedTuple):
    scale: float | None = None  # By default, one over the square root of the head size.
    window: int | None = None  # A token sees so many tokens, itself included.
    softcap: float | None = None  # Scores become softcap * tanh(score / softcap).
    dropout: float = 0.0


@torch.compiler.disable  # A compiled layer never sees the lengths, so it is not compiled again when they change.
def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    examples: ExampleBounds | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, head size], and returns [1, tokens, heads, head size].

    It does not raise for a model that it cannot serve, which would leave a sharded model in the middle of a pass.
    probe.py finds such a model, by `examples.unsupported` or by its results.
    """
    if examples is None:  # The model did not pass them on.
        examples = ExampleBounds([query.shape[2]], query.device)
    examples.unsupported = examples.unsupported or _unsupported(module, attention_mask, keywords)

    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(dtype) for tensor in (query, key, value))
    options = AttentionOptions(scaling, keywords.get("sliding_window"), keywords.get("softcap"), dropout)
    same_head_size = query.shape[2] == value.shape[2] and query.shape[2] in _VARIABLE_LENGTH_HEAD_SIZES
    if has_variable_length_kernel(query) and same_head_size and not options.softcap and not options.dropout:
        return variable_length(query, key, value, examples, options)[None], None
    return by_example(query, key, value, examples, options)[None], None


transformers.AttentionInterface.register(NAME, attend)


def _unsupported(module: torch.nn.Module, mask: Tensor | None, keywords: dict[str, Any]) -> str | None:
    """What the layer needs beyond `AttentionOptions`. Much of it would show only in examples longer than a probe's."""
    config = getattr(module, "config", None)
    layer_types = set(getattr(config, "layer_types", None) or ())
    if mask is not None:
        return "a mask of its own"
    if any(keywords.get(name) is not None for name in ("s_aux", "position_bias", "indices", "block_indices")):
        return "sinks, a bias or sparse attention"
    if layer_types - {"full_attention", "sliding_attention"}:
        return "layers with other kinds of attention"
    may_slide = "sliding_window" not in keywords and layer_types != {"full_attention"}
    if may_slide and getattr(config, "sliding_window", None):
        return "a sliding window that only its mask knows"
    return None


def has_variable_length_kernel(query: Tensor) -> bool:
    """PyTorch's FlashAttention needs half precision, and a GPU from Ampere on."""
    return query.is_cuda and query.itemsize == 2 and torch.cuda.get_device_capability(query.device) >= (8, 0)


def variable_length(
    query: Tensor, key: Tensor, value: Tensor, examples: ExampleBounds, options: AttentionOptions
) -> Tensor:
    """All examples in one call. The tensors are [tokens, heads, head size], and keys may have fewer heads."""
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn(
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        cu_seq_q=examples.offsets,
        cu_seq_k=examples.offsets,
        max_q=examples.longest,
        max_k=examples.longest,
        scale=options.scale,
        window_size=(options.window - 1 if options.window else -1, 0),  # Tokens seen before and after. -1 is all.
        enable_gqa=query.shape[1] != key.shape[1],
    )


def by_example(query: Tensor, key: Tensor, value: Tensor, examples: ExampleBounds, options: AttentionOptions) -> Tensor:
    """The same, with one call for each example. It works on every device."""
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and (options.softcap or not query.is_cpu):  # CUDA's fp32 and masked kernels take no grouped heads.
        key = key.repeat_interleave(groups, dim=1)
        value = value.repeat_interleave(groups, dim=1)
    pieces = [tensor[None].split(examples.lengths, dim=1) for tensor in (query, key, value)]
    results = []
    with sdpa_kernel(_SDPA_KERNELS):
        for example in zip(*pieces, strict=True):
            queries, keys, values = (tensor.transpose(1, 2) for tensor in example)
            results.append(_one_example(queries, keys, values, options).transpose(1, 2))
    return torch.cat(results, dim=1).squeeze(0)


def _one_example(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Its tensors are [1, heads, tokens, head size]."""
    _, heads, length, head_size = query.shape
    window = min(options.window or length, length)
    visible = None
    if window < length or options.softcap:
        visible = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - window)
    if not options.softcap:
        is_grouped = heads != key.shape[1]
        return functional.scaled_dot_product_attention(
            query, key, value, visible, options.dropout, visible is None, scale=options.scale, enable_gqa=is_grouped
        )
    scores = query @ key.mT * (options.scale or head_size**-0.5)
    scores = options.softcap * torch.tanh(scores / options.softcap)
    weights = torch.where(visible, scores, -torch.inf).softmax(-1, dtype=torch.float32)
    return functional.dropout(weights.to(value.dtype), options.dropout) @ value
