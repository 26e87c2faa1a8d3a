"""One corpus in every format, cut in any way, gives the same documents."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import subprocess
import sys
import tarfile
import types
import zipfile

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datakit.errors import DatakitError
from datakit.runtime.run import temporary_run
from datakit.sources import formats, scanning, streams
from datakit.sources.discovery import discover
from datakit.sources.formats import reader_of
from datakit.sources.settings import SourceSettings
from tests.sources.reading import column, cut, documents, jsonl, outcomes, portions, read_batches, saved, table, write

PIECES = [
    "class A {}",
    "\n",
    "\r\n",
    "\t",
    '"',
    '""',
    "\\",
    '\\"',
    ",",
    ";",
    "]",
    "}",
    "é",
    "漢",
    "😀",
    "\u2028",
    " x" * 99,
]


def records_of(texts):
    return [{"path": f"p{i // 50}/F{i:04}.java", "content": text} for i, text in enumerate(texts)]


def table_of(records, kind=None):
    return pa.Table.from_pylist(records, pa.schema({"path": pa.string(), "content": kind or pa.string()}))


def parquet(records, kind=None, **options):
    pq.write_table(table_of(records, kind), sink := io.BytesIO(), **{"row_group_size": 40} | options)
    return sink.getvalue()


def arrow(records, new, kind=None, **options):
    table, sink = table_of(records, kind), io.BytesIO()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, 40)
    return sink.getvalue()


def delimited(records, **options):
    writer = csv.DictWriter(sink := io.StringIO(newline=""), ["path", "content"], **options)
    writer.writeheader()
    writer.writerows(records)
    return sink.getvalue().encode()


def zipped(records):
    with zipfile.ZipFile(sink := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for record in reversed(records):
            archive.writestr(record["path"], record["content"])
    return sink.getvalue()


def tarred(records):
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w") as archive:
        for record in records:
            info, data = tarfile.TarInfo("./" + record["path"]), record["content"].encode()
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return sink.getvalue()


def lines(records):
    return jsonl(*records).encode()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def in_two(compress, data):
    return compress(data[: len(data) // 2]) + compress(data[len(data) // 2 :])


FORMATS = {
    "a.parquet": parquet,
    "one-group.PARQUET": lambda records: parquet(records, pa.large_string(), row_group_size=None, compression="zstd"),
    "binary.parquet": lambda records: parquet(records, pa.binary()),
    "dictionary.parquet": lambda records: parquet(records, pa.dictionary(pa.int32(), pa.string())),
    "inside.parquet.gzip": lambda records: parquet(records, compression="gzip"),
    "outside.parquet.gz": lambda records: gzip.compress(parquet(records)),
    "a.arrow.zst": lambda records: zstd(arrow(records, pa.ipc.new_stream)),
    "parquet-without-extension": parquet,
    "stream.arrow": lambda records: arrow(records, pa.ipc.new_stream),
    "view.arrow": lambda records: arrow(records, pa.ipc.new_stream, pa.string_view()),
    "dictionary.arrow": lambda records: arrow(records, pa.ipc.new_stream, pa.dictionary(pa.int32(), pa.string())),
    "a.feather": lambda records: arrow(records, pa.ipc.new_file, compression="lz4"),
    "a.jsonl": lines,
    "lines.json": lambda records: "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records),
    "utf-16.jsonl": lambda records: jsonl(*records).encode("utf-16"),
    "a.jsonl.gz": lambda records: in_two(gzip.compress, lines(records)),
    "a.jsonl.zst": lambda records: in_two(zstd, lines(records)),
    "a.jsonl.bz2": lambda records: in_two(bz2.compress, lines(records)),
    "a.jsonl.xz": lambda records: lzma.compress(lines(records), preset=0),
    "array.json": json.dumps,
    "array.jsonl": lambda records: "[\n" + ",\n".join(map(json.dumps, records)) + "\n]",
    "indented.json.gz": lambda records: gzip.compress(json.dumps(records, indent=2, ensure_ascii=False).encode()),
    "wrapped.json": lambda records: json.dumps({"version": "1", "data": records, "count": len(records)}, indent=1),
    "objects.json": lambda records: "\n".join(json.dumps(record, indent=2) for record in records),
    "a.csv": delimited,
    "semicolons.csv": lambda records: b"\xef\xbb\xbf" + delimited(records, delimiter=";", quoting=csv.QUOTE_ALL),
    "a.tsv.gz": lambda records: gzip.compress(delimited(records, delimiter="\t")),
    "a.zip": zipped,
    "a.tar": tarred,
    "a.tgz": lambda records: gzip.compress(tarred(records), 1),
    "a.tar.zst": lambda records: zstd(tarred(records)),
}


@pytest.fixture(scope="module")
def corpus():
    choose = random.Random(0)
    return records_of("".join(choose.choices(PIECES, k=choose.randrange(150))) for _ in range(200))


def essence(rows):
    assert {(row["reason"], row["language"]) for row in rows} == {(None, "java")}
    return [{"path": row["path"], "content": row["content"]} for row in rows]


@pytest.mark.parametrize("name", [*FORMATS, "folder"])
def test_one_corpus_in_every_format(tmp_path, corpus, name):
    if name == "folder":
        source = write(tmp_path, {record["path"]: record["content"] for record in corpus})
    else:
        source = saved(tmp_path, name, FORMATS[name](corpus))
    whole = documents(source, lang=("java",))
    assert essence(whole) == corpus
    assert documents(source, target=10_000) == whole
    pieces = cut(source, 10_000)
    assert len(pieces) >= 10 or name == "dictionary.arrow"
    serial = [row for batch in read_batches(source) for row in batch.to_pylist()]
    assert essence(serial) == corpus


@pytest.fixture
def memory():
    filesystem = fsspec.filesystem("memory")
    yield filesystem
    filesystem.rm("/bucket", recursive=True)


@pytest.mark.parametrize("name", ["a.parquet", "stream.arrow", "a.jsonl", "a.jsonl.zst", "a.csv", "a.zip", "a.tgz"])
def test_urls(memory, corpus, name):
    memory.pipe(f"/bucket/data/{name}", FORMATS[name](corpus))
    for source in (f"memory://bucket/data/{name}", "memory://bucket/data", "memory://bucket/*/*.*"):
        assert essence(documents(source, target=50_000)) == corpus
    with temporary_run() as run:
        run.scratch = lambda *names: "/".join(["memory://bucket/.datakit", *names])
        batches = [batch for portion in portions(run, ["memory://bucket"]) for batch in portion.read()]
    assert essence([row for batch in batches for row in batch.to_pylist()]) == corpus


def test_code_at_a_url(memory):
    memory.pipe({"/bucket/r/.gitignore": b"b/", "/bucket/r/a/A.java": b"A", "/bucket/r/b/B.java": b"B"})
    [row] = documents("memory://bucket/r", lang=("java",))
    assert (row["source"], row["content"], row["repository"]) == ("a/A.java", "A", "r")


# A file with a NUL is binary, and one that starts with U+FEFF has a byte order mark. Tables keep both.
TEXTS = st.lists(st.lists(st.sampled_from(PIECES[:-1]) | st.text(), max_size=6).map("".join), min_size=1, max_size=12)


@pytest.mark.parametrize(
    "name",
    [
        "a.parquet",
        "stream.arrow",
        "lines.json",
        "utf-16.jsonl",
        "array.json",
        "objects.json",
        "wrapped.json",
        "a.csv",
        "a.tsv.gz",
    ],
)
@settings(max_examples=15)
@given(texts=TEXTS, chunk=st.integers(1, 9), target=st.integers(1, 300))
def test_any_texts_come_back_wherever_the_chunks_end(tmp_path_factory, name, texts, chunk, target):
    source = saved(tmp_path_factory.getbasetemp(), name, FORMATS[name](records_of(texts)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "CHUNK", chunk)
        patch.setattr(streams, "READ", chunk)
        patch.setattr(streams, "HEAD", 40)
        patch.setattr(scanning, "_RANGE_BYTES", 20 * chunk)
        assert outcomes(source, target=target, quoting="double") == texts


@pytest.mark.parametrize(
    "name",
    [
        "a.parquet",
        "a.feather",
        "stream.arrow",
        "a.jsonl",
        "a.jsonl.gz",
        "a.jsonl.zst",
        "a.jsonl.bz2",
        "a.jsonl.xz",
        "array.json",
        "a.zip",
        "a.tar",
        "a.tgz",
    ],
)
@settings(max_examples=12)
@given(share=st.floats(0.02, 0.98))
def test_a_truncated_file_is_noticed_and_invents_nothing(tmp_path_factory, corpus, name, share):
    records = corpus[:45]
    data = FORMATS[name](records)
    size = int(len(data.rstrip(b"\0") if name == "a.tar" else data) * share)
    rows = documents(saved(tmp_path_factory.getbasetemp(), name, data[:size]))
    *good, last = rows
    if name == "a.jsonl" and b"\n" in data[size - 1 : size + 1]:
        return  # Cut between two lines, it is a whole file.
    assert [row["content"] for row in good] == [record["content"] for record in records[: len(good)]]
    assert last["reason"] == "malformed" and last["detail"].startswith(name)


def test_a_tar_cut_between_members_is_noticed(tmp_path):
    source = saved(tmp_path, "a.tar", tarred(records_of(["a", "b"]))[:1024])
    assert outcomes(source) == ["a", "<malformed>"]


def test_joined_tars_and_repeated_members(tmp_path):
    source = saved(tmp_path, "a.tar", tarred(records_of(["a"])) + tarred(records_of(["b"])))
    assert outcomes(source) == ["a", "b"]


def test_a_damaged_zip_member_costs_only_itself(tmp_path):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        for name in ("A.java", "B.java", "C.java", ".git/config", "__MACOSX/._A.java"):
            archive.writestr(name, f"class {name[0]}")
    source = saved(tmp_path, "repo.zip", sink.getvalue().replace(b"class B", b"class X"))
    assert outcomes(source) == ["class A", "<malformed>", "class C"]
    assert documents(source)[0]["source"] == "repo.zip/A.java"
    assert documents(source)[0]["repository"] == "repo"


def test_a_zip_directory_that_hides_members_is_noticed(tmp_path):
    data = bytearray(FORMATS["a.zip"](records_of(["a", "b", "c"])))
    data[data.index(b"PK\1\2") + 33] = 1  # The first entry's comment grows by 256 bytes.
    assert len(zipfile.ZipFile(io.BytesIO(data)).namelist()) == 1
    assert outcomes(saved(tmp_path, "a.zip", bytes(data))) == ["<malformed>"]


def test_a_damaged_row_group_costs_only_its_rows(tmp_path, corpus):
    data = bytearray(parquet(corpus))
    start = pq.read_metadata(io.BytesIO(data)).row_group(1).column(1).dictionary_page_offset
    data[start : start + 40] = b"\xff" * 40
    texts = [record["content"] for record in corpus]
    assert outcomes(saved(tmp_path, "a.parquet", bytes(data))) == [*texts[:40], *["<malformed>"] * 40, *texts[80:]]


def test_small_row_groups_are_read_together_and_a_damaged_one_alone(tmp_path):
    texts = [f"class A{i} {{}}" for i in range(500)]
    pq.write_table(pa.table({"content": texts}), tmp_path / "a.parquet", row_group_size=1)
    (batch,) = read_batches(tmp_path / "a.parquet")
    assert batch["content"].to_pylist() == texts
    assert batch["source"].to_pylist() == [f"a.parquet:{row}" for row in range(1, 501)]

    data = bytearray((tmp_path / "a.parquet").read_bytes())
    start = pq.read_metadata(io.BytesIO(data)).row_group(7).column(0).dictionary_page_offset
    data[start : start + 20] = b"\xff" * 20
    assert outcomes(saved(tmp_path, "b.parquet", bytes(data))) == [*texts[:7], "<malformed>", *texts[8:]]


@pytest.mark.parametrize("bit", [1, 2])
def test_no_flipped_bit_in_a_parquet_footer_crashes_or_loses_a_row_silently(tmp_path, bit):
    texts = [f"class A{i} {{}}" for i in range(6)]
    pq.write_table(pa.table({"content": texts}), sink := io.BytesIO(), row_group_size=3, store_schema=False)
    data = sink.getvalue()
    for position in range(len(data) - 8 - pq.read_metadata(sink).serialized_size, len(data)):
        damaged = bytearray(data)
        damaged[position] ^= bit
        try:
            found = outcomes(saved(tmp_path, "a.parquet", bytes(damaged)))
        except DatakitError as error:
            assert "a.parquet" in str(error)
        else:
            assert found == texts or "<malformed>" in found, position


def test_only_huge_row_groups_are_spooled(tmp_path):
    texts = [f"{i}" + "x" * (1 << 20) for i in range(40)]
    with pq.ParquetWriter(tmp_path / "a.parquet", pa.schema({"text": pa.string()})) as writer:
        for group in (["first"], texts, ["last"]):
            writer.write_table(pa.table({"text": group}))
    pieces = cut(tmp_path / "a.parquet", 8 << 20)
    assert len(pieces) >= 5 and max(piece.size for piece in pieces) <= 8 << 20
    assert [extent.spool is None for _, extent in pieces[0].contents] == [True, False]
    rows = documents(tmp_path / "a.parquet", target=8 << 20)
    assert [row["content"] for row in rows] == ["first", *texts, "last"]
    assert [row["source"] for row in rows] == [f"a.parquet:{i}" for i in range(1, 43)]


@pytest.mark.slow
def test_over_two_gigabytes_in_one_row_group(tmp_path):
    count, text = 16_500, "x" * (128 << 10)
    repeated = pa.DictionaryArray.from_arrays(pa.array([0] * count, pa.int32()), [text])
    pq.write_table(pa.table({"text": repeated}), tmp_path / "a.parquet", store_schema=False)
    sizes = [batch["content"].nbytes for batch in read_batches(tmp_path)]
    assert sum(sizes) >= count * len(text) > 2**31 and max(sizes) < 6 << 20


def test_small_files_share_a_scan_and_a_part(tmp_path):
    write(tmp_path / "data", {f"{i:02}.jsonl.gz": gzip.compress(lines([{"text": f"{i}"}])) for i in range(30)})
    [portion] = cut(tmp_path / "data")
    assert len({extent.spool for _, extent in portion.contents}) == 1
    assert column("content", tmp_path / "data") == [f"{i}" for i in range(30)]


def test_reading_imports_nothing_slow(tmp_path, corpus):
    write(tmp_path, {"code/A.java": "class A {}"} | {name: FORMATS[name](corpus) for name in list(FORMATS)[::3]})
    script = """if True:
        import sys
        from datakit.runtime.run import temporary_run
        from datakit.sources.corpus import Corpus, ReadingSettings, SourceSettings
        slow = {"pandas", "polars", "datasets", "fsspec", "huggingface_hub", "pyarrow.dataset", "pyarrow.compute"}
        for sources in (sys.argv[1:2], sys.argv[2:]):
            with temporary_run() as run:
                corpus = Corpus(sources, SourceSettings(lang=("java",), keep_secrets=True), ReadingSettings(), run.out)
                for portion in corpus.portions(run):
                    list(portion.read())
            print(sorted(slow & set(sys.modules)))
    """
    command = [sys.executable, "-c", script, "code", *list(FORMATS)[::3]]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == ["[]", "['pyarrow.compute']"]


def test_damaged_offsets_in_an_arrow_file(tmp_path):
    data = arrow(records_of(["aaa", "bbbb", "cc"]), pa.ipc.new_stream)
    offsets = b"".join(offset.to_bytes(4, "little") for offset in (0, 3, 7, 9))
    damaged = data.replace(offsets, offsets.replace(b"\3\0\0\0", b"\3\0\0\x7f"))
    assert outcomes(saved(tmp_path, "a.arrow", damaged)) == ["<malformed>"]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
@pytest.mark.parametrize(("short_rows", "length", "repeats"), [(0, 200_000, 2000), (900, 8_000_000, 50)])
def test_a_repeated_text_is_never_expanded_all_at_once(tmp_path, name, short_rows, length, repeats):
    indices = pa.array([0] * short_rows + [1] * repeats, pa.int32())
    table = pa.table({"text": pa.DictionaryArray.from_arrays(indices, ["short", "x" * length])})
    if name == "a.parquet":
        pq.write_table(table, tmp_path / name, store_schema=False, dictionary_pagesize_limit=1 << 30)
    else:
        with pa.ipc.new_stream(tmp_path / name, table.schema) as writer:
            writer.write_table(table)
    [input] = discover([str(tmp_path)], SourceSettings(), "")
    before = pa.total_allocated_bytes()
    rows = 0
    for found in reader_of(input).scan(input, SourceSettings(), range(input.size)):
        is_batch = isinstance(found, pa.RecordBatch)
        for batch in [found] if is_batch else reader_of(input).read(input, found, SourceSettings()):
            assert pa.total_allocated_bytes() - before < 350e6  # All of it is 400 MB.
            rows += len(batch)
    assert rows == short_rows + repeats


def test_a_new_format_is_one_function_and_one_row(tmp_path, monkeypatch):
    def records(input, settings):
        with streams.open_text(input) as file:
            for line, text in enumerate(file, 1):
                stars, _, text = text.strip().partition(" ")
                yield line, line, {"text": text, "stars": int(stars)}

    monkeypatch.setitem(sys.modules, f"{formats.__name__}.starred", types.SimpleNamespace(records=records))
    monkeypatch.setitem(formats.FORMATS, "starred", formats.SourceFormat("starred", "starred", ".stars"))
    monkeypatch.setitem(formats._BY_EXTENSION, ".stars", "starred")
    monkeypatch.setattr("datakit.sources.corpus.TABLES", formats.TABLES | {"starred"})
    rows = table(saved(tmp_path, "a.stars.gz", gzip.compress(b"1 few\n9 many\n")), where="stars > 5")
    assert [(row["source"], row["content"], row["reason"]) for row in rows] == [
        ("a.stars.gz:1", "few", "where"),
        ("a.stars.gz:2", "many", None),
    ]
