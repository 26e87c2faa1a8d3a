"""`infill_prompt` against the examples that training gets."""

import shutil

import pytest

import datakit
from datakit.errors import UsageError
from datakit.examples.prompts import Prompter
from tests import tokenizers as small
from tests.examples.support import Speller, run
from tests.outputs import examples

TEXTS = [f"f{n}( é<|endoftext|>\n  </s>)" for n in range(8)]


def cuts(text):
    return [(text[:a], text[a:b], text[b:]) for a in range(len(text)) for b in range(a + 1, len(text) + 1)]


@pytest.mark.parametrize(
    ("tokenizer", "format", "order"),
    [
        ("gpt2", "starcoder", "psm"),
        ("llama3", "deepseek", "psm"),
        ("qwen2", None, "spm"),
        ("prefix-space", "codegemma", "psm"),
        ("llama2", "codellama", "psm"),
        ("llama2", "codellama", "spm"),
        ("mistral", "codestral", "psm"),
        ("mistral", "codegen", "psm"),
        ("gpt2", "incoder", "psm"),
    ],
)
def test_a_training_example_is_a_prompt_and_its_answer(tmp_path, tokenizer, format, order):
    out = run(tmp_path, TEXTS, tokenizer, format=format, spm_rate=float(order == "spm"))
    prompter, speller, checked = Prompter(str(out)), Speller(out), 0
    for text, example in zip(TEXTS, examples(out), strict=True):
        ids = example["input_ids"]
        if {"<mask_2>", "<|mask:1|>"} & set(speller.split(ids)[0]):
            continue
        prefix, _, suffix = next(
            (p, m, s)
            for p, m, s in cuts(text)
            if prompter.prompt(p, s, order) + prompter.encode(m) + prompter.ending(order) == ids
        )
        prompt = datakit.infill_prompt(prefix, suffix, tokenizer=out, order=order)
        assert prompt == ids[: len(prompt)]
        assert speller.text(ids[len(prompt) :]) == text[len(prefix) : len(text) - len(suffix)]
        assert prompt == datakit.infill_prompt(
            prefix, suffix, tokenizer=small.folder(tokenizer), format=format, order=order
        )
        checked += 1
    assert checked


def test_the_default_is_the_prompt_of_codegen25():
    assert datakit.infill_prompt("prefix", "suffix") == [40290, 51199, 37333, 844, 50256, 50317, 51199]


@pytest.mark.parametrize("order", ["psm", "spm"])
@pytest.mark.parametrize(("tokenizer", "format"), [("llama2", "starcoder"), ("qwen2", "qwen")])
def test_a_repository_example_starts_with_its_prompt(tmp_path, tokenizer, format, order):
    files, text = {"a.py": "\n  x = {}\n", "b.py": "y"}, "  z = f(é)"
    records = [{"repo": "me/r", "path": path, "content": own} for path, own in [*files.items(), ("c.py", text)]]
    out = run(tmp_path, records, tokenizer, format=format, repo_level=True, spm_rate=float(order == "spm"))
    (example,), speller = examples(out), Speller(out)
    where = {"repository": "me/r", "path": "c.py", "files": files, "order": order}
    for source in ({"tokenizer": out}, {"tokenizer": small.folder(tokenizer), "format": format}):
        answers = [datakit.infill_prompt(p, s, **source, **where) + speller.ids(m) for p, m, s in cuts(text)]
        assert example["input_ids"][:-1] in answers


def test_the_tokenizer_is_loaded_once_and_again_when_it_changes(tmp_path, monkeypatch):
    loads, load = [], Prompter.__init__
    monkeypatch.setattr(Prompter, "__init__", lambda self, *given: loads.append(load(self, *given)))
    folder = shutil.copytree(small.folder("gpt2"), tmp_path / "tokenizer")
    before = [datakit.infill_prompt("a", "b", tokenizer=folder) for _ in range(3)]
    assert len(loads) == 1
    shutil.copytree(small.folder("llama2"), folder, dirs_exist_ok=True)
    assert datakit.infill_prompt("a", "b", tokenizer=folder) != before[0]


def test_a_lone_surrogate_is_read_as_in_the_sources():
    folder = small.folder("gpt2")
    assert datakit.infill_prompt("a\ud800", "", tokenizer=folder) == datakit.infill_prompt(
        "a\ufffd", "", tokenizer=folder
    )


def test_mistakes_are_explained(tmp_path):
    out = run(tmp_path, TEXTS, format="deepseek")
    for keywords, problem in [
        ({"order": "spm"}, "one order only"),
        ({"order": "mps"}, "psm"),
        ({"format": "qwen"}, "made in the format deepseek"),
        ({"repository": "r", "path": "a.py"}, "without --repo-level"),
        ({"files": {"a.py": ""}}, "a repository and a path"),
    ]:
        with pytest.raises(UsageError, match=problem):
            datakit.infill_prompt("a", "b", tokenizer=out, **keywords)
    with pytest.raises(UsageError, match="not of bytes"):
        datakit.infill_prompt(b"a", "b", tokenizer=out)
