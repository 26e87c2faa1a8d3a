"""--limit gives the start of what a whole run gives, and leaves the rest alone."""

import itertools

import datasets
import pytest

import datakit
from datakit.sources import folders, walking
from tests.sources.reading import column, documents, jsonl, outcomes, saved, write
from tests.sources.test_formats import FORMATS, records_of
from tests.sources.test_repository_rows import save

RECORDS = records_of([f"class A{number} {{}}" for number in range(100)])


@pytest.mark.parametrize("name", ["a.parquet", "stream.arrow", "lines.json", "array.json", "a.csv", "a.zip", "a.tgz"])
def test_the_first_documents_of_any_mix_of_sources(tmp_path, name):
    folder = write(tmp_path / "code", {"a.py": "a", "b.py": "b"})
    sources = [saved(tmp_path, "A.java", "x"), saved(tmp_path, name, FORMATS[name](RECORDS)), folder]
    whole = documents(*sources)
    for limit in (1, 45, 102, 1000):
        assert documents(*sources, limit=limit) == whole[:limit]


def test_it_counts_files_and_not_the_rows_that_hold_them(tmp_path):
    source = save(tmp_path, "a.parquet")
    assert documents(source, limit=8) == documents(source)[:8]


def test_later_records_and_files_are_not_looked_at(tmp_path):
    write(
        tmp_path, {"test.jsonl": "{", "train-1.jsonl": jsonl({"text": "a"}, {"text": "b"}) + "{", "train-2.jsonl": "{"}
    )
    assert outcomes(tmp_path, limit=2) == ["a", "b"]


def test_a_large_folder_is_not_listed_whole(tmp_path, monkeypatch):
    write(tmp_path, {f"{folder}/{name}": "x" for folder in "abcdef" for name in ("A.java", "b.py")})
    listed = set()
    entries = walking.Tree.entries
    monkeypatch.setattr(folders, "_FEWEST_LISTED", 2)
    monkeypatch.setattr(walking.Tree, "entries", lambda tree, folder: listed.add(folder) or entries(tree, folder))
    assert column("source", tmp_path, limit=2, lang=("java",), exclude=("/b",)) == ["a/A.java", "c/A.java"]
    assert f"{tmp_path}/c/" in listed and f"{tmp_path}/d/" not in listed


def test_an_endless_dataset():
    endless = datasets.IterableDataset.from_generator(lambda: ({"text": f"{n}"} for n in itertools.count()))
    assert outcomes(endless, limit=3) == ["0", "1", "2"]


def test_verify_reads_as_far(tmp_path):
    source = saved(tmp_path, "a.jsonl", jsonl(*({"text": f"note {n}", "n": n} for n in range(50))))
    manifest = datakit.tokenize(source, limit=7, where="n > 1", out=tmp_path / "out", workers=1)
    assert manifest["counts"]["documents"]["read"] == 7
    assert datakit.verify(tmp_path / "out", source=True, workers=1)["documents"] == 5
