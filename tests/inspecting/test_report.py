import json
import shutil

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer

import datakit
from datakit.examples.formats import FORMATS
from datakit.inspecting import rows as row_reading
from tests.inspecting import support
from tests.inspecting.support import command, inspected


def stored(folder, split="train"):
    files = sorted((folder / split).glob("*.arrow"))
    return [row for file in files for row in pa.ipc.open_stream(file).read_all().to_pylist()]


def assert_counts(histogram, values):
    assert [b["count"] for b in histogram["bins"]] == [
        sum(b["low"] <= value <= b["high"] for value in values) for b in histogram["bins"]
    ]
    assert sum(b["count"] for b in histogram["bins"]) == len(values)


def test_histograms_count_every_example_and_row(made):
    report, rows = inspected(made / "packed"), stored(made / "packed")
    assert report["counts"] == json.loads((made / "packed/manifest.json").read_text())["counts"]
    assert report["splits"]["train"]["rows"] == len(rows)
    assert_counts(report["histograms"]["length"], [length for row in rows for length in row["seq_lengths"]])
    assert_counts(report["histograms"]["fill"], [len(row["input_ids"]) for row in rows])
    assert report["histograms"]["fill"]["bins"][-1]["low"] == 256
    assert not report["histograms"]["fill"]["sampled"]
    assert inspected(made / "examples")["histograms"]["length"]["bins"] == report["histograms"]["length"]["bins"]


@pytest.mark.parametrize("kind", ["examples", "packed"])
def test_samples_spell_their_rows(made, kind):
    rows, tokenizer = stored(made / kind), Tokenizer.from_file(str(made / kind / "tokenizer/tokenizer.json"))
    samples = inspected(made / kind, "--samples", 10_000)["samples"]
    assert sorted(sample["row"] for sample in samples) == list(range(len(rows)))
    assert any(example["infilled"] for example in samples[0]["examples"])
    for sample in samples:
        row = rows[sample["row"]]
        text = "".join(part["text"] for example in sample["examples"] for part in example["parts"])
        assert text == tokenizer.decode(row["input_ids"], skip_special_tokens=False)
        assert [example["source"] for example in sample["examples"]] == row.get("sources", [row.get("source")])


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_roles_put_the_files_together_again(tmp_path, format, sentencepiece):
    files = support.python_files(12)
    tokenizer = support.write_tokenizer(tmp_path / "tokenizer", files.values(), sentencepiece=sentencepiece)
    settings = {"format": format, "rate": 1, "seq_len": 4096, "tokenizer": tokenizer, "workers": 1}
    datakit.infill(support.write_files(tmp_path / "source", files), out=tmp_path / "out", **settings)
    samples = inspected(tmp_path / "out", "--samples", 99)["samples"]
    assert len(samples) == len(files)
    for (example,) in (sample["examples"] for sample in samples):
        texts = {role: [] for role in ("prefix", "between", "middle", "prefix+middle", "suffix", "sentinel")}
        for part in example["parts"]:
            texts[part["role"]].append(part["text"])
        inner = [middle + after for middle, after in zip(texts["middle"], [*texts["between"], ""], strict=False)]
        text = "".join(texts["prefix"] + texts["prefix+middle"] + inner + texts["suffix"])
        assert example["infilled"] and text == " " * sentencepiece + files[example["source"]]


def test_chats_show_what_is_trained(made):
    for example in inspected(made / "chats")["samples"][0]["examples"]:
        trained = "".join(part["text"] for part in example["parts"] if part["trained"])
        assert trained.strip() == f"answer {int(example['source'].rpartition(':')[2]) - 1}<|endoftext|>"
    assert "answer 1<|endoftext|>]]" in command("inspect", made / "chats")


def test_each_reason_has_samples(made):
    dropped = inspected(made / "packed")["dropped"]
    sources = {reason: [sample["source"] for sample in entry["samples"]] for reason, entry in dropped.items()}
    assert sources == {"empty": ["empty.py"], "long_line": ["wide.py"], "generated": ["made.py"]}
    assert dropped["long_line"]["samples"][0]["detail"].startswith("Line 1 has 1,400 characters")


def test_a_rare_reason_is_found_in_a_later_row_group(made, tmp_path):
    folder = shutil.copytree(made / "packed", tmp_path / "copy")
    reasons = ["empty"] * 50 + ["generated"] + ["empty"] * 40 + ["long_line"]
    table = pa.table({"source": list(map(str, range(92))), "reason": reasons, "detail": reasons})
    pq.write_table(table, folder / "dropped.parquet", row_group_size=10)
    dropped = inspected(folder)["dropped"]
    assert dropped["generated"]["samples"] == [{"source": "50", "detail": "generated"}]
    assert dropped["long_line"]["samples"] == [{"source": "91", "detail": "long_line"}]


def test_a_large_output_is_sampled_and_says_so(made, tmp_path, monkeypatch):
    folder = shutil.copytree(made / "packed", tmp_path / "large")
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"shards": manifest["shards"] * 5000}))
    opened, read_shard = [], row_reading.read_shard
    monkeypatch.setattr(row_reading, "read_shard", lambda *shard: opened.append(shard) or read_shard(*shard))
    text = command("inspect", folder, "--html", tmp_path / "page.html", "--json")
    assert 0 < len(opened) <= 128
    assert json.loads(text)["histograms"]["fill"]["sampled"]
    assert "from a sample of" in command("inspect", folder)
    assert "from a sample of" in (tmp_path / "page.html").read_text()


def test_a_url_shows_the_same(made):
    fsspec.filesystem("memory").put(str(made / "examples"), "/inspected", recursive=True)
    remote, local = inspected("memory://inspected"), inspected(made / "examples")
    assert all(remote[key] == local[key] for key in ("histograms", "samples", "dropped"))


def test_splits_and_an_empty_output(made, tmp_path):
    settings = {"tokenizer": made / "tokenizer", "seq_len": 9, "pack": True, "workers": 1}
    datakit.tokenize(made / "source", valid_fraction=0.3, out=tmp_path / "two", **settings)
    report = inspected(tmp_path / "two", "--split", "validation")
    assert_counts(
        report["histograms"]["fill"], [len(row["input_ids"]) for row in stored(tmp_path / "two", "validation")]
    )
    datakit.tokenize(made / "source", min_chars=10**6, out=tmp_path / "none", **settings)
    assert "too_few_chars" in command("inspect", tmp_path / "none")
    assert inspected(tmp_path / "none", "--html", tmp_path / "page.html")["samples"] == []


def test_examples_cut_by_concat_are_shown_as_text(made, tmp_path):
    datakit.pack(made / "examples", strategy="concat", seq_len=100, out=tmp_path / "cut", workers=1)
    samples = inspected(tmp_path / "cut", "--samples", 10_000)["samples"]
    shown = sum(part["tokens"] for sample in samples for example in sample["examples"] for part in example["parts"])
    assert shown == sum(len(row["input_ids"]) for row in stored(tmp_path / "cut"))


@pytest.mark.parametrize("weights", [{"examples": 1}, {"examples": 3, "packed": 1}])
def test_step_names_the_rows_of_the_loaders_batch(made, weights):
    mix = {str(made / name): weight for name, weight in weights.items()}
    words = [*(f"{folder}={weight}" for folder, weight in mix.items()), "--global-batch-size", 8, "--seed", 5]
    rows = {str(made / name): stored(made / name) for name in weights}
    for step in 1, 2, 500:
        found = inspected(*words, "--step", step)
        batch = datakit.Loader(mix, global_batch_size=8, seed=5).batch(step - 1)
        for named, ids, segments in zip(found["rows"], batch["input_ids"], batch["segment_ids"], strict=True):
            row = rows[named["folder"]][named["row"]]
            assert row["input_ids"] == ids[segments > 0].tolist()
            assert [example["source"] for example in named["examples"]] == row.get("sources", [row.get("source")])
        assert sum(source["tokens"] for source in found["sources"]) == (batch["segment_ids"] > 0).sum()
    text = command("inspect", *words, "--step", 500)
    assert all(source["source"] in text for source in found["sources"])
    decoded = inspected(found["rows"][0]["folder"], "--row", found["rows"][0]["row"])["samples"][0]
    assert decoded["examples"][0]["source"] == found["rows"][0]["examples"][0]["source"]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--step", 3], 2, "--global-batch-size"),
        (["--step", 0, "--global-batch-size", 4], 2, "counts from 1"),
        (["--step", 1, "--global-batch-size", 4, "--html", "x.html"], 2, "--row"),
        (["--global-batch-size", 4], 2, "--step"),
        (["--row", 10**6], 2, "rows, from 0"),
        (["--row", -1], 2, "rows, from 0"),
        (["--split", "trian"], 1, 'Did you mean "train"'),
        (["--html", "."], 2, "is a folder"),
    ],
)
def test_wrong_usage(made, words, status, message):
    assert message in command("inspect", made / "packed", *words, status=status)


def test_the_page_replaces_only_a_page(made, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "not a page" in command("inspect", made / "packed", "--html", tmp_path / "notes.txt", status=2)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("train/data-00000.arrow", None),
        ("train/data-00000.arrow", lambda data: data[:-100]),
        ("train/data-00000.arrow", lambda data: bytes(len(data))),
        ("train/data-00000.arrow", lambda data: data[:4000] + b"\xff" * 2000 + data[6000:]),
        ("dropped.parquet", None),
        ("dropped.parquet", lambda data: data[:50]),
        ("manifest.json", None),
        ("manifest.json", lambda data: data.replace(b'"counts"', b'"other"')),
        ("tokenizer/tokenizer.json", lambda data: data[:50]),
    ],
)
def test_damage_is_named(made, tmp_path, file, damage):
    path = shutil.copytree(made / "packed", tmp_path / "copy") / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert file.split("/")[0] in command("inspect", tmp_path / "copy", "--samples", 999, status=1)


def test_documents_from_clean(made, tmp_path):
    files = support.python_files()
    source = support.write_files(tmp_path / "source", files | {"twin.py": files["f1.py"]})
    datakit.clean(source, dedup="exact", task_bytes=6000, out=tmp_path / "out", workers=1)
    report = inspected(tmp_path / "out", "--samples", 99, "--html", tmp_path / "page.html")
    assert {sample["source"]: sample["text"] for sample in report["samples"]} == files
    assert_counts(report["histograms"]["length"], [len(text.encode()) for text in files.values()])
    assert "twin.py  duplicate of f1.py" in command("inspect", tmp_path / "out")
    assert "duplicate of f1.py" in (tmp_path / "page.html").read_text()
    assert "holds documents" in command("inspect", tmp_path / "out", "--step", 1, "--global-batch-size", 1, status=1)


@pytest.mark.parametrize("format", ["starcoder", "qwen"])
def test_repository_examples(made, tmp_path, format):
    settings = {"tokenizer": made / "tokenizer", "seq_len": 1024, "rate": 1, "spm_rate": 0, "workers": 1}
    datakit.infill(made / "source", repo_level=True, format=format, out=tmp_path / "out", **settings)
    report, code = (
        inspected(tmp_path / "out", "--samples", 999, "--html", tmp_path / "page.html"),
        support.python_files(),
    )
    examples = [example for sample in report["samples"] for example in sample["examples"]]
    assert sum(example["infilled"] for example in examples) == report["counts"]["examples"]["infilled"] > 0
    for part in (part for example in examples for part in example["parts"] if part["role"] == "middle"):
        assert any(part["text"] in text for text in code.values())
