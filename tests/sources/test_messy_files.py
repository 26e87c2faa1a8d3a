"""Files as people save them give what clean ones give, and bad records are named."""

import codecs
import gzip
import io
import json
import tracemalloc
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datakit.errors import DatakitError, UsageError
from datakit.sources.discovery import discover
from datakit.sources.settings import SourceSettings
from tests.sources.reading import column, documents, jsonl, outcomes, saved, write

LINES = '{"id": 1, "text": "café"}\n{"id": 2, "text": "b"}\n'
CSV = "id,text\n1,café\n2,b\n"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456\n"

SAME = {
    "bom.jsonl": codecs.BOM_UTF8 + LINES.encode(),
    "joined-boms.jsonl": "\ufeff" + LINES.replace("\n", "\n\ufeff", 1),
    "utf-16-be.jsonl": codecs.BOM_UTF16_BE + LINES.encode("utf-16-be"),
    "utf-16-unmarked.jsonl": LINES.encode("utf-16-le"),
    "utf-32.jsonl": LINES.encode("utf-32"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "cr.jsonl": LINES.replace("\n", "\r"),
    "blank.jsonl": "\n \n" + LINES.replace("\n", "\n\t\n\n"),
    "unended.jsonl": LINES.strip(),
    "UPPER.JSONL": LINES.replace("text", "Text"),
    "mixed-case.jsonl": LINES.replace("text", "TEXT", 1),
    "nan.jsonl": LINES.replace("1", "NaN").replace("2", "-Infinity"),
    "huge-number.jsonl": LINES.replace("1", 'NaN, "n": ' + "9" * 5000),
    "changing.jsonl": '{"path": 3, "text": "café"}\n{"path": {"a": []}, "new": null, "text": "b"}',
    "packed-but-unnamed.jsonl": gzip.compress(LINES.encode()),
    "named-but-unpacked.jsonl.gz": LINES,
    "strings.json": '["café", "b"]',
    "trailing-comma.json": '[{"text": "café"},\n{"text": "b"},\n]',
    "bom.csv": "\ufefftext,id\ncafé,1\nb,2",
    "utf-16.csv": CSV.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "cr.csv": CSV.replace("\n", "\r"),
    "double-cr.csv": CSV.replace("\n", "\r\r\n"),
    "blank.csv": "\n\n" + CSV.replace("\n", "\n\n,\n"),
    "UPPER.CSV": CSV.replace("id,text", "ID, TEXT "),
    "semicolons.csv": "id;text\n1,5;café\n2,5;b\n",
    "pipes.csv": CSV.replace(",", "|"),
    "declared.csv": "sep=:\n" + CSV.replace(",", ":"),
    "padded.csv": 'id, text\n1, "café"\n2, b\n',
    "title.csv": "Export of March\n" + CSV,
    "padded-title.csv": "Export,\n,\n" + CSV,
    "title-like-a-column.csv": "Code\n\n" + CSV,
    "title-with-comma.csv": "Export, March\n\n" + CSV,
    "trailing-separators.csv": CSV.replace("\n", ",\n"),
    "index.csv": ",text\n0,café\n1,b\n",
    "joined.csv": "id,text\n1,café\nid,text\n2,b\n",
    "one-column.csv": "text\ncafé\nb\n",
    "commas.tsv": CSV,
}


@pytest.mark.parametrize("name", SAME)
def test_saved_otherwise(tmp_path, name):
    assert outcomes(saved(tmp_path, name, SAME[name])) == ["café", "b"]


@pytest.mark.parametrize(
    ("name", "data", "texts"),
    [
        ("a.csv", "text\nhello, world\ntext\nNA\n007\n", ["hello, world", "text", "NA", "007"]),
        ("a.csv", 'id,text\n1,a 5" disk\n2,""\n3,\n', ['a 5" disk', "", ""]),
        ("a.tsv", 'text\tid\n"Hi," she said\t1\n"a\tb"\t2\n', ['"Hi," she said', "a\tb"]),
        ("a.jsonl", '{"text": ""}\n{"text": null}\n{"text": NaN}\n{"text": "a\tb"}', ["", "", "", "a\tb"]),
        ("a.jsonl", jsonl({"items": [{"a": 1}], "text": "a"}), ["a"]),
        ("a.jsonl", "", []),
        ("a.csv", "", []),
        ("a.json", "[]", []),
    ],
)
def test_texts_stay_as_they_are(tmp_path, name, data, texts):
    assert outcomes(saved(tmp_path, name, data)) == texts


def test_a_key_that_appears_or_changes_type_late_has_no_effect(tmp_path):
    records = [{"text": f"{i}", "meta": i} for i in range(20_000)]
    records += [{"meta": {"a": [1]}, "extra": "x", "content": 5, "path": "A.java", "text": "late"}]
    rows = documents(saved(tmp_path, "a.jsonl", jsonl(*records)), target=100_000)
    assert [row["content"] for row in rows] == [record["text"] for record in records]
    assert (rows[-1]["source"], rows[-1]["language"]) == ("a.jsonl:20001", "java")


def test_an_empty_first_document_is_a_row(tmp_path):
    pq.write_table(pa.table({"CONTENT": ["", None, "a"]}), tmp_path / "a.parquet")
    assert outcomes(tmp_path / "a.parquet") == ["", "", "a"]


@pytest.mark.parametrize(
    ("name", "data", "start", "cause"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "x\n{"text": "b"}', "a.jsonl:3: ", "not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"path": "p", "body": "x"}\n{"text": "b"}', "a.jsonl:2: ", "(found: path, body)"),
        ("a.jsonl", '{"text": "a"}\n{"text": 5}\n{"text": "b"}', "a.jsonl:2: ", "a number"),
        ("a.jsonl", '{"text": "a"}\n[1]\n{"text": "b"}', "a.jsonl:2: ", "not an object"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}\n{"text": "b"}', "a.jsonl:2: ", "--fallback-encoding"),
        ("a.jsonl", '{"text": "a"}\n{"text": "x", "m": ' + "[" * 10**6 + '\n{"text": "b"}', "a.jsonl:2: ", "nested"),
        ("a.json", '[\n{"text": "a"},\n{\n"text": x},\n{"text": "b"}]', "a.json:4: ", "not valid JSON"),
        ("a.json", '[{"text": "a"},\n' + "[" * 10**5 + "]" * 10**5 + ',{"text": "b"}]', "a.json:2: ", "nested"),
        ("a.csv", 'id,text\n"1\n",a\n2,x,y\n3,b\n', "a.csv:4: ", "2 fields"),
        ("a.csv", "id,text\n1,a\n2\n3,b\n", "a.csv:3: ", "2 fields"),
        ("a.csv", 'id,text\n1,a\n2,"x"y\n3,b\n', "a.csv:3: ", "closing quote"),
        ("a.csv", b"id,text\n1,a\n2,\xe9\n3,b\n", "a.csv:3: ", "--fallback-encoding"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_malformed_record_is_named_and_passed(tmp_path, name, data, start, cause):
    first, bad, last = documents(saved(tmp_path, name, data))
    assert (first["content"], bad["reason"], bad["content"], last["content"]) == ("a", "malformed", "", "b")
    assert bad["detail"].startswith(start) and cause in bad["detail"]


@pytest.mark.parametrize(
    "first", ["{", '{"text": "x",', '{"text": [', "[1, 2", "[" * 10**5, "title"], ids=lambda s: s[:12]
)
def test_a_broken_first_line_costs_only_itself(tmp_path, first):
    assert outcomes(saved(tmp_path, "a.jsonl", f"{first}\n{LINES}")) == ["<malformed>", "café", "b"]


def test_an_unclosed_quote_is_named(tmp_path):
    assert column("detail", saved(tmp_path, "a.csv", 'id,text\n1,a\n2,"b\n3,c\n'))[1].startswith("a.csv:3: a quote")


@given(
    name=st.sampled_from(["a.jsonl", "a.csv", "a.tsv"]),
    start=st.sampled_from([b"", b"[", b"text,id\n", b'{"text":"a"}\n']),
    noise=st.lists(st.sampled_from([*(bytes([b]) for b in b'"\\[]{},:\t\r\n a\0\xff'), b'"text"', b"\xed\xa0\x80"])),
)
def test_no_bytes_crash_a_reader(tmp_path_factory, name, start, noise):
    source = saved(tmp_path_factory.getbasetemp(), name, start + b"".join(noise))
    try:
        rows = documents(source)
    except DatakitError as error:
        assert "--column" in str(error) or "several columns" in str(error)
    else:
        assert all(row["detail"].startswith(name) for row in rows if row["reason"] == "malformed")


@pytest.mark.parametrize(
    ("data", "options", "text"),
    [
        ("é\r\n\ufeff".encode("utf-8-sig"), {}, "é\r\n\ufeff"),
        ("漢字\r\n".encode("utf-16"), {}, "漢字\r\n"),
        ("x = 'é'\n".encode("utf-16-be"), {}, "x = 'é'\n"),
        (
            "#!/bin/python\n# -*- coding: koi8-r -*-\nя".encode("koi8-r"),
            {"fallback_encoding": "cp1252"},
            "#!/bin/python\n# -*- coding: koi8-r -*-\nя",
        ),
        (
            '<?xml version="1.0" encoding="Shift_JIS"?>漢'.encode("shift_jis"),
            {},
            '<?xml version="1.0" encoding="Shift_JIS"?>漢',
        ),
        ("# coding: latin-1\né".encode(), {}, "# coding: latin-1\né"),
        (b"# coding: hex\n\xe9", {}, "<unknown_encoding>"),
        (b"caf\xe9", {}, "<unknown_encoding>"),
        (b"caf\xe9 \x80", {"fallback_encoding": "cp1252"}, "café €"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", {"fallback_encoding": "latin-1"}, "<binary>"),
        (b"\1\0\2\0\3\0\4\0\5\0", {}, "<binary>"),
        (POINTER, {}, "<lfs_pointer>"),
        (b"12345", {"max_document_bytes": 5}, "12345"),
        (b"123456", {"max_document_bytes": 5}, "<too_large>"),
    ],
)
def test_source_files(tmp_path, data, options, text):
    assert outcomes(write(tmp_path, {"a.py": data}), **options) == [text]


def test_tables_take_the_fallback_encoding(tmp_path):
    write(tmp_path, {"a.jsonl": LINES.encode("cp1252"), "b.csv": CSV.encode("cp1252")})
    assert outcomes(tmp_path, fallback_encoding="cp1252") == ["café", "b"] * 2
    with pytest.raises(UsageError, match="cp1252"):
        SourceSettings(fallback_encoding="base64")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", r'{"text": "a\ud800b\ud83d\ude00"}'),
        ("a.json", r'[{"text": "a\udc00b😀"}]'),
        ("a.py", "a\ud800b😀".encode("utf-16", "surrogatepass")),
        ("a.py", "a\ud800b\ud83d\ude00".encode("utf-8", "surrogatepass")),
        ("a.csv", "text\na\ud800b😀".encode("utf-16", "surrogatepass")),
    ],
)
def test_a_lone_surrogate_is_replaced_and_marked(tmp_path, name, data):
    [row] = documents(saved(tmp_path, name, data))
    assert (row["content"], row["repaired"]) == ("a\ufffdb😀", True)


def test_parquet_strings_are_validated(tmp_path):
    # The two halves of "é" are valid only side by side in the buffer.
    texts = pa.array([b"ok\0", b"\xc3", b"\xa9", b"\xed\xa0\x80", b"x" * 9]).view(pa.string())
    pq.write_table(pa.table({"text": texts, "path": texts}), tmp_path / "a.parquet")
    expected = ["ok\0", "<unknown_encoding>", "<unknown_encoding>", "\ufffd", "<too_large>"]
    assert outcomes(tmp_path, max_document_bytes=8) == expected


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.json.gz", "a.csv.gz", "a.txt.gz", "a.zip"])
def test_a_huge_document_is_dropped_without_being_held(tmp_path, name):
    huge = (b"x," * 511 + b"x\n") * (24 << 10)
    match name:
        case "a.zip":
            with zipfile.ZipFile(sink := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                for member, data in {"1": b"a", "2": huge, "3": b"b"}.items():
                    archive.writestr(member, data)
            data = sink.getvalue()
        case "a.csv.gz":
            data = b'text,id\na,1\n"%s""",2\nb,3\n' % huge
        case "a.txt.gz":
            data = b"a\n%s\nb" % huge.replace(b"\n", b" ")
        case _:
            records = [b'{"text": "%s"}' % text for text in (b"a", huge.replace(b"\n", b" "), b"b")]
            data = b"\n".join(records) if "jsonl" in name else b"[%s]" % b",".join(records)
    source = saved(tmp_path, name, data if name == "a.zip" else gzip.compress(data, 1))
    options = {"max_document_bytes": 1000, "text_by": "line" if "txt" in name else "file"}
    outcomes(saved(tmp_path, "warm.csv", CSV))
    tracemalloc.start()
    try:
        assert outcomes(source, **options) == ["a", "<too_large>", "b"]
        assert tracemalloc.get_traced_memory()[1] < 16 << 20  # A few times the 1 MB that a record may have.
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.gz", "a.csv", "a.arrow", "a.zip", "a.tar"])
def test_an_lfs_pointer_says_so(tmp_path, name):
    write(tmp_path, {"0.jsonl": LINES, name: POINTER})
    with pytest.raises(DatakitError, match=f"{name}: a Git LFS pointer.*git lfs pull"):
        discover([str(tmp_path)], SourceSettings(), "")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_columns(tmp_path, name):
    record = {"id": "1", "Body": "x", "kind": "text"}
    data = {"a.jsonl": jsonl(record), "a.json": json.dumps([record]), "a.csv": "id,Body,kind\n1,x,text\n2,x,code"}
    source = saved(tmp_path, name, data.get(name, ""))
    if name == "a.parquet":
        pq.write_table(pa.Table.from_pylist([record]), source)
    for wanted in (None, "content"):
        with pytest.raises(DatakitError, match=rf"{name}: no column .*\(found: id, Body, kind\).*--column"):
            discover([str(source)], SourceSettings(column=wanted), "")
    assert set(outcomes(source, column="body")) == {"x"}


def test_a_column_that_is_not_text(tmp_path):
    pq.write_table(pa.table({"text": [1]}), tmp_path / "a.parquet")
    with pytest.raises(DatakitError, match="holds int64, not text"):
        documents(tmp_path)


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: gzip.compress(text.encode("utf-16")),
    ],
)
def test_text_by_line_and_paragraph(tmp_path, save):
    source = saved(tmp_path, "a.txt", save("\none é\n two\n \n\nthree"))
    by_line, by_paragraph = documents(source, text_by="line"), documents(source, text_by="paragraph")
    assert [(row["source"], row["content"]) for row in by_line] == [
        ("a.txt:2", "one é"),
        ("a.txt:3", " two"),
        ("a.txt:6", "three"),
    ]
    assert [(row["source"], row["content"]) for row in by_paragraph] == [
        ("a.txt:2", "one é\n two"),
        ("a.txt:6", "three"),
    ]


def test_lines_of_a_folder_with_binary_and_foreign_files(tmp_path):
    write(tmp_path, {"a.txt": "a\0\nb", "b.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "c.txt": b"\xe9\nc"})
    assert outcomes(tmp_path, text_by="line") == ["a\0", "b", "<binary>", "<unknown_encoding>", "c"]


def test_a_table_without_a_header_is_told_to_get_one(tmp_path):
    token = "ghp_" + "aB3dE6gH9" * 4
    with pytest.raises(DatakitError, match="no header, add one") as refusal:
        documents(saved(tmp_path, "a.tsv", f"s01\t{token}\tThe kettle boiled.\ns02\t0\tRain fell.\n"))
    assert token not in str(refusal.value)
