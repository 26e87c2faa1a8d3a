"""Two ranks of `ddp`, with and without --fsdp, against a plain loop. All runs share one launch."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.trainers.many_runs import train_all
from tests.trainers.plain import ARCHITECTURES, STEADY, load, make, make_multimodal, plain_loop, with_peft
from tests.trainers.support import (
    VOCAB,
    assert_same,
    checkpoint_weights,
    column,
    make_data,
    metrics,
    train_here,
    validation_loss,
)


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    """The settings of each finished run, by name."""
    folder = tmp_path_factory.mktemp("runs")
    sentinels = make_data(folder / "data", added=["<a>", "<b>"])
    multimodal = make_multimodal(folder / "multimodal-model")
    changes = {name: {"model": make(folder / f"{name}-model", name)} for name in ARCHITECTURES} | {
        "multimodal": {"model": multimodal},
        "multimodal-whole": {"model": multimodal, "fsdp": False},
        "lora": {"data": sentinels, "lora_rank": 4, "activation_checkpointing": True},
        "lora-whole": {"data": sentinels, "lora_rank": 4, "fsdp": False},
        "lora-bf16": {"data": sentinels, "lora_rank": 4, "precision": "bf16"},
        "bf16": {"precision": "bf16"},
        "fp16": {"precision": "fp16"},
        "new": {"from_scratch": True},
        "resumed": {},
        "grown": {"data": sentinels, "from_checkpoint": folder / "llama/checkpoints/step-00000004", "model": None},
    }
    for name in "qwen2", "gemma3_text":  # As most models are published. Gemma's scale, the root of 48, rounds badly.
        model = make(folder / f"{name}-model", name, hidden_size=48)
        load(model).bfloat16().save_pretrained(model)
    shared = tiny | STEADY | {"fsdp": True, "micro_batch_size": 3, "tensorboard": False}
    runs = {name: shared | {"out": folder / name} | own for name, own in changes.items()}
    train_here(**runs["resumed"] | {"fsdp": False, "steps": 1})
    output = train_all("ddp", [runs["resumed"] | {"steps": 2}, *runs.values()])
    assert output.count("world size 2,") == len(runs) + 1
    assert "UserWarning" not in output
    return runs


@pytest.mark.parametrize("name", [*ARCHITECTURES, "multimodal", "multimodal-whole", "resumed", "lora", "lora-whole"])
def test_two_ranks_give_the_plain_losses_and_weights(runs, name):
    run = runs[name]
    plain = load(run["model"])
    if "lora_rank" in run:
        plain = with_peft(plain, [0, VOCAB, VOCAB + 1])
    lines = metrics(run["out"])
    assert_same(lines, plain_loop(plain, (run["data"], 4)), 1e-4)
    assert lines[-1]["eval_loss"] == pytest.approx(validation_loss(run["out"] / "final", run["data"]), abs=1e-4)
    assert "Attention runs over each example alone" in (run["out"] / "train.log").read_text()

    final = load(run["out"] / "final").state_dict()
    wanted = plain.merge_and_unload() if "lora_rank" in run else plain
    torch.testing.assert_close(final, wanted.state_dict(), atol=1e-3, rtol=0)
    torch.testing.assert_close(checkpoint_weights(run["out"] / "checkpoints/step-00000004"), final)


@pytest.mark.parametrize(("name", "exact"), [("bf16", "llama"), ("fp16", "llama"), ("lora-bf16", "lora")])
def test_half_precision_follows_fp32(runs, name, exact):
    assert_same(metrics(runs[name]["out"]), metrics(runs[exact]["out"]), 0.03)
    final = AutoModelForCausalLM.from_pretrained(runs[name]["out"] / "final")
    assert final.dtype == (torch.float16 if name == "fp16" else torch.bfloat16)


@pytest.mark.parametrize("name", ["new", "grown"])
def test_new_weights_do_not_depend_on_sharding(runs, name, tmp_path):
    assert_same(metrics(runs[name]["out"]), train_here(**runs[name] | {"out": tmp_path, "fsdp": False}), 1e-4)


@pytest.mark.parametrize(("name", "fsdp"), [("qwen2", True), ("qwen3_moe", False), ("lora", False)])
def test_a_run_of_two_sharded_ranks_resumes_on_one(runs, name, fsdp, tmp_path):
    settings = runs[name] | {"steps": 7, "fsdp": fsdp}
    out = shutil.copytree(settings["out"], tmp_path / "resumed")
    resumed = train_here(**settings | {"out": out})
    assert "Resuming after step 4" in (out / "train.log").read_text()
    assert column(resumed) == pytest.approx(column(train_here(**settings | {"out": tmp_path / "unbroken"})), abs=1e-4)
