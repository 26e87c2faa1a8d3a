"""What a run says at its end."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest

import datakit
from datakit import documents
from datakit.commands.settings import CleanCommand
from datakit.examples.settings import InfillCommand, TokenizeCommand
from datakit.filters.rules import FILTERS
from datakit.inspecting.summary import WAYS_OUT, drop_warning, summary
from datakit.settings import fields, flag
from datakit.shards.manifest import Manifest
from datakit.shards.output import open_tokens
from tests import tokenizers as small
from tests.inspecting.support import command, python_files, write_files
from tests.outputs import jsonl

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("kept", "dropped", "expected"),
    [
        (2, {"long_line": 1}, None),
        (1, {"other_language": 99}, None),
        (5, {"empty": 1, "too_large": 2}, r"Dropped 3 of 8 documents \(38%\).* too_large \(2\).*--max-document-bytes"),
        (0, {"other_language": 9, "too_long": 1}, r"No document was kept.* too_long \(1\).*--seq-len"),
        (1, {"where": 9, "excluded": 9, "vendored": 9, "exact_duplicate": 9}, None),
        (1, {"vendored": 99, "long_line": 1}, r"Dropped 1 of 2 documents.* long_line \(1\)"),
        (0, {"vendored": 2, "where": 1}, r"No document was kept.* vendored \(2\).*--filters none"),
        (1, {"of_a_later_release": 1}, r"of_a_later_release \(1\)\. dropped\.parquet"),
    ],
)
def test_the_warning(kept, dropped, expected):
    counts = {"documents": {"kept": kept, "dropped": dropped}}
    warning = drop_warning(Manifest(kind="documents", inputs=[], counts=counts, shards=[]))
    assert re.search(expected, warning) if expected else warning is None


def reason_expressions(path):
    """What the file gives as a reason: to `drop`, or in a filter's `yield`."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "documents.drop":
            yield node.args[2]
        elif isinstance(node, ast.Yield) and isinstance(node.value, ast.Tuple) and path.parent.name == "filters":
            yield node.value.elts[0]


def test_each_reason_in_the_code_and_in_the_manual_has_a_way_out():
    reasons = {each.reason for each in FILTERS}
    for path in (ROOT / "datakit").rglob("*.py"):
        if "evaluation" in path.parts or "documents" not in path.read_text():  # `eval` writes no output.
            continue
        for node in reason_expressions(path):
            if isinstance(node, ast.Constant):
                reasons.add(node.value)
            elif isinstance(node, ast.Name) and node.id.isupper():
                module = import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
                reasons.add(getattr(module, node.id))
            elif isinstance(node, ast.Attribute) and node.attr.isupper():
                reasons.add(getattr(documents, node.attr))
    for page in {*(ROOT / "docs").glob("*.md")} - {ROOT / "docs/text-and-chat.md"}:  # Chats have their own warnings.
        for table in re.findall(r"^\| reason \|.*\n((?:\|.*\n)+)", page.read_text(), re.MULTILINE):
            reasons.update(re.findall(r"^\| `(\w+)`", table, re.MULTILINE))
    assert {"too_long", "long_line", "no_path", "lfs_pointer", "vendored", "where"} <= reasons
    assert reasons - WAYS_OUT.keys() == set()


def test_the_ways_out_name_real_flags():
    named = set(re.findall(r"--[a-z-]+", " ".join(WAYS_OUT.values())))
    assert named - set(map(flag, fields([InfillCommand, TokenizeCommand, CleanCommand]))) == set()


@pytest.mark.parametrize("name", ["tokenize", "clean"])
def test_a_warning_is_given_once_by_each_run_and_kept_for_inspect(tmp_path, caplog, name):
    source = jsonl(tmp_path / "in.jsonl", ["short", "also short"])
    tokenizer = ["--tokenizer", small.folder("gpt2")] if name == "tokenize" else []
    warning = "No document was kept, so the output is empty. The main reason is too_few_chars (2). Lower --min-chars."
    for _ in ("new", "up to date"):
        caplog.clear()
        printed = command(name, source, "--min-chars", 50, "--out", tmp_path / "out", "--workers", 1, *tokenizer)
        assert [record.message for record in caplog.records if record.levelname == "WARNING"] == [warning]
        assert "2 read = 0 kept" in printed and warning not in printed
    assert warning in command("inspect", tmp_path / "out")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({}, "cannot send the format codegen"),
        ({"format": "starcoder", "repo_level": True}, "does not send the --repo-level layout"),
        ({"format": "starcoder"}, None),
    ],
)
def test_the_summary_tells_of_a_format_that_the_server_cannot_send(flags, words, tmp_path):
    source = write_files(tmp_path / "code", python_files(3))
    datakit.infill(source, lang="python", tokenizer=small.folder("gpt2"), out=tmp_path / "out", workers=1, **flags)
    lines = summary("out", open_tokens(str(tmp_path / "out")).manifest).splitlines()
    found = [line for line in lines if "--preset editor" in line]
    assert [words in line for line in found] == ([True] if words else [])


def test_replaced_credentials_are_counted_once_and_shown_everywhere(tmp_path):
    keys = [f'key = "ghp_{letter}B3dE9xQ7{"aB3dE9xQ7" * 3}"\n' for letter in "abc"]
    source = write_files(tmp_path / "source", {"a.py": keys[0] + keys[1], "b.py": keys[2], "c.py": "x = 1\n"})
    made = datakit.infill(source, tokenizer=small.folder("gpt2"), draws=2, out=tmp_path / "out", workers=1)
    packed = datakit.pack(tmp_path / "out", out=tmp_path / "packed", workers=1)
    assert made["counts"]["credentials"] == packed["counts"]["credentials"] == {"replaced": 3, "documents": 2}
    assert "3 credentials replaced in 2 documents" in command(
        "inspect", tmp_path / "packed", "--html", tmp_path / "a.html"
    )
    assert "<b>3</b>credentials replaced" in (tmp_path / "a.html").read_text()
