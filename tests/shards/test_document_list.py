"""The list of kept documents, read with pyarrow as a user would."""

import shutil
from collections import Counter
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

import datakit
from datakit.shards import document_list
from tests import tokenizers as small
from tests.outputs import examples, flip_a_bit, jsonl

COLUMNS = ["source", "split", "repository", "path", "commit", "license", "language", "hash", "bytes", "tokens"]
FILES = [
    {
        "repository": f"team/r{i % 3}",
        "path": f"m{i}.py",
        "commit": f"{i % 3:040x}",
        "license": ["MIT", "Apache-2.0", None][i % 3],
        "content": f"# größe {i}\n{small.CODE[: 100 + 50 * i]}",
    }
    for i in range(24)
]
TEMPLATE = "{% for message in messages %}{{ message.role + ': ' + message.content + eos_token }}{% endfor %}"


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jsonl("code.jsonl", [*FILES, {"repository": "team/r0", "path": "empty.py", "content": ""}])


def make(command=datakit.infill, source="code.jsonl", **flags):
    defaults = {"tokenizer": small.folder("gpt2"), "seq_len": 256, "task_bytes": 5000, "workers": 1, "out": "out"}
    return command(source, **defaults | flags)


def listed(folder):
    return pq.read_table(f"{folder}/documents").to_pylist()


def list_bytes(folder):
    return {file.name: file.read_bytes() for file in Path(folder, "documents").iterdir()}


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (datakit.tokenize, {}),
        (datakit.tokenize, {"overflow": "truncate", "min_tokens": 150}),
        (datakit.infill, {"pack": True, "valid_fraction": 0.3}),
        (datakit.infill, {"draws": 2}),
        (datakit.infill, {"repo_level": True, "format": "starcoder"}),
        (datakit.infill, {"preset": "editor", "format": "qwen", "context": "related"}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value.__name__,
)
def test_each_kept_document_is_listed_once_and_the_tokens_add_up(command, flags):
    manifest = make(command, **flags)
    found = listed("out")
    assert list(found[0]) == COLUMNS
    dropped = pq.read_table("out/dropped.parquet")["source"].to_pylist()
    assert sorted([row["source"] for row in found] + dropped) == sorted(f"code.jsonl:{n}" for n in range(1, 26))
    for row in found:
        file = FILES[int(row["source"].partition(":")[2]) - 1]
        text = file["content"].encode()
        assert all(row[name] == file[name] for name in ("repository", "path", "commit", "license"))
        assert (row["language"], row["hash"], row["bytes"]) == ("python", xxhash.xxh3_128_hexdigest(text), len(text))

    for split in ("train", "validation"):
        written = sum(shard["tokens"] for shard in manifest["shards"] if (shard["split"], shard["draw"]) == (split, 0))
        assert sum(row["tokens"] for row in found if row["split"] == split) == written
    if not {"draws", "repo_level"} & flags.keys():
        tokens = Counter()
        for example in examples("out") + examples("out", "validation"):
            tokens[example["source"]] += len(example["input_ids"])
        assert {row["source"]: row["tokens"] for row in found} == tokens


def test_chats_are_listed_with_their_tokens():
    chats = jsonl("chats.jsonl", [{"prompt": "Count.", "completion": "1 " * n} for n in (1, 500, 9)])
    make(datakit.tokenize, chats, chat=True, chat_template=TEMPLATE, overflow="drop")
    lengths = {example["source"]: len(example["input_ids"]) for example in examples("out")}
    assert {row["source"]: row["tokens"] for row in listed("out")} == lengths
    assert list(lengths) == ["chats.jsonl:1", "chats.jsonl:3"]


@pytest.mark.parametrize("flags", [{}, {"repo_level": True}], ids=str)
def test_an_output_with_no_document_has_an_empty_list(flags):
    make(min_chars=10**6, **flags)
    assert pq.read_table("out/documents").shape == (0, len(COLUMNS))


def test_the_bytes_do_not_depend_on_workers_or_on_packing_in_a_second_command():
    make(out="examples")
    make(out="at-once", pack=True, workers=2)
    datakit.pack("examples", out="packed", workers=1)
    assert len(list_bytes("examples")) > 2
    assert list_bytes("examples") == list_bytes("at-once") == list_bytes("packed")
    assert list(datasets.load_from_disk("packed")) == ["train"]


def test_a_resumed_run_writes_a_damaged_part_again(monkeypatch):
    make(out="whole")
    with monkeypatch.context() as patch:
        patch.setattr("datakit.commands.pipeline.write_dropped", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            make()
    flip_a_bit(Path("out/documents/train-00001.parquet"))
    Path("out/documents/train-00002.parquet").unlink()
    make()
    assert list_bytes("out") == list_bytes("whole")


def test_overwrite_leaves_nothing_of_the_earlier_list():
    make()
    make(task_bytes=10**6, where="repository <> 'team/r1'", overwrite=True)
    assert {row["repository"] for row in listed("out")} == {"team/r0", "team/r2"}


@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink])
def test_damage_is_named_by_every_reader(damage):
    make()
    damage(Path("out/documents/train-00001.parquet"))
    readers = [
        lambda: datakit.verify("out"),
        lambda: datakit.pack("out", out="packed", workers=1),
        lambda: list(document_list.read("out")),
        lambda: document_list.copy("out", "run", "data"),
    ]
    for read in readers:
        with pytest.raises(datakit.DatakitError, match=r"documents/train-00001\.parquet: is (missing|damaged)"):
            read()


def test_pack_joins_lists_and_names_sources_as_its_rows_do():
    make(out="first")
    make(datakit.tokenize, out="second")
    manifest = datakit.pack("first", "second", out="packed", workers=1)
    found = listed("packed")
    assert len(found) == manifest["counts"]["documents"]["kept"] == 48
    assert {row["source"] for row in found} == {example["source"] for example in examples("packed")}
    assert sum(row["tokens"] for row in found) == manifest["counts"]["tokens"]["out"]
    datakit.verify("packed")


def test_pack_is_not_up_to_date_when_only_the_list_has_changed():
    make()
    datakit.pack("out", out="packed", workers=1)
    jsonl("code.jsonl", [file | {"commit": "f" * 40} for file in FILES] + [{"path": "empty.py", "content": ""}])
    make(overwrite=True)
    with pytest.raises(datakit.DatakitError, match="has changed"):
        datakit.pack("out", out="packed", workers=1)


def test_the_list_follows_the_documents_through_clean():
    datakit.clean("code.jsonl", dedup="none", out="cleaned", workers=1)
    make(source="cleaned")
    make(out="direct")
    same = ["repository", "path", "commit", "license", "language", "hash", "bytes"]
    lists = [pq.read_table(f"{out}/documents", columns=same).sort_by("path") for out in ("cleaned", "out", "direct")]
    assert lists[0] == lists[1] == lists[2]
    assert {row["tokens"] for row in listed("cleaned")} == {None}


def test_copies_for_a_training_run():
    make(valid_fraction=0.3)
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v1/packed", "old")
    assert document_list.copy("old", "run", "old") == []
    for _ in range(2):
        written = document_list.copy("out", "run", "data", split="train")
    assert written == list(document_list.files("run"))
    trained_on = [row for row in listed("out") if row["split"] == "train"]
    assert 0 < len(trained_on) < len(FILES)
    assert pa.Table.from_batches(document_list.read("run")).to_pylist() == trained_on

    pq.write_table(pa.table({"mine": [1]}), "run/documents/mine.parquet")
    with pytest.raises(datakit.DatakitError, match=r"mine\.parquet: is not a part"):
        list(document_list.read("run"))


def test_a_long_list_is_written_as_it_comes():
    """Memory then does not grow with the number of documents."""
    names = ["source", "content", "reason", "repository", "path", "commit", "license", "language"]
    texts = pa.array([f"{n:0100}" for n in range(5000)], pa.large_string())
    batch = pa.record_batch({name: pa.nulls(len(texts), texts.type) if name == "reason" else texts for name in names})
    before = pa.total_allocated_bytes()
    with document_list.ListWriter("out", "long") as writer:
        for _ in range(20):
            writer.add(batch, "train")
            assert pa.total_allocated_bytes() - before < 20 << 20
    assert pq.read_metadata("out/documents/long.parquet").num_rows == 100_000


def test_the_manifest_records_the_version():
    assert make()["datakit_version"] == datakit.__version__
