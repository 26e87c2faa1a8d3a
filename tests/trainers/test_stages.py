"""Runs that start from another run's checkpoint, through `ddp` in this process."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from datakit import DatakitError, Loader
from datakit.trainers.run import Run
from tests.trainers.support import (
    NEXT_STAGE,
    VOCAB,
    assert_same,
    make_data,
    metrics,
    reference,
    reference_stages,
    train_here,
    validation_loss,
)

CHECKPOINT = "checkpoints/step-00000008"


@pytest.fixture(scope="module")
def first(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("first")
    train_here(**tiny, out=out)
    return out


def test_a_next_stage_keeps_the_optimizer_and_resumes_without_the_first(tiny, first, tmp_path):
    mix = {make_data(tmp_path / name, seed=seed, seq_len=80): seed for name, seed in (("a", 1), ("b", 3))}
    source = shutil.copytree(first, tmp_path / "first") / CHECKPOINT
    settings = NEXT_STAGE | {"from_checkpoint": source, "out": tmp_path / "next"}
    settings["data"] = [f"{folder}={weight}" for folder, weight in mix.items()]
    assert len(train_here(**settings, max_time="0s")) == 1
    shutil.rmtree(tmp_path / "first")
    lines = train_here(**settings)
    assert_same(lines, reference_stages(tiny["model"], (tiny["data"], {}), (mix, NEXT_STAGE))[1], 1e-4)
    assert AutoConfig.from_pretrained(tmp_path / "next/final").max_position_embeddings == 80


def test_a_checkpoint_as_the_model_gives_only_its_weights(tiny, first, tmp_path):
    source = shutil.copytree(first, tmp_path / "first") / CHECKPOINT
    settings = NEXT_STAGE | {"data": tiny["data"], "model": source, "out": tmp_path / "next"}
    train_here(**settings, max_time="0s")
    shutil.rmtree(tmp_path / "first")
    assert_same(train_here(**settings), reference(first / "final", tiny["data"], **NEXT_STAGE), 1e-4)


@pytest.mark.parametrize("flag", ["model", "from_checkpoint"])
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_next_stage_may_bring_new_sentinels(tiny, tmp_path, flag, lora_rank):
    train_here(**tiny, out=tmp_path / "first", lora_rank=lora_rank)
    data = make_data(tmp_path / "data", added=["<a>", "<b>"])
    start = {flag: tmp_path / "first" / CHECKPOINT}
    train_here(data=data, **start, out=tmp_path / "next", steps=1, lr=0, final_lr=0)
    before, after = (AutoModelForCausalLM.from_pretrained(tmp_path / run / "final") for run in ("first", "next"))
    assert after.config.vocab_size == VOCAB + 2
    for name, weight in before.state_dict().items():
        assert after.state_dict()[name][: len(weight)].allclose(weight, atol=1e-6), name


@pytest.mark.parametrize("flag", ["model", "from_checkpoint"])
def test_a_checkpoint_without_a_config_starts_no_run(tiny, first, tmp_path, flag):
    checkpoint = shutil.copytree(first, tmp_path / "first") / CHECKPOINT
    (checkpoint / "config.json").unlink()
    with pytest.raises(DatakitError, match=r"has no config\. Resume its run for a step"):
        train_here(data=tiny["data"], **{flag: checkpoint}, out=tmp_path / "next")


def test_a_next_stage_reads_the_rows_that_earlier_ones_have_not(tiny, tmp_path, monkeypatch):
    """The first source has 44 rows, and the three stages read 16, 12 and 16 of them."""
    other = make_data(tmp_path / "other", seed=1)
    read = []
    steps = Run.steps

    def noting(run):
        for step in steps(run):
            read.extend(row.tobytes() for row in step.batch["input_ids"])
            yield step

    monkeypatch.setattr(Run, "steps", noting)
    train_here(**tiny, out=tmp_path / "one", steps=2)
    second = {"data": [other, tiny["data"]], "from_checkpoint": tmp_path / "one", "out": tmp_path / "two", "seed": 9}
    train_here(**second, steps=1)
    train_here(**second, steps=3)
    train_here(
        data=tiny["data"], from_checkpoint=tmp_path / "two", out=tmp_path / "three", steps=4, global_batch_size=4
    )
    rows = [batch["input_ids"].tobytes() for batch in Loader(tiny["data"], "train", 1).evaluation()]
    assert sorted(row for row in read if row in rows) == sorted(rows)
    assert "going on after the 0.636 epochs of earlier stages" in (tmp_path / "three/train.log").read_text()


def test_a_stage_after_a_stored_checkpoint_goes_on_in_its_data_and_says_what_is_not_known(tmp_path):
    fixtures = Path(__file__).parents[1] / "fixtures"
    earlier = shutil.copytree(fixtures / "released/0550619/runs/fsdp", tmp_path / "earlier")
    train_here(data=fixtures / "v1/examples", from_checkpoint=earlier, out=tmp_path / "next", steps=1)
    assert "going on after" in (tmp_path / "next/train.log").read_text()
    assert "did not record its data" in (tmp_path / "next/final/README.md").read_text()
    assert str(earlier) in json.loads((tmp_path / "next/run.json").read_text())["unlisted"]


def test_a_next_stage_may_change_the_rotary_base(tiny, first, tmp_path):
    change = "rope_parameters.rope_theta=3"
    (line,) = train_here(
        data=tiny["data"], from_checkpoint=first, out=tmp_path, model_config=change, steps=1, lr=0, final_lr=0
    )
    assert AutoConfig.from_pretrained(tmp_path / "final").rope_parameters["rope_theta"] == 3
    assert line["initial_eval_loss"] == pytest.approx(validation_loss(tmp_path / "final", tiny["data"]), abs=1e-4)
    assert line["initial_eval_loss"] != pytest.approx(metrics(first)[-1]["eval_loss"], abs=1e-4)


def test_what_does_not_fit_the_checkpoint_is_refused(tiny, first, tmp_path):
    other = make_data(tmp_path / "other", prefix="x")
    for changes, message in [
        ({"data": other}, "id 1 is 'x1' in the data and 'w1' in the model"),
        ({"precision": "bf16"}, "--precision fp32, not bf16.*as --model"),
        ({"model": other}, "was written with --model .*model, not .*other"),
        ({"lora_rank": 2}, "--lora-rank .*, not 2"),
        ({"model_config": "intermediate_size=8"}, "cannot be loaded.*Leave out any --model-config"),
        ({"out": first}, "holds a run with --from-checkpoint None"),
    ]:
        with pytest.raises(DatakitError, match=message):
            train_here(**{"data": tiny["data"], "from_checkpoint": first, "out": tmp_path / "next"} | changes)


def test_an_attempt_that_saved_nothing_leaves_no_weights_to_a_run_of_another_model(tiny, first, expected, tmp_path):
    train_here(data=tiny["data"], model=first / CHECKPOINT, out=tmp_path, steps=1)
    shutil.rmtree(tmp_path / "checkpoints")
    shutil.rmtree(tmp_path / "final")
    assert_same(train_here(**tiny, out=tmp_path), expected)
    assert not (tmp_path / "initial-model").exists()
