"""Infill formats, as data.

A *sentinel* is a special token that marks a part of an example. An *order* lists sentinels and the places of
`{prefix}`, `{middle}` and `{suffix}`. A nested list is repeated for each span: in it `{prefix}` is the text before that
span, and `{n}` in a sentinel is the span's number. `{suffix}` is the text after the last span. The end-of-text token
follows every order.
"""

import dataclasses
import itertools
import json
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from datakit.errors import UsageError, suggest
from datakit.settings import read_toml

T = TypeVar("T")
Order = Sequence[str | Sequence[str]]
Gaps = list[list[int]]  # The segments in each gap before, between and after a layout's sentinels.

P = "{prefix}"
M = "{middle}"
S = "{suffix}"
MAX_SPANS = 16
PREFIX, MIDDLE, SUFFIX = range(3)  # The segments of an example with one span.

# A key of the saved tokenizer's config: the --context of its editor examples. Prompts must then have their layout.
EDITOR_CONTEXT = "infill_editor_context"

_MELLUM_VOCAB_SIZE = 98_304  # Mellum has StarCoder's sentinels in another order. StarCoder has half as many tokens.


class RepositoryLayout(NamedTuple):
    """`opening` name `separator` `file` path newline text `separator` `file` path newline text ..."""

    opening: str
    file: str
    separator: str  # Text, not a sentinel.
    path_in_prefix: bool  # Else the path of an infilled file stands before the format's first sentinel.


# By the name of the format that each goes with. They are those of the StarCoder2 paper and of Qwen2.5-Coder.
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
        """Sentinels, and the numbers of segments. Those count through the text, so the odd ones are the spans."""
        items: list[str | int] = []
        for entry in order:
            if isinstance(entry, str):
                items.append(self._resolve(entry, 0, spans))
            else:
                items += [self._resolve(item, span, spans) for span in range(spans) for item in entry]
        return items

    def around_middle(self, order: Order) -> tuple[list[str | int], list[str | int]]:
        """The layout of one span, before and after its middle."""
        layout = self.layout(order, 1)
        return layout[: layout.index(MIDDLE)], layout[layout.index(MIDDLE) + 1 :]

    def _resolve(self, item: str, span: int, spans: int) -> str | int:
        segments = {P: 2 * span, M: 2 * span + 1, S: 2 * spans}
        if item in segments:
            return segments[item]
        return item.replace("{n}", str(self.first_number + span))

    @property
    def sentinels(self) -> list[str]:
        items = [item for order in self.orders for item in self.layout(order, self.max_spans)]
        if self.repo_level:
            repository = REPOSITORY_LAYOUTS[self.name]
            items += [repository.opening, repository.file]
        return list(dict.fromkeys(item for item in items if isinstance(item, str)))

    @property
    def has_three_sentinels(self) -> bool:
        """Whether the prefix, the suffix and then the middle each follow a sentinel, as in a server's request."""
        parts = list(self.psm[1:6:2])
        sentinels = [item for item in self.psm[0:6:2] if isinstance(item, str) and item not in (P, M, S)]
        return len(sentinels) == 3 and parts in ([P, S, M], [S, P, M])

    @property
    def is_suffix_first(self) -> bool:
        layout = self.layout(self.psm, 1)
        return layout.index(SUFFIX) < layout.index(PREFIX)

    def fits(self, vocab: Container[str]) -> bool:
        return all(sentinel in vocab for sentinel in self.sentinels)

    def describe(self) -> dict[str, Any]:
        """JSON values from which `Format(**values)` builds it again."""
        return dict(json.loads(json.dumps(dataclasses.asdict(self))))


def _three_sentinels(name: str, prefix: str, suffix: str, middle: str, *end: str) -> Format:
    return Format(name, psm=(prefix, P, suffix, S, middle, M, *end), spm=(prefix, suffix, S, middle, P, M, *end))


def _suffix_first(name: str, prefix: str, suffix: str, middle: str) -> Format:
    """llama.cpp serves this order with --spm-infill. It is not the SPM order of the others."""
    return Format(name, psm=(suffix, S, prefix, P, middle, M))


# The first whose sentinels a tokenizer has is its default. The orders are those of CodeGen2.5, Megatron-LM's
# `GPTFIMDataset`, Qwen2.5-Coder, CodeGemma, DeepSeek-Coder, Code Llama's `infilling_prompt_tokens`, mistral-common's
# `encode_fim`, InCoder's `example_usage.py` without `extra_sentinel`, and the model cards of Seed-Coder and Mellum.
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
        _suffix_first("seed-coder", "<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>"),
        _suffix_first("mellum", "<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
        _suffix_first("qwen-suffix-first", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    )
}


def all_sentinels() -> set[str]:
    formats = [*FORMATS.values(), *(at_repo_level(FORMATS[name]) for name in REPOSITORY_LAYOUTS)]
    return {sentinel for format in formats for sentinel in format.sentinels}


def default_format(vocab: Collection[str], config: Mapping[str, Any], repo_level: bool = False) -> Format:
    """The format that the tokenizer's config names, as one saved by datakit does; else the first that fits it."""
    preferred = config.get("infill_format", "mellum" if len(vocab) == _MELLUM_VOCAB_SIZE else None)
    candidates = [FORMATS[name] for name in (REPOSITORY_LAYOUTS if repo_level else FORMATS)]
    fitting = [format for format in candidates if format.fits(vocab)]
    chosen = min(fitting or candidates[:1], key=lambda format: format.name != preferred)
    return at_repo_level(chosen) if repo_level else chosen


def servable_format(vocab: Collection[str], config: Mapping[str, Any]) -> Format:
    """A format that completion servers can send.

    A model that already infills in one keeps it. Any other learns the suffix-first order, in which the middle goes on
    from the prefix as in plain text, with the sentinels that its tokenizer has, or else with Qwen's.
    """
    own = default_format(vocab, config)
    if own.has_three_sentinels and own.fits(vocab):
        return own
    suffix_first = [format for format in FORMATS.values() if format.has_three_sentinels and format.is_suffix_first]
    return next((format for format in suffix_first if format.fits(vocab)), FORMATS["qwen-suffix-first"])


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
        return _user_format(name, read_toml(name))
    if name not in FORMATS:
        raise UsageError(f'--format "{name}" is unknown. {suggest(name, FORMATS)} Or name a .toml file.')
    return FORMATS[name]


def split_layout(layout: Sequence[str | int]) -> tuple[tuple[str, ...], Gaps]:
    """A layout's sentinels, and the segments in each gap before, between and after them."""
    sentinels: list[str] = []
    gaps: Gaps = [[]]
    for item in layout:
        if isinstance(item, str):
            sentinels.append(item)
            gaps.append([])
        else:
            gaps[-1].append(item)
    return tuple(sentinels), gaps


def repository_layout(
    format: Format, order: Order, name: T, separator: T, files: Sequence[tuple[T, T]], path: T, segments: Sequence[T]
) -> list[str | list[T]]:
    """A repository example's sentinels, and lists of the texts that are tokenized as one.

    `files` are the earlier files' paths and texts. The last file follows them, as one segment or as prefix, middle and
    suffix. Each path ends with a line feed.
    """
    layout = REPOSITORY_LAYOUTS[format.name]
    items: list[str | list[T]] = [layout.opening, [name, separator]]
    for own_path, text in files:
        items += [layout.file, [own_path, text, separator]]
    items.append(layout.file)
    if len(segments) == 1:
        return [*items, [path, segments[0]]]
    parts = [[segment] for segment in segments]
    if layout.path_in_prefix:
        parts[0].insert(0, path)
    else:
        items.append([path])
    return items + [item if isinstance(item, str) else parts[item] for item in format.layout(order, 1)]


def has_prompt(format: Format) -> bool:
    """Whether the prefix and the suffix both come before the middle."""
    before, _ = format.around_middle(format.psm)
    return PREFIX in before and SUFFIX in before


def stop_sentinels(format: Format) -> list[str]:
    """The sentinel that follows the middle, if the format has one."""
    _, after = format.around_middle(format.psm)
    return [item for item in after[:1] if isinstance(item, str)]


def three_sentinels(format: Format) -> tuple[str, str, str]:
    """Those before the prefix, the suffix and the middle, in a format that `has_three_sentinels`."""
    layout = format.layout(format.psm, 1)
    before = {segment: str(layout[layout.index(segment) - 1]) for segment in (PREFIX, SUFFIX, MIDDLE)}
    return before[PREFIX], before[SUFFIX], before[MIDDLE]


def _user_format(path: str, table: Mapping[str, Any]) -> Format:
    try:
        format = _from_table(table)
        _check_reversible(format)
    except UsageError as problem:
        example = f'psm = ["<pre>", "{P}", "<suf>", "{S}", "<mid>", "{M}"]'
        raise UsageError(f"{path}: {problem} For example: {example}") from None
    return format


def _from_table(table: Mapping[str, Any]) -> Format:
    types = {"name": str, "psm": list, "spm": list, "max_spans": int, "first_number": int}
    for key, value in table.items():
        if key not in types:
            raise UsageError(f'unknown key "{key}". {suggest(key, types)}')
        if type(value) is not types[key]:
            raise UsageError(f"{key} must be of type {types[key].__name__}.")
    if not table.get("psm"):
        raise UsageError("it has no psm order.")
    format = Format(**{"name": "custom", **table})
    if not 1 <= format.max_spans <= MAX_SPANS:
        raise UsageError(f"max_spans must be from 1 to {MAX_SPANS}.")
    for entry in [*format.psm, *format.spm]:
        items = entry if isinstance(entry, list) else [entry]
        if not all(isinstance(item, str) and item for item in items):
            raise UsageError("an order holds texts, and lists of texts.")
    return format


def _check_reversible(format: Format) -> None:
    """Refuse a format from whose examples the text could not be put together again."""
    gaps_by_sentinels: dict[tuple[str, ...], Gaps] = {}
    for order in format.orders:
        for spans in range(1, format.max_spans + 1):
            sentinels, gaps = split_layout(format.layout(order, spans))
            if sorted(segment for gap in gaps for segment in gap) != list(range(2 * spans + 1)):
                raise UsageError(
                    f"an order needs {P}, {M} and {S} once each; for several spans, the first two in lists."
                )
            neighbors = (pair for gap in gaps for pair in itertools.pairwise(gap))
            if not sentinels or any(second != first + 1 for first, second in neighbors):
                raise UsageError("parts that are not neighbors in the text need a sentinel between them.")
            if not _same_text_order(gaps_by_sentinels.setdefault(sentinels, gaps), gaps):
                raise UsageError("psm and spm cannot be told apart by their sentinels.")


def _same_text_order(first: Gaps, second: Gaps) -> bool:
    """Whether two orders with the same sentinels agree on the text wherever an example fits both."""
    shared = [i for i in range(len(first)) if first[i] and second[i]]
    return sorted(shared, key=first.__getitem__) == sorted(shared, key=second.__getitem__)
