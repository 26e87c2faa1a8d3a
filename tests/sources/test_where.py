"""--where against a few lines of Python, in every format and however the work is divided."""

import csv
import gzip
import json

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import datakit
from datakit.errors import DatakitError
from tests.sources.reading import committed, jsonl, noted, table, write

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
def test_workers_count_list_and_verify(tmp_path):
    out = tmp_path / "out"
    manifest = datakit.infill(save(tmp_path, "a.parquet"), where=WHERE, out=out, workers=2, task_bytes=30_000)
    failed = [f"a.parquet:{number}" for number, row in enumerate(ROWS, 1) if not passes(row)]
    assert manifest["counts"]["documents"]["dropped"] == {"where": len(failed)}
    assert pq.read_table(out / "dropped.parquet")["source"].to_pylist() == failed
    assert datakit.verify(out, source=True)["documents"] == len(ROWS) - len(failed)


def test_files_are_chosen_by_what_is_known_of_them(tmp_path):
    files = {"a.py": "# SPDX-License-Identifier: MIT", "b.py": "x", "C.java": "// SPDX-License-Identifier: MIT"}
    repo = write(committed(tmp_path / "repo", files), {"d.py": files["a.py"]})
    rows = table(repo, where="license = 'MIT' AND commit IS NOT NULL AND language = 'python' AND repository = 'repo'")
    assert [row["path"] for row in rows if not row["reason"]] == ["a.py"]
    with pytest.raises(DatakitError, match=r'no column "licence".*Did you mean "license"'):
        table(repo, where="licence = 'MIT'")


@pytest.mark.parametrize(
    "where",
    [
        "stars = 1 OR stars = 2 AND licence = 'MIT' OR NOT stars < 9 AND (licence = 'GPL' OR licence IS NULL)",
        "stars BETWEEN 2 AND 4 AND licence IN ('MIT', ' OR ') OR stars = 9 -- or not",
        "CASE WHEN stars > 5 OR stars < 2 THEN licence = 'MIT' ELSE stars = 3 AND true END OR stars = 4",
    ],
)
def test_regrouping_a_condition_keeps_its_meaning(tmp_path, where):
    expected = pl.DataFrame(ROWS).filter(pl.sql_expr(where))["content"]
    assert kept(table(save(tmp_path, "one.parquet"), where=where)) == sorted(expected)


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("term", "joint"), [("stars = {}", " OR "), ("NOT stars <> {}", " or "), ("stars <> -{}", " AND ")]
)
def test_a_condition_of_thousands_of_terms(tmp_path, term, joint):
    where = f"stars >= 5 AND ({joint.join(term.format(number) for number in range(5, 3000))}) AND licence = 'MIT'"
    assert kept(table(save(tmp_path, "one.parquet"), where=where)) == sorted(r["content"] for r in ROWS if passes(r))
