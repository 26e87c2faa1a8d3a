"""Tokenized documents, with each token's place in the text: what tokenization hands to infilling."""

import ctypes
import mmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datakit.arrays.ragged import Ragged


class Tokens(NamedTuple):
    """A batch of documents and their ids.

    A *wall* is a place where a text can be divided without changing its ids: `walls[a, b]` says that there is one
    wherever the byte a is followed by the byte b. After a cut, only the bytes up to the nearest wall need tokenizing.
    """

    texts: Ragged  # Each document as its ids spell it. That is the input, unless `changed`.
    ids: Ragged  # uint32, without BOS or end-of-text.
    starts: NDArray[np.int32]  # Where each token starts in `texts.values`, and then the end.
    changed: NDArray[np.bool_]  # The tokenizer normalized the document, or has no id for one of its characters.
    walls: NDArray[np.bool_]
    piece_walls: NDArray[np.bool_]  # Those at which a piece prefers to end.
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
