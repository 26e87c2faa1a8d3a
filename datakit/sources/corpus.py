"""Sources as tasks, for every command that reads documents. Tasks follow from the input, never from the workers."""

import contextlib
import functools
import logging
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from datakit import documents, storage
from datakit.errors import DatakitError, UsageError
from datakit.runtime.run import NothingToKeep, Run
from datakit.runtime.tasks import Task
from datakit.shards.manifest import InputEntry, Shard
from datakit.sources import columns, extents, extras, in_memory, notes, partitions, scanning, streams
from datakit.sources.arguments import Paths, described, path_list, source_list
from datakit.sources.discovery import discover
from datakit.sources.formats import TABLES, reader_of
from datakit.sources.inputs import FILE, Extent, Input
from datakit.sources.portions import VALIDATION, Portion, SourcePortion
from datakit.sources.settings import ReadingSettings, SourceSettings
from datakit.sources.splits import TRAIN

__all__ = ["VALIDATION", "Corpus", "Paths", "Portion", "SourcePortion", "path_list", "source_list"]

_SMALLEST_TASK = 8 << 20
_LARGEST_TASK = 128 << 20
_ENOUGH_TASKS = 128


class Corpus:
    """The files of the sources. Making one checks them, and writes nothing in `out`.

    With `other_columns`, every batch has those of the tables too: `schema` and `notes` are whole after `portions`.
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
        self._where = _start_where(source)
        self._saved = in_memory.Saved(self._given)
        self.schema = documents.SCHEMA
        self.notes: list[str] = []
        with notes.collecting() as noted:
            self._inputs = discover(self._saved.paths, source, out)
            self._check_flags()
        self._keep_notes(noted)
        _check_outside(self._inputs, out)
        if other_columns:
            self._change_tables(keeps_others=True)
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
        """What tells the inputs from others. A run needs it last before it writes, so --where is checked only now."""
        self._check_where()
        return {input.name: f"{input.split}:{input.size}:{self._saved.stamp(input)}" for input in self._inputs}

    @property
    def _tables(self) -> list[Input]:
        return [input for input in self._inputs if input.format in TABLES]

    def _change_tables(self, **changes: Any) -> None:
        self._inputs = [replace(input, **changes) if input.format in TABLES else input for input in self._inputs]

    def _check_flags(self) -> None:
        if self._where and not self._tables:
            raise UsageError(
                "--where chooses rows of tables, and no source is one. For files, use --lang or --exclude."
            )
        if self._where and len(self._tables) < len(self._inputs):
            notes.note("--where has no say over the sources that are not tables. They are read whole.")
        valid_by = self._settings.valid_by
        if valid_by in columns.LABELS and self._tables:
            _check_label(self._tables[0], valid_by, self._source)
        if valid_by == "repository" and not self._tables and len({input.repository for input in self._inputs}) == 1:
            notes.note("--valid-by repository: the sources are one repository, so one split gets every file.")

    def _check_where(self) -> None:
        if self._where and not any(input.tested for input in self._inputs):
            self._change_tables(tested=self._where.check(self._tables, self._source))

    def _keep_notes(self, noted: list[str]) -> None:
        for message in noted:
            if len(self.notes) == notes.MOST_NOTES:
                message = "There is more to say of the sources than these notes do."
            if len(self.notes) <= notes.MOST_NOTES and message not in self.notes:
                logging.getLogger("datakit").warning("%s", message)
                self.notes.append(message)

    def describe(self) -> list[InputEntry]:
        """The manifest's `inputs`."""
        places = [described(given) for given in self._given]
        return [InputEntry(places, len(self._inputs), sum(input.size for input in self._inputs))]

    def portions(self, run: Run, name: str = "") -> list[SourcePortion]:
        """Scan the inputs, and divide them into tasks. Each further corpus of a run needs a `name`."""
        self._check_where()
        if run.settings.executor != "local":
            self._inputs = self._saved.shared(self._inputs, run.scratch("tables"))
        found, extra_types = self._scan(run, name)
        others = extras.named(extra_types, extras.OTHER)
        self.schema = pa.schema([*documents.SCHEMA, *others.values()])
        inputs = [replace(input, tested=()) if input.tested else input for input in self._inputs]
        target = self._settings.task_bytes or _SMALLEST_TASK
        tasks = list(extents.divide(inputs, found, self._source, target))
        even_share = sum(size for _, size in tasks) // _ENOUGH_TASKS
        if not self._settings.task_bytes and even_share > 2 * target:
            tasks = list(extents.divide(inputs, found, self._source, min(even_share, _LARGEST_TASK)))
        numbers: Counter[str] = Counter()
        portions = []
        for contents, size in tasks:
            split = contents[0][0].split
            portions.append(SourcePortion(split, numbers[split], size, contents, self._source, self._settings, others))
            numbers[split] += 1
        return portions

    def _scan(self, run: Run, name: str) -> tuple[dict[str, list[Extent]], pa.Schema]:
        """Each input's extents, and the types of the tables' extra columns."""
        planned = scanning.plan_scans(self._inputs)
        largest = scanning.largest_in_place(self._inputs)
        spools = [run.scratch(f"spool{name}", f"{number}.arrows") for number in range(len(planned))]
        tasks = [
            Task(scanning.scan, (ranges, self._source, largest, spool), sum(len(part) for _, part in ranges))
            for ranges, spool in zip(planned, spools, strict=True)
        ]
        scans = run.stage(f"scan{name}", tasks, cheap_to_redo=True)
        scanned_types = [pa.ipc.read_schema(pa.py_buffer(scanned.extra_types)) for scanned in scans]
        extra_types = extras.unify([*scanned_types, extras.partition_types(self._inputs)])
        found: dict[str, list[Extent]] = {}
        for ranges, spool, scanned in zip(planned, spools, scans, strict=True):
            for position, (input, _) in enumerate(ranges):
                if self._where and input.tested:
                    scanned.extents[position] = self._where.judge(input, scanned.extents[position], spool, extra_types)
            scanning.by_input(ranges, scanned, spool, found)
            self._keep_notes(scanned.notes)
        return found, extra_types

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


def _start_where(settings: SourceSettings) -> Any:
    if settings.where is None:
        return None
    from datakit.sources.where import Where

    return Where(settings.where)


def _check_label(table: Input, label: str, settings: SourceSettings) -> None:
    names = list(partitions.of(table))
    with contextlib.suppress(streams.Damaged):
        for column in reader_of(table).fields(streams.streamed(table), settings):
            names.append(column.name)
            if label in columns.labels_among(names):
                return
        raise DatakitError(
            f"{table.name}: no column of each row's {label} (found: {columns.listed(names)}). "
            f'Name one "{label}", or leave out --valid-by.'
        )


def _check_outside(inputs: Sequence[Input], out: str) -> None:
    """--overwrite would remove such a table before it is read. Source files are never removed, and are many."""

    def place(path: str) -> str:
        return path if storage.is_url(path) else os.path.realpath(path)

    inside = place(out) + "/"
    for input in inputs:
        if input.format != FILE and place(input.location).startswith(inside):
            raise UsageError(f"{input.location}: is both an input and inside --out. Choose another --out.")
