"""Tokenized documents, and the kernels that find each token's place in its text from the bytes that its id spells."""

import ctypes
import mmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datakit.arrays.kernels import Array, kernel
from datakit.arrays.ragged import Ragged

_ALWAYS_COPIED = 8  # Bytes. Few tokens are longer.


class Tokens(NamedTuple):
    """A batch of documents and their ids.

    `boundaries[a, b]` says that no token spans the byte a followed by the byte b, so a text can be divided there
    without changing its ids. After a cut elsewhere, only the bytes up to the nearest such boundary need tokenizing.
    """

    texts: Ragged  # Each document as its ids spell it. That is the input, unless `changed`.
    ids: Ragged  # uint32, without BOS or end-of-text.
    starts: NDArray[np.int32]  # Where each token starts in `texts.values`, and then the end.
    changed: NDArray[np.bool_]  # The tokenizer normalized the document, or has no id for one of its characters.
    boundaries: NDArray[np.bool_]
    leading_space: bool  # The tokenizer puts an implicit space before a document.

    def discard_before(self, token: int) -> None:
        """Give back the memory of the earlier tokens' ids and starts. They must not be read again."""
        stop = max(token - 1, 0)  # Whether a token is a place to cut depends on the one before it.
        _discard(self.ids.values[:stop])
        _discard(self.starts[:stop])


def _discard(values: NDArray[Any]) -> None:
    """numpy can only free an array as a whole."""
    to_first_page = -values.ctypes.data % mmap.PAGESIZE
    pages = (values.nbytes - to_first_page) // mmap.PAGESIZE
    if pages > 0:
        address = ctypes.c_void_p(values.ctypes.data + to_first_page)
        ctypes.CDLL(None).madvise(address, ctypes.c_size_t(pages * mmap.PAGESIZE), mmap.MADV_DONTNEED)


def place_tokens(texts: Ragged, ids: Ragged, widths: Array) -> tuple[Array, Array]:
    """`Tokens.starts`, and how many more bytes each text's ids spell than it has. `widths` are each id's bytes."""
    starts = np.empty(len(ids.values) + 1, np.int32)
    surplus = np.empty(texts.size, np.int64)
    _place_tokens(texts.offsets, ids, widths, starts, surplus)
    return starts, surplus


@kernel
def _place_tokens(text_offsets: Array, ids: Ragged, widths: Array, starts: Array, surplus: Array) -> None:
    """It counts back from each text's end, so an implicit leading space is cut off the first token."""
    for text in range(len(surplus)):
        own_ids = ids.values[ids.offsets[text] : ids.offsets[text + 1]]
        own_starts = starts[ids.offsets[text] : ids.offsets[text + 1]]
        at = text_offsets[text + 1]
        for back in range(len(own_ids)):
            token = np.uint64(len(own_ids) - 1 - back)  # An unsigned index spares numba the check for a negative one.
            at -= widths[own_ids[token]]
            own_starts[token] = at
        surplus[text] = text_offsets[text] - at
        if len(own_ids):
            own_starts[0] = text_offsets[text]
    starts[-1] = text_offsets[-1]


@kernel
def misspelled(texts: Ragged, ids: Ragged, spellings: Ragged, least_byte: int) -> Array:
    """Which texts differ from what their ids spell. It checks only those that have a byte of `least_byte` or more."""
    wrong = np.zeros(len(texts.offsets) - 1, np.bool_)
    for i in range(len(wrong)):
        text = texts.values[texts.offsets[i] : texts.offsets[i + 1]]
        if _highest(text) >= least_byte:
            spelled = spell(ids.values[ids.offsets[i] : ids.offsets[i + 1]], spellings).values
            wrong[i] = not np.array_equal(spelled[len(spelled) - len(text) :], text)  # An implicit space may lead.
    return wrong


@kernel
def _highest(data: Array) -> np.uint8:
    highest = np.uint8(0)
    for i in range(len(data)):
        highest = max(highest, data[i])
    return highest


@kernel
def spell(ids: Array, spellings: Ragged) -> Ragged:
    """The bytes of each of these ids.

    The first bytes of every token are copied whatever its length, since a branch on that cannot be predicted. The next
    token overwrites what was too much.
    """
    letters, letter_offsets = spellings
    offsets = np.zeros(len(ids) + 1, np.int64)
    for i, number in enumerate(ids):
        if number >= len(letter_offsets) - 1:
            raise IndexError("an id is not in the vocabulary")
        offsets[i + 1] = offsets[i] + letter_offsets[np.uint64(number + 1)] - letter_offsets[np.uint64(number)]
    text = np.empty(offsets[-1] + _ALWAYS_COPIED, np.uint8)
    for i, number in enumerate(ids):
        start = letter_offsets[np.uint64(number)]
        place = offsets[i]
        for j in range(_ALWAYS_COPIED):
            text[np.uint64(place + j)] = letters[np.uint64(min(start + j, len(letters) - 1))]
        for j in range(_ALWAYS_COPIED, offsets[i + 1] - place):
            text[np.uint64(place + j)] = letters[np.uint64(start + j)]
    return Ragged(text[: offsets[-1]], offsets)
