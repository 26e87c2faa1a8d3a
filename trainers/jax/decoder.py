"""An EasyDeL decoder as a pure function of Hugging Face weights, and its summed loss on packed rows.

The weights keep transformers' names and layouts from loading to export. EasyDeL's own converters are not used: they
drop `rope_theta` on the way in, and write a stale output layer for tied embeddings on the way out.
"""

import logging
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import easydel
import jax
import numpy as np
import optax
import torch
from easydel.layers import RMSNorm
from ejkernel.modules import BlockSparseAttentionConfig
from ejkernel.ops import BwdParams, FwdParams
from ejkernel.types import MaskInfo
from flax import nnx
from jax import numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from datakit.errors import DatakitError, UsageError
from datakit.loading.rows import Batch
from datakit.shards.examples import IGNORED
from datakit.trainers.jax.devices import ROWS
from datakit.trainers.plan import ModelPlan

if TYPE_CHECKING:
    from datakit.trainers.tpu import Settings

log = logging.getLogger(__name__)

Arrays = dict[str, Any]

# transformers' model type, and the start of EasyDeL's class names. The tests compare each with transformers.
FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
_COPIED_FROM_CONFIG = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "hidden_act",
    "rms_norm_eps",
    "attention_bias",
    "mlp_bias",
)
_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
# Tokens in a tile of the blocksparse kernel on a TPU.
_SMALLEST_TILE = 128
_LARGEST_TILE = 512
_ISOLATION_TOLERANCE = 1e-5


def check_model(plan: ModelPlan, settings: "Settings", mesh: Mesh) -> None:
    """Refuse, before any weights are read, what EasyDeL would not compute as transformers does."""
    config = plan.config
    tp = mesh.shape["tp"]
    if config.model_type not in FAMILIES:
        raise DatakitError(
            f"--model {settings.model} is of the type {config.model_type}, and this trainer takes "
            f"{', '.join(FAMILIES)}. Name one of those, or use the ddp or zero trainer."
        )
    window = getattr(config, "sliding_window", None)
    if window and window < plan.seq_len and "sliding_attention" in _layer_types(config):
        raise DatakitError(
            f"--model {settings.model} attends within a sliding window of {window} tokens, which this trainer does "
            f"not apply. Make the data with --seq-len {window}, or use the ddp or zero trainer."
        )
    if config.num_attention_heads % tp or config.num_key_value_heads % tp:
        raise UsageError(
            f"--mesh: tp={tp} does not divide the model's {config.num_attention_heads} heads and "
            f"{config.num_key_value_heads} key-value heads. Choose a size that divides both."
        )
    if settings.attention == "blocksparse" and jax.default_backend() == "tpu" and plan.seq_len % _SMALLEST_TILE:
        raise UsageError(
            f"--attention blocksparse needs rows of a multiple of {_SMALLEST_TILE} tokens, not {plan.seq_len}. "
            "Use --attention vanilla."
        )
    if config.attention_dropout:
        log.warning(f"EasyDeL has no attention dropout, so the model's {config.attention_dropout} has no effect.")


def check_isolation(evaluate: Callable[[Batch], float], rows: int, seq_len: int, attention: str) -> None:
    """Kernels differ between devices, and one that ignored the segment ids would train on without a word.

    Each row holds two examples. The loss of one token of the second must not change when the first does.
    """
    place = np.tile(np.arange(seq_len), (rows, 1))
    start = seq_len // 2
    in_second = place >= start
    losses = []
    for first_example_id in (0, 1):
        ids = np.where(in_second, place % 2, first_example_id)
        batch = {
            "input_ids": ids,
            "labels": np.where(place == start + 1, ids, IGNORED),
            "position_ids": np.where(in_second, place - start, place),
            "segment_ids": np.where(in_second, 2, 1),
        }
        losses.append(evaluate(batch))
    if abs(losses[0] - losses[1]) > _ISOLATION_TOLERANCE * losses[0]:
        raise DatakitError(
            f"EasyDeL's {attention} attention lets one packed example see another on these devices. "
            "Choose another --attention."
        )


def _default_attention(device_kind: str, precision: str | None, seq_len: int) -> str:
    recent_tpu = device_kind.startswith("TPU") and not device_kind.startswith(("TPU v2", "TPU v3"))
    return "blocksparse" if recent_tpu and precision == "bf16" and seq_len % _SMALLEST_TILE == 0 else "vanilla"


class Decoder:
    """EasyDeL's counterpart of `torch_model`, whose weights it does not read."""

    def __init__(self, torch_model: Any, seq_len: int, settings: "Settings", mesh: Mesh) -> None:
        self.mesh = mesh
        self.dtype = jnp.bfloat16 if settings.precision == "bf16" else jnp.float32
        kind = mesh.devices.flat[0].device_kind
        self.attention = settings.attention or _default_attention(kind, settings.precision, seq_len)
        log.info(f"Attention kernel: {self.attention}")
        self.rotations = _rotations(torch_model, seq_len)
        self.padding_id = torch_model.get_input_embeddings().padding_idx

        config = self._config(torch_model.config, seq_len, settings.activation_checkpointing)
        config.set_model_mesh(mesh)
        build = getattr(easydel, f"{FAMILIES[torch_model.config.model_type]}Model").lazy_init
        with mesh:
            outline = build(config=config, dtype=self.dtype, param_dtype=jnp.float32, rngs=nnx.Rngs(0))
        for _, module in nnx.iter_graph(outline):
            if isinstance(module, RMSNorm):  # In bf16 its scales, which lie near 1, would not feel small updates.
                module.dtype = jnp.float32
        self.graph, self.slots, self.rest = nnx.split(outline, nnx.Param, ...)

        easydel_names = {_name(path) for path, _ in nnx.to_flat_state(self.slots)}
        torch_names = {name for name, _ in torch_model.named_parameters()}
        unmatched = (easydel_names ^ torch_names) - {_HEAD}  # `loss` applies the output layer itself.
        if unmatched:
            raise DatakitError(
                f"--model {settings.model}: only one of EasyDeL and transformers has the weight {min(unmatched)} for "
                "this config. Use the ddp or zero trainer."
            )

    def _config(self, torch_config: Any, seq_len: int, activation_checkpointing: bool) -> Any:
        # Fixed tiles: left to tune them, each host could choose its own and so compile another program.
        tile = math.gcd(seq_len, _LARGEST_TILE)
        tiles = BlockSparseAttentionConfig(
            fwd_params=FwdParams(q_blocksize=tile, kv_blocksize=tile),
            bwd_params=BwdParams(q_blocksize=tile, kv_blocksize=tile),
        )
        config_class = getattr(easydel, f"{FAMILIES[torch_config.model_type]}Config")
        return config_class(
            **{key: getattr(torch_config, key) for key in _COPIED_FROM_CONFIG if hasattr(torch_config, key)},
            head_dim=self.rotations.shape[1],
            max_position_embeddings=seq_len,
            sliding_window=None,
            attn_mechanism=self.attention,
            attn_dtype=jnp.float32 if self.attention == "vanilla" else self.dtype,  # It would round its scores.
            blocksize_q=tile,
            blocksize_k=tile,
            operation_configs={"blocksparse": tiles},
            gradient_checkpointing="nothing_saveable" if activation_checkpointing else "",
        )

    def loss(self, weights: Arrays, rows: Arrays) -> Any:
        """Summed over the `targets` of `rows`, with each example seeing only itself."""
        # On a TPU even an fp32 product is taken in bf16 unless more is asked for.
        with self.mesh, jax.default_matmul_precision("highest" if self.dtype == jnp.float32 else "default"):
            hidden = self._module(weights)(
                inputs_embeds=self._embed(weights[_EMBEDDING], rows["input_ids"]),
                position_ids=rows["position_ids"],
                mask_info=MaskInfo.from_segments(rows["segment_ids"]),  # A `segment_ids` keyword would be ignored.
            ).last_hidden_state
            head = weights[_HEAD if _HEAD in weights else _EMBEDDING].astype(self.dtype)
            logits = jnp.einsum("rtw,vw->rtv", hidden.astype(self.dtype), head)
        logits = jax.lax.with_sharding_constraint(logits, NamedSharding(self.mesh, PartitionSpec(ROWS, None, "tp")))
        targets = rows["targets"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), targets.clip(0))
        return jnp.where(targets == IGNORED, 0, losses).sum()

    def _embed(self, table: Any, ids: Any) -> Any:
        """In fp32, which keeps the residual stream in fp32 too, as it is under torch's autocast."""
        vectors = table[ids]
        if self.padding_id is not None:  # As in torch, looking up the config's pad token does not train it.
            vectors = jnp.where(ids[..., None] == self.padding_id, jax.lax.stop_gradient(vectors), vectors)
        return vectors

    def _module(self, weights: Arrays) -> Any:
        def fill(path: tuple[Any, ...], slot: Any) -> Any:
            weight = weights[_name(path)]
            return slot.replace(weight.T if path[-1] == "kernel" else weight)

        # The rest is the state of random generators, which nothing draws from.
        rest = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), self.rest)
        module = nnx.merge(self.graph, nnx.map_state(fill, self.slots), rest)
        vars(module)["frequencies"] = jnp.asarray(self.rotations)  # Takes the place of a cached property.
        return module


def _name(path: tuple[Any, ...]) -> str:
    """transformers' name for the weight at this path in EasyDeL's model."""
    return ".".join(["model", *map(str, path[:-1]), "bias" if path[-1] == "bias" else "weight"])


def _layer_types(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or ["sliding_attention"]


def _rotations(torch_model: Any, seq_len: int) -> np.ndarray:
    """Each position's cosines, then its sines. From transformers, since EasyDeL rounds its own table to bf16."""
    cosines, sines = torch_model.model.rotary_emb(torch.zeros(()), torch.arange(seq_len)[None])
    half = cosines.shape[-1] // 2
    return torch.cat([cosines[0, :, :half], sines[0, :, :half]], 1).numpy()
