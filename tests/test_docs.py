"""The manual's commands are run as they stand, in a small Java repository."""

import contextlib
import gzip
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from datakit.cli.main import COMMANDS
from tests import outputs
from tests.outputs import jsonl

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
# In an order in which each finds what it needs. The recipes, clusters and trainers have tests of their own.
RUN = [
    "quickstart",
    "commands",
    "filters",
    "packing",
    "text-and-chat",
    "inspect",
    "export",
    "api",
    "format",
    "infill",
    "editor",
    "clean",
]


def blocks(page, languages):
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def shown(page):
    """The words of each shell command."""
    lines = (line for block in blocks(page, "sh|bash") for line in block.replace("\\\n", " ").splitlines())
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def invoke(words):
    result = outputs.invoke(*words)
    assert result.exit_code == 0, f"datakit {shlex.join(words)}\n{result.output}"
    return result.output


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    for folder in ("src", "crawl"):
        (root / folder).mkdir()
        for n in range(12):
            methods = "".join(
                f"    int {folder}{n}x{i}(int a) {{\n        return a * {i};\n    }}\n" for i in range(20 * n)
            )
            (root / folder / f"C{n}.java").write_text(f"class C{n} {{\n{methods}}}\n")
    jsonl(root / "articles.jsonl", ["A long enough article.", "Too short."], "text")
    jsonl(root / "chats.jsonl", [{"prompt": "Hi", "completion": "Hello."}])
    task = {
        "prompt": "def add(a, b):\n",
        "canonical_solution": "    return sum(number for number in (a, b) if number)\n",
    }
    (root / "HumanEval.jsonl.gz").write_bytes(gzip.compress(json.dumps(task).encode()))
    with contextlib.chdir(root):
        invoke(["infill", "--lang", "java"])
        invoke(["pack"])
    return root


@pytest.mark.parametrize("name", RUN)
def test_the_commands_and_programs_of_a_page_run(name, repository, monkeypatch):
    monkeypatch.chdir(repository)
    page = ROOT / f"docs/{name}.md"
    lines = [words[1:] for words in shown(page) if words[0] == "datakit" and words[1] != "train"]
    programs = [code for code in blocks(page, "python") if code.startswith("import ")]
    assert lines or programs
    for words in lines:
        invoke(words + ["--overwrite"] * (name in ("infill", "clean") and words[0] in ("infill", "pack")))
    for code in programs:
        exec(code, {})


@pytest.mark.slow
def test_the_quick_start_trains(repository):
    [words] = [words for words in shown(ROOT / "docs/quickstart.md") if words[:2] == ["datakit", "train"]]
    subprocess.run([sys.executable, "-m", *words], cwd=repository, check=True)
    assert (repository / "run/final/model.safetensors").exists()


def test_every_flag_shown_exists_and_every_flag_is_in_the_manual():
    flags = {name: set(re.findall(r"--[a-z][a-z-]+", invoke([name, "--help"]))) for name in COMMANDS}
    for trainer in ("ddp", "zero", "trainium", "tpu"):
        flags["train"] |= set(re.findall(r"--[a-z][a-z\d-]+", invoke(["train", trainer, "--help"])))
    for page in PAGES:
        for words in shown(page):
            if "datakit" in words[:2] and (name := words[words.index("datakit") + 1]) in COMMANDS:
                assert {word for word in words if re.fullmatch("--[a-z-]+", word)} <= flags[name], page
    manual = set(re.findall(r"--[a-z][a-z\d-]+", "".join(page.read_text() for page in PAGES)))
    assert {flag.replace("--no-", "--") for own in flags.values() for flag in own} - manual == set()


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (
                    f"{page}: {anchor}"
                )
