"""Reading a chat from a record of a table, in any of the usual layouts.

The result is JSON with the keys "messages", "tools" and "chat_template_kwargs". Every column that shapes the chat
becomes a part of it. Where it is not clear how, the record is refused with the column's name.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import msgspec

from datakit.chats.columns import PARTS, PROMPTS, QUESTIONS, USUAL_COLUMNS, columns_by_part, find_columns
from datakit.chats.messages import CallReader, Message, is_trained, read_definitions, read_messages
from datakit.chats.values import (
    Unusable,
    is_empty,
    is_false,
    is_null,
    leaves,
    not_a_chat,
    parsed,
    snake_case,
    to_text,
    without_nulls,
)
from datakit.documents import MALFORMED

# Tells messages in JSON from an answer that happens to be a JSON list.
_MESSAGES_AS_TEXT = re.compile(
    r"""\s*\[?\s*\{.*?["'](role|from)["']\s*:\s*["'](system|developer|user|assistant|human|gpt)["']""", re.DOTALL
)
_PROMPT_FORMATTING = re.compile(r"###|\[INST\]|<\|")
_MEDIA_FILE = re.compile(r"(?i)data:|https?://|\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp[34]|flac|ogg|avi|mov|webm)\b")
_TRUTH_VALUES = {"true": True, "false": False}
_REASONING_MODES = (*_TRUTH_VALUES, "on", "off", "yes", "no", "enabled", "disabled", "none", "low", "medium", "high")


class _PlainMessage(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    role: Literal["system", "user", "assistant"]
    content: str


_PLAIN_CHAT = Annotated[list[_PlainMessage], msgspec.Meta(min_length=1)]


class _Row:
    """The cells of a record that hold something, by the part of the chat that they are."""

    def __init__(self, record: Mapping[str, Any], columns: dict[str, list[str]]) -> None:
        self.record = record
        self.columns = columns
        self.filled: dict[str, dict[str, Any]] = {}  # Sets that were joined fill the columns of one layout in each row.
        for part, names in columns.items():
            for name in names:
                if not is_empty(record[name]):
                    self.filled.setdefault(part, {})[name] = record[name]

    def cells(self, part: str) -> dict[str, Any]:
        return self.filled.get(part, {})

    def first(self, part: str) -> Any:
        return next(iter(self.cells(part).values()), None)

    def is_missing(self, part: str) -> bool:
        """An empty text is not missing."""
        return all(is_null(self.record[name]) for name in self.columns.get(part, ()))


def to_json(record: Mapping[str, Any], column: str | None, padded: bool, variables: tuple[str, ...] = ()) -> str:
    """One record's chat, or "" if it has no messages. `padded` says that it is from Arrow, which adds null keys."""
    columns = columns_by_part(tuple(record), column, variables)
    if not columns:
        wanted = f'"{column}"' if column else USUAL_COLUMNS
        found = ", ".join(str(name)[:40] for name in list(record)[:30])
        raise Unusable(MALFORMED, f"no column {wanted} (found: {found or 'none'}). Choose one with --column.")
    row = _Row(record, columns)
    try:
        return _plain_json(row) or _any_json(row, padded, variables)
    except RecursionError:
        raise Unusable(MALFORMED, "the record is nested too deeply. Mend or remove it.") from None


def _plain_json(row: _Row) -> str | None:
    """The usual chat needs no mending, and msgspec checks it without Python. The bytes are those of `to_text`."""
    if "messages" not in row.filled or row.filled.keys() - {"messages", "prompt", "answer"}:
        return None
    try:
        messages = msgspec.convert(row.first("messages"), _PLAIN_CHAT)
        for repeated in (*row.cells("prompt").values(), *row.cells("answer").values()):
            if all(message.content != repeated for message in messages):
                return None
        return msgspec.json.format(msgspec.json.encode({"messages": messages}), indent=0).decode()
    except (msgspec.ValidationError, UnicodeError):
        return None


def _any_json(row: _Row, padded: bool, variables: tuple[str, ...]) -> str:
    given = parsed(row.first("messages"))
    padded = padded and not isinstance(row.first("messages"), str)
    if isinstance(given, dict):  # A whole record in one cell, as `clean` writes it.
        inner = {name: value for part in row.filled if part != "messages" for name, value in row.cells(part).items()}
        inner |= {key: value for key, value in given.items() if not is_empty(value) or key == "messages"}
        if not find_columns(inner, None):
            raise not_a_chat("it is not a list of messages")
        return to_json(inner, None, padded, variables)
    _refuse_untrainable(row)

    arguments = _template_arguments(row, variables)
    tools = _tools(row, arguments)
    definitions = read_definitions(tools, padded and not isinstance(tools, str))
    calls = CallReader(definitions, padded)
    messages = _listed_chat(row, given, calls) if given else _exchange(row, calls)
    if not messages:
        return ""
    _add_reasoning(row, messages[-1])
    _apply_weights(row, messages)
    history = _history(row.first("history"), calls)
    if messages[: len(history)] != history:
        first_turn = int(messages[0]["role"] == "system")
        messages[first_turn:first_turn] = history
    for system in reversed(row.cells("system").values()):
        _add_system(messages, system, calls)

    chat: dict[str, Any] = {"messages": messages}
    if definitions:
        chat["tools"] = definitions
    if arguments:
        chat["chat_template_kwargs"] = arguments
    return to_text(chat)


def _refuse_untrainable(row: _Row) -> None:
    for name, rejected in row.cells("rejected").items():
        if rejected is not False:
            chosen = [*row.columns.get("chosen", ()), *row.columns.get("messages", ())]
            way_out = f" Train on the chosen one with --column {chosen[0]}." if chosen else ""
            raise Unusable("preference_data", f'it has a rejected answer in "{name}".{way_out}')
    for name, label in row.cells("label").items():
        if is_false(label):
            way_out = "Rename the column if it means something else."
            raise Unusable("preference_data", f'its "{name}" is false, which marks a bad answer. {way_out}')
    for name, media in row.cells("media").items():
        # In the records of coding agents, "image" is the name of a container.
        if any(isinstance(leaf, bytes) or _MEDIA_FILE.search(str(leaf)) for leaf in leaves(media)):
            raise Unusable("not_text", f'its column "{name}" is not text. Remove it if the chat does not need it.')


def _template_arguments(row: _Row, variables: tuple[str, ...]) -> dict[str, Any]:
    given = without_nulls(parsed(row.first("arguments"))) or {}
    if not isinstance(given, dict):
        raise not_a_chat("its chat_template_kwargs are not a JSON object")
    arguments = {}
    for name, cell in row.cells("variables").items():
        value = _TRUTH_VALUES.get(cell.strip().lower(), parsed(cell)) if isinstance(cell, str) else cell
        if not is_empty(value):
            arguments[name if name in variables else snake_case(name)] = without_nulls(value)
    return arguments | given


def _tools(row: _Row, arguments: dict[str, Any]) -> Any:
    """They may stand in a column, among the template's arguments, or beside the messages of a prompt."""
    prompt = row.first("prompt")
    places = [
        row.first("tools"),
        arguments.pop("tools", None),
        prompt.get("tools") if isinstance(prompt, dict) else None,
    ]
    return next((tools for tools in places if not is_empty(tools)), None)


def _listed_chat(row: _Row, given: Any, calls: CallReader) -> list[Message]:
    """A list of messages, and then the answer if that has a column of its own."""
    messages = read_messages(given, calls)
    _check_prompt_is_repeated(row, messages)
    if messages and messages[-1]["role"] != "assistant" and row.cells("answer"):
        messages += _answer(row, calls)
    return messages


def _exchange(row: _Row, calls: CallReader) -> list[Message]:
    """The messages of a prompt and its answer. Answers within the prompt are not trained on."""
    if not row.cells("prompt") and not row.cells("answer"):
        return []
    if row.is_missing("answer") and not row.cells("calls"):
        raise not_a_chat("its completion is missing")
    answer = _answer(row, calls)
    if answer and answer[0]["role"] in ("system", "user"):  # It repeats the prompt, as "chosen" often does.
        _check_prompt_is_repeated(row, answer)
        return answer
    if row.is_missing("prompt"):
        raise not_a_chat("its prompt is missing")
    prompt = _prompt(row, calls)
    for message in prompt:
        if message["role"] == "assistant":
            message["weight"] = 0
    return prompt + answer


def _answer(row: _Row, calls: CallReader) -> list[Message]:
    cell = row.first("answer")
    messages = _messages_in(cell, calls)
    if messages is None:
        messages = [{"role": "assistant", "content": "" if cell is None else _cell_text(cell)}]
    own_calls = calls.read(row.first("calls"))
    if own_calls and messages and not any("tool_calls" in message for message in messages):
        messages[-1]["tool_calls"] = own_calls
    return messages


def _prompt(row: _Row, calls: CallReader) -> list[Message]:
    """The messages that one column holds, or else one message with the text of all the prompt's columns."""
    cells = row.cells("prompt")
    texts: dict[str, str] = {}
    for name, cell in cells.items():
        kind = snake_case(name)
        messages = _messages_in(cell, calls) if kind in PROMPTS + PARTS["messages"] else None
        if messages is not None:
            _check_columns_are_used(row, cells.keys() - {name}, messages, name)
            return messages
        is_second_question = kind in QUESTIONS and any(snake_case(other) in QUESTIONS for other in texts)
        if (kind in PROMPTS or isinstance(cell, str)) and not is_second_question:
            texts[name] = _cell_text(cell)
    messages = [{"role": "user", "content": "\n\n".join(_without_repeats(texts, row))}]
    main = next((name for name in texts if snake_case(name) in PROMPTS), None)
    _check_columns_are_used(row, cells.keys() - texts.keys(), messages, main)
    return messages


def _without_repeats(texts: dict[str, str], row: _Row) -> list[str]:
    """Datasets often have the parts of a prompt, and also a "prompt" that was made from them."""
    named = {snake_case(name): text for name, text in texts.items()}
    prompt = named.get("prompt", "")
    answer_column, answer = next(iter(row.cells("answer").items()), ("", ""))
    is_formatted = _PROMPT_FORMATTING.search(prompt) or (answer and prompt.rstrip().endswith(str(answer).rstrip()))
    has_instruction = "instruction" in named and named["instruction"].strip() in prompt
    if has_instruction and is_formatted and snake_case(answer_column) != "completion":
        del named["prompt"]  # It is the whole example in some model's format.
    for name in reversed(list(named)):
        # Alpaca's short "input" may well occur in its instruction, and still follows it.
        holders = ["prompt", *QUESTIONS] + ["instruction"] * (name not in ("input", "context"))
        if any(named[name].strip() in named.get(holder, "") for holder in holders if holder != name):
            del named[name]
    return list(named.values())


def _check_prompt_is_repeated(row: _Row, messages: list[Message]) -> None:
    """For a whole chat. If that has a question of its own, one in another column is the same in other words."""
    has_question = any(message["role"] == "user" for message in messages)
    exempt = ("prompt", *QUESTIONS, *PARTS["messages"]) if has_question else ()
    names = [name for name in row.cells("prompt") if snake_case(name) not in exempt]
    _check_columns_are_used(row, names, messages, next(iter(row.cells("messages")), None))


def _check_columns_are_used(row: _Row, names: Iterable[str], messages: list[Message], main: str | None) -> None:
    """`main` is the column that the messages are from. Naming it with --column leaves the others out."""
    for name in sorted(names):
        said = "".join(str(leaf) for leaf in leaves(messages))
        if any(isinstance(leaf, str) and leaf.strip() not in said for leaf in leaves(row.record[name])):
            leave_out = f"leave it out with --column {main}" if main else "remove the column"
            raise Unusable(MALFORMED, f'the column "{name}" is not in the messages. Put it there, or {leave_out}.')


def _messages_in(cell: Any, calls: CallReader) -> list[Message] | None:
    """None if the cell holds the text of one message."""
    if isinstance(cell, str) and _MESSAGES_AS_TEXT.match(cell):
        cell = _parsed_messages(cell)
    if isinstance(cell, dict):
        cell = cell.get("messages") or [cell]
    return read_messages(cell, calls) if isinstance(cell, list) else None


def _parsed_messages(text: str) -> Any:
    """The messages that a text encodes, or the text itself if it only quotes some."""
    value = parsed(text)
    if isinstance(value, dict):
        return value if value.keys() in ({"role", "content"}, {"from", "value"}) else text
    if isinstance(value, str) and text.lstrip().startswith("["):
        try:
            json.JSONDecoder(strict=False).raw_decode(text.lstrip())
        except ValueError:
            raise not_a_chat("it holds a list of messages that is damaged or cut short") from None
    return value


def _cell_text(value: Any) -> str:
    """A table may have typed an answer such as 42 as a number."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else to_text(value)


def _add_reasoning(row: _Row, answer: Message) -> None:
    if answer["role"] != "assistant" or "reasoning_content" in answer or "</think>" in answer["content"]:
        return
    for reasoning in row.cells("reasoning").values():
        is_text = isinstance(reasoning, str) and reasoning.strip().lower() not in _REASONING_MODES
        if is_text and reasoning.strip() not in answer["content"]:
            answer.setdefault("reasoning_content", reasoning)


def _apply_weights(row: _Row, messages: list[Message]) -> None:
    """A column has one weight for the whole chat, or one for each message."""
    for name, cell in row.cells("weights").items():
        given = parsed(cell)
        weights = given if isinstance(given, list) else [given] * len(messages)
        if len(weights) != len(messages):
            raise Unusable("partial_weight", f'its column "{name}" does not have one weight for each message.')
        for message, weight in zip(messages, weights, strict=True):
            if message["role"] == "assistant" and not is_trained(weight, f'its column "{name}"'):
                message["weight"] = 0


def _history(value: Any, calls: CallReader) -> list[Message]:
    """Earlier exchanges: Alpaca's pairs of a question and its answer, or messages."""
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


def _add_system(messages: list[Message], system: Any, calls: CallReader) -> None:
    """Put the text of a system column first, unless the chat's own system message has it already."""
    content = system if isinstance(system, list) else _cell_text(system)
    [added] = read_messages([{"role": "system", "content": content}], calls)
    own = messages[0]
    if own["role"] != "system":
        messages.insert(0, added)
    elif added["content"].strip() not in own["content"]:
        own["content"] = "\n\n".join(filter(None, [added["content"], own["content"]]))
