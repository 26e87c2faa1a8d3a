"""Infill formats, as data.

An order lists sentinels and the places of `{prefix}`, `{middle}` and `{suffix}`. A nested list is repeated for each
span: in it `{prefix}` is the text before that span, and `{n}` in a sentinel is the span's number. `{suffix}` is the
text after the last span. The end-of-text token follows every order.
"""

import dataclasses
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from datakit.errors import UsageError, suggest
from datakit.settings import read_toml

Order = Sequence[str | Sequence[str]]
P, M, S = "{prefix}", "{middle}", "{suffix}"
MAX_SPANS = 16


class RepositoryLayout(NamedTuple):
    """`opening` name `separator` `file` path newline text `separator` `file` path newline text ..."""

    opening: str
    file: str
    separator: str  # Text, not a sentinel.
    path_in_prefix: bool  # Else the path of an infilled file stands before the format's first sentinel.


# By the name of the format that each goes with.
REPOSITORY_LAYOUTS = {
    "starcoder": RepositoryLayout("<repo_name>", "<file_sep>", "", True),
    "qwen": RepositoryLayout("<|repo_name|>", "<|file_sep|>", "\n", False),
}


@dataclass(frozen=True)
class Format:
    name: str
    psm: Order  # The usual order.
    spm: Order = ()  # The order used at --spm-rate, if the format has a second one.
    max_spans: int = 1
    first_number: int = 1
    repo_level: bool = False  # Its examples are in `REPOSITORY_LAYOUTS[name]`.

    @property
    def orders(self) -> list[Order]:
        return [self.psm, self.spm] if self.spm else [self.psm]

    def layout(self, order: Order, spans: int) -> list[str | int]:
        """Sentinels, and segment numbers. Segments count through the text: even ones are context, odd ones spans."""
        items: list[str | int] = []
        for entry in order:
            group, repeats = ([entry], 1) if isinstance(entry, str) else (entry, spans)
            for span in range(repeats):
                segments = {P: 2 * span, M: 2 * span + 1, S: 2 * spans}
                items += [segments.get(item, item.replace("{n}", str(self.first_number + span))) for item in group]
        return items

    @property
    def sentinels(self) -> list[str]:
        items = [item for order in self.orders for item in self.layout(order, self.max_spans)]
        items += REPOSITORY_LAYOUTS[self.name][:2] if self.repo_level else ()
        return list(dict.fromkeys(item for item in items if isinstance(item, str)))

    def describe(self) -> dict[str, Any]:
        """JSON values from which `Format(**values)` builds it again."""
        orders = {key: [x if isinstance(x, str) else list(x) for x in getattr(self, key)] for key in ("psm", "spm")}
        return dataclasses.asdict(self) | orders


def _three_sentinels(name: str, prefix: str, suffix: str, middle: str, *end: str) -> Format:
    return Format(name, (prefix, P, suffix, S, middle, M, *end), (prefix, suffix, S, middle, P, M, *end))


# The first whose sentinels a tokenizer has is its default.
FORMATS = {
    format.name: format
    for format in (
        Format(
            "codegen",
            ((P, "<mask_{n}>"), S, "<|endoftext|>", "<sep>", ("<mask_{n}>", M, "<eom>")),
            max_spans=MAX_SPANS,
        ),
        _three_sentinels("starcoder", "<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
        _three_sentinels("qwen", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
        _three_sentinels("codegemma", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
        Format("deepseek", ("<｜fim▁begin｜>", P, "<｜fim▁hole｜>", S, "<｜fim▁end｜>", M)),
        _three_sentinels("codellama", "▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"),
        Format("codestral", ("[SUFFIX]", S, "[PREFIX]", P, M)),
        Format(
            "incoder",
            ((P, "<|mask:{n}|>"), S, ("<|mask:{n}|>", M, "<|endofmask|>")),
            max_spans=MAX_SPANS,
            first_number=0,
        ),
    )
}


def all_sentinels() -> set[str]:
    formats = [*FORMATS.values(), *(at_repo_level(FORMATS[name]) for name in REPOSITORY_LAYOUTS)]
    return {sentinel for format in formats for sentinel in format.sentinels}


def default_format(vocab: Container[str], config: Mapping[str, Any], repo_level: bool = False) -> Format:
    """The one that the tokenizer's config names, as those saved by datakit do; else the first that its tokens fit."""
    names = sorted(REPOSITORY_LAYOUTS if repo_level else FORMATS, key=lambda name: name != config.get("infill_format"))
    formats = [FORMATS[name] for name in names]
    chosen = next((each for each in formats if all(sentinel in vocab for sentinel in each.sentinels)), formats[0])
    return at_repo_level(chosen) if repo_level else chosen


def at_repo_level(format: Format) -> Format:
    own = dataclasses.replace(format, repo_level=False)
    if format.name not in REPOSITORY_LAYOUTS or own.describe() != FORMATS[format.name].describe():
        raise UsageError(
            f"The format {format.name} has no layout for repositories. Choose {' or '.join(REPOSITORY_LAYOUTS)}."
        )
    return dataclasses.replace(format, repo_level=True)


def named_format(name: str) -> Format:
    """The format with this name, or the one in this TOML file."""
    if name.lower().endswith(".toml"):
        return _own_format(name, read_toml(name))
    if name not in FORMATS:
        raise UsageError(f'--format "{name}" is unknown. {suggest(name, FORMATS)} Or name a .toml file.')
    return FORMATS[name]


def _own_format(path: str, table: Mapping[str, Any]) -> Format:
    def refuse(problem: str) -> UsageError:
        return UsageError(f'{path}: {problem} For example: psm = ["<pre>", "{P}", "<suf>", "{S}", "<mid>", "{M}"]')

    kinds = {"name": str, "psm": list, "spm": list, "max_spans": int, "first_number": int}
    for key, value in table.items():
        if key not in kinds:
            raise refuse(f'unknown key "{key}". {suggest(key, kinds)}')
        if type(value) is not kinds[key]:
            raise refuse(f"{key} must be of type {kinds[key].__name__}.")
    if not table.get("psm"):
        raise refuse("it has no psm order.")
    format = Format(**{"name": "custom", **table})
    if not 1 <= format.max_spans <= MAX_SPANS:
        raise refuse(f"max_spans must be from 1 to {MAX_SPANS}.")
    readings: dict[tuple[str, ...], list[list[int]]] = {}
    for order in format.orders:
        items = [item for entry in order for item in (entry if isinstance(entry, list) else [entry])]
        if not all(isinstance(item, str) and item for item in items):
            raise refuse("an order holds texts, and lists of texts.")
        for spans in range(1, format.max_spans + 1):
            sentinels, gaps = split_layout(format.layout(order, spans))
            if sorted(segment for gap in gaps for segment in gap) != list(range(2 * spans + 1)):
                raise refuse(f"an order needs {P}, {M} and {S} once each; for several spans, the first two in lists.")
            # Without these two rules, the text could not be put together again.
            if not sentinels or any(gap != list(range(gap[0], gap[0] + len(gap))) for gap in gaps if gap):
                raise refuse("parts that are not neighbours in the text need a sentinel between them.")
            if (other := readings.setdefault(sentinels, gaps)) != gaps and not _told_apart(other, gaps):
                raise refuse("psm and spm cannot be told apart by their sentinels.")
    return format


def split_layout(layout: Sequence[Any]) -> tuple[tuple[str, ...], list[list[int]]]:
    """A layout's sentinels, and the segments in each gap before, between and after them."""
    sentinels: list[str] = []
    gaps: list[list[int]] = [[]]
    for item in layout:
        if isinstance(item, str):
            sentinels.append(item)
            gaps.append([])
        else:
            gaps[-1].append(item)
    return tuple(sentinels), gaps


def _told_apart(first: list[list[int]], second: list[list[int]]) -> bool:
    """Whether two orders with the same sentinels agree on the text wherever an example fits both."""
    shared = [i for i in range(len(first)) if first[i] and second[i]]
    return sorted(shared, key=first.__getitem__) == sorted(shared, key=second.__getitem__)
