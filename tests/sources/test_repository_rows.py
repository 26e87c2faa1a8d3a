"""A table with a list of files in each row gives what the same files give in a flat table."""

import gzip
import json
import random
import tracemalloc

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import datakit
from datakit.errors import DatakitError
from datakit.sources import tables
from datakit.sources.formats import json_records, parquet
from tests.sources.reading import column, cut, documents, jsonl, outcomes, read_batches, saved, table
from tests.sources.test_notebooks import NOTEBOOK, SCRIPT

LANGUAGES = {"java": "Java", "py": "Python", "cpp": "C++"}
REPOSITORIES = [
    {
        "repo_path": f"owner/project{number}",
        "repo_id": number,
        "commit_id": f"{number:040x}",
        "language": "Rust",
        "github_metadata": {"stars": number, "is_fork": False},
        "files": [
            {
                "content": f"// file {index} of project {number}\n" * 40,
                "file_path": f"{'test' if index == 3 else 'src'}/File{index}.{extension}",
                "language": LANGUAGES[extension],
                "license_type": "permissive" if index % 2 else "no_license",
                "detected_licenses": ["Apache-2.0", "MIT"] * (index % 2),
            }
            for index, extension in enumerate([*LANGUAGES, *LANGUAGES][: number % 7])
        ],
    }
    for number in range(30)
]
FILES = [
    repository | file | {"place": f"{row}:{index}/{file['file_path']}"}
    for row, repository in enumerate(REPOSITORIES, 1)
    for index, file in enumerate(repository["files"], 1)
]
NAMES = ["a.parquet", "old.parquet", "a.arrow", "a.jsonl", "a.jsonl.gz", "a.json"]


def save(folder, name, rows=REPOSITORIES):
    if name.endswith(".parquet"):
        options = {"row_group_size": 4} if name == "a.parquet" else {"use_compliant_nested_type": False}
        pq.write_table(pa.Table.from_pylist(rows), folder / name, **options)
    elif name == "a.arrow":
        with pa.ipc.new_stream(folder / name, pa.Table.from_pylist(rows).schema) as writer:
            writer.write_table(pa.Table.from_pylist(rows), 4)
    else:
        data = (json.dumps(rows, indent=1) if name == "a.json" else jsonl(*rows)).encode()
        saved(folder, name, gzip.compress(data) if name.endswith(".gz") else data)
    return folder / name


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("target", [3000, 1 << 20])
def test_each_file_is_a_document(tmp_path, name, target):
    names = ("source", "content", "repository", "path", "commit", "license")
    found = [[row[key] for key in names] for row in documents(save(tmp_path, name), target=target)]
    assert found == [
        [
            f"{name}:{file['place']}",
            *(file[key] for key in ("content", "repo_path", "file_path", "commit_id")),
            " AND ".join(file["detected_licenses"]) or None,
        ]
        for file in FILES
    ]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.jsonl"])
def test_files_are_chosen_by_their_own_fields_and_their_repository_s(tmp_path, name):
    where = "github_metadata.stars > 9 AND license_type = 'permissive' AND repository_language = 'Rust'"
    rows = table(save(tmp_path, name), where=where, lang=("java,c++",), exclude=("test/",), other_columns=True)
    wanted = [
        (file["content"], file["repo_id"], file["language"])
        for file in FILES
        if file["repo_id"] > 9 and file["license_type"] == "permissive"
        if file["language"] != "Python" and file["file_path"].startswith("src/")
    ]
    assert wanted and wanted == [(r["content"], r["repo_id"], r["input_language"]) for r in rows if not r["reason"]]


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_rows_with_little_in_them(tmp_path, name):
    files = [{"text": NOTEBOOK, "path": "a.ipynb"}, {"text": "x", "path": "same"}, {"text": None, "path": "same"}]
    files += [{"text": "x", "path": None}, {"text": NOTEBOOK, "path": ".ipynb_checkpoints/a.ipynb"}]
    source = save(tmp_path, name, [{"files": None}, {"files": []}, {"files": files}])
    assert outcomes(source) == [SCRIPT, "x", "", "x", "<autosaved>"]
    assert set(column("repository", source)) == {f"{name}:3"}
    assert outcomes(source, column="files") == outcomes(source, column="text") == outcomes(source)


def test_a_broken_record_of_files_is_named(tmp_path):
    source = saved(tmp_path, "a.jsonl", jsonl({"files": [{"text": "a"}, 5]}, {"files": "none"}, {"text": "flat"}))
    assert [str(detail)[:10] for detail in column("detail", source, column="files")] == [
        "None",
        *(f"a.jsonl:{line}:" for line in (1, 2, 3)),
    ]


def test_the_messages_of_a_chat_are_no_files(tmp_path):
    with pytest.raises(DatakitError, match="--chat"):
        documents(save(tmp_path, "a.parquet", [{"messages": [{"role": "user", "content": "a"}]}]))


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_a_large_repository_is_shared_among_tasks_and_held_once(tmp_path, name):
    files = [{"content": f"{number}" + "x" * (1 << 18), "file_path": f"{number}.txt"} for number in range(280)]
    source = save(tmp_path, name, [{"files": files[:1]}, {"files": files}, {"files": files[:1]}])
    assert len(cut(source, 8 << 20)) >= 8
    json_records._roles.cache_clear()
    tracemalloc.start()
    try:
        sources = [name for batch in read_batches(source) for name in batch["source"].to_pylist()]
        assert tracemalloc.get_traced_memory()[1] < 1.6 * (280 << 18)
    finally:
        tracemalloc.stop()
    assert len(sources) == 282 and sources[-2:] == [f"{name}:2:280/279.txt", f"{name}:3:1/0.txt"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dictionary": False, "compression": "zstd", "data_page_size": 2000, "write_batch_size": 3},
        {"dictionary_pagesize_limit": 5000, "compression": "none", "write_batch_size": 5, "version": "1.0"},
        {"data_page_version": "2.0", "compression": "gzip", "data_page_size": 100, "write_batch_size": 1},
        {"data_page_version": "2.0", "use_dictionary": False, "write_page_checksum": True},
        "required",
        "polars",
    ],
    ids=range(7),
)
def test_texts_that_are_read_by_page_are_those_that_arrow_reads(tmp_path, monkeypatch, options):
    choose = random.Random(0)
    texts = ["", "é", *(f"text {number} " * number for number in range(300))]
    files = [{"content": text, "path": "a"} for text in texts]
    if options != "required":
        files += [None, {"content": None, "path": "b"}] * 30
    rows = [{"files": choose.choices(files, k=choose.choice([0, 1, 9, 200]))} for _ in range(30)]
    rows += [{"files": files[5:6] * 100}, {"files": []}]
    path = tmp_path / "a.parquet"
    if options == "polars":
        pl.from_arrow(pa.Table.from_pylist(rows)).write_parquet(path)
    elif options == "required":
        item = pa.field("element", pa.struct([pa.field("content", pa.string(), False), ("path", pa.string())]), False)
        pq.write_table(pa.Table.from_pylist(rows, pa.schema([pa.field("files", pa.list_(item), False)])), path)
    else:
        pq.write_table(pa.Table.from_pylist([{"files": None}, *rows]), path, row_group_size=16, **options)
    expected = documents(path)
    monkeypatch.setattr(parquet, "_LARGE_GROUP", 0)
    monkeypatch.setattr(parquet, "_READ_BYTES", 1)
    monkeypatch.setattr(tables, "_text_columns", None)
    assert documents(path) == expected and len(expected) > 500


def test_a_damaged_page_costs_only_its_row_group(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_LARGE_GROUP", 0)
    monkeypatch.setattr(parquet, "_READ_BYTES", 1)
    data = save(tmp_path, "a.parquet").read_bytes()
    chunk = pq.read_metadata(tmp_path / "a.parquet").row_group(0).column(6)
    assert chunk.path_in_schema.endswith("content")
    for start in (chunk.dictionary_page_offset, chunk.dictionary_page_offset + 20, chunk.data_page_offset):
        found = outcomes(saved(tmp_path, f"{start}.parquet", data[:start] + b"\xff" * 9 + data[start + 9 :]))
        assert found == ["<malformed>"] * 4 + [file["content"] for file in FILES[6:]]


def test_whole_repositories_are_held_out_and_verified(tmp_path):
    options = {"repo_level": True, "valid_fraction": 0.3, "valid_by": "repository", "workers": 1}
    datakit.infill(save(tmp_path, "a.parquet"), out=tmp_path / "out", filters="none", pack=True, **options)
    assert datakit.verify(tmp_path / "out", source=True, workers=1)["documents"] == len(FILES)


def test_json_with_null_files_and_many_empty_repositories(tmp_path):
    empty = [{"repo_path": "o/empty", "files": []}, {"repo_path": "o/null", "files": None}]
    full = {"repo_path": "o/a", "files": [None, {"file_path": "a.py", "content": "a"}]}
    sources = [saved(tmp_path, "a.jsonl", jsonl(*empty)), saved(tmp_path, "b.jsonl", jsonl(*empty * 600, full))]
    found = [(row["source"], row["repository"], row["content"], row["reason"]) for row in documents(*sources)]
    assert found == [("b.jsonl:1201:1", "o/a", "", None), ("b.jsonl:1201:2/a.py", "o/a", "a", None)]


@pytest.mark.parametrize("is_nested", [False, True])
def test_labels_whose_keys_the_first_records_leave_out(tmp_path, is_nested):
    repositories = [{}] * 20 + [{"repo_name": "o/a", "commit_id": "abc1234"}]
    files = [{"content": "a"}] * 20 + [{"content": "b", "file_path": "B.java", "detected_licenses": ["MIT"]}]
    rows = [own | ({"files": [file]} if is_nested else file) for own, file in zip(repositories, files, strict=True)]
    last = documents(saved(tmp_path, "a.jsonl", jsonl(*rows)))[-1]
    labels = [last[name] for name in ("repository", "commit", "path", "language", "license")]
    assert labels == ["o/a", "abc1234", "B.java", "java", "MIT"]


@pytest.mark.parametrize("nothing", [[], None])
@pytest.mark.parametrize("extension", ["parquet", "arrow"])
def test_a_shard_in_which_no_repository_has_a_file(tmp_path, nothing, extension):
    save = pq.write_table if extension == "parquet" else feather.write_feather
    for name, files in (("a", nothing), ("b", [{"file_path": "a.py", "content": "a"}])):
        save(pa.Table.from_pylist([{"repo_path": "o/a", "files": files}]), tmp_path / f"{name}.{extension}")
    assert [row["path"] for row in table(tmp_path, other_columns=True, where="file_path = 'a.py'")] == ["a.py"]
