"""What surrounds a run on chats: choosing and trying its template first, and then its counts and warnings."""

import datetime
import re
from collections import Counter
from pathlib import Path

from datakit import storage
from datakit.chats.rendering import Rendered
from datakit.chats.templates import AdaptedTemplate, ChatTemplate, sample_chat, sample_message
from datakit.chats.turns import TAG
from datakit.errors import DatakitError, UsageError
from datakit.runtime.outputs import saved_identity
from datakit.shards.ledger import Ledger, sample_dropped
from datakit.shards.manifest import Manifest
from datakit.shards.output import DROPPED
from datakit.tokenization.fetching import read_template
from datakit.tokenization.tokenizer import Json
from datakit.wording import counted, one_line

_TAG_IN_ANSWER = re.compile("(?i)think|thought|reason|answer|response|tool")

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


def choose_template(given: str | None, tokenizer_name: str, config: Json) -> None:
    """Put the template that --chat-template gives, as Jinja or as a file, into the tokenizer's config."""
    if given:
        is_inline = "{{" in given or "{%" in given
        config["chat_template"] = given if is_inline else read_template(Path(given).expanduser())
    if not config.get("chat_template"):
        raise DatakitError(
            f'The tokenizer "{tokenizer_name}" has no chat template. '
            "Give a chat model as --tokenizer, or add --chat-template."
        )


def template_date(given: str | None, config: Json, resumed_folder: str | None) -> str | None:
    """The date that the template is told. A run keeps its date when it resumes a day later."""
    date = given
    if not date and "strftime_now" in str(config["chat_template"]):
        earlier = saved_identity(resumed_folder) if resumed_folder else None
        date = str((earlier and earlier.settings.get("chat_date")) or datetime.date.today())
    try:
        return datetime.date.fromisoformat(date).isoformat() if date else None
    except ValueError:
        raise UsageError(f'--chat-date "{date}" is no date. Write it as year-month-day: 2026-12-25.') from None


def variables_and_tags(config: Json, date: str | None) -> tuple[tuple[str, ...], set[str]]:
    """The variables that the template reads, and the tags, such as <|im_end|>, that it writes between turns."""
    config = {"eos_token": "<eos>", **config}  # A tokenizer that lacks one gets it later.
    for with_tools in (False, True):  # Some templates are only for chats with tools.
        try:
            template = AdaptedTemplate(ChatTemplate(config, date, with_tools), with_tools)
            break
        except Exception as error:  # A template is a program, and can raise anything.
            problem = f"The chat template fails on a question and its answer: {error}."
    else:
        raise DatakitError(f"{problem} Mend it, or give --chat-template.")
    chat = sample_chat("assistant") * 2
    located = template.attempt([sample_message("system"), *chat], {}) or template.attempt(chat, {})
    tags = {tag for tag in re.findall(TAG, located.text if located else "") if not _TAG_IN_ANSWER.search(tag)}
    return tuple(sorted(template.source.variables)), tags


def count_turns(chats: list[Rendered], added_ids: dict[str, int], ledger: Ledger) -> None:
    for stop, count in Counter(stop for chat in chats for stop in chat.stops).items():
        if stop in added_ids:
            ledger.add(f"stop_tokens.{added_ids[stop]}", count)
    ledger.add("chats.without_stop_token", sum("" in chat.stops for chat in chats))
    ledger.add("chats.reasoning_left_out", sum(chat.reasoning_left_out for chat in chats))
    ledger.add("chats.tools_left_out", sum(chat.tools_left_out for chat in chats))


def chat_warnings(manifest: Manifest, out: str) -> list[str]:
    counts = {reason: count for reason, count in manifest.dropped.items() if reason in _DROPS}
    warnings = []
    for reason, samples in sample_dropped(storage.join(out, DROPPED), counts).items():
        warning = f"{counted(counts[reason], 'chat')} dropped as {reason} (see {DROPPED})."
        for sample in samples[:1]:
            warning += f" One is {sample['source']}: {sample['detail'][:300].rstrip('.')}."
        warnings.append(one_line(f"{warning} {_DROPS[reason]}".strip()))
    for name, text in _KEPT.items():
        count = manifest.count(f"chats.{name}")
        if count:
            warnings.append(f"{counted(count, 'chat')} kept with {text}")
    return warnings
