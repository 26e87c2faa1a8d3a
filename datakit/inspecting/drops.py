"""The warnings at the end of a run: its notes, and that it kept nothing or dropped much, with the way to keep more."""

import logging
from collections.abc import Collection

from datakit.shards.manifest import Manifest
from datakit.shards.output import DROPPED
from datakit.wording import counted

log = logging.getLogger("datakit")

_TOO_MANY = 1 / 3
_NOT_ASKED_FOR = "other_language"  # Rows that --lang did not select were never meant to be kept.
_DUPLICATES = ("exact_duplicate", "near_duplicate")

_NOT_STRICT = "To keep such files, use --filters code or none."
_OTHER_TEMPLATE = "Choose a --chat-template that can write these chats."
_MEND = "No flag keeps these, so mend them in the source."
_LONGER_ROWS = "Raise --seq-len."

WAYS_OUT = {
    # Reading.
    "malformed": "Mend the records that --on-error skip passed over.",
    "binary": "They are not text. Choose the files to read with --lang.",
    "unknown_encoding": "Name their encoding with --fallback-encoding.",
    "too_large": "Raise --max-document-bytes.",
    "other_language": "Check --lang.",
    "lfs_pointer": "Fetch the real files with `git lfs pull`.",
    "unreadable": "Check the files' permissions and links.",
    "broken_notebook": _MEND,
    "excluded": "Check --exclude.",
    "where": "Check --where.",
    # Filters.
    "empty": "Check that --column names the text.",
    "blank": "To keep them, add --min-chars 0.",
    "generated": "To keep them, add --filters none.",
    "too_few_chars": "Lower --min-chars.",
    "too_many_chars": "Raise --max-chars.",
    "long_line": "Raise --max-line-length, or add --filters none.",
    "long_mean_line": "Raise --max-mean-line-length, or add --filters none.",
    "low_alphanumeric": "Lower --min-alphanumeric, or add --filters none.",
    "too_few_tokens": "Lower --min-tokens.",
    "too_many_tokens": "Raise --max-tokens.",
    "vendored": _NOT_STRICT,
    "env_file": _NOT_STRICT,
    "lock_file": _NOT_STRICT,
    "minified": _NOT_STRICT,
    "too_many_lines": _NOT_STRICT,
    "data_file": _NOT_STRICT,
    "encoded_data": _NOT_STRICT,
    "mostly_numbers": _NOT_STRICT,
    "repetitive": _NOT_STRICT,
    "garbled": _NOT_STRICT,
    # Cleaning.
    "exact_duplicate": "Removing copies is what `clean` is for; --dedup none keeps them.",
    "near_duplicate": "Removing near copies is what `clean` is for; --dedup exact keeps them.",
    "contaminated": "Check that --decontaminate and --decontaminate-column name only the benchmark's own text.",
    # Making examples.
    "too_long": "Raise --seq-len, or choose another --overflow.",
    "character_too_long": _LONGER_ROWS,
    "path_too_long": _LONGER_ROWS,
    "no_span": _LONGER_ROWS,
    "no_path": "Give the table a column named path, or leave out --repo-level.",
    "untokenizable": "Choose a --tokenizer that has their characters.",
    # Chats.
    "no_assistant_token": "Check that the chats have an answer to train on, within --seq-len.",
    "refused_by_template": _OTHER_TEMPLATE,
    "lost_by_template": _OTHER_TEMPLATE,
    "unclear_turns": _OTHER_TEMPLATE,
    "preference_data": "To train on the chosen answers, add --column chosen.",
    "not_text": _MEND,
    "invalid_tool_call": _MEND,
    "partial_weight": _MEND,
    "reserved_character": _MEND,
}


def drop_warning(manifest: Manifest) -> str | None:
    """None unless nothing was kept, or over a third of the documents were dropped."""
    kept = manifest.count("documents.kept")
    reasons = manifest.dropped
    if kept:
        reasons.pop(_NOT_ASKED_FOR, None)
    dropped = sum(reasons.values())
    total = kept + dropped
    if dropped <= _TOO_MANY * total:
        return None

    reason = max(reasons, key=lambda name: (name != _NOT_ASKED_FOR, reasons[name]))
    if not kept:
        outcome = "No document was kept, so the output is empty."
    else:
        verb = "Removed" if reason in _DUPLICATES else "Dropped"
        outcome = f"{verb} {dropped:,} of {counted(total, 'document')} ({dropped / total:.0%})."
    way_out = WAYS_OUT.get(reason, f"{DROPPED} says more about each.")
    return f"{outcome} The main reason is {reason} ({reasons[reason]:,}). {way_out}"


def log_warnings(manifest: Manifest, already_logged: Collection[str]) -> None:
    """For the end of a run, so that a Python caller, who sees no summary, hears them too."""
    for message in (*manifest.notes, drop_warning(manifest)):
        if message and message not in already_logged:
            log.warning("%s", message)
