"""Tokenizing a long text in overlapping windows, since an engine may need 150 times a text's size in memory.

A token depends only on the text near it. So a window's ids are those of the whole text, except near its two edges, and
two windows are joined in the middle of their overlap. That needs no knowledge of the tokenizer.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from datakit import memory
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import Ragged, RaggedBuilder
from datakit.arrays.utf8 import starts_character

_LONG_BYTES = 1 << 20  # Up to this length, a text is tokenized whole.
_HUGE_BYTES = 16 << 20  # After more, memory is given back. After less, taking it again would cost more than it saves.
_WINDOW_BYTES = 256 << 10
_OVERLAP_BYTES = 4096
_SHIFTS = 256  # In a run such as "0000...", the tokens depend on where a window starts. This many starts are tried.


class Engine(Protocol):
    def encode(self, texts: Ragged) -> Ragged:
        """Valid UTF-8 texts in, uint32 ids out, with no BOS or end-of-text."""


class Encoded(NamedTuple):
    ids: Array
    starts: Array  # Each token's place in the whole text. It is empty where no one needs that.

    def part(self, first: int, stop: int | None = None) -> "Encoded":
        return Encoded(self.ids[first:stop], self.starts[first:stop])


# Takes the start and the end of some of the text's bytes.
Encode = Callable[[int, int], Encoded]


def encode_any_length(texts: Ragged, engine: Engine, engine_after_cut: Engine) -> Ragged:
    """As `engine.encode`, with the long texts in windows."""
    long_texts = np.flatnonzero(texts.lengths > _LONG_BYTES).tolist()
    if not long_texts:
        return engine.encode(texts)
    ids = RaggedBuilder(np.uint32)
    done = 0
    for i in long_texts:
        ids.add_items(engine.encode(texts.items(done, i)))
        text = texts.item(i)
        encode = functools.partial(_encode_range, engine, text)
        encode_after_cut = functools.partial(_encode_range, engine_after_cut, text)
        for part in encode_in_windows(text, encode, encode_after_cut):
            ids.extend_item(part.ids)
        ids.end_item()
        done = i + 1
    ids.add_items(engine.encode(texts.items(done, texts.size)))
    if len(texts.values) > _HUGE_BYTES:
        memory.release_freed()
    return ids.finish()


def _encode_range(engine: Engine, text: Array, start: int, end: int) -> Encoded:
    ids = engine.encode(Ragged(text[start:end], np.array([0, end - start])))
    return Encoded(ids.values, np.zeros(0, np.int32))


def encode_in_windows(text: Array, encode: Encode, encode_after_cut: Encode) -> Iterator[Encoded]:
    """The text's tokens, part after part. For each window but the last:

    1. Find a start near its end, from which the overlap alone has the same second half of ids as the window.
    2. Encode the next window from there, and check that it has the overlap's first half of ids.
    3. Take the first half from the old window, and the second half from the new one.

    If no start passes, the text is cut at the window's end, as for an infill. That loses nothing.
    """
    end = _window_end(text, 0) if len(text) > _LONG_BYTES else len(text)
    window = encode(0, end)
    while end < len(text):
        next_end = _window_end(text, end)
        joined = _join(text, window, end, next_end, encode)
        finished, window = joined or (window, encode_after_cut(end, next_end))
        yield finished
        end = next_end
    yield window


def _window_end(text: Array, start: int) -> int:
    end = min(start + _WINDOW_BYTES, len(text))
    while end < len(text) and not starts_character(text[end]):
        end += 1
    return end


def _join(text: Array, window: Encoded, end: int, next_end: int, encode: Encode) -> tuple[Encoded, Encoded] | None:
    """The window that ends at `end` up to the joint, and the next one from the joint on."""
    earliest = end - _OVERLAP_BYTES
    for start in range(earliest, earliest + _SHIFTS):
        if not starts_character(text[start]):
            continue
        overlap = encode(start, end).ids
        half = len(overlap) // 2
        joint = len(window.ids) - (len(overlap) - half)
        if joint < 0 or not np.array_equal(window.ids[joint:], overlap[half:]):
            continue
        following = encode(start, next_end)
        if not np.array_equal(following.ids[:half], overlap[:half]):
            return None
        rest = following.part(half)
        if len(overlap) and len(rest.starts):  # An unknown word is one token, and may have begun before the overlap.
            rest.starts[0] = window.starts[joint]
        return window.part(0, joint), rest
    return None
