"""The engine for schemes that gigatoken lacks: the reference, asked only once for each word."""

import array
import itertools

import numpy as np
import pyarrow as pa

from datakit.arrays.copying import concatenate
from datakit.arrays.kernels import Array, kernel
from datakit.arrays.ragged import Ragged, from_texts, to_numpy
from datakit.tokenization.anatomy import BYTE_LETTERS
from datakit.tokenization.reference import Reference
from datakit.tokenization.tokenizer import Tokenizer

_CALL_BYTES = 2 << 20
_CACHE_BYTES = 96 << 20
_ENTRY_BYTES = 120  # What Python needs for an entry, besides its word and its ids.
_ID_BYTES = 4
_SPACE = ord(" ")
_SPACE_LETTER = BYTE_LETTERS[_SPACE]
_IS_LETTER = np.array([bytes([byte]).isalpha() for byte in range(256)])


class WordCache:
    """A word starts at each of the `walls`, and at each space before a letter.

    So no added token may hold a space, or start with a letter.
    """

    def __init__(self, tokenizer: Tokenizer, walls: Array) -> None:
        self._reference = Reference(tokenizer)
        self._model = tokenizer.reference.model
        self._walls = walls
        self._ids_of_word: dict[bytes, bytes] = {}
        self._held_bytes = 0

    def encode(self, texts: Ragged) -> Ragged:
        edges = {0, texts.size, *texts.offsets.searchsorted(range(0, len(texts.values), _CALL_BYTES)).tolist()}
        calls = list(itertools.pairwise(sorted(edges))) or [(0, 0)]
        return concatenate([self._encode(texts.items(first, stop)) for first, stop in calls])

    def _encode(self, texts: Ragged) -> Ragged:
        """Cut the texts into words, let Arrow number the distinct ones, look those up, and put their ids in order."""
        word_edges, first_words = _cut_words(*texts, self._walls)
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
def _cut_words(data: Array, offsets: Array, walls: Array) -> tuple[Array, Array]:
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
            count += np.uint64(walls[own[before], byte] | ((byte == _SPACE) & _IS_LETTER[after]))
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
