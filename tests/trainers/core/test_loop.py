"""The shared loop, through `ddp` as one rank in this process."""

import contextlib
import errno
import fcntl
import json
import math
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from datakit import DatakitError, Loader, storage, trainers
from datakit.trainers.core.folder import RunFolder
from datakit.trainers.pytorch.ddp import DdpBackend
from tests.trainers.support import (
    SETTINGS,
    VOCAB,
    assert_same,
    column,
    make_data,
    make_model,
    metrics,
    reference,
    saved_steps,
    train_here,
    train_with,
    validation_loss,
    write_tokenizer,
)

pytestmark = pytest.mark.slow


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
def test_resuming_with_dropout_is_exact_after_a_crash_while_saving(tiny, tmp_path, precision):
    class Crashing(DdpBackend):
        def save(self, folder):
            super().save(folder)
            if len(metrics(tmp_path / "broken")) == 6:
                os.truncate(f"{folder}/training.pt", 100)
                raise RuntimeError("killed")

    model = make_model(tmp_path / "model", "gpt2", resid_pdrop=0.3)
    settings = {"data": tiny["data"], "model": model, "save_every": 3, "precision": precision}
    unbroken = train_here(**settings, out=tmp_path / "unbroken")
    with pytest.raises(RuntimeError, match="killed"):
        train_with(Crashing, **settings, out=tmp_path / "broken")
    assert saved_steps(tmp_path / "broken") == [3]
    with open(tmp_path / "broken/metrics.jsonl", "a") as file:
        file.write('{"step": 7, "lo')
    assert column(train_here(**settings, out=tmp_path / "broken")) == column(unbroken)
    assert sorted(os.listdir(tmp_path / "broken/checkpoints")) == ["step-00000006", "step-00000008"]
    assert len({(tmp_path / name / "final/model.safetensors").read_bytes() for name in ("broken", "unbroken")}) == 1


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
    os.truncate(out / "checkpoints/step-00000009/training.pt", 100)
    with pytest.raises(DatakitError, match=r"step-00000009: cannot be loaded.*Remove it"):
        train_here(**moved, out=out, steps=10, allow_changes=True)


def test_a_killed_run_leaves_no_lock_on_a_file_system_without_locks(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with contextlib.ExitStack() as killed, contextlib.ExitStack() as resumed:
        run_id = RunFolder(str(tmp_path)).claim(killed)
        assert RunFolder(str(tmp_path)).claim(resumed) == run_id


def test_a_folder_in_use_or_of_another_program_is_left_alone(tiny, tmp_path):
    with contextlib.ExitStack() as stack, pytest.raises(DatakitError, match="another run is writing"):
        RunFolder(str(tmp_path / "busy")).claim(stack)
        train_here(**tiny, out=tmp_path / "busy")
    (tmp_path / "theirs/final").mkdir(parents=True)
    with pytest.raises(DatakitError, match="holds final"):
        train_here(**tiny, out=tmp_path / "theirs")
    assert os.listdir(tmp_path / "theirs") == ["final"]


def test_the_time_limit_saves_a_model_and_the_run_goes_on_later(tiny, expected, tmp_path):
    (line,) = train_here(**tiny, out=tmp_path, max_time="0s")
    assert line["eval_loss"] == pytest.approx(validation_loss(tmp_path / "final", tiny["data"]), abs=1e-4)
    lines = train_here(**tiny, out=tmp_path, max_time="1h")
    assert_same(lines, expected)
    assert lines[-1]["eval_loss"] == pytest.approx(validation_loss(tmp_path / "final", tiny["data"]), abs=1e-4)


def test_ctrl_c_during_validation_saves_at_once(tiny, tmp_path):
    passes = []

    class Interrupted(DdpBackend):
        def eval_step(self, batch):
            if metrics(tmp_path):
                passes.append(signal.raise_signal(signal.SIGINT))
            return super().eval_step(batch)

    assert train_with(Interrupted, **tiny, out=tmp_path, eval_every=2) == 130
    assert len(passes) == 1
    assert saved_steps(tmp_path) == [len(metrics(tmp_path))] == [2]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_loss_that_is_not_finite_stops_the_run_and_is_never_saved(tiny, tmp_path):
    class Diverging(DdpBackend):
        def train_step(self, batch, step, lr, tokens):
            return super().train_step(batch, step, math.inf if step == 3 else lr, tokens)

    with pytest.raises(DatakitError, match="loss is nan at step 4"):
        train_with(Diverging, **tiny, out=tmp_path, save_every=2)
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
    lines = train_here(data=data, model=tiny["model"], out=tmp_path, cache_dir=tmp_path / "cache")
    storage.remove(url)
    mix = {other: 3, tiny["data"]: 1}
    assert_same(lines, reference(tiny["model"], mix))
    assert lines[-1]["eval_loss"] == pytest.approx(validation_loss(tmp_path / "final", mix), abs=1e-4)
    for name, folder in (url, other), (tiny["data"], tiny["data"]):
        assert lines[-1][f"eval_loss/{name}"] == pytest.approx(validation_loss(tmp_path / "final", folder), abs=1e-4)
    assert json.loads((tmp_path / "final/tokenizer.json").read_text())["model"]["vocab"]["w5"] == 5


def test_a_dry_run_writes_nothing(tiny, tmp_path):
    steps = []

    class Dry(DdpBackend):
        dry_run_steps = 2

        def train_step(self, batch, step, lr, tokens):
            steps.append(step)
            return math.nan, math.nan

    assert train_with(Dry, **tiny, out=tmp_path / "out") == 0
    assert steps == [1, 2]
    assert not (tmp_path / "out").exists()


def test_the_epochs_of_a_mix_are_those_that_the_loader_reads(tiny, tmp_path):
    small = make_data(tmp_path / "small", rows=5, seed=1)
    lines = train_here(data=[f"{tiny['data']}=3", small], model=tiny["model"], out=tmp_path, steps=4)
    loader = Loader({tiny["data"]: 3, small: 1}, global_batch_size=8, seed=3)
    small_rows = {row.tobytes() for batch in Loader(small, "train", 1).evaluation() for row in batch["input_ids"]}
    from_small = sum(row.tobytes() in small_rows for step in range(4) for row in loader.batch(step)["input_ids"])
    assert lines[-1][f"epochs/{small}"] == pytest.approx(from_small / 5)
    assert lines[-1][f"epochs/{tiny['data']}"] == pytest.approx((32 - from_small) / 44)
    log = (tmp_path / "train.log").read_text()
    assert f"{small} will repeat: 1.6 epochs" in log and log.count("will repeat") == 1


def test_a_time_budget_ends_the_schedule_and_lasts_across_launches(tiny, tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in "loop", "steps", "ranks":
        monkeypatch.setattr(f"datakit.trainers.core.{module}.time", SimpleNamespace(monotonic=lambda: clock.now))

    class MinuteSteps(DdpBackend):
        def train_step(self, *arguments):
            clock.now += 60
            return super().train_step(*arguments)

    settings = tiny | {"out": tmp_path, "steps": 10_000, "time_budget": "5m", "schedule": "linear"}
    settings |= {"warmup_steps": 0, "lr": 0.01, "final_lr": 0}
    train_with(MinuteSteps, **settings, max_time="2m")
    assert len(metrics(tmp_path)) == 2
    for _ in range(2):
        clock.now += 3600
        train_with(MinuteSteps, **settings)
        assert column(metrics(tmp_path), "lr") == pytest.approx([0.01, 0.008, 0.006, 0.004, 0.002])
    assert "step 5/5 " in (tmp_path / "train.log").read_text()
    assert metrics(tmp_path)[-1]["eval_loss"] == pytest.approx(validation_loss(tmp_path / "final", tiny["data"]))


def test_the_ranks_meet_once_in_a_step_and_costs_are_reported(tiny, tmp_path):
    calls = []

    class Counted(DdpBackend):
        def check(self, blueprint):
            super().check(blueprint)
            self.peak_flops = 1e6

        def expected_memory(self, blueprint):
            return "It takes 3 GB"

        def flops(self, batch):
            return 2.0 * (batch["segment_ids"] > 0).sum()

        def sum(self, values):
            calls.append("sum")
            return super().sum(values)

        def train_step(self, *arguments):
            calls.append("step")
            return super().train_step(*arguments)

    train_with(Counted, **tiny, out=tmp_path, steps=3, eval_split="none")
    assert calls[calls.index("step") :][:5] == ["step", "sum", "step", "sum", "step"]
    for line in metrics(tmp_path):
        assert line["mfu"] == pytest.approx(2 * line["tokens_per_second"] / 1e6)
    log = (tmp_path / "train.log").read_text()
    assert "It takes 3 GB" in log and "MFU" in log


@pytest.mark.parametrize(("method", "phase"), [("build", "build"), ("train_step", "train"), ("eval_step", "eval")])
def test_a_lack_of_memory_gets_the_advice_of_its_phase(tiny, tmp_path, method, phase):
    def fail(*_):
        raise MemoryError("no room")

    full = type("Full", (DdpBackend,), {method: fail, "memory_advice": lambda _, error, phase: f"Mend {phase}."})
    with pytest.raises(DatakitError, match=rf"^Out of memory \(no room\)\. Mend {phase}\.$"):
        train_with(full, **tiny, out=tmp_path)


def test_a_trainer_runs_from_python_in_any_thread(tiny, expected, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        final = pool.submit(trainers.train, "ddp", **tiny, **SETTINGS, out=tmp_path).result()
    assert final == str(tmp_path / "final")
    assert_same(metrics(tmp_path), expected)
    with pytest.raises(DatakitError, match='Did you mean "trainium"'):
        trainers.train("tranium")
