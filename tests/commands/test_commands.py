"""The commands as a user types them, and their output as other libraries see it."""

import json
import math
import re
import shutil
from pathlib import Path

import datasets
import polars as pl
import pytest

import datakit
from tests import tokenizers as small
from tests.outputs import command, examples, jsonl, rows, shard_bytes


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for n in range(30):
        (folder / f"m{n}.py").write_text(small.CODE[: 400 * n])
    (folder / "wide.py").write_text("x" * 2000)
    (folder / "Other.java").write_text("class Other {}")
    results = [command("infill", "--lang", "python", "--seq-len", 256, cwd=folder), command("pack", cwd=folder)]
    assert [(result.returncode, result.stderr) for result in results] == [(0, "")] * 2
    return folder, results[1].stdout


def test_the_summary_adds_up_and_matches_the_shards(project):
    folder, summary = project
    numbers = {
        line.split()[0]: [float(n.replace(",", "")) for n in re.findall(r"\b\d[\d,.]*", line)]
        for line in summary.splitlines()
    }
    packed = rows(folder / "datakit-out/packed")
    ids = [i for row in packed for i in row["input_ids"]]
    sentinels = sum(i == 50256 or i >= 50295 for i in ids)
    assert numbers["documents"] == [31, 29, 2]
    assert numbers["tokens"] == [len(ids), len(ids) - sentinels, sentinels]
    assert numbers["rows"] == [len(packed), 256, round(100 * len(ids) / 256 / len(packed), 2), 0]
    assert "gigatoken" in summary


def test_datasets_and_polars_open_the_output(project):
    for kind in ("examples", "packed"):
        out = project[0] / "datakit-out" / kind
        assert datasets.load_from_disk(out)["train"].to_list() == rows(out)
        assert datasets.load_from_disk(out / "train").to_list() == rows(out)
        assert pl.read_ipc_stream(out / "train/data-00000.arrow").to_dicts() == rows(out)


@pytest.mark.slow
def test_trl_gives_each_example_of_a_packed_row_the_loss_that_it_has_alone(tmp_path):
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    out = tmp_path / "packed"
    texts = [small.CODE[start : start + 40] for start in range(0, 1200, 100)]
    datakit.tokenize(jsonl(tmp_path / "d.jsonl", texts), tokenizer=small.folder("gpt2"), seq_len=96, pack=True, out=out)
    dataset = datasets.load_from_disk(out / "train")
    tokenizer = AutoTokenizer.from_pretrained(out / "tokenizer")

    def new_model():
        """Weights this large make the loss depend on the ids, and on what they attend to."""
        torch.manual_seed(0)
        shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
        return LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.5, use_cache=False, **shape))

    def first_loss(dataset):
        step = {"max_steps": 1, "per_device_train_batch_size": len(dataset), "padding_free": True, "max_length": None}
        quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
        config = SFTConfig(str(tmp_path / "run"), **step, **quiet)
        return SFTTrainer(new_model(), config, train_dataset=dataset, processing_class=tokenizer).train().training_loss

    model = new_model()
    alone = [torch.tensor([example["input_ids"]]) for example in examples(out)]
    summed = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in alone)
    expected = summed / sum(ids.numel() - 1 for ids in alone)
    assert first_loss(dataset) == pytest.approx(expected, abs=1e-4)
    assert first_loss(dataset.remove_columns("seq_lengths")) != pytest.approx(expected, abs=1e-2)


def test_one_and_two_workers_write_the_same_bytes(project, tmp_path):
    for workers in (1, 2):
        words = ["--lang", "python", "--task-bytes", 20_000, "--workers", workers, "--out", tmp_path / str(workers)]
        assert command("infill", *words, cwd=project[0]).returncode == 0
    assert len(shard_bytes(tmp_path / "1")) > 5
    assert shard_bytes(tmp_path / "1") == shard_bytes(tmp_path / "2")
    assert (tmp_path / "1/manifest.json").read_bytes() == (tmp_path / "2/manifest.json").read_bytes()


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["infill", "./nope"], 1, "./nope: no such file"),
        (["infill", "--lang", "jaav"], 2, 'Did you mean "java"?'),
        (["infill", "--lang", "rust"], 1, "no matching file"),
        (["infill", "t.jsonl", "--lang", "rust"], 1, "no matching document"),
        (["infill", "t.jsonl", "--column", "\x1b[2Jbody"], 1, "\\x1b[2Jbody"),
        (["infill", "A.java", "--column", "caf\udce9"], 2, "not UTF-8"),
        (["infill", "--rate", "2"], 2, "--rate must be at most 1"),
        (["tokenize", "--overflow", "trunc"], 2, 'Did you mean "truncate"?'),
        (["infill", "--tokenizer", "./nope"], 1, "./nope: no such file"),
        (["infill", "--out", "."], 1, "datakit did not write"),
        (["pack"], 1, "datakit-out/examples: no such folder"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(words, status, message, tmp_path):
    (tmp_path / "A.java").write_text("class A {}")
    jsonl(tmp_path / "t.jsonl", [{"content": "class A {}", "path": "A.java"}])
    result = command(*words, cwd=tmp_path)
    errors = [line for line in result.stderr.splitlines() if not line.startswith("warning")]
    assert (result.returncode, result.stdout, len(errors)) == (status, "", 1), result.stderr
    assert message in errors[0]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["A.java", "t.jsonl"]


def test_flags_win_over_the_config_file(tmp_path):
    (tmp_path / "a.py").write_text(small.CODE)
    (tmp_path / "c.toml").write_text('seq-len = 100\nrate = 1\nlang = "python"\nout = "there"\npack = true\n')
    assert command("infill", "--config", "c.toml", "--seq-len", 300, cwd=tmp_path).stdout.split()[1] == "there"
    settings = json.loads((tmp_path / "there/manifest.json").read_text())["settings"]
    assert [settings[key] for key in ("seq_len", "rate", "lang", "pack")] == [300, 1.0, ["python"], True]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"seq_length": 5}, 'Did you mean "seq_len"'),
        ({"seq_len": "5"}, "a whole number"),
        ({"rate": math.nan}, "at least 0, not nan"),
        ({"seq_len": 10**30}, "at most"),
        ({"exclude": [3]}, "--exclude takes text"),
    ],
)
def test_wrong_keywords_are_refused(keywords, message):
    with pytest.raises(datakit.DatakitError, match=message):
        datakit.infill(**keywords)


def test_an_empty_list_is_not_the_current_folder():
    with pytest.raises(datakit.DatakitError, match="empty"):
        datakit.infill([])


def test_training_runs_and_exports_are_not_source_code(project, tmp_path):
    datakit.export(project[0] / "datakit-out/packed", to="megatron", out=tmp_path / "repo/exported")
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v1/run", tmp_path / "repo/run")
    (tmp_path / "repo/a.py").write_text("pass")
    manifest = datakit.tokenize(tmp_path / "repo", out=tmp_path / "out", tokenizer=small.folder("gpt2"))
    assert manifest["counts"]["documents"]["read"] == 1


def test_a_malformed_record_stops_the_run_or_is_skipped_on_request(tmp_path):
    (tmp_path / "d.jsonl").write_text('{"text": "one"}\n{"text": \n{"text": "\\ud800 three"}\n')
    options = {"out": tmp_path / "out", "tokenizer": small.folder("gpt2")}
    with pytest.raises(datakit.DatakitError, match=r"d\.jsonl:2.*--on-error skip"):
        datakit.tokenize(tmp_path / "d.jsonl", **options)
    counts = datakit.tokenize(tmp_path / "d.jsonl", on_error="skip", **options)["counts"]["documents"]
    assert (counts["dropped"], counts["repaired"], len(examples(tmp_path / "out"))) == ({"malformed": 1}, 1, 2)


def test_an_output_with_nothing_kept_still_opens_and_packs(tmp_path):
    datakit.infill(jsonl(tmp_path / "d.jsonl", [";;;"]), out=tmp_path / "out", tokenizer=small.folder("gpt2"))
    assert datakit.pack(tmp_path / "out", out=tmp_path / "packed")["counts"]["documents"]["dropped"] == {
        "low_alphanumeric": 1
    }
    assert datakit.verify(tmp_path / "packed", source=True)["rows"] == 0
    assert len(datasets.load_from_disk(tmp_path / "packed/train")) == 0


def test_a_filter_that_drops_most_of_the_data_is_noted(tmp_path):
    source = jsonl(tmp_path / "d.jsonl", ["x = 1\n", ";;;", "!!!"])
    warning = command("infill", source, "--tokenizer", small.folder("gpt2"), cwd=tmp_path).stderr
    assert "2 of 3 documents" in warning and "low_alphanumeric" in warning
