"""`ddp --lora-rank`, as one rank in this process, against a plain PEFT loop."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from datakit.errors import UsageError
from datakit.trainers.weights import SavedTensors
from tests.trainers.plain import STEADY, load, make, plain_loop, with_peft
from tests.trainers.support import (
    VOCAB,
    assert_same,
    checkpoint_weights,
    column,
    make_data,
    train_here,
    validation_loss,
    watch_probe,
)

LORA = STEADY | {"lora_rank": 4}
SENTINELS = [0, VOCAB, VOCAB + 1]  # The end-of-text token is trained with them.


def saved_weights(checkpoint):
    saved = SavedTensors(str(checkpoint))
    return {key: saved.read(key) for key in saved.shapes if key.startswith("model/")}


@pytest.fixture(scope="module")
def infill_data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("infill") / "data", added=["<a>", "<b>"])


# Llama's head is its own, Qwen's is tied, and Gemma also scales its embeddings and caps its logits.
@pytest.mark.parametrize(("architecture", "fsdp"), [("llama", False), ("qwen2", True), ("gemma2", False)])
def test_it_trains_adapters_and_sentinels_as_peft_does(infill_data, tmp_path, architecture, fsdp):
    model = make(tmp_path / "model", architecture)
    lines = train_here(data=infill_data, model=model, out=tmp_path, fsdp=fsdp, **LORA)
    plain = with_peft(load(model), SENTINELS)
    assert_same(lines, plain_loop(plain, (infill_data, 4)), 1e-4)
    assert lines[-1]["eval_loss"] == pytest.approx(validation_loss(tmp_path / "final", infill_data), abs=1e-4)

    wanted = plain.merge_and_unload().state_dict()
    torch.testing.assert_close(load(tmp_path / "final").state_dict(), wanted, atol=2e-4, rtol=0)
    checkpoint = tmp_path / "checkpoints/step-00000004"
    torch.testing.assert_close(checkpoint_weights(checkpoint), wanted, atol=2e-4, rtol=0)
    opened = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(opened.state_dict(), wanted, atol=2e-4, rtol=0)


def test_the_sentinels_alone_learn_at_their_own_learning_rate(infill_data, tmp_path):
    """Adam's first step moves each weight that has a gradient by the rate."""
    settings = LORA | {"data": infill_data, "model": make(tmp_path / "model", "qwen2"), "steps": 1, "weight_decay": 0}
    saved = []
    for factor in (0, 1, 10):
        train_here(**settings, out=tmp_path / str(factor), sentinel_lr_factor=factor)
        saved.append(saved_weights(tmp_path / f"{factor}/checkpoints/step-00000001"))
    still, usual, quick = saved
    moved = [name for name in still if not torch.equal(still[name], usual[name])]
    assert moved and all("trainable_tokens" in name for name in moved)
    for name in still:
        torch.testing.assert_close(quick[name] - still[name], 10 * (usual[name] - still[name]), atol=1e-5, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_plain_text_trains_only_the_adapters_and_resumes(tmp_path):
    data = make_data(tmp_path / "data", labels=False)
    model = make(tmp_path / "model", "gpt2")
    settings = LORA | {"data": data, "model": model, "out": tmp_path, "activation_checkpointing": True}
    train_here(**settings | {"steps": 2})
    assert_same(train_here(**settings), plain_loop(with_peft(load(model)), (data, 4)), 1e-4)
    saved = saved_weights(tmp_path / "checkpoints/step-00000004")
    assert {name.split(".")[-3] for name in saved} == {"lora_A", "lora_B"}


def test_frozen_weights_have_the_training_precision_and_the_fast_paths_stay_on(
    infill_data, tiny, tmp_path, monkeypatch
):
    losses = watch_probe(monkeypatch)
    settings = LORA | {"data": infill_data, "model": tiny["model"]}
    half = train_here(**settings, out=tmp_path / "bf16", precision="bf16")
    types = {(parameter.requires_grad, parameter.dtype) for parameter in losses[0].parameters()}
    assert types == {(False, torch.bfloat16), (True, torch.float32)}
    assert losses[0].own_attention and losses[0].fuses_head
    assert column(half) == pytest.approx(column(train_here(**settings, out=tmp_path / "fp32")), abs=0.03)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "bf16/final").dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"lora_rank": 4, "from_scratch": True}, "--from-scratch"), ({"lora_alpha": 4}, "without --lora-rank")],
)
def test_settings_that_cannot_work_are_refused(tiny, tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        train_here(**tiny, out=tmp_path, **settings)
