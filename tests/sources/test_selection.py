"""No file is left out or taken in without a word."""

import gzip
import os
import shutil
import subprocess

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from datakit.errors import DatakitError
from tests.sources.reading import column, git, jsonl, noted, outcomes, saved, write

ROW = jsonl({"text": "a"})


def test_tracked_files_are_read_whatever_gitignore_says(tmp_path):
    tracked = ["app/lib/a.py", "app/gone.gen", "app/kept.gen", "inner/b.gen"]
    write(tmp_path, dict.fromkeys([*tracked, "app/lib/new.py"], "x"))
    write(tmp_path, {".gitignore": "lib/\n*.gen\n", "inner/.gitignore": "*.gen"})
    for folder, paths in ((tmp_path / "inner", ["b.gen"]), (tmp_path, tracked[:3])):
        git(folder, "init")
        git(folder, "add", "-f", *paths)
    (tmp_path / "app/gone.gen").unlink()
    assert column("source", tmp_path, lang=("py,.gen",)) == ["app/kept.gen", "app/lib/a.py", "inner/b.gen"]
    assert column("source", tmp_path / "app") == ["kept.gen", "lib/a.py"]
    assert noted(tmp_path) == ""


def test_a_repository_s_own_programs_are_not_run(tmp_path):
    repo = write(tmp_path / "repo", {".gitignore": "*.py", "a.py": "x"})
    git(repo, "init")
    git(repo, "add", "-f", ".")
    git(repo, "config", "core.fsmonitor", f"touch {tmp_path}/ran; false")
    assert "a.py" in column("source", repo)
    assert not (tmp_path / "ran").exists()
    subprocess.run(["git", "-C", repo, "ls-files"], capture_output=True, check=True)
    assert (tmp_path / "ran").exists()


def test_without_git_what_is_ignored_is_named(tmp_path):
    write(tmp_path, {".gitignore": "lib/", "lib/a.py": "x", "b.py": "x"})
    assert ".gitignore leaves out lib/" in noted(tmp_path)


@pytest.mark.parametrize("narrow", ["a", "z"])
def test_overlapping_links_give_each_file_once(tmp_path, narrow):
    write(tmp_path, {path: path for path in ("data/java/A.java", "data/go/c.go", "corpus/main.py")})
    os.symlink("../data/java", tmp_path / "corpus" / narrow)
    os.symlink("../data", tmp_path / "corpus/everything")
    assert sorted(outcomes(tmp_path / "corpus")) == ["corpus/main.py", "data/go/c.go", "data/java/A.java"]
    assert len(outcomes(tmp_path / "data", tmp_path / "corpus" / narrow)) == 2


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_many_links_do_not_stall(tmp_path):
    (tmp_path / "corpus").mkdir()
    for number in range(10_000):
        write(tmp_path, {f"data/{number}/a.py": "x"})
        os.symlink(f"../data/{number}", tmp_path / f"corpus/{number}")
    assert len(outcomes(tmp_path / "corpus")) == 10_000


@pytest.mark.parametrize("glob", ["", "**/*.jsonl"])
def test_what_a_job_left_over_is_not_data(tmp_path, glob):
    write(tmp_path, {"part-0.jsonl": ROW, "_temporary/0/part-0.jsonl": ROW, "_SUCCESS": "", "_started_17": ""})
    assert column("source", tmp_path / glob) == ["part-0.jsonl:1"]
    assert "_temporary/0/part-0.jsonl" in noted(tmp_path / glob)


@pytest.mark.parametrize(
    ("names", "said"),
    [
        (["corpus", "test"], "because of their names: test.jsonl (test)"),
        (["corpus", "unit-test"], 'no file is named "train": unit-test.jsonl'),
        (["train", "dev_notes"], "because of their names: dev_notes.jsonl (dev)"),
        (["train", "test", "holdout"], "say no split: holdout.jsonl"),
    ],
)
def test_guesses_about_splits_are_said(tmp_path, monkeypatch, names, said):
    files = {f"{name}.jsonl": ROW for name in names}
    monkeypatch.chdir(write(tmp_path, files))
    assert said in noted(".")
    assert said in noted(*files)


def test_lang_goes_by_a_hive_partition_or_says_that_it_cannot_select(tmp_path):
    table = pa.table({"content": ["a", "b", "c"], "lang": ["C++", "Python", None]})
    pq.write_to_dataset(table, tmp_path / "hive", partition_cols=["lang"])
    assert outcomes(tmp_path / "hive", lang=("cpp",)) == ["a", "<other_language>", "c"]
    assert noted(tmp_path / "hive", lang=("cpp",)) == ""
    write(tmp_path, {"a.jsonl": ROW})
    assert "--lang cannot select" in noted(tmp_path / "a.jsonl", lang=("cpp",))


def test_only_the_folder_of_a_language_is_fetched():
    memory = fsspec.filesystem("memory")
    memory.pipe({f"/stack/data/{name}/0.jsonl": ROW.encode() for name in ("abap", "c++", "java", "python")})
    try:
        assert column("source", "memory://stack", lang=("java,cpp",)) == ["data/c++/0.jsonl:1", "data/java/0.jsonl:1"]
        assert "a folder for each language" in noted("memory://stack", lang=("java",))
        assert "all are read" in noted("memory://stack", lang=("go",))
    finally:
        memory.rm("/stack", recursive=True)


def test_autosaved_copies_are_not_read_from_a_folder_an_archive_or_a_table(tmp_path):
    copies = [".ipynb_checkpoints/a-checkpoint.ipynb", ".history/a_2024.py", "src/a.py~", "src/#a.py#", "src/.#a.py"]
    copies += ["src/.a.py.swp", "a.py.rej", "a.py.orig", "a.py.bak", "A.PAS.BAK", "x/.Rproj.user/1/contents", "a.asv"]
    real = ["#1.md", "history/a.py", "src/a.py", "src/save.py"]
    folder = write(tmp_path / "repo", dict.fromkeys(copies + real, "x"))
    archive = shutil.make_archive(tmp_path / "repo", "zip", folder)
    assert column("path", folder) == column("path", archive) == real
    rows = saved(tmp_path, "a.jsonl", jsonl(*({"text": "x", "path": path} for path in copies + real)))
    assert outcomes(rows) == ["<autosaved>"] * len(copies) + ["x"] * len(real)


@pytest.mark.parametrize(
    ("log", "name"),
    [("_delta_log/0.json", "Delta"), (".hoodie/1.commit", "Hudi"), ("metadata/00001-a.metadata.json", "Iceberg")],
)
def test_a_table_that_keeps_its_old_versions_is_refused_however_it_is_named(tmp_path, log, name):
    lake = write(tmp_path / "lake/table", {log: "{}", "data/old.jsonl": ROW, "data/new.jsonl": ROW})
    for sources in ([lake], [lake.parent], [lake / "data"], [lake / "*/*.jsonl"], sorted(lake.glob("data/*"))):
        with pytest.raises(DatakitError, match=rf"lake/table/?: a table in the {name} format.*Export"):
            outcomes(*sources)
    assert outcomes(lake / "data/new.jsonl") == ["a"]
    with pytest.raises(DatakitError, match=name):
        outcomes(lake / "data/n*.jsonl")
    assert "A.java" in column("source", write(tmp_path, {"A.java": "x"}))


WARC = b"WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: 1\r\n\r\nx\r\n\r\n"


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [("a.warc.wet.gz", gzip.compress(WARC), "WARC"), ("a.WARC", WARC, "WARC"), ("a.xlsx", b"PK\3\4", "Save it as CSV")],
    ids=range(3),
)
def test_a_format_that_is_not_read_is_refused_by_name(tmp_path, name, data, said):
    for source in (saved(tmp_path, name, data), tmp_path, tmp_path / "a.*"):
        for text_by in ("file", "line"):
            with pytest.raises(DatakitError, match=said):
                outcomes(source, text_by=text_by)


def test_a_web_archive_is_known_by_its_start(tmp_path):
    with pytest.raises(DatakitError, match="WARC"):
        outcomes(saved(tmp_path, "crawl", WARC))
    assert "WARC" in column("detail", write(tmp_path, {"A.java": "x"}))[1]


def test_repositories_of_one_name_stay_apart(tmp_path):
    write(tmp_path, dict.fromkeys(["shop/api/a.py", "bank/api/a.py", "web/a.py"], "x"))
    sources = [tmp_path / name for name in ("shop/api", "bank/api", "web")]
    archives = [shutil.make_archive(source, "zip", source) for source in sources]
    assert column("repository", *sources) == column("repository", *archives) == ["shop/api", "bank/api", "web"]


@pytest.mark.timeout(60)
def test_no_pattern_takes_exponential_time(tmp_path):
    stars = "*a" * 12 + "*b"
    name = "a" * 60 + ".java"
    write(tmp_path, {".gitignore": stars, ".gitattributes": f"{stars} linguist-vendored", name: "x"})
    assert column("source", tmp_path, lang=("java",), exclude=(stars,)) == [name]
    with pytest.raises(DatakitError, match="no matching file"):
        outcomes(tmp_path / stars)
