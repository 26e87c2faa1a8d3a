"""What released versions wrote must open for ever. Never make these fixtures again; add a folder for a new version."""

import json
import shutil
from pathlib import Path

import datasets
import pytest

import datakit
import datakit.trainers
from tests.outputs import examples


@pytest.fixture
def v1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "fixtures/v1", tmp_path / "v1"))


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
