"""The closing summary of a run, from its manifest."""

from collections.abc import Sequence
from typing import Any

from datakit.errors import printable
from datakit.shards.manifest import DROPPED

# Counts that are worth a line only when they are not zero.
_NOTES = {
    "documents.repaired": "documents had a lone surrogate replaced by U+FFFD",
    "documents.changed_by_tokenizer": "documents have characters that the tokenizer normalizes or lacks",
    "documents.truncated": "documents were truncated",
    "tokens.truncated": "tokens were lost to truncation",
    "examples.cut_between_tokens": "examples were cut between tokens, since other cuts did not fit the row",
    "documents.without_repository": "documents name no repository, so each of their tables counts as one",
    "documents.no_grammar": "documents are in a language with no grammar here, and got character spans",
    "documents.unparsed": "documents do not parse, and got character spans",
    "documents.too_hard_to_parse": "documents are too large or too odd to parse quickly, and got character spans",
    "examples.syntax_fallback": "examples have character spans for want of a syntax node",
}


def summary_lines(manifest: dict[str, Any]) -> list[tuple[str, str]]:
    """Labels and their texts."""
    counts = manifest["counts"]
    documents, dropped = counts["documents"], counts["documents"]["dropped"]
    lines = [
        ("documents", f"{documents['read']:,} read = {documents['kept']:,} kept + {sum(dropped.values()):,} dropped")
    ]
    if dropped:
        reasons = ", ".join(f"{n:,} {reason}" for reason, n in sorted(dropped.items(), key=lambda item: -item[1]))
        lines.append(("dropped", f"{reasons} (listed in {DROPPED})"))
    if manifest["kind"] != "documents":
        lines += _token_lines(manifest)
    if secrets := counts.get("redacted"):
        found, changed = ", ".join(f"{count:,} {kind}" for kind, count in secrets.items()), documents["redacted"]
        lines.append(("redacted", f"{found} in {changed:,} document{'s' * (changed != 1)}"))
    for name, text in _NOTES.items():
        group, _, key = name.partition(".")
        if count := counts.get(group, {}).get(key):
            lines.append(("note", f"{count:,} {text}"))
    rows: dict[str, list[int]] = {}
    for shard in manifest["shards"]:
        rows.setdefault(shard["split"], []).append(shard["rows"])
    unit = {"packed": "rows"}.get(manifest["kind"], manifest["kind"])
    for split, sizes in rows.items():
        lines.append((split, f"{sum(sizes):,} {unit} in {len(sizes):,} shard{'s' * (len(sizes) != 1)}"))
    return lines


def _token_lines(manifest: dict[str, Any]) -> list[tuple[str, str]]:
    counts, tokenizer = manifest["counts"], manifest["tokenizer"]
    examples, tokens = counts["examples"], counts["tokens"]
    made = f"{examples['total']:,}"
    if manifest["formats"]:
        names = ", ".join(format["name"] for format in manifest["formats"])
        made += f", of which {examples.get('infilled', 0):,} infilled ({names})"
    lines = [
        ("examples", made),
        ("tokens", f"{tokens['out']:,} out = {tokens['source']:,} source + {tokens['sentinels']:,} sentinels"),
    ]
    if "trained" in tokens:
        lines.append(("trained", f"{tokens['trained']:,} of the chats' tokens"))
    if "rows" in counts:
        fill = f"{counts['rows']['total']:,} of {manifest['seq_len']:,} tokens, {counts['rows']['fill']:.2%} full"
        lines.append(("rows", f"{fill}; {examples['cut']:,} examples cut"))
    lines.append(("tokenizer", f"{tokenizer['name']}, {tokenizer['vocab_size']:,} ids"))
    if added := tokenizer["added"]:
        lines.append(("added", f"{len(added)} sentinels, saved in tokenizer/: {' '.join(added)}"))
    return [*lines, ("engine", f"{tokenizer['engine']} ({tokenizer['engine_reason']})")]


def summary(folder: str, manifest: dict[str, Any]) -> str:
    return aligned([("output", folder), *summary_lines(manifest)])


def aligned(lines: Sequence[tuple[str, str]]) -> str:
    width = max(len(label) for label, _ in lines)
    return "\n".join(one_line(f"{label:<{width}}  {text}") for label, text in lines)


def one_line(text: str) -> str:
    """A name may hold a line break, and must not start a line of its own."""
    return printable(text).replace("\n", "\\n")
