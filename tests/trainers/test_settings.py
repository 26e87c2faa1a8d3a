"""Flags, recipes and schedules: all that needs no training stack."""

import importlib
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from datakit import trainers
from datakit.errors import UsageError
from datakit.settings import fields, flag
from datakit.trainers.settings import TrainSettings, learning_rate, main, seconds, total_steps

NEEDED = ["--data", "d", "--model", "m", "--out", "o"]


def settings(*words):
    parsed = []
    with mock.patch.object(sys, "argv", ["any", *NEEDED, *map(str, words)]), pytest.raises(SystemExit, match="0"):
        main(TrainSettings, parsed.append, "Help.")
    return parsed[0]


def test_flags_win_over_a_recipe(tmp_path):
    found = settings("--config", "codeparrot", "--lr", 1, "--no-from-scratch", "--local_rank=1")
    assert (found.lr, found.from_scratch, found.global_batch_size, found.data) == (1, False, 96, ("d",))
    assert total_steps(found, 960) == 150_000
    assert total_steps(settings("--config", "codeparrot", "--epochs", 1.1), 960) == 11
    (tmp_path / "own.toml").write_text("warmup_steps = 7")
    assert settings("--config", tmp_path / "own.toml").warmup_steps == 7


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [5, 10, 10, 10, 10]), ("linear", [5, 10, 7, 4, 1]), ("cosine", [5, 10, 7.75, 3.25, 1])],
)
def test_schedules(schedule, rates):
    found = settings("--lr", 10, "--final-lr", 1, "--warmup-steps", 2, "--schedule", schedule)
    assert [learning_rate(found, step, 5) for step in range(1, 6)] == pytest.approx(rates)
    assert learning_rate(settings("--lr", 10, "--schedule", schedule), 1, 1) == 10


def test_durations():
    assert [seconds(text) for text in ("7h", "1h 30M", "1.5d", "45s")] == [25200, 5400, 129600, 45]


def test_a_flag_takes_several_values():
    found = settings("--data", "a=3", "b", "--model-config", "x=1", "y=2", "--cache-dir", "c", "--cache-gb", 1)
    assert (found.data, found.model_config) == (("d", "a=3", "b"), ("x=1", "y=2"))


def test_a_mistyped_trainer_gets_a_suggestion():
    with pytest.raises(UsageError, match='Did you mean "trainium"'):
        trainers.train("tranium")


def command(trainer, *words, without=()):
    """Run a trainer in a Python that cannot import these modules."""
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({without!r}))\n"
    code += f"runpy.run_module('datakit.trainers.{trainer}', run_name='__main__')"
    return subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)


@pytest.mark.parametrize("trainer", trainers.TRAINERS)
def test_without_the_extra_there_is_help_and_an_install_line(trainer):
    assert "--global-batch-size" in command(trainer, "--help", without=("torch", "numba")).stdout
    result = command(trainer, *NEEDED, without=("torch", "jax"))
    assert result.returncode == 1
    assert re.fullmatch(rf"error: (torch|jax) is not installed\..*\[{trainer}\].*\n", result.stderr)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--data", "d"], "Give --model and --out"),
        ([*NEEDED, "--max-time", "7"], "Write it as 7h"),
        ([*NEEDED, "--schedule", "cosin"], 'Did you mean "cosine"'),
        ([*NEEDED, "--steps", "0"], "at least 1"),
        ([*NEEDED, "--steps", "many"], "--steps"),
        ([*NEEDED, "--final-lr", "1"], "above --lr"),
        (["--config", "codeparot"], 'Did you mean "codeparrot"'),
    ],
)
def test_wrong_usage_exits_with_2(words, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["any", *words])
    with pytest.raises(SystemExit, match="2"):
        main(TrainSettings, print, "Help.")
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("trainer", "page"), [("ddp", "gpus"), ("zero", "gpus"), ("trainium", "trainium"), ("tpu", "tpu")]
)
def test_the_manual_names_every_flag(trainer, page):
    cls = importlib.import_module(f"datakit.trainers.{trainer}").Settings
    manual = "".join((Path(__file__).parents[2] / f"docs/{name}.md").read_text() for name in ("training", page))
    assert {flag(name) for name in fields([cls])} <= set(re.findall(r"--[\w-]+", manual))
