"""Which documents the filters drop, and why. Each filter is a row of FILTERS.

The ideas are those of GitHub Linguist, StarCoder2 and OpenCoder. Each threshold of `strict` was set by reading what it
drops from Prometheus, Redis, Apache Thrift, Django REST framework and the JDK. Two of their rules are left out, since
people write such files: those of under 10 lines, and HTML with little visible text.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from datakit import documents
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import Ragged, from_column, from_texts, to_strings, with_texts
from datakit.filters import file_names, notices, statistics
from datakit.filters.settings import FilterSettings, TokenFilterSettings
from datakit.paths import PathIndex

Details = dict[int, str]  # The rows that fail a filter. Each has a sentence that says what matched, and where.

_VENDORED = "linguist_vendored"
_GENERATED = "linguist_generated"
_EXCERPT_CHARACTERS = 200

_PROSE_LANGUAGES = ("markdown", "restructuredtext", "tex")
_MIXED_LANGUAGES = (None, "text", "jupyter")  # Their long lines may be prose or not.
_LONG_LINE = 80

_MOST_LINES = 100_000
_MOST_DATA_LINES = 512
# In a shorter text, shares of digits or repeats are too noisy to judge by.
_SHORTEST_MEASURED = 300
# Ciphers and color tables that people wrote reach 0.25.
_MOST_DIGITS = 0.4
# Overloads with their documentation (java.util.Arrays) reach 0.75, and Go's table-driven tests 0.8.
_MOST_REPEATED = 0.8
_MOST_REPLACEMENT_CHARACTERS = 0.01

# Encoded data may be half of a short file, or 0.4 of any. A hash function with its test vectors reaches 0.25.
_MOST_ENCODED = 0.5
_MUCH_ENCODED_BYTES = 1024
_MOST_ENCODED_IF_MUCH = 0.4
_FEWEST_DIGITS_IF_ENCODED = 0.05  # Files with fewer digits are not searched. In base64 the share is 0.16.


class FilterInput:
    """The documents that the filters look at. Each measure is taken when a filter first asks for it."""

    def __init__(self, batch: pa.RecordBatch, texts: Ragged, settings: FilterSettings) -> None:
        self.texts = texts
        self.settings = settings
        self.is_kept = documents.is_kept(batch)
        self._batch = batch

    @cached_property
    def counts(self) -> statistics.Statistics:
        return statistics.measure(self.texts)

    @cached_property
    def digit_share(self) -> Array:
        """Of the characters that are not white space."""
        return statistics.count_digits(self.texts) / np.maximum(self.counts.visible, 1)

    @property
    def is_long_enough(self) -> Array:
        return self.counts.characters >= _SHORTEST_MEASURED

    @cached_property
    def paths(self) -> PathIndex:
        return PathIndex(self._batch["path"])

    @cached_property
    def paths_below_source(self) -> PathIndex:
        """The paths without the folder that the user named. There a file's `source` is the end of its `path`."""
        pairs = zip(self._batch["source"].to_pylist(), self._batch["path"].to_pylist(), strict=True)
        paths = [source if path and path.endswith(f"/{source}") else path for source, path in pairs]
        return PathIndex(to_strings(from_texts(path or "" for path in paths)))

    def label(self, column: str, row: int) -> str | None:
        return self._batch[column][row].as_py()

    def with_attribute(self, name: str, value: bool) -> list[int]:
        """The rows for which .gitattributes sets (True) or unsets (False) an attribute."""
        if name not in self._batch.schema.names:
            return []
        return [row for row, said in enumerate(self._batch[name].to_pylist()) if said is value]

    def rows(self, mask: Array) -> list[int]:
        """The rows under the mask that no earlier filter has dropped."""
        return np.flatnonzero(mask & self.is_kept).tolist()

    def failing(self, mask: Array, sentence: str, values: Array | None = None) -> Details:
        """The details of the rows under the mask: the sentence with each one's value, and the start of its text."""
        details = {}
        for row in self.rows(mask):
            start = self.texts.item(row)[: 4 * _EXCERPT_CHARACTERS].tobytes().decode(errors="ignore")
            said = sentence if values is None else sentence.format(values[row])
            details[row] = f"{said} It starts: {start[:_EXCERPT_CHARACTERS]}"
        return details


Test = Callable[[FilterInput], Details]


def _path(patterns: Sequence[str], but_not: Sequence[str] = ()) -> Test:
    """A folder that the user named is wanted, so its own name and those above it do not count against its files."""

    def test(given: FilterInput) -> Details:
        matches = given.paths.matching(*patterns)
        if not matches:
            return {}
        rows = given.paths_below_source.matching(*patterns).keys() - given.paths.matching(*but_not).keys()
        return {row: f"Its path has {part}" for row, part in matches.items() if row in rows}

    return test


def _marked(attribute: str) -> Test:
    detail = f".gitattributes marks it {attribute.replace('_', '-')}."
    return lambda given: dict.fromkeys(given.with_attribute(attribute, True), detail)


def _empty(given: FilterInput) -> Details:
    return dict.fromkeys(given.rows(given.texts.lengths == 0), "")


def _notice(given: FilterInput) -> Details:
    details = {}
    for row, lines in notices.heads(given.texts, given.settings.generated_lines or 0).items():
        number = notices.find_notice(lines, is_prose=given.label("language", row) in _PROSE_LANGUAGES)
        if number is not None:
            details[row] = f"Line {number + 1} says: {lines[number].strip()[:_EXCERPT_CHARACTERS]}"
    return details


def _blank(given: FilterInput) -> Details:
    return dict.fromkeys(given.rows(given.counts.visible == 0), "It holds only white space.")


def _too_few_chars(given: FilterInput) -> Details:
    characters = given.counts.characters
    return given.failing(characters < given.settings.min_chars, "It has {:,} characters.", characters)


def _too_many_chars(given: FilterInput) -> Details:
    characters = given.counts.characters
    return given.failing(characters > given.settings.max_chars, "It has {:,} characters.", characters)


def _long_line(given: FilterInput) -> Details:
    details = {}
    for row in _without_prose(given, statistics.has_longer_line(given.texts, given.settings.max_line_length or 0)):
        lines = re.split("\r\n|\r|\n", given.texts.text(row))
        longest = max(lines, key=len)
        where = f"Line {lines.index(longest) + 1:,} has {len(longest):,} characters"
        details[row] = f"{where}: {longest[:_EXCERPT_CHARACTERS]}"
    return details


def _long_mean_line(given: FilterInput) -> Details:
    mean = given.counts.mean_line
    is_long = np.zeros(len(mean), bool)
    is_long[_without_prose(given, mean > given.settings.max_mean_line_length)] = True
    return given.failing(is_long, "Its lines have {:,.0f} characters on average.", mean)


def _without_prose(given: FilterInput, mask: Array) -> list[int]:
    """Prose has a paragraph on each line, so the limits on line length are not for it."""
    rows = []
    for row in given.rows(mask):
        language = given.label("language", row)
        if language in _PROSE_LANGUAGES:
            continue
        if language in _MIXED_LANGUAGES or (given.label("path", row) or "").endswith(".ipynb"):
            lines = given.texts.item(row).tobytes().splitlines()
            if statistics.is_prose(b"".join(line for line in lines if len(line) > _LONG_LINE) or b" ".join(lines)):
                continue
        rows.append(row)
    return rows


def _low_alphanumeric(given: FilterInput) -> Details:
    """White space is not counted, or the indentation alone would drop nested JSON."""
    share = given.counts.alphanumeric / np.maximum(given.counts.visible, 1)
    return given.failing(share < given.settings.min_alphanumeric, "Letters and digits are {:.0%} of it.", share)


def _too_many_lines(given: FilterInput) -> Details:
    return given.failing(given.counts.lines > _MOST_LINES, "It has {:,} lines.", given.counts.lines)


def _data_file(given: FilterInput) -> Details:
    is_data = np.zeros(given.texts.size, bool)
    is_data[list(_path(file_names.DATA_FORMAT, but_not=file_names.NOT_DATA_FORMAT)(given))] = True
    lines = given.counts.lines
    return given.failing(is_data & (lines > _MOST_DATA_LINES), "It has {:,} lines in a format for data.", lines)


def _encoded_data(given: FilterInput) -> Details:
    is_suspect = given.is_long_enough & (given.digit_share >= _FEWEST_DIGITS_IF_ENCODED)
    encoded = statistics.encoded_bytes(given.texts, is_suspect)
    most = np.where(encoded > _MUCH_ENCODED_BYTES, _MOST_ENCODED_IF_MUCH, _MOST_ENCODED)
    share = encoded / np.maximum(given.texts.lengths, 1)
    return given.failing(share > most, "Base64, hex bytes and escapes are {:.0%} of it.", share)


def _mostly_numbers(given: FilterInput) -> Details:
    share = given.digit_share
    return given.failing(given.is_long_enough & (share > _MOST_DIGITS), "Digits are {:.0%} of it.", share)


def _repetitive(given: FilterInput) -> Details:
    repeats = statistics.repeats_more_than(_MOST_REPEATED, given.texts, given.counts.lines)
    return given.failing(given.is_long_enough & repeats, f"Over {_MOST_REPEATED:.0%} of it repeats earlier lines.")


def _garbled(given: FilterInput) -> Details:
    replacements = np.zeros(given.texts.size, np.int64)
    for row in given.rows(given.is_long_enough & (given.counts.characters < given.texts.lengths)):
        replacements[row] = given.texts.item(row).tobytes().count("\ufffd".encode())
    is_garbled = replacements > _MOST_REPLACEMENT_CHARACTERS * given.counts.characters
    return given.failing(is_garbled, "It has {:,} replacement characters (U+FFFD).", replacements)


class Filter(NamedTuple):
    reason: str
    is_on: Callable[[FilterSettings], object]
    test: Test
    attribute: str | None = None  # A file for which .gitattributes unsets this is not dropped.


def _code(settings: FilterSettings) -> bool:
    return settings.filters in ("code", "strict")


def _strict(settings: FilterSettings) -> bool:
    return settings.filters == "strict"


# A document is counted under the first filter that it fails.
FILTERS = (
    Filter("empty", lambda settings: True, _empty),
    Filter("vendored", _code, _marked(_VENDORED)),
    Filter("vendored", _code, _path(file_names.VENDORED), _VENDORED),
    Filter("vendored", _code, _path(file_names.VENDOR_FOLDER, file_names.OWN_VENDOR_FOLDER), _VENDORED),
    Filter("vendored", _strict, _path(file_names.LIKELY_VENDOR_FOLDER, file_names.OWN_VENDOR_FOLDER), _VENDORED),
    Filter("lock_file", _code, _path(file_names.LOCK_FILE), _GENERATED),
    Filter("minified", _code, _path(file_names.MINIFIED), _GENERATED),
    Filter("generated", _code, _path(file_names.BUNDLE), _GENERATED),
    Filter("generated", _strict, _marked(_GENERATED)),
    Filter("generated", _strict, _path(file_names.GENERATED), _GENERATED),
    Filter("generated", lambda settings: settings.generated_lines, _notice, _GENERATED),
    Filter("blank", lambda settings: settings.min_chars, _blank),
    Filter("too_few_chars", lambda settings: settings.min_chars, _too_few_chars),
    Filter("too_many_chars", lambda settings: settings.max_chars, _too_many_chars),
    Filter("long_line", lambda settings: settings.max_line_length, _long_line),
    Filter("long_mean_line", lambda settings: settings.max_mean_line_length is not None, _long_mean_line),
    Filter("low_alphanumeric", lambda settings: settings.min_alphanumeric, _low_alphanumeric),
    Filter("too_many_lines", _strict, _too_many_lines),
    Filter("data_file", _strict, _data_file),
    Filter("encoded_data", _strict, _encoded_data),
    Filter("mostly_numbers", _strict, _mostly_numbers),
    Filter("repetitive", _strict, _repetitive),
    Filter("garbled", _strict, _garbled),
)


def filter_documents(batch: pa.RecordBatch, settings: FilterSettings, texts: Ragged | None = None) -> pa.RecordBatch:
    """The batch with a reason and a detail on each document that is dropped.

    For chats, `texts` holds what is said in each, and is measured in place of their JSON.
    """
    given = FilterInput(batch, from_column(batch["content"]) if texts is None else texts, settings)
    reasons = {}
    details = {}
    for each in FILTERS:
        failed = each.test(given) if each.is_on(settings) else {}
        spared = set(given.with_attribute(each.attribute, False)) if failed and each.attribute else set()
        for row, detail in failed.items():
            if given.is_kept[row] and row not in spared:
                given.is_kept[row] = False
                reasons[row] = each.reason.encode()
                details[row] = detail.encode()
    batch = documents.with_column(batch, "reason", with_texts(batch["reason"], reasons))
    return documents.with_column(batch, "detail", with_texts(batch["detail"], details))


def token_failures(lengths: Array, settings: TokenFilterSettings) -> Iterator[tuple[str, Array]]:
    if settings.min_tokens is not None:
        yield "too_few_tokens", lengths < settings.min_tokens
    if settings.max_tokens is not None:
        yield "too_many_tokens", lengths > settings.max_tokens
