"""Which documents the filters drop. A document that fails several is counted under the first."""

from collections.abc import Iterator

import pyarrow as pa

from datakit import documents
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import Ragged, from_column, from_texts, to_arrow, to_strings
from datakit.filters import strict
from datakit.filters.notices import has_notice
from datakit.filters.settings import FilterSettings, TokenFilterSettings
from datakit.filters.subjects import Subjects

Failures = Iterator[tuple[str, Array]]  # Each reason, with the documents that it applies to.


def filter_documents(batch: pa.RecordBatch, settings: FilterSettings) -> pa.RecordBatch:
    """The batch, with a reason on each document that is dropped."""
    for reason, mask in _failures(Subjects(from_column(batch["content"]), batch), settings):
        batch = documents.drop(batch, mask, reason)
        if reason == strict.ENV_FILE and mask.any():
            batch = _without_excerpts(batch, mask)
    return batch


def _without_excerpts(batch: pa.RecordBatch, mask: Array) -> pa.RecordBatch:
    """The list of dropped documents quotes the start of each one that has no detail."""
    import pyarrow.compute as pc

    detail = to_strings(from_texts(["Not quoted, since it may hold secrets."]))[0]
    details = pc.if_else(to_arrow(mask), detail, batch["detail"])
    return documents.with_column(batch, "detail", details)


def text_failures(texts: Ragged, settings: FilterSettings) -> Failures:
    """For texts that are no files, such as what is said in chats."""
    return _failures(Subjects(texts), settings)


def _failures(subjects: Subjects, settings: FilterSettings) -> Failures:
    yield "empty", subjects.texts.lengths == 0
    if settings.is_strict:
        yield from ((rule.reason, rule.failures(subjects)) for rule in strict.ORIGIN_RULES)
    if settings.generated_lines:
        is_generated = has_notice(subjects.texts, settings.generated_lines)
        if settings.is_strict:
            is_generated &= ~subjects.attribute_is(strict.GENERATED, False)
        yield "generated", is_generated
    yield from _threshold_failures(subjects, settings)
    if settings.is_strict:
        yield from ((rule.reason, rule.failures(subjects)) for rule in strict.CONTENT_RULES)


def _threshold_failures(subjects: Subjects, settings: FilterSettings) -> Failures:
    if settings.min_chars:
        yield "blank", subjects.statistics.visible == 0
        yield "too_few_chars", subjects.statistics.characters < settings.min_chars
    if settings.max_chars is not None:
        yield "too_many_chars", subjects.statistics.characters > settings.max_chars
    if settings.max_line_length is not None:
        yield "long_line", subjects.statistics.longest_line > settings.max_line_length
    if settings.max_mean_line_length is not None:
        yield "long_mean_line", subjects.statistics.mean_line > settings.max_mean_line_length
    if settings.min_alphanumeric is not None:
        share = subjects.statistics.share(subjects.statistics.alphanumeric)
        yield "low_alphanumeric", share < settings.min_alphanumeric


def token_failures(lengths: Array, settings: TokenFilterSettings) -> Failures:
    if settings.min_tokens is not None:
        yield "too_few_tokens", lengths < settings.min_tokens
    if settings.max_tokens is not None:
        yield "too_many_tokens", lengths > settings.max_tokens
