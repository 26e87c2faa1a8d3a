"""What is said at the end of a run, from its manifest: the warnings, and the summary."""

import logging
from collections.abc import Collection

from datakit.examples.editor.requests import serving_difference
from datakit.examples.formats import Format
from datakit.shards.manifest import Manifest, TokenManifest
from datakit.shards.output import DROPPED
from datakit.wording import aligned, counted

log = logging.getLogger("datakit")

SummaryLine = tuple[str, str]  # A label and its text.

# Counts that are worth a line only when they are not zero. The first part of a name is the thing that it counts.
_NOTES = {
    "documents.repaired": "had an invalid character (a lone surrogate) replaced by U+FFFD",
    "documents.changed_by_tokenizer": "had characters that the tokenizer normalizes or lacks",
    "documents.truncated": "lost text to truncation",
    "tokens.truncated": "got cut off by truncation",
    "examples.cut_between_tokens": "had to be cut between tokens, since other cuts did not fit the row",
    "documents.without_repository": "named no repository, so their whole table counts as one",
    "documents.no_grammar": "got random character spans, because there is no grammar for the language",
    "documents.unparsed": "got random character spans, because of a syntax error",
    "documents.too_hard_to_parse": "got random character spans, because parsing would take too long",
    "examples.syntax_fallback": "got random character spans, because no syntax node fitted",
}
_ROW_NOUNS = {"documents": "document", "examples": "example", "packed": "row"}

_TOO_MANY = 1 / 3  # A run that drops a larger share of its documents warns.
# Dropping these is what the user wants, so they count only if nothing is kept.
_INTENDED = (
    "other_language",
    "excluded",
    "where",
    "binary",
    "vendored",
    "lock_file",
    "exact_duplicate",
    "near_duplicate",
)

_NO_FILTERS = "To keep them, add --filters none."
_NOT_STRICT = "To keep them, use --filters code or none."
_LONGER_ROWS = "Raise --seq-len."

# For each reason to drop a document, what a user can do to keep it. Chats have warnings of their own.
WAYS_OUT = {
    # Reading.
    "malformed": "Fix the records that --on-error skip left out.",
    "binary": "They are not text. Choose the files to read with --lang.",
    "unknown_encoding": "Name their encoding with --fallback-encoding.",
    "too_large": "Raise --max-document-bytes.",
    "other_language": "Check --lang.",
    "lfs_pointer": "Fetch the real files with `git lfs pull`.",
    "unreadable": "The column detail of dropped.parquet gives each cause.",
    "broken_notebook": "No flag keeps these, so fix them in the source.",
    "credentials": "To keep them, add --keep-secrets.",
    "autosaved": "They are editors' backup copies, which no flag keeps.",
    "excluded": "Check --exclude.",
    "where": "Check --where.",
    # Filters.
    "empty": "In a table, check that --column names the text.",
    "blank": "To keep them, add --min-chars 0.",
    "generated": _NO_FILTERS,
    "too_few_chars": "Lower --min-chars.",
    "too_many_chars": "Raise --max-chars.",
    "long_line": "Raise --max-line-length, or add --filters none.",
    "long_mean_line": "Raise --max-mean-line-length, or add --filters none.",
    "low_alphanumeric": "Lower --min-alphanumeric, or add --filters none.",
    "too_few_tokens": "Lower --min-tokens.",
    "too_many_tokens": "Raise --max-tokens.",
    "vendored": _NO_FILTERS,
    "lock_file": _NO_FILTERS,
    "minified": _NO_FILTERS,
    "too_many_lines": _NOT_STRICT,
    "data_file": _NOT_STRICT,
    "encoded_data": _NOT_STRICT,
    "mostly_numbers": _NOT_STRICT,
    "repetitive": _NOT_STRICT,
    "garbled": _NOT_STRICT,
    # Cleaning.
    "exact_duplicate": "To keep them, add --dedup none.",
    "near_duplicate": "To keep them, add --dedup exact.",
    "contaminated": "Check that --decontaminate and --decontaminate-column name only the benchmark's own text.",
    # Making examples.
    "too_long": "Raise --seq-len, or choose another --overflow.",
    "character_too_long": _LONGER_ROWS,
    "path_too_long": _LONGER_ROWS,
    "no_span": _LONGER_ROWS,
    "no_path": "Give the table a column named path, or leave out --repo-level.",
    "untokenizable": "Choose a --tokenizer that has their characters.",
    "no_assistant_token": "Check that the chats have an answer to train on, within --seq-len.",
}


def log_warnings(manifest: Manifest, already_logged: Collection[str]) -> None:
    for message in warnings(manifest):
        if message not in already_logged:
            log.warning("%s", message)


def warnings(manifest: Manifest) -> list[str]:
    dropped_much = drop_warning(manifest)
    return [*manifest.notes, dropped_much] if dropped_much else manifest.notes


def drop_warning(manifest: Manifest) -> str | None:
    """None unless nothing was kept, or over a third of the wanted documents were dropped."""
    kept = manifest.count("documents.kept")
    reasons = {reason: count for reason, count in manifest.dropped.items() if reason not in _INTENDED}
    if not kept and not reasons:
        reasons = manifest.dropped
    dropped = sum(reasons.values())
    total = kept + dropped
    if dropped <= _TOO_MANY * total:
        return None

    reason = next(iter(reasons))
    if kept:
        outcome = f"Dropped {dropped:,} of {counted(total, 'document')} ({dropped / total:.0%})."
    else:
        outcome = "No document was kept, so the output is empty."
    way_out = WAYS_OUT.get(reason, f"{DROPPED} says more about each.")
    return f"{outcome} The main reason is {reason} ({reasons[reason]:,}). {way_out}"


def summary(folder: str, manifest: Manifest) -> str:
    """It leaves out the warnings, which the run has logged."""
    return aligned(summary_lines(folder, manifest))


def summary_lines(folder: str, manifest: Manifest) -> list[SummaryLine]:
    lines = [("output", folder), *_document_lines(manifest)]
    if isinstance(manifest, TokenManifest):
        lines += _token_lines(manifest)
    lines += [("note", note) for note in _notes(manifest)]
    return lines + _split_lines(manifest)


def _document_lines(manifest: Manifest) -> list[SummaryLine]:
    read = manifest.count("documents.read")
    kept = manifest.count("documents.kept")
    dropped = manifest.count("documents.dropped")
    lines = [("documents", f"{read:,} read = {kept:,} kept + {dropped:,} dropped")]
    if dropped:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in manifest.dropped.items())
        lines.append(("dropped", f"{reasons} (listed in {DROPPED})"))
    if manifest.count("credentials.replaced"):
        holders = counted(manifest.count("credentials.documents"), "document")
        replaced = counted(manifest.count("credentials.replaced"), "credential")
        lines.append(("secrets", f"{replaced} replaced in {holders}"))
    if manifest.count("documents.redacted"):
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in manifest.counts.get("redacted", {}).items())
        lines.append(("redacted", f"{kinds} in {counted(manifest.count('documents.redacted'), 'document')}"))
    return lines


def _token_lines(manifest: TokenManifest) -> list[SummaryLine]:
    examples = f"{manifest.count('examples.total'):,}"
    if manifest.formats:
        names = ", ".join(format["name"] for format in manifest.formats)
        examples += f", of which {manifest.count('examples.infilled'):,} infilled ({names})"
    out = manifest.count("tokens.out")
    source = manifest.count("tokens.source")
    sentinels = manifest.count("tokens.sentinels")
    lines = [("examples", examples), ("tokens", f"{out:,} out = {source:,} source + {counted(sentinels, 'sentinel')}")]
    if manifest.draws > 1:
        lines.append(("draws", f"{manifest.draws} copies of train; examples, tokens and rows count all of them"))
    if "trained" in manifest.counts.get("tokens", {}):
        lines.append(("trained", f"{manifest.count('tokens.trained'):,} of those tokens"))
    if manifest.count("coverage.bytes"):
        shown = manifest.count("coverage.shown") / manifest.count("coverage.bytes")
        middles = manifest.count("coverage.middles") / manifest.count("coverage.bytes")
        lines.append(("coverage", f"{shown:.1%} of the kept text is in an example, and {middles:.1%} in a middle"))
    if "with_snippets" in manifest.counts.get("examples", {}):
        lines.append(("snippets", f"in {counted(manifest.count('examples.with_snippets'), 'example')}"))
    if manifest.kind == "packed":
        rows = f"{manifest.count('rows.total'):,} of {manifest.seq_len:,} tokens, {manifest.fill:.2%} full"
        lines.append(("rows", f"{rows}; {counted(manifest.count('examples.cut'), 'example')} cut"))
    tokenizer = manifest.tokenizer
    lines.append(("tokenizer", f"{tokenizer.name}, {tokenizer.vocab_size:,} ids"))
    if tokenizer.added:
        added = counted(len(tokenizer.added), "sentinel")
        lines.append(("added", f"{added}, saved in tokenizer/: {' '.join(tokenizer.added)}"))
    lines.append(("engine", f"{tokenizer.engine} ({tokenizer.engine_reason})"))
    return lines


def _notes(manifest: Manifest) -> list[str]:
    notes = []
    for name, text in _NOTES.items():
        if manifest.count(name):
            noun = name.partition(".")[0].removesuffix("s")
            notes.append(f"{counted(manifest.count(name), noun)} {text}")
    if isinstance(manifest, TokenManifest) and manifest.command == "infill":
        for described in manifest.formats:
            difference = serving_difference(Format(**described))
            if difference:
                notes.append(f"{difference} To train a model for an editor, add --preset editor.")
    return notes


def _split_lines(manifest: Manifest) -> list[SummaryLine]:
    rows: dict[str, list[int]] = {}
    for shard in manifest.shards:
        rows.setdefault(shard.split, []).append(shard.rows)
    noun = _ROW_NOUNS[manifest.kind]
    return [(split, f"{counted(sum(sizes), noun)} in {counted(len(sizes), 'shard')}") for split, sizes in rows.items()]
