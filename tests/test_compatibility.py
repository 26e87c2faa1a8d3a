"""What released versions wrote must always open. Never make these fixtures again; add a folder for a new version.

`v1` was written by 9a66169 and `released/0550619/outputs` by 0550619. The paths of their sources were made relative.
"""

import hashlib
import json
import shutil
from operator import itemgetter
from pathlib import Path

import datasets
import pyarrow.parquet as pq
import pytest

import datakit
import datakit.trainers
from tests.outputs import examples, invoke, rows

FIXTURES = Path(__file__).parent / "fixtures"
# For each output of 0550619: its kept documents, and a hash of the first batches that its Loader gave.
OUTPUTS = {
    "examples": (4, "88ec8bfbd9b9b0ed"),
    "packed": (4, "d2b8b2433bfd6064"),
    "draws": (4, "6af77ab3199e23e6"),
    "editor": (4, "0d8f22d53a1ad341"),
    "repository": (4, "945981b8ad00e2a6"),
    "chats": (3, "f7e09bbf6a88411c"),
}


@pytest.fixture
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "released/0550619/outputs", tmp_path / "outputs"))


@pytest.mark.usefixtures("released")
@pytest.mark.parametrize("name", OUTPUTS)
def test_tokens_of_0550619_open_whole(name):
    documents, batches_hash = OUTPUTS[name]
    assert datakit.verify(name, source=True)["documents"] == documents
    assert datasets.load_from_disk(name)["train"].to_list() == rows(name)

    loader = datakit.Loader(name, global_batch_size=2, seed=1)
    batches = json.dumps([loader.batch(step)["labels"].tolist() for step in range(12)])
    assert hashlib.sha256(batches.encode()).hexdigest()[:16] == batches_hash

    datakit.pack(name, seq_len=512, out="repacked", workers=1)
    by_ids = itemgetter("source", "piece", "input_ids")
    assert sorted(examples("repacked"), key=by_ids) == sorted(examples(name), key=by_ids)
    assert datakit.verify("repacked", source=True)["documents"] == documents

    report = json.loads(invoke("inspect", name, "--samples", 99, "--json", "--html", "page.html").stdout)
    assert sorted(sample["tokens"] for sample in report["samples"]) == sorted(len(r["input_ids"]) for r in rows(name))
    assert "did not list the documents" in invoke("inspect", name, "--by", "license").stderr

    datakit.export(name, to="parquet", out="exported")
    exported = [pq.read_table(file)["input_ids"].to_pylist() for file in sorted(Path("exported").rglob("*.parquet"))]
    assert [ids for file in exported for ids in file] == [row["input_ids"] for row in rows(name)]


@pytest.mark.usefixtures("released")
def test_cleaned_documents_of_0550619_open_whole():
    assert datakit.verify("clean")["rows"] == 3
    assert "Twin.java  duplicate of Price.java" in invoke("inspect", "clean").stdout
    datakit.infill("clean", tokenizer="examples/tokenizer", out="again", workers=1)
    assert pq.read_table("again/documents")["path"].to_pylist() == ["Cart.java", "Price.java", "config.js"]


@pytest.fixture
def v1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v1", tmp_path / "v1"))


@pytest.mark.usefixtures("v1")
def test_version_1_shards_are_whole_and_can_be_used():
    assert [datakit.verify(name, source=True)["documents"] for name in ("examples", "packed")] == [5, 5]
    assert datakit.verify("documents")["rows"] == 5
    assert datasets.load_from_disk("examples")["train"].to_list() == examples("examples")
    datakit.pack("examples", out="repacked")
    assert examples("repacked") == examples("examples")
    assert (
        datakit.tokenize("documents", tokenizer="examples/tokenizer", out="again")["counts"]["documents"]["kept"] == 5
    )


@pytest.mark.usefixtures("v1")
def test_version_1_rows_keep_their_order():
    labels = datakit.Loader("packed", global_batch_size=2).batch(3)["labels"]
    assert [row[row >= 0].tolist() for row in labels] == [[20, 256], [16, 256, 17, 256, 18, 256, 19, 256]]


@pytest.mark.slow
@pytest.mark.usefixtures("v1")
def test_a_version_1_checkpoint_resumes_with_the_losses_of_an_unbroken_run():
    datakit.trainers.train("ddp", config="train.toml", out="run", steps=4)
    assert "Resuming after step 2" in Path("run/train.log").read_text()
    losses = [json.loads(line)["loss"] for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert losses == pytest.approx([5.6082, 5.244, 4.4475, 3.8247], abs=1e-3)
