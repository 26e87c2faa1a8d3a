"""The texts of a very large Parquet row group whose rows hold lists of files, read page by page.

Writers end a page only between rows, so one page may hold a whole repository. Arrow then keeps three copies of it, and
polars two. This keeps one. The format is described at https://parquet.apache.org/docs/file-format/data-pages/.
"""

import io
import struct
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from datakit.sources import streams
from datakit.sources.inputs import Input

_CODECS = {"UNCOMPRESSED": None, "SNAPPY": "snappy", "GZIP": "gzip", "ZSTD": "zstd", "BROTLI": "brotli"}
_ENCODINGS = {"PLAIN", "RLE", "PLAIN_DICTIONARY", "RLE_DICTIONARY"}
# The numbers of the fields of a page's header, and of the one of its three parts that it has.
_SIZE = 2
_STORED_SIZE = 3
_DATA = 5
_DICTIONARY = 7
_DATA_V2 = 8
_PLAIN = 0
_DAMAGE = (struct.error, LookupError, ValueError, TypeError, StopIteration)


def can_read(chunk: pq.ColumnChunkMetaData) -> bool:
    return chunk.compression in _CODECS and _ENCODINGS.issuperset(chunk.encodings)


def texts(input: Input, chunk: pq.ColumnChunkMetaData, text_level: int, file_level: int) -> Iterator[memoryview]:
    """The text of each file, and an empty one for null.

    A value's *definition level* says how much of it is there: a text at `text_level`, a file with no text from
    `file_level` on, and below that a row with no files.
    """
    codec = _CODECS[chunk.compression]
    dictionary: list[memoryview] = []
    left = chunk.num_values
    with streams.open_stored(input) as file, streams.noticing_damage(*_DAMAGE):
        file.seek(chunk.dictionary_page_offset or chunk.data_page_offset)
        while left > 0:
            header = _thrift_struct(file)
            if _DICTIONARY in header:
                dictionary = list(_plain(_unpacked(file.read(header[_STORED_SIZE]), header[_SIZE], codec)))
                continue
            count, encoding, levels, data = _data_page(file, header, codec)
            values = _plain(data)
            defined = _runs(levels, text_level.bit_length(), count)
            if encoding != _PLAIN and len(data):
                indices = _runs(data[1:], data[0], int((defined == text_level).sum()))
                values = map(dictionary.__getitem__, indices.tolist())
            for level in defined[defined >= file_level].tolist():
                yield next(values) if level == text_level else memoryview(b"")
            left -= count
            del data, values, levels  # Before the next page is read.
        raise EOFError("texts are missing")  # The caller asks for only as many as there are files.


def _data_page(file: IO[bytes], header: dict[int, Any], codec: str | None) -> tuple[int, int, memoryview, memoryview]:
    """The number of values, their encoding, their definition levels and their bytes. Repetition levels come first."""
    if _DATA in header:
        page = _unpacked(file.read(header[_STORED_SIZE]), header[_SIZE], codec)
        start = 8 + struct.unpack_from("<I", page)[0]
        stop = start + struct.unpack_from("<I", page, start - 4)[0]
        return header[_DATA][1], header[_DATA][2], page[start:stop], page[stop:]
    part = header[_DATA_V2]  # Its levels are not compressed.
    file.read(part[6])
    levels = memoryview(file.read(part[5]))
    skipped = part[5] + part[6]
    stored = file.read(header[_STORED_SIZE] - skipped)
    return part[1], part[4], levels, _unpacked(stored, header[_SIZE] - skipped, codec if part.get(7, True) else None)


def _unpacked(stored: bytes, size: int, codec: str | None) -> memoryview:
    return memoryview(pa.decompress(stored, size, codec) if codec and size else stored).cast("B")


def _plain(data: memoryview) -> Iterator[memoryview]:
    """Values that each follow their length."""
    start = 0
    while start < len(data):
        stop = start + 4 + struct.unpack_from("<I", data, start)[0]
        if stop > len(data):
            raise EOFError("a text runs past its page")
        yield data[start + 4 : stop]
        start = stop


def _runs(data: memoryview, width: int, count: int) -> NDArray[np.int64]:
    """Integers of `width` bits, stored in runs: either one that is repeated, or groups of eight that are packed."""
    stream = io.BytesIO(data)
    found = np.zeros(count, np.int64)
    done = 0
    while done < count and width:
        length, is_packed = divmod(_varint(stream), 2)
        if is_packed:
            bits = np.unpackbits(np.frombuffer(stream.read(length * width), np.uint8), bitorder="little")
            length = min(8 * length, count - done)
            found[done : done + length] = bits[: length * width].reshape(length, width) @ (1 << np.arange(width))
        else:
            found[done : done + length] = int.from_bytes(stream.read((width + 7) // 8), "little")
        done += length
    return found


def _varint(stream: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value


def _thrift_struct(stream: IO[bytes]) -> dict[int, Any]:
    """A struct in Thrift's compact protocol, by the numbers of its fields. A page's header has no lists."""
    fields: dict[int, Any] = {}
    number = 0
    while True:
        step, kind = divmod(stream.read(1)[0], 16)
        if not kind:
            return fields
        number = number + step if step else _varint(stream) >> 1
        if kind in (1, 2):
            fields[number] = kind == 1
        elif kind == 8:
            fields[number] = stream.read(_varint(stream))
        elif kind == 12:
            fields[number] = _thrift_struct(stream)
        else:
            fields[number] = _varint(stream) >> 1  # The fields that matter here are never negative.
