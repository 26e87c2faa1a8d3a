"""The closing summary of a run, from its manifest."""

from datakit.infilling.formats import Format
from datakit.infilling.requests import serving_difference
from datakit.inspecting.drops import drop_warning
from datakit.shards.manifest import Manifest, TokenManifest
from datakit.shards.output import DROPPED
from datakit.wording import aligned, counted

Line = tuple[str, str]  # A label and its text.

# Counts that are worth a line only when they are not zero. The first part of a name is the thing that it counts.
_NOTES = {
    "documents.repaired": "had a lone surrogate replaced by U+FFFD",
    "documents.changed_by_tokenizer": "had characters that the tokenizer normalizes or lacks",
    "documents.truncated": "lost text to truncation",
    "tokens.truncated": "fell to truncation",
    "examples.cut_between_tokens": "had to be cut between tokens, since other cuts did not fit the row",
    "documents.without_repository": "named no repository, so each such table counts as one",
    "documents.no_grammar": "got character spans, for want of a grammar for the language",
    "documents.unparsed": "did not parse, and got character spans",
    "documents.too_hard_to_parse": "got character spans, being too large or too odd to parse quickly",
    "examples.syntax_fallback": "got character spans, for want of a syntax node",
}
_ROW_NOUNS = {"documents": "document", "examples": "example", "packed": "row"}


def summary(folder: str, manifest: Manifest) -> str:
    return aligned([("output", folder), *summary_lines(manifest)])


def summary_lines(manifest: Manifest) -> list[Line]:
    lines = _document_lines(manifest)
    if isinstance(manifest, TokenManifest):
        lines += _token_lines(manifest)
        lines += _tokenizer_lines(manifest)
    lines += [("note", note) for note in _notes(manifest)]
    lines += _split_lines(manifest)
    warning = drop_warning(manifest)
    if warning:
        lines.append(("warning", warning))
    return lines


def _document_lines(manifest: Manifest) -> list[Line]:
    read, kept, dropped = (manifest.count(f"documents.{name}") for name in ("read", "kept", "dropped"))
    lines = [("documents", f"{read:,} read = {kept:,} kept + {dropped:,} dropped")]
    if dropped:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in manifest.dropped.items())
        lines.append(("dropped", f"{reasons} (listed in {DROPPED})"))
    if manifest.count("documents.redacted"):
        secrets = ", ".join(f"{count:,} {kind}" for kind, count in manifest.counts.get("redacted", {}).items())
        lines.append(("redacted", f"{secrets} in {counted(manifest.count('documents.redacted'), 'document')}"))
    return lines


def _token_lines(manifest: TokenManifest) -> list[Line]:
    examples = f"{manifest.count('examples.total'):,}"
    if manifest.formats:
        names = ", ".join(format["name"] for format in manifest.formats)
        examples += f", of which {manifest.count('examples.infilled'):,} infilled ({names})"
    out, source, sentinels = (manifest.count(f"tokens.{name}") for name in ("out", "source", "sentinels"))
    lines = [("examples", examples), ("tokens", f"{out:,} out = {source:,} source + {counted(sentinels, 'sentinel')}")]
    if manifest.draws > 1:
        lines.append(("draws", f"{manifest.draws} of train, one for each epoch; examples, tokens and rows count all"))
    if "trained" in manifest.counts.get("tokens", {}):
        lines.append(("trained", f"{manifest.count('tokens.trained'):,} of those tokens"))
    if manifest.count("coverage.bytes"):
        shown, middles = (
            manifest.count(f"coverage.{name}") / manifest.count("coverage.bytes") for name in ("shown", "middles")
        )
        lines.append(("coverage", f"{shown:.1%} of the kept text is in an example, and {middles:.1%} in a middle"))
    if "with_snippets" in manifest.counts.get("examples", {}):
        lines.append(("snippets", f"in {counted(manifest.count('examples.with_snippets'), 'example')}"))
    if manifest.kind == "packed":
        rows = f"{manifest.count('rows.total'):,} of {manifest.seq_len:,} tokens, {manifest.fill:.2%} full"
        lines.append(("rows", f"{rows}; {counted(manifest.count('examples.cut'), 'example')} cut"))
    return lines


def _tokenizer_lines(manifest: TokenManifest) -> list[Line]:
    tokenizer = manifest.tokenizer
    lines = [("tokenizer", f"{tokenizer.name}, {tokenizer.vocab_size:,} ids")]
    if tokenizer.added:
        added = counted(len(tokenizer.added), "sentinel")
        lines.append(("added", f"{added}, saved in tokenizer/: {' '.join(tokenizer.added)}"))
    lines.append(("engine", f"{tokenizer.engine} ({tokenizer.engine_reason})"))
    return lines


def _notes(manifest: Manifest) -> list[str]:
    notes = list(manifest.notes)
    for name, text in _NOTES.items():
        if manifest.count(name):
            noun = name.partition(".")[0].removesuffix("s")
            notes.append(f"{counted(manifest.count(name), noun)} {text}")
    if isinstance(manifest, TokenManifest) and manifest.command == "infill":
        for described in manifest.formats:
            difference = serving_difference(Format(**described))
            if difference:
                notes.append(f"{difference} For a model to use in an editor, take --preset editor.")
    return notes


def _split_lines(manifest: Manifest) -> list[Line]:
    rows: dict[str, list[int]] = {}
    for shard in manifest.shards:
        rows.setdefault(shard.split, []).append(shard.rows)
    noun = _ROW_NOUNS[manifest.kind]
    return [(split, f"{counted(sum(sizes), noun)} in {counted(len(sizes), 'shard')}") for split, sizes in rows.items()]
