"""Finding the fastest right way to run a model, by trying it on two small packed rows.

Some models and kernels ignore the examples' boundaries without a word, and some models scale their logits after the
output layer. The rows go through the same code as a real micro-batch.
"""

import logging

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

from datakit.errors import DatakitError
from datakit.shards.examples import IGNORED
from datakit.trainers import attention
from datakit.trainers.loss import MicroBatch, PackedLoss, Packing, by_token
from datakit.trainers.model import is_out_of_memory
from datakit.trainers.settings import TorchSettings
from datakit.wording import first_line

log = logging.getLogger(__name__)

_POSITIONS = np.array([[0, 1, 2, 0, 1, 2, 3, 4], [0, 1, 2, 3, 0, 1, 2, 3]])
_SEGMENTS = np.cumsum(_POSITIONS == 0, axis=1)
_IDS = np.array([[1, 2, 3, 7, 8, 9, 5, 4], [2, 4, 6, 8, 9, 3, 1, 7]])
_OTHER_FIRST_EXAMPLES = np.where(_SEGMENTS == 1, _IDS + 1, _IDS)
_OTHER_LAST_ROW = np.stack([_IDS[0], _IDS[1] + 1])

# Relative errors: of the same arithmetic, of fp32 arithmetic in another order, and of half precision.
_SAME = 1e-5
_REORDERED = 1e-3
_HALF = 0.1
_NOISE_MARGIN = 10


@torch.no_grad()
def probe(loss: PackedLoss, settings: TorchSettings, *, shards: int = 1, may_fuse_head: bool = True) -> None:
    """Set up `loss`, once its weights are on the device. `shards` is the number of ranks that share each weight."""
    rounding = _REORDERED if settings.precision == "fp32" else _HALF
    may_fuse_head &= settings.precision != "fp16"  # Its small gradients would get the loss scale too late.

    def try_model() -> None:
        example = torch.tensor(_IDS[:1], device=loss.device)
        _check_causal(loss, example, rounding)
        loss.fuses_head = may_fuse_head and _has_plain_head(loss, example)
        loss.router_weight = _router_weight(loss, example)
        _choose_packing(loss, settings.attention is None, rounding)

    register_fsdp_forward_method(loss, "call")
    with loss.eval().autocast():
        loss.call(try_model)
    if isinstance(loss, FSDPModule):
        loss.reshard()  # The outermost weights stay whole until a backward pass, and there was none.
    if loss.packing is Packing.ALONE and shards > 1:
        raise DatakitError(
            f"The examples of {settings.model} must run one by one, and sharded weights need the same passes on "
            "all ranks. Use the zero trainer at stage 2, or ddp without --fsdp."
        )
    loss.fixed_shapes = settings.compile and loss.packing is not Packing.ALONE


def _check_causal(loss: PackedLoss, example: Tensor, rounding: float) -> None:
    changed = example.clone()
    changed[0, 1:] += 1
    before = loss.model(input_ids=example, use_cache=False).logits[0, 0]
    after = loss.model(input_ids=changed, use_cache=False).logits[0, 0]
    if _error(after, before) > rounding:
        raise DatakitError(
            f"{type(loss.model).__name__} sees later tokens, so it would learn to copy the token that it should "
            "predict. Name a decoder as --model, or add --model-config is_decoder=true if the model has that setting."
        )


def _has_plain_head(loss: PackedLoss, example: Tensor) -> bool:
    model = loss.model
    head = loss.head()
    if head is None or model.base_model is model:
        return False
    hidden = model.base_model(input_ids=example, use_cache=False)[0]
    logits = model(input_ids=example, use_cache=False).logits
    return hidden.shape[-1] == head.weight.shape[1] and _error(head.logits(hidden), logits) <= _SAME


def _router_weight(loss: PackedLoss, example: Tensor) -> float:
    """0 unless the model is a mixture of experts that is trained with a balancing loss."""
    config = loss.model.config.get_text_config()
    weight = getattr(config, "router_aux_loss_coef", None) or getattr(config, "aux_loss_coef", None)
    if not weight or not getattr(config, "num_experts_per_tok", None):
        return 0.0
    output = loss.model(input_ids=example, use_cache=False, output_router_logits=True)
    if not torch.is_tensor(getattr(output, "aux_loss", None)):
        return 0.0
    log.info(f"The Switch Transformer's router loss is added with the weight {weight:g}, and not shown in the loss.")
    return weight


def _choose_packing(loss: PackedLoss, may_choose_attention: bool, rounding: float) -> None:
    model = loss.model
    name = type(model).__name__
    alone = _logits(loss, _micro_batch(loss, _IDS))
    takes_positions = "position_ids" in loss.arguments
    if takes_positions and may_choose_attention:
        original = model.config._attn_implementation  # transformers 5 documents this name, and has no getter for it.
        loss.own_attention = _set_attention(model, attention.NAME)
        loss.packing = Packing.JOINED
        fault = _fault(loss, alone, rounding) if loss.own_attention else "it has attention code of its own"
        if fault is None:
            log.info("Attention runs over each example alone.")
            return
        log.info(f"{name} keeps its {original} attention, which costs more in long rows: {fault}.")
        loss.own_attention = False
        _set_attention(model, original)
    # FlashAttention finds the boundaries only in a batch of one row, so it fails the first and takes the second.
    for packing in Packing.ROWS, Packing.JOINED:
        loss.packing = packing
        if takes_positions and _fault(loss, alone, rounding) is None:
            return
    loss.packing = Packing.ALONE
    log.info(f"{name} cannot keep packed examples apart, so each runs on its own.")


def _fault(loss: PackedLoss, alone: Tensor, rounding: float) -> str | None:
    """Why the present packing is wrong, if it is. `alone` are the logits with each example run by itself."""
    batch = _micro_batch(loss, _IDS)
    try:
        logits = _logits(loss, batch)
        other_first = _logits(loss, _micro_batch(loss, _OTHER_FIRST_EXAMPLES))
        other_last = _logits(loss, _micro_batch(loss, _OTHER_LAST_ROW))
        loss(batch)
    except Exception as error:  # Each model class has its own way to refuse arguments.
        if is_out_of_memory(error):
            raise
        return first_line(error)
    if batch.examples.unsupported:
        return f"it has {batch.examples.unsupported}"
    # An expert's rounding depends on what else it is sent. Later tokens show how much, as they cannot leak.
    first_row = slice(_IDS.shape[1])
    noise = _error(other_last[first_row], logits[first_row])
    second = torch.tensor(_SEGMENTS.reshape(-1) == 2, device=loss.device)
    if not _error(other_first[second], logits[second]) <= min(_SAME + _NOISE_MARGIN * noise, rounding):
        return "its examples would see each other"
    if not _error(logits, alone) <= rounding:
        return "its results would change"
    return None


def _micro_batch(loss: PackedLoss, ids: np.ndarray) -> MicroBatch:
    labels = np.where(_POSITIONS == 0, IGNORED, ids)
    rows = {"input_ids": ids, "labels": labels, "position_ids": _POSITIONS, "segment_ids": _SEGMENTS}
    return MicroBatch(rows, loss.packing, loss.device)


def _logits(loss: PackedLoss, batch: MicroBatch) -> Tensor:
    return by_token([output.logits for output in loss.run(loss.model, batch)])


def _set_attention(model: transformers.PreTrainedModel, name: str) -> bool:
    """Returns whether the model could switch."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It warns of a model that cannot switch, which is no fault here.
    try:
        model.set_attn_implementation(name)
    finally:
        transformers.logging.set_verbosity(verbosity)
    return model.config._attn_implementation == name


def _error(got: Tensor, wanted: Tensor) -> float:
    size = wanted.float().norm().clamp(min=torch.finfo().tiny)
    return float((got.float() - wanted.float()).norm() / size)
