"""The roles of a table's columns: its text, its labels such as the path, and which `side_columns` a run asks for."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from datakit.chats import columns as chat_columns
from datakit.credentials.scrubbing import scrub_text
from datakit.errors import DatakitError
from datakit.sources.batches import TOO_LARGE
from datakit.sources.formats import TABLES, reader_of
from datakit.sources.inputs import BadDocument, Damaged, Input, collecting_notes, valid_name
from datakit.sources.settings import SourceSettings
from datakit.sources.streams import encode

TEXT_NAMES = ("content", "text", "code")
LABEL_NAMES = {
    "path": "path file_path filepath max_stars_repo_path func_path_in_repository file_name filename",
    "repository": "repository repo_name repo max_stars_repo_name repository_name repo_path repo_id",
    "language": "language lang programming_language",
    "commit": "commit commit_id commit_hash commit_sha revision_id max_stars_repo_head_hexsha",
    "license": "license licence licenses licences detected_licenses max_stars_repo_licenses",
}
TESTED = "tested:"
OTHER = "other:"
SIDE = (TESTED, OTHER)

_MOST_LISTED = 30
_FEWEST_SAMPLED = 8  # Records, for the columns of a table that has no schema.
_MOST_SAMPLED = 1000
_MOST_SEARCHED = 20_000  # Records, for a column that a flag names.
_SAMPLED_FOR_KEYS = 100  # Records, or the files in one, to see which keys they have.


class NoColumn(DatakitError):
    """A table has no column of text."""


class ColumnRoles(NamedTuple):
    """Names as the table spells them. If each row holds a list of files, they are the names after `flat_name`."""

    text: str
    labels: dict[str, str]  # The table's name for each of LABEL_NAMES that it has.
    chat: tuple[str, ...] = ()  # All that a chat is made of. `text` is the first.
    files: str | None = None  # The column that holds the list of files,
    file_fields: tuple[str, ...] = ()  # and the fields of each file.
    side: Mapping[str, str] = MappingProxyType({})  # By their names in a batch.
    late: Mapping[str, str] = MappingProxyType({})  # The label of each usual name that may yet appear in a record.
    common_keys: frozenset[str] | None = None  # Set if the other keys of the records vary by row.

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.text, *self.labels.values(), *self.chat, *self.side.values()]))

    @property
    def has_no_documents(self) -> bool:
        return self.files is not None and not self.file_fields

    def flat_name(self, column: str) -> str:
        """The name of a row's own column among the fields of its files, which may have one of the same name."""
        return f"repository_{column}" if column in self.file_fields else column


def _folded(name: str) -> str:
    return name.strip().lower().replace(" ", "_").replace("-", "_")


def _first(names: Sequence[str], usual: Iterable[str]) -> str | None:
    """The first of the usual names that the table has, as it spells it."""
    spelled = {_folded(name): name for name in reversed(names)} | {name: name for name in names}
    return next((spelled[name] for name in usual if name in spelled), None)


def labels_among(names: Sequence[str]) -> dict[str, str]:
    found = {label: _first(names, usual.split()) for label, usual in LABEL_NAMES.items()}
    return {label: name for label, name in found.items() if name}


def find(names: Iterable[str], settings: SourceSettings) -> ColumnRoles | None:
    """The roles in a table with a document in each row."""
    names = list(names)
    chat: tuple[str, ...] = ()
    if settings.chat:
        chat = tuple(chat_columns.find_columns(names, settings.column, settings.template_columns))
        text = chat[0] if chat else None
    else:
        text = _first(names, TEXT_NAMES if settings.column is None else [settings.column, _folded(settings.column)])
    if text is None:
        return None
    return ColumnRoles(text, labels_among([name for name in names if name != text]), chat)


def _find_files(names: list[str], lists: Mapping[str, list[str]], settings: SourceSettings) -> ColumnRoles | None:
    """The roles in a table with a repository in each row. `lists` has the fields of each column of lists of objects."""
    flat = find(names, settings)
    if settings.chat or (flat and flat.text not in lists):
        return None
    for column in [flat.text] if flat else lists:
        fields = lists[column]
        file = find(fields, SourceSettings() if flat else settings)
        if file and ("path" in file.labels or _folded(column).endswith("files")):  # A chat's messages are no files.
            roles = file._replace(files=column, file_fields=tuple(fields))
            own = [roles.flat_name(name) for name in names if name != column]
            shared = labels_among(own)
            labels: dict[str, str] = {label: shared[label] for label in ("commit", "license") if label in shared}
            repository = _first(own, ("repo_path", "full_name")) or shared.get("repository") or _first(own, ["name"])
            if repository:
                labels["repository"] = repository
            return roles._replace(labels=labels | file.labels)
    return None


def _choose(input: Input, names: list[str], lists: Mapping[str, list[str]], settings: SourceSettings) -> ColumnRoles:
    roles = _find_files(names, lists, settings) or find(names, settings)
    if roles is None:
        header = " If its first line is no header, add one." if input.format == "csv" else ""
        raise NoColumn(f"{input.name}: {missing(names, settings)}{header}")
    check_unique(input, roles, names)
    return roles


def check_unique(input: Input, roles: ColumnRoles, names: list[str]) -> None:
    if names.count(roles.text) > 1:
        raise NoColumn(f'{input.name}: several columns are named "{roles.text}". Rename all but one.')


def of_schema(input: Input, schema: pa.Schema, settings: SourceSettings) -> ColumnRoles:
    """A label whose type does not fit is left out."""
    lists = {field.name: _item_type(field.type) for field in schema}
    fields = {name: [field.name for field in kind] for name, kind in lists.items() if pa.types.is_struct(kind)}
    is_untyped = any(field.name == "files" and pa.null() in (field.type, lists["files"]) for field in schema)
    if is_untyped and not find(schema.names, settings):  # Its writer saw no file, and so knew no fields.
        return ColumnRoles(TEXT_NAMES[0], {}, files="files")
    roles = _choose(input, schema.names, fields, settings)
    flat = flat_schema(schema, roles)
    types = {field.name: field.type for field in flat}
    if not settings.chat and not _is_text(types[roles.text]) and not isinstance(types[roles.text], pa.JsonType):
        raise NoColumn(
            f'{input.name}: column "{roles.text}" holds {types[roles.text]}, not text '
            f"(found: {listed(flat.names)}). Choose another with --column, or read chats with --chat."
        )
    unique = [name for name, count in Counter(flat.names).items() if count == 1]
    labels = {
        label: name
        for label, name in roles.labels.items()
        if name in unique and (_is_text(types[name]) or (label == "license" and _is_text(_item_type(types[name]))))
    }
    roles = roles._replace(labels=labels)
    return roles._replace(side=side_names(input, roles, settings, unique))


def flat_schema(schema: pa.Schema, roles: ColumnRoles) -> pa.Schema:
    """The columns as if each file had a row of its own."""
    if not roles.file_fields:
        return schema
    shared = [field.with_name(roles.flat_name(field.name)) for field in schema if field.name != roles.files]
    return pa.schema([*shared, *schema.field(roles.files).type.value_type])


def _item_type(kind: pa.DataType) -> pa.DataType:
    """The type of a list's items. For any other type, one that is neither text nor an object."""
    return kind.value_type if pa.types.is_list(kind) or pa.types.is_large_list(kind) else pa.bool_()


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return str(kind).removeprefix("large_").removesuffix("_view") in ("string", "binary", "null")


def _first_records(input: Input, settings: SourceSettings, count: int) -> Iterator[dict[str, Any]]:
    """Damage is left for the scan to report. A record that is too large ends the look, if it has seen any other.

    Repositories with no files do not count, since they do not show what fields a file has.
    """
    has_keys = False
    with contextlib.suppress(Damaged):
        for _, _, record in reader_of(input).records(input, settings):
            if has_keys and isinstance(record, BadDocument) and record.reason == TOO_LARGE:
                return
            has_keys = has_keys or isinstance(record, dict)
            yield record if isinstance(record, dict) else {}
            count -= not _is_empty_repository(record, settings)
            if not count:
                return


def _is_empty_repository(record: Any, settings: SourceSettings) -> bool:
    return isinstance(record, dict) and record.get("files", "") in (None, []) and not find(record, settings)


def of_input(input: Input, settings: SourceSettings) -> ColumnRoles:
    """A table that has no schema has the columns of its first few records."""
    if hasattr(reader_of(input), "schema"):
        return of_schema(input, reader_of(input).schema(input), settings)
    names: dict[str, None] = {}
    lists: dict[str, list[str]] = {}
    is_all_empty = True
    with collecting_notes():
        for count, record in enumerate(_first_records(input, settings, _MOST_SAMPLED), 1):
            names |= dict.fromkeys(record)
            is_all_empty = is_all_empty and _is_empty_repository(record, settings)
            for name, value in record.items():
                items = itertools.islice(value, _SAMPLED_FOR_KEYS) if is_list(value) else ()
                fields = [field for item in items for field in _keys(item)]
                if fields:
                    lists[name] = list(dict.fromkeys([*lists.get(name, ()), *fields]))
            has_files = lists and _find_files(list(names), lists, settings)
            if has_files or (count >= _FEWEST_SAMPLED and find(names, settings)):
                break
    usual = settings.column or ("messages" if settings.chat else "content")
    if names and is_all_empty:
        lists["files"] = [usual]
    roles = _choose(input, list(names or [usual]), lists, settings)
    # Some writers leave out a key whose value is null, so a label may first appear in any record.
    unseen = [label for label in LABEL_NAMES if label not in roles.labels]
    late = {name: label for label in unseen for name in LABEL_NAMES[label].split() if name not in roles.names}
    plain = {label: label for label in unseen if label in late}
    common_keys = _common_keys(input, settings) if input.keeps_others and not roles.files else None
    return roles._replace(labels=plain | roles.labels, late=late, common_keys=common_keys)


def _keys(value: Any) -> Iterable[str]:
    return value if isinstance(value, dict) else ()


def is_list(value: Any) -> bool:
    return type(value) is list or (type(value) not in (str, dict) and isinstance(value, Sequence))


def search(input: Input, settings: SourceSettings, records: int = _MOST_SEARCHED) -> Iterator[str]:
    """The names of a table's partitions and columns, for as long as the caller looks. They may repeat."""
    yield from partitions(input)
    roles = of_input(input, settings)
    if hasattr(reader_of(input), "schema"):
        yield from flat_schema(reader_of(input).schema(input), roles).names
        return
    for record in _first_records(input, settings, records):
        yield from map(roles.flat_name, record)
        if roles.files and is_list(record.get(roles.files)):
            yield from itertools.chain.from_iterable(map(_keys, record[roles.files]))


def listed(names: Iterable[str]) -> str:
    """The first line of a CSV file may be no header, but a row with a credential in it."""
    shown = [scrub_text(encode(name)[0].decode())[:40] for name in itertools.islice(names, _MOST_LISTED + 1)]
    shown[_MOST_LISTED:] = ["..."] if len(shown) > _MOST_LISTED else []
    return ", ".join(shown) or "none"


def missing(names: Iterable[str], settings: SourceSettings, wanted: str | None = None) -> str:
    names = list(names)
    wanted = wanted or settings.column
    usual = chat_columns.USUAL_COLUMNS if settings.chat else '"content", "text" or "code"'
    way_out = "Choose one with --column"
    if not settings.chat and chat_columns.find_columns(names, None):
        way_out += ", or read chats with `datakit tokenize --chat`"
    looked_for = f'"{wanted}"' if wanted else usual
    return f"no column {looked_for} (found: {listed(names)}). {way_out}."


def partitions(input: Input) -> dict[str, str | None]:
    """The columns and values in the folders right above a table, as Hive writes them: `language=Java/`."""
    found: dict[str, str | None] = {}
    for folder in reversed(valid_name(input.location).split("/")[:-1] if input.format in TABLES else []):
        name, equals, value = folder.partition("=")
        if not (name and equals):
            break
        found = {unquote(name): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)} | found
    return found


def side_names(input: Input, roles: ColumnRoles, settings: SourceSettings, names: Sequence[str]) -> dict[str, str]:
    """Of a table's columns, those that the run asks for, by their names in a batch."""
    found = {TESTED + name: name for name in input.tested if name in names}
    # Our language, commit and license may not be the table's values as they stand, so those are kept beside them.
    verbatim = ("path", "repository") if input.source_prefix is None else tuple(LABEL_NAMES)
    used = {roles.text, "", *(label for label in verbatim if roles.labels.get(label) == label)}
    if settings.chat:
        used.update(chat_columns.merged_columns(names, settings.column, settings.template_columns))
    if input.source_prefix is not None and "source" in names:
        found["source"] = "source"
        used.add("source")
    if input.keeps_others:
        found |= {OTHER + name: name for name in names if name not in used}
    return found


def _common_keys(input: Input, settings: SourceSettings) -> frozenset[str] | None:
    """The keys that the first records share, if nearly each of them also has a key of its own."""
    with collecting_notes():
        counts = Counter(itertools.chain.from_iterable(_first_records(input, settings, _SAMPLED_FOR_KEYS)))
    common = frozenset(key for key, count in counts.items() if count > 1)
    return common if common and len(counts) - len(common) > _SAMPLED_FOR_KEYS // 2 else None
