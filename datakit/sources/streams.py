"""An input as bytes, lines or text, whatever its place, compression and encoding.

No 8-bit encoding is guessed, because a wrong guess would not show.
"""

import codecs
import contextlib
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa

from datakit import storage
from datakit.errors import DatakitError
from datakit.sources import hub
from datakit.sources.formats import NumberedRecord
from datakit.sources.inputs import BadDocument, Damaged, Extent, Input
from datakit.wording import first_line

CHUNK = 1 << 20
HEAD = 1 << 16  # What is looked at to tell a file's layout.
READ = 1 << 16  # The most that is asked of a decompressor at once, and so lost with it on damage.

BINARY = "binary"
UNKNOWN_ENCODING = "unknown_encoding"
FALLBACK_HINT = "Name its encoding with --fallback-encoding."
LFS_POINTER = b"version https://git-lfs.github.com/spec/"
LFS_POINTER_LIMIT = 1024
UTF_8 = ("utf-8", "utf-8-sig")

# xopen's own look at a file misses what pzstd writes, and importing it for plain files too would cost 50 ms.
_COMPRESSION = re.compile(
    rb"(?P<gz>\x1f\x8b)|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zst>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)
_BAD_BYTES = (EOFError, UnicodeError, pa.ArrowInvalid, pa.ArrowNotImplementedError)
# By name, since which decompressors xopen uses depends on the machine. zlib's is called just "error".
_DECOMPRESSORS_ERRORS = ("BadGzipFile", "IsalError", "LZMAError", "ZstdError", "error")

_CERTAIN = 0.95  # chardet's confidence in a byte order mark, a declaration or UTF-16. Its guesses stay below this.
_CONTROLS = re.compile(r"[\x01-\x08\x0e-\x19\x1c-\x1f]")
# chardet reads the declarations of Python, XML, HTML and CSS, but not those of Emacs and Vim in other comments.
_MODE_LINE = re.compile(rb"(?:.*\n)??[ \t]*(?:#|//|/\*|--|;|%|<!--|\.\.).*?coding[:=][ \t]*([-\w.]+)")


class _StoreFile(io.RawIOBase):
    """A file at a URL. Whatever fails in a read is the store's fault, though some raise what a decompressor would."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._position = 0  # The files of memory:// share theirs.
        with self._blaming_the_store():
            # Some file systems read 50 MB ahead, even for a look at a header.
            self._file = storage.filesystem(url).open(url, "rb", block_size=8 * CHUNK)

    @contextlib.contextmanager
    def _blaming_the_store(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise storage.explain(self._url, error) from None

    def readinto(self, buffer: Any) -> int:
        with self._blaming_the_store():
            self._file.seek(self._position)
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        starts = {os.SEEK_SET: 0, os.SEEK_CUR: self._position}
        self._position = max(offset + starts.get(whence, self._file.size or 0), 0)
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


@contextlib.contextmanager
def noticing_damage(*more: type[Exception]) -> Iterator[None]:
    """Turn what decoders raise on bad bytes into Damaged. A disk's error has a number, and passes."""
    try:
        yield
    except Exception as error:
        is_from_decoder = type(error) is OSError and error.errno is None
        if is_from_decoder or isinstance(error, _BAD_BYTES + more) or type(error).__name__ in _DECOMPRESSORS_ERRORS:
            raise Damaged.because(first_line(error) if str(error) else "it ends early") from None
        raise


def open_location(location: str) -> Any:
    """A file's own bytes, seekable and with `peek`."""
    location = hub.fetched(location)
    return io.BufferedReader(_StoreFile(location)) if storage.is_url(location) else storage.open_read(location)


def open_stored(input: Input) -> Any:
    """As `open_location`, for a file without which the run cannot go on."""
    try:
        file = open_location(input.location)
    except (FileNotFoundError, PermissionError) as error:
        raise DatakitError(f"{input.location}: {error.strerror}. Make it readable, or leave it out.") from None
    if input.size < LFS_POINTER_LIMIT and file.peek().startswith(LFS_POINTER):
        file.close()
        raise DatakitError(f"{input.location}: a Git LFS pointer, not the data. Run `git lfs pull` in its clone.")
    return file


def is_compressed(input: Input) -> bool:
    """It goes by the first bytes, since names often lie."""
    with open_stored(input) as file:
        return _COMPRESSION.match(file.peek()) is not None


@contextlib.contextmanager
def open_unpacked(input: Input) -> Iterator[Any]:
    with open_stored(input) as file, noticing_damage():
        compression: Any = _COMPRESSION.match(file.peek())
        if compression:
            from xopen import xopen

            yield xopen(file, "rb", format=compression.lastgroup, threads=0)
        else:
            yield file


def open_arrow(input: Input, *, mapped: bool = False) -> pa.NativeFile:
    """The unpacked bytes, seekable, for Arrow's readers, which are faster on a file of their own."""
    if is_compressed(input):
        import shutil
        import tempfile

        unpacked = tempfile.TemporaryFile()  # noqa: SIM115
        with open_unpacked(input) as file:
            shutil.copyfileobj(file, unpacked)
        unpacked.seek(0)
        return pa.PythonFile(unpacked, "r")
    location = hub.fetched(input.location)
    if storage.is_url(location):
        return pa.PythonFile(open_stored(input), "r")
    return pa.memory_map(os.fsencode(location)) if mapped else pa.OSFile(os.fsencode(location))


@contextlib.contextmanager
def open_text(input: Input) -> Iterator[io.TextIOWrapper]:
    """The text with its own line ends. Encoding it as UTF-8 with the file's `errors` gives back any bad bytes."""
    with open_unpacked(input) as file:
        encoding = unicode_form(file.peek(256)[:256])
        yield io.TextIOWrapper(file, encoding, "surrogateescape" if encoding in UTF_8 else "surrogatepass", newline="")


def chunks(input: Input) -> Iterator[bytes]:
    """The unpacked bytes without a byte order mark, and as UTF-8 if they were UTF-16 or UTF-32."""
    with open_text(input) as text:
        file: Any = text.buffer
        if text.encoding == "utf-8-sig":
            file.read(len(codecs.BOM_UTF8))
        if text.encoding in UTF_8:
            yield from iter(lambda: file.read1(READ), b"")
        else:
            yield from iter(lambda: text.read(READ).encode(errors="surrogatepass"), b"")


def head(input: Input) -> bytes:
    """The start of the text. Damage is left for the reader to report."""
    taken = b""
    with contextlib.suppress(Damaged):
        for chunk in chunks(input):
            taken += chunk
            if len(taken) >= HEAD:
                break
    return taken[:HEAD]


def lines(stream: Iterable[bytes], lines_before: int, limit: int) -> Iterator[NumberedRecord]:
    """The lines as records of bytes, with their line feeds. One over `limit` is never held whole, and is None."""
    number = lines_before + 1
    held = bytearray()
    try:
        for chunk in stream:
            found: list[Any] = io.BytesIO(chunk).readlines()  # Several times faster than `split`, on long lines.
            unfinished = found.pop() if found and not chunk.endswith(b"\n") else b""
            if found and held:
                held += found[0]
                found[0] = held if len(held) <= limit else None
                held = bytearray()
            yield from zip(itertools.count(number), itertools.count(number), found)
            number += len(found)
            if len(held) <= limit:
                held += unfinished
    except Damaged as damage:
        damage.line = number
        raise
    if held:
        yield number, number, held if len(held) <= limit else None


def can_cut_at_lines(input: Input) -> bool:
    with open_stored(input) as file:
        start = file.read(256)
    return not _COMPRESSION.match(start) and unicode_form(start) in UTF_8


def line_extents(input: Input, byte_range: range) -> Iterator[Extent]:
    """Runs of whole lines, which cover the lines that start in the range. Their rows count from its start."""
    block = min(max(input.size // 256, HEAD), CHUNK)
    rows_before = 0
    with open_stored(input) as file:
        start = _line_end(file, byte_range.start - 1, byte_range.stop) if byte_range.start else 0
        while start < byte_range.stop:
            file.seek(start)
            data = file.read(min(block, byte_range.stop - start) - 1)
            rows = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))) + 1
            end = _line_end(file, start + len(data), input.size)
            if end <= start:
                raise Damaged.because("it ends early")
            yield Extent(start, end, rows, end - start, rows_before)
            rows_before += rows
            start = end


def _line_end(file: IO[bytes], position: int, stop: int) -> int:
    """The position after the first line feed from `position` on, or `stop`, or the end of the file."""
    file.seek(position)
    while position < stop:
        data = file.readline(min(HEAD, stop - position))
        position += len(data)
        if not data or data.endswith(b"\n"):
            break
    return position


def extent_chunks(input: Input, extent: Extent) -> Iterator[bytes]:
    """The bytes of one of `line_extents`."""
    with open_stored(input) as file:
        has_mark = extent.start == 0 and file.peek().startswith(codecs.BOM_UTF8)
        file.seek(len(codecs.BOM_UTF8) if has_mark else extent.start)
        while file.tell() < extent.stop:
            chunk = file.read(min(CHUNK, extent.stop - file.tell()))
            if not chunk:
                raise Damaged.because("it ends early")
            yield chunk


def _detect(head: bytes) -> str:
    import chardet

    found = chardet.detect(head)
    return (found["encoding"] or "") if found["confidence"] >= _CERTAIN else ""


def unicode_form(data: bytes) -> str:
    """The Unicode encoding that a file's first bytes show: by their byte order mark, or by the zeros of UTF-16."""
    marked = json.detect_encoding(data)
    if marked in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
    start = data[:256]
    # Three zeros in a row are in no UTF-16 text. That spares most binary files chardet's 0.1 s of loading.
    found = _detect(start) if b"\0" in start and b"\0\0\0" not in data else ""
    if not found.startswith("utf-16"):
        return "utf-8"
    text = start.decode(found, "replace")  # chardet takes any table of small numbers for UTF-16.
    return found if 2 * sum(map(str.isascii, text)) > len(text) and not _CONTROLS.search(text) else "utf-8"


def declared_encoding(data: bytes) -> str | None:
    start = data[:1024]
    if not re.search(rb"(?i)coding|charset", start):
        return None
    mode_line = _MODE_LINE.match(start)
    name = re.sub("-(unix|dos|mac)$", "", mode_line[1].decode()) if mode_line else _detect(start)
    try:
        # The declaration was read as ASCII, so it cannot be true of an encoding that spells ASCII otherwise.
        return name if b"coding\\u".decode(name) == "coding\\u" and codecs.lookup(name).name != "ascii" else None
    except (LookupError, ValueError):
        return None


def encode(text: str) -> tuple[bytes, bool]:
    """UTF-8, and whether a lone surrogate had to become U+FFFD."""
    try:
        return text.encode(), False
    except UnicodeEncodeError:
        paired = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
        return paired.encode(), paired.count("\ufffd") > text.count("\ufffd")


def decode_record(data: bytes, fallback: str | None, reason: str = UNKNOWN_ENCODING) -> str:
    """UTF-8, or else the user's --fallback-encoding. The text may hold surrogates. Raises BadDocument."""
    for encoding in filter(None, ("utf-8", fallback)):
        with contextlib.suppress(UnicodeError):
            return data.decode(encoding, "surrogatepass")
    raise BadDocument(f"the text is not UTF-8. {FALLBACK_HINT}", reason)


def decode_file(data: bytes, fallback: str | None) -> tuple[bytes, bool]:
    """A whole file as UTF-8 without a byte order mark, and whether it was repaired. Raises BadDocument."""
    if data.isascii() and b"\0" not in data:
        return data, False
    encoding = unicode_form(data)
    if encoding in UTF_8 and b"\0" in data:
        raise BadDocument(None, BINARY)
    try:
        text = data.decode(encoding, "surrogatepass")
    except UnicodeDecodeError as error:
        if encoding not in UTF_8:
            raise BadDocument(f"Starts as {encoding}, but is not: {error}.", UNKNOWN_ENCODING) from None
        text = _decode_8_bit(error.object, error.start, fallback)
    if "\0" in text:
        raise BadDocument(None, BINARY)
    return encode(text)


def _decode_8_bit(data: bytes, first_bad_byte: int, fallback: str | None) -> str:
    start = data[:4096].decode("latin-1")
    if fallback and len(_CONTROLS.findall(start)) > max(2, len(start) // 32):
        raise BadDocument(None, BINARY)  # An 8-bit encoding would accept any bytes.
    for encoding in filter(None, (declared_encoding(data), fallback)):
        with contextlib.suppress(UnicodeError):
            return data.decode(encoding)
    line = data.count(b"\n", 0, first_bad_byte) + 1
    nor = f", and the file is not {fallback}" if fallback else ""
    detail = f"Byte 0x{data[first_bad_byte]:02x} on line {line} is not UTF-8{nor}. {FALLBACK_HINT}"
    raise BadDocument(detail, UNKNOWN_ENCODING)
