"""Other columns travel with the text, with one type for the whole run."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import datakit
from datakit.documents import SCHEMA
from datakit.errors import DatakitError
from tests.sources.reading import jsonl, outcomes, saved, table, write


def others(*sources, **options):
    rows = table(*sources, other_columns=True, **options)
    return {name: [row[name] for row in rows] for name in rows[0] if name not in (*SCHEMA.names, "split")}


def test_types_that_differ_between_files_and_records(tmp_path):
    first = {"text": "a", "n": 1, "odd": 1, "meta": {"a": 1}, "empty": {}, "source": "web", "language": "en"}
    second = {"text": "b", "n": 2.5, "odd": [1], "meta": {"b": ["x"]}, "late": True}
    write(tmp_path, {"1.jsonl": jsonl(first), "2.jsonl": jsonl(second)})
    pq.write_table(pa.table({"content": ["c"], "n": pa.array([3], pa.int8()), "odd": ["x"]}), tmp_path / "3.parquet")
    assert others(tmp_path) == {
        "n": [1, 2.5, 3],
        "odd": ["1", "[1]", "x"],
        "meta": [{"a": 1, "b": None}, {"a": None, "b": ["x"]}, None],
        "empty": ["{}", None, None],
        "input_source": ["web", None, None],
        "input_language": ["en", None, None],
        "late": [None, True, None],
    }


def test_csv_cells_and_partitions_become_numbers_only_without_loss(tmp_path):
    saved(tmp_path, "year=2024/a.csv", "text,stars,zip,version,fork\na,3,007,1.10,True\nb,,12,2.5,false\n")
    assert others(tmp_path) == {
        "stars": [3, None],
        "zip": ["007", "12"],
        "version": ["1.10", "2.5"],
        "fork": [True, False],
        "year": [2024, 2024],
    }


def test_a_chat_s_own_columns_are_not_others(tmp_path):
    record = {"messages": [{"role": "user", "content": "a"}], "system": "s", "score": 3}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    assert others(tmp_path, saved(tmp_path / "more", "b.jsonl", jsonl(record)), chat=True) == {"score": [3, 3]}


def test_documents_keep_their_names_through_clean(tmp_path):
    write(tmp_path, {"one/src/A.java": "class A {}", "two/src/A.java": "class B {}"})
    for name in ("one", "two"):
        datakit.clean(tmp_path / name, out=tmp_path / f"{name}-clean", dedup="none", workers=1)
    assert [row["source"] for row in table(tmp_path / "one-clean")] == ["src/A.java"]
    both = table(tmp_path / "one-clean", tmp_path / "two-clean")
    assert [row["source"] for row in both] == ["one-clean/src/A.java", "two-clean/src/A.java"]
    assert others(tmp_path / "one-clean") == {}


def test_keys_that_vary_by_row_do_not_each_become_a_column(tmp_path):
    records = [{"text": "a", "stars": n, f"top{n}": n, "meta": {f"key{n}": n}} for n in range(1000)]
    found = others(saved(tmp_path, "a.jsonl", jsonl(*records)))
    assert {name: values[7] for name, values in found.items()} == {
        "stars": 7,
        "meta": '{"key7": 7}',
        "other_keys": '{"top7": 7}',
    }


def test_too_many_columns_are_refused(tmp_path):
    records = [{"text": "a"}] * 100 + [{"text": "a", f"late{n}": n} for n in range(3000)]
    with pytest.raises(DatakitError, match="more than 2,000 columns"):
        others(saved(tmp_path, "a.jsonl", jsonl(*records)))


def test_a_column_that_is_too_deep_for_parquet_is_kept_as_json(tmp_path):
    deep = '{"a": [' * 70 + "1" + "]}" * 70
    assert others(saved(tmp_path, "a.jsonl", f'{{"text": "x", "meta": {deep}}}')) == {"meta": [deep]}


def test_values_of_arrow_s_json_type_are_decoded(tmp_path):
    content = pa.array([json.dumps('He said "no".'), json.dumps("Yes.")], pa.json_())
    turns = pa.StructArray.from_arrays([pa.array(["user", "assistant"]), content], ["role", "content"])
    pq.write_table(pa.table({"messages": pa.ListArray.from_arrays([0, 2], turns)}), tmp_path / "chat.parquet")
    pq.write_table(pa.table({"text": content}), tmp_path / "text.parquet")
    [chat] = outcomes(tmp_path / "chat.parquet", chat=True)
    texts = [message["content"] for message in json.loads(chat)["messages"]]
    assert texts == outcomes(tmp_path / "text.parquet") == ['He said "no".', "Yes."]
