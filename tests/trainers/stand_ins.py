"""Exact stand-ins for the CUDA kernels, from their documentation: one dense mask, in float64."""

import torch


def dense_attention(query, key, value, boundaries, reach, scale=None, softcap=0.0):
    """Of [tokens, heads, head size]. Token i sees from i - reach[0] to i + reach[1] in its example, and -1 is all."""
    places = torch.arange(len(query))
    owners = torch.bucketize(places, boundaries, right=True)
    behind = places[:, None] - places
    visible = owners[:, None] == owners
    if reach[0] >= 0:
        visible &= behind <= reach[0]
    if reach[1] >= 0:
        visible &= -behind <= reach[1]
    shared = torch.arange(query.shape[1]) // (query.shape[1] // key.shape[1])
    scores = torch.einsum("qhd,khd->hqk", query.double(), key.double()[:, shared]) * (scale or query.shape[2] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, value.double()[:, shared]).to(query.dtype)


def _check_boundaries(query, starts_q, starts_k, longest_q, longest_k):
    assert starts_q.dtype == starts_k.dtype == torch.int32
    assert torch.equal(starts_q, starts_k)
    assert (starts_q[0], starts_q[-1]) == (0, len(query))
    assert min(longest_q, longest_k) >= starts_q.diff().max()


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
):
    _check_boundaries(q, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    reach = (window_size[0], 0) if causal else window_size
    return dense_attention(q, k, v, cu_seqlens_q, reach, softmax_scale, softcap)


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    reach = (window_size[0], 0) if causal else window_size
    whole = torch.tensor([0, q.shape[1]])
    return torch.stack(
        [dense_attention(*row, whole, reach, softmax_scale, softcap) for row in zip(q, k, v, strict=True)]
    )


def varlen_operator(query, key, value, starts_q, starts_k, longest_q, longest_k, is_causal, scale, window_size, *_):
    """What `torch.nn.attention.varlen.varlen_attn` calls, once it has checked its arguments."""
    _check_boundaries(query, starts_q, starts_k, longest_q, longest_k)
    assert all(tensor.is_contiguous() for tensor in (query, key, value))
    reach = (window_size[0], 0) if is_causal else window_size
    return dense_attention(query, key, value, starts_q, reach, scale), None, None
