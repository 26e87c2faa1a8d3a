"""A chat as text: where the template's control tokens stand, and which parts are trained on."""

import bisect
import functools
import itertools
import json
import re
from typing import Any, NamedTuple

import msgspec

from datakit.chats.messages import Message
from datakit.chats.templates import (
    BLOCK_DELIMITERS,
    CLOSE,
    OPEN,
    PLAIN_KEY_COUNT,
    SAMPLE_TOOL_NAME,
    SAMPLE_TOOLS,
    AdaptedTemplate,
    DelimitedChat,
    FieldSpan,
    LocatedFields,
    is_blank,
    sample_chat,
    sample_message,
)
from datakit.chats.turns import (
    LOST,
    UNCLEAR,
    TurnFormat,
    Turns,
    check_nothing_lost,
    find_turns,
    leaves_out_reasoning,
)
from datakit.chats.values import PHRASE, Unusable, leaves, to_text
from datakit.tokenization.tokenizer import Tokenizer

REFUSED = "refused_by_template"
_CACHE_SIZE = 256

# Stands inside a chat's text that spells a control token while the template runs, so that it is not taken for one.
ESCAPE = "\ufdd2"
_ESCAPE_IN_JSON = "\\ufdd2"
_SPACE = re.compile(r"\s*")


class Rendered(NamedTuple):
    """Positions are byte offsets in `text`."""

    text: bytes
    controls: list[int]  # The start, end and id of each control token, one after the other.
    trained: list[int]  # The start and end of each stretch that is trained on.
    stops: list[str]  # What stops each trained turn, or "".
    reasoning_left_out: bool = False
    tools_left_out: bool = False


class ControlMatcher:
    """Finds control tokens in what a template writes, and hides them in what a chat says."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokens = {token["content"]: token for token in tokenizer.spec["added_tokens"] if token["special"]}
        self.pattern = re.compile(_any_of(list(self.tokens)))
        self._in_json = re.compile(_any_of([to_text(text)[1:-1] for text in self.tokens]))

    def are_spelled_in(self, json_text: str) -> bool:
        return self._in_json.search(json_text) is not None

    def escape(self, value: Any) -> Any:
        """A copy of a JSON value in which no string or key spells a control token."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if not isinstance(value, str):
            return value
        if _ESCAPE_IN_JSON in value:
            raise Unusable("reserved_character", "it spells both a control token and U+FDD2. Remove one of them.")
        while self.pattern.search(value):  # Tokens may overlap.
            value = self.pattern.sub(_escaped, value)
        return value

    def find(self, text: str) -> list[int]:
        """The start, end and id of each control token. Some tokens take the white space beside them along."""
        found: list[int] = []
        done = 0
        for match in self.pattern.finditer(text):
            token = self.tokens[match[0]]
            start, end = match.span()
            if token["lstrip"]:
                start = done + len(text[done:start].rstrip())
            if token["rstrip"]:
                space = _SPACE.match(text, end)
                end = space.end() if space else end
            found += (start, end, token["id"])
            done = end
        return found


def unescape(text: str) -> str:
    return text.replace(ESCAPE, "").replace(_ESCAPE_IN_JSON, "")


def _escaped(match: re.Match[str]) -> str:
    token = match[0]
    if len(token) == 1:
        raise Unusable("reserved_character", f"it holds {token!r}, which is a control token by itself. Remove it.")
    return token[0] + ESCAPE + token[1:]


def _any_of(words: list[str]) -> str:
    """A pattern for the longest of these words, with their shared beginnings written once, which keeps it fast."""
    rests: dict[str, list[str]] = {}
    for word in filter(None, words):
        rests.setdefault(word[0], []).append(word[1:])
    branches = [re.escape(first) + _any_of(rest) for first, rest in rests.items()]
    if not branches:
        return ""
    if "" in words:
        return f"(?:{'|'.join(branches)})?"
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


class PlainChatShape:
    """A shortcut for plain chats, which saves rendering them a second time with delimiters.

    A template writes the same gaps for most chats with the same roles, so a sample with those roles is analysed once.
    If a chat's text is exactly its messages between the sample's gaps, its turns begin and end at the same points.
    """

    def __init__(self, sample: LocatedFields, turns: Turns, control_count: int) -> None:
        gap_starts = [0, *(place.end for place in sample.spans)]
        gap_ends = [*(place.start for place in sample.spans), len(sample.text)]
        self._gaps = [sample.text[start:end] for start, end in zip(gap_starts, gap_ends, strict=True)]
        self._order = [place.field.message for place in sample.spans]
        self._stops = turns.stops
        self.control_count = control_count
        self._edges = []  # For each edge of a turn: which piece of the text its gap is, and its place in the gap.
        for edge in turns.trained:
            gap = bisect.bisect_right(gap_starts, edge) - 1
            self._edges.append((2 * gap, edge - gap_starts[gap]))

    def fit(self, text: str, contents: list[str]) -> Turns | None:
        """The turns of a chat with these contents, if its text has this shape."""
        pieces = [""] * (len(self._gaps) + len(self._order))
        pieces[0::2] = self._gaps
        pieces[1::2] = [contents[message] for message in self._order]
        if "".join(pieces) != text:
            pieces[1::2] = map(str.strip, pieces[1::2])
            if "".join(pieces) != text:
                return None
        starts = list(itertools.accumulate(map(len, pieces), initial=0))
        return Turns([starts[piece] + offset for piece, offset in self._edges], self._stops)


class Renderer:
    def __init__(self, tokenizer: Tokenizer, date: str | None) -> None:
        self._eos = tokenizer.config["eos_token"]
        self._controls = ControlMatcher(tokenizer)
        self._template = functools.cache(functools.partial(AdaptedTemplate, tokenizer.config, date))
        self._turn_format = functools.lru_cache(_CACHE_SIZE)(self._new_turn_format)
        self._plain_shape = functools.lru_cache(_CACHE_SIZE)(self._new_plain_shape)

    def render(self, content: str) -> Rendered:
        """`content` is a chat's JSON. Raises `Unusable` if the chat cannot be labelled rightly."""
        if ESCAPE in content or OPEN in content or CLOSE in content:
            raise Unusable("reserved_character", "it holds one of the noncharacters U+FDD0 to U+FDD2. Remove it.")
        chat = msgspec.json.decode(content)
        escaped = self._controls.are_spelled_in(content)
        if escaped:
            chat = self._controls.escape(chat)
        messages = chat["messages"]
        arguments = chat.get("chat_template_kwargs", {})
        variables = {**arguments, "tools": chat.get("tools")}
        text = self._run(messages, variables)
        controls = self._controls.find(text)

        turns = None
        if len(chat) == 1 and "think>" not in content:
            turns = self._plain_turns(text, messages, controls)
        if turns:
            return _in_bytes(text, controls, turns, escaped)
        for holder, key in itertools.product([arguments, *messages], ("documents", "context")):
            if not _is_written(holder.get(key), text):  # Answers depend on them, and few templates know these keys.
                raise Unusable(LOST, f'the template leaves out its "{key}".')
        located = self._locate(text, messages, variables)
        turns = find_turns(located, messages, self._turn_format("tools" in chat, to_text(arguments)))
        rendered = _in_bytes(text, _outside_fields(controls, located.spans, text), turns, escaped)
        # Some datasets list the tools in the system message, under a key that only their own template knows.
        has_listed_tools = all(_is_written(messages[0].get(key), text) for key in ("tools", "functions"))
        return rendered._replace(
            reasoning_left_out=leaves_out_reasoning(located, messages, turns),
            tools_left_out=("tools" in chat and not self._writes_tools) or not has_listed_tools,
        )

    def has_generation_blocks(self, with_tools: bool) -> bool:
        return self._template(with_tools).source.has_generation_blocks

    def _run(self, messages: list[Message], variables: dict[str, Any]) -> str:
        try:
            return self._template(bool(variables.get("tools"))).render(messages, variables)
        except Exception as error:  # A template is a program, and can raise anything.
            raise Unusable(REFUSED, unescape(str(error))) from None

    def _locate(self, text: str, messages: list[Message], variables: dict[str, Any]) -> LocatedFields:
        """Where the fields stand. If delimiters change what the template writes, it tries again with fewer."""
        template = self._template(bool(variables.get("tools")))
        block_choices = [BLOCK_DELIMITERS, {}] if template.source.has_generation_blocks else [{}]
        blank_choices = [True, False] if any(map(is_blank, messages)) else [False]
        for block_delimiters, delimit_blanks in itertools.product(block_choices, blank_choices):
            located = template.locate(DelimitedChat(messages, delimit_blanks), variables | block_delimiters)
            if located and located.text == text:
                check_nothing_lost(located, messages)
                return located
        raise Unusable(UNCLEAR, "the template rewrites a message in a way that hides where it stands.")

    def _plain_turns(self, text: str, messages: list[Message], controls: list[int]) -> Turns | None:
        contents = [message["content"] for message in messages]
        if sum(map(len, messages)) != PLAIN_KEY_COUNT * len(messages):
            return None
        shape = self._plain_shape(tuple([message["role"] for message in messages]))
        if shape is None or shape.control_count != len(controls):
            return None
        return shape.fit(text, contents)

    def _new_turn_format(self, with_tools: bool, arguments: str) -> TurnFormat:
        variables = {**json.loads(arguments), "tools": SAMPLE_TOOLS if with_tools else None}
        return TurnFormat(self._template(with_tools), self._controls.pattern, self._eos, variables)

    def _new_plain_shape(self, roles: tuple[str, ...]) -> PlainChatShape | None:
        messages = [{"role": role, "content": "Words"} for role in roles]
        try:
            located = self._locate(self._run(messages, {}), messages, {})
            turns = find_turns(located, messages, self._turn_format(False, "{}"))
        except Unusable:
            return None
        return PlainChatShape(located, turns, len(self._controls.find(located.text)))

    @functools.cached_property
    def _writes_tools(self) -> bool:
        sample = [sample_message("system"), *sample_chat("assistant")]
        found = [self._template(True).attempt(chat, {"tools": SAMPLE_TOOLS}) for chat in (sample, sample[1:])]
        return any(SAMPLE_TOOL_NAME in located.text for located in found if located)


def _is_written(value: Any, text: str) -> bool:
    """Whether the text has the value's longest phrase."""
    if value is None:
        return True
    phrases = [phrase for leaf in leaves(value) if isinstance(leaf, str) for phrase in PHRASE.findall(leaf)]
    phrase = max(phrases, key=len, default="").strip()
    return phrase in unescape(text) or json.dumps(phrase)[1:-1] in text


def _outside_fields(controls: list[int], spans: list[FieldSpan], text: str) -> list[int]:
    """A template that joins two fields, or cuts one, can make their text spell a control token. That stays text."""
    ends = [place.end for place in spans]
    kept = []
    for i in range(0, len(controls), 3):
        start, end, _ = controls[i : i + 3]
        following = bisect.bisect_right(ends, start)
        place = spans[following] if following < len(spans) else None
        if place is None or not text[max(start, place.start) : min(end, place.end)].strip():
            kept += controls[i : i + 3]
    return kept


def _in_bytes(text: str, controls: list[int], turns: Turns, escaped: bool) -> Rendered:
    """Take the escapes out, and turn offsets in characters into offsets in bytes."""
    if text.isascii() and not escaped:
        return Rendered(text.encode(), controls, turns.trained, turns.stops)
    data = bytearray()
    offsets = {}
    done = 0
    for place in sorted({*turns.trained, *controls[0::3], *controls[1::3], len(text)}):
        piece = text[done:place]
        data += (unescape(piece) if escaped else piece).encode()
        offsets[place] = len(data)
        done = place
    controls[0::3] = [offsets[start] for start in controls[0::3]]
    controls[1::3] = [offsets[end] for end in controls[1::3]]
    return Rendered(bytes(data), controls, [offsets[edge] for edge in turns.trained], turns.stops)
