"""`datakit eval` on real tiny models, against plain loops written out here."""

import itertools
import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, GenerationConfig

import datakit
from datakit.evaluation.scoring import evaluate
from datakit.examples.formats import FORMATS
from tests import tokenizers
from tests.inspecting.support import command, python_files, write_files, write_tokenizer
from tests.trainers import support

FILES = {
    "area.py": "import math\nr = 2\narea = math.pi * r\nprint(area)\n",
    "names.py": "names = []\nfor n in users:\n    names += n\ndel users\n",
    "wait.py": "def wait(t):\n    if t:\n        sleep(t)\n    return 0\n",
}
SENTINELS = FORMATS["starcoder"].sentinels


def make_model(folder, tokenizer, architecture="llama", spare=0):
    size = Tokenizer.from_file(str(tokenizer / "tokenizer.json")).get_vocab_size()
    support.make_model(folder, architecture, vocab_size=size + spare)
    return shutil.copytree(tokenizer, folder, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    write_files(folder / "source", FILES)
    make_model(folder / "untrained", write_tokenizer(folder / "tokenizer", FILES.values(), special=SENTINELS))
    return folder


@pytest.fixture(scope="module")
def memorised(work):
    """A run of `ddp` on the files, which `datakit infill` has masked in many ways."""
    settings = {"tokenizer": work / "tokenizer", "engine": "tokenizers", "seq_len": 64, "workers": 1}
    settings |= {"rate": 1, "spm_rate": 0, "spans": "line=0.6,syntax=0.4"}
    datakit.infill(work / "source", draws=300, pack=True, out=work / "packed", **settings)
    training = {"steps": 700, "global_batch_size": 12, "micro_batch_size": 12, "lr": 6e-3, "final_lr": 1e-4}
    training |= {"warmup_steps": 20, "weight_decay": 0, "beta2": 0.95, "tensorboard": False}
    support.train_here(data=work / "packed", model="tiny", from_scratch=True, out=work / "run", **training)
    return work / "run"


@pytest.mark.slow
def test_a_model_that_knows_the_files_scores_near_all(work, memorised, tmp_path):
    uploaded = shutil.copytree(memorised / "final", tmp_path / "uploaded")
    scores = json.loads(command("eval", uploaded, work / "source", "--seq-len", 128, "--json"))
    assert scores["format"] == "starcoder" and list(scores["tasks"]) == ["line", "lines", "syntax"]
    for task in scores["tasks"].values():
        assert task["masks"] >= 9 and task["too_long"] == 0
        assert task["exact_match"] >= 0.8 and task["edit_similarity"] >= 0.85 and task["stopped"] >= 0.85
        assert task["loss"] < 0.4
    tasks = scores["tasks"].values()
    assert sum(task["exact_match"] * task["masks"] for task in tasks) >= 0.9 * sum(task["masks"] for task in tasks)


@pytest.mark.slow
def test_it_does_not_know_other_files(work, memorised, tmp_path):
    other = write_files(tmp_path, {"other.py": "t = 0\nimport users\nsleep(n)\nr = area\n"})
    scores, answers = evaluate(memorised / "final", other, seq_len=128)
    assert all(task.exact_match <= 0.25 and task.loss > 1 for task in scores.tasks.values())
    assert any(0 < answer.edit_similarity < 1 for answer in answers)
    for answer in answers:
        ours, theirs = answer.answer.strip(), answer.middle.strip()
        assert answer.edit_similarity == pytest.approx(1 - distance(ours, theirs) / max(len(ours), len(theirs)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["", "final", "checkpoints/step-00000700", "against"])
def test_what_a_model_was_trained_on_is_left_out_even_if_moved_or_edited(work, memorised, tmp_path, name):
    changed = {"area.py": FILES["area.py"], "moved.py": FILES["names.py"], "wait.py": FILES["wait.py"] + "t = 1\n"}
    source = write_files(tmp_path / "source", changed | {"README.md": "# Words\n"})
    models = [work / "untrained", "--against", memorised] if name == "against" else [memorised / name]
    assert "was trained on 3 documents" in command("eval", *models, source, status=1)
    write_files(source, {"new.py": "r = 3\nprint(r)\n"})
    text = command("eval", *models, source, "--tasks", "line", "--predictions", tmp_path / "answers.jsonl")
    assert {json.loads(line)["source"] for line in (tmp_path / "answers.jsonl").read_text().splitlines()} == {"new.py"}
    assert "3 left out because they were trained on" in text
    assert "; 64 tokens" in text  # The length of its rows.


def test_credentials_stay_out_of_the_predictions_unless_they_are_kept(work, tmp_path):
    secret = "ghp_" + "a1B2" * 9
    support.make_model(tmp_path / "model", vocab_size=500, max_position_embeddings=512)
    source = write_files(tmp_path / "source", {"a.py": f"k = '{secret}'\nr = 2\n"})
    words = ["eval", tmp_path / "model", source, "--tokenizer", work / "tokenizer", "--tasks", "line"]
    words += ["--predictions", tmp_path / "answers.jsonl"]
    for flags in ([], ["--keep-secrets"]):
        command(*words, *flags)
        assert (secret in (tmp_path / "answers.jsonl").read_text()) == bool(flags)


@pytest.mark.parametrize("end", ["<|fim_pad|>", "<|file_sep|>"])
def test_a_right_answer_may_end_with_a_token_that_is_not_marked_special(tmp_path, end):
    """The model's weights are set so that the middle's sentinel is followed by "a", and that by the end token."""
    folder = make_model(tmp_path / "model", Path(tokenizers.folder("qwen2")))
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    reference.add_tokens([end])
    reference.save(str(folder / "tokenizer.json"))
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(reference.get_vocab_size(), mean_resizing=False)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        chain = [reference.token_to_id(token) for token in ("<|fim_middle|>", "a", end)]
        for place, (before, after) in enumerate(itertools.pairwise(chain)):
            model.get_input_embeddings().weight[before, place] = 1
            model.lm_head.weight[after, place] = 1
    model.save_pretrained(folder)
    (tmp_path / "bench.jsonl").write_text('{"prompt": "x = ", "canonical_solution": "a", "suffix": "\\n"}\n')
    (answer,) = evaluate(folder, benchmark=tmp_path / "bench.jsonl")[1]
    assert (answer.answer, answer.exact_match, answer.stopped) == ("a", True, True)


def distance(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        before, row = row, [i]
        for j, y in enumerate(b, 1):
            row.append(min(before[j] + 1, row[-1] + 1, before[j - 1] + (x != y)))
    return row[-1]


def test_an_untrained_model_scores_near_nothing(work, tmp_path):
    text = command("eval", work / "untrained", work / "source", "--predictions", tmp_path / "answers.jsonl")
    answers = [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
    for task in "line", "lines", "syntax":
        own = [answer for answer in answers if answer["task"] == task]
        loss = sum(a["loss"] * a["tokens"] for a in own) / sum(a["tokens"] for a in own)
        printed = next(line.split() for line in text.splitlines() if line.startswith(task + " "))
        assert (printed[1], printed[2], printed[4]) == (str(len(own)), "0.0%", f"{loss:.3f}")
        assert loss > math.log(256)


@pytest.mark.parametrize(
    ("architecture", "format", "sentencepiece"),
    [("llama", "codegen", False), ("gpt2", "starcoder", False), ("gpt_neox", "codestral", True)],
)
def test_batches_answer_as_a_plain_loop_does(tmp_path, architecture, format, sentencepiece):
    files = python_files(6)
    tokenizer = write_tokenizer(tmp_path / "tokenizer", files.values(), 400, sentencepiece, FORMATS[format].sentinels)
    folder = make_model(tmp_path / "model", tokenizer, architecture, spare=3)
    GenerationConfig(do_sample=True, repetition_penalty=5.0, min_new_tokens=9).save_pretrained(folder)
    scores, answers = evaluate(folder, write_files(tmp_path / "source", files), samples=7, format=format)
    assert (scores.seq_len, scores.max_new_tokens) == (64, 16)

    model, reference = AutoModelForCausalLM.from_pretrained(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    if sentencepiece:
        reference.pre_tokenizer.prepend_scheme = "never"  # A middle follows a cut.
    controls = reference.get_added_tokens_decoder()
    stops = {reference.token_to_id(text) for text in ("<|endoftext|>", "<eom>")} - {None}
    for answer in answers:
        prompt = datakit.infill_prompt(answer.prefix, answer.suffix, tokenizer=folder, format=format)
        middle, written = reference.encode(answer.middle).ids, []
        assert len(prompt) <= 48
        with torch.no_grad():
            loss = model(torch.tensor([prompt + middle]), labels=torch.tensor([[-100] * len(prompt) + middle])).loss
            while len(written) < 16:
                token = int(model(torch.tensor([prompt + written])).logits[0, -1].argmax())
                if token in controls or token >= reference.get_vocab_size():
                    break
                written.append(token)
        assert answer.loss == pytest.approx(float(loss), abs=1e-4)
        assert answer.stopped == (token in stops)
        if "\ufffd" not in (expected := reference.decode(written)):
            assert answer.answer == expected
        assert answer.answer.count(" ") == "".join(reference.decode([token]) for token in written).count(" ")


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--tasks", "lnie"], 2, 'Did you mean "line"'),
        (["--format", "qwen"], 1, "lacks <|fim_prefix|>"),
        (["--seq-len", 65], 2, "64 positions"),
        (["--max-new-tokens", 64], 2, "leaves none"),
        (["--max-new-tokens", 2, "--tasks", "lines"], 1, "too long"),
        (["--min-chars", 999], 1, "3 too_few_chars"),
        (["--valid-fraction", 1e-9], 1, "none is held out"),
        (["--predictions", "."], 2, "is a folder"),
    ],
)
def test_wrong_settings(work, words, status, message):
    assert message in command("eval", work / "untrained", work / "source", *words, status=status)


def test_wrong_models(work, tmp_path):
    def failure(model, *words):
        return command("eval", model, work / "source", *words, status=1)

    assert "cannot be loaded" in failure(work / "source")
    larger = write_tokenizer(tmp_path / "larger", python_files().values(), 600, special=SENTINELS)
    assert "embeddings" in failure(work / "untrained", "--tokenizer", larger)
    deeper = shutil.copytree(work / "untrained", tmp_path / "deeper")
    config = json.loads((deeper / "config.json").read_text())
    (deeper / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    assert "lacks the weight" in failure(deeper)


def test_a_language_without_a_grammar_has_no_syntax_task(work, tmp_path):
    source = write_files(tmp_path, {"a.lua": "r = 2\nprint r\n"})
    assert list(evaluate(work / "untrained", source)[0].tasks) == ["line", "lines"]
    assert "grammar" in command("eval", work / "untrained", source, "--tasks", "syntax", status=1)


def test_repository_level_data_holds_out_other_documents(work, tmp_path):
    datakit.infill(work / "source", repo_level=True, tokenizer=work / "tokenizer", out=tmp_path / "data", workers=1)
    words = [work / "source", "--tokenizer", tmp_path / "data", "--valid-fraction", 0.5]
    support.make_model(tmp_path / "model", vocab_size=500)
    assert "--repo-level" in command("eval", tmp_path / "model", *words, status=2)
