"""A table's other columns, through `clean`."""

import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq

import datakit
from datakit import documents
from datakit.cleaning.writing import choose_columns
from tests.cleaning.support import code, kept
from tests.outputs import jsonl


def clean(tmp_path, *sources, **settings):
    datakit.clean(*sources, out=tmp_path / "out", workers=1, **settings)
    return tmp_path / "out"


def test_values_and_types_stay_with_their_documents(tmp_path):
    seen = datetime.datetime(2026, 1, 2, tzinfo=datetime.UTC)
    others = {
        "stars": pa.array([1, 2, 3, None], pa.int16()),
        "licences": [["MIT"], [], ["BSD"], None],
        "meta": [{"fork": row == 0, "tags": ["a"] * row} for row in range(4)],
        "seen": pa.array([seen] * 4, pa.timestamp("ms", "Europe/Paris")),
        "row": [b"a", b"b", b"c", b"d"],
    }
    table = pa.table({"content": [code(0), "", code(0), code(1)], **others})
    pq.write_table(table, tmp_path / "a.parquet")
    written = pq.read_table(clean(tmp_path, tmp_path / "a.parquet") / "train/data-00000.parquet")
    assert written.select(table.column_names).equals(pq.read_table(tmp_path / "a.parquet").take([0, 3]))


def test_inputs_that_differ_give_shards_of_one_schema(tmp_path):
    pq.write_table(pa.table({"content": [code(0)], "stars": [7], "id": [1]}), tmp_path / "a.parquet")
    jsonl(tmp_path / "b.jsonl", [{"content": code(1), "stars": 2.5, "id": "x", "licence": "MIT"}])
    (tmp_path / "c.py").write_text(code(2))
    out = clean(tmp_path, *(tmp_path / name for name in ("a.parquet", "b.jsonl", "c.py")), task_bytes=100)
    schemas = [pq.read_schema(file) for file in out.glob("train/*.parquet")]
    assert len(schemas) == 3
    assert all(schema == schemas[0] for schema in schemas)
    found = [(row["stars"], row["licence"]) for row in kept(out)]
    assert found == [(7, None), (2.5, "MIT"), (None, None)]
    assert [row["id"] and row["id"].strip('"') for row in kept(out)] == ["1", "x", None]


def test_a_column_with_one_of_our_names_is_renamed(tmp_path):
    source = jsonl(tmp_path / "a.jsonl", [{"content": code(0), "source": "crawl", "reason": "because"}])
    [row] = kept(clean(tmp_path, source))
    assert (row["source"], row["input_source"], row["input_reason"]) == ("a.jsonl:1", "crawl", "because")


def test_redaction_reaches_the_other_columns(tmp_path):
    record = {"content": code(0), "raw": "# ann@example.com", "meta": {"authors": ["bo@example.com"]}}
    out = clean(tmp_path, jsonl(tmp_path / "a.jsonl", [record]), redact=True)
    [row] = kept(out)
    assert (row["raw"], row["meta"]) == ("# <EMAIL>", {"authors": ["<EMAIL>"]})
    assert json.loads((out / "manifest.json").read_text())["counts"]["redacted"] == {"email": 2}


def test_a_type_that_parquet_cannot_hold_is_left_out_with_a_note():
    columns = choose_columns(documents.SCHEMA.append(pa.field("extra", pa.struct([]))), chat=False)
    assert "extra" not in columns.schema.names
    assert '"extra" is left out' in columns.notes[0]
