"""Finding the assistant's turns in the text of a chat, whatever its template.

A gap is the template's own text between two fields of a chat. The gap before a turn holds the generation prompt, which
a server writes. The gap after it holds the token that stops the model. `TurnFormat` learns both from sample chats.

1. The template has been run to locate each field. Neighbouring fields of one message form a segment. Most messages are
   one segment, but Gemma 4 writes a tool's result in the middle of the message that called it.
2. A segment of the assistant's is widened to the left, up to the end of the generation prompt, and to the right,
   through the token that stops it.
3. If the template has `{% generation %}` blocks, they take the place of step 2, but for the stop token. An answer that
   they pass over is not trained on.

A turn grows only into the gaps beside its segment, so it never holds another message's words, and the time is linear.
"""

import bisect
import functools
import itertools
import re
from typing import Any, NamedTuple

from datakit.chats.messages import Message
from datakit.chats.templates import AdaptedTemplate, LocatedFields, sample_call, sample_chat, sample_message
from datakit.chats.values import Unusable, to_text
from datakit.errors import DatakitError

LOST = "lost_by_template"
UNCLEAR = "unclear_turns"
_MOST_SAMPLE_CALLS = 2

# A template's tags need not be control tokens of the tokenizer.
_TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]"
_TAG_IN_ANSWER = re.compile("(?i)think|thought|reason|answer|response|tool")


class TurnStart(NamedTuple):
    headers: list[str]  # Every turn follows the first. If the gap begins otherwise, one of its ends must do.
    prefill: list[str]  # The rest of the generation prompt, in units, such as an open think tag. A turn may lack it.


class TurnEnd(NamedTuple):
    stop: str  # The turn ends with this text. It is empty if nothing stops the turn.
    served: str  # What the model ends it with when it is the last. gpt-oss rewrites that in earlier turns.


class TurnFormat:
    """How a template starts and ends the assistant's turns, in chats that have these template variables.

    `opening` and `closing` give None if the template refuses their samples. `controls` matches a control token.
    """

    def __init__(
        self, template: AdaptedTemplate, controls: re.Pattern[str], eos: str, variables: dict[str, Any]
    ) -> None:
        self._template = template
        self._controls = controls
        self._eos = eos
        self._variables = variables
        self._tag = re.compile(f"{controls.pattern}|{_TAG}")
        self._unit = re.compile(rf"{self._tag.pattern}|\w+|.", re.DOTALL)
        self.opening = functools.cache(self._opening)
        self.closing = functools.cache(self._closing)

    def units(self, text: str) -> list[str]:
        """Tags, words and single characters. Texts are compared by these, so that none is cut in two."""
        return self._unit.findall(text)

    def shared(self, units: list[str], text: str) -> list[str]:
        """As many of the units as the text begins with."""
        count = 0
        for unit, match in zip(units, self._unit.finditer(text), strict=False):
            if unit != match[0]:
                break
            count += 1
        return units[:count]

    def _opening(self, previous_role: str, has_calls: bool) -> TurnStart | None:
        """The header is as much of the generation prompt as stands before every kind of answer."""
        before = sample_chat(previous_role)
        answer = sample_message("assistant")
        continuations = [
            [answer, sample_message("user"), answer],
            [answer],
            [{**answer, "reasoning_content": "Thoughts"}],
        ]
        if has_calls:
            continuations.append([sample_call()])
        found = [self._attempt(before + each) for each in continuations]
        gaps = [_gap_before(located, len(before)) for located in found if located]
        if not gaps:
            return None
        prompted = self._attempt(before, prompt=True)
        unprompted = self._attempt(before)
        if prompted and (self._end_before_prompt or not unprompted or prompted.text != unprompted.text):
            prompt = self.units(_tail(prompted))
        else:  # There is no generation prompt, so all that stands before an answer's words is given.
            prompt = self.units(gaps[0])
        header = functools.reduce(self.shared, gaps, prompt)
        starts = [i for i, unit in enumerate(header) if self._tag.fullmatch(unit)] or [0]
        headers = ["".join(header[start:]).lstrip() for start in starts]
        return TurnStart(headers, prompt[len(header) :]) if headers[0] else TurnStart([""], prompt)

    def _closing(self, calls: int, next_role: str | None) -> TurnEnd | None:
        """The turn's own ending is what follows it both at the end of a chat and in the middle of one."""
        chat = [sample_message("user"), sample_call(calls) if calls else sample_message("assistant")]
        following = next_role or ("tool" if calls else "user")
        ended = self._attempt(chat)
        continued = self._continued(chat, following)
        if ended is None or (continued is None and next_role):
            return None
        tail = _tail(ended)
        gap = _gap_after(continued, len(chat) - 1) if continued else tail
        ending = "".join(self.shared(self.units(tail), gap))
        served = self._stop(ending, tail, calls)
        stop = self._stop(ending, gap, calls) if next_role else served
        return TurnEnd(stop, served or stop)

    def _continued(self, chat: list[Message], role: str) -> LocatedFields | None:
        going_on = [*chat, sample_message(role)]
        return self._attempt(going_on) or self._attempt([*going_on, sample_message("assistant")])

    def _stop(self, ending: str, after: str, calls: int) -> str:
        """The text that stops a turn with this ending. `after` is all that follows the turn's last field."""
        match = self._tag.match(after[len(ending) :].lstrip())
        next_tag = match[0] if match else ""
        answer = self.closing(0, "user") if calls else None
        answer_stops = [answer.stop, answer.served] if answer else []
        for known in filter(None, [self._eos, self._end_before_prompt, *answer_stops]):
            if known in ending:
                return known
        if self._controls.fullmatch(next_tag) and not self._controls.search(ending):
            return next_tag
        if calls and (self._next_role_stops or (next_tag and next_tag in answer_stops)):
            return next_tag
        tags: list[str] = self._tag.findall(ending)
        if tags:
            return tags[-1]
        return next_tag or ("" if calls else ending.strip())

    @functools.cached_property
    def _end_before_prompt(self) -> str:
        """If the template ends every chat with the generation prompt, even unasked: the tag that ends a turn."""
        answer = sample_chat("assistant")
        asked = self._attempt(sample_chat("user"))
        ended = self._attempt(answer)
        continued = self._continued(answer, "user")
        if not asked or not ended or not continued:
            return ""
        tags: list[str] = self._tag.findall(_tail(asked))
        ends_alike = _tail(ended).endswith(_tail(asked))
        only_at_the_end = not _gap_after(continued, len(answer) - 1).startswith(_tail(ended).rstrip())
        return tags[0] if ends_alike and only_at_the_end and tags[1:] and self._eos not in tags[1:] else ""

    @functools.cached_property
    def _next_role_stops(self) -> bool:
        """Whether turns have no end token, as in GLM's templates. The model then stops by writing the next role."""
        answer = sample_chat("assistant")
        ended = self._attempt(answer)
        continued = self._continued(answer, "user")
        if not ended or not continued:
            return False
        tags = self._tag.findall(_gap_after(continued, len(answer) - 1))
        return len(tags) == 1 and tags[0] not in _tail(ended)

    def _attempt(self, messages: list[Message], prompt: bool = False) -> LocatedFields | None:
        return self._template.attempt(messages, self._variables, prompt)


def variables_and_tags(config: dict[str, Any], date: str | None) -> tuple[tuple[str, ...], set[str]]:
    """The variables that the template reads, and the tags, such as <|im_end|>, that it writes between turns."""
    config = {"eos_token": "<eos>", **config}  # A tokenizer that lacks one gets it later.
    for with_tools in (False, True):  # Some templates are only for chats with tools.
        try:
            template = AdaptedTemplate(config, date, with_tools)
            break
        except Exception as error:  # A template is a program, and can raise anything.
            problem = f"The chat template fails on a question and its answer: {error}."
    else:
        raise DatakitError(f"{problem} Mend it, or give --chat-template.")
    chat = sample_chat("assistant") * 2
    located = template.attempt([sample_message("system"), *chat], {}) or template.attempt(chat, {})
    tags = {tag for tag in re.findall(_TAG, located.text if located else "") if not _TAG_IN_ANSWER.search(tag)}
    return tuple(sorted(template.source.variables)), tags


def _tail(located: LocatedFields) -> str:
    return located.text[located.spans[-1].end :]


def _gap_before(located: LocatedFields, message: int) -> str:
    first = next(i for i, place in enumerate(located.spans) if place.field.message == message)
    start = located.spans[first - 1].end if first else 0
    return located.text[start : located.spans[first].start]


def _gap_after(located: LocatedFields, message: int) -> str:
    last = max(i for i, place in enumerate(located.spans) if place.field.message == message)
    end = located.spans[last + 1].start if last + 1 < len(located.spans) else len(located.text)
    return located.text[located.spans[last].end : end]


class Turns(NamedTuple):
    trained: list[int]  # The start and end of each stretch, one after the other.
    stops: list[str]  # For each trained turn, what a server must stop at. It is empty if nothing ends the turn.


class _Segment(NamedTuple):
    message: int
    start: int | None  # None for a blank message that has no delimiters.
    end: int | None
    has_calls: bool = False
    lead: str = ""  # That of its first field.


def check_nothing_lost(located: LocatedFields, messages: list[Message]) -> None:
    """Only reasoning may be left out, and only if the message has more than that."""
    present = {place.field.message for place in located.spans}
    for field in located.missing:
        if field.kind in ("text", "call") or (field.kind == "reasoning" and field.message not in present):
            role = messages[field.message]["role"]
            what = "tool call" if field.kind == "call" else field.kind
            raise Unusable(LOST, f"the template leaves out the {what} of message {field.message + 1} ({role:.40}).")


def find_turns(located: LocatedFields, messages: list[Message], turn_format: TurnFormat) -> Turns:
    text = located.text
    segments = _segments(located, messages)
    roles = [messages[segment.message]["role"] for segment in segments]
    turns = Turns([], [])
    done = 0  # Nothing before this place belongs to a later turn.
    for i, (segment, limit) in enumerate(zip(segments, _next_starts(segments, len(text)), strict=True)):
        message = messages[segment.message]
        if message["role"] != "assistant":
            done = done if segment.end is None else segment.end
            continue
        previous_role = roles[i - 1] if i else "user"
        next_role = roles[i + 1] if i + 1 < len(roles) else None
        gap_start = done
        if previous_role == "assistant" and i and segments[i - 1].end is not None:
            gap_start = segments[i - 1].end or 0  # The header begins with the end of the turn before.
        gap_end = limit if segment.start is None else segment.start
        try:
            start = max(_start(text, gap_start, gap_end, segment, previous_role, turn_format), done)
            end, stop = _end(text, start, limit, segment, message, next_role, turn_format)
        except Unusable:
            if segment.start is None:  # The template has skipped a blank answer.
                continue
            raise
        if segment.has_calls:
            _check_arguments(text[start:end], message, segment.message)
        blocks = _blocks_within(located.blocks, done, limit, start, end)
        passed_over = located.blocks and not segment.has_calls and not _touching(located.blocks, start, end)
        if message.get("weight") != 0 and not passed_over:
            turns.trained.extend(blocks or (start, end))
            turns.stops.append(stop)
        done = blocks[-1] if blocks else end
    return turns


def _segments(located: LocatedFields, messages: list[Message]) -> list[_Segment]:
    delimited = []
    for number, group in itertools.groupby(located.spans, lambda place: place.field.message):
        spans = list(group)
        has_calls = any(place.field.kind == "call" for place in spans)
        delimited.append(_Segment(number, spans[0].start, spans[-1].end, has_calls, spans[0].field.lead))
    last_segment = {segment.message: segment for segment in delimited}

    def blanks_from(first: int) -> list[_Segment]:
        numbers = itertools.takewhile(lambda number: number not in last_segment, range(first, len(messages)))
        return [_Segment(number, None, None) for number in numbers]

    segments = blanks_from(0)
    for segment in delimited:
        segments.append(segment)
        if last_segment[segment.message] is segment:
            segments += blanks_from(segment.message + 1)
    return segments


def _next_starts(segments: list[_Segment], text_length: int) -> list[int]:
    """For each segment, where the next field after it starts."""
    starts = []
    following = text_length
    for segment in reversed(segments):
        starts.append(following)
        following = following if segment.start is None else segment.start
    return starts[::-1]


def _start(
    text: str, gap_start: int, gap_end: int, segment: _Segment, previous_role: str, turn_format: TurnFormat
) -> int:
    opening = turn_format.opening(previous_role, segment.has_calls)
    if opening:
        for header in opening.headers:
            found = text.find(header, gap_start, gap_end)
            if found >= 0:
                start = found + len(header)
                return start + len("".join(turn_format.shared(opening.prefill, text[start:gap_end])))
    if segment.start is not None and not segment.has_calls:  # As when the assistant speaks first.
        return segment.start - len(segment.lead) if text.endswith(segment.lead, 0, segment.start) else segment.start
    raise Unusable(UNCLEAR, f"the template writes no generation prompt before message {segment.message + 1}.")


def _end(
    text: str,
    start: int,
    limit: int,
    segment: _Segment,
    message: Message,
    next_role: str | None,
    turn_format: TurnFormat,
) -> tuple[int, str]:
    """Where the turn ends, and what a server must stop it at."""
    calls = min(len(message["tool_calls"]), _MOST_SAMPLE_CALLS) if segment.has_calls else 0
    words_end = start if segment.end is None else segment.end
    closing = turn_format.closing(calls, next_role)
    if closing and closing.stop:
        found = text.find(closing.stop, words_end, limit)
        if found >= 0:
            return found + len(closing.stop), closing.served
    elif closing and not calls:
        return words_end, ""
    elif closing and next_role is None:
        return len(text.rstrip()), ""
    raise Unusable(UNCLEAR, f"the template writes nothing that ends message {segment.message + 1}.")


def _check_arguments(turn: str, message: Message, number: int) -> None:
    """A number can carry no delimiters, so its name is looked for."""
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        for name in arguments if isinstance(arguments, dict) else ():
            if name.isascii() and name not in turn and to_text(name)[1:-1] not in turn:
                raise Unusable(LOST, f"the template leaves out an argument of the tool call in message {number + 1}.")


def _touching(blocks: list[tuple[int, int]], start: int, end: int) -> list[tuple[int, int]]:
    first = bisect.bisect_right(blocks, start, key=lambda block: block[1])
    last = bisect.bisect_left(blocks, end, key=lambda block: block[0])
    return blocks[first:last]


def _blocks_within(blocks: list[tuple[int, int]], low: int, high: int, start: int, end: int) -> list[int]:
    """The edges of the blocks that touch the turn from `start` to `end`, unless one reaches beyond `low` or `high`."""
    edges = [edge for block in _touching(blocks, start, end) for edge in block]
    if not edges or edges[0] < low or edges[-1] > high:
        return []
    edges[-1] = max(edges[-1], end)
    return edges


def leaves_out_reasoning(located: LocatedFields, messages: list[Message], turns: Turns) -> bool:
    """Whether any reasoning that should be trained on is missing from the text, or lies outside the turns."""
    untrained = [place.field for place in located.spans if bisect.bisect_right(turns.trained, place.start) % 2 == 0]
    fields = [*located.missing, *untrained]
    return any(field.kind == "reasoning" and messages[field.message].get("weight") != 0 for field in fields)
