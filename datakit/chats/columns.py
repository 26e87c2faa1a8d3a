"""Which columns of a table hold which part of a chat."""

import fnmatch
import functools
from collections.abc import Iterable

from datakit.chats.values import snake_case

USUAL_COLUMNS = '"messages", "conversations", "prompt" with "completion", or "instruction" with "output"'

_CONTEXTS = ("context", "*_context", "contexts", "passage", "passages", "paragraph", "article", "document")
QUESTIONS = ("problem", "question", "query")
PROMPTS = ("instruction", "prompt", *QUESTIONS, "input")  # One of these and an answer make a chat.
_ANSWERS = ("completion", "output", "response", "solution", "answer")


def _variants(*words: str) -> tuple[str, ...]:
    """Such as chosen, chosen_messages and response_chosen."""
    nouns = (*_ANSWERS, "messages", "conversation", "conversations", "text")
    return (*words, *(name for word in words for noun in nouns for name in (f"{word}_{noun}", f"{noun}_{word}")))


# The names of the columns that hold each part of a chat. Those of the prompt are joined in this order.
PARTS = {
    "messages": ("messages", "conversation", "conversations"),
    "prompt": ("instruction", "instructions", "prompt", *_CONTEXTS, *QUESTIONS, "input", "choices", "options"),
    "answer": _ANSWERS,
    "reasoning": ("reasoning_content", "reasoning", "reasoning_trace", "thinking", "*thought", "cot", "*_cot"),
    "calls": ("tool_calls", "tool_call", "function_call", "function_calls"),
    "history": ("history", "chat_history", "conversation_history", "dialogue_history"),
    "system": ("system", "system_prompt", "system_message", "system_instruction", "system_instructions", "sys_prompt"),
    "tools": ("tools", "functions", "available_tools", "tool_definitions"),
    "arguments": ("chat_template_kwargs",),
    "variables": ("documents",),
    "weights": ("weight", "weights", "loss_weight", "loss_weights", "loss_mask", "loss_masks", "trainable"),
    "media": ("image", "images", "image_url", "image_path", "audio", "audios", "video", "videos"),
    "chosen": _variants("chosen", "preferred"),
    "rejected": _variants("rejected", "non_preferred", "dispreferred"),
    "label": ("label", "kto_tag"),
}
# Beside a list of messages, these usually repeat what it holds. They are read only to make sure.
_REPEATING_PARTS = ("prompt", "answer", "reasoning", "media")


def find_columns(names: Iterable[str], column: str | None, variables: tuple[str, ...] = ()) -> list[str]:
    """The columns that a chat is read from, or none if this is no table of chats.

    `column` is --column, and `variables` are the names that the chat template reads.
    """
    parts = columns_by_part(tuple(names), column, variables)
    return list(dict.fromkeys(name for columns in parts.values() for name in columns))


def merged_columns(names: Iterable[str], column: str | None, variables: tuple[str, ...] = ()) -> list[str]:
    """Those of `find_columns` that the chat replaces. The others are still worth keeping beside it."""
    parts = columns_by_part(tuple(names), column, variables)
    kept = _REPEATING_PARTS if "messages" in parts else ("media",)
    return [name for part, columns in parts.items() if part not in kept for name in columns]


@functools.lru_cache(256)
def columns_by_part(names: tuple[str, ...], column: str | None, variables: tuple[str, ...]) -> dict[str, list[str]]:
    """The table's columns for each part of a chat that it has. Nothing, if it holds no chats."""
    parts = {part: _matching(names, patterns) for part, patterns in PARTS.items()}
    is_exchange = parts["answer"] and _matching(names, PROMPTS)
    if column is not None:
        named = [column] if column in names else [name for name in names if snake_case(name) == snake_case(column)]
        if not named:
            return {}
        parts |= _parts_for_named_column(named[0], parts)
    elif not (parts["messages"] or is_exchange or (parts["chosen"] and parts["rejected"])):
        return {}
    if not parts["rejected"]:
        parts["chosen"] = []  # They are read only to be named as the way out.
    if parts["messages"] and not is_exchange:
        parts["calls"] = []  # They are a count or a summary.

    own = {name for part in ("messages", "answer", "system", "tools") for name in parts[part]}
    own.update(_matching(names, PROMPTS))
    read = [name for name in names if name in variables or snake_case(name) in variables]
    parts["variables"] += [name for name in read if name not in own]
    parts["prompt"] = [name for name in parts["prompt"] if name not in parts["variables"]]
    return {part: columns for part, columns in parts.items() if columns}


def _matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    spellings = {name: snake_case(name) for name in names}
    found = (name for pattern in patterns for name in spellings if fnmatch.fnmatchcase(spellings[name], pattern))
    return list(dict.fromkeys(found))


def _parts_for_named_column(named: str, parts: dict[str, list[str]]) -> dict[str, list[str]]:
    """What --column changes. It may name the answers, the prompts, or else the whole chats."""
    changes: dict[str, list[str]] = {"messages": [], "rejected": [named] if named in parts["rejected"] else []}
    has_prompt = _matching(parts["prompt"], PROMPTS)
    if named in parts["chosen"] and parts["messages"]:
        return changes | {"prompt": parts["messages"][:1] + _matching(parts["prompt"], _CONTEXTS), "answer": [named]}
    if named in parts["chosen"] + parts["answer"] and (has_prompt or parts["messages"]):
        return changes | {"prompt": parts["prompt"] if has_prompt else parts["messages"][:1], "answer": [named]}
    if named in has_prompt and parts["answer"]:
        inputs = _matching(parts["prompt"], ("input", "context")) if snake_case(named) == "instruction" else []
        return changes | {"prompt": [named, *inputs]}
    return changes | {part: [] for part in _REPEATING_PARTS} | {"messages": [named]}
