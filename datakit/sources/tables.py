"""A table's rows as documents. Arrow's batches need no Python object for each row, and the records of JSON and CSV do.

Both go through the same steps: a row that holds a list of files becomes one row for each file, the text becomes the
content, and `_labelled` gives each document its name, language and other labels.
"""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from datakit import documents, languages
from datakit.arrays import ragged
from datakit.chats import layouts
from datakit.chats.values import Unusable
from datakit.documents import BATCH_BYTES, EXCLUDED, OTHER_LANGUAGE
from datakit.sources import batches, columns, notebooks, side_columns, streams, walking
from datakit.sources.batches import SourceDocument, strings
from datakit.sources.columns import ColumnRoles
from datakit.sources.formats import FORMATS, NumberedRecord
from datakit.sources.inputs import TEXT, BadDocument, Damaged, Input, note
from datakit.sources.settings import SourceSettings

_LARGEST_LAST_BATCH = BATCH_BYTES * 5 // 4  # Or batches that were sized by their mean row would each leave a sliver.
_KINDS = {list: "a list", dict: "an object", bool: "true or false"}
# `walking.is_autosaved` as a regular expression, for a whole column of paths.
_AUTOSAVED = "|".join(
    [
        *(f"(^|/){re.escape(folder)}/" for folder in walking.AUTOSAVE_FOLDERS),
        *(f"(^|/){re.escape(start)}[^/]*$" for start in walking.AUTOSAVE_STARTS),
        *(f"(?i:{re.escape(end)})$" for end in walking.AUTOSAVE_ENDS),
    ]
)

Arrays = dict[str, pa.Array]


def from_arrow(
    input: Input,
    batch: pa.RecordBatch,
    rows_before: int,
    roles: ColumnRoles,
    settings: SourceSettings,
    texts: Iterator[memoryview] | None = None,
) -> Iterator[pa.RecordBatch]:
    """If the batch was read without its column of text, `texts` gives the text of each document."""
    own = dict(zip(batch.schema.names, batch.columns, strict=True))
    shared: Arrays = {}
    rows = np.arange(len(batch))
    file_numbers = np.zeros(len(batch), np.int64)
    if roles.files:
        shared = {roles.flat_name(name): array for name, array in own.items()}
        own, rows, file_numbers = _files_in(batch[roles.files])
    if texts is not None:
        contents = _gathered(_from_bytes(text, settings) for text in itertools.islice(texts, len(rows)))
    elif settings.chat or isinstance(own[roles.text].type, pa.JsonType):
        numbers = (rows + rows_before + 1).tolist()
        contents = _gathered(_from_row(input, own, row, number, roles, settings) for row, number in enumerate(numbers))
    else:
        contents = _text_columns(own[roles.text], settings)
    stop = 0
    for arrays in contents:
        start = stop
        stop += len(arrays["content"])
        for key, name in {**roles.labels, **roles.side}.items():
            array = own[name][start:stop] if name in own else shared[name].take(ragged.to_arrow(rows[start:stop]))
            arrays[key] = _as_labels(array) if key in roles.labels else array
        yield _labelled(input, rows[start:stop] + rows_before + 1, file_numbers[start:stop], arrays, settings)


def _files_in(lists: pa.Array) -> tuple[Arrays, NDArray[np.int64], NDArray[np.int64]]:
    """The fields of all the rows' files, without a copy, and each file's row and its number in that row."""
    files = lists.flatten()
    counts = _numbers(lists.value_lengths())
    rows = np.repeat(np.arange(len(lists)), counts)
    file_numbers = np.arange(len(files)) - ragged.offsets_of(counts)[rows] + 1
    return dict(zip([field.name for field in files.type], files.flatten(), strict=True)), rows, file_numbers


def _numbers(array: pa.Array) -> NDArray[np.int64]:
    """Integers, with 0 for null."""
    return ragged.to_numpy(pc.coalesce(array.cast(pa.int64()), ragged.to_arrow(np.zeros(1, np.int64))[0]))


def _gathered(found: Iterable[SourceDocument]) -> Iterator[Arrays]:
    return map(batches.to_columns, batches.gather(found))


def _text_columns(texts: pa.Array, settings: SourceSettings) -> Iterator[Arrays]:
    """For each batch of documents, the columns that follow from its texts."""
    offsets = ragged.offsets_of(text_lengths(texts))
    start = 0
    while start < len(texts):
        room = _LARGEST_LAST_BATCH if offsets[-1] - offsets[start] < _LARGEST_LAST_BATCH else BATCH_BYTES
        stop = int(np.searchsorted(offsets, offsets[start] + room, "right")) - 1
        stop = min(max(stop, start + 1), start + batches.MAX_ROWS)
        content = _as_strings(texts[start:stop])
        if content.null_count:
            content = pc.coalesce(content, strings([""])[0])
        own = ragged.from_column(content)
        if own.lengths.max() <= settings.max_document_bytes and _is_valid(content):
            yield batches.empty_columns(len(content)) | {"content": content}
        else:
            yield from _gathered(_from_bytes(own.item(row).data, settings) for row in range(len(content)))
        start = stop


def text_lengths(texts: pa.Array) -> NDArray[np.int64]:
    """A dictionary is not expanded for this: a few kilobytes of one may stand for gigabytes."""
    if pa.types.is_dictionary(texts.type):
        return _numbers(ragged.to_arrow(text_lengths(texts.dictionary)).take(texts.indices))
    return ragged.from_column(_as_strings(texts)).lengths


def _from_bytes(text: memoryview, settings: SourceSettings) -> SourceDocument:
    """The document of a stored text, which may be too large or not UTF-8."""
    try:
        if len(text) > settings.max_document_bytes:
            raise batches.too_large(settings)
        data = bytes(text)
        with contextlib.suppress(UnicodeError):
            if data.isascii() or data.decode():
                return SourceDocument(0, data)
        content, repaired = streams.decode_file(data, settings.fallback_encoding)
    except BadDocument as bad:
        return batches.dropped(0, "", bad)
    return SourceDocument(0, content, repaired=repaired)


def _as_strings(array: pa.Array) -> pa.Array:
    """The column as large_string, not yet validated."""
    if pa.types.is_dictionary(array.type):
        array = _as_strings(array.dictionary).take(array.indices)
    return array if array.type == pa.large_string() else array.cast(pa.large_binary()).view(pa.large_string())


def _is_valid(array: pa.Array) -> bool:
    is_ascii = ragged.from_column(array).values.max(initial=0) < 0x80
    try:
        array.validate(full=not is_ascii)
    except pa.ArrowInvalid:
        return False
    return True


def _as_labels(array: pa.Array) -> pa.Array:
    """Valid text, with null for an empty one. A list is one of licenses."""
    if pa.types.is_nested(array.type):
        lists = array.cast(pa.large_list(pa.large_string()))
        array = pc.binary_join(lists, strings([" AND "])[0])
        if lists.flatten().null_count or _rows_matching(array, " OR ").any():
            array = strings([_all_of(each or []) for each in lists.to_pylist()])
    array = _as_strings(array)
    if not _is_valid(array):
        values = array.view(pa.large_binary()).to_pylist()
        return strings([value.decode(errors="backslashreplace") if value else None for value in values])
    return _only_where(ragged.from_column(array).lengths > 0, array)


def _only_where(mask: NDArray[np.bool_], texts: pa.Array) -> pa.Array:
    return texts if mask.all() else pc.if_else(ragged.to_arrow(mask), texts, strings([None])[0])


def _from_row(
    input: Input, arrays: Arrays, row: int, number: int, roles: ColumnRoles, settings: SourceSettings
) -> SourceDocument:
    """The document of one row of a chat's columns, or of a text column that holds JSON."""
    try:
        try:
            record = {name: _python_value(arrays[name][row]) for name in roles.chat or [roles.text]}
        except ValueError:
            raise BadDocument("the row holds text that is not UTF-8, or broken JSON. Mend or remove it.") from None
        return _from_record(record, number, roles, settings, padded=True)
    except BadDocument as bad:
        return batches.dropped(number, f"{input.name}:{number}", bad)


def _python_value(scalar: pa.Scalar) -> Any:
    value = scalar.as_py(maps_as_pydicts="lossy")
    return _with_json_decoded(value, scalar.type) if _holds_json(scalar.type) else value


@functools.lru_cache(maxsize=64)
def _holds_json(kind: pa.DataType) -> bool:
    return "arrow.json" in str(kind)


def _with_json_decoded(value: Any, kind: pa.DataType) -> Any:
    """Arrow gives a value of its JSON type as the text of that JSON."""
    if value is not None and isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(value, list):
        return [_with_json_decoded(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        is_map = pa.types.is_map(kind)
        return {key: _with_json_decoded(v, kind.item_type if is_map else kind[key].type) for key, v in value.items()}
    return value


def from_records(
    input: Input, records: Iterable[NumberedRecord], roles: ColumnRoles, settings: SourceSettings
) -> Iterator[pa.RecordBatch]:
    """A record is a dict, a BadDocument, or a SourceDocument that its reader could make faster."""
    return from_documents(input, _documents(input, records, roles, settings), settings)


def _documents(
    input: Input, records: Iterable[NumberedRecord], roles: ColumnRoles, settings: SourceSettings
) -> Iterator[SourceDocument]:
    side_among = functools.lru_cache(maxsize=256)(functools.partial(columns.side_names, input, roles, settings))
    is_all_text = FORMATS[input.format].is_all_text
    number = 0
    line = 0
    try:
        for number, line, whole in records:
            if type(whole) is SourceDocument:
                yield whole
                continue
            for file_number, record in _files_of(whole, roles):
                try:
                    document = _from_record(record, number, roles, settings)
                except BadDocument as bad:
                    document = batches.dropped(number, f"{input.name}:{line}", bad)
                if (input.tested or input.keeps_others) and isinstance(record, dict):
                    document.side_values = side_columns.side_values(
                        record, side_among(tuple(record)), roles, is_all_text
                    )
                document.file_number = file_number
                yield document
    except Damaged as damage:
        place = f"{input.name}:{damage.line or line + 1}"
        note(f"{place}: the file cannot be read from here on, so any further records in it are lost.")
        yield batches.dropped(number + 1, place, damage)


def _files_of(record: Any, roles: ColumnRoles) -> Iterable[tuple[int, Any]]:
    """Each file of a record that holds a list of them, with its number and the record's other values."""
    if roles.files is None or not isinstance(record, dict):
        return [(0, record)]
    files = record.get(roles.files, "missing")
    if files is None:
        return []
    if not columns.is_list(files):
        return [(0, BadDocument(f'"{roles.files}" is not a list of files. Mend or remove the record.'))]
    shared = {roles.flat_name(name): value for name, value in record.items() if name != roles.files}
    found = ({roles.text: None} if file is None else file for file in files)
    return enumerate((shared | file if isinstance(file, dict) else file for file in found), 1)


def _from_record(
    record: Any, number: int, roles: ColumnRoles, settings: SourceSettings, padded: bool = False
) -> SourceDocument:
    """Raises BadDocument. A record is `padded` if its format fills the keys that it lacks with nulls."""
    if isinstance(record, BadDocument):
        raise record
    if isinstance(record, list if settings.chat else str):
        record = {roles.text: record}
    if not isinstance(record, Mapping):
        raise BadDocument('the record is not an object. Write records like {"text": "..."}.')
    try:
        if settings.chat:
            text = layouts.to_json(record, settings.column, padded, settings.template_columns)
        else:
            text = _text(record, roles.text, settings)
    except Unusable as error:
        raise BadDocument(str(error), error.reason) from None
    content, repaired = streams.encode(text)
    if len(content) > settings.max_document_bytes:
        raise batches.too_large(settings)
    values: dict[str, Any] = {name: record.get(column) for name, column in roles.labels.items()}
    if not roles.late.keys().isdisjoint(record):
        for column, name in roles.late.items():
            values[name] = values.get(name) or record.get(column)
    if isinstance(values.get("license"), list):
        values["license"] = _all_of(values["license"])
    labels: dict[str, Any] = {name: _label(value) for name, value in values.items()}
    return SourceDocument(number, content, repaired=repaired, **labels)


def _text(record: Mapping[str, Any], column: str, settings: SourceSettings) -> str:
    # Sets that were joined spell the column in several ways.
    key = column if column in record else next((k for k in record if k.strip().lower() == column.strip().lower()), None)
    if key is None:
        raise BadDocument(columns.missing(record, settings, column))
    text = record[key]
    if text is None or text != text:  # pandas writes a missing text as NaN.
        return ""
    if not isinstance(text, str):
        kind = _KINDS.get(type(text), "a number")
        raise BadDocument(f'"{key}" holds {kind}, not text. Mend the record, or choose another column with --column.')
    return text


def _label(value: Any) -> str | None:
    return value if type(value) is str and value else None


def _all_of(licenses: list[Any]) -> str:
    terms = list(filter(_label, licenses))
    return " AND ".join(f"({term})" if " OR " in term and len(terms) > 1 else term for term in terms)


def from_documents(input: Input, found: Iterable[SourceDocument], settings: SourceSettings) -> Iterator[pa.RecordBatch]:
    for held in batches.gather(found):
        numbers = np.array([document.source for document in held], np.int64)
        file_numbers = np.array([document.file_number for document in held], np.int64)
        arrays = batches.to_columns(held)
        if input.tested or input.keeps_others:
            arrays |= side_columns.from_records([document.side_values or {} for document in held])
        yield _labelled(input, numbers, file_numbers, arrays, settings)


def _labelled(
    input: Input, numbers: NDArray[np.int64], file_numbers: NDArray[np.int64], arrays: Arrays, settings: SourceSettings
) -> pa.RecordBatch:
    """The batch, with each row's source and language. Rows that --lang or --exclude rule out are dropped."""
    partition = columns.partitions(input)
    for name, column in columns.labels_among(list(partition)).items():
        if arrays[name].null_count == len(numbers):
            arrays[name] = strings([partition[column]] * len(numbers))
    source = _joined(strings([input.name])[0], ":", ragged.to_arrow(numbers))
    if file_numbers.any():  # "stack.parquet:812:3/src/Main.java" is the third file of row 812.
        arrays["repository"] = pc.coalesce(arrays["repository"], source)
        in_row = _joined(source, ":", ragged.to_arrow(file_numbers))
        named = pc.coalesce(_joined(in_row, "/", arrays["path"]), in_row)
        source = pc.if_else(ragged.to_arrow(file_numbers > 0), named, source)
    if "source" in arrays:
        source = pc.coalesce(_joined(strings([input.source_prefix])[0], "", _as_labels(arrays["source"])), source)
    is_hash = _rows_matching(arrays["commit"], "^[0-9a-fA-F]{7,64}$")  # Some tables have a message or a diff there.
    arrays["commit"] = _only_where(is_hash, arrays["commit"])
    keys = _language_keys(arrays["path"])
    language, wanted = _languages(keys, arrays["language"], languages.Selection(settings.lang))
    batch = batches.from_columns(arrays | {"source": source, "language": language})
    if input.format == TEXT:  # The lines of a file, which was chosen as a whole.
        return batch
    batch = documents.drop(batch, ~wanted, OTHER_LANGUAGE)
    if settings.exclude:
        pairs = zip(batch["source"].to_pylist(), batch["path"].to_pylist(), strict=True)
        batch = documents.drop(batch, np.array([_is_excluded(*pair, settings.exclude) for pair in pairs]), EXCLUDED)
    if settings.chat or input.source_prefix is not None:
        return batch
    batch = documents.drop(batch, _rows_matching(batch["path"], _AUTOSAVED), "autosaved")
    is_notebook = _rows_matching(keys, r"(?i)^\.ipynb$") | _rows_matching(language, f"^{languages.JUPYTER}$")
    return _with_scripts(batch, np.flatnonzero(is_notebook & documents.is_kept(batch)).tolist())


def _joined(first: Any, separator: str, second: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(first, second.cast(pa.large_string()), strings([separator])[0])


def _rows_matching(texts: pa.Array, pattern: str) -> NDArray[np.bool_]:
    if texts.null_count == len(texts):
        return np.zeros(len(texts), bool)
    return _numbers(pc.match_substring_regex(texts, pattern)) > 0


def _is_excluded(source: str, path: str | None, patterns: tuple[str, ...]) -> bool:
    """A pattern may also be a row's name, or start as the name of a cleaned file does."""
    if source in patterns:
        return True
    return path is not None and walking.is_excluded(path, patterns, [source.removesuffix(path)])


def _with_scripts(batch: pa.RecordBatch, rows: list[int]) -> pa.RecordBatch:
    """The batch with the notebooks in these rows as scripts."""
    if not rows:
        return batch
    contents = ragged.from_column(batch["content"])
    scripts = {}
    labels = batch.select(["language", "reason", "detail"]).to_pydict()
    for row in rows:
        script = contents.item(row).tobytes()
        try:
            if notebooks.is_notebook(script):
                script, labels["language"][row] = notebooks.to_script(script)
        except BadDocument as bad:
            script = b""
            labels["reason"][row] = bad.reason
            labels["detail"][row] = bad.detail
        scripts[row] = np.frombuffer(script, np.uint8)
    for name, values in labels.items():
        batch = documents.with_column(batch, name, strings(values))
    return documents.with_column(batch, "content", ragged.to_strings(ragged.replace_items(contents, scripts)))


def _languages(keys: pa.Array, spelled: pa.Array, selection: languages.Selection) -> tuple[pa.Array, NDArray[np.bool_]]:
    """Each row's language, and whether it is selected. Each distinct pair of extension and name is judged once."""
    if keys.null_count == spelled.null_count == len(keys):
        return spelled, np.ones(len(keys), bool)
    distinct_keys, key_index = _distinct(keys)
    names, name_index = _distinct(spelled)
    pairs, pair_index = _distinct(ragged.to_arrow(key_index * len(names) + name_index))
    judged = [selection.judge(distinct_keys[pair // len(names)], names[pair % len(names)]) for pair in pairs]
    language, wanted = zip(*judged, strict=True)
    return strings(language).take(ragged.to_arrow(pair_index)), np.array(wanted)[pair_index]


def _distinct(array: pa.Array) -> tuple[list[Any], NDArray[np.int64]]:
    encoded = array.dictionary_encode(null_encoding="encode")
    return encoded.dictionary.to_pylist(), ragged.to_numpy(encoded.indices).astype(np.int64)


def _language_keys(path: pa.Array) -> pa.Array:
    """The end of each path, from its last dot or slash. It tells the language as the whole path does."""
    if path.null_count == len(path):
        return path
    values, offsets = ragged.from_column(path)
    marks = np.append(-1, np.flatnonzero((values == ord(".")) | (values == ord("/"))))
    last_marks = marks[np.searchsorted(marks, offsets[1:]) - 1]
    cuts = np.repeat(offsets, 2)[:-1]
    cuts[1::2] = np.maximum(last_marks, offsets[:-1])
    starts_and_ends = ragged.to_strings(ragged.Ragged(values, cuts))
    ends = starts_and_ends.take(ragged.to_arrow(np.arange(1, 2 * len(path), 2)))
    keep_whole = path.is_null()
    for name in languages.DOTTED_FILE_NAMES:
        keep_whole = pc.or_kleene(keep_whole, pc.ends_with(pc.ascii_lower(path), name))
    return pc.if_else(keep_whole, path, ends)
