"""`datakit adapt` from end to end, on a tiny random model. The first run is the command of the manual."""

import contextlib
import errno
import html.parser
import json
import random
import shutil
import signal
from pathlib import Path

import msgspec
import pyarrow.parquet as pq
import pytest
import torch
from tokenizers import Tokenizer

import datakit
import datakit.trainers
from datakit import storage
from datakit.adapting import stages
from datakit.adapting.report import Report, Verdict, summary
from datakit.errors import DatakitError
from datakit.evaluation.model import LoadedModel
from datakit.evaluation.scoring import evaluate
from datakit.shards import document_list
from datakit.trainers.checkpoint import find, read_state
from datakit.trainers.run_folder import RunFolder
from tests import tokenizers
from tests.outputs import examples, invoke
from tests.test_docs import ROOT, blocks, shown
from tests.trainers import support

pytestmark = pytest.mark.slow

PAGE = ROOT / "docs/adapt.md"
MODEL = "Qwen/Qwen2.5-Coder-1.5B"  # Here, a folder with a tiny model that has its sentinels.
MARKUP = "<script>x</script>"
SECRET = "ghp_" + "a1B2" * 9
QUICK = """
[clean]
workers = 1
[infill]
workers = 1
[train]
steps = 4
eval_rows = 4
[eval]
samples = 16
max_new_tokens = 16
"""
FIRST = {"model": MODEL, "max_time": "2h", "config": "quick.toml"}
WORDS = ["name", "path", "file", "mode", "size", "prefix", "suffix", "result", "value", "flags", "buffer", "errors"]


def write_repository(folder, numbers, functions=8):
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        rng = random.Random(number)
        text = ""
        for _ in range(functions):
            a, b, c, d = rng.sample(WORDS, 4)
            text += f"def {a}_{b}({c}):\n    {d} = {c}.{a}({rng.randrange(99)})\n    return {d} or {MARKUP!r}\n"
        (folder / f"<b>{number}.py").write_text(f"{text}key = '{SECRET}'\n")


def write_model(folder, tokenizer, positions=128):
    size = Tokenizer.from_file(f"{tokenizer}/tokenizer.json").get_vocab_size()
    support.make_model(folder, vocab_size=size, max_position_embeddings=positions, initializer_range=0.02)
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True)


def paths_of(out, split):
    return set(pq.read_table(Path(out, "clean", split))["path"].to_pylist())


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapt")
    write_repository(folder / "my-repo", range(40))
    shutil.copy(folder / "my-repo/<b>0.py", folder / "my-repo/copy.py")
    for name in ("README.md", "LICENSE"):
        (folder / "my-repo" / name).write_text(f"This {name} holds words, and no code.\n" + " ".join(WORDS))
    write_model(folder / MODEL, tokenizers.folder("qwen2"))
    write_model(folder / "plain", tokenizers.folder("gpt2"))
    (folder / "quick.toml").write_text(QUICK)
    return folder


@pytest.fixture(autouse=True)
def in_work(work, monkeypatch):
    monkeypatch.chdir(work)


@pytest.fixture(scope="module")
def first(work):
    """What the manual's first command prints."""
    with contextlib.chdir(work):
        result = invoke(*shown(PAGE)[0][1:], "--config", "quick.toml")
    assert result.exit_code == 0, result.output
    return result.stdout


def forbid(monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *_, **__: pytest.fail(f"{name} was called"))


def test_the_stages_leave_ordinary_outputs(first):
    assert invoke("verify", "adapted/data", "--source").exit_code == 0
    cleaned = pq.read_table("adapted/clean/train")["content"].to_pylist()
    assert all("<TOKEN>" in text and SECRET not in text for text in cleaned)
    assert len(cleaned) + len(paths_of("adapted", "validation")) == 40
    manifest = json.loads(Path("adapted/data/manifest.json").read_text())
    assert (manifest["kind"], manifest["formats"][0]["name"], manifest["settings"]["draws"]) == ("packed", "qwen", 3)
    assert Path("adapted/adapter/adapter_config.json").exists()


def test_long_rows_are_trained_without_snippets_and_both_models_are_scored_with_them(tmp_path, monkeypatch):
    write_model(tmp_path / "base", tokenizers.folder("qwen2"), positions=2048)
    decode = Tokenizer.from_file(str(tmp_path / "base/tokenizer.json")).decode
    prompts = []
    complete = LoadedModel.complete

    def noting(model, queries, *others):
        prompts.extend(decode(query.prompt, False).partition("<|fim_prefix|>")[0] for query in queries)
        return complete(model, queries, *others)

    monkeypatch.setattr(LoadedModel, "complete", noting)
    (tmp_path / "one.toml").write_text(QUICK.replace("steps = 4", "steps = 1").replace("samples = 16", "samples = 2"))
    datakit.adapt("my-repo", model=tmp_path / "base", out=tmp_path / "out", seq_len=2048, config=tmp_path / "one.toml")
    assert settings_of(tmp_path / "out", "data")["context"] == "none"
    with_snippets = [before for before in prompts if "--- snippet ---" in before]
    assert [with_snippets.count(before) for before in set(with_snippets)] == [2, 2]  # Two masks, for two models.


def test_the_report_has_the_scores_that_eval_gives(first):
    report = json.loads(Path("adapted/report.json").read_text())
    flags = {"tasks": "cursor", "samples": 16, "max_new_tokens": 16, "context": "none", "filters": "none"}
    scores, _ = evaluate("adapted", "adapted/clean", against=MODEL, **flags)
    expected = msgspec.to_builtins(scores)
    against = expected.pop("against")
    for ours, theirs in ((report["adapted"], expected), (report["base"], against["base"])):
        assert ours["tasks"]["cursor"] == pytest.approx(theirs["tasks"]["cursor"])
        assert ours | {"tasks": None, "model": None} == theirs | {"tasks": None, "model": None}
    assert report["difference"]["tasks"] == against["tasks"]
    assert report["adapted"]["documents"]["dropped"] == {}
    assert [loss for _, loss in report["training"]["loss"]] == support.column(support.metrics("adapted"))


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.text = ""
        self.feed(Path(path).read_text().partition("<body>")[2])

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_the_verdict_comes_first_and_users_text_stays_text(first):
    page = Page("adapted/report.html")
    for text in (first, page.text.strip()):
        assert "too few to tell" in text.partition("\n")[0]
        assert "llama-server" not in text
    assert MARKUP in page.text and "<b>" in page.text
    assert "polyline" in page.tags and "script" not in page.tags
    assert SECRET not in page.text + Path("adapted/predictions.jsonl").read_text()


def test_three_sets_of_files_train_choose_and_score_and_the_card_tells_of_them(first):
    listed = pq.read_table("adapted/data/documents").to_pylist()
    trained, validated = ({row["path"] for row in listed if row["split"] == split} for split in ("train", "validation"))
    held_out = paths_of("adapted", "validation")
    assert (
        trained and validated and len(trained | validated | held_out) == len(trained) + len(validated) + len(held_out)
    )
    assert {path for rows in document_list.read("adapted") for path in rows["path"].to_pylist()} == trained
    card = Path("adapted/final/README.md").read_text()
    assert "files: 41" in card and '"strict"' in card and '"valid_fraction": 0.2' in card


def test_the_model_with_the_lowest_validation_loss_is_kept(tmp_path):
    """The learning rate climbs until it does harm."""
    (tmp_path / "wild.toml").write_text(QUICK.replace("steps = 4", "steps = 6\nlr = 3.0\nwarmup_steps = 6"))
    training = datakit.adapt("my-repo", model=MODEL, out=tmp_path / "out", config=tmp_path / "wild.toml")["training"]
    best_step, _ = min(training["validation_loss"][1:], key=lambda point: point[1])
    assert training["kept_step"] == best_step < training["steps"]
    final, best = (tmp_path / "out" / name for name in ("final", f"checkpoints/step-{best_step:08d}"))
    losses = [
        evaluate(model, tmp_path / "out/clean", tasks="cursor", samples=4)[0].tasks["cursor"].loss
        for model in (final, best)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_a_finished_run_is_left_alone(first, monkeypatch):
    forbid(monkeypatch, datakit.trainers, "train")
    forbid(monkeypatch, stages, "evaluate")
    report = datakit.adapt("my-repo", out="adapted", **FIRST)
    assert json.loads(json.dumps(report)) == json.loads(Path("adapted/report.json").read_text())
    with pytest.raises(DatakitError, match=r"was made with --model .*Add --overwrite"):
        datakit.adapt("my-repo", out="adapted", **FIRST | {"model": "plain"})


@pytest.fixture
def copied(first, tmp_path):
    return shutil.copytree("adapted", tmp_path / "copy", copy_function=shutil.copyfile)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_copy_without_checkpoints_is_scored_again_and_a_better_model_gets_its_commands(copied, monkeypatch):
    shutil.rmtree(copied / "checkpoints")
    with pytest.raises(DatakitError, match="no checkpoint"):
        datakit.adapt("my-repo", out=copied, **FIRST | {"max_time": "3h"})
    forbid(monkeypatch, datakit.trainers, "train")
    monkeypatch.setattr(stages, "judge", lambda *_: Verdict(True, "It is better.", ""))
    report = msgspec.convert(datakit.adapt("my-repo", out=copied, **FIRST), Report)
    assert report.adapted.model == str(copied / "final")
    for text in (summary(report), Page(copied / "report.html").text):
        assert f"datakit export {copied}/final" in text and "llama-server" in text and "ollama create" in text


@pytest.mark.parametrize(
    ("sources", "flags", "table", "message"),
    [
        ("no-such-folder", {}, "", "no-such-folder"),
        ("my-repo", {"exclude": ["*.py", "!copy.py"]}, "", "too little code"),
        ("my-repo", {"seq_len": 256}, "", "has 128 positions"),
        ("my-repo", {}, "[infill]\nformat = 'qwen'\nmiddles = 8", "--middles"),
        ("my-repo", {}, "[eval]\nmin_chars = 99999", "no document to mask"),
        ("my-repo", {}, "[train]\nmicro_batch_size = 1\neval_data = 'nowhere'", "nowhere"),
    ],
)
def test_a_refused_overwrite_changes_nothing(copied, tmp_path, sources, flags, table, message):
    before = contents(copied)
    (tmp_path / "own.toml").write_text(f"clean.workers = 1\n{table}")
    with pytest.raises(DatakitError, match=message):
        datakit.adapt(sources, model=MODEL, out=copied, overwrite=True, config=tmp_path / "own.toml", **flags)
    assert contents(copied) == before


def test_an_adapter_that_is_left_alone_is_not_replaced_unasked(copied):
    for name in ("checkpoints", "final"):
        shutil.rmtree(copied / name)
    before = contents(copied / "adapter")
    with pytest.raises(DatakitError, match="no checkpoint"):
        datakit.adapt("my-repo", out=copied, **FIRST)
    assert contents(copied / "adapter") == before


def test_overwrite_removes_only_what_datakit_wrote(copied):
    own = [copied / folder / "mine.txt" for folder in (".", "final", "checkpoints", "clean", "data/train")]
    for path in own:
        path.write_text("mine")
    with pytest.raises(DatakitError, match="holds the input"):
        datakit.adapt("my-repo", out=copied, overwrite=True, **FIRST | {"model": copied / "final"})
    (copied / "final/mine.safetensors").write_text("mine")
    with pytest.raises(DatakitError, match=r"mine\.safetensors.*Move it away"):
        datakit.adapt("my-repo", out=copied, overwrite=True, **FIRST)
    (copied / "final/mine.safetensors").unlink()
    assert (copied / "final/model.safetensors").exists()
    report = datakit.adapt("my-repo", out=copied, overwrite=True, keep_secrets=True, **FIRST | {"model": "plain"})
    assert [path.read_text() for path in own] == ["mine"] * len(own)
    assert report["base"]["format"] == "left to right" and len(support.metrics(copied)) == 4
    assert all(SECRET in text for text in pq.read_table(copied / "clean/train")["content"].to_pylist())
    assert SECRET in Tokenizer.from_file("plain/tokenizer.json").decode(all_ids(copied / "data"))


def all_ids(data):
    return [number for example in examples(data) for number in example["input_ids"]]


def test_a_stopped_run_goes_on_after_an_edit_and_next_week_holds_out_the_same_files(first, tmp_path, monkeypatch):
    repository = shutil.copytree("my-repo", tmp_path / "moved")
    out = repository / "adapted"
    flags = {"model": "plain", "out": out, "config": "quick.toml"}
    for method in ("commit_checkpoint", "commit_final"):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt_after(patch, method)
            datakit.adapt(repository, **flags)
        assert (len(support.metrics(out)) == 4) == (method == "commit_final")
        write_repository(repository, range(60), functions=9)

    report = datakit.adapt(repository, **flags)
    assert support.column(support.metrics(out), "step") == [1, 2, 3, 4]
    assert report["code"]["training_files"] + report["code"]["held_out_files"] == 40
    assert read_state(find(str(out))).settings["sentinel_lr_factor"] == 10
    assert [settings_of(folder, "data")["middles"] for folder in ("adapted", out)] == [1, 8]
    with pytest.raises(DatakitError, match="Add --overwrite"):
        datakit.adapt(repository, **flags)

    out = repository / "next-week"
    (tmp_path / "all.toml").write_text(QUICK.replace("[infill]", '[infill]\ntrain_on = "all"'))
    report = datakit.adapt(repository, model="plain", out=out, config=tmp_path / "all.toml", lang="python,markdown")
    assert settings_of(out, "data")["middles"] == 1
    assert report["adapted"]["documents"]["read"] == report["code"]["held_out_files"]
    assert json.loads((out / "clean/manifest.json").read_text())["counts"]["documents"]["read"] == 62
    for split in ("train", "validation"):
        assert paths_of("adapted", split) - {"<b>0.py", "copy.py"} < paths_of(out, split)


def interrupt_after(patch, method):
    original = getattr(RunFolder, method)
    patch.setattr(RunFolder, method, lambda *given: (original(*given), signal.raise_signal(signal.SIGINT)))


def settings_of(out, stage):
    return json.loads(Path(out, stage, "manifest.json").read_text())["settings"]


def test_the_manuals_config_reaches_each_stage_and_too_short_times_are_named_at_the_start(work, caplog):
    caplog.set_level("INFO", "datakit")
    [config] = blocks(PAGE, "toml")
    Path("adapt.toml").write_text(config.replace("30m", "0s"))
    result = invoke(*shown(PAGE)[1][1:], "--max-time", "0.001s")
    assert result.exit_code == 0
    opening = caplog.text.partition("Stage 1")[0]
    assert "too short to learn" in opening and "too short to tell" in opening
    assert settings_of("adapted-32", "clean")["threshold"] == 0.8
    assert settings_of("adapted-32", "data")["context"] == "related"
    assert json.loads(Path("adapted-32/adapter/adapter_config.json").read_text())["r"] == 32
    report = json.loads(Path("adapted-32/report.json").read_text())
    assert report["training"]["steps"] == 1
    assert report["base"]["tasks"]["cursor"]["masks"] == report["adapted"]["tasks"]["cursor"]["masks"] == 8


def test_the_batch_is_halved_until_it_fits_and_the_losses_stay_the_same(first, tmp_path, monkeypatch, caplog):
    forward = torch.nn.Embedding.forward
    room = 128  # Tokens: one row.

    def allocating(layer, ids):
        if layer.training and ids.numel() > room:
            torch.empty(1 << 60, dtype=torch.uint8)
        return forward(layer, ids)

    monkeypatch.setattr(torch.nn.Embedding, "forward", allocating)
    caplog.set_level("INFO", "datakit")
    datakit.adapt("my-repo", out=tmp_path / "out", **FIRST)
    assert "Going on with 1 row at a time" in caplog.text
    losses = [support.column(support.metrics(out)) for out in ("adapted", tmp_path / "out")]
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    room = 0
    with pytest.raises(DatakitError, match="does not fit in memory"):
        datakit.adapt("my-repo", out=tmp_path / "other", **FIRST)
    assert "activation checkpointing" in caplog.text


def test_a_full_disk_is_named(copied, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(storage, "write_json", refuse)
    with pytest.raises(DatakitError, match=r"copy: No space left on device\. Free some space"):
        datakit.adapt("my-repo", out=copied, **FIRST)


def test_too_little_code_gets_a_plain_message_and_more_code_needs_no_overwrite(tmp_path, monkeypatch):
    write_repository(tmp_path / "small", range(3))
    result = invoke("adapt", tmp_path / "small", "--model", MODEL, "--out", tmp_path / "out", "--config", "quick.toml")
    assert result.exit_code == 1
    assert "error: There is too little code to learn from" in result.stderr
    write_repository(tmp_path / "small", range(20))
    assert datakit.adapt(tmp_path / "small", out=tmp_path / "out", **FIRST)["code"]["training_files"] > 5


def test_an_error_that_names_a_flag_of_a_stage_says_where_that_goes(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"one": "a = 1", "other": "b = 2"}\n')
    with pytest.raises(DatakitError, match=r"--column.*under \[clean\] in a --config file"):
        datakit.adapt(tmp_path / "rows.jsonl", out=tmp_path / "out", **FIRST)


def test_a_model_that_cannot_be_served_is_named_before_the_work(tmp_path, monkeypatch, caplog):
    write_model(tmp_path / "spaced", tokenizers.folder("prefix-space"))
    monkeypatch.setattr(stages, "clean", lambda *_, **__: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        datakit.adapt("my-repo", model=tmp_path / "spaced", out=tmp_path / "out")
    assert "llama.cpp will not serve this model" in caplog.text


def test_refusals_come_before_anything_is_written(tmp_path):
    with pytest.raises(DatakitError, match="holds files"):
        datakit.adapt("my-repo", model=MODEL, out="plain", overwrite=True)
    weightless = shutil.copytree(MODEL, tmp_path / "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(DatakitError, match="cannot be loaded"):
        datakit.adapt("my-repo", model=weightless, out=tmp_path / "out")
    config = json.loads((weightless / "config.json").read_text())
    (weightless / "config.json").write_text(json.dumps(config | {"intermediate_size": 10**12}))
    with pytest.raises(DatakitError, match="does not fit in memory: its weights take"):
        datakit.adapt("my-repo", model=weightless, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
