"""What each kind of example provides: a `Kind` that makes examples, and an `Undoer` that reads and shows them."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import pyarrow as pa
import xxhash

from datakit.arrays.kernels import Array
from datakit.infilling.formats import Format
from datakit.infilling.undoing import Reading
from datakit.kinds.digests import Digests, Notes
from datakit.kinds.settings import MakingSettings
from datakit.runtime.run import Run
from datakit.shards.examples import Example, Examples
from datakit.shards.ledger import Account, Ledger
from datakit.shards.manifest import TokenManifest
from datakit.sources.corpus import Portion, SourcePortion
from datakit.tokenization.encoder import Encoder
from datakit.tokenization.tokenizer import Tokenizer

S = TypeVar("S", bound=MakingSettings)


class Maker(Protocol):
    """Turns batches of documents into examples. A worker keeps one from task to task."""

    def screen(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Mark the documents that can be dropped without tokenizing them."""

    def make(self, batch: pa.RecordBatch, ledger: Ledger) -> Examples:
        """The examples of documents that have passed `screen`. Settles those documents in the ledger."""


class Document(NamedTuple):
    """A document of the sources, as `verify` reads it again."""

    source: str
    text: str
    repository: str
    path: str


class Mismatch(Exception):
    """How a document's examples differ from it, where an undoer can say more than that they do."""


class Undoer(ABC, Generic[S]):
    """Reads examples of one kind back, for `verify` and `inspect`. `formats` are all those in the output."""

    # False for a kind that samples its documents. Which of them have examples may then differ from draw to draw.
    keeps_all_text: ClassVar[bool] = True

    def __init__(self, formats: Sequence[Format], tokenizer: Tokenizer) -> None:
        self.formats = formats
        self.tokenizer = tokenizer

    @abstractmethod
    def read(self, example: Example) -> Reading | None:
        """Where the example's text lies. None if it is no sound example of this kind."""

    @abstractmethod
    def matches(self, document: Document, settings: S, digests: Digests) -> bool:
        """Whether the pieces that were noted for this document spell it. May raise `Mismatch`."""

    def fault(self, example: Example) -> str | None:
        """What is wrong with an example that `read` accepts, as far as that shows without its source."""
        return None

    def note(self, example: Example, reading: Reading, notes: Notes) -> None:
        """Keep what `matches` will need of this example."""
        notes.add(example.source, example.piece, self.spell(reading.text_ids(example.ids)))

    def documents_started(self, example: Example, reading: Reading) -> int:
        """How many documents have their first piece in this example."""
        return int(example.piece == 0)

    def roles(self, reading: Reading) -> dict[int, str]:
        """What `inspect` calls the text that starts at each of these positions. All other text is "text"."""
        return {}

    @functools.cached_property
    def encoder(self) -> Encoder:
        """On the reference engine, so that a fault of the fast one cannot vouch for itself."""
        return Encoder(self.tokenizer, "tokenizers")

    def spell(self, ids: Array) -> bytes:
        return self.encoder.spell(ids)


class Division(NamedTuple):
    """The documents of each task, and the accounts of any that were dropped while they were divided."""

    portions: Sequence[Portion]
    accounts: list[Account]


@dataclass(frozen=True)
class Kind(ABC, Generic[S]):
    """All that decides a run's examples, apart from the tokenizer. It travels to the workers, so it stays small."""

    settings: S

    undoer: ClassVar[type[Undoer[Any]]]

    @classmethod
    @abstractmethod
    def settle(cls, settings: S, spec: dict[str, Any], config: dict[str, Any]) -> Self:
        """Check the settings, and fill in those that depend on the tokenizer.

        `spec` and `config` are its tokenizer.json and tokenizer_config.json. What is put into `config` is saved.
        """

    @abstractmethod
    def maker(self, encoder: Encoder) -> Maker:
        """Raises if the settings cannot work with this tokenizer."""

    @property
    def formats(self) -> list[Format]:
        """The infill formats that the examples are in."""
        return []

    @property
    def has_labels(self) -> bool:
        return False

    def for_draw(self, draw: int) -> Self:
        """Draw 0 is this kind itself. Each later one is the same with another seed."""
        if draw == 0:
            return self
        seed = xxhash.xxh32_intdigest(f"{self.settings.run.seed} {draw}".encode())
        run = dataclasses.replace(self.settings.run, seed=seed)
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, run=run))

    def warnings(self, manifest: TokenManifest) -> list[str]:
        """What the summary must tell of a finished run, each with its way out."""
        return []

    def divide(self, run: Run, portions: list[SourcePortion], dropped_folder: str) -> Division:
        """A kind whose examples draw on several documents brings them together here."""
        return Division(portions, [])
