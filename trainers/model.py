"""Building the planned transformers model, spreading it over the ranks, and grouping its weights for an optimizer."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from datakit.errors import DatakitError
from datakit.trainers.plan import ModelPlan
from datakit.trainers.ranks import Ranks
from datakit.trainers.settings import TorchSettings
from datakit.wording import first_line

log = logging.getLogger(__name__)

DTYPES: dict[str | None, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def load_model(
    plan: ModelPlan, seed: int, dtype: torch.dtype = torch.float32, attention: str | None = None, lazily: bool = False
) -> Any:
    """The whole model on the CPU. Its new weights come from the seed, so they are the same on every rank.

    With `lazily`, pretrained layers keep their file's type, so that they stay mapped from it and take no memory.
    """
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    config = copy.deepcopy(plan.config)  # The model goes on to change it.
    with _explaining_errors():
        if plan.weights is None:
            model = _new_model(config, attention)
        else:
            config.dtype = None  # So that "auto" asks the weights.
            model = load_pretrained(plan.weights, config, "auto" if lazily else dtype, attention)
    if lazily and any(buffer.is_floating_point() and buffer.itemsize < dtype.itemsize for buffer in model.buffers()):
        return load_model(plan, seed, dtype, attention)  # It has rounded a constant, such as Gemma's embedding scale.
    _add_sentinels(model, plan, dtype)
    return model


def load_on_first_rank(
    plan: ModelPlan, settings: TorchSettings, dtype: torch.dtype, ranks: Ranks, lazily: bool = False
) -> Any:
    """Rank 0 loads the model. The others get its buffers, and unwritten weights, which take no memory yet."""
    model = ranks.on_first(lambda: load_model(plan, settings.seed, dtype, settings.attention, lazily))
    message = [dict(model.named_buffers(remove_duplicate=False)) if model else {}]
    dist.broadcast_object_list(message, 0, ranks.hosts)
    if model is None:
        model = skeleton(plan.config, plan.vocab_size, settings.attention)
        for name, buffer in message[0].items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer)
        for parameter in model.parameters():  # Swapped in place, so that tied weights stay tied.
            unwritten = torch.empty(parameter.shape, dtype=dtype)
            torch.utils.swap_tensors(parameter, torch.nn.Parameter(unwritten, parameter.requires_grad))
    return model


def load_pretrained(name: str, config: Any, dtype: torch.dtype | str, attention: str | None = None) -> Any:
    """Without `use_kernels=False`, transformers may fetch kernels from the hub, and swap them between passes."""
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, config=config, dtype=dtype, attn_implementation=attention, trust_remote_code=False, use_kernels=False
    )


def skeleton(config: Any, vocab_size: int = 0, attention: str | None = None) -> Any:
    """The model on the meta device: shapes without values."""
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise DatakitError(f"--model: a {config.model_type} model is not a causal language model. Name one that is.")
    config = copy.deepcopy(config)
    text_config = config.get_text_config()
    text_config.vocab_size = max(text_config.vocab_size, vocab_size)
    with _explaining_errors(), torch.device("meta"):
        return _new_model(config, attention)


def _new_model(config: Any, attention: str | None) -> Any:
    return transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation=attention, trust_remote_code=False
    )


@contextlib.contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors, the hub client and each model class all have errors of their own.
        if is_out_of_memory(error):
            raise
        raise DatakitError(
            f"--model: {first_line(error)}. Check that the model supports these settings, and add --from-scratch if "
            "it has no weights of these shapes."
        ) from None


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator, cuBLAS, NCCL and XLA raise plain RuntimeErrors.
    signs = ("can't allocate memory", "out of memory", "ALLOC_FAILED", "RESOURCE_EXHAUSTED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


@torch.no_grad()
def _add_sentinels(model: Any, plan: ModelPlan, dtype: torch.dtype) -> None:
    spare = list(plan.spare_ids)
    for parameter in vocabulary_weights(model):
        parameter.data = parameter.data.to(dtype)
        if spare:
            parameter[spare] = parameter[: spare[0]].mean(0)
    rows = model.get_input_embeddings().num_embeddings
    if rows < plan.vocab_size:
        log.info(f"Growing the embeddings from {rows:,} to {plan.vocab_size:,} rows for the added sentinels")
        model.resize_token_embeddings(plan.vocab_size)


def vocabulary_weights(model: Any) -> set[torch.nn.Parameter]:
    """The weights that have a row for each token."""
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    return {parameter for layer in layers for parameter in layer.parameters(recurse=False)}


def decoder_layers(model: Any) -> list[torch.nn.Module]:
    """The repeated blocks: the list of modules that holds the most weights, outside the towers."""
    in_towers = {module for tower in towers(model) for module in tower.modules()}
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    lists = [layers for layers in lists if layers not in in_towers]
    return list(max(lists, key=lambda layers: sum(weight.numel() for weight in layers.parameters()), default=[]))


def towers(model: Any) -> list[torch.nn.Module]:
    """The parts of a multimodal model that read images or sound."""
    if model.config.get_text_config() is model.config:
        return []
    decoder = model.get_decoder()
    parts = list(model.base_model.children())
    if decoder not in parts:
        return []
    return [part for part in parts if part is not decoder and part is not model.get_output_embeddings()]


def freeze_towers(model: Any) -> None:
    """Text gives them no gradient, and the ranks would wait for one."""
    for tower in towers(model):
        tower.requires_grad_(False)


def shard(root: Any, model: Any, device: torch.device, dtype: torch.dtype, frozen_dtype: torch.dtype) -> None:
    """FSDP2 for `root`, which holds `model`. Each layer in turn goes from rank 0 to all ranks, which keep a share."""
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for unit in *decoder_layers(model), *towers(model), root:
        for parameter in unit.parameters():
            if not isinstance(parameter, DTensor):
                stored_type = torch.float32 if parameter.requires_grad else frozen_dtype
                parameter.data = parameter.data.to(device, stored_type).contiguous()
                dist.broadcast(parameter.data, 0)
        fully_shard(unit, mesh=mesh, mp_policy=mixed_precision(dtype))


def mixed_precision(dtype: torch.dtype) -> MixedPrecisionPolicy:
    # Autocast decides the type of a layer's inputs. FSDP's cast would also round the rotary embeddings.
    return MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)


def wrap_layers(model: Any, settings: TorchSettings, **compile_options: Any) -> None:
    """Apply --compile and --activation-checkpointing to each layer. All layers share the compiled code.

    Only `forward` is replaced, so the weights keep their names, and the hooks of FSDP and DeepSpeed stay outside.
    Checkpointing goes around compiling: inside, it would keep a layer with uncompiled attention from compiling at all.
    """
    for layer in decoder_layers(model):
        if settings.compile:
            layer.forward = torch.compile(layer.forward, **compile_options)
        if settings.activation_checkpointing:
            layer.forward = functools.partial(_recomputed, layer.forward)


def _recomputed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(functools.partial(forward, **options), *arguments, use_reentrant=False)


def parameter_groups(model: Any, weight_decay: float, sentinel_lr_factor: float = 1.0) -> list[dict[str, Any]]:
    """The trained weights for an optimizer: matrices, which decay; biases and norms; and LoRA's sentinel embeddings."""
    matrices: dict[str, Any] = {"params": [], "weight_decay": weight_decay}
    vectors: dict[str, Any] = {"params": [], "weight_decay": 0.0}
    sentinels: dict[str, Any] = {"params": [], "weight_decay": weight_decay, "lr_factor": sentinel_lr_factor}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if "trainable_tokens" in name:
            sentinels["params"].append(parameter)
        elif parameter.ndim > 1:
            matrices["params"].append(parameter)
        else:
            vectors["params"].append(parameter)
    return [group for group in (matrices, vectors, sentinels) if group["params"]]


def set_learning_rate(optimizer: Any, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * group.get("lr_factor", 1.0)


def clip_gradient(model: Any, max_norm: float) -> torch.Tensor:
    """Returns the norm of the whole gradient before clipping. A `max_norm` of 0 does not clip."""
    return gather(torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm or float("inf")))


def gather(tensor: torch.Tensor) -> torch.Tensor:
    """The whole of a tensor that may be sharded. All ranks must call it."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
