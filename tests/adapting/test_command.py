"""`datakit adapt` from end to end, on a tiny random model. The first run is the command of the manual."""

import contextlib
import html.parser
import json
import random
import shutil
import signal
from pathlib import Path

import msgspec
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from tokenizers import Tokenizer

import datakit
import datakit.trainers
from datakit.adapting import fitting, scoring, stages
from datakit.adapting.folder import AdaptFolder
from datakit.cli.group import commands
from datakit.errors import DatakitError
from datakit.evaluation.scoring import evaluate, open_subject, sit
from datakit.trainers.core.checkpoints import find, read_state
from datakit.trainers.core.reporting import Reporter
from tests import tokenizers
from tests.test_docs import ROOT, blocks, shown
from tests.trainers import support

pytestmark = pytest.mark.slow

PAGE = ROOT / "docs/adapt.md"
MODEL = "Qwen/Qwen2.5-Coder-1.5B"  # Here, a folder with a tiny model that has its sentinels.
MARKUP = "<script>x</script>"
SECRET = "ghp_" + "a1B2" * 9
QUICK = "[train]\nsteps = 4\n[eval]\nsamples = 16\nmax_new_tokens = 16\n"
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


def write_model(folder, tokenizer):
    size = Tokenizer.from_file(f"{tokenizer}/tokenizer.json").get_vocab_size()
    support.make_model(folder, vocab_size=size, max_position_embeddings=128, initializer_range=0.02)
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True)


def invoke(*words):
    return CliRunner().invoke(commands, words, catch_exceptions=False)


def paths_of(out, split):
    return set(pq.read_table(Path(out, "clean", split))["path"].to_pylist())


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapt")
    write_repository(folder / "my-repo", range(40))
    shutil.copy(folder / "my-repo/<b>0.py", folder / "my-repo/copy.py")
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


def test_a_model_that_is_not_better_is_called_so_first_and_users_text_stays_text(first):
    page = Page("adapted/report.html")
    for text in (first, page.text.strip()):
        assert text.startswith("The adapted model is not better than its base")
        assert "Likely cause:" in text
        assert "llama-server" in text and "ollama create" in text
    assert MARKUP in page.text and "<b>" in page.text
    assert "polyline" in page.tags and "script" not in page.tags


def test_a_finished_run_is_left_alone(first, monkeypatch):
    forbid(monkeypatch, datakit.trainers, "train")
    forbid(monkeypatch, scoring, "score")
    flags = {"model": MODEL, "out": "adapted", "max_time": "2h", "config": "quick.toml"}
    assert datakit.adapt("my-repo", **flags) == json.loads(Path("adapted/report.json").read_text())
    with pytest.raises(DatakitError, match=r"was made with --model .*Add --overwrite"):
        datakit.adapt("my-repo", **flags | {"model": "plain"})
    with pytest.raises(DatakitError, match="no-such-folder"):
        datakit.adapt("no-such-folder", overwrite=True, **flags)
    with pytest.raises(DatakitError, match="holds the input"):
        datakit.adapt("my-repo", overwrite=True, **flags | {"model": "adapted/final"})
    assert Path("adapted/final/config.json").exists()


def test_a_stopped_run_goes_on_after_an_edit_and_next_week_holds_out_the_same_files(first, tmp_path, monkeypatch):
    repository = shutil.copytree("my-repo", tmp_path / "moved")
    out = repository / "adapted"
    flags = {"model": "plain", "out": out, "config": "quick.toml"}
    record = Reporter.record
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Reporter, "record", lambda *given: (record(*given), signal.raise_signal(signal.SIGINT)))
        datakit.adapt(repository, **flags)
    assert len(support.metrics(out)) < 4

    write_repository(repository, range(60), functions=9)
    report = datakit.adapt(repository, **flags)
    assert support.column(support.metrics(out), "step") == [1, 2, 3, 4]
    assert report["code"]["training_files"] + report["code"]["held_out_files"] == 40
    assert report["base"]["format"] == "left to right"
    assert read_state(find(str(out))).settings["sentinel_lr_factor"] == 10
    with pytest.raises(DatakitError, match="Add --overwrite"):
        datakit.adapt(repository, **flags)

    out = repository / "next-week"
    report = datakit.adapt(repository, **flags | {"out": out})
    assert report["adapted"]["documents"]["read"] == report["code"]["held_out_files"]
    assert json.loads((out / "clean/manifest.json").read_text())["counts"]["documents"]["read"] == 61
    for split in ("train", "validation"):
        assert paths_of("adapted", split) - {"<b>0.py", "copy.py"} < paths_of(out, split)


def test_the_manuals_config_reaches_each_stage_and_the_times_are_kept(work):
    [config] = blocks(PAGE, "toml")
    Path("adapt.toml").write_text(config.replace("30m", "0s"))
    assert invoke(*shown(PAGE)[1][1:], "--max-time", "0.001s").exit_code == 0
    assert json.loads(Path("adapted-32/clean/manifest.json").read_text())["settings"]["threshold"] == 0.8
    assert json.loads(Path("adapted-32/data/manifest.json").read_text())["settings"]["context"] == "none"
    assert json.loads(Path("adapted-32/adapter/adapter_config.json").read_text())["r"] == 32
    report = json.loads(Path("adapted-32/report.json").read_text())
    assert report["training"]["steps"] == 1
    assert report["base"]["tasks"]["cursor"]["masks"] == report["adapted"]["tasks"]["cursor"]["masks"] == 8
    assert any("longer --max-time" in cause for cause in report["verdict"]["causes"])


def test_a_base_that_runs_out_of_time_is_compared_on_the_masks_that_it_answered(first, monkeypatch):
    def hurry_the_base(exam, seat, subject, settings, deadline):
        return sit(exam, seat, subject, settings, 0 if seat else deadline)

    monkeypatch.setattr(scoring, "sit", hurry_the_base)
    flags = {"tasks": ("cursor", "line"), "samples": 6, "batch_size": 2, "context": "none"}
    scored = scoring.score(AdaptFolder("adapted"), open_subject(MODEL), flags, seconds=600)
    ours, theirs = ([(a.task, a.source, a.middle) for a in each] for each in (scored.answers, scored.base_answers))
    assert ours == theirs
    assert [task.masks for task in scored.adapted.tasks.values()] == [2, 2]


def test_the_base_is_prompted_in_its_own_order(tmp_path):
    for name in ("starcoder", "mellum"):
        write_model(tmp_path / name, tokenizers.folder("digits"))
        assert scoring.open_subject(str(tmp_path / name)).asker.name == name


def test_too_little_code_gets_a_plain_message(tmp_path):
    write_repository(tmp_path / "small", range(3))
    result = invoke("adapt", str(tmp_path / "small"), "--model", MODEL, "--out", str(tmp_path / "out"))
    assert result.exit_code == 1
    assert "error: There is too little code to learn from" in result.stderr
    assert not (tmp_path / "out/clean").exists()


def test_advice_that_names_a_flag_of_a_stage_says_where_that_goes(tmp_path, caplog):
    place = "(This stage's flags go under [clean] in a --config file.)"
    write_repository(tmp_path / "repo", range(2))
    write_repository(tmp_path / "repo/vendor", range(2, 12))
    with pytest.raises(DatakitError, match="too little code"):
        datakit.adapt(tmp_path / "repo", model=MODEL, out=tmp_path / "out")
    assert f"use --filters code or none. {place}" in caplog.text

    (tmp_path / "rows.jsonl").write_text('{"one": "a = 1", "other": "b = 2"}\n')
    with pytest.raises(DatakitError, match="--column") as refusal:
        datakit.adapt(tmp_path / "rows.jsonl", model=MODEL, out=tmp_path / "other")
    assert str(refusal.value).endswith(place)

    caplog.clear()
    datakit.clean(tmp_path / "repo", filters="strict", out=tmp_path / "clean")
    assert caplog.messages[-1].endswith("use --filters code or none.")


def test_a_model_that_cannot_be_served_is_named_before_the_work(tmp_path, monkeypatch, caplog):
    write_model(tmp_path / "spaced", tokenizers.folder("prefix-space"))
    monkeypatch.setattr(stages, "clean", lambda *_, **__: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        datakit.adapt("my-repo", model=tmp_path / "spaced", out=tmp_path / "out")
    assert "llama.cpp will not serve this model" in caplog.text


def test_refusals_come_before_anything_is_written(tmp_path, monkeypatch):
    with pytest.raises(DatakitError, match="holds files, such as"):
        datakit.adapt("my-repo", model=MODEL, out="plain", overwrite=True)
    with pytest.raises(DatakitError, match="has 128 positions"):
        datakit.adapt("my-repo", model=MODEL, out=tmp_path / "out", seq_len=256)
    monkeypatch.setattr(fitting, "_memory", lambda device: 100_000)
    with pytest.raises(DatakitError, match="does not fit"):
        datakit.adapt("my-repo", model=MODEL, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_model_that_never_infilled_gets_several_middles_unless_the_user_shapes_the_examples(first, tmp_path):
    def middles(out):
        return json.loads(Path(out, "data/manifest.json").read_text())["settings"]["middles"]

    datakit.adapt("my-repo", model="plain", out=tmp_path / "plain", config="quick.toml")
    (tmp_path / "all.toml").write_text(f'{QUICK}[infill]\ntrain_on = "all"\n')
    datakit.adapt("my-repo", model="plain", out=tmp_path / "all", config=tmp_path / "all.toml")
    assert [middles(out) for out in ("adapted", tmp_path / "plain", tmp_path / "all")] == [1, 8, 1]
