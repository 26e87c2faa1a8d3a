"""An input as a stream of bytes or lines, whatever its place, compression and Unicode encoding."""

import codecs
import contextlib
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Generator, Iterable, Iterator
from typing import IO, Any

import pyarrow as pa

from datakit import storage
from datakit.errors import DatakitError
from datakit.sources import hub
from datakit.sources.decoding import LFS_POINTER, marked_encoding
from datakit.sources.inputs import Extent, Input, Survey

CHUNK = 1 << 20
HEAD = 1 << 16  # What is looked at to tell a file's layout.
READ = 1 << 16  # The most that is asked of a decompressor at once, and so lost with it on damage.
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)


class Damaged(Exception):
    """The rest of a file cannot be read. The argument is the cause and the way out."""

    line: int | None = None  # Where the record that it cuts begins, if its reader cannot count that itself.


@contextlib.contextmanager
def noticing_damage(*more: type[Exception]) -> Iterator[None]:
    """Turn what decoders raise on bad bytes into Damaged. A failing disk or network is not that, and passes."""
    try:
        yield
    except Exception as error:
        bad_bytes = (
            EOFError,
            gzip.BadGzipFile,
            zlib.error,
            lzma.LZMAError,
            pa.ArrowInvalid,
            pa.ArrowNotImplementedError,
            UnicodeError,
            *more,
        )
        if isinstance(error, bad_bytes) or (type(error) is OSError and error.errno is None):
            cause = " ".join(str(error).split()).rstrip(".") or "it ends early"
            raise Damaged(f"the file is truncated or damaged here ({cause}). Fetch or make it again.") from None
        raise


def locate(input: Input) -> str:
    return hub.download(input) if input.location.startswith(hub.CACHED) else input.location


def open_stored(input: Input) -> IO[bytes]:
    """The input's own bytes, seekable."""
    try:
        location = locate(input)
        # Some file systems read 50 MB ahead, even for a look at a header.
        file = (
            storage.filesystem(location).open(location, "rb", block_size=8 * CHUNK)
            if storage.is_url(location)
            else storage.open_read(location)
        )
    except (FileNotFoundError, PermissionError) as error:
        raise DatakitError(
            f"{input.location}: {error.strerror or 'not found'}. Make it readable, or leave it out."
        ) from None
    if input.size < 1024:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            file.close()
            raise DatakitError(f"{input.location}: a Git LFS pointer, not the data. Run `git lfs pull` in its clone.")
        file.seek(0)
    return file


def compression_of(file: IO[bytes]) -> str | None:
    match = _MAGIC.match(file.read(10))
    file.seek(0)
    return match.lastgroup if match else None


@contextlib.contextmanager
def open_unpacked(input: Input) -> Iterator[Any]:
    """The input's bytes after any decompression, which goes by its first bytes, since names often lie."""
    with open_stored(input) as file:
        match compression_of(file):
            case "gzip":
                yield gzip.GzipFile(fileobj=file, mode="rb")
            case "xz":
                yield lzma.LZMAFile(file)  # noqa: SIM115
            case "bz2":
                import bz2

                yield bz2.BZ2File(file)
            case "zstd":
                yield io.BufferedReader(pa.CompressedInputStream(file, "zstd"), HEAD)
            case _:
                yield file


def chunks(input: Input) -> Generator[bytes, None, None]:
    """The unpacked bytes. All that precedes any damage comes out before Damaged is raised."""
    with open_unpacked(input) as file, noticing_damage():
        read = getattr(file, "read1", file.read)
        while chunk := read(READ):
            yield chunk


def take(stream: Iterator[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """At least the first `size` bytes where there are that many, and the stream of the rest."""
    head = bytearray()
    try:
        while len(head) < size and (chunk := next(stream, None)) is not None:
            head += chunk
    except Damaged as damage:
        stream = _raising(damage)
    return bytes(head), stream


def _raising(damage: Damaged) -> Iterator[bytes]:
    yield from ()
    raise damage


def text_chunks(input: Input) -> Generator[bytes, None, None]:
    """The unpacked bytes without a byte order mark, and as UTF-8 if they were UTF-16 or UTF-32."""
    head, rest = take(chunks(input), 256)
    encoding, mark = marked_encoding(head)
    if encoding in (None, "utf-8"):
        yield head[mark:]
        yield from rest
        return
    decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")
    with noticing_damage():
        yield decoder.decode(head[mark:]).encode(errors="surrogatepass")
        for chunk in rest:
            yield decoder.decode(chunk).encode(errors="surrogatepass")
        yield decoder.decode(b"", final=True).encode(errors="surrogatepass")


def lines(stream: Iterable[bytes], limit: int) -> Iterator[bytes | None]:
    """Each line with its line feed, or None in place of one over `limit` bytes, which is never held whole."""
    held: list[bytes] = []
    size = 0
    for chunk in stream:
        found = io.BytesIO(chunk).readlines()  # Several times faster than split, on long lines.
        unfinished = found.pop() if found and not chunk.endswith(b"\n") else b""
        if found and size:
            yield b"".join([*held, found[0]]) if size + len(found[0]) <= limit else None
            del found[0]
            held, size = [], 0
        yield from found
        size += len(unfinished)
        if size <= limit:
            held.append(unfinished)
        else:
            held = []
    if size:
        yield b"".join(held) if size <= limit else None


def is_compressed(input: Input) -> bool:
    with open_stored(input) as file:
        return compression_of(file) is not None


def has_plain_lines(input: Input) -> bool:
    """Whether the stored bytes can be cut at any line feed."""
    with open_stored(input) as file:
        return compression_of(file) is None and marked_encoding(file.read(256))[0] in (None, "utf-8")


def line_extents(survey: Survey) -> Iterator[Extent]:
    """Runs of whole lines that cover the lines which start in the survey's range."""
    import numpy as np

    block = min(max(survey.input.size >> 8, HEAD), CHUNK)
    with open_stored(survey.input) as file:
        start = survey.start and _line_end(file, survey.start - 1, survey.stop)
        while start < survey.stop:
            file.seek(start)
            data = file.read(min(block, survey.stop - start) - 1)
            rows = int(np.count_nonzero(np.frombuffer(data, np.uint8) == 10)) + 1
            stop = _line_end(file, start + len(data), survey.input.size)
            if stop <= start:
                raise DatakitError(f"{survey.input.location}: shrank while it was read. Run the command again.")
            yield Extent(start, stop, rows, stop - start)
            start = stop


def _line_end(file: IO[bytes], position: int, stop: int) -> int:
    """The position after the first line feed from `position` on, or `stop`, or the end of the file."""
    file.seek(position)
    while position < stop and (data := file.read(min(HEAD, stop - position))):
        if (found := data.find(b"\n")) >= 0:
            return position + found + 1
        position += len(data)
    return position


def byte_range(input: Input, start: int, stop: int) -> Iterator[bytes]:
    with open_stored(input) as file:
        if start == 0 and file.read(3) == codecs.BOM_UTF8:
            start = 3
        file.seek(start)
        while start < stop:
            if not (chunk := file.read(min(CHUNK, stop - start))):
                raise DatakitError(f"{input.location}: shrank while it was read. Run the command again.")
            start += len(chunk)
            yield chunk


def open_arrow(input: Input, *, mapped: bool = False) -> pa.NativeFile:
    """The unpacked bytes, seekable, for Arrow's readers, which are faster on a file of their own."""
    if is_compressed(input):
        import tempfile

        unpacked = tempfile.TemporaryFile()  # noqa: SIM115
        unpacked.writelines(chunks(input))
        unpacked.seek(0)
        return pa.PythonFile(unpacked, "r")
    file = open_stored(input)
    location = locate(input)
    if storage.is_url(location):
        return pa.PythonFile(file, "r")
    file.close()
    return pa.memory_map(os.fsencode(location)) if mapped else pa.OSFile(os.fsencode(location))
