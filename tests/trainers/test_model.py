"""Real architectures and precisions, through `ddp` as one rank in this process."""

import functools

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM, AutoTokenizer

from datakit import DatakitError
from tests.trainers.support import (
    VOCAB,
    after_step,
    assert_same,
    make_data,
    make_model,
    metrics,
    reference,
    train_here,
    validation_loss,
    watch_probe,
    write_tokenizer,
)


@pytest.mark.parametrize(
    "changes",
    [
        {"micro_batch_size": 1},
        {"micro_batch_size": 3, "eval_batch_size": 12},
        {"micro_batch_size": 64, "attention": "eager"},
        {"activation_checkpointing": True},
    ],
)
def test_how_a_step_is_computed_does_not_change_its_loss(tiny, expected, tmp_path, changes):
    lines = train_here(**tiny, out=tmp_path, **changes)
    assert_same(lines, expected, 1e-4)
    assert lines[-1]["eval_loss"] == pytest.approx(validation_loss(tmp_path / "final", tiny["data"]), abs=1e-4)


def test_the_layers_compile_once_whatever_the_lengths(tiny, expected, tmp_path, monkeypatch):
    """The forward and backward graphs are traced as for inductor, without the minute that its C++ takes."""
    graphs = []
    torch.compiler.reset()
    counters.clear()
    after_step(monkeypatch, lambda _: graphs.append(counters["stats"]["unique_graphs"]))
    losses = watch_probe(monkeypatch)
    options = {"compile": True, "activation_checkpointing": True, "micro_batch_size": 3, "eval_split": "none"}
    with torch.compiler.set_stance(force_backend="aot_eager"):
        assert_same(train_here(**tiny, out=tmp_path, **options), expected, 1e-4)
    assert losses[0].fuses_head
    assert all("function attend" in reason for reason in counters["unimplemented"])
    # Attention cuts a layer in four: before it and after it, in the layer and in its attention module.
    assert graphs == [4] * len(expected)


@pytest.mark.systems
def test_inductor_gives_the_plain_losses(tiny, expected, tmp_path):
    torch.compiler.reset()
    counters.clear()
    options = {"compile": True, "activation_checkpointing": True, "micro_batch_size": 3, "eval_split": "none"}
    assert_same(train_here(**tiny, out=tmp_path, **options), expected, 1e-4)
    assert counters["inductor"]


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_precision_follows_fp32(tiny, expected, tmp_path, monkeypatch, precision, dtype):
    seen = set()
    losses = watch_probe(monkeypatch)

    def watch(_run):
        losses[0].model.model.layers[0].mlp.register_forward_hook(lambda *call: seen.add(call[2].dtype))

    after_step(monkeypatch, watch)
    train_here(**tiny, out=tmp_path, precision=precision)
    assert seen == {dtype}
    assert_same(metrics(tmp_path), expected, 0.03)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "final").dtype == dtype


def test_an_fp16_overflow_skips_the_update_and_goes_on(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.amp, "GradScaler", functools.partial(torch.amp.GradScaler, init_scale=2.0**22))
    lines = train_here(**tiny, out=tmp_path, precision="fp16", steps=20)
    assert lines[0]["grad_norm"] is None
    assert lines[-1]["loss"] < lines[0]["loss"] - 1


# Bloom takes no position_ids, and Granite scales its logits after the output layer.
@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("llama", {"tie_word_embeddings": True}),
        ("bloom", {}),
        ("opt", {"ffn_dim": 64, "dropout": 0.0, "word_embed_proj_dim": 32, "init_std": 0.2}),
        ("granite", {"intermediate_size": 64, "logits_scaling": 0.5}),
    ],
)
def test_an_architecture_learns_and_then_generates(tmp_path, architecture, changes):
    data, model = make_data(tmp_path / "data", labels=False), make_model(tmp_path / "model", architecture, **changes)
    settings = {"steps": 40, "schedule": "constant", "final_lr": 1e-2, "weight_decay": 0, "micro_batch_size": 8}
    lines = train_here(data=data, model=model, out=tmp_path, eval_split="none", **settings)
    assert_same(lines[:4], reference(model, data, **settings | {"steps": 4}))

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "final")
    prompt = tokenizer("w2 w3 w4", return_tensors="pt")["input_ids"]
    ids = AutoModelForCausalLM.from_pretrained(tmp_path / "final").generate(prompt, max_new_tokens=2, do_sample=False)
    assert tokenizer.decode(ids[0]) == "w2 w3 w4 w5 w6"


def test_embeddings_grow_for_added_sentinels(tiny, tmp_path):
    data = make_data(tmp_path / "data", added=["<mask_1>", "<sep>"])
    train_here(data=data, model=tiny["model"], out=tmp_path, lr=0, final_lr=0, steps=1)
    before, after = (AutoModelForCausalLM.from_pretrained(folder) for folder in (tiny["model"], tmp_path / "final"))
    assert after.config.vocab_size == after.lm_head.out_features == VOCAB + 2
    assert torch.equal(after.get_input_embeddings().weight[:VOCAB], before.get_input_embeddings().weight)
    assert AutoTokenizer.from_pretrained(tmp_path / "final").convert_tokens_to_ids("<sep>") == VOCAB + 1


def test_sentinels_on_spare_rows_start_from_the_mean_unless_the_model_knows_them(tmp_path):
    data, model = make_data(tmp_path / "data", added=["<a>", "<b>"]), make_model(tmp_path / "model", vocab_size=128)
    write_tokenizer(model, added=["<a>"])
    train_here(data=data, model=model, out=tmp_path, lr=0, final_lr=0, steps=1)
    before, after = (AutoModelForCausalLM.from_pretrained(f).state_dict() for f in (model, tmp_path / "final"))
    for name in "lm_head.weight", "model.embed_tokens.weight":
        before[name][VOCAB + 1] = before[name][: VOCAB + 1].mean(0)
        assert torch.equal(after[name], before[name])


def test_a_model_that_sees_later_tokens_is_refused_with_a_way_out(tiny, tmp_path):
    model = make_model(tmp_path / "model", "bert", intermediate_size=64)
    settings = {"data": tiny["data"], "model": model, "out": tmp_path / "run", "steps": 1, "eval_split": "none"}
    with pytest.raises(DatakitError, match=r"sees later tokens.*is_decoder=true"):
        train_here(**settings)
    assert not (tmp_path / "run").exists()
    assert len(train_here(**settings, model_config="is_decoder=true")) == 1


def test_longer_rows_give_a_model_with_rotary_positions_their_length(tiny, tmp_path):
    train_here(data=make_data(tmp_path / "data", seq_len=80), model=tiny["model"], out=tmp_path, steps=1)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "final").config.max_position_embeddings == 80
