"""Running a model's chat template, and finding out where each field of a chat stands in the text that it writes.

- `ChatTemplate` runs the Jinja source as transformers does.
- `DelimitedChat` is a copy of a chat with numbered delimiters around each field. They show up in the rendered text.
- `AdaptedTemplate` gives a template the messages in the form that it wants, which it learns by trying sample chats.
"""

import dataclasses
import datetime
import functools
import itertools
import json
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn

import jinja2
import jinja2.meta
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from datakit.chats.messages import Message
from datakit.chats.values import map_strings, to_text
from datakit.tokenization.tokenizer import named_tokens

# The variables whose values a template writes around each `{% generation %}` block.
BLOCK_START = "_generation_start"
BLOCK_END = "_generation_end"

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_LOOP_COUNTERS = frozenset({"first", "last", "index", "index0", "length"})
_GIVEN_VARIABLES = {"messages", "tools", "add_generation_prompt", "strftime_now", BLOCK_START, BLOCK_END}

# Unicode sets its noncharacters aside for a program's own use. A delimiter is a name between these two.
OPEN = "\ufdd0"
CLOSE = "\ufdd1"
BLOCK_DELIMITERS = {BLOCK_START: f"{OPEN}s{CLOSE}", BLOCK_END: f"{OPEN}e{CLOSE}"}

# A template that writes a value as ASCII JSON, or as Python does, escapes them.
_DELIMITER = re.compile(rf"(?:{OPEN}|\\ufdd0)([se])(\d*)(?:{CLOSE}|\\ufdd1)")
_THINK_TAG = re.compile("(</?think>)")
# Templates trim a text, and test its edges for the likes of <tool_response> and /no_think. Delimiters go inside.
_LEAD = re.compile(r"\s*(?:<[\w/]+>\s*)?")
_TRAIL_REVERSED = re.compile(r"\s*(?:(?:>\w+/<|kniht_?(?:on)?/)\s*)?")

FieldKind = Literal["text", "reasoning", "call", "blank"]

SAMPLE_TOOL_NAME = "weather"
_CALL_ID = "call00001"  # Mistral's templates insist on nine characters.
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": []}
SAMPLE_TOOLS = [
    {"type": "function", "function": {"name": SAMPLE_TOOL_NAME, "description": "Forecast", "parameters": _PARAMETERS}}
]

# The names to try for a role that a template does not know.
_OTHER_NAMES = {"developer": ["system"], "ipython": ["tool"], "tool": ["ipython", "function", "observation"]}
PLAIN_KEY_COUNT = 2  # A plain message has only "role" and "content".
_PLAIN_ROLES = ("system", "user", "assistant")


class ChatTemplate:
    """A tokenizer's chat template. Some have a second one, for chats with tools."""

    def __init__(self, config: dict[str, Any], date: str | None, with_tools: bool) -> None:
        source = config["chat_template"]
        if not isinstance(source, str):
            named = {each["name"]: each["template"] for each in source}
            source = named["tool_use" if with_tools and "tool_use" in named else "default"]
        self._defaults = {"tools": None, "documents": None, **named_tokens(config)}
        self.has_generation_blocks = _GENERATION_TAG.search(source) is not None
        self._source = source
        self._compiled = _compile(source, date)

    @property
    def variables(self) -> set[str]:
        """The names that the template reads before it sets them, apart from those that every template is given."""
        tree = self._compiled.environment.parse(self._source)
        first_uses: dict[str, str] = {}
        for node in tree.find_all((nodes.Assign, nodes.Name)):
            if isinstance(node, nodes.Name):
                first_uses.setdefault(node.name, node.ctx)
            elif isinstance(node, nodes.Assign):  # Its value comes first, as in `set date = date or "today"`.
                for name in node.node.find_all(nodes.Name):
                    first_uses.setdefault(name.name, name.ctx)
        undeclared = jinja2.meta.find_undeclared_variables(tree) - _GIVEN_VARIABLES
        return {name for name in undeclared if first_uses.get(name) == "load" and not name.endswith("_token")}

    def render(self, messages: list[Message], variables: dict[str, Any], prompt: bool = False) -> str:
        """`variables` are the chat's tools and template arguments. `prompt` asks for the generation prompt."""
        given = {**self._defaults, **variables, "messages": messages, "add_generation_prompt": prompt}
        return self._compiled.render(given)


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        start = nodes.Output([nodes.Name(BLOCK_START, "load")])
        end = nodes.Output([nodes.Name(BLOCK_END, "load")])
        return [start, nodes.Scope(body), end]


class _Sandbox(ImmutableSandboxedEnvironment):
    """A template from the hub is a stranger's code. A message's own keys and a loop's counters need no checks."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and not hasattr(dict, attribute):
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _LOOP_COUNTERS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


@functools.lru_cache(4)
def _compile(source: str, date: str | None) -> jinja2.Template:
    """transformers builds the same environment, but importing it takes seconds."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)

    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = refuse
    if date:
        environment.globals["strftime_now"] = datetime.datetime.fromisoformat(date).strftime
    template = environment.from_string(source)
    template.globals = dict(template.globals)  # As a ChainMap, copying it is a third of each rendering.
    return template


class ChatField(NamedTuple):
    """A string of the chat. The name of a call and each string in its arguments are of the kind "call"."""

    message: int
    kind: FieldKind
    lead: str = ""  # What stands before its delimiters,
    trail: str = ""  # and after them.


class FieldSpan(NamedTuple):
    start: int
    end: int
    field: ChatField


class LocatedFields(NamedTuple):
    text: str  # Without the delimiters.
    spans: list[FieldSpan]  # In the text's order.
    missing: list[ChatField]
    blocks: list[tuple[int, int]]  # Those of `{% generation %}`.


class DelimitedChat:
    """`messages` is the delimited copy of a chat's messages.

    A blank field gets no delimiters, since templates test for blankness. A whole blank message gets them if asked.
    """

    def __init__(self, messages: list[Message], delimit_blanks: bool) -> None:
        self._delimit_blanks = delimit_blanks
        self._roles = [message["role"] for message in messages]
        self._fields: list[ChatField] = []
        self.messages = [self._message(message, number) for number, message in enumerate(messages)]

    def locate(self, rendered: str) -> LocatedFields:
        """Take the delimiters out of the rendered copy, and say where they stood."""
        pieces = _DELIMITER.split(rendered)
        text = "".join(pieces[0::3])
        starts: dict[str, int] = {}
        seen: set[int] = set()
        spans = []
        blocks = []
        position = 0
        for before, side, name in zip(pieces[0::3], pieces[1::3], pieces[2::3], strict=False):
            position += len(before)
            if side == "s":
                starts[name] = position
            elif name in starts and not name:
                blocks.append((starts.pop(name), position))
            elif name in starts:
                field = self._fields[int(name)]
                end = position + len(field.trail) if text.startswith(field.trail, position) else position
                # The header of a tool's result may repeat the name of the call.
                if int(name) not in seen or self._roles[field.message] != "assistant":
                    spans.append(FieldSpan(starts.pop(name), end, field))
                seen.add(int(name))
        missing = [field for number, field in enumerate(self._fields) if number not in seen]
        return LocatedFields(text, spans, missing, blocks)

    def _message(self, message: Message, number: int) -> Message:
        delimited = dict(message)
        if self._delimit_blanks and is_blank(message):
            delimited["content"] += self._enclosed("", ChatField(number, "blank", lead=message["content"]))
            return delimited
        if "reasoning_content" in message:
            delimited["reasoning_content"] = self._delimit(message["reasoning_content"], number, "reasoning")
        if message["role"] == "assistant":
            delimited["content"] = self._answer(message["content"], number)
        else:
            delimited["content"] = self._delimit(message["content"], number, "text")
        if "tool_calls" in message:
            delimited["tool_calls"] = [self._call(call, number) for call in message["tool_calls"]]
        return delimited

    def _answer(self, content: str, number: int) -> str:
        """Templates cut an answer at its think tags, so each piece between them is a field of its own."""
        pieces = _THINK_TAG.split(content)
        for i in range(0, len(pieces), 2):
            is_reasoning = pieces[i + 1 : i + 2] == ["</think>"]
            pieces[i] = self._delimit(pieces[i], number, "reasoning" if is_reasoning else "text")
        return "".join(pieces)

    def _call(self, call: dict[str, Any], number: int) -> dict[str, Any]:
        return {**call, "function": map_strings(call["function"], lambda text: self._delimit(text, number, "call"))}

    def _delimit(self, text: str, message: int, kind: FieldKind) -> str:
        if not text.strip():
            return text
        start = _match_length(_LEAD, text)
        end = len(text) - _match_length(_TRAIL_REVERSED, text[::-1])
        if start >= end:
            start = len(text) - len(text.lstrip())
            end = len(text.rstrip())
        field = ChatField(message, kind, lead=text[:start], trail=text[end:])
        return field.lead + self._enclosed(text[start:end], field) + field.trail

    def _enclosed(self, text: str, field: ChatField) -> str:
        name = len(self._fields)
        self._fields.append(field)
        return f"{OPEN}s{name}{CLOSE}{text}{OPEN}e{name}{CLOSE}"


def is_blank(message: Message) -> bool:
    return not (message["content"].strip() or "tool_calls" in message or "reasoning_content" in message)


def _match_length(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.match(text)
    return match.end() if match else 0


def sample_message(role: str) -> Message:
    if role == "tool":
        return {"role": role, "content": "Words", "tool_call_id": _CALL_ID, "name": SAMPLE_TOOL_NAME}
    return {"role": role, "content": "Words"}


def sample_call(count: int = 1) -> Message:
    function = {"name": SAMPLE_TOOL_NAME, "arguments": {"city": "Oslo"}}
    call: dict[str, Any] = {"id": _CALL_ID, "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call] * count}


def sample_chat(role: str) -> list[Message]:
    """The shortest chat whose last message has this role."""
    if role in ("system", "developer", "user"):
        return [sample_message(role)]
    if role in ("tool", "ipython"):
        return [sample_message("user"), sample_call(), sample_message(role)]
    return [sample_message("user"), sample_message(role)]


@dataclass(frozen=True)
class _CallForm:
    arguments_as_text: bool = False
    null_content: bool = False  # For a call without words.
    flat: bool = False  # With "name" and "arguments" in the call itself.


class AdaptedTemplate:
    """Renders messages of datakit's shape in the form that one template wants."""

    def __init__(self, config: dict[str, Any], date: str | None, with_tools: bool) -> None:
        self.source = ChatTemplate(config, date, with_tools)
        self._sample_variables = {"tools": SAMPLE_TOOLS} if with_tools else {}
        self._role_names: dict[str, str] = {}
        self._content_as_parts = False
        exchange = sample_chat("assistant")
        if not self._keeps(exchange):
            self._content_as_parts = True
        if not self._keeps(exchange):
            self._content_as_parts = False
            self.render(exchange, self._sample_variables)  # Raises the template's own error, if it has one.

    def render(self, messages: list[Message], variables: dict[str, Any], prompt: bool = False) -> str:
        return self.source.render([self._adapted(message) for message in messages], variables, prompt)

    def locate(self, delimited: DelimitedChat, variables: dict[str, Any], prompt: bool = False) -> LocatedFields | None:
        """None if the template refuses the delimited messages."""
        try:
            return delimited.locate(self.render(delimited.messages, variables, prompt))
        except Exception:  # A template is a program, and can raise anything.
            return None

    def attempt(self, messages: list[Message], variables: dict[str, Any], prompt: bool = False) -> LocatedFields | None:
        """None if the template refuses these messages, or loses more of them than reasoning and arguments."""
        located = self.locate(DelimitedChat(messages, delimit_blanks=False), variables, prompt)
        if located is None:
            return None
        present = {(place.field.message, place.field.kind) for place in located.spans}
        lost = [field for field in located.missing if (field.message, field.kind) not in present]
        return located if all(field.kind == "reasoning" for field in lost) else None

    def _keeps(self, messages: list[Message]) -> bool:
        return self.attempt(messages, self._sample_variables) is not None

    def _adapted(self, message: Message) -> Message:
        if len(message) == PLAIN_KEY_COUNT and message["role"] in _PLAIN_ROLES and not self._content_as_parts:
            return message
        adapted = {**message, "role": self._role_name(message["role"])}
        adapted.pop("weight", None)
        if self._content_as_parts:
            adapted["content"] = [{"type": "text", "text": message["content"]}]
        if "reasoning_content" in message:
            adapted["thinking"] = adapted["reasoning"] = message["reasoning_content"]
        if "tool_calls" in message:
            form = self._call_form
            adapted["tool_calls"] = [_adapted_call(call, form) for call in message["tool_calls"]]
            if form.null_content and not message["content"]:
                adapted["content"] = None
        return adapted

    def _role_name(self, role: str) -> str:
        if role not in _OTHER_NAMES:
            return role
        if role not in self._role_names:
            sample = [*sample_chat(role), sample_message("user" if role == "developer" else "assistant")]
            for name in [role, *_OTHER_NAMES[role], role]:  # If none works, the chat fails under its own.
                self._role_names[role] = name
                if self._keeps(sample):
                    break
        return self._role_names[role]

    @functools.cached_property
    def _call_form(self) -> _CallForm:
        """The first form in which a call survives, best with its arguments neither in Python's quotes nor escaped."""
        working = {}  # How many fields each form loses.
        for choices in itertools.product([False, True], repeat=len(dataclasses.fields(_CallForm))):
            form = _CallForm(*reversed(choices))
            self._call_form = form
            located = self.attempt([sample_message("user"), sample_call()], self._sample_variables)
            if located is None:
                continue
            call = located.text[located.spans[0].end :]
            if not located.missing and "{'city': 'Oslo'}" not in call and '\\"Oslo\\"' not in call:
                return form
            working[form] = len(located.missing)
        return min(working, key=working.__getitem__, default=_CallForm())


def _adapted_call(call: dict[str, Any], form: _CallForm) -> dict[str, Any]:
    function = call["function"]
    if form.arguments_as_text and not isinstance(function["arguments"], str):
        function = {**function, "arguments": to_text(function["arguments"])}
    adapted = {**call, "function": function}
    return adapted | function if form.flat else adapted
