"""An export harms no file of anyone else's, and leaves nothing that looks whole and is not."""

import json
import signal

import fsspec
import pytest

import datakit
from datakit import DatakitError
from datakit.errors import UsageError
from tests.cleaning.support import code, snapshot
from tests.exporting.support import known_output
from tests.loading.support import write_output
from tests.outputs import flip_a_bit, invoke, jsonl
from tests.runtime.launcher import launcher
from tests.runtime.test_object_storage import s3  # noqa: F401

ENTRIES = {"megatron": "train.idx", "padded": "dataset_dict.json", "parquet": "README.md"}


@pytest.fixture
def folder(tmp_path):
    return known_output(tmp_path / "in")[0]


def test_the_command(folder, tmp_path):
    done = invoke("export", folder, "--to", "padded", "--out", tmp_path / "out")
    assert done.exit_code == 0, done.stderr
    shards = json.loads((folder / "manifest.json").read_text())["shards"]
    assert f"held-out  5 rows, {shards[-1]['examples']} examples, {shards[-1]['tokens']} tokens\n" in done.stdout


@pytest.mark.parametrize("name", ["README.md", "notes/a.txt", ".datakit/receipts/scan/0.json"])
def test_a_folder_with_other_files_is_refused(folder, tmp_path, name):
    path = tmp_path / "out" / name
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(DatakitError, match="holds files that datakit did not write"):
        datakit.export(folder, to="parquet", out=tmp_path / "out", overwrite=True)
    with pytest.raises(DatakitError, match="is a file"):
        datakit.export(folder, to="parquet", out=path, overwrite=True)
    assert snapshot(tmp_path / "out") == {name: b"mine"}


def test_the_input_is_no_place_for_the_export(folder):
    before = snapshot(folder)
    with pytest.raises(DatakitError, match="holds files that datakit did not write"):
        datakit.export(folder, to="padded", out=folder, overwrite=True)
    assert snapshot(folder) == before


def test_only_overwrite_replaces_an_export_and_only_its_own_files(folder, tmp_path):
    out = tmp_path / "out"
    datakit.export(folder, to="padded", out=out)
    for name in ("README.md", "train/notes.txt"):
        (out / name).write_text("mine")
    before, written = snapshot(out), (out / "dataset_dict.json").stat().st_mtime_ns
    datakit.export(folder, to="padded", out=out)
    with pytest.raises(DatakitError, match=r"holds a padded export.*--overwrite"):
        datakit.export(folder, to="megatron", out=out)
    with pytest.raises(DatakitError, match="an export of other data"):
        datakit.export(known_output(tmp_path / "other", seed=1)[0], to="padded", out=out)
    with pytest.raises(DatakitError, match=r"did not write for this command \(README.md\)"):
        datakit.export(folder, to="parquet", out=out, overwrite=True)
    assert (snapshot(out), (out / "dataset_dict.json").stat().st_mtime_ns) == (before, written)

    (out / "train/data-00001.arrow").unlink()
    with pytest.raises(DatakitError, match=r"data-00001\.arrow has changed"):
        datakit.export(folder, to="padded", out=out)
    datakit.export(folder, to="megatron", out=out, overwrite=True)
    datakit.export(folder, to="megatron", out=tmp_path / "fresh")
    assert snapshot(out) == snapshot(tmp_path / "fresh") | {"README.md": b"mine", "train/notes.txt": b"mine"}


@pytest.mark.parametrize("to", ENTRIES)
def test_a_damaged_shard_leaves_nothing_and_costs_no_earlier_export(folder, tmp_path, to):
    datakit.export(folder, to=to, out=tmp_path / "earlier")
    datakit.export(folder, to=to, out=f"memory://earlier-{to}")
    before = snapshot(tmp_path / "earlier")
    flip_a_bit(folder / "train/data-00002.arrow")
    for out in (tmp_path / "new/out", tmp_path / "earlier", f"memory://damaged-{to}", f"memory://earlier-{to}"):
        with pytest.raises(DatakitError, match=r"data-00002\.arrow: .*its checksum differs"):
            datakit.export(folder, to=to, out=out, overwrite=True)
    assert not (tmp_path / "new").exists()
    assert not fsspec.filesystem("memory").find(f"/damaged-{to}")
    assert snapshot(tmp_path / "earlier") == before
    remote = fsspec.filesystem("memory").cat(f"/earlier-{to}", recursive=True, on_error="omit")
    assert {name.removeprefix(f"/earlier-{to}/"): data for name, data in remote.items()} == before


def test_cleaned_documents_are_checked_and_are_not_tokens(tmp_path):
    datakit.clean(jsonl(tmp_path / "a.jsonl", [code(0)]), out=tmp_path / "in", dedup="none")
    with pytest.raises(DatakitError, match="Run `datakit infill` or `datakit tokenize` on it first"):
        datakit.export(tmp_path / "in", to="megatron", out=tmp_path / "out")
    flip_a_bit(tmp_path / "in/train/data-00000.parquet")
    with pytest.raises(DatakitError, match="its checksum differs"):
        datakit.export(tmp_path / "in", to="parquet", out=tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("to", ENTRIES)
def test_s3_gives_the_same_bytes(folder, tmp_path, s3, to):  # noqa: F811
    s3.pipe({f"bucket/in/{name}": data for name, data in snapshot(folder).items()})
    datakit.export("s3://bucket/in", to=to, out="s3://bucket/out", overwrite=True)  # Over the format before it.
    datakit.export(folder, to=to, out=tmp_path / "out")
    found = {name.removeprefix("bucket/out/"): s3.cat_file(name) for name in s3.find("bucket/out")}
    assert found == snapshot(tmp_path / "out")


@pytest.mark.slow
def test_a_kill_or_a_full_disk_never_leaves_what_looks_whole(folder, tmp_path):
    def words(to, out):
        return ["export", str(folder), f"--to={to}", f"--out={out}"]

    with launcher(tmp_path, [words(to, tmp_path / f"warm-{to}") for to in ENTRIES]) as launch:
        for to, entry in ENTRIES.items():
            datakit.export(folder, to=to, out=tmp_path / to)
            expected = snapshot(tmp_path / to)
            for change in range(100):
                out = tmp_path / f"{to}-{change}"
                status, stderr = launch(words(to, out), kill_at_change=change).wait()
                if status == 0:
                    break
                assert status == -signal.SIGKILL, stderr
                visible = {name: data for name, data in snapshot(out).items() if not name.startswith(".")}
                assert visible.items() <= expected.items()
                if entry in visible:
                    assert expected.keys() - visible.keys() <= {".datakit-export", "held-out.idx"}
                datakit.export(folder, to=to, out=out)
                assert snapshot(out) == expected, (to, change)
            assert 8 < change < 99

        status, stderr = launch(words("padded", tmp_path / "full"), file_bytes=2000).wait()
    assert (status, "Free some space" in stderr, (tmp_path / "full").exists()) == (1, True, False)


def test_wrong_usage_and_no_rows(folder, tmp_path):
    for settings in ({"to": "padded"}, {"out": tmp_path / "out"}, {"to": "csv", "out": tmp_path / "out"}):
        with pytest.raises(UsageError, match="--to"):
            datakit.export(folder, **settings)
    with pytest.raises(DatakitError, match="has no rows"):
        datakit.export(write_output(tmp_path / "empty", {"train": []}, 4), to="megatron", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
