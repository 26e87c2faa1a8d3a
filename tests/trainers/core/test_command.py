"""Flags, recipes and schedules: all that needs no training stack."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from datakit.errors import UsageError
from datakit.settings import fields, flag
from datakit.trainers import ddp
from datakit.trainers.core.command import main, parse
from datakit.trainers.core.data import parse_mix
from datakit.trainers.core.schedule import learning_rate, total_steps
from datakit.trainers.core.settings import TrainSettings, seconds
from datakit.trainers.pytorch.zero_config import ZeroSettings

NEEDED = ["--data", "d", "--model", "m", "--out", "o"]


def settings(*words):
    return parse("any", TrainSettings, [*NEEDED, *map(str, words)])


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


def test_durations_and_mixes(tmp_path):
    assert [seconds(text) for text in ("7h", "1h 30M", "1.5d", "45s")] == [25200, 5400, 129600, 45]
    odd = tmp_path / "year=2024"
    odd.mkdir()
    assert parse_mix(("a=0.7", "lang=java", str(odd), "b=c=2")) == {"a": 0.7, "lang=java": 1, str(odd): 1, "b=c": 2}
    with pytest.raises(UsageError, match="twice"):
        parse_mix(("a", "a=2"))


def command(trainer, *words, without=()):
    """Run a trainer in a Python that cannot import these modules."""
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({without!r}))\n"
    code += f"runpy.run_module('datakit.trainers.{trainer}', run_name='__main__')"
    return subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)


@pytest.mark.parametrize("trainer", ["ddp", "zero"])
def test_without_the_extra_there_is_help_and_an_install_line(trainer):
    assert "--global-batch-size" in command(trainer, "--help", without=("torch", "numba")).stdout
    result = command(trainer, *NEEDED, without=("torch",))
    assert result.returncode == 1
    assert result.stderr == f'error: torch is not installed. In a clone of datakit, run: pip install ".[{trainer}]"\n'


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
        main("any", TrainSettings, run=lambda _: 0)
    assert message in capsys.readouterr().err


def test_the_shared_loop_imports_no_framework():
    code = "import sys, datakit.trainers.core.loop; assert not {'torch', 'jax'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("cls", "pages"),
    [(TrainSettings, ["training"]), (ZeroSettings, ["training", "gpus"]), (ddp.Settings, ["training", "gpus"])],
)
def test_the_manual_names_every_flag(cls, pages):
    manual = "".join((Path(__file__).parents[3] / f"docs/{page}.md").read_text() for page in pages)
    assert {flag(name) for name in fields([cls])} <= set(re.findall(r"--[\w-]+", manual.replace("[no-]", "")))
