import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from datakit.trainers.report import FlopCounter


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_formula_for_flops_gives_what_pytorch_counts_less_the_masked_scores(is_frozen):
    tokens = 64
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model("llama", vocab_size=100, num_hidden_layers=3, **shape)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").requires_grad_(not is_frozen)
    with FlopCounterMode(display=False) as counter:
        model(inputs_embeds=torch.randn(1, tokens, 64, requires_grad=True)).logits.sum().backward()
    masked = 12 * 3 * 64 * tokens * (tokens - 1) // 2
    batch = {"position_ids": np.arange(tokens)[None], "segment_ids": np.ones((1, tokens), int)}
    assert FlopCounter(model, is_frozen).count(batch) == pytest.approx(counter.get_total_flops() - masked, rel=0.005)
