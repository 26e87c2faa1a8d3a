"""Reading examples back, for `verify` and `inspect`: which ids are sentinels, and in what order the text belongs."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, Generic, TypeVar

import msgspec
import numpy as np

from datakit.arrays.kernels import Array
from datakit.arrays.ragged import Ragged, from_texts, read_only
from datakit.examples.digests import DigestIndex, DigestWriter
from datakit.examples.formats import Format
from datakit.examples.settings import MakingSettings
from datakit.shards.examples import IGNORED, Example, Examples
from datakit.tokenization.encoder import Encoder
from datakit.tokenization.tokenizer import Tokenizer
from datakit.tokenization.tokens import spell

S = TypeVar("S", bound=MakingSettings)

_INDEXED_TOKENS = 1 << 17  # So many are indexed at a time, which keeps the arrays in the processor's cache.


class TextRange(msgspec.Struct, gc=False):
    """The text `ids[start:stop]` between two sentinels. It holds several segments if no sentinel separates them."""

    start: int
    stop: int
    segments: list[int]  # Numbered as in `Format.layout`. A plain example is segment 0.


class ParsedExample(msgspec.Struct, gc=False):
    ranges: list[TextRange]  # In the order of the original text.
    infilled: bool


class IndexedExample(msgspec.Struct, gc=False):
    """An example with its sentinels found and, for `verify --source`, its text decoded."""

    source: str
    piece: int
    ids: Array
    labels: Array | None
    sentinels: list[int]  # Their positions in `ids`.
    sentinel_ids: list[int]
    decoded: bytes = b""
    offsets: Sequence[int] = ()  # Token `i` is `decoded[offsets[i]:offsets[i + 1]]`.

    @classmethod
    def of(cls, example: Example, tokenizer: Tokenizer) -> "IndexedExample":
        sentinels = np.flatnonzero(tokenizer.is_control[example.ids])
        return cls(*example, sentinels.tolist(), example.ids[sentinels].tolist())

    @property
    def is_all_trained(self) -> bool:
        return self.labels is None or not (self.labels == IGNORED).any()

    def text(self, ranges: Sequence[TextRange]) -> bytes:
        return b"".join([self.decoded[self.offsets[each.start] : self.offsets[each.stop]] for each in ranges])


def index_examples(examples: Examples, tokenizer: Tokenizer, spellings: Ragged | None) -> Iterator[IndexedExample]:
    """With `spellings`, they are decoded too. numpy works on many at once: each call costs more than a parse."""
    each = examples.each()
    changes = np.flatnonzero(np.diff(examples.ids.offsets[:-1] // _INDEXED_TOKENS)) + 1
    for first, stop in itertools.pairwise([0, *changes.tolist(), examples.ids.size]):
        ids = examples.ids.items(first, stop)
        found = np.flatnonzero(tokenizer.is_control.take(ids.values))
        found_offsets = found.searchsorted(ids.offsets)
        positions = (found - np.repeat(ids.offsets[:-1], np.diff(found_offsets))).tolist()
        sentinel_ids = ids.values[found].tolist()
        spelled = from_texts([]) if spellings is None else spell(read_only(ids.values), spellings)
        decoded = spelled.values.tobytes()
        offsets = spelled.offsets.data
        for start, (low, high) in zip(ids.offsets.tolist(), itertools.pairwise(found_offsets.tolist()), strict=False):
            yield IndexedExample(*next(each), positions[low:high], sentinel_ids[low:high], decoded, offsets[start:])


class OriginalDocument(msgspec.Struct, gc=False):
    """A document as `verify --source` reads it again."""

    source: str
    text: str
    repository: str  # Empty if the sources have moved.
    path: str


class Mismatch(Exception):
    """How a document's examples differ from it, where a reader can say more than that they do."""


class ExampleReader(ABC, Generic[S]):
    """Reads examples of one kind back. `formats` are all those in the output.

    `verify` calls `read`, `fault` and `record` for each example, and then `matches` for each document of the sources.
    `inspect` calls `read` and `roles`.
    """

    # False for a kind that takes samples of its documents. Which of them have examples may then differ between draws.
    keeps_all_text: ClassVar[bool] = True

    def __init__(self, formats: Sequence[Format], tokenizer: Tokenizer) -> None:
        self.formats = formats
        self.tokenizer = tokenizer

    @abstractmethod
    def read(self, example: IndexedExample) -> ParsedExample | None:
        """Where the example's text lies. None if it is not a valid example of this kind."""

    def fault(self, example: IndexedExample) -> str | None:
        """What is wrong with an example that `read` accepts, as far as that shows without its source."""
        return None

    def record(self, example: IndexedExample, parsed: ParsedExample, digests: DigestWriter) -> None:
        """Keep what `matches` will need of this example."""
        digests.add(example.source, example.piece, example.text(parsed.ranges))

    @abstractmethod
    def matches(self, document: OriginalDocument, settings: S, digests: DigestIndex) -> bool:
        """Whether what was recorded for this document agrees with it. May raise `Mismatch`."""

    def documents_started(self, example: IndexedExample, parsed: ParsedExample) -> int:
        """How many documents have their first piece in this example."""
        return int(example.piece == 0)

    def roles(self, parsed: ParsedExample) -> dict[int, str]:
        """What `inspect` calls the text that starts at each of these positions. All other text is "text"."""
        return {}

    def as_tokenized(self, text: str, follows_cut: bool = False) -> bytes:
        """What is left of a text once it is tokenized. A tokenizer may normalize it, or add a leading space."""
        return self.encoder.spell(self.encoder.encode(from_texts([text]), follows_cut).values)

    @functools.cached_property
    def encoder(self) -> Encoder:
        """It runs on the reference engine, so that a fault of the fast one cannot go unnoticed."""
        return Encoder(self.tokenizer, "tokenizers")
