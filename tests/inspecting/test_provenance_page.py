"""docs/provenance.md, run as it stands on three Git clones."""

import csv
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer

import datakit
from tests.inspecting.support import command, inspected, write_files
from tests.outputs import examples, jsonl

PAGE = (Path(__file__).parents[2] / "docs/provenance.md").read_text()
LICENSES = {"shop": "MIT", "bank": "Apache-2.0", "legacy": "GPL-2.0-only"}


def source(repository, number):
    functions = "".join(f"def {repository}_{number}_{i}(x):\n    return x * {i * number}\n" for i in range(30))
    return f"# SPDX-License-Identifier: {LICENSES[repository]}\n{functions}"


def clone(name):
    """A repository with three files, and its commit."""
    write_files(Path("code", name), {f"m{number}.py": source(name, number) for number in range(3)})
    git = ["git", "-C", f"code/{name}", "-c", "user.name=A", "-c", "user.email=a@example.com"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        subprocess.run([*git, *words], check=True)
    return subprocess.run([*git, "rev-parse", "HEAD"], check=True, capture_output=True, text=True).stdout.strip()


def run_section(text):
    printed = ""
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(block, {})
            continue
        for program, *words in map(shlex.split, block.splitlines()):
            if program == "datakit":
                printed += command(*words, *["--workers", 1] * (words[0] in ("clean", "infill")))
            else:
                subprocess.run([program, *words], check=True)
    return printed


def all_text(*folders):
    """The lists, tables, records and decoded examples in these folders."""
    texts = []
    for file in (file for folder in folders for file in Path(folder).rglob("*")):
        if file.suffix == ".parquet":
            texts.append(str(pq.read_table(file).to_pylist()))
        elif file.suffix in (".json", ".jsonl", ".log", ".md") and file.name != "tokenizer.json":
            texts.append(file.read_text())
    for folder in folders:
        if Path(folder, "tokenizer").is_dir():
            tokenizer = Tokenizer.from_file(f"{folder}/tokenizer/tokenizer.json")
            texts += [tokenizer.decode(example["input_ids"]) for example in examples(folder)]
    return "\n".join(texts)


@pytest.mark.slow
def test_the_page_answers_its_question_and_removes_a_repository(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    commits = {name: clone(name) for name in LICENSES}
    question, removal = PAGE.split("## Remove a repository")

    printed = run_section(question)
    assert all(license in printed for license in LICENSES.values())
    with open("trained-on.csv") as file:
        answer = {(row["repository"], row["path"], row["commit"], row["license"]) for row in csv.DictReader(file)}
    assert answer == {(name, f"m{n}.py", commits[name], LICENSES[name]) for name in LICENSES for n in range(3)}
    assert "legacy" not in all_text("run/final")
    assert (
        inspected("run", "--step", 2)["rows"]
        == inspected(tmp_path / "data", "--step", 2, "--global-batch-size", 2)["rows"]
    )

    shutil.copy("code/legacy/m1.py", "code/shop/borrowed.py")
    capsys.readouterr()
    run_section(removal)
    assert re.findall(r"\w+\.py", capsys.readouterr().out) == ["borrowed.py"]
    remaining = all_text("cleaned", "data", "run")
    assert "bank_2_1" in remaining and commits["bank"] in remaining
    assert not re.search(rf"legacy(?!_1_)|{commits['legacy']}", remaining)


def test_no_text_is_written_of_a_repository_that_where_rules_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = jsonl("code.jsonl", [{"repository": name, "path": "m.py", "content": source(name, 1)} for name in LICENSES])
    [where] = re.findall(r'`--where "(.*)"`', PAGE)
    manifest = datakit.clean(table, where=where, dedup="none", out="cleaned", workers=1)
    assert json.dumps(manifest["counts"]["documents"]["dropped"]) == '{"where": 1}'
    assert "bank_1_0" in all_text("cleaned") and "legacy_1_0" not in all_text("cleaned")
