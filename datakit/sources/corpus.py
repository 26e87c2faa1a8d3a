"""Sources as tasks, for every command that reads documents. Tasks follow from the input, never from the workers."""

import contextlib
import functools
import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from datakit import documents, storage
from datakit.errors import DatakitError, UsageError
from datakit.runtime.run import DataRun
from datakit.runtime.tasks import NothingToKeep
from datakit.shards.manifest import InputEntry, Shard
from datakit.sources import columns, formats, hub, scanning, side_columns, streams
from datakit.sources.arguments import Paths, SavedTables, described, path_list, source_list
from datakit.sources.discovery import discover
from datakit.sources.formats import TABLES
from datakit.sources.inputs import (
    FILE,
    MOST_NOTES,
    TRAIN,
    VALIDATION,
    BadDocument,
    Damaged,
    Input,
    collecting_notes,
    note,
    stat,
)
from datakit.sources.portions import Portion, SourcePortion, divide
from datakit.sources.settings import ReadingSettings, SourceSettings

__all__ = [
    "TRAIN",
    "VALIDATION",
    "Corpus",
    "Paths",
    "Portion",
    "SourcePortion",
    "iter_records",
    "path_list",
    "source_list",
]

_SMALLEST_TASK = 8 << 20
_LARGEST_TASK = 128 << 20
_ENOUGH_TASKS = 128


class Corpus:
    """The files of the sources. Making one checks them, and writes nothing in `out`.

    With `other_columns`, every batch has those of the tables too: `schema` and `notes` are whole after `portions`.
    With `as_in_0_1`, it has the files that release 0.1 read, so that `verify` can check that release's outputs.
    """

    def __init__(
        self,
        sources: Sequence[Paths],
        source: SourceSettings,
        settings: ReadingSettings,
        out: str,
        other_columns: bool = False,
        as_in_0_1: bool = False,
    ) -> None:
        self._given = source_list(sources) or ["."]
        self._source = source
        self._settings = settings
        self._saved = SavedTables(self._given, source.limit)
        self.schema = documents.SCHEMA
        self.notes: list[str] = []
        with self._keeping_notes():
            self._inputs = discover(self._saved.paths, source, out, as_in_0_1)
            self._tables = [input for input in self._inputs if input.format in TABLES]
            self._check_valid_by()
            if source.where:
                self._check_where(source.where)
        _check_outside(self._inputs, out)
        for table in self._tables:
            table.keeps_others = other_columns
        self.splits = list(dict.fromkeys(input.split for input in self._inputs))
        if settings.valid_fraction:
            if VALIDATION in self.splits or TRAIN not in self.splits:
                raise UsageError(
                    f"--valid-fraction makes {VALIDATION} out of {TRAIN}, and the sources have the splits "
                    f"{', '.join(self.splits)}. Leave it out, or add --split {TRAIN}."
                )
            self.splits.append(VALIDATION)

    @functools.cached_property
    def stamps(self) -> dict[str, str]:
        """For each input, all that its documents depend on. If one changes, the output is no longer up to date."""
        stamps = {}
        for input in self._inputs:
            stamps[input.name] = f"{input.split}:{input.size}:{self._saved.stamp(input)}"
            labels = (input.commit, input.license, input.vendored, input.generated)
            if labels != (None, None, None, None):
                stamps[input.name] += f":{labels}"
        return stamps

    def _check_valid_by(self) -> None:
        label = self._settings.valid_by
        is_whole = not self._tables and not self._source.limit
        if label == "repository" and is_whole and len({input.repository for input in self._inputs}) == 1:
            raise UsageError(
                "--valid-by repository needs several repositories for --valid-fraction to choose from, and the sources "
                "are one. Use --valid-by path."
            )
        if label not in ("path", "repository") or not self._tables:
            return
        table = hub.streamed(self._tables[0])
        names: dict[str, bool] = {}
        with contextlib.suppress(Damaged):
            if label == "repository" and columns.of_input(table, self._source).files:
                return
            for name in columns.search(table, self._source):
                if name not in names and label in columns.labels_among([name]):
                    return
                names[name] = True
            raise DatakitError(
                f"{table.name}: no column of each row's {label} (found: {columns.listed(names)}). "
                f'Name one "{label}", or leave out --valid-by.'
            )

    def _check_where(self, condition: str) -> None:
        from datakit.sources import where

        names = where.check(condition, self._tables, self._source)
        tested = self._inputs if set(names).issubset(where.OWN_COLUMNS) else self._tables
        for input in tested:
            input.tested = names
        if len(tested) < len(self._inputs):
            note("--where names columns that only the tables have. The sources that are not tables are read whole.")

    @contextlib.contextmanager
    def _keeping_notes(self) -> Iterator[None]:
        with collecting_notes() as noted:
            yield
        for message in noted:
            if len(self.notes) == MOST_NOTES:
                message = "There are more notes about the sources than these."
            if len(self.notes) <= MOST_NOTES and message not in self.notes:
                logging.getLogger("datakit").warning("%s", message)
                self.notes.append(message)

    def describe(self) -> list[InputEntry]:
        """The manifest's `inputs`."""
        places = [described(given) for given in self._given]
        return [InputEntry(places, len(self._inputs), sum(input.size for input in self._inputs))]

    def portions(self, run: DataRun, name: str = "") -> list[SourcePortion]:
        """Scan the inputs, and divide them into tasks. Each further corpus of a run needs a `name`."""
        if run.settings.executor != "local":
            self._saved.share(self._inputs, run.scratch("tables"))
        with self._keeping_notes():
            found, side_types = scanning.scan_all(run, name, self._inputs, self._source)
        others = side_columns.public_fields(side_types, columns.OTHER)
        tested = side_columns.public_fields(side_types, columns.TESTED)
        self.schema = pa.schema([*documents.SCHEMA, *others.values()])
        inputs = [input for input in self._inputs if input.name in found]
        target = self._settings.task_bytes or _SMALLEST_TASK
        tasks = list(divide(inputs, found, self._source, target))
        even_share = sum(size for _, size in tasks) // _ENOUGH_TASKS
        if not self._settings.task_bytes and even_share > 2 * target:
            tasks = list(divide(inputs, found, self._source, min(even_share, _LARGEST_TASK)))
        numbers: Counter[str] = Counter()
        portions = []
        for contents, size in tasks:
            split = contents[0][0].split
            portions.append(
                SourcePortion(split, numbers[split], size, contents, self._source, self._settings, others, tested)
            )
            numbers[split] += 1
        return portions

    def check_found(self, counts: dict[str, Any]) -> None:
        """A table can turn out to hold nothing that was asked for."""
        flags = {
            documents.OTHER_LANGUAGE: f"--lang {','.join(self._source.lang)}",
            documents.EXCLUDED: "--exclude",
            documents.WHERE: f"--where {self._source.where}",
        }
        unwanted = {reason: count for reason, count in counts["documents"]["dropped"].items() if reason in flags}
        if counts["documents"]["read"] == sum(unwanted.values()):
            wanted = f" for {' and '.join(flags[reason] for reason in unwanted)}" if unwanted else ""
            way_out = " and ".join(flags[reason].split()[0] for reason in unwanted) or "the path"
            if self._source.limit:
                wanted += f" among the first {self._source.limit:,}"
                way_out += ", or raise --limit"
            sources = ", ".join(given if isinstance(given, str) else described(given) for given in self._given)
            raise NothingToKeep(f"{sources}: no matching document{wanted}. Check {way_out}.")

    def check_splits(self, shards: Sequence[Shard]) -> None:
        """Refuse an output in which --valid-fraction has left one of its two splits empty."""
        filled = {shard.split for shard in shards if shard.rows}
        if not self._settings.valid_fraction or (TRAIN in filled) == (VALIDATION in filled):
            return
        empty, change = (VALIDATION, "Raise") if TRAIN in filled else (TRAIN, "Lower")
        raise NothingToKeep(
            f"--valid-fraction {self._settings.valid_fraction:g} leaves the split {empty} empty, since the sources "
            f"are so few. {change} it, or leave it out."
        )


def _check_outside(inputs: Sequence[Input], out: str) -> None:
    """--overwrite would remove such a table before it is read. Source files are never removed, and are many."""

    def place(path: str) -> str:
        return path if storage.is_url(path) else os.path.realpath(path)

    inside = place(out) + "/"
    for input in inputs:
        if input.format != FILE and place(input.location).startswith(inside):
            raise UsageError(f"{input.location}: is both an input and inside --out. Choose another --out.")


def iter_records(path: str) -> Iterator[dict[str, Any]]:
    """Each record of one file, with all its columns. A line of a .txt file, or a bare JSON value, is {"text": ...}."""
    location = storage.normalize(path)
    try:
        input = Input(path, location, *stat(location))
        input.format = formats.format_by_signature(streams.head(input)) or formats.format_of(location)
        if formats.without_compression(location).lower().endswith(".txt"):
            yield from _text_lines(input)
            return
        if input.format not in TABLES:
            input.format = "json"
        for _, line, value in formats.reader_of(input).records(input, SourceSettings(quoting="double")):
            if isinstance(value, BadDocument):
                raise DatakitError(f"{path}:{line}: {value.detail}")
            for record in value if isinstance(value, list) else [value]:
                yield record if isinstance(record, dict) else {"text": record}
    except Damaged as damage:
        raise DatakitError(f"{path}: {damage}") from None
    except OSError as error:
        raise DatakitError(f"{path}: {error.strerror or 'cannot be read'}. Check the path.") from None


def _text_lines(input: Input) -> Iterator[dict[str, Any]]:
    with streams.open_text(input) as file:
        for number, line in enumerate(file, 1):
            if streams.encode(line)[1]:
                raise DatakitError(f"{input.name}:{number}: the line is not UTF-8. Save the file as UTF-8.")
            if line.strip():
                yield {"text": line.rstrip("\r\n")}
