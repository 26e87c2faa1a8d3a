"""Turning rendered chats into ids and labels, and checking those labels.

`encode_chats` works on a whole batch:

1. The chats' text is cut at its control tokens into stretches, which are tokenized as ordinary text.
2. Each stretch's ids are followed by the id of the control token after it.
3. The edges of the turns are moved from bytes to tokens. A token is trained on if any of its text is in a turn.
"""

import itertools
import json
from typing import NamedTuple

import numpy as np

from datakit.arrays.copying import copy_ranges, take_ranges
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import Ragged, from_texts, offsets_of
from datakit.arrays.utf8 import starts_character
from datakit.chats.messages import Message
from datakit.chats.rendering import Rendered
from datakit.chats.values import PHRASE, leaves
from datakit.shards.examples import IGNORED
from datakit.tokenization.encoder import Encoder
from datakit.tokenization.tokenizer import steps
from datakit.tokenization.tokens import Tokens


class EncodedChats(NamedTuple):
    ids: Ragged  # Of each chat.
    labels: Array  # Flat, beside `ids.values`.
    changed: Array  # Which chats the tokenizer's normalizer has changed.


class _Stretches(NamedTuple):
    """A chat with n control tokens has n + 1 stretches. Places count the bytes of all chats."""

    texts: Ragged
    starts: Array
    ends: Array
    chat_offsets: Array  # Each chat's first stretch, and then their number.
    before_control: Array  # For each control token, the stretch that it follows.
    follows_cut: Array  # Which stretches get no implicit leading space.


def encode_chats(encoder: Encoder, chats: list[Rendered]) -> EncodedChats:
    texts = from_texts(chat.text for chat in chats)
    controls, control_chats = _table([chat.controls for chat in chats], 3)
    stretches = _cut(encoder, texts, controls[:, :2] + texts.offsets[control_chats, None], control_chats)
    tokens = encoder.tokenize(stretches.texts, stretches.follows_cut)

    lengths = tokens.ids.lengths
    lengths[stretches.before_control] += 1
    id_offsets = offsets_of(lengths)
    ids = np.empty(id_offsets[-1], np.uint32)
    copy_ranges(tokens.ids.values, tokens.ids.offsets[:-1], tokens.ids.lengths, ids, id_offsets[:-1])
    ids[id_offsets[stretches.before_control + 1] - 1] = controls[:, 2]

    turns, turn_chats = _table([chat.trained for chat in chats], 2)
    turns += texts.offsets[turn_chats, None]
    first, stop = _token_edges(encoder, turns, stretches, tokens, id_offsets).T
    labels = np.full(len(ids), IGNORED, np.int32)
    copy_ranges(ids.view(np.int32), first, np.maximum(stop - first, 0), labels, first)
    changed = np.diff(offsets_of(tokens.changed)[stretches.chat_offsets]) > 0
    return EncodedChats(Ragged(ids, id_offsets[stretches.chat_offsets]), labels, changed)


def truncated_lengths(encoder: Encoder, ids: Ragged, seq_len: int) -> Array:
    """The lengths that fit a row, ending at a whole character."""
    lengths: Array = np.minimum(ids.lengths, seq_len)
    spellings = encoder.spellings
    for i in np.flatnonzero(lengths < ids.lengths).tolist():
        while spellings and lengths[i] and not starts_character(spellings.item(ids.item(i)[lengths[i]])[0]):
            lengths[i] -= 1
    return lengths


def _table(lists: list[list[int]], width: int) -> tuple[Array, Array]:
    """The lists as rows of so many numbers, and which list each row is from."""
    rows = np.fromiter(itertools.chain.from_iterable(lists), np.int64).reshape(-1, width)
    row_counts = np.fromiter(map(len, lists), np.int64) // width
    return rows, np.repeat(np.arange(len(lists)), row_counts)


def _cut(encoder: Encoder, texts: Ragged, controls: Array, control_chats: Array) -> _Stretches:
    chat_offsets = offsets_of(np.bincount(control_chats, minlength=texts.size) + 1)
    before_control = np.arange(len(controls)) + control_chats
    starts = np.empty(chat_offsets[-1], np.int64)
    starts[chat_offsets[:-1]] = texts.offsets[:-1]
    starts[before_control + 1] = controls[:, 1]
    ends = np.empty_like(starts)
    ends[chat_offsets[1:] - 1] = texts.offsets[1:]
    ends[before_control] = controls[:, 0]
    # Other tokenizers with an implicit space put one after each control token too.
    splitters = steps(encoder.tokenizer.spec["pre_tokenizer"])
    follows_cut = np.zeros(len(starts), bool)
    follows_cut[before_control + 1] = any(step.get("prepend_scheme") == "first" for step in splitters)
    pieces = take_ranges(texts.values, starts, ends - starts)
    return _Stretches(pieces, starts, ends, chat_offsets, before_control, follows_cut)


def _token_edges(encoder: Encoder, turns: Array, stretches: _Stretches, tokens: Tokens, id_offsets: Array) -> Array:
    """For each turn's start and end among the bytes, those among the ids."""
    stretch = np.searchsorted(stretches.starts, turns, "right") - 1
    within = np.minimum(turns, stretches.ends[stretch]) - stretches.starts[stretch]
    moved = tokens.changed[stretch]
    if moved.any():
        within[moved] = _normalized_places(encoder, stretches, stretch[moved], within[moved])
    place = (tokens.texts.offsets[stretch] + within).astype(np.int32)
    first = np.searchsorted(tokens.starts, place[:, 0], "right") - 1
    stop = np.searchsorted(tokens.starts, place[:, 1])
    token = np.clip(np.stack([first, stop], 1), tokens.ids.offsets[stretch], tokens.ids.offsets[stretch + 1])
    inside_control = turns > stretches.ends[stretch]
    edges: Array = id_offsets[stretch] + token - tokens.ids.offsets[stretch] + inside_control
    return edges


def _normalized_places(encoder: Encoder, stretches: _Stretches, stretch: Array, places: Array) -> Array:
    """Where these places, which are in order, lie once the text is normalized. The text between them is measured."""
    is_first = np.diff(stretch, prepend=-1) != 0
    previous = np.where(is_first, 0, np.roll(places, 1))
    pieces = take_ranges(stretches.texts.values, stretches.texts.offsets[stretch] + previous, places - previous)
    lengths = encoder.tokenize(pieces, stretches.follows_cut[stretch] | ~is_first).texts.lengths
    sums = offsets_of(lengths)
    first_of_stretch = np.flatnonzero(is_first)[np.cumsum(is_first) - 1]
    normalized: Array = sums[1:] - sums[first_of_stretch]
    return normalized


def wrong_label(messages: list[Message], text: bytes, edges: list[int], may_pass_over: bool = False) -> str | None:
    """For `verify`: what is wrong with a chat's labels, if anything. It shares nothing with the method that made them.

    The text is divided into what is trained and what is not. Each message's phrases must then be found on its own side,
    in the order of the messages. `edges` are each trained stretch's start and end, and then the end of the example.
    `may_pass_over` allows a whole answer to be untrained, as a template's `{% generation %}` blocks may ask.
    """
    cuts = [0, *edges]
    stretches = [text[start:end] for start, end in zip(cuts, edges, strict=False)]
    truncated = text[edges[-1] :]  # It has no labels, so it may stand for either side.
    sides = {False: b"".join(stretches[0::2]) + truncated, True: b"".join(stretches[1::2]) + truncated}
    cursors = {False: 0, True: 0}
    for i, message in enumerate(messages):
        is_trained = message["role"] == "assistant" and message.get("weight") != 0
        may_be_moved = message["role"] in ("system", "developer")
        cursor = 0 if may_be_moved else cursors[is_trained]
        found = {phrase: _find(sides[is_trained], phrase, cursor) for phrase in _phrases(message)}
        ends = [end for end in found.values() if end is not None]
        if may_pass_over and is_trained and all(_find(sides[False], phrase, cursors[False]) for phrase in found):
            continue
        # A phrase that is nowhere in the text was rewritten by the template or the tokenizer.
        misplaced = next((phrase for phrase, end in found.items() if end is None and phrase.encode() in text), None)
        if misplaced:
            fault = "is not trained on" if is_trained else "is trained on"
            return f"message {i + 1} {fault}, at {misplaced[:40]!r}."
        # Some templates sort the results of parallel calls.
        results_follow = message["role"] == "tool" and i + 1 < len(messages) and messages[i + 1]["role"] == "tool"
        if ends and not may_be_moved and not results_follow:
            cursors[is_trained] = min(ends)
    return None


def _phrases(message: Message) -> list[str]:
    """Reasoning is not among them, since a template may leave it out."""
    content = message["content"]
    if message["role"] == "assistant":
        content = content.rpartition("</think>")[2]
    calls = [call["function"] for call in message.get("tool_calls", ())]
    texts = [content, *(leaf for leaf in leaves(calls) if isinstance(leaf, str))]
    phrases = (phrase.strip() for text in texts for phrase in PHRASE.findall(text))
    return [phrase for phrase in phrases if phrase]


def _find(side: bytes, phrase: str, cursor: int) -> int | None:
    """Where the phrase ends, as it is or in ASCII JSON."""
    for form in (phrase.encode(), json.dumps(phrase)[1:-1].encode()):
        found = side.find(form, cursor)
        if found >= 0:
            return found + len(form)
    return None
