"""Messages and tools, brought from the shapes of many datasets and APIs into the one that chat templates expect.

- A message has "role" and "content", which is text, and then only the keys that hold something. The assistant's may
  have "reasoning_content", "tool_calls", and "weight": 0 if it is not to be trained on. Keys that datakit does not know
  are kept for the template.
- A tool definition is {"type": "function", "function": {"name", "description", "parameters"}}.
- A tool call is {"id", "type": "function", "function": {"name", "arguments"}}, with its arguments as an object.
"""

import re
from typing import Any

from datakit.chats.values import (
    Unusable,
    is_empty,
    is_false,
    is_null,
    not_a_chat,
    parsed,
    snake_case,
    to_text,
    with_nulls,
    without_nulls,
)
from datakit.documents import MALFORMED

Message = dict[str, Any]
Json = dict[str, Any]

_CALL = "function_call"  # ShareGPT's role for the assistant's calls.
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "chatbot", "model", "bard", "bing", "ai"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "function_call_output"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result"), "tool"),
    "tool_call": _CALL,
}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CALL_KEYS = ("tool_calls", "tool_call", "function_call", "function_calls")
_KNOWN_KEYS = {*_ROLE_KEYS, *_CONTENT_KEYS, *_REASONING_KEYS, *_CALL_KEYS}
_MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")

# Keys that say whether a message is trained on: those for which true means yes, those for which it means no, and the
# words in any other such key. "mask" is among the last, since datasets use it in both ways.
_WEIGHT_KEYS = (
    *("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "compute_loss"),
    *("train", "training", "trainable", "train_on", "train_on_turn", "do_train", "learn"),
)
_NO_WEIGHT_KEYS = ("masked", "no_loss", "ignore_loss")
_WEIGHT_WORDS = re.compile(r"(^|_)(loss|train(ed|able|ing)?|mask(ed)?|weights?|supervised?|ignored?|skip)(_|$)")

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning")
_TEXT_PART_KEYS = {"type", "text", "content", "value", "annotations", "cache_control", "citations"}
_MEDIA_WORDS = ("image", "audio", "video", "file", "document")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_NULLABLE_SCHEMA_KEYS = ("default", "const")


def read_definitions(value: Any, padded: bool) -> list[Json]:
    definitions = []
    for item in _listed(value):
        if not isinstance(item, dict):
            raise not_a_chat("its tools are not JSON objects")
        definition = without_nulls(item) if padded else _without_padding(item)
        if "function" in definition:
            definition["function"] = parsed(definition["function"])
        elif "name" in definition and definition.get("type", "function") == "function":
            definition.pop("type", None)
            definition = {"type": "function", "function": definition}
        function = definition.get("function")
        if isinstance(function, dict) and isinstance(function.get("parameters"), str):
            function["parameters"] = with_nulls(parsed(function["parameters"]) or {})
        definitions.append(definition)
    return definitions


def _without_padding(schema: Any) -> Any:
    """JSON that was exported from Arrow has its nulls too. In a schema, only a value such as a default can be null."""
    if isinstance(schema, list):
        return [_without_padding(item) for item in schema]
    if not isinstance(schema, dict):
        return with_nulls(schema)
    kept = [key for key, item in schema.items() if not is_null(item) or key in _NULLABLE_SCHEMA_KEYS]
    return {key: _without_padding(schema[key]) for key in kept}


def _listed(value: Any) -> list[Any]:
    value = parsed(value)
    items = value if isinstance(value, list) else [value]
    return [parsed(item) for item in items if not is_empty(item)]


class CallReader:
    """Reads the calls of one chat. `padded` says that a null may only stand for a key that another row has."""

    def __init__(self, definitions: list[Json], padded: bool) -> None:
        self._padded = padded
        functions = [definition.get("function") for definition in definitions]
        self._schemas = {str(each.get("name")): each.get("parameters") for each in functions if isinstance(each, dict)}

    def read(self, value: Any) -> list[Json]:
        """One call or a list of them, which may be JSON text."""
        items = _listed(value) if value else []
        return [self._call(item) for item in items if not _is_padding(item)]

    def _call(self, item: Any) -> Json:
        function = parsed(item.get("function")) or item if isinstance(item, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
            raise Unusable("invalid_tool_call", 'a call has no name. Write it as {"name": "...", "arguments": {...}}.')
        given = next((function[key] for key in _ARGUMENT_KEYS if not is_null(function.get(key))), None)
        identifier = item.get("call_id") or item.get("id")
        call = {} if is_empty(identifier) else {"id": identifier}
        call["type"] = "function"
        call["function"] = {"name": function["name"], "arguments": self._arguments(function["name"], given)}
        return call

    def _arguments(self, name: str, given: Any) -> Any:
        if isinstance(given, dict):
            meant = {key: value for key, value in given.items() if not is_null(value) or self._means_null(name, key)}
            clean = without_nulls if self._padded else with_nulls
            return {key: clean(value) for key, value in meant.items()}
        arguments = parsed(parsed(given))  # Some writers encode them twice.
        if arguments is None:
            return {}
        return with_nulls(arguments if isinstance(arguments, dict | list) else given)

    def _means_null(self, name: str, key: str) -> bool:
        """Whether a null argument was passed. The function's own parameters decide, where the chat has them."""
        schema = self._schemas.get(name)
        if not isinstance(schema, dict) or not isinstance(schema.get("properties"), dict):
            return not self._padded
        if self._padded:
            return isinstance(schema.get("required"), list) and key in schema["required"]
        return key in schema["properties"]


def _is_padding(item: Any) -> bool:
    return item is None or (isinstance(item, dict) and all(is_empty(value) for value in item.values()))


def read_messages(items: Any, calls: CallReader) -> list[Message]:
    if items is None:
        return []
    if not isinstance(items, list):
        raise not_a_chat("it is not a list of messages")
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        for message in _read(parsed(item), number, calls):
            _append(messages, message)
    return messages


def _append(messages: list[Message], message: Message) -> None:
    """A call that has a role of its own belongs to the assistant's message before it."""
    if message["role"] == _CALL:
        message["role"] = "assistant"
        previous = messages[-1] if messages else {}
        same_turn = previous.get("role") == "assistant" and previous.get("weight") == message.get("weight")
        if same_turn and not message["content"] and "reasoning_content" not in message:
            previous.setdefault("tool_calls", []).extend(message["tool_calls"])
            return
    messages.append(message)


def _read(item: Any, number: int, calls: CallReader) -> list[Message]:
    """One message, after any tool results that its content holds."""
    if not isinstance(item, dict):
        raise not_a_chat(f"message {number} is not an object")
    fields = {_folded(str(key)): value for key, value in item.items() if not is_null(value)}
    role = _role(fields, number)
    only_value = next(iter(fields.values())) if len(fields) == 1 else None
    if isinstance(only_value, str) and role != _CALL and not fields.keys().isdisjoint(_CONTENT_KEYS):
        return [{"role": role, "content": only_value}]  # Most messages are no more than this.
    if fields.get("type") == "function_call":  # The items of OpenAI's Responses API.
        return [{"role": _CALL, "content": "", "tool_calls": calls.read(fields)}]
    if fields.get("type") == "function_call_output":
        return [_tool_result(fields.get("output"), fields.get("call_id"), number)]

    _refuse_unsupported(fields, role, number)
    content = _take(fields, _CONTENT_KEYS)
    reasoning = _take(fields, _REASONING_KEYS)
    thought = fields.get("thought")
    if is_empty(reasoning) and isinstance(thought, str) and thought.strip() not in str(content):
        reasoning = fields.pop("thought")  # Agents' logs also use this key for a copy of the content's first part.
    weights = {key: fields.pop(key) for key in list(fields) if snake_case(key) in _WEIGHT_KEYS + _NO_WEIGHT_KEYS}
    own_calls = calls.read(_take(fields, _CALL_KEYS))
    if role == _CALL and not own_calls:
        own_calls = calls.read(content)
        content = ""
        if not own_calls:
            raise Unusable(
                "invalid_tool_call", f"message {number} is a call, but names no function. Mend or remove it."
            )
    if content is None and role == "system":
        return []
    if content is None and role != "tool" and not own_calls and is_empty(reasoning) and "tool_responses" not in fields:
        raise not_a_chat(f"message {number} has no content")

    parts = _Content(number)
    parts.add(_as_result(content) if role == "tool" else content)
    if not is_empty(reasoning):
        parts.reasoning.append(_text_of(reasoning, number))
    own_calls += calls.read(parts.calls)
    message: Message = {"role": role, "content": "".join(parts.texts)}
    if any(parts.reasoning):
        message["reasoning_content"] = "".join(parts.reasoning)
    if own_calls:
        message["tool_calls"] = own_calls
    if role in ("assistant", _CALL) and not _has_weight(weights | fields, f"message {number}"):
        message["weight"] = 0
    elif role == "assistant" and not all(_has_weight(part, f"a part of message {number}") for part in parts.typed):
        raise Unusable("partial_weight", f"a part of message {number} has a weight of 0. Move it to the message.")
    message |= {key: value for key, value in without_nulls(fields).items() if not is_empty(value)}
    if "tool_responses" in message:
        return _around_responses(message, number)
    if parts.results and not parts.texts:
        return parts.results
    return [*parts.results, message]


def _around_responses(message: Message, number: int) -> list[Message]:
    """Gemma's own layout has the calls, their results and the answer in one message."""
    results = []
    responses = message.pop("tool_responses")
    for response in responses if isinstance(responses, list) else [responses]:
        if not isinstance(response, dict):
            raise not_a_chat(f"a tool response in message {number} is not an object")
        named = {"name": response["name"]} if "name" in response else {}
        results.append(_tool_result(response.get("response"), None, number) | named)
    if "tool_calls" not in message:
        return [*results, message] if message["content"] else results
    answer = {key: value for key, value in message.items() if key not in ("tool_calls", "reasoning_content")}
    return [message | {"content": ""}, *results, *([answer] if answer["content"] else [])]


def _folded(key: str) -> str:
    folded = snake_case(key)
    return folded if folded in _KNOWN_KEYS else key


def _refuse_unsupported(fields: dict[str, Any], role: str, number: int) -> None:
    for keys in (_CONTENT_KEYS, _REASONING_KEYS):
        texts = {fields[key].strip(): key for key in keys if isinstance(fields.get(key), str) and fields[key].strip()}
        if len(texts) > 1:
            names = " and ".join(f'"{key}"' for key in texts.values())
            raise Unusable(MALFORMED, f"message {number} has different texts in {names}. Keep one of them.")
    for key in _MEDIA_KEYS:
        if not is_empty(fields.get(key)):
            raise Unusable("not_text", f'"{key}" in message {number} is not text. Remove that key.')
    # OpenAI's harmony format writes reasoning and tool calls as answers with these keys.
    for key, usual in (("channel", ("final",)), ("recipient", ("all", "user"))):
        if role == "assistant" and fields.get(key) and fields[key] not in usual and "tool_calls" not in fields:
            way_out = 'Write reasoning as "reasoning_content", and a call as "tool_calls".'
            raise Unusable(MALFORMED, f'message {number} has the "{key}" {fields[key]!r:.40}. {way_out}')


def _take(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Remove all of these keys, and return the first value that holds something."""
    values = [fields.pop(key) for key in keys if key in fields]
    filled = [value for value in values if not is_empty(value)]
    return next(iter(filled or values), None)


def _role(fields: dict[str, Any], number: int) -> str:
    role = _take(fields, _ROLE_KEYS)
    if role is None and str(fields.get("type")).replace("-", "_") in (*_ROLES, _CALL, "system", "tool"):
        role = fields["type"]
    if not isinstance(role, str) or not role.strip():
        raise not_a_chat(f"message {number} has no role")
    role = role.strip().lower()
    spelled = role.replace("-", "_")
    return _CALL if spelled == _CALL else _ROLES.get(spelled, role)


def _has_weight(fields: dict[str, Any], place: str) -> bool:
    """Whether every key of a message that speaks of training allows it."""
    allowed = True
    for key, value in fields.items():
        name = snake_case(key)
        if is_empty(value):
            continue
        if name in _WEIGHT_KEYS + _NO_WEIGHT_KEYS:
            allowed &= is_trained(value, f'"{key}" in {place}') == (name in _WEIGHT_KEYS)
        elif _WEIGHT_WORDS.search(name):
            way_out = 'Write "weight": 0 on answers that are only context, and remove that key.'
            raise Unusable("partial_weight", f'it is not clear what "{key}" in {place} means. {way_out}')
    return allowed


def is_trained(weight: Any, place: str) -> bool:
    if is_empty(weight) or str(weight).strip().lower() in ("1", "1.0", "true", "yes"):
        return True
    if is_false(weight):
        return False
    raise Unusable("partial_weight", f"{place} is {weight!r:.20}. Make it 0 or 1.")


def _tool_result(content: Any, call_id: Any, number: int) -> Message:
    message = {"role": "tool", "content": _text_of(_as_result(content), number)}
    if call_id:
        message["tool_call_id"] = call_id
    return message


def _as_result(content: Any) -> Any:
    """A tool may return any value. All but text and lists of parts are written as JSON."""
    if content is None or isinstance(content, str):
        return content
    if isinstance(content, list) and content and all(map(_is_part, content)):
        return content
    if _is_part(content) and without_nulls(content).keys() <= _TEXT_PART_KEYS:
        return content
    return to_text(with_nulls(content))


def _is_part(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    if item.get("type") in _TEXT_PARTS:
        keys = without_nulls(item).keys()
        return "text" in keys or (
            keys <= _TEXT_PART_KEYS and isinstance(item.get("value") or item.get("content") or "", str)
        )
    return item.get("type") in ("image", "image_url")


def _text_of(content: Any, number: int) -> str:
    parts = _Content(number)
    parts.add(content)
    return "".join(parts.texts)


class _Content:
    """What the content of one message holds, by kind."""

    def __init__(self, number: int) -> None:
        self._number = number
        self.texts: list[str] = []
        self.reasoning: list[str] = []
        self.calls: list[Any] = []
        self.results: list[Message] = []
        self.typed: list[dict[str, Any]] = []  # The parts themselves.

    def add(self, content: Any) -> None:
        if isinstance(content, str):
            self.texts.append(content)
        elif isinstance(content, list):
            for part in content:
                self.add(part)
        elif isinstance(content, dict):
            self._add_part(content)
        elif content is not None:
            raise not_a_chat(f"the content of message {self._number} is not text")

    def _add_part(self, part: dict[str, Any]) -> None:
        self.typed.append(part)
        kind = str(part.get("type") or "text")
        keys = [key for key in (kind, "text", "content", "value") if part.get(key) is not None]
        held = part[keys[0]] if keys else None
        if kind in _REASONING_PARTS or part.get("thought") is True:
            self.reasoning.append(_text_of(held, self._number))
        elif kind in _TEXT_PARTS and (keys or part.get("type")):
            self.add(held)
        elif kind in ("tool_use", "tool_call"):
            self.calls.append(held or part)
        elif kind == "tool_result":
            self.results.append(_tool_result(held, part.get("tool_use_id"), self._number))
        elif any(word in name for name in (kind, *without_nulls(part)) for word in _MEDIA_WORDS):
            raise Unusable("not_text", f"message {self._number} has a part that is not text. Remove that part.")
        else:
            raise not_a_chat(f"the content of message {self._number} is not text")
