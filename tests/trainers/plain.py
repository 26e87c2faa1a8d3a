"""Tiny models of real architectures, and a plain transformers or PEFT loop that runs each example alone."""

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from datakit import Loader
from tests.trainers.support import SETTINGS, VOCAB, make_model, write_tokenizer

# A constant rate, so that the plain loop needs no schedule, and a run can be lengthened.
STEADY = {"steps": 4, "schedule": "constant", "warmup_steps": 0, "lr": 3e-3, "final_lr": 3e-3}

_GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": None}
SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
MIXTURE = _GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
# Each has what is most easily got wrong, at a strength that shows in the loss.
ARCHITECTURES = {
    "llama": {},
    "qwen2": _GROUPED | {"tie_word_embeddings": True},
    "gemma2": _GROUPED
    | SLIDING
    | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gemma3_text": _GROUPED | SLIDING,
    "qwen3_moe": MIXTURE | {"moe_intermediate_size": 16},
}


def make(folder, architecture, **changes):
    return make_model(folder, architecture, **ARCHITECTURES.get(architecture, {}) | changes)


def make_multimodal(folder):
    """Gemma 3 with its vision tower."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = sizes | ARCHITECTURES["gemma3_text"] | {"vocab_size": VOCAB, "initializer_range": 0.2}
    vision = sizes | {"intermediate_size": 16, "image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    write_tokenizer(folder)
    return str(folder)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def with_peft(model, sentinels=None):
    tables = None
    if sentinels:
        torch.manual_seed(SETTINGS["seed"])
        model.resize_token_embeddings(VOCAB + 2)
        names = ["embed_tokens"] if model.config.tie_word_embeddings else ["embed_tokens", "lm_head"]
        tables = dict.fromkeys(names, sentinels)
    torch.manual_seed(SETTINGS["seed"])
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", trainable_token_indices=tables)
    return peft.get_peft_model(model, config)


def plain_loop(model, *stages):
    """Train on each stage (data, steps) in turn, with one optimizer. Returns the last stage's metrics."""
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    groups = [{"params": [p], "weight_decay": SETTINGS["weight_decay"] * (p.ndim > 1)} for p in trained]
    optimizer = torch.optim.AdamW(groups, lr=STEADY["lr"])
    for data, steps in stages:
        loader = Loader(data, global_batch_size=SETTINGS["global_batch_size"], seed=SETTINGS["seed"])
        lines = []
        for step in range(1, steps + 1):
            loss = _backward(model, loader.batch(step - 1))
            norm = torch.nn.utils.clip_grad_norm_(trained, SETTINGS["max_grad_norm"])
            optimizer.step()
            optimizer.zero_grad()
            lines.append({"step": step, "loss": loss, "grad_norm": norm.item(), "lr": STEADY["lr"]})
    return lines


def _backward(model, batch):
    """Returns the mean cross-entropy."""
    router_weight = getattr(model.config, "router_aux_loss_coef", 0)
    total = int((batch["labels"] != -100).sum())
    mean = 0.0
    for ids, labels, segments in zip(batch["input_ids"], batch["labels"], batch["segment_ids"], strict=True):
        for segment in range(1, segments.max() + 1):
            wanted = torch.tensor(labels[segments == segment])[1:]
            options = {"output_router_logits": True} if router_weight else {}
            output = model(input_ids=torch.tensor(ids[segments == segment])[None], **options)
            loss = torch.nn.functional.cross_entropy(output.logits[0, :-1], wanted, reduction="sum") / total
            mean += loss.item()
            if router_weight:
                loss = loss + router_weight * output.aux_loss * (wanted != -100).sum() / total
            loss.backward()
    return mean
