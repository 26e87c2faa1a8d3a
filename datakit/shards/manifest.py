"""`manifest.json`: what a finished output holds. docs/format.md describes each key."""

from typing import Annotated, Any, Literal

import msgspec

FORMAT_VERSION = 1

OutputKind = Literal["examples", "packed", "documents"]
TOKEN_KINDS: tuple[OutputKind, ...] = ("examples", "packed")
ALL_KINDS: tuple[OutputKind, ...] = (*TOKEN_KINDS, "documents")

# Counts by group and name, as in counts["documents"]["kept"]. Dropped documents are counted by reason, one level down.
Counts = dict[str, dict[str, int | float | dict[str, int]]]


Amount = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]
# A path within the output folder. It is not absolute, and has no "..".
FileName = Annotated[str, msgspec.Meta(pattern=r"^(?!/)(?!(.*/)?\.\.(/|$))[^\x00]+$")]


class Shard(msgspec.Struct):
    file: FileName  # Relative to the output folder: "train/data-00000.arrow".
    split: str
    rows: Amount = 0
    examples: Amount = 0
    tokens: Amount = 0
    bytes: Amount = 0
    checksum: str = ""
    draw: Amount = 0  # With --draws, which copy of the train split it belongs to.


class InputEntry(msgspec.Struct, omit_defaults=True):
    """The sources of one run. An output of `pack` has an entry for each run that went into it."""

    sources: list[str]
    files: int
    bytes: int
    settings: dict[str, Any] | None = None  # After `pack`: those of the run that made the examples.
    prefix: str | None = None  # After `pack`: what was put before each `source`, to keep it unique.


class TokenizerEntry(msgspec.Struct, kw_only=True):
    name: str
    fingerprint: str  # Leaves out the added sentinels.
    checksum: str = ""  # Of the saved files.
    vocab_size: Positive
    eos_id: int
    bos_id: int | None
    pad_id: int | None
    added: list[str]
    engine: str = ""
    engine_reason: str = ""

    def __post_init__(self) -> None:
        for special_id in (self.eos_id, self.bos_id, self.pad_id):
            if special_id is not None and not 0 <= special_id < self.vocab_size:
                raise ValueError(f"the id {special_id} is outside the vocabulary")

    @property
    def padding_id(self) -> int:
        """The id with which a row is padded."""
        return self.eos_id if self.pad_id is None else self.pad_id


class Manifest(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    datakit_version: str | None = None  # Of the release that wrote the output. Recorded since 0.2.0.
    command: str = ""
    settings: dict[str, Any] = {}  # Every setting that affects the output, by its keyword.
    kind: OutputKind
    inputs: list[InputEntry]
    counts: Counts
    notes: list[str] = []  # The run's warnings, such as a guess that changed the data.
    shards: Annotated[list[Shard], msgspec.Meta(min_length=1)]
    side_files: dict[FileName, str] = {}  # The checksum of each other file but run.json. The first outputs have none.

    def count(self, name: str) -> int:
        """The count with a dotted name, such as "documents.kept". It is 0 if the run had no such thing to count."""
        group, _, key = name.partition(".")
        value = self.counts.get(group, {}).get(key, 0)
        return sum(value.values()) if isinstance(value, dict) else int(value)

    @property
    def dropped(self) -> dict[str, int]:
        """How many documents were dropped for each reason, the most common first."""
        by_reason = self.counts.get("documents", {}).get("dropped")
        if not isinstance(by_reason, dict):
            return {}
        return dict(sorted(by_reason.items(), key=lambda item: -item[1]))

    @property
    def draws(self) -> int:
        return 1 + max((shard.draw for shard in self.shards), default=0)

    def settings_of(self, entry: InputEntry) -> dict[str, Any]:
        """The settings with which one input's documents were read."""
        return self.settings if entry.settings is None else entry.settings

    def to_dict(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))


class TokenManifest(Manifest, kw_only=True):
    """The manifest of examples, or of packed rows."""

    seq_len: Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]  # The limit of --seq-len.
    labels: bool  # Whether the shards have that column.
    tokenizer: TokenizerEntry
    formats: list[dict[str, Any]]  # The infill formats in the shards, as `Format.describe` gives them.

    @property
    def fill(self) -> float:
        """The share of the rows' capacity that holds tokens, and not padding."""
        return self.count("tokens.out") / max(self.count("rows.total") * self.seq_len, 1)
