"""What a kind of example provides, and the table of all kinds."""

import dataclasses
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, Self

import pyarrow as pa
import xxhash

from datakit.examples.formats import Format
from datakit.examples.reading import ExampleReader, IndexedExample, ParsedExample, S
from datakit.examples.settings import InfillCommand, MakingSettings, TokenizeCommand
from datakit.runtime.run import DataRun
from datakit.settings import from_recorded
from datakit.shards.examples import Example, Examples
from datakit.shards.ledger import Account, Ledger
from datakit.shards.manifest import InputEntry, TokenManifest
from datakit.sources.corpus import Portion, SourcePortion
from datakit.tokenization.encoder import Encoder
from datakit.tokenization.tokenizer import Tokenizer

# Each kind's class, and the settings that ask for it. The first row that fits a run, or can read an example, wins.
# A class is imported only when it is needed.
KINDS: dict[str, Callable[[MakingSettings], bool]] = {
    "repository.making:RepositoryKind": lambda given: isinstance(given, InfillCommand) and given.infill.repo_level,
    "editor.making:EditorKind": lambda given: isinstance(given, InfillCommand) and given.infill.is_editor,
    "infill.making:InfillKind": lambda given: isinstance(given, InfillCommand),
    "text:TextKind": lambda given: not given.source.chat,
    "chat:ChatKind": lambda given: given.source.chat,
}


class Maker(Protocol):
    """Turns batches of documents into examples. A worker keeps one from task to task."""

    def screen(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Mark the documents that can be dropped without tokenizing them."""

    def make(self, batch: pa.RecordBatch, ledger: Ledger) -> Examples:
        """The examples of documents that have passed `screen`. Records each document's fate in the ledger."""


@dataclass(frozen=True)
class Kind(ABC, Generic[S]):
    """All that decides a run's examples, apart from the tokenizer. It is sent to the workers, so it stays small."""

    settings: S

    reader: ClassVar[type[ExampleReader[Any]]]

    @classmethod
    @abstractmethod
    def from_settings(cls, settings: S, spec: dict[str, Any], config: dict[str, Any]) -> Self:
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
        """The kind that makes one copy of --draws. Copy 0 has the run's seed, and each later one has another."""
        if draw == 0:
            return self
        seed = xxhash.xxh32_intdigest(f"{self.settings.run.seed} {draw}".encode())
        run = dataclasses.replace(self.settings.run, seed=seed)
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, run=run))

    def warnings(self, manifest: TokenManifest) -> list[str]:
        """What the user must be told about a finished run."""
        return []

    def divide(
        self, run: DataRun, portions: list[SourcePortion], folder: str
    ) -> tuple[Sequence[Portion], list[Account]]:
        """The documents of each task. A kind whose examples hold several documents brings those together here.

        It also returns the accounts of the documents that it has dropped on the way, and listed in `folder`.
        """
        return portions, []


def _kind_name(settings: MakingSettings) -> str:
    return next(name for name, fits in KINDS.items() if fits(settings))


def kind_class(settings: MakingSettings) -> type[Kind[Any]]:
    kind: type[Kind[Any]] = pkgutil.resolve_name(f"datakit.examples.{_kind_name(settings)}")
    return kind


def recorded_settings(manifest: TokenManifest, entry: InputEntry) -> MakingSettings:
    """The settings with which the examples of one input were made."""
    values = manifest.settings_of(entry)
    command = InfillCommand if "spans" in values else TokenizeCommand  # After `pack`, no key names the command.
    return from_recorded(command, values)


class MixedReader:
    """Reads the examples of an output, in which `pack` may have mixed several kinds."""

    def __init__(self, manifest: TokenManifest, tokenizer: Tokenizer) -> None:
        formats = [Format(**values) for values in manifest.formats]
        used = {_kind_name(each): each for each in (recorded_settings(manifest, entry) for entry in manifest.inputs)}
        self._readers = {name: kind_class(used[name]).reader(formats, tokenizer) for name in KINDS if name in used}
        self._tokenizer = tokenizer

    def of(self, settings: MakingSettings) -> ExampleReader[Any]:
        return self._readers[_kind_name(settings)]

    def read(self, example: Example | IndexedExample) -> tuple[ExampleReader[Any], ParsedExample] | None:
        """The reader of the example's kind, and what it found. None if no kind fits, as when `pack` has cut it."""
        if not isinstance(example, IndexedExample):
            example = IndexedExample.of(example, self._tokenizer)
        for reader in self._readers.values():
            parsed = reader.read(example)
            if parsed:
                return reader, parsed
        return None
