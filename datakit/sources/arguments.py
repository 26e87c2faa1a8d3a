"""The positional arguments of the public functions: paths, and tables in memory.

A table is saved as a temporary Arrow file, which is then read like any other.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from datakit import storage
from datakit.errors import DatakitError, UsageError
from datakit.sources import side_columns
from datakit.sources.inputs import Input, stat

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_BATCH_ROWS = 1000
_DESCRIBED = "in memory: "


def source_list(arguments: Sequence[Any]) -> list[Any]:
    """The positional arguments of a function, each of which is a path, a table in memory, or a list of those."""
    listed: list[Any] = []
    for given in arguments:
        listed += given if isinstance(given, list | tuple) else [given]
    if arguments and not listed:  # Perhaps a glob that matched nothing. The default input is not what was meant.
        raise UsageError("The list of inputs is empty. Give at least one path.")
    for source in listed:
        if not isinstance(source, str | os.PathLike) and not _is_table(source):
            raise UsageError(
                f"A {type(source).__name__} cannot be an input. Give a path, or as a source of documents a "
                "datasets.Dataset, an Arrow table or a DataFrame."
            )
    return [os.fsdecode(source) if isinstance(source, os.PathLike) else source for source in listed]


def path_list(arguments: Sequence[Paths]) -> list[str]:
    """As `source_list`, where only paths will do."""
    listed = source_list(arguments)
    for path in listed:
        if not isinstance(path, str):
            raise UsageError(f"A {type(path).__name__} cannot be an input here. Give the path of an output.")
    return listed


def described(source: Any) -> str:
    if not isinstance(source, str):
        return _DESCRIBED + type(source).__name__
    return os.path.abspath(source) if _is_local(source) else source


def _is_local(source: str) -> bool:
    return not storage.is_url(source) and (os.path.exists(source) or any(wildcard in source for wildcard in "*?["))


def _is_table(source: Any) -> bool:
    """A `datasets.Dataset` or a dict of them by split, an Arrow table, or a pandas or polars DataFrame."""
    if isinstance(source, Mapping):
        return bool(source) and all(not isinstance(split, Mapping) and _is_table(split) for split in source.values())
    has_columns = any(hasattr(type(source), name) for name in ("columns", "column_names"))
    return _is_dataset(source) or (has_columns and hasattr(source, "__arrow_c_stream__"))


def _is_dataset(source: Any) -> bool:
    return hasattr(type(source), "with_format") and hasattr(type(source), "iter")


class SavedTables:
    """The sources as paths. The files of those that were in memory last as long as this does."""

    def __init__(self, sources: Sequence[Any], most_rows: int | None) -> None:
        self._most_rows = most_rows
        self.paths: list[str] = []
        self._checksums: dict[str, str] = {}
        for number, source in enumerate(sources):
            if isinstance(source, str) and source.startswith(_DESCRIBED):
                raise DatakitError(f"A source was {source}. Give it again: datakit.verify(folder, source=data).")
            self.paths.append(source if isinstance(source, str) else self._save(source, number))

    def _save(self, table: Any, number: int) -> str:
        folder = tempfile.mkdtemp(prefix="datakit-")
        weakref.finalize(self, _remove, folder, os.getpid())
        name = os.path.join(folder, f"table-{number + 1}")
        if not isinstance(table, Mapping):
            self._write(table, f"{name}.arrow")
            return f"{name}.arrow"
        storage.write_json(f"{name}/dataset_dict.json", {"splits": [str(split) for split in table]})
        for split, own in table.items():
            if not str(split).replace("-", "_").replace(".", "_").isidentifier() or str(split).startswith("."):
                raise UsageError(f'A split cannot be named "{split}". Use letters, digits and "_".')
            storage.write_json(f"{name}/{split}/state.json", {"_data_files": [{"filename": "data.arrow"}]})
            self._write(own, f"{name}/{split}/data.arrow")
        return name

    def _write(self, table: Any, path: str) -> None:
        writer = None
        rows = 0
        with open(path, "wb") as file:
            for batch in _batches(table):
                writer = writer or pa.ipc.new_stream(file, batch.schema)
                writer.write_batch(batch)
                rows += len(batch)
                if self._most_rows and rows >= self._most_rows:
                    break
            if writer is None:
                raise DatakitError(f"The {type(table).__name__} has no rows. Give one that has.")
            writer.close()
        self._checksums[path] = storage.checksum(path)

    def stamp(self, input: Input) -> str:
        """A table's stamp goes by its content, so that a run with the same data is resumed."""
        return self._checksums.get(input.location, input.stamp)

    def share(self, inputs: list[Input], folder: str) -> None:
        """Copy the tables to a folder that other machines can read, and point their inputs there."""
        for number, input in enumerate(inputs):
            if input.location in self._checksums:
                copy = storage.join(folder, f"{number}.arrow")
                if not storage.exists(copy):
                    with open(input.location, "rb") as file, storage.create(copy) as target:
                        shutil.copyfileobj(file, target)
                self._checksums[copy] = self._checksums.pop(input.location)
                input.location = copy
                input.stamp = stat(copy)[1]


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _batches(table: Any) -> Iterator[pa.RecordBatch]:
    chunks: Iterable[pa.Table]
    if _is_dataset(table):
        rows = table.with_format("arrow").iter(_BATCH_ROWS)  # It follows any selection or shuffle, row by row.
        chunks = (chunk.combine_chunks() for chunk in rows)
    elif hasattr(type(table), "iloc"):
        chunks = [pa.table({str(name): _from_pandas(column) for name, column in table.items()})]
    else:
        chunks = [table.to_arrow() if hasattr(type(table), "to_arrow") else pa.table(table)]
    for chunk in chunks:
        yield from filter(len, chunk.to_batches(_BATCH_ROWS))


def _from_pandas(column: Any) -> pa.Array:
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, UnicodeError, OverflowError):  # Objects of several types.
        return side_columns.from_values(
            [None if missing else value for value, missing in zip(column, column.isna(), strict=True)]
        )
