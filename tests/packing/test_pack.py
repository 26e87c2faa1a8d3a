import random

import numpy as np
import pyarrow.parquet as pq
import pytest

import datakit
from datakit.packing import rounds
from datakit.packing.plan import best_fit
from tests import tokenizers as small
from tests.outputs import examples, jsonl, rows, shard_bytes


def corpus(path, count, longest=3000, seed=0):
    rng = random.Random(seed)
    return jsonl(path, ["", *(f"{i} {small.CODE[: rng.randint(1, longest)]}" for i in range(count))])


@pytest.fixture
def options():
    return {"tokenizer": small.folder("gpt2"), "seq_len": 512, "workers": 1}


@pytest.mark.slow
def test_two_rounds_fill_as_one_window_does_and_pack_in_one_go_gives_the_same_bytes(tmp_path, options):
    data = corpus(tmp_path / "d.jsonl", 6000)
    options |= {"task_bytes": 3 << 20, "seed": 3, "valid_fraction": 0.05}
    datakit.infill(data, out=tmp_path / "examples", **options)
    manifest = datakit.pack(tmp_path / "examples", out=tmp_path / "packed", seed=3, workers=1)
    fused = datakit.infill(data, out=tmp_path / "fused", pack=True, **options | {"workers": 2})
    assert shard_bytes(tmp_path / "fused") == shard_bytes(tmp_path / "packed")
    assert fused["counts"] == manifest["counts"]
    assert len(list((tmp_path / "packed/train").glob("*.arrow"))) >= 3

    made, packed = examples(tmp_path / "examples"), rows(tmp_path / "packed")
    assert examples(tmp_path / "packed") == made
    assert max(len(row["input_ids"]) for row in packed) == 512
    in_one_window = len(best_fit(np.array([len(example["input_ids"]) for example in made]), 512, 0).rows) - 1
    assert len(packed) <= in_one_window * 1.001
    assert datakit.verify(tmp_path / "packed", source=True)["documents"] == 6000


@pytest.mark.parametrize("strategy", ["best-fit", "concat"])
def test_many_windows_lose_nothing(strategy, tmp_path, options, monkeypatch):
    monkeypatch.setattr(rounds, "_WINDOW_TOKENS", 5000)
    monkeypatch.setattr(rounds, "_WINDOW_ROWS", 1)
    datakit.infill(corpus(tmp_path / "d.jsonl", 60), out=tmp_path / "examples", task_bytes=5000, **options)
    manifest = datakit.pack(tmp_path / "examples", out=tmp_path / "packed", strategy=strategy, workers=1)
    assert len(manifest["shards"]) > 3
    assert datakit.verify(tmp_path / "packed", source=True)["documents"] == 60


def test_concat_keeps_every_token_and_counts_what_it_cuts(tmp_path, options):
    datakit.infill(corpus(tmp_path / "d.jsonl", 40), out=tmp_path / "examples", **options)
    counts = datakit.pack(tmp_path / "examples", out=tmp_path / "packed", strategy="concat", seq_len=300)["counts"]
    made, packed = rows(tmp_path / "examples"), rows(tmp_path / "packed")
    assert [i for row in packed for i in row["input_ids"]] == [i for row in made for i in row["input_ids"]]
    assert {len(row["input_ids"]) for row in packed[:-1]} == {300}
    ends = np.cumsum([len(row["input_ids"]) for row in made])
    assert counts["examples"]["cut"] == ((ends - 1) // 300 != np.append(0, ends[:-1]) // 300).sum() > 0


def test_a_row_shorter_than_the_longest_example_names_the_fix(tmp_path, options):
    datakit.infill(corpus(tmp_path / "d.jsonl", 20, longest=300), out=tmp_path / "examples", **options)
    longest = max(len(row["input_ids"]) for row in rows(tmp_path / "examples"))
    with pytest.raises(datakit.DatakitError, match=f"Give --seq-len {longest} or more"):
        datakit.pack(tmp_path / "examples", out=tmp_path / "packed", seq_len=longest - 1)
    assert not (tmp_path / "packed").exists()
    assert datakit.pack(tmp_path / "examples", out=tmp_path / "packed", seq_len=longest)["seq_len"] == longest


def test_several_inputs_keep_their_sources_unique_and_their_accounts(tmp_path, options):
    for name, command in (("a", datakit.tokenize), ("b", datakit.infill)):
        (tmp_path / name).mkdir()
        command(corpus(tmp_path / name / "d.jsonl", 10, seed=ord(name)), out=tmp_path / name / "out", **options)
    manifest = datakit.pack([tmp_path / "a/out", tmp_path / "b/out"], out=tmp_path / "packed", workers=1)
    assert len({example["source"] for example in examples(tmp_path / "packed")}) == 20
    assert manifest["counts"]["documents"]["dropped"] == {"empty": 2}
    assert pq.read_table(tmp_path / "packed/dropped.parquet")["source"].to_pylist() == ["1:d.jsonl:1", "2:d.jsonl:1"]
    assert small.reference(tmp_path / "packed/tokenizer").token_to_id("<mask_1>")
    assert datakit.verify(tmp_path / "packed", source=True)["documents"] == 20


@pytest.mark.parametrize(
    ("other", "message"),
    [({"tokenizer": "llama3"}, "another tokenizer"), ({"tokenizer": "gpt2", "format": "qwen"}, "other sentinels")],
)
def test_inputs_with_different_ids_are_refused(other, message, tmp_path, options):
    data = corpus(tmp_path / "d.jsonl", 3)
    datakit.infill(data, out=tmp_path / "a", **options)
    datakit.infill(data, out=tmp_path / "b", **other | {"tokenizer": small.folder(other["tokenizer"])})
    with pytest.raises(datakit.DatakitError, match=message):
        datakit.pack(tmp_path / "a", tmp_path / "b", out=tmp_path / "packed")
    with pytest.raises(datakit.DatakitError, match=message):
        datakit.Loader({tmp_path / "a": 1, tmp_path / "b": 1})


def test_a_folder_that_is_named_twice_is_refused(tmp_path, options):
    data = corpus(tmp_path / "d.jsonl", 3)
    datakit.infill(data, out=tmp_path / "a", **options)
    with pytest.raises(datakit.DatakitError, match="named twice"):
        datakit.pack(tmp_path / "a", out=tmp_path / "a", overwrite=True)
    with pytest.raises(datakit.DatakitError, match="named twice among the inputs"):
        datakit.pack(tmp_path / "a", tmp_path / "a/../a", out=tmp_path / "packed")
