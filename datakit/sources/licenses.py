"""A document's license: from its table, else from its own SPDX line, else from the nearest license file."""

import bisect
import contextlib
import functools
import os
import re
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import xxhash

from datakit import documents, languages, storage
from datakit.arrays.copying import take_ranges
from datakit.arrays.ragged import Ragged, from_column, from_texts
from datakit.sources.batches import strings
from datakit.sources.inputs import parent

LARGEST_FILE = 256 << 10  # No license is longer.

_FILE_NAME = re.compile(r"(?:(?:un|mit-)?licen[cs]e|copying)(?:[-_.](?!(?:.*\.)?(?:png|jpe?g|gif|svg)$).*)?", re.I)
_PROSE = (None, "text", "markdown", "restructuredtext")
_COPYRIGHT_LINE = re.compile(r"^\W*(?:copyright\W+(?:c\)|\d{4})|c\) \d{4}|all rights reserved).*", re.MULTILINE)
_LOWEST_SCORE = 0.9  # Below it, askalono names the nearest license to a text that is another one.

_HEADER_BYTES = 4096  # An SPDX line counts only this near to the start, and with nothing but comment marks before it.
_SPDX_TAG = b"SPDX-License-Identifier:"
_SPDX_ID = rb"\(*[A-Za-z0-9](?:[\w.+-]*[\w+])?\)*"
_SPDX_LINE = re.compile(
    rb"(?:\xef\xbb\xbf|<\?php|dnl|REM|[^\w\n\"'`]|'[ \t]|\"\"\")*+"
    rb"%s[ \t]*(%s(?: +(?i:AND|OR|WITH) +%s)*)" % (_SPDX_TAG, _SPDX_ID, _SPDX_ID)
)


def is_license_file(name: str) -> bool:
    """LICENSE, COPYING.txt or LICENSE-MIT, but not License.java or license.png."""
    return _FILE_NAME.fullmatch(name) is not None and languages.of_path(name) in _PROSE


def joined(licenses: Iterable[str | None]) -> str | None:
    """One expression for licenses that all apply. None if none is known."""
    terms = set()
    for expression in filter(None, licenses):
        terms.update([expression] if " OR " in expression or "(" in expression else expression.split(" AND "))
    return " AND ".join(f"({term})" if " OR " in term and len(terms) > 1 else term for term in sorted(terms)) or None


def of_text(data: bytes) -> str | None:
    """The SPDX id of a license file."""
    declared = _declared(from_texts([data])).get(0)
    if declared:
        return declared
    words = _COPYRIGHT_LINE.sub("", data.decode(errors="replace").lower()).split()
    # askalono drops a first line that looks like a title, so that must not be all of the text.
    return _identify(" ".join(words[:1]) + "\n" + " ".join(words[1:]))


@functools.lru_cache(maxsize=256)
def _identify(words: str) -> str | None:
    """askalono takes 0.2 s for each text, so its answers are kept on disk. Most licenses differ only in the owner."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    answer_file = os.path.join(cache, "datakit", "licenses", xxhash.xxh3_128_hexdigest(words.encode()))
    with contextlib.suppress(OSError, UnicodeError):
        return storage.read_bytes(answer_file).decode() or None
    import askalono

    found = askalono.identify(words)
    name = found.name if found.score >= _LOWEST_SCORE else ""
    with contextlib.suppress(OSError, storage.StorageError):  # The home folder may be read-only.
        os.makedirs(os.path.dirname(answer_file), exist_ok=True)
        unfinished = f"{answer_file}.{os.getpid()}"
        with open(unfinished, "w") as file:
            file.write(name)
        os.replace(unfinished, answer_file)
    return name or None


def from_folders(batch: pa.RecordBatch, folder_licenses: Mapping[str, str | None]) -> pa.RecordBatch:
    """The batch of an archive's files, each with the license of the nearest folder that has a license file."""
    found = []
    for path in batch["path"].to_pylist():
        folder = parent(path or "")
        while folder and folder not in folder_licenses:
            folder = parent(folder)
        found.append(folder_licenses.get(folder))
    return documents.with_column(batch, "license", strings(found))


def from_spdx_lines(batch: pa.RecordBatch, overrule: bool) -> pa.RecordBatch:
    """The batch with the license that each document declares. It replaces a known one only if it may `overrule`."""
    if not overrule and not batch["license"].null_count:
        return batch
    declared = _declared(from_column(batch["content"]))
    if not declared:
        return batch
    found = batch["license"].to_pylist()
    for row, expression in declared.items():
        if overrule or found[row] is None:
            found[row] = expression
    return documents.with_column(batch, "license", strings(found))


def _declared(texts: Ragged) -> dict[int, str | None]:
    """What its SPDX lines say, for each text that has any."""
    headers = take_ranges(texts.values, texts.offsets[:-1], np.minimum(texts.lengths, _HEADER_BYTES))
    data = headers.values.tobytes()
    offsets = headers.offsets.tolist()
    declared: dict[int, list[str]] = {}
    place = data.find(_SPDX_TAG)
    while place >= 0:
        row = bisect.bisect(offsets, place) - 1
        line_start = max(data.rfind(b"\n", offsets[row], place) + 1, offsets[row])
        line = _SPDX_LINE.match(data, line_start, offsets[row + 1])
        if line:
            declared.setdefault(row, []).append(_expression(line[1]))
        place = data.find(_SPDX_TAG, place + 1)
    return {row: own[0] if len(set(own)) == 1 else joined(own) for row, own in declared.items()}


def _expression(written: bytes) -> str:
    """The licenses of an SPDX line, with its operators in capitals and no brackets around them all."""
    text = " ".join(word.upper() if word in ("and", "or", "with") else word for word in written.decode().split())
    return text.strip("()") if "(" not in text[1:] and ")" not in text[:-1] else text
