"""`infill --draws`: the same documents with other spans, one set for each epoch."""

import json
from pathlib import Path

import pyarrow as pa
import pytest

import datakit
from datakit.packing import rounds
from tests import tokenizers as small
from tests.outputs import jsonl, shard_bytes

DOCUMENTS = 30
KINDS = [{}, {"repo_level": True}]


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = [
        {"repo": f"r{i % 10}", "path": f"{i}.py", "content": f"# {i}\n{small.CODE[: 60 + 40 * i]}"}
        for i in range(DOCUMENTS)
    ]
    jsonl("code.jsonl", [*records, {"repo": "r0", "path": "empty.py", "content": ""}])


def infill(out, **flags):
    settings = {"tokenizer": small.folder("gpt2"), "seq_len": 160, "rate": 1, "task_bytes": 8000, "workers": 1}
    return datakit.infill("code.jsonl", out=out, **settings | {"valid_fraction": 0.3} | flags)


def shards(out, split="train", draw=0):
    listed = json.loads(Path(out, "manifest.json").read_text())["shards"]
    files = [shard["file"] for shard in listed if shard["split"] == split and shard["draw"] == draw]
    return [Path(out, file).read_bytes() for file in files]


def ids(out, split="train", draw=0):
    tables = [pa.ipc.open_stream(shard).read_all() for shard in shards(out, split, draw)]
    return [row for table in tables for row in table["input_ids"].to_pylist()]


def stream(loader, count):
    """The first rows of a Loader with one row in a batch, without their padding."""
    batches = map(loader.batch, range(count))
    return [batch["input_ids"][batch["segment_ids"] > 0].tolist() for batch in batches]


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_the_first_draw_is_the_plain_output_and_the_others_have_other_spans(kind, pack):
    plain = infill("plain", pack=pack, **kind)
    drawn = infill("drawn", pack=pack, draws=3, **kind)
    for split in ("train", "validation"):
        assert shards("drawn", split) == shards("plain", split) != []
    assert not shards("drawn", "validation", draw=1)
    rows = [tuple(row) for draw in range(3) for row in ids("drawn", draw=draw)]
    assert len(set(rows)) == len(rows) > 2.7 * len(ids("plain"))
    assert drawn["counts"]["documents"] == plain["counts"]["documents"]
    assert datakit.verify("drawn", source=True)["documents"] == DOCUMENTS


def test_draws_follow_from_the_seed_alone():
    infill("one", draws=3)
    infill("two", draws=3, workers=2)
    assert shard_bytes("one") == shard_bytes("two")
    infill("fewer", draws=2)
    assert shards("fewer", draw=1) == shards("one", draw=1)
    infill("next-seed", draws=2, seed=1)
    assert all(ids("next-seed", draw=theirs) != ids("one", draw=ours) for theirs in (0, 1) for ours in (0, 1, 2))


@pytest.mark.parametrize("both_rounds", [False, True])
def test_pack_keeps_the_draws_apart_and_gives_the_bytes_of_the_flag(both_rounds, monkeypatch):
    if both_rounds:
        monkeypatch.setattr(rounds, "_SMALL_TOKENS", 1)
        monkeypatch.setattr(rounds, "_FULL_WITHIN", 8)
    infill("examples", draws=2, valid_fraction=0)
    flagged = infill("flagged", draws=2, valid_fraction=0, pack=True)
    packed = datakit.pack("examples", out="packed", workers=1)
    assert (packed["shards"], packed["counts"]) == (flagged["shards"], flagged["counts"])
    assert (len(packed["shards"]) > 2) == both_rounds

    datakit.pack("packed", strategy="concat", seq_len=100, out="cut", workers=1)
    datakit.pack("cut", seq_len=160, out="again", workers=1)
    for out in ("packed", "cut", "again"):
        assert datakit.verify(out, source=True)["documents"] == DOCUMENTS
        for draw in (0, 1):
            assert sum(map(len, ids(out, draw=draw))) == sum(map(len, ids("examples", draw=draw)))


def test_pack_joins_inputs_only_if_they_have_as_many_draws():
    infill("a", draws=2)
    infill("b", draws=2, seed=1)
    infill("c")
    datakit.pack("a", "b", out="ab", workers=1)
    assert datakit.verify("ab", source=True)["documents"] == 2 * DOCUMENTS
    with pytest.raises(datakit.DatakitError, match=r"has 2 draws and .*c has 1.*Pack them separately"):
        datakit.pack("a", "c", out="ac", workers=1)


def test_the_loader_takes_the_draws_in_turn_and_then_starts_again():
    infill("drawn", draws=3, pack=True, rate=0.5)
    draws = [ids("drawn", draw=draw) for draw in range(3)]
    total = sum(map(len, draws))
    loader = datakit.Loader("drawn", global_batch_size=1)
    assert loader.rows == round(total / 3)
    assert sum(1 for _ in loader.evaluation()) == total

    rows = iter(stream(loader, 2 * total))
    epochs = [[next(rows) for _ in draw] for draw in draws * 2]
    assert [sorted(epoch) for epoch in epochs] == [sorted(draw) for draw in draws * 2]
    assert draws[0] != epochs[0] != epochs[3]


def test_each_source_of_a_mix_takes_its_own_draws():
    infill("drawn", draws=2)
    infill("plain", seed=9)
    first = ids("drawn", draw=0)
    second = ids("drawn", draw=1)
    plain = ids("plain")
    rows = stream(datakit.Loader({"plain": 1, "drawn": 1}, global_batch_size=1), 2 * len(first + second))
    assert sorted(rows[0::2][: len(plain)]) == sorted(plain)
    assert sorted(rows[1::2][: len(first)]) == sorted(first)
    assert sorted(rows[1::2][len(first) :]) == sorted(second)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_verify_compares_each_draw_by_itself(kind):
    manifest = infill("drawn", draws=3, **kind)
    next(shard for shard in manifest["shards"] if shard["draw"] == 1)["draw"] = 2
    Path("drawn/manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(datakit.DatakitError, match=r"\(draw 1\): is in the sources, and neither in the shards"):
        datakit.verify("drawn", source=True)


def test_draws_need_a_train_split():
    Path("data").mkdir()
    for split in ("train", "test"):
        jsonl(f"data/{split}.jsonl", [small.CODE])
    with pytest.raises(datakit.DatakitError, match="--draws repeats the split train, and the sources have only test"):
        datakit.infill("data", split="test", draws=2, tokenizer=small.folder("gpt2"), out="out")
