"""An input that changes after it was found stops the reading, and is not blamed for bad data."""

import os
from unittest import mock

import fsspec
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFile

import datakit
from datakit.errors import DatakitError, InputChanged
from datakit.runtime.run import temporary_run
from datakit.sources.corpus import Corpus, SourcePortion
from datakit.sources.settings import ReadingSettings, SourceSettings
from datakit.storage import StorageError
from tests.sources.reading import saved
from tests.sources.test_formats import FORMATS, records_of

OLD = records_of(["old text"] * 50)
NEW = records_of(["new text"] * 50)


@pytest.fixture
def run():
    with temporary_run() as run:
        yield run


def data(name, records):
    return FORMATS[name](records) if name in FORMATS else records[0]["content"].encode()


def replace(path):
    saved(path.parent, "next", data(path.name, NEW)).replace(path)
    os.utime(path, ns=(1, 1))


CHANGES = {
    "replaced": replace,
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "removed": lambda path: path.unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["A.java", "a.jsonl", "a.parquet", "stream.arrow", "a.zip", "a.csv", "a.tgz"])
@pytest.mark.parametrize("on_error", ["stop", "skip"])
def test_a_change_stops_the_run(tmp_path, run, name, change, on_error):
    path = saved(tmp_path, name, data(name, OLD))
    corpus = Corpus([path], SourceSettings(), ReadingSettings(on_error=on_error), "out")
    is_spooled = name in ("a.csv", "a.tgz")  # Such a file is read only by its scan.
    portions = [] if is_spooled else corpus.portions(run)
    CHANGES[change](path)
    with pytest.raises(InputChanged, match=f"{name}: {'went away' if change == 'removed' else 'changed'}"):
        list((portions or corpus.portions(run))[0].read())


def test_a_change_at_a_url(run):
    memory = fsspec.filesystem("memory")
    memory.pipe("/changing/a.jsonl", data("a.jsonl", OLD))
    [portion] = Corpus(["memory://changing"], SourceSettings(), ReadingSettings(), "out").portions(run)
    assert sum(map(len, portion.read())) == 50
    memory.pipe("/changing/a.jsonl", data("a.jsonl", NEW))
    with pytest.raises(InputChanged):
        list(portion.read())
    memory.rm("/changing", recursive=True)


def test_the_same_command_then_ends_with_the_new_data_alone(tmp_path):
    path = saved(tmp_path, "a.parquet", data("a.parquet", OLD))
    options = {"out": tmp_path / "out", "filters": "none", "dedup": "none", "workers": 1, "task_bytes": 10}
    read = SourcePortion.read

    def read_and_replace(portion):
        if portion.number == 1:
            replace(path)
        return read(portion)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(DatakitError, match=r"a\.parquet: changed"):
        patch.setattr(SourcePortion, "read", read_and_replace)
        datakit.clean(path, **options)
    datakit.clean(path, **options)
    assert pq.read_table(tmp_path / "out/train")["content"].to_pylist() == ["new text"] * 50


@pytest.mark.parametrize(
    "name", ["A.java", "a.jsonl", "a.jsonl.gz", "a.parquet", "stream.arrow", "a.zip", "a.csv", "a.tgz"]
)
@pytest.mark.parametrize("error", [OSError("Forbidden"), PermissionError("expired"), EOFError()], ids=repr)
def test_a_store_s_error_is_never_taken_for_damage(run, monkeypatch, name, error):
    memory = fsspec.filesystem("memory")
    memory.pipe(f"/failing/{name}", data(name, OLD))
    corpus = Corpus(["memory://failing"], SourceSettings(), ReadingSettings(on_error="skip"), "out")
    monkeypatch.setattr(MemoryFile, "read", mock.Mock(side_effect=error))
    try:
        with pytest.raises(StorageError, match=name):
            list(corpus.portions(run)[0].read())
    finally:
        memory.rm("/failing", recursive=True)
