"""The engines that are built on Hugging Face `tokenizers`, and running any engine over a long text in windows."""

import array
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from datakit import memory
from datakit.arrays.copying import concatenate
from datakit.arrays.kernels import Array, kernel
from datakit.arrays.ragged import Ragged, RaggedBuilder, from_texts, to_numpy
from datakit.arrays.utf8 import starts_character
from datakit.tokenization.tokenizer import BYTE_LETTERS, Tokenizer

_CALL_BYTES = 2 << 20
_CACHE_BYTES = 96 << 20
_ENTRY_BYTES = 120  # What Python needs for an entry, besides its word and its ids.
_ID_BYTES = 4
_SPACE = ord(" ")
_SPACE_LETTER = BYTE_LETTERS[_SPACE]
_IS_LETTER = np.array([bytes([byte]).isalpha() for byte in range(256)])

_LONG_BYTES = 1 << 20  # Up to this length, a text is tokenized whole.
_HUGE_BYTES = 16 << 20  # After more, memory is given back. After less, taking it again would cost more than it saves.
_WINDOW_BYTES = 256 << 10
_OVERLAP_BYTES = 4096
_SHIFTS = 256  # In a run such as "0000...", the tokens depend on where a window starts. This many starts are tried.

Span = tuple[int, int]  # In characters.


class Engine(Protocol):
    def encode(self, texts: Ragged) -> Ragged:
        """Valid UTF-8 texts in, uint32 ids out, with no BOS or end-of-text."""


class Window(NamedTuple):
    ids: Array
    starts: Array  # Each token's place in the whole text. It is empty where no one needs that.

    def part(self, first: int, stop: int | None = None) -> "Window":
        return Window(self.ids[first:stop], self.starts[first:stop])


# Takes the start and the end of some of the text's bytes.
Encode = Callable[[int, int], Window]


class Reference:
    """Hugging Face `tokenizers`, whose ids are the right ones by definition.

    It encodes one text at a time: the library's batch calls start threads, and workers are forked.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._controls = frozenset(tokenizer.special_ids)

    def encode(self, texts: Ragged) -> Ragged:
        ids = RaggedBuilder(np.uint32)
        for i in range(texts.size):
            ids.add_item(self.encode_text(texts.text(i)))
        return ids.finish()

    def encode_text(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.reference.encode(text, add_special_tokens=False).ids
        return ids if self._controls.isdisjoint(ids) else self._encode_with_spans(text)[0]

    def encode_with_starts(self, text: Array, start: int, end: int) -> Window:
        """The ids of `text[start:end]` and their places in `text`: for tokenizers whose ids do not spell it."""
        own = text[start:end]
        ids, spans = self._encode_with_spans(own.tobytes().decode())
        starts = np.array(start + _byte_starts(own, spans, start == 0) if ids else [], np.int32)
        return Window(np.array(ids, np.uint32), starts)

    def _encode_with_spans(self, text: str) -> tuple[list[int], list[Span]]:
        reference = self._tokenizer.reference
        encoding = reference.encode(text, add_special_tokens=False)
        if self._controls.isdisjoint(encoding.ids):
            return encoding.ids, encoding.offsets
        # A Unigram model has its special tokens among its pieces, and finds them in ordinary text. Spell those out.
        ids = []
        spans = []
        for found, name, span in zip(encoding.ids, encoding.tokens, encoding.offsets, strict=True):
            spelled = [found]
            if found in self._controls:
                spelled = [token.id for character in name for token in reference.model.tokenize(character)]
            ids += spelled
            spans += [span] * len(spelled)
        return ids, spans


def _byte_starts(text: Array, spans: list[Span], opens_text: bool) -> Array:
    """A token that shares a character with an earlier one is no place for a cut, and gets no new start.

    The first token of a text starts with it, also if a normalizer removed some characters there.
    """
    firsts, stops = np.array(spans).T
    has_own_start = np.append(not opens_text, firsts[1:] >= np.maximum.accumulate(stops)[:-1])
    characters = np.maximum.accumulate(np.where(has_own_start, firsts, 0))
    byte_of_character = np.append(np.flatnonzero(starts_character(text)), len(text))
    return byte_of_character[characters]


class WordCache:
    """The engine for pre-tokenizers that gigatoken lacks: the reference, asked only once for each word.

    A word starts at each of the `boundaries`, and at each space before a letter. So no added token may hold a space,
    or start with a letter.
    """

    def __init__(self, tokenizer: Tokenizer, boundaries: Array) -> None:
        self._reference = Reference(tokenizer)
        self._model = tokenizer.reference.model
        self._boundaries = boundaries
        self._ids_of_word: dict[bytes, bytes] = {}
        self._held_bytes = 0

    def encode(self, texts: Ragged) -> Ragged:
        edges = {0, texts.size, *texts.offsets.searchsorted(range(0, len(texts.values), _CALL_BYTES)).tolist()}
        calls = list(itertools.pairwise(sorted(edges))) or [(0, 0)]
        return concatenate([self._encode(texts.items(first, stop)) for first, stop in calls])

    def _encode(self, texts: Ragged) -> Ragged:
        """Cut the texts into words, let Arrow number the distinct ones, look those up, and put their ids in order."""
        word_edges, first_words = _cut_words(*texts, self._boundaries)
        buffers = [None, pa.py_buffer(word_edges), pa.py_buffer(texts.values)]
        numbered = pa.Array.from_buffers(pa.binary(), len(word_edges) - 1, buffers).dictionary_encode()
        distinct = numbered.dictionary.to_pylist()
        if self._held_bytes > _CACHE_BYTES:
            self._ids_of_word.clear()
            self._held_bytes = 0
        for word in itertools.filterfalse(self._ids_of_word.__contains__, distinct):
            self._learn(word)
        found = from_texts(map(self._ids_of_word.__getitem__, distinct))
        ids = Ragged(found.values.view(np.uint32), found.offsets // _ID_BYTES)
        return Ragged(*_spell_out(to_numpy(numbered.indices), first_words, *ids))

    def _learn(self, word: bytes) -> None:
        if word.removeprefix(b" ").isalpha():  # It cannot be split, and splitting is most of the reference's time.
            ids = [token.id for token in self._model.tokenize(word.decode().replace(" ", _SPACE_LETTER))]
        else:
            ids = self._reference.encode_text(word.decode())
        self._ids_of_word[word] = array.array("I", ids).tobytes()
        self._held_bytes += _ENTRY_BYTES + len(word) + _ID_BYTES * len(ids)


@kernel
def _cut_words(data: Array, offsets: Array, boundaries: Array) -> tuple[Array, Array]:
    """Where each word starts in `data`, and the number of each text's first word. Both end with the total."""
    edges = np.empty(len(data) + 1, np.int32)
    first_words = np.empty(len(offsets), np.int64)
    count = np.uint64(0)  # An unsigned index spares numba the check for a negative one.
    for text in range(len(offsets) - 1):
        first_words[text] = count
        own = data[offsets[text] : offsets[text + 1]]
        edges[count] = offsets[text]
        count += np.uint64(len(own) > 0)
        for before in range(len(own) - 1):
            byte = own[np.uint64(before + 1)]
            after = own[np.uint64(min(before + 2, len(own) - 1))]
            edges[count] = offsets[text] + before + 1  # It may be overwritten. A branch would be hard to predict.
            count += np.uint64(boundaries[own[before], byte] | ((byte == _SPACE) & _IS_LETTER[after]))
    edges[count] = len(data)
    first_words[-1] = count
    return edges[: count + np.uint64(1)], first_words


@kernel
def _spell_out(words: Array, first_words: Array, ids: Array, id_offsets: Array) -> tuple[Array, Array]:
    """The texts' ids and their offsets. Distinct word `n` has `ids[id_offsets[n]:id_offsets[n + 1]]`."""
    total = 0
    for word in words:
        total += id_offsets[np.uint64(word + 1)] - id_offsets[np.uint64(word)]
    values = np.empty(total, np.uint32)
    offsets = np.zeros(len(first_words), np.int64)
    done = np.uint64(0)
    for text in range(len(first_words) - 1):
        for word in words[first_words[text] : first_words[text + 1]]:
            at = id_offsets[np.uint64(word)]
            while at < id_offsets[np.uint64(word + 1)]:
                values[done] = ids[np.uint64(at)]
                done += np.uint64(1)
                at += 1
        offsets[text + 1] = done
    return values, offsets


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


def _encode_range(engine: Engine, text: Array, start: int, end: int) -> Window:
    ids = engine.encode(Ragged(text[start:end], np.array([0, end - start])))
    return Window(ids.values, np.zeros(0, np.int32))


def encode_in_windows(text: Array, encode: Encode, encode_after_cut: Encode) -> Iterator[Window]:
    """A long text's tokens, part after part. At once, an engine may need 150 times the text's size in memory.

    A token depends only on the text near it, so a window's ids are those of the whole text, except near its edges.
    For each window but the last:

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


def _join(text: Array, window: Window, end: int, next_end: int, encode: Encode) -> tuple[Window, Window] | None:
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
