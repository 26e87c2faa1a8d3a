"""`eval --against` and `--benchmark`, and a base model that has no sentinels."""

import gzip
import json
import random
import statistics

import numpy as np
import pytest
import scipy.stats
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

import datakit
from datakit.evaluation.model import LoadedModel
from datakit.evaluation.scores import mean_with_interval
from datakit.evaluation.scoring import evaluate
from datakit.examples.formats import FORMATS
from tests.evaluation.test_scoring import make_model
from tests.examples.editor import support as editor
from tests.inspecting.support import command, python_files, write_files, write_tokenizer

FILES = python_files(8)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("against")
    write_files(folder / "source", FILES | {"A.java": "class A {\n    int size = 1;\n}\n"})
    make_model(folder / "base", write_tokenizer(folder / "plain", FILES.values()))
    make_model(folder / "model", write_tokenizer(folder / "fim", FILES.values(), special=FORMATS["qwen"].sentinels))
    return folder


def test_the_interval_is_that_of_a_bootstrap_over_files():
    rng = random.Random(0)
    by_file = [[rng.gauss(0, 0.1) + shift for _ in range(10)] for shift in (rng.gauss(0.2, 1) for _ in range(40))]
    ours = mean_with_interval(
        [gain for own in by_file for gain in own], [file for file in range(40) for _ in range(10)]
    )
    means = [statistics.fmean(own) for own in by_file]
    theirs = scipy.stats.bootstrap([means], np.mean, method="percentile", rng=0).confidence_interval
    assert (ours.difference, ours.low, ours.high) == pytest.approx((statistics.fmean(means), *theirs), abs=0.03)
    assert mean_with_interval([1, 0], ["a", "b"]).low is None
    ties = mean_with_interval([0] * 8, range(8))
    assert ties.low < -0.1 and ties.high > 0.1


def test_both_models_get_the_same_masks_and_the_difference_is_paired(work, tmp_path):
    words = [work / "model", work / "source", "--against", work / "base", "--samples", 12, "--max-new-tokens", 32]
    scores = json.loads(command("eval", *words, "--json", "--predictions", tmp_path / "answers.jsonl"))
    against = scores["against"]
    assert (scores["format"], against["base"]["format"]) == ("qwen", "left to right")
    assert list(scores["tasks"]) == ["cursor", "line", "lines", "syntax"]
    for task, ours in scores["tasks"].items():
        theirs = against["base"]["tasks"][task]
        similarity = against["tasks"][task]["edit_similarity"]
        assert ours["masks"] == theirs["masks"] == sum(each[task]["masks"] for each in against["languages"].values())
        assert similarity["difference"] == pytest.approx(ours["edit_similarity"] - theirs["edit_similarity"])
        assert similarity["low"] <= similarity["difference"] <= similarity["high"]
    assert set(against["languages"]) == {"java", "python"} and list(against["repositories"]) == ["source"]
    answers = [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
    assert not any("\n" in each["answer"] + each["base_answer"] for each in answers if each["task"] == "cursor")
    assert "cursor in python" in command("eval", *words, "--tasks", "cursor")


def test_when_the_time_ends_both_models_are_scored_on_the_same_first_masks(work):
    flags = {"against": work / "base", "tasks": "cursor,line", "samples": 6, "batch_size": 4}
    scores, answers = evaluate(work / "model", work / "source", max_time="0s", **flags)
    for own in (scores, scores.against.base, scores.against):
        assert {name: task.masks for name, task in own.tasks.items()} == {"cursor": 2, "line": 2}
    _, unhurried = evaluate(work / "model", work / "source", **flags | {"samples": 2})
    assert [(a.middle, a.answer, a.base_answer) for a in answers] == [
        (a.middle, a.answer, a.base_answer) for a in unhurried
    ]


def test_without_token_healing_a_model_gets_the_whole_prefix(work):
    model = AutoModelForCausalLM.from_pretrained(work / "base")
    reference = Tokenizer.from_file(str(work / "base/tokenizer.json"))
    for answer in evaluate(work / "base", work / "source", tasks="cursor", samples=5, token_healing=False)[1]:
        prompt = reference.encode(answer.prefix).ids or [0]
        middle = reference.encode(answer.middle).ids
        loss = model(torch.tensor([prompt + middle]), labels=torch.tensor([[-100] * len(prompt) + middle])).loss
        assert answer.loss == pytest.approx(loss.item(), abs=1e-4)


def test_a_model_without_sentinels_goes_on_from_the_prefix(work):
    """The plain loop takes the last token off, and then only takes tokens that agree with its text."""
    model = AutoModelForCausalLM.from_pretrained(work / "base")
    reference = Tokenizer.from_file(str(work / "base/tokenizer.json"))
    texts = [reference.decode([number]) for number in range(reference.get_vocab_size())]
    checked = 0
    for answer in evaluate(work / "base", work / "source", tasks="cursor", samples=20)[1]:
        *ids, last = reference.encode(answer.prefix).ids or [0]
        if not ids or not texts[last].isascii():
            continue
        written = ""
        for _ in range(16):
            left = texts[last][len(written) :]
            with torch.no_grad():
                order = model(torch.tensor([ids])).logits[0, -1].argsort(descending=True).tolist()
            ids.append(
                next(i for i in order if not left or (texts[i] and left[: len(texts[i])] == texts[i][: len(left)]))
            )
            if not texts[ids[-1]]:
                break
            written += texts[ids[-1]]
        expected = written[len(texts[last]) :].partition("\n")[0].partition("\ufffd")[0]
        assert answer.answer.startswith(expected)
        checked += len(expected)
    assert checked > 40


@pytest.mark.slow
def test_a_real_base_is_not_handicapped_by_the_cursor(tmp_path):
    """Each prefix ends in a space or inside a word, and the model would write on past each middle."""
    table = "".join(f"    total += weights[{i}] * inputs[{i}]\n" for i in range(4))
    before = f"def dot(weights, inputs):\n    total = 0\n{table}"
    line = "    total += weights[4] * inputs[4]\n"
    rows = [
        {"prompt": before + line[:cut], "canonical_solution": line[cut:], "suffix": "    return total\n"}
        for cut in (13, 16, 26)
    ]
    (tmp_path / "bench.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    scores, _ = evaluate("HuggingFaceTB/SmolLM2-135M", benchmark=tmp_path / "bench.jsonl")
    assert scores.tasks["benchmark"].exact_match == 1


def test_a_benchmark_is_scored_whole_on_its_own_masks(work, tmp_path):
    rows = [
        {"task_id": f"Single/{i}", "prompt": "x = 1\n", "canonical_solution": f"y = {i}\n", "suffix": "z = 3\n"}
        for i in range(7)
    ]
    rows[3]["canonical_solution"] = ""
    rows[4]["suffix"] = ""
    path = tmp_path / "bench.jsonl.gz"
    path.write_bytes(gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode()))
    scores, answers = evaluate(work / "model", benchmark=path)
    assert [(each.source, each.prefix, each.middle, each.suffix) for each in answers] == [
        tuple(row.values()) for row in rows
    ]
    assert list(scores.tasks) == ["benchmark"]
    assert len(evaluate(work / "model", benchmark=path, samples=2)[1]) == 2


def test_santacoders_lines_get_their_line_breaks_back(work, tmp_path):
    row = {
        "name": "f",
        "language": "py",
        "prompt": "def f():",
        "canonical_solution": "    a = 1",
        "suffix": "    b = 2",
    }
    (tmp_path / "bench.jsonl").write_text(json.dumps(row | {"tests": ""}))
    (answer,) = evaluate(work / "model", benchmark=tmp_path / "bench.jsonl")[1]
    assert (answer.prefix, answer.middle, answer.suffix) == ("def f():\n", "    a = 1", "\n    b = 2")


def test_a_wrong_benchmark(work, tmp_path):
    (tmp_path / "bench.jsonl").write_text('{"prompt": "x", "canonical_solution": "y"}\n')
    words = ["eval", work / "model", "--benchmark", tmp_path / "bench.jsonl"]
    assert 'row 1 has no text in the column "suffix" (found: prompt' in command(*words, status=1)
    assert "not both" in command(*words, work / "source", status=2)
    assert "SOURCE" in command("eval", work / "model", status=2)


def test_an_editor_model_is_asked_as_it_was_trained(work, tmp_path, monkeypatch):
    source = editor.write_files(tmp_path / "shop", editor.shop(4))
    datakit.infill(
        source, preset="editor", context="related", tokenizer=work / "plain", out=tmp_path / "data", workers=1
    )
    folder = make_model(tmp_path / "model", tmp_path / "data/tokenizer")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    decode = Tokenizer.from_file(str(folder / "tokenizer.json")).decode
    prompts = []
    complete = LoadedModel.complete

    def noting(model, queries, *others):
        prompts.append(decode(queries[0].prompt, False))
        return complete(model, queries, *others)

    monkeypatch.setattr(LoadedModel, "complete", noting)
    (answer,) = evaluate(folder, source, tasks="cursor", samples=1, max_new_tokens=60)[1]
    quoted, _, own = prompts[0].partition("<|fim_suffix|>")
    assert own == f"{answer.suffix}<|fim_prefix|>{answer.prefix}<|fim_middle|>"
    number = int(answer.source[-4])
    assert quoted.startswith("\n\n--- snippet ---\n\n") and f"file{number ^ 1}." in quoted
    assert f"file{number}." not in quoted
    evaluate(folder, source, tasks="cursor", samples=1, max_new_tokens=60, context="none")
    assert prompts[1].startswith("<|fim_suffix|>")
