"""What a run counts about its chats, and what it says of those that were dropped or kept with something missing."""

from collections import Counter

import pyarrow.parquet as pq

from datakit import storage
from datakit.chats.rendering import Rendered
from datakit.shards.ledger import Ledger
from datakit.shards.manifest import Manifest
from datakit.shards.output import DROPPED
from datakit.wording import counted, one_line

# The reasons for a drop that the summary explains. Each has a way out, unless the drop's own detail gives it.
_DROPS = {
    "lost_by_template": "Give a --chat-template that writes every message, tool call and document.",
    "refused_by_template": "Mend the chats, or give another --chat-template.",
    "unclear_turns": "Give another --chat-template.",
    **dict.fromkeys(("preference_data", "invalid_tool_call", "not_text", "partial_weight", "reserved_character"), ""),
}
_KEPT = {
    "reasoning_left_out": "reasoning that the template leaves out or does not train. Give a --chat-template that "
    "keeps it in every turn.",
    "tools_left_out": "tool definitions that the template leaves out. Describe the tools in the system message, or "
    "give another --chat-template.",
    "without_stop_token": "an answer that no token ends, so it does not teach the model to stop. Give a "
    "--chat-template that ends every answer.",
}


def count_turns(chats: list[Rendered], added_ids: dict[str, int], ledger: Ledger) -> None:
    for stop, count in Counter(stop for chat in chats for stop in chat.stops).items():
        if stop in added_ids:
            ledger.add(f"stop_tokens.{added_ids[stop]}", count)
    ledger.add("chats.without_stop_token", sum("" in chat.stops for chat in chats))
    ledger.add("chats.reasoning_left_out", sum(chat.reasoning_left_out for chat in chats))
    ledger.add("chats.tools_left_out", sum(chat.tools_left_out for chat in chats))


def chat_warnings(manifest: Manifest, out: str) -> list[str]:
    reasons = [reason for reason in manifest.dropped if reason in _DROPS]
    warnings = []
    for reason, first in _first_drops(out, reasons).items():
        dropped = f"{counted(manifest.dropped[reason], 'chat')} dropped as {reason} (see {DROPPED})"
        detail = one_line(first["detail"][:300]).rstrip(".")
        warnings.append(f"{dropped}. The first is {one_line(first['source'])}: {detail}. {_DROPS[reason]}".strip())
    for name, text in _KEPT.items():
        count = manifest.count(f"chats.{name}")
        if count:
            warnings.append(f"{counted(count, 'chat')} kept with {text}")
    return warnings


def _first_drops(out: str, reasons: list[str]) -> dict[str, dict[str, str]]:
    """For each of these reasons, its first row in the output's list of dropped documents."""
    firsts: dict[str, dict[str, str]] = {}
    if not reasons:
        return firsts
    with storage.open_read(storage.join(out, DROPPED)) as file:
        for batch in pq.ParquetFile(file).iter_batches():
            found = batch["reason"].to_pylist()
            for reason in reasons:
                if reason in found and reason not in firsts:
                    firsts[reason] = batch.slice(found.index(reason), 1).to_pylist()[0]
    return firsts
