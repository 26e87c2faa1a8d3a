"""A Llama that is split over tensor-parallel ranks: who holds which weights, and a forward pass of fixed shapes.

The modules and the names of the weights are those of transformers. The forward pass is not, because that one looks at
the values of its inputs to build its mask, and expects every rank to hold every token.
"""

import functools
import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.models.llama import modeling_llama

from datakit.errors import UsageError
from datakit.loading.rows import Batch
from datakit.trainers.attention import to_device
from datakit.trainers.data import fixed_shape
from datakit.trainers.plan import ModelPlan

if TYPE_CHECKING:
    from datakit.trainers.trainium import Settings

Box = tuple[range, ...]  # Part of a tensor: its indices along each dimension.

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
COLUMN_PARALLEL = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "lm_head")  # Their outputs are split.
ROW_PARALLEL = ("o_proj", "down_proj")  # Their inputs are split, and the ranks' outputs are added up.


def check_model(plan: ModelPlan, settings: "Settings") -> None:
    """Refuse a model that cannot be split as the settings ask."""
    config = plan.config
    if config.model_type != "llama":
        raise UsageError(
            f"--model {settings.model} is a {config.model_type} model, and trainium trains only the llama "
            "architecture. Use the ddp or zero trainer."
        )
    if getattr(config, "quantization_config", None):
        raise UsageError(f"--model {settings.model} is quantized. Name a copy with floating-point weights.")
    sizes = {
        "attention heads": config.num_attention_heads,
        "key-value heads": config.num_key_value_heads,
        "MLP units": config.intermediate_size,
    }
    if settings.sequence_parallel:
        sizes["tokens of a row, which --sequence-parallel splits"] = plan.seq_len
    for what, size in sizes.items():
        if size % settings.tensor_parallel:
            common = math.gcd(*sizes.values())
            degrees = [degree for degree in range(1, common + 1) if common % degree == 0]
            raise UsageError(
                f"--tensor-parallel {settings.tensor_parallel} does not divide the {size} {what}. "
                f"With {settings.model}, choose from: {', '.join(map(str, degrees))}."
            )


def split_dimension(name: str) -> int | None:
    """None for a weight of which every rank has a copy."""
    module, kind = name.split(".")[-2:]
    if module in COLUMN_PARALLEL or name == EMBEDDING:
        return 0
    return 1 if module in ROW_PARALLEL and kind == "weight" else None


def share(length: int, rank: int, size: int) -> range:
    """One rank's indices. If the ranks do not divide the length, the last rank has fewer."""
    each = math.ceil(length / size)
    return range(length)[rank * each : (rank + 1) * each]


def own_box(name: str, shape: tuple[int, ...], rank: int, size: int) -> Box:
    split = split_dimension(name)
    return tuple(share(length, rank, size) if axis == split else range(length) for axis, length in enumerate(shape))


def frozen_row(config: Any, own_ids: range) -> int | None:
    """Where this rank holds the padding token's embedding, which transformers does not train."""
    return own_ids.index(config.pad_token_id) if config.pad_token_id in own_ids else None


def set_parameter(model: Any, name: str, parameter: torch.nn.Parameter) -> None:
    module, _, kind = name.rpartition(".")
    setattr(model.get_submodule(module), kind, parameter)
    if name == EMBEDDING and model.config.tie_word_embeddings:
        model.lm_head.weight = parameter


def micro_batches(batch: Batch, size: int, device: torch.device) -> list[dict[str, Tensor]]:
    """All have one shape: rows keep their padding, and a short last micro-batch is filled with untrained rows."""
    rows = len(batch["labels"])
    size = min(size, rows)
    count = math.ceil(rows / size)
    arrays = fixed_shape(batch, count, size)
    names = ("input_ids", "position_ids", "targets")
    return [{name: to_device(arrays[name][part].astype("int64"), device) for name in names} for part in range(count)]


class SplitLlama(torch.nn.Module):
    """Gives this rank's columns of the logits, in fp32, for all tokens in a row. Each example sees only itself."""

    def __init__(self, model: Any, seq_len: int, is_eager: bool, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.model = model
        for layer in model.model.layers:
            layer.forward = functools.partial(_layer_forward, layer, is_eager)
        positions = torch.arange(seq_len)
        rotations = modeling_llama.LlamaRotaryEmbedding(model.config)(torch.empty(0), positions[None])
        self.rotations = [table[0].to(dtype).to(device) for table in rotations]
        self.positions = positions.to(device)

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        behind = self.positions[:, None] - self.positions  # How far each key is behind each query.
        visible = ((behind >= 0) & (behind <= position_ids[..., None]))[:, None]
        cos, sin = (functional.embedding(position_ids, table) for table in self.rotations)
        decoder = self.model.model
        hidden = decoder.embed_tokens(input_ids.flatten())
        for layer in decoder.layers:
            hidden = layer(hidden, visible, cos, sin)
        return self.model.lm_head(decoder.norm(hidden)).float()


def _layer_forward(layer: Any, is_eager: bool, hidden: Tensor, visible: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`hidden` is [tokens, width]. Under sequence parallelism a rank has only some of the tokens."""
    attention = layer.self_attn
    rows, seq_len, _ = cos.shape
    normed = layer.input_layernorm(hidden)
    query, key, value = (
        projection(normed).view(rows, seq_len, -1, attention.head_dim).transpose(1, 2)
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    query, key = modeling_llama.apply_rotary_pos_emb(query, key, cos, sin)
    key = modeling_llama.repeat_kv(key, attention.num_key_value_groups)
    value = modeling_llama.repeat_kv(value, attention.num_key_value_groups)
    dropout = attention.attention_dropout if layer.training else 0.0
    if is_eager:
        scores = torch.where(visible, query @ key.mT * attention.scaling, torch.finfo(value.dtype).min)
        probabilities = functional.softmax(scores.float(), -1).to(value.dtype)
        mixed = functional.dropout(probabilities, dropout) @ value
    else:
        mixed = functional.scaled_dot_product_attention(query, key, value, visible, dropout)
    by_token = mixed.transpose(1, 2).flatten(2).flatten(0, 1)
    hidden = hidden + attention.o_proj(by_token)
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden))
