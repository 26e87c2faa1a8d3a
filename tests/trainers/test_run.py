"""What `Run` does for every trainer, through `ddp` as one rank in this process."""

import errno
import json
import logging
import math
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from datakit import DatakitError, Loader, storage, trainers
from datakit.trainers import ranks, weights
from datakit.trainers.loss import PackedLoss
from datakit.trainers.run import Run
from datakit.trainers.settings import OutOfMemory
from tests.trainers.support import (
    SETTINGS,
    VOCAB,
    after_step,
    assert_same,
    column,
    make_data,
    make_model,
    metrics,
    reference,
    saved_steps,
    train_here,
    validation_loss,
    write_tokenizer,
)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_new_model_gets_as_many_positions_as_a_row_has(tiny, tmp_path):
    model = make_model(tmp_path / "short", "gpt2", n_positions=16)
    train_here(**tiny | {"model": model}, from_scratch=True, steps=1, out=tmp_path / "run")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "run/final").config.n_positions == 32


def test_a_model_that_does_not_fit_the_data_is_refused_before_anything_is_written(tiny, tmp_path):
    other = make_model(tmp_path / "other")
    write_tokenizer(other, prefix="x")
    taken = make_model(tmp_path / "taken", vocab_size=VOCAB + 1)
    write_tokenizer(taken, added=["<think>"])
    bare = make_model(tmp_path / "bare", vocab_size=50)
    for path in Path(bare).glob("tokenizer*"):
        path.unlink()
    for changes, message in [
        ({"model": other}, "id 1 is 'w1' in the data and 'x1' in the model"),
        ({"model": taken, "data": make_data(tmp_path / "data", added=["<sep>"])}, "id 96 is '<sep>' in the data"),
        ({"model": bare}, "it has 96 ids, and the model has 50"),
        ({"model": make_model(tmp_path / "short", "gpt2", n_positions=16)}, "--seq-len 16"),
        ({"model": tmp_path / "absent"}, "cannot read its config"),
        ({"model": "tiny"}, "--from-scratch"),
        ({"model_config": "hiden_size=8"}, 'a llama model has no "hiden_size". Did you mean "hidden_size"'),
        ({"model_config": "rope_theta=8"}, 'Did you mean "rope_parameters.rope_theta"'),
        ({"model_config": "hidden_size"}, "takes KEY=VALUE"),
        ({"model_config": "hidden_size=wide"}, "expected int"),
        ({"from_checkpoint": tiny["model"]}, "no checkpoint is there"),
        ({"eval_split": "test"}, 'no split "test"'),
    ]:
        with pytest.raises(DatakitError, match=message):
            train_here(**tiny | changes, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_from_scratch_takes_only_the_config(tiny, tmp_path):
    settings = {"data": tiny["data"], "model": "tiny", "from_scratch": True, "steps": 2}
    settings["model_config"] = ["hidden_size=16", "vocab_size=10"]
    first, again, other = (
        column(train_here(**settings, out=tmp_path / name, seed=seed))
        for name, seed in zip("abc", (1, 1, 2), strict=True)
    )
    assert first == again != other
    assert first[0] == pytest.approx(math.log(VOCAB), abs=0.1)
    config = AutoModelForCausalLM.from_pretrained(tmp_path / "a/final").config
    assert (config.vocab_size, config.head_dim, config.eos_token_id) == (VOCAB, 8, 0)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_resuming_with_dropout_is_exact_after_the_disk_fills_while_saving(tiny, tmp_path, monkeypatch, precision):
    model = make_model(tmp_path / "model", "gpt2", resid_pdrop=0.3)
    settings = {"data": tiny["data"], "model": model, "save_every": 3, "precision": precision}
    unbroken = train_here(**settings, out=tmp_path / "unbroken")
    save = weights.save_checkpoint

    def save_until_full(*arguments):
        save(*arguments)
        if len(metrics(tmp_path / "broken")) == 6:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(DatakitError, match=r"No space left.*free some space"):
        patch.setattr(weights, "save_checkpoint", save_until_full)
        train_here(**settings, out=tmp_path / "broken")
    assert saved_steps(tmp_path / "broken") == [3]
    assert len(list(tmp_path.glob("broken/**/*.distcp"))) == 1  # The unfinished one has given its space back.
    with open(tmp_path / "broken/metrics.jsonl", "a") as file:
        file.write('{"step": 7, "lo')
    settings["precision"] = None  # A resumed run keeps its own.
    assert column(train_here(**settings, out=tmp_path / "broken")) == column(unbroken)
    assert sorted(os.listdir(tmp_path / "broken/checkpoints")) == ["step-00000006", "step-00000008"]
    assert len({(tmp_path / name / "final/model.safetensors").read_bytes() for name in ("broken", "unbroken")}) == 1


def test_a_disk_that_fills_under_the_metrics_is_explained(tiny, tmp_path, monkeypatch):
    def fill_disk(run):
        with open("/dev/full", "wb") as full:
            os.dup2(full.fileno(), run._reporter._file.fileno())

    after_step(monkeypatch, fill_disk)
    with pytest.raises(DatakitError, match=r"No space left.*The same command then resumes"):
        train_here(**tiny, out=tmp_path)


def test_a_rerun_changes_nothing_and_other_settings_are_refused_by_name(tiny, tmp_path):
    out = tmp_path / "out"
    lines = train_here(**tiny, out=out, keep_last=0, save_every=2)
    assert train_here(**tiny, out=out) == lines
    assert saved_steps(out) == [2, 4, 6, 8]
    before = files(out)
    for changes, message in [
        ({"lr": 0.5}, "--lr 0.01, not 0.5.*--allow-changes"),
        ({"seed": 4, "allow_changes": True}, "--seed 3, not 4"),
        ({"data": make_data(tmp_path / "other", seed=1)}, "fingerprint"),
        ({"steps": 5}, "at step 8, past the 5"),
    ]:
        with pytest.raises(DatakitError, match=message):
            train_here(**tiny | changes, out=out)
    assert files(out) == before

    moved = tiny | {"data": shutil.copytree(tiny["data"], tmp_path / "moved")}
    assert (
        column(train_here(**moved, out=out, steps=9, lr=0.5, schedule="constant", allow_changes=True), "lr")[8] == 0.5
    )
    os.truncate(out / "checkpoints/step-00000009/shards/__0_0.distcp", 100)
    with pytest.raises(DatakitError, match=r"step-00000009: cannot be loaded.*remove it"):
        train_here(**moved, out=out, steps=10, allow_changes=True)


def test_the_time_limit_saves_a_model_and_the_run_goes_on_later(tiny, expected, tmp_path):
    (line,) = train_here(**tiny, out=tmp_path, max_time="0s")
    assert line["eval_loss"] == pytest.approx(validation_loss(tmp_path / "final", tiny["data"]), abs=1e-4)
    lines = train_here(**tiny, out=tmp_path, max_time="1h")
    assert_same(lines, expected)
    assert lines[-1]["eval_loss"] == pytest.approx(validation_loss(tmp_path / "final", tiny["data"]), abs=1e-4)


def test_ctrl_c_during_validation_saves_at_once(tiny, tmp_path, monkeypatch):
    passes = []
    forward = PackedLoss.forward

    def interrupted(loss, batch):
        if not loss.training and metrics(tmp_path):
            passes.append(signal.raise_signal(signal.SIGINT))
        return forward(loss, batch)

    monkeypatch.setattr(PackedLoss, "forward", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train_here(**tiny, out=tmp_path, eval_every=2)
    assert len(passes) == 1
    assert saved_steps(tmp_path) == [len(metrics(tmp_path))] == [2]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("during", ["save_checkpoint", "save_model"])
def test_ctrl_c_during_the_last_save_lets_it_end_and_is_not_swallowed(tiny, tmp_path, monkeypatch, during):
    save = getattr(weights, during)

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        save(*arguments)

    monkeypatch.setattr(weights, during, interrupted)
    with pytest.raises(KeyboardInterrupt):
        train_here(**tiny, out=tmp_path, steps=1)
    assert metrics(tmp_path)[-1]["eval_loss"] == pytest.approx(validation_loss(tmp_path / "final", tiny["data"]))


def test_a_loss_that_is_not_finite_stops_the_run_and_is_never_saved(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("datakit.trainers.run.learning_rate", lambda _, step, *__: math.inf if step == 3 else 0.01)
    with pytest.raises(DatakitError, match="loss is nan at step 4"):
        train_here(**tiny, out=tmp_path, save_every=2)
    assert (saved_steps(tmp_path), len(metrics(tmp_path))) == ([2], 3)
    assert "loss is nan at step 4" in (tmp_path / "train.log").read_text()


def test_epochs_validation_and_reports(tiny, tmp_path):
    lines = train_here(**tiny, out=tmp_path, steps=None, epochs=2.1)
    assert len(lines) == 12  # 2.1 times 44 rows, in batches of 8.
    assert [line["step"] for line in lines if "eval_loss" in line] == [6, 11, 12]
    assert lines[-1]["perplexity"] == pytest.approx(math.exp(lines[-1]["eval_loss"]))
    batch = Loader(tiny["data"], global_batch_size=8, seed=3).batch(0)
    assert lines[0]["tokens"] == (batch["segment_ids"] > 0).sum()
    assert min(column(lines, "tokens_per_second")) > 0
    assert lines[0]["peak_memory_bytes"] > 1e8
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in "loss", "lr", "grad_norm", "tokens_per_second", "peak_memory_bytes":
        assert [event.value for event in events.Scalars(name)] == pytest.approx(column(lines, name))
    assert "world size 1," in (tmp_path / "train.log").read_text()
    initial = pytest.approx(validation_loss(tiny["model"], tiny["data"]), abs=1e-4)
    assert lines[0]["initial_eval_loss"] == initial
    assert (events.Scalars("eval_loss")[0].step, events.Scalars("eval_loss")[0].value) == (0, initial)


def test_a_remote_mix_trains_and_validates_on_every_source(tiny, tmp_path):
    url = f"memory://{tmp_path.name}"
    other = make_data(tmp_path / "other", seed=1)
    storage.filesystem(url).put(other, url, recursive=True)
    data = [f"{url}=3", tiny["data"]]
    lines = train_here(data=data, model=tiny["model"], out=tmp_path)
    storage.remove(url)
    mix = {other: 3, tiny["data"]: 1}
    assert_same(lines, reference(tiny["model"], mix))
    assert lines[-1]["eval_loss"] == pytest.approx(validation_loss(tmp_path / "final", mix), abs=1e-4)
    for name, folder in (url, other), (tiny["data"], tiny["data"]):
        assert lines[-1][f"eval_loss/{name}"] == pytest.approx(validation_loss(tmp_path / "final", folder), abs=1e-4)
    assert json.loads((tmp_path / "final/tokenizer.json").read_text())["model"]["vocab"]["w5"] == 5


def test_a_mix_with_an_unpacked_source_is_refused(tiny, tmp_path):
    unpacked = make_data(tmp_path / "unpacked", kind="examples")
    with pytest.raises(DatakitError, match=r"unpacked: is not packed.*datakit pack"):
        train_here(data=[f"{tiny['data']}=7", f"{unpacked}=3"], model=tiny["model"], out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_keep_best_gives_the_model_with_the_lowest_validation_loss(tiny, tmp_path, monkeypatch, lora_rank):
    monkeypatch.setattr("datakit.trainers.run.learning_rate", lambda _, step, *__: 0.01 if step < 3 else -0.02)
    settings = tiny | {"out": tmp_path, "keep_best": True, "eval_every": 1, "keep_last": 1, "lora_rank": lora_rank}
    train_here(**settings, steps=3)
    losses = column(train_here(**settings, steps=5), "eval_loss")
    best = 1 + losses.index(min(losses))
    assert best < 5
    assert saved_steps(tmp_path) == [best, 5]
    assert validation_loss(tmp_path / "final", tiny["data"]) == pytest.approx(min(losses), abs=1e-4)
    assert json.loads((tmp_path / "final/training_stages.json").read_text())["stages"][0]["steps"] == best


def test_the_epochs_of_a_mix_are_those_that_the_loader_reads(tiny, tmp_path):
    small = make_data(tmp_path / "small", rows=5, seed=1)
    lines = train_here(data=[f"{tiny['data']}=3", small], model=tiny["model"], out=tmp_path, steps=4)
    mix = {tiny["data"]: 3, small: 1}
    loader = Loader(mix, global_batch_size=8, seed=3)
    small_rows = {row.tobytes() for batch in Loader(small, "train", 1).evaluation() for row in batch["input_ids"]}
    from_small = sum(row.tobytes() in small_rows for step in range(4) for row in loader.batch(step)["input_ids"])
    assert lines[-1][f"epochs/{small}"] == pytest.approx(from_small / 5)
    assert lines[-1][f"epochs/{tiny['data']}"] == pytest.approx((32 - from_small) / 44)
    log = (tmp_path / "train.log").read_text()
    assert f"{small} will repeat" in log and log.count("will repeat") == 1
    tokens = [
        np.mean([batch["segment_ids"] > 0 for batch in Loader(folder, "train", 1).evaluation()]) for folder in mix
    ]
    assert f"{small}: {tokens[1] / (3 * tokens[0] + tokens[1]):.1%} of the tokens, 1.6 epochs" in log


def test_a_time_budget_ends_the_schedule_and_lasts_across_launches(tiny, tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("datakit.trainers.run.time", SimpleNamespace(monotonic=lambda: clock.now))
    log = Run.log

    def after_a_minute(run, *values):
        clock.now += 60
        log(run, *values)

    monkeypatch.setattr(Run, "log", after_a_minute)
    settings = tiny | {"out": tmp_path, "steps": 10_000, "time_budget": "5m", "schedule": "linear"}
    settings |= {"warmup_steps": 0, "lr": 0.01, "final_lr": 0}
    train_here(**settings, max_time="2m")
    assert len(metrics(tmp_path)) == 2
    for _ in range(2):
        clock.now += 3600
        train_here(**settings)
        assert column(metrics(tmp_path), "lr") == pytest.approx([0.01, 0.008, 0.006, 0.004, 0.002])
    assert "step 5/5 " in (tmp_path / "train.log").read_text()
    assert metrics(tmp_path)[-1]["eval_loss"] == pytest.approx(validation_loss(tmp_path / "final", tiny["data"]))


def test_the_ranks_meet_once_in_a_step_and_the_utilisation_is_reported(tiny, tmp_path, monkeypatch):
    calls = []

    def noting(values):
        calls.append("sum")
        return list(values)

    monkeypatch.setattr(ranks, "join_ranks", lambda *_, **__: ranks.Ranks("NVIDIA T4", sum=noting))
    monkeypatch.setattr(
        "datakit.trainers.report.FlopCounter.count", lambda _, batch: 65e6 * batch["segment_ids"].astype(bool).sum()
    )
    after_step(monkeypatch, lambda _: calls.append("step"))
    for line in train_here(**tiny, out=tmp_path, steps=3, eval_split="none", precision="bf16"):
        assert line["mfu"] == pytest.approx(line["tokens_per_second"] / 1e6)
    assert calls[calls.index("step") :][:5] == ["step", "sum", "step", "sum", "step"]
    assert "MFU" in (tmp_path / "train.log").read_text()


@pytest.mark.parametrize(
    ("phase", "advice"),
    [
        ("build", ": --precision bf16, --lora-rank 16, --fsdp on several GPUs, a smaller model"),
        ("eval", ": a lower --eval-batch-size, --precision bf16"),
        ("train", ": a lower --micro-batch-size, --activation-checkpointing, --precision bf16"),
    ],
)
def test_a_lack_of_memory_gets_the_advice_of_its_phase(tiny, tmp_path, monkeypatch, phase, advice):
    forward = PackedLoss.forward

    def hungry(loss, batch):
        started = (tmp_path / "metrics.jsonl").exists()
        if phase == "build" or (started and loss.training == (phase == "train")):
            torch.empty(1 << 60, dtype=torch.uint8)
        return forward(loss, batch)

    monkeypatch.setattr(PackedLoss, "forward", hungry)
    with pytest.raises(OutOfMemory, match=advice) as caught:
        train_here(**tiny, out=tmp_path)
    assert caught.value.phase == phase


def test_each_warning_is_printed_once_beside_the_callers_own_logging(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("datakit"), "handlers", [logging.StreamHandler()])
    train_here(data=make_data(tmp_path / "data", validation_rows=0), model=tiny["model"], out=tmp_path, eval_every=1)
    assert capsys.readouterr().err.count("has no validation split") == 1


def test_a_trainer_runs_from_python_in_any_thread(tiny, expected, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        final = pool.submit(trainers.train, "ddp", **tiny, **SETTINGS, out=tmp_path).result()
    assert final == str(tmp_path / "final")
    assert_same(metrics(tmp_path), expected)
