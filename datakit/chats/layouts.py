"""The usual layouts of a table of chats, brought into one: {"messages", "tools", "chat_template_kwargs"}."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from datakit.chats.messages import Message, read_messages
from datakit.chats.tools import CallReader, read_definitions
from datakit.chats.values import (
    Unusable,
    is_empty,
    is_false,
    is_null,
    not_a_chat,
    parsed,
    to_text,
    without_nulls,
)
from datakit.documents import MALFORMED

USUAL_COLUMNS = '"messages", "conversations", "prompt" with "completion", or "instruction" with "output"'

_MESSAGES = ("messages", "conversation", "conversations")
# Beside Alpaca's columns, "prompt" is often the whole example as one text.
_PROMPTS = ("instruction", "prompt", "question", "query", "input")
_COMPLETIONS = ("completion", "output", "response", "answer")
_CHOSEN = ("chosen", "chosen_response", "preferred_output")
_REJECTED = ("rejected", "rejected_response", "rejected_messages", "non_preferred_output")
# Tells messages in JSON from an answer that happens to be a JSON list.
_LIST_OF_MESSAGES = re.compile(
    r"""\s*\[\s*\{.*?["'](role|from)["']\s*:\s*["'](system|user|assistant|human|gpt)["']""", re.DOTALL
)


class _Layout(NamedTuple):
    """The column that holds each part of a chat, as the table spells it."""

    messages: str | None
    prompt: str | None
    input: str | None  # Alpaca's, which follows the instruction.
    completion: str | None
    history: str | None
    system: str | None
    tools: str | None
    template_arguments: str | None
    rejected: str | None
    label: str | None


class _PlainMessage(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    role: Literal["system", "user", "assistant"]
    content: str


_PLAIN_CHAT = Annotated[list[_PlainMessage], msgspec.Meta(min_length=1)]


def find_columns(names: Iterable[str], column: str | None) -> list[str]:
    """The columns that the chats are made from, or none if this is no table of chats. `column` is --column."""
    names = tuple(names)
    found = [name for layout in _layouts(names, column) for name in layout if name]
    return list(dict.fromkeys(found))


def to_json(record: Mapping[str, Any], column: str | None, padded: bool) -> str:
    """One record's chat, or "" if it has no messages. `padded` says that it is from Arrow, which adds null keys."""
    layouts = _layouts(tuple(record), column)
    if not layouts:
        wanted = f'"{column}"' if column else USUAL_COLUMNS
        found = ", ".join(str(name)[:40] for name in list(record)[:30])
        raise Unusable(MALFORMED, f"no column {wanted} (found: {found or 'none'}). Choose one with --column.")
    # Sets that were joined have the columns of several layouts, and fill those of one.
    cells = max((_cells(record, layout) for layout in layouts), key=_filled)
    if not _filled(cells):
        return ""
    try:
        return _plain_json(cells) or _careful_json(cells, padded)
    except RecursionError:
        raise Unusable(MALFORMED, "the record is nested too deeply. Mend or remove it.") from None


def _cells(record: Mapping[str, Any], layout: _Layout) -> dict[str, Any]:
    return {part: record[name] for part, name in zip(_Layout._fields, layout, strict=True) if name}


def _filled(cells: dict[str, Any]) -> int:
    """How many of a chat's two sides, the questions and the answers, these cells hold."""
    if not is_empty(cells.get("messages")) or not is_empty(cells.get("rejected")):
        return 2
    return sum(not is_empty(cells.get(part)) for part in ("prompt", "completion"))


@functools.lru_cache(256)
def _layouts(names: tuple[str, ...], column: str | None) -> list[_Layout]:
    """Each way to read a chat from these columns, the likeliest first."""
    spelled = {_folded(name): name for name in reversed(names)} | {name: name for name in names}

    def present(*usual: str) -> list[str]:
        return [spelled[name] for name in usual if name in spelled]

    def first(*usual: str) -> str | None:
        return next(iter(present(*usual)), None)

    shared = _Layout(
        messages=None,
        prompt=None,
        input=None,
        completion=None,
        history=None,
        system=first("system", "system_prompt", "system_message"),
        tools=first("tools", "functions"),
        template_arguments=first("chat_template_kwargs"),
        rejected=first(*_REJECTED),
        label=first("label", "kto_tag"),
    )

    def pair(prompt: str, completion: str) -> _Layout:
        context = first("input", "context") if _folded(prompt) == "instruction" else None
        return shared._replace(prompt=prompt, input=context, completion=completion, history=first("history"))

    prompts = present(*_PROMPTS)
    completions = present(*_COMPLETIONS)
    if column is None:
        whole = [shared._replace(messages=name) for name in present(*_MESSAGES)]
        pairs = [pair(prompt, completion) for prompt in present("prompt") for completion in present("completion")]
        pairs += [pair(prompt, completion) for prompt in prompts for completion in completions]
        preferences = [shared] if shared.rejected and first(*_CHOSEN) else []
        return whole + pairs + preferences
    named = first(column, _folded(column))
    if named is None:
        return []
    if _folded(named) in _CHOSEN:
        shared = shared._replace(rejected=None)
        prompts = present(*_MESSAGES) + prompts
    if named in prompts and completions:
        return [pair(named, completions[0])]
    if _folded(named) in _CHOSEN + _COMPLETIONS and prompts:
        return [pair(prompts[0], named)]
    return [shared._replace(messages=named)]


def _folded(name: str) -> str:
    return str(name).strip().lower().replace(" ", "_").replace("-", "_")


def _plain_json(cells: dict[str, Any]) -> str | None:
    """The usual chat needs no mending, and msgspec checks it without Python. The bytes are those of `to_text`."""
    if len(cells) > 1:
        return None
    try:
        chat = {"messages": msgspec.convert(cells.get("messages"), _PLAIN_CHAT)}
        return msgspec.json.format(msgspec.json.encode(chat), indent=0).decode()
    except (msgspec.ValidationError, UnicodeError):
        return None


def _careful_json(cells: dict[str, Any], padded: bool) -> str:
    given = parsed(cells.get("messages"))
    if isinstance(cells.get("messages"), str):
        padded = False
    if isinstance(given, dict):  # A whole record in one cell, as `clean` writes it.
        inner = {key: value for key, value in cells.items() if key != "messages"}
        inner["chat_template_kwargs"] = inner.pop("template_arguments", None)
        inner |= {key: value for key, value in given.items() if not is_empty(value) or key == "messages"}
        if not _layouts(tuple(inner), None):
            raise not_a_chat("it is not a list of messages")
        return to_json(inner, None, padded)
    _refuse_preferences(cells)

    arguments = without_nulls(parsed(cells.get("template_arguments"))) or {}
    if not isinstance(arguments, dict):
        raise not_a_chat("its chat_template_kwargs are not a JSON object")
    tools = arguments.pop("tools", None) if is_empty(cells.get("tools")) else cells["tools"]
    definitions = read_definitions(tools, padded and not isinstance(tools, str))
    calls = CallReader(definitions, padded)
    messages = read_messages(given, calls) if "messages" in cells else _exchange(cells, calls)
    if not messages:
        return ""
    chat: dict[str, Any] = {"messages": _with_system(messages, cells.get("system"), calls)}
    if definitions:
        chat["tools"] = definitions
    if arguments:
        chat["chat_template_kwargs"] = arguments
    return to_text(chat)


def _refuse_preferences(cells: dict[str, Any]) -> None:
    rejected = cells.get("rejected")
    if not is_empty(rejected) and rejected is not False:
        raise Unusable("preference_data", "it has a rejected answer. Train on the chosen one with --column chosen.")
    if is_false(cells.get("label")):
        way_out = "Rename the column if it means something else."
        raise Unusable("preference_data", f"its label is false, which marks a bad answer. {way_out}")


def _exchange(cells: dict[str, Any], calls: CallReader) -> list[Message]:
    """The messages of a prompt and its completion. Answers within the prompt are not trained on."""
    prompt = cells.get("prompt")
    if not is_empty(cells.get("input")):
        prompt = "\n\n".join(_cell_text(text) for text in (prompt, cells["input"]) if not is_empty(text))
    if is_null(cells.get("completion")):
        raise not_a_chat("its completion is missing")
    completion = _turns(cells["completion"], "assistant", calls)
    if completion and completion[0]["role"] in ("system", "user"):  # It repeats the prompt, as "chosen" often does.
        return completion
    if is_null(prompt):
        raise not_a_chat("its prompt is missing")
    context = _turns(prompt, "user", calls)
    for message in context:
        if message["role"] == "assistant":
            message["weight"] = 0
    return _history(cells.get("history"), calls) + context + completion


def _turns(value: Any, role: str, calls: CallReader) -> list[Message]:
    """A cell that holds messages, or else the text of one."""
    if isinstance(value, str) and _LIST_OF_MESSAGES.match(value):
        value = parsed(value)
    if isinstance(value, dict):
        value = value.get("messages") or [value]
    if isinstance(value, list):
        return read_messages(value, calls)
    return [{"role": role, "content": _cell_text(value)}]


def _cell_text(value: Any) -> str:
    """A table may have typed an answer such as 42 as a number."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else to_text(value)


def _history(value: Any, calls: CallReader) -> list[Message]:
    """Alpaca's earlier exchanges: pairs of a question and its answer, or messages."""
    history = parsed(value) or []
    if not isinstance(history, list):
        raise not_a_chat("its history is not a list")
    items = []
    for item in history:
        if isinstance(item, list) and len(item) == 2:
            items += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        else:
            items.append(item)
    return read_messages(items, calls)


def _with_system(messages: list[Message], system: Any, calls: CallReader) -> list[Message]:
    """Put the text of the system column first, unless the chat's own system message has it already."""
    if is_empty(system):
        return messages
    content = system if isinstance(system, list) else _cell_text(system)
    [added] = read_messages([{"role": "system", "content": content}], calls)
    own = messages[0]
    if own["role"] != "system":
        return [added, *messages]
    if added["content"].strip() not in own["content"]:
        own["content"] = "\n\n".join(filter(None, [added["content"], own["content"]]))
    return messages
