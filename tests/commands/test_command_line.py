"""What the command line offers beside the commands themselves."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from datakit.cli.main import COMMANDS
from tests import tokenizers as small
from tests.outputs import command, invoke, jsonl


def test_a_config_that_can_be_read_only_once_names_the_folder_of_the_summary(tmp_path):
    source = jsonl(tmp_path / "in.jsonl", ["some text"])
    done = command("clean", source, "--config", "/dev/stdin", cwd=tmp_path, stdin='out = "chosen"')
    assert done.returncode == 0, done.stderr
    assert "chosen" in done.stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_has_an_example_whose_flags_exist(name):
    [example] = re.findall(r"Example: (.*)", invoke(name, "-h").stdout)
    words = shlex.split(example)
    assert words[:2] == ["datakit", name]
    own_help = invoke(*words[1 : 3 if name == "train" else 2], "--help").stdout
    assert all(f"  {word} " in own_help for word in words if word.startswith("--"))


def test_a_mistyped_command_or_flag_gets_a_suggestion():
    for words, suggestion in (
        (["infil"], "'infill'"),
        (["train", "dpp"], "'ddp'"),
        (["pack", "--seqlen"], "--seq-len"),
    ):
        result = invoke(*words)
        assert result.exit_code == 2 and suggestion in result.stderr


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("datakit tr", ["train"]),
        ("datakit infill --executor ''", ["local", "ray", "slurm"]),
        ("datakit train ddp --schedule co", ["constant", "cosine"]),
        ("datakit pack --out ''", []),
    ],
)
def test_bash_completes_commands_and_choices_and_leaves_paths_to_the_shell(line, offered):
    def ask(instruction, **variables):
        env = os.environ | {"_DATAKIT_COMPLETE": instruction, **variables}
        return subprocess.run(
            [Path(sys.executable).with_name("datakit")], env=env, capture_output=True, text=True
        ).stdout

    assert ask("complete_bash", COMP_WORDS=line, COMP_CWORD=str(len(line.split()) - 1)).split() == offered
    assert offered or "complete -o default" in ask("source_bash")


def test_json_prints_the_result_alone_and_quiet_prints_nothing(tmp_path):
    source = jsonl(tmp_path / "in.jsonl", ["x = 1\n", ";;;", ";;;;"])
    infill = ["infill", source, "--tokenizer", small.folder("gpt2"), "--overwrite"]
    loud = command(*infill, "--json", cwd=tmp_path)
    assert json.loads(loud.stdout) == json.loads((tmp_path / "datakit-out/examples/manifest.json").read_text())
    assert "warning" in loud.stderr
    quiet = command(*infill, "--quiet", cwd=tmp_path)
    assert (quiet.returncode, quiet.stdout, quiet.stderr) == (0, "", "")
    packed = invoke("pack", tmp_path / "datakit-out/examples", "--out", tmp_path / "packed", "--json")
    assert json.loads(packed.stdout)["kind"] == "packed"
    assert json.loads(invoke("verify", tmp_path / "packed", "--source", "--json").stdout)["documents"] == 1


def test_a_trainers_flag_takes_several_values(monkeypatch):
    calls = []
    monkeypatch.setattr("datakit.trainers.train", lambda name, **keywords: calls.append((name, keywords)))
    invoke("train", "zero", "--local_rank=1", "--data", "a=3", "b=1", "--lr", "1e-3", "--model-config=c=1", "d=2")
    assert calls == [("zero", {"data": ["a=3", "b=1"], "lr": 0.001, "model_config": ["c=1", "d=2"]})]
