"""`datakit clean` as a run: its folder, its accounts, and the same bytes whatever happens on the way."""

import os
import signal
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

import datakit
from datakit import DatakitError, storage
from datakit.errors import UsageError
from datakit.runtime.run import DataRun
from tests.cleaning.support import code, contents, dropped, edited, kept, snapshot
from tests.outputs import command, jsonl
from tests.runtime.launcher import launcher

SETTINGS = {"task_bytes": 30_000, "valid_fraction": 0.2, "redact": True}
FLAGS = ["--task-bytes=30000", "--valid-fraction=0.2", "--redact"]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """A source, and the bytes of its undisturbed run."""
    folder = tmp_path_factory.mktemp("corpus")
    texts = [code(i) + "// ann@example.com\n" * (i % 9 == 0) for i in range(40)]
    texts += ["", *texts[::4], "x" * 2000, *(edited(text, 0) for text in texts[::3])]
    source = folder / "a.parquet"
    pq.write_table(pa.table({"content": texts}), source, row_group_size=5)
    datakit.clean(source, out=folder / "out", workers=1, **SETTINGS)
    return source, snapshot(folder / "out")


def test_a_bare_command_in_a_repository(tmp_path):
    files = {"A.java": "// ann@example.com\n" + code(0), "b/B.java": code(0), "b/c.py": code(1), "d.js": "x" * 2000}
    for name, text in files.items():
        (tmp_path / "shop" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "shop" / name).write_text(text)
    done = command("clean", "--redact", cwd=tmp_path / "shop")
    assert done.returncode == 0, done.stderr
    assert "\ndocuments  4 read = 2 kept + 2 dropped\n" in done.stdout
    assert "\nredacted   1 email in 1 document\n" in done.stdout
    out = tmp_path / "shop/datakit-out/clean"
    rows = [
        ("A.java", "// <EMAIL>\n" + code(0), "A.java", "shop", "java", None, None),
        ("b/c.py", code(1), "b/c.py", "shop", "python", None, None),
    ]
    assert kept(out) == [
        dict(zip(("source", "content", "path", "repository", "language", "commit", "license"), r, strict=True))
        for r in rows
    ]
    assert [(row["source"], row["reason"], row["duplicate_of"]) for row in dropped(out).values()] == [
        ("b/B.java", "near_duplicate", "A.java"),
        ("d.js", "long_line", None),
    ]

    datakit.clean(out, lang="python", out=tmp_path / "again", workers=1)
    assert [tuple(row.values())[1:] for row in kept(tmp_path / "again")] == [rows[1][1:]]


def test_the_list_of_documents_has_each_kept_one_with_its_commit_and_license(tmp_path):
    rows = [{"content": code(seed), "path": f"{seed}.java", "commit": "a" * 40, "license": "MIT"} for seed in range(20)]
    source = jsonl(tmp_path / "a.jsonl", [*rows, rows[0]])
    datakit.clean(source, out=tmp_path / "out", valid_fraction=0.3, workers=1)
    expected = [
        (row["source"], split, "a" * 40, "MIT", xxhash.xxh3_128_hexdigest(row["content"].encode()), None)
        for split in ("train", "validation")
        for row in kept(tmp_path / "out", split)
    ]
    listed = pq.read_table(tmp_path / "out/documents").select(
        ["source", "split", "commit", "license", "hash", "tokens"]
    )
    assert len(expected) == 20
    assert sorted(tuple(row.values()) for row in listed.to_pylist()) == sorted(expected)

    datakit.clean(tmp_path / "out", out=tmp_path / "again", workers=1)
    assert {(row["commit"], row["license"]) for row in kept(tmp_path / "again")} == {("a" * 40, "MIT")}


def test_the_manifest_accounts_for_every_document_and_byte(corpus):
    source, out = corpus[0], corpus[0].parent / "out"
    manifest = datakit.clean(source, out=out, **SETTINGS)
    assert manifest["counts"]["documents"]["dropped"] == {
        "empty": 1,
        "long_line": 1,
        "exact_duplicate": sum(row["reason"] == "exact_duplicate" for row in dropped(out).values()),
        "near_duplicate": sum(row["reason"] == "near_duplicate" for row in dropped(out).values()),
    }
    names = [row["source"] for split in ("train", "validation") for row in kept(out, split)]
    assert len(names) == manifest["counts"]["documents"]["kept"] == 40
    assert sorted([*names, *dropped(out)]) == sorted(f"a.parquet:{i + 1}" for i in range(66))
    assert {row["duplicate_of"] for row in dropped(out).values()} <= {None, *names}
    assert len(manifest["shards"]) > 3
    for shard in manifest["shards"]:
        path = out / shard["file"]
        found = storage.checksum(str(path)), path.stat().st_size, pq.read_metadata(path).num_rows
        assert found == (shard["checksum"], shard["bytes"], shard["rows"])


def test_the_size_of_tasks_changes_no_verdict(corpus, tmp_path):
    datakit.clean(corpus[0], out=tmp_path, workers=1, **SETTINGS | {"task_bytes": 1 << 30})
    assert kept(tmp_path) == kept(corpus[0].parent / "out")
    assert dropped(tmp_path) == dropped(corpus[0].parent / "out")


def test_a_url_gets_the_same_bytes(corpus):
    memory, root = fsspec.filesystem("memory"), f"/cleaned-{os.getpid()}/"
    datakit.clean(corpus[0], out=f"memory:/{root}", **SETTINGS)
    assert {name.removeprefix(root): memory.cat_file(name) for name in memory.find(root)} == corpus[1]
    memory.rm(root, recursive=True)


@pytest.mark.slow
def test_any_workers_and_any_kill_give_the_same_bytes(corpus, tmp_path):
    source, expected = corpus
    warm_up = ["clean", str(source), *FLAGS, "--workers=3", f"--out={tmp_path / 'three'}"]
    with launcher(tmp_path, [warm_up]) as launch:
        stages = set()
        for change in range(2, 200, 4):
            out = tmp_path / f"killed-{change}"
            status, stderr = launch([*warm_up[:-2], "--workers=2", f"--out={out}"], kill_at_change=change).wait()
            if status == 0:
                break
            assert status == -signal.SIGKILL, stderr
            stages |= {path.name for path in out.glob(".datakit/receipts/*")}
            datakit.clean(source, out=out, workers=1, **SETTINGS)
            assert snapshot(out) == expected, change
            if "list" in stages:
                break
    assert snapshot(tmp_path / "three") == expected
    assert stages >= {"sign", "group", "judge", "write", "list"}


def test_a_source_that_changes_between_the_readings_stops_the_run(tmp_path, monkeypatch):
    source, stage = jsonl(tmp_path / "a.jsonl", [code(0), code(0)]), DataRun.stage

    def meddle(run, name, tasks, **options):
        if name == "write":
            jsonl(source, [code(0), code(0).replace("int", "var")])
        return stage(run, name, tasks, **options)

    monkeypatch.setattr(DataRun, "stage", meddle)
    with pytest.raises(DatakitError, match="changed during the run"):
        datakit.clean(source, out=tmp_path / "out", workers=1)
    assert not list(tmp_path.glob("out/*/data-*")) + list(tmp_path.glob("out/manifest.json"))


def test_another_setting_is_refused(corpus):
    with pytest.raises(DatakitError, match=r"--threshold 0\.7, not 0\.8"):
        datakit.clean(corpus[0], out=corpus[0].parent / "out", threshold=0.8, **SETTINGS)
    assert snapshot(corpus[0].parent / "out") == corpus[1]


def test_a_malformed_record_stops_the_run_unless_skipped(tmp_path):
    source, out = Path(jsonl(tmp_path / "a.jsonl", [code(0)])), tmp_path / "out"
    source.write_text(source.read_text() + "{oops\n" + source.read_text())
    with pytest.raises(DatakitError, match=r"a\.jsonl:2.*--on-error skip"):
        datakit.clean(source, out=out, workers=1)
    datakit.clean(source, out=out, on_error="skip", workers=1)
    assert [row["reason"] for row in dropped(out).values()] == ["malformed", "exact_duplicate"]


def test_nothing_kept_is_an_empty_output(tmp_path):
    manifest = datakit.clean(
        jsonl(tmp_path / "a.jsonl", ["", "x" * 2000]), out=tmp_path / "out", redact=True, workers=1
    )
    assert [shard["rows"] for shard in manifest["shards"]] == [0]
    assert (contents(tmp_path / "out"), len(dropped(tmp_path / "out"))) == ([], 2)


def test_a_table_without_rows_leaves_nothing(tmp_path):
    pq.write_table(pa.table({"content": pa.array([], pa.string())}), tmp_path / "a.parquet")
    with pytest.raises(DatakitError, match="no matching document"):
        datakit.clean(tmp_path / "a.parquet", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("wrong", [{"threshold": 70}, {"dedup": "fuzzy"}, {"decontaminate_column": "a"}])
def test_wrong_usage(corpus, tmp_path, wrong):
    with pytest.raises(UsageError, match=next(iter(wrong)).replace("_", "-")):
        datakit.clean(corpus[0], out=tmp_path / "out", **wrong)
