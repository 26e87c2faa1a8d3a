"""How `trainium` splits, reads and draws weights, and which models it refuses."""

import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from datakit.errors import DatakitError, UsageError
from datakit.shards.output import open_tokens
from datakit.trainers import trainium
from datakit.trainers.model import skeleton
from datakit.trainers.neuron.initial_weights import initial_weights
from datakit.trainers.neuron.llama import check_model, own_box, split_dimension
from datakit.trainers.plan import ModelPlan, plan_model
from datakit.trainers.settings import from_keywords


def settings(**given):
    return from_keywords(trainium.Settings, given)


def joined(plan, size, seed=0):
    """Every rank's share of every weight, put together again."""
    ranks = [dict(initial_weights(plan, seed, rank, size)) for rank in range(size)]
    return {
        name: own if split_dimension(name) is None else torch.cat([rank[name] for rank in ranks], split_dimension(name))
        for name, own in ranks[0].items()
    }


def test_the_7b_recipe_builds_on_the_meta_device(tiny):
    recipe = settings(config="codegen25", data=tiny["data"])
    plan = plan_model(recipe.model, recipe, open_tokens(tiny["data"]))
    check_model(plan, recipe)
    model = skeleton(plan.config)
    norms = 65 * 4096
    expected = 2 * 51_200 * 4096 + 32 * (4 * 4096**2 + 3 * 4096 * 11_008) + norms
    assert all(parameter.is_meta for parameter in model.parameters())
    assert model.num_parameters() == expected == 6_895_702_016
    boxes = [own_box(name, weight.shape, 7, recipe.tensor_parallel) for name, weight in model.named_parameters()]
    assert sum(math.prod(map(len, box)) for box in boxes) == (expected - norms) // 8 + norms


def test_new_weights_follow_the_seed_and_not_the_ranks():
    sizes = {"hidden_size": 300, "intermediate_size": 540, "num_attention_heads": 6, "num_hidden_layers": 1}
    plan = ModelPlan(None, AutoConfig.for_model("llama", vocab_size=601, mlp_bias=True, **sizes), 601, 32)
    one, three, other = (joined(plan, size, seed) for size, seed in ((1, 1), (3, 1), (1, 2)))
    for name, weight in one.items():
        assert torch.equal(three[name], weight)
        if weight.ndim == 1:
            assert set(weight.tolist()) == {0.0 if name.endswith("bias") else 1.0}
        else:
            assert (weight.mean(), weight.std()) == pytest.approx((0, 0.02), abs=4e-4)
    drawn = torch.cat([weight.flatten() for weights in (one, other) for weight in weights.values() if weight.ndim == 2])
    assert len(drawn.unique()) > 0.95 * len(drawn)  # No tile repeats another.


def test_pickled_weights_load_and_wrong_ones_are_named(tiny, tmp_path):
    config = AutoConfig.from_pretrained(tiny["model"])
    plan = ModelPlan(str(tmp_path), config, config.vocab_size, 32)

    def load():
        return joined(plan, 2)

    with pytest.raises(DatakitError, match=r"cannot read its weights .* --from-scratch"):
        load()
    tensors = {name: t.bfloat16() for name, t in load_file(Path(tiny["model"], "model.safetensors")).items()}
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(load(), tensors, rtol=0, atol=0, check_dtype=False)
    config.num_hidden_layers = 3
    with pytest.raises(DatakitError, match=r"layers\.2\.self_attn\.q_proj\.weight of shape \(32, 32\).* have none"):
        load()
    config.intermediate_size = 32
    with pytest.raises(DatakitError, match=r"gate_proj\.weight of shape \(32, 32\), and its weights have \(64, 32\)"):
        load()


@pytest.mark.parametrize(
    ("changes", "config", "message"),
    [
        ({"tensor_parallel": 3}, {}, "does not divide the 4 attention heads.* choose from: 1, 2.$"),
        ({"tensor_parallel": 4}, {}, "does not divide the 2 key-value heads"),
        ({"tensor_parallel": 2}, {"intermediate_size": 63}, "does not divide the 63 MLP units.* choose from: 1.$"),
        ({"tensor_parallel": 2, "sequence_parallel": True}, {}, "does not divide the 33 tokens of a row"),
        ({}, {"quantization_config": {"bits": 4}}, "is quantized"),
        ({"attention": "flash_attention_2"}, {}, "Choose sdpa or eager"),
        ({"backend": "nxd", "precision": "fp16"}, {}, "Choose --precision bf16"),
        ({"backend": "nxd", "compile": True}, {}, "Leave out --compile"),
    ],
)
def test_refusals_say_the_way_out(tiny, changes, config, message):
    model = AutoConfig.from_pretrained(tiny["model"])
    model.update(config)
    with pytest.raises(UsageError, match=message):
        check_model(ModelPlan(None, model, 96, 33), settings(**tiny, out="out", **changes))
