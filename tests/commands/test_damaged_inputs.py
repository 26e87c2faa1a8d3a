"""Damage to any file of an output stops `pack`, `export` and the Loader by name, or has no effect on them."""

import shutil
from pathlib import Path

import pytest

import datakit
from tests import tokenizers as small
from tests.outputs import edit_manifest, jsonl

READERS = {
    "pack": lambda: datakit.pack("in", out="out", workers=1),
    "megatron": lambda: datakit.export("in", to="megatron", out="out"),
    "padded": lambda: datakit.export("in", to="padded", out="out"),
    "parquet": lambda: datakit.export("in", to="parquet", out="out"),
}
FILE_DAMAGE = {
    "missing": lambda file: file.unlink(),
    "empty": lambda file: file.write_bytes(b""),
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:50]),
    "not text": lambda file: file.write_bytes(b'{"a": "\xff\xfe"}'),
    "other JSON": lambda file: file.write_text("{}"),
}
MANIFEST_DAMAGE = {
    "shorter rows": lambda manifest: manifest.update(seq_len=8),
    "no room": lambda manifest: manifest.update(seq_len=0),
    "wider ids": lambda manifest: manifest["tokenizer"].update(vocab_size=100_000),
    "labels": lambda manifest: manifest.update(labels=True),
    "kind": lambda manifest: manifest.update(kind="packed"),
    "more rows": lambda manifest: manifest["shards"][0].update(rows=1000),
    "a lost shard": lambda manifest: manifest["shards"].pop(),
    "no tokenizer": lambda manifest: manifest.pop("tokenizer"),
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    source = jsonl(folder / "data.jsonl", ["", *(small.CODE[: 300 * i] for i in range(1, 6))])
    datakit.infill(source, tokenizer=small.folder("gpt2"), seq_len=64, task_bytes=2000, out=folder / "out", workers=1)
    return folder / "out"


@pytest.fixture(autouse=True)
def copy(sound, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(sound, "in")


def damage_manifest(damage):
    edit_manifest("in", MANIFEST_DAMAGE[damage])


@pytest.mark.parametrize("damage", FILE_DAMAGE)
@pytest.mark.parametrize("name", ["manifest.json", "tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json"])
def test_a_damaged_file_is_named_and_not_passed_on(name, damage):
    FILE_DAMAGE[damage](Path("in", name))
    for read in READERS.values():
        with pytest.raises(datakit.DatakitError, match=Path(name).name):
            read()
        assert not Path("out").exists()


@pytest.mark.parametrize("damage", FILE_DAMAGE)
def test_pack_needs_the_list_of_dropped_documents(damage):
    FILE_DAMAGE[damage](Path("in/dropped.parquet"))
    with pytest.raises(datakit.DatakitError, match=r"dropped\.parquet"):
        READERS["pack"]()
    assert not Path("out").exists()


@pytest.mark.parametrize("damage", FILE_DAMAGE)
def test_without_the_names_in_run_json_pack_keeps_sources_apart_by_number(damage):
    datakit.tokenize(jsonl("other.jsonl", ["text"]), tokenizer=small.folder("gpt2"), out="other", workers=1)
    FILE_DAMAGE[damage](Path("in/run.json"))
    manifest = datakit.pack("in", "other", out="out", workers=1)
    assert [entry["prefix"] for entry in manifest["inputs"]] == ["1:", "2:"]


@pytest.mark.parametrize("damage", MANIFEST_DAMAGE)
@pytest.mark.parametrize("reader", READERS)
def test_a_manifest_that_does_not_describe_its_shards_is_named(reader, damage):
    damage_manifest(damage)
    with pytest.raises(datakit.DatakitError, match=r"manifest\.json"):
        READERS[reader]()
    assert not Path("out/manifest.json").exists()


@pytest.mark.parametrize("damage", ["shorter rows", "no room", "more rows", "a lost shard", "no tokenizer"])
def test_the_loader_refuses_a_manifest_that_would_change_its_batches(damage):
    damage_manifest(damage)
    with pytest.raises(datakit.DatakitError, match="manifest"):
        list(datakit.Loader("in").evaluation())


def test_the_loader_needs_no_other_file_than_the_manifest_and_the_shards():
    expected = datakit.Loader("in").batch(0)["input_ids"]
    shutil.rmtree("in/tokenizer")
    for name in ("dropped.parquet", "run.json"):
        Path("in", name).write_text("damaged")
    assert (datakit.Loader("in").batch(0)["input_ids"] == expected).all()
