"""The values and types of a table's *side columns*: those that --where tests, and the others, which `clean` keeps.

A reader adds them to its batches under a prefix, with whatever types each batch has. The scan collects those types,
`unify` finds one schema for the run, and `conform` brings each batch to it.
"""

import contextlib
import itertools
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from datakit.documents import ATTRIBUTES, SCHEMA
from datakit.errors import DatakitError
from datakit.sources.batches import strings
from datakit.sources.columns import OTHER, SIDE, TESTED, ColumnRoles, listed, partitions
from datakit.sources.inputs import Input
from datakit.sources.streams import encode

_STRING = pa.large_string()
_MOST_SIDE_COLUMNS = 2000
_MOST_FIELDS = 500  # A side column with more nested fields, or deeper ones, is kept as JSON text.
_DEEPEST = 24
_INTEGER = r"-?(0|[1-9]\d{0,17})"
_DECIMALS = {
    TESTED: r"-?\d{0,15}\.\d+([eE][-+]?\d+)?",
    OTHER: r"-?(0|[1-9]\d{0,14})\.(0|\d{0,16}[1-9])",  # What is kept must not change: 1.10 may be a version.
}


def from_values(values: list[Any]) -> pa.Array:
    """Python values as a column. Where they have no common type, each is JSON text."""
    kinds = set(map(type, values)) - {type(None)}
    if not kinds:
        return pa.nulls(len(values))
    if kinds != {str} and not (bool in kinds and len(kinds) > 1):
        with contextlib.suppress(pa.ArrowException, OverflowError, TypeError, UnicodeError, RecursionError):
            if kinds.isdisjoint((dict, list)) or not _is_unwieldy(pa.infer_type(values)):
                return pa.array(values)
    return _as_text(values)


def _is_unwieldy(kind: pa.DataType) -> bool:
    """Objects whose keys vary by row would take a field for each key, and so quadratic time and memory."""
    level = [kind]
    fields = 0
    for _ in range(_DEEPEST):
        level = [each.field(index).type for each in level for index in range(each.num_fields)]
        fields += len(level)
    return bool(level) or fields > _MOST_FIELDS


def _json_text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _as_text(values: list[Any]) -> pa.Array:
    return strings([_json_text(value) for value in values])


def side_values(
    record: dict[str, Any], side: Mapping[str, str], roles: ColumnRoles, is_all_text: bool
) -> dict[str, Any]:
    """A record's values for these side columns. Keys that vary by row share one column, which holds JSON."""
    values = {key: record[name] for key, name in side.items() if record[name] or not is_all_text}
    if roles.common_keys is not None:
        rare = [key for key in values if key.startswith(OTHER) and side[key] not in roles.common_keys]
        values[OTHER + "other_keys"] = _json_text({side[key]: values.pop(key) for key in rare} or None)
    return values


def from_records(records: list[dict[str, Any]]) -> dict[str, pa.Array]:
    """The `side_values` of a batch's records as columns."""
    names = dict.fromkeys(itertools.chain.from_iterable(records))
    _check_count(names)
    return {encode(name)[0].decode(): from_values([record.get(name) for record in records]) for name in names}


def _check_count(names: Collection[str]) -> None:
    if len(names) > _MOST_SIDE_COLUMNS:
        shown = listed(name.partition(":")[2] for name in names)
        raise DatakitError(
            f"The tables have more than {_MOST_SIDE_COLUMNS:,} columns besides the text ({shown}). "
            "Remove some, or put them into one nested column."
        )


def side_types(batch: pa.RecordBatch, is_all_text: bool) -> pa.Schema:
    """Where every value `is_all_text`, as in CSV, a column has the type that all its values spell."""
    names = [name for name in batch.schema.names if name.startswith(SIDE)]
    return pa.schema([(name, _spelled_type(name, batch[name]) if is_all_text else batch[name].type) for name in names])


def _spelled_type(name: str, texts: pa.Array) -> pa.DataType:
    import pyarrow.compute as pc

    if texts.null_count == len(texts):
        return pa.null()
    decimal = _DECIMALS[TESTED if name.startswith(TESTED) else OTHER]
    patterns = {pa.int64(): _INTEGER, pa.float64(): f"{_INTEGER}|{decimal}", pa.bool_(): "(?i)true|false"}
    for kind, pattern in patterns.items():
        if pc.all(pc.match_substring_regex(texts, f"^({pattern})$")).as_py():
            return kind
    return _STRING


def partition_types(inputs: Sequence[Input]) -> pa.Schema:
    values: dict[str, list[str | None]] = {}
    for input in inputs:
        for name, value in _side_partitions(input).items():
            values.setdefault(name, []).append(value)
    return pa.schema([(name, _spelled_type(name, strings(texts))) for name, texts in values.items()])


def _side_partitions(input: Input) -> dict[str, str | None]:
    values = partitions(input) if input.tested or input.keeps_others else {}
    found = {TESTED + name: values[name] for name in input.tested if name in values}
    return found | {OTHER + name: value for name, value in values.items() if input.keeps_others}


def unify(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Types that hold the values of them all. Where there is none, it is text."""
    types: dict[str, pa.DataType] = {}
    for field in itertools.chain.from_iterable(schemas):
        kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        if types.setdefault(field.name, kind) != kind:
            try:
                both = [pa.schema({"value": each}) for each in (types[field.name], kind)]
                kind = pa.unify_schemas(both, promote_options="permissive").field(0).type
            except pa.ArrowException:
                kind = _STRING
            types[field.name] = _STRING if _is_unwieldy(kind) else kind
    _check_count(types)
    return pa.schema(types)


def public_fields(types: pa.Schema, prefix: str) -> dict[str, pa.Field]:
    """The side columns of one kind: for each one's name in a batch, its field as users see it."""
    own = {field.name.removeprefix(prefix): field for field in types if field.name.startswith(prefix)}
    reserved = {*SCHEMA.names, *ATTRIBUTES} if prefix == OTHER else set()
    fields = {}
    for name, field in own.items():
        if name in reserved:
            while name in reserved or name in own:
                name = f"input_{name}"
        has_empty_struct = "struct<>" in str(field.type)  # Parquet cannot store one.
        fields[field.name] = pa.field(name, _STRING if has_empty_struct else field.type)
    return fields


def conform(batch: pa.RecordBatch, input: Input, fields: Mapping[str, pa.Field]) -> dict[str, pa.Array]:
    """The batch's column for each field. One that it lacks is its file's partition, or else null."""
    partition = _side_partitions(input)
    present = set(batch.schema.names)
    arrays = {}
    for name, field in fields.items():
        array = batch[name] if name in present else strings([partition.get(name)] * len(batch))
        arrays[field.name] = _converted(array, field.type)
    return arrays


def _converted(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if kind == _STRING and pa.types.is_nested(array.type):
        return _as_text(array.to_pylist())
    try:
        return array.cast(kind, safe=not pa.types.is_floating(kind))
    except pa.ArrowException:  # Arrow does not cast every struct to a wider one.
        return _as_text(array.to_pylist()) if kind == _STRING else pa.array(array.to_pylist(), kind)
