"""Bytes as people save them, turned into valid UTF-8."""

import codecs
import re

BINARY = "binary"
UNKNOWN_ENCODING = "unknown_encoding"
FALLBACK_HINT = "Name its encoding with --fallback-encoding."
LFS_POINTER = b"version https://git-lfs.github.com/spec/"

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_DECLARATIONS = (
    # Python, Ruby, Emacs and Vim: a comment in the first two lines.
    rb"\A(?:[^\n]*\n)??[ \t]*(?:#|//|/\*|--|;|%|<!--|\.\.)[^\n]*?coding[:=][ \t]*([-\w.]+)",
    rb"""\A\s*<\?xml[^>]*?encoding\s*=\s*["']([-\w.]+)""",
    rb"""(?i)<meta[^>]*?charset\s*=\s*["']?([-\w.]+)""",
    rb"""\A@charset\s+["']([-\w.]+)""",
)
_CONTROLS = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")


class Undecodable(Exception):
    """Its arguments are the reason to drop the document, and the detail."""


def marked_encoding(head: bytes) -> tuple[str | None, int]:
    """The Unicode encoding that a file's first bytes show, if any, and the length of its byte order mark."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding, len(mark)
    if b"\0" in head[:256]:
        # UTF-16 without a mark: mostly ASCII, so every other byte is zero, and no character is a control.
        for encoding, high, low in (
            ("utf-16-le", head[1:256:2], head[:256:2]),
            ("utf-16-be", head[:256:2], head[1:256:2]),
        ):
            plain = bytes(byte for byte, above in zip(low, high, strict=False) if not above)
            if sum(byte < 0x80 for byte in plain) >= max(4, 0.6 * len(high)) and not _CONTROLS.search(plain):
                return encoding, 0
    return None, 0


def encode(text: str) -> tuple[bytes, bool]:
    """UTF-8, and whether a lone surrogate had to become U+FFFD."""
    try:
        return text.encode(), False
    except UnicodeEncodeError:
        paired = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
        return paired.encode(), paired.count("\ufffd") > text.count("\ufffd")


def decode_record(data: bytes, fallback: str | None) -> str:
    """The text of one record, which may hold surrogates. Raises UnicodeError."""
    try:
        return data.decode("utf-8", "surrogatepass")
    except UnicodeError:
        if fallback is None:
            raise
        return data.decode(fallback)


def declared_encoding(head: bytes) -> str | None:
    for pattern in _DECLARATIONS:
        if match := re.search(pattern, head[:1024]):
            name = re.sub("-(unix|dos|mac)$", "", match[1].decode())
            try:
                # The declaration was read as ASCII, so it cannot be true of an encoding that spells ASCII otherwise.
                if b"coding\\u".decode(name) == "coding\\u":
                    return name
            except (LookupError, ValueError):
                pass
    return None


def decode_file(data: bytes, fallback: str | None) -> tuple[bytes, bool]:
    """A whole file as UTF-8 without a byte order mark, and whether it was repaired. Raises Undecodable."""
    if data.isascii() and b"\0" not in data:
        return data, False
    encoding, mark = marked_encoding(data)
    data = data[mark:]
    if encoding not in (None, "utf-8"):
        try:
            text = data.decode(encoding, "surrogatepass")
        except UnicodeError as error:
            if mark:
                raise Undecodable(UNKNOWN_ENCODING, f"Starts as {encoding}, but is not: {error}.") from None
            raise Undecodable(BINARY, None) from None
        if "\0" in text:
            raise Undecodable(BINARY, None)
        return encode(text)
    if b"\0" in data:
        raise Undecodable(BINARY, None)
    try:
        data.decode()
        return data, False
    except UnicodeDecodeError as error:
        position = error.start
    for encoding in filter(None, (declared_encoding(data), "utf-8", fallback)):
        if encoding == fallback and len(_CONTROLS.findall(data, 0, 4096)) > max(2, min(len(data), 4096) // 32):
            raise Undecodable(BINARY, None)
        try:
            return encode(data.decode(encoding, "surrogatepass"))
        except UnicodeError:
            pass
    line = data.count(b"\n", 0, position) + 1
    nor = f", and the file is not {fallback}" if fallback else ""
    raise Undecodable(
        UNKNOWN_ENCODING, f"Byte 0x{data[position]:02x} on line {line} is not UTF-8{nor}. {FALLBACK_HINT}"
    )
