"""A table's columns as documents: names, languages and limits, with no Python object for each row."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from datakit import documents, languages
from datakit.arrays import ragged
from datakit.documents import BATCH_BYTES, EXCLUDED, OTHER_LANGUAGE
from datakit.sources import batches, columns, extras, notebooks, partitions, records
from datakit.sources.batches import Document, strings
from datakit.sources.choosing import excluder
from datakit.sources.columns import LABELS, Columns, NoColumn
from datakit.sources.decoding import Undecodable, decode_file, encode
from datakit.sources.inputs import TEXT, Input
from datakit.sources.settings import SourceSettings

_JUPYTER = strings([notebooks.JUPYTER])[0]
_LARGEST_LAST_BATCH = BATCH_BYTES * 5 // 4  # Or batches that were sized by their mean row would each leave a sliver.


def choose(input: Input, schema: pa.Schema, settings: SourceSettings) -> Columns:
    """The columns of a typed table. A label that is not text is left out."""
    chosen = columns.choose(input, schema.names, settings)
    types = {field.name: field.type for field in schema}
    if not settings.chat and not _is_text(types[chosen.text]):
        raise NoColumn(
            f'{input.name}: column "{chosen.text}" holds {types[chosen.text]}, not text '
            f"(found: {', '.join(schema.names)}). Choose another with --column, or read chats with --chat."
        )
    usable = {name for name in chosen.labels.values() if schema.names.count(name) == 1 and _is_text(types[name])}
    chosen = chosen._replace(labels={label: name for label, name in chosen.labels.items() if name in usable})
    unique = [name for name, count in Counter(schema.names).items() if count == 1]
    return chosen._replace(extras=extras.wanted(input, chosen, unique))


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return str(kind).removeprefix("large_").removesuffix("_view") in ("string", "binary", "null")


def from_documents(input: Input, found: Iterable[Document], settings: SourceSettings) -> Iterator[pa.RecordBatch]:
    for held in batches.gather(found):
        numbers = np.array([document.source for document in held], np.int64)
        arrays = batches.to_columns(held)
        if input.tested or input.keeps_others:
            records_extras = [document.extras or {} for document in held]
            for name in dict.fromkeys(name for own in records_extras for name in own):
                arrays[encode(name)[0].decode()] = extras.from_values([own.get(name) for own in records_extras])
        yield _named(input, numbers, arrays, settings)


def from_arrow(
    input: Input, batch: pa.RecordBatch, rows_before: int, chosen: Columns, settings: SourceSettings
) -> Iterator[pa.RecordBatch]:
    for start, stop, arrays in _contents(input, batch, rows_before, chosen, settings):
        for label, name in chosen.labels.items():
            arrays[label] = _labels(batch[name][start:stop])
        for extra, name in chosen.extras.items():
            arrays[extra] = batch[name][start:stop]
        yield _named(input, np.arange(start, stop) + rows_before + 1, arrays, settings)


def _contents(
    input: Input, batch: pa.RecordBatch, rows_before: int, chosen: Columns, settings: SourceSettings
) -> Iterator[tuple[int, int, dict[str, pa.Array]]]:
    """For each batch of documents, the rows where it starts and stops, and the columns that follow from its texts."""
    if settings.chat:
        start = 0
        for held in batches.gather(_chats(input, batch, rows_before, chosen, settings)):
            yield start, start + len(held), batches.to_columns(held)
            start += len(held)
        return
    for start, stop in _cuts(ragged.offsets_of(text_lengths(batch[chosen.text]))):
        content = _as_strings(batch[chosen.text][start:stop])
        if content.null_count:
            content = pc.coalesce(content, strings([""])[0])
        yield start, stop, _text_columns(content, settings)


def text_lengths(texts: pa.Array) -> NDArray[np.int64]:
    """A dictionary is not expanded for this: a few kilobytes of one may stand for gigabytes."""
    if not pa.types.is_dictionary(texts.type):
        return ragged.from_column(_as_strings(texts)).lengths
    lengths = ragged.to_arrow(text_lengths(texts.dictionary)).take(texts.indices)
    zero = ragged.to_arrow(np.zeros(1, np.int64))[0]
    return ragged.to_numpy(pc.coalesce(lengths, zero))


def _cuts(offsets: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
    """The rows where each batch starts and stops."""
    start = 0
    while start < len(offsets) - 1:
        room = _LARGEST_LAST_BATCH if offsets[-1] - offsets[start] < _LARGEST_LAST_BATCH else BATCH_BYTES
        stop = int(np.searchsorted(offsets, offsets[start] + room, "right")) - 1
        stop = min(max(stop, start + 1), start + batches.MAX_ROWS)
        yield start, stop
        start = stop


def _text_columns(content: pa.Array, settings: SourceSettings) -> dict[str, pa.Array]:
    if ragged.from_column(content).lengths.max() > settings.max_document_bytes or not _is_valid(content):
        return batches.to_columns([_mended(content[row : row + 1], settings) for row in range(len(content))])
    nulls = dict.fromkeys([*LABELS, "reason", "detail"], pa.nulls(len(content), pa.large_string()))
    return {"content": content, "repaired": ragged.to_arrow(np.zeros(len(content), bool)), **nulls}


def _mended(one_text: pa.Array, settings: SourceSettings) -> Document:
    """The slow path, for a batch that holds a text which is too large or is not UTF-8."""
    data = ragged.from_column(one_text).values
    if len(data) > settings.max_document_bytes:
        return batches.too_large(0, settings)
    if _is_valid(one_text):
        return Document(0, data.tobytes())
    try:
        content, repaired = decode_file(data.tobytes(), settings.fallback_encoding)
    except Undecodable as error:
        return Document(0, reason=error.reason, detail=error.detail)
    return Document(0, content, repaired=repaired)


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


def _labels(array: pa.Array) -> pa.Array:
    array = _as_strings(array)
    if not _is_valid(array):
        values = array.view(pa.large_binary()).to_pylist()
        return strings([value.decode(errors="backslashreplace") if value else None for value in values])
    empty = ragged.from_column(array).lengths == 0
    return pc.if_else(ragged.to_arrow(empty), strings([None])[0], array) if empty.any() else array


def _chats(
    input: Input, batch: pa.RecordBatch, rows_before: int, chosen: Columns, settings: SourceSettings
) -> Iterator[Document]:
    arrays = {name: batch[name] for name in chosen.chat}
    for row in range(len(batch)):
        number = rows_before + row + 1
        try:
            record = {name: array[row].as_py(maps_as_pydicts="lossy") for name, array in arrays.items()}
            yield records.to_document(record, number, chosen, settings, padded=True)
        except UnicodeError:
            yield batches.malformed(number, f"{input.name}:{number}", "the chat is not UTF-8. Mend or remove the row.")
        except records.BadRecord as bad:
            yield bad.document(number, input, number)


def _named(
    input: Input, numbers: NDArray[np.int64], arrays: dict[str, pa.Array], settings: SourceSettings
) -> pa.RecordBatch:
    """The batch, with each row's source and language. Rows that --lang or --exclude rule out are dropped."""
    partition = partitions.of(input)
    for label, column in columns.labels_among(list(partition)).items():
        if arrays[label].null_count == len(numbers):
            arrays[label] = strings([partition[column]] * len(numbers))
    name, colon = strings([input.name, ":"])
    source = pc.binary_join_element_wise(name, ragged.to_arrow(numbers).cast(pa.large_string()), colon)
    if "source" in arrays:
        prefix, nothing = strings([input.source_prefix, ""])
        source = pc.coalesce(pc.binary_join_element_wise(prefix, _labels(arrays["source"]), nothing), source)
    language, wanted = _languages(arrays["path"], arrays["language"], languages.Selection(settings.lang))
    batch = batches.from_columns(arrays | {"source": source, "language": language})
    batch = documents.drop(batch, ~wanted, OTHER_LANGUAGE)
    if settings.exclude and input.format != TEXT:
        is_excluded = excluder(settings.exclude)
        excluded = [bool(path) and is_excluded(path) for path in batch["path"].to_pylist()]
        batch = documents.drop(batch, np.array(excluded), EXCLUDED)
    has_notebooks = language.null_count < len(language) and pc.any(pc.equal(language, _JUPYTER)).as_py()
    return _with_scripts(batch) if has_notebooks and not settings.chat and input.format != TEXT else batch


def _with_scripts(batch: pa.RecordBatch) -> pa.RecordBatch:
    held = []
    for row in batch.select(["content", "language", "reason", "detail"]).to_pylist():
        document = Document(0, row.pop("content").encode(), **row)
        if document.language == notebooks.JUPYTER and not document.reason:
            try:
                document.content, document.language = notebooks.to_script(document.content)
            except Undecodable as error:
                document = Document(0, reason=error.reason, detail=error.detail)
        held.append(document)
    arrays = batches.to_columns(held)
    for name in ("content", "language", "reason", "detail"):
        batch = documents.with_column(batch, name, arrays[name])
    return batch


def _languages(path: pa.Array, spelled: pa.Array, selection: languages.Selection) -> tuple[pa.Array, NDArray[np.bool_]]:
    """Each row's language, and whether it is selected. Each distinct pair of extension and name is judged once."""
    if path.null_count == spelled.null_count == len(path):
        return spelled, np.ones(len(path), bool)
    keys, key_index = _distinct(_keys(path))
    names, name_index = _distinct(spelled)
    pairs, pair_index = _distinct(ragged.to_arrow(key_index * len(names) + name_index))
    judged = [selection.judge(keys[pair // len(names)], names[pair % len(names)]) for pair in pairs]
    language, wanted = zip(*judged, strict=True)
    return strings(language).take(ragged.to_arrow(pair_index)), np.array(wanted)[pair_index]


def _distinct(array: pa.Array) -> tuple[list[Any], NDArray[np.int64]]:
    encoded = array.dictionary_encode(null_encoding="encode")
    return encoded.dictionary.to_pylist(), ragged.to_numpy(encoded.indices).astype(np.int64)


def _keys(path: pa.Array) -> pa.Array:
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
