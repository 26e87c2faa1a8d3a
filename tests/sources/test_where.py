"""--where against a few lines of Python, in every format and however the work is divided."""

import csv
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import datakit
from datakit.errors import DatakitError
from tests.sources.reading import jsonl, noted, table, write

ROWS = [
    {
        "content": f"x = {number}\n" * 200,
        "stars": None if number % 7 == 0 else number % 11,
        "licence": ["MIT", "GPL", None][number % 3],
        "meta": {"language": ["Java", "C"][number % 2]},
    }
    for number in range(120)
]
WHERE = "stars >= 5 AND licence <> 'GPL'"


def passes(row):
    return row["stars"] is not None and row["stars"] >= 5 and row["licence"] == "MIT"


def save(folder, name):
    path = folder / name
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(ROWS), path, row_group_size=7 if name == "a.parquet" else None)
    elif name == "a.arrow":
        with pa.ipc.new_stream(path, pa.Table.from_pylist(ROWS).schema) as writer:
            writer.write_table(pa.Table.from_pylist(ROWS), 13)
    elif name == "hive":
        pq.write_to_dataset(pa.Table.from_pylist(ROWS), path, partition_cols=["licence", "stars"])
    elif name == "a.csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(ROWS[0]))
            writer.writeheader()
            writer.writerows(ROWS)
    else:
        lines = jsonl(*ROWS).replace("}\n", "}\n\n", 5)
        write(folder, {name: {"a.jsonl": lines, "a.json": json.dumps(ROWS)}.get(name) or gzip.compress(lines.encode())})
    return path


def kept(rows):
    assert len(rows) == len(ROWS) and {row["reason"] for row in rows} == {None, "where"}
    return sorted(row["content"] for row in rows if not row["reason"])


@pytest.mark.parametrize(
    "name", ["a.parquet", "one.parquet", "a.arrow", "hive", "a.csv", "a.jsonl", "a.json", "a.jsonl.gz"]
)
def test_rows_that_fail_or_are_null_are_dropped(tmp_path, name):
    rows = table(save(tmp_path, name), where=WHERE, task_bytes=30_000)
    assert kept(rows) == sorted(row["content"] for row in ROWS if passes(row))
    assert "stars" not in rows[0]


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_nested_columns_and_the_text_itself(tmp_path, name):
    rows = table(save(tmp_path, name), where="meta.language = 'C' AND content LIKE 'x = 1%'")
    assert kept(rows) == sorted(row["content"] for row in ROWS[1::2] if row["content"].startswith("x = 1"))


def test_a_file_without_the_column_has_nulls(tmp_path):
    write(tmp_path, {"a.jsonl": jsonl({"text": "a"}), "c.jsonl": jsonl({"text": "c", "n": 1}, {"text": "d", "n": 2.5})})
    pq.write_table(pa.table({"text": ["b"]}), tmp_path / "b.parquet")
    assert [row["reason"] for row in table(tmp_path, where="n > 2")] == ["where", "where", "where", None]
    write(tmp_path, {"code/A.java": "x"})
    assert "not tables" in noted(tmp_path / "c.jsonl", tmp_path / "code", where="n > 2")


def test_only_the_named_columns_are_read(tmp_path):
    path = save(tmp_path, "one.parquet")
    data = bytearray(path.read_bytes())
    start = pq.read_metadata(path).row_group(0).column(3).dictionary_page_offset
    data[start : start + 20] = b"\xff" * 20
    path.write_bytes(data)
    assert kept(table(path, where=WHERE))
    assert {row["reason"] for row in table(path, where="meta.language = 'C'")} == {"malformed"}


@pytest.mark.parametrize(
    ("name", "where", "message"),
    [
        ("a.parquet", "star > 1", r'no column "star".*found: content, stars, licence, meta.*"stars"'),
        ("a.jsonl", 'licence = "MIT"', r'no column "MIT".*single quotes'),
        ("a.parquet", "meta.lang = 'C'", "no field lang.*language"),
        ("a.csv", "licence > 3", "licence is string"),
        ("a.parquet", "stars", "not true or false"),
        ("a.parquet", "stars >", "cannot be 'stars >'"),
        ("a.parquet", "stars > avg(stars)", "each row alone"),
        ("a.parquet", "stars > 99", "no matching document for --where"),
    ],
)
def test_a_wrong_expression_says_why(tmp_path, name, where, message):
    with pytest.raises(DatakitError, match=message):
        datakit.clean(save(tmp_path, name), where=where, out=tmp_path / "out", dedup="none", workers=1)


@pytest.mark.slow
def test_forked_workers_count_list_and_verify(tmp_path):
    out = tmp_path / "out"
    manifest = datakit.infill(save(tmp_path, "a.parquet"), where=WHERE, out=out, workers=2, task_bytes=30_000)
    failed = [f"a.parquet:{number}" for number, row in enumerate(ROWS, 1) if not passes(row)]
    assert manifest["counts"]["documents"]["dropped"] == {"where": len(failed)}
    assert pq.read_table(out / "dropped.parquet")["source"].to_pylist() == failed
    assert datakit.verify(out, source=True)["documents"] == len(ROWS) - len(failed)
