"""What the probe makes of real architectures, and that a step then equals running each example alone."""

import numpy as np
import pytest
import torch

from datakit.trainers import ddp
from datakit.trainers.loss import PackedLoss, Packing
from datakit.trainers.probe import probe
from tests.trainers.plain import MIXTURE, SLIDING, STEADY, load, make, plain_loop, with_peft
from tests.trainers.support import assert_same, train_here, watch_probe


@pytest.mark.parametrize(
    ("architecture", "changes", "packing", "fuses_head"),
    [
        ("gemma2", {}, Packing.JOINED, True),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 4}, Packing.JOINED, True),
        ("granite", {"intermediate_size": 64, "logits_scaling": 0.5}, Packing.JOINED, False),
        ("gpt_oss", MIXTURE | SLIDING, Packing.ROWS, True),  # It has attention sinks.
        ("phimoe", MIXTURE | {"sliding_window": 12, "router_jitter_noise": 0.0}, Packing.ROWS, True),
        ("lfm2", {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]}, Packing.ALONE, True),
    ],
)
def test_a_model_runs_in_the_fastest_way_that_is_right(
    tiny, tmp_path, monkeypatch, architecture, changes, packing, fuses_head
):
    losses = watch_probe(monkeypatch)
    model = make(tmp_path / "model", architecture, **changes)
    lines = train_here(data=tiny["data"], model=model, out=tmp_path, micro_batch_size=3, **STEADY)
    assert_same(lines, plain_loop(load(model), (tiny["data"], 4)), 1e-4)
    assert (losses[0].packing, losses[0].fuses_head) == (packing, fuses_head)


@pytest.mark.parametrize(("architecture", "changes"), [("llama", {}), ("granite", {"logits_scaling": 0.5})])
def test_mere_padding_has_no_loss_and_gives_every_weight_a_gradient(tmp_path, architecture, changes):
    """Otherwise the other ranks would wait for this one's gradients."""
    loss = PackedLoss(load(make(tmp_path, architecture, intermediate_size=8, **changes)), torch.device("cpu"))
    probe(loss, ddp.Settings(("data",), "model", "out", precision="fp32"))
    zeros = np.zeros((2, 32), int)
    rows = {"input_ids": zeros, "position_ids": zeros, "segment_ids": zeros, "labels": zeros - 100}
    value = loss(*loss.micro_batches(rows, 2))
    value.backward()
    assert value == 0
    assert not any(parameter.grad.any() for parameter in loss.parameters())


@pytest.mark.parametrize(("architecture", "lora_rank"), [("qwen3_moe", 0), ("gemma2", 4)])
def test_compiled_layers_work_with_a_router_lora_and_sharding(tiny, tmp_path, architecture, lora_rank):
    """Traced by the real compiler, without the minute that generating C++ takes."""
    model = make(tmp_path / "model", architecture)
    settings = STEADY | {"compile": True, "fsdp": True, "lora_rank": lora_rank, "eval_split": "none"}
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="eager"):
        lines = train_here(data=tiny["data"], model=model, out=tmp_path, **settings)
    plain = with_peft(load(model)) if lora_rank else load(model)
    assert_same(lines, plain_loop(plain, (tiny["data"], 4)), 1e-4)
