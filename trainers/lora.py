"""LoRA through PEFT: on every linear layer of the decoder's blocks, with the sentinels' embeddings trained whole."""

import copy
import functools
import logging
from collections.abc import Sequence
from typing import Any

import peft
import torch
import transformers
from torch import Tensor
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from datakit.errors import DatakitError
from datakit.trainers.model import decoder_layers, gather, load_pretrained
from datakit.trainers.plan import ModelPlan
from datakit.trainers.ranks import Ranks
from datakit.wording import first_line

log = logging.getLogger(__name__)

_ADAPTER = "default"


def add_lora(model: Any, plan: ModelPlan, rank: int, alpha: int, seed: int) -> peft.PeftModel:
    """Change the model in place, and freeze the rest of it. The wrapper that is returned is only for saving."""
    sentinel_ids = list(plan.sentinel_ids)
    names = {module: name for name, module in model.named_modules()}
    parts = [part for layer in decoder_layers(model) for part in layer.modules()]
    targets = [part for part in parts if type(part) in (torch.nn.Linear, Conv1D)]
    if not targets:
        raise DatakitError(f"{type(model).__name__} has no linear layers for LoRA. Leave out --lora-rank.")
    # An output layer that is tied to the embeddings follows them by itself.
    tables = [model.get_input_embeddings()]
    if model.get_output_embeddings().weight is not tables[0].weight:
        tables.append(model.get_output_embeddings())
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        target_modules=[names[target] for target in targets],
        fan_in_fan_out=isinstance(targets[0], Conv1D),
        trainable_token_indices={names[table]: sentinel_ids for table in tables} if sentinel_ids else None,
    )
    torch.manual_seed(seed)
    adapted = peft.get_peft_model(model, config)
    adapted.peft_config[_ADAPTER].base_model_name_or_path = plan.lasting_name

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.data = parameter.data.float()
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            layer.forward = functools.partial(_adapted_linear, layer)  # type: ignore[method-assign]
    if sentinel_ids:
        _speed_up_sentinels(model, sentinel_ids)
    log.info(
        f"LoRA of rank {rank} and alpha {alpha} trains {sum(map(torch.numel, trained)):,} parameters, "
        f"with the embeddings of {len(sentinel_ids)} special tokens"
    )
    return adapted


def _adapted_linear(layer: Any, inputs: Tensor) -> Tensor:
    """PEFT's result, without its copy of the inputs in fp32 and its three passes over tensors of the output's size."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs = layer.base_layer(rows)
    narrow = layer.lora_A[_ADAPTER](rows) * layer.scaling[_ADAPTER]
    outputs.addmm_(narrow, layer.lora_B[_ADAPTER].weight.T.to(outputs.dtype))
    return outputs.unflatten(0, inputs.shape[:-1])


def _speed_up_sentinels(model: Any, sentinel_ids: Sequence[int]) -> None:
    """PEFT would copy the whole table in each pass, take the gradient of all of it, and wait for the device."""
    embedding = model.get_input_embeddings()
    for table in embedding, model.get_output_embeddings():  # `PackedLoss.head` reads the second.
        table.register_buffer("sentinel_ids", torch.tensor(sentinel_ids), persistent=False)
    embedding.forward = functools.partial(_embed, embedding)


def _embed(embedding: Any, ids: Tensor) -> Tensor:
    frozen = embedding.original_module(ids)
    matches = ids[..., None] == embedding.sentinel_ids
    rows = embedding.token_adapter.trainable_tokens_delta[_ADAPTER]
    trained = functional.embedding(matches.byte().argmax(-1), rows).to(frozen.dtype)
    scale: Any = getattr(embedding.original_module, "embed_scale", 1.0)  # Gemma's.
    if torch.is_tensor(scale):
        scale = scale.to(frozen.dtype)
    return torch.where(matches.any(-1, keepdim=True), trained * scale, frozen)


def save_adapter(adapted: peft.PeftModel, folder: str, ranks: Ranks) -> None:
    """Write a folder that PEFT opens. New embeddings are all among the trained weights."""
    weights = {name: gather(weight) for name, weight in adapted.named_parameters() if weight.requires_grad}
    if ranks.rank == 0:
        adapted.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)


def merged_model(folder: str, config: Any, dtype: torch.dtype = torch.float32) -> transformers.PreTrainedModel:
    """An adapter's base model, with the adapter merged into it. `config` is that of the trained model."""
    base = str(peft.LoraConfig.from_pretrained(folder).base_model_name_or_path)
    base_config = copy.deepcopy(config)
    try:
        base_rows = transformers.AutoConfig.from_pretrained(base, trust_remote_code=False).get_text_config().vocab_size
        base_config.get_text_config().vocab_size = base_rows
        model = load_pretrained(base, base_config, dtype)
    except Exception as error:  # safetensors, the hub client and each model class all have errors of their own.
        raise DatakitError(
            f"{folder}: its base model {base} cannot be loaded ({first_line(error)}). Put that model back, or change "
            "base_model_name_or_path in adapter_config.json."
        ) from None
    model.resize_token_embeddings(config.get_text_config().vocab_size, mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, folder, torch_device="cpu").merge_and_unload()


def save_merged(folder: str, adapter: str, config: Any, dtype: torch.dtype, ranks: Ranks) -> None:
    """Write the base model with a saved adapter merged into it. It is loaded anew, since PEFT cannot merge shards."""
    if ranks.rank == 0:
        merged_model(adapter, config, dtype).to(dtype).save_pretrained(folder)
