"""Takes credentials and e-mail addresses out of a batch's texts or chats, its details and its other columns."""

from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from datakit import documents
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import from_column, offsets_of, to_arrow, to_numpy, with_texts
from datakit.chats.values import to_text
from datakit.credentials import assignments, emails, files, layouts, passwords, private_keys, tokens
from datakit.credentials.rules import Found, Syntax
from datakit.credentials.search import Search, replace
from datakit.credentials.values import Role, is_secret, role_of
from datakit.paths import PathIndex
from datakit.wording import counted

REASON = "credentials"

CREDENTIALS = Search([*private_keys.RULES, *tokens.RULES, *passwords.RULES, *assignments.RULES, *layouts.RULES])
EMAILS = Search(emails.RULES)

_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())
_WAY_OUT = "To keep it, add --keep-secrets."


def scrub(batch: pa.RecordBatch, are_chats: bool = False) -> pa.RecordBatch:
    """Drop the files that exist to hold credentials, and put placeholders for the credentials in all other documents.

    The column `credentials` gets the number of placeholders.
    """
    found = {} if are_chats else _find_in_content(CREDENTIALS, batch)
    if not are_chats and batch["path"].null_count < len(batch):
        details = _credential_files(batch, found)
        batch = _drop_unquoted(batch, details)
        found = {row: own for row, own in found.items() if row not in details}
    batch, counts = _replace_everywhere(CREDENTIALS, batch, found, are_chats)
    return documents.with_column(batch, "credentials", to_arrow(counts.astype(np.int32)))


def scrub_text(text: str) -> str:
    """One text with placeholders for its credentials."""
    return _replace_in_string(CREDENTIALS, text.encode(errors="replace").decode(), None)[0]


def redact_emails(batch: pa.RecordBatch, are_chats: bool = False) -> tuple[pa.RecordBatch, Array]:
    """The batch with placeholders for e-mail addresses, and their number in each document."""
    found = {} if are_chats else _find_in_content(EMAILS, batch)
    return _replace_everywhere(EMAILS, batch, found, are_chats)


def _find_in_content(search: Search, batch: pa.RecordBatch) -> dict[int, list[Found]]:
    texts = from_column(batch["content"])
    found = {}
    for row in search.suspects(texts):
        data = texts.item(row).tobytes()
        syntax = _syntax(batch, row)
        found[row] = search.find(data, syntax)
        if syntax in (Syntax.CODE, Syntax.UNKNOWN):
            found[row] = files.without_test_fixtures(data, found[row])
    return {row: own for row, own in found.items() if own}


def _syntax(batch: pa.RecordBatch, row: int) -> Syntax:
    data = memoryview(batch["content"][row].as_buffer())
    return files.syntax_of(data, batch["path"][row].as_py(), batch["language"][row].as_py())


def _credential_files(batch: pa.RecordBatch, found: dict[int, list[Found]]) -> dict[int, str]:
    """The rows to drop, each with its detail."""
    paths = batch["path"]
    details = files.holding_one_value(paths, from_column(batch["content"]))
    details |= files.named_for_credentials(PathIndex(paths))
    for row, own in found.items():
        data = batch["content"][row].as_buffer().to_pybytes()
        is_likely = files.is_likely_to_hold_credentials(paths[row : row + 1])
        if is_likely or (paths[row].is_valid and files.is_key_file(data, own)):
            kind = own[0].kind.lower().replace("_", " ")
            line = data.count(b"\n", 0, own[0].start) + 1
            details[row] = f"Holds {counted(len(own), 'credential')}, starting with a {kind} in line {line}."
    return details


def _drop_unquoted(batch: pa.RecordBatch, details: dict[int, str]) -> pa.RecordBatch:
    """Drop these rows and empty their text, so that no later step can quote it."""
    if not details:
        return batch
    is_dropped = np.zeros(len(batch), bool)
    is_dropped[list(details)] = True
    needs_detail = documents.is_kept(batch)
    written = {row: f"{detail} {_WAY_OUT}".encode() for row, detail in details.items() if needs_detail[row]}
    batch = documents.with_column(batch, "content", with_texts(batch["content"], dict.fromkeys(details, b"")))
    batch = documents.with_column(batch, "detail", with_texts(batch["detail"], written))
    return documents.drop(batch, is_dropped, REASON)


def _replace_everywhere(
    search: Search, batch: pa.RecordBatch, found: dict[int, list[Found]], are_chats: bool
) -> tuple[pa.RecordBatch, Array]:
    texts = from_column(batch["content"])
    counts = np.zeros(len(batch), np.int64)
    changed = {}
    for row, own in found.items():
        changed[row] = replace(texts.item(row).tobytes(), own, _syntax(batch, row))
        counts[row] = len(own)
    for row in search.suspects(texts) if are_chats else ():
        chat, counts[row] = _replace_in_json(search, msgspec.json.decode(texts.item(row).data))
        if counts[row]:
            changed[row] = to_text(chat).encode()
    batch = documents.with_column(batch, "content", with_texts(batch["content"], changed))

    labels = ("detail", "repository") if search is CREDENTIALS else ("detail",)  # A repository may be named by its URL.
    for name in (*labels, *documents.other_names(batch.schema)):
        column, column_counts = _replace_in_column(search, batch[name], name)
        if column_counts.any():
            batch = documents.with_column(batch, name, column)
            counts += column_counts
    return batch, counts


def _role(search: Search, name: str) -> Role | None:
    return role_of(name) if search is CREDENTIALS else None


def _replace_in_string(search: Search, text: str, role: Role | None) -> tuple[str, int]:
    """`role` is that of the key or the column that holds the string."""
    data = text.encode()
    found = search.find(data, Syntax.UNKNOWN)
    if not found and role and is_secret(text, role):
        found = [Found(0, len(data), role.kind)]
    return replace(data, found, Syntax.UNKNOWN).decode(), len(found)


def _replace_in_json(search: Search, value: Any, name: str = "") -> tuple[Any, int]:
    """Lists and objects are changed in place."""
    if isinstance(value, str):
        return _replace_in_string(search, value, _role(search, name))
    if not isinstance(value, list | dict):
        return value, 0
    total = 0
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        value[key], count = _replace_in_json(search, item, _name_of_item(value, key, name))
        total += count
    return value, total


def _name_of_item(container: Any, key: str | int, container_name: str) -> str:
    """Both `{"name": "password", "value": x}` and `{"password": {"default": x}}` call x a password."""
    if key in ("value", "default"):
        return str(container.get("name") or container.get("key") or container_name)
    return key if isinstance(key, str) else container_name


def _replace_in_column(search: Search, column: pa.Array, name: str) -> tuple[pa.Array, Array]:
    """A column of any type with placeholders in its strings, at any depth, and their number in each row."""
    kind = column.type
    counts = np.zeros(len(column), np.int64)
    if column.null_count == len(column):
        return column, counts
    if kind in _TEXT_TYPES:
        role = _role(search, name)
        return _replace_in_strings(search, column, dict.fromkeys(range(len(column)), role) if role else {})
    if isinstance(kind, pa.BaseExtensionType):
        storage, counts = _replace_in_column(search, column.storage, name)
        return pa.ExtensionArray.from_storage(kind, storage), counts
    if pa.types.is_dictionary(kind):
        values, counts = _replace_in_column(search, column.dictionary_decode(), name)
        return values.dictionary_encode().cast(kind), counts
    if pa.types.is_struct(kind) and kind.num_fields:
        fields, counts = _replace_in_fields(search, column.flatten(), kind.names)
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=column.is_null()), counts
    if pa.types.is_map(kind):
        entries = column.cast(pa.list_(pa.field("entries", pa.struct([kind.key_field, kind.item_field]), False)))
        (keys, items), entry_counts = _replace_in_fields(search, entries.flatten().flatten(), ["key", "value"])
        offsets = _item_offsets(entries)
        maps = pa.MapArray.from_arrays(to_arrow(offsets.astype(np.int32)), keys, items, kind, mask=column.is_null())
        return maps, np.diff(offsets_of(entry_counts)[offsets])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        items, item_counts = _replace_in_column(search, column.flatten(), name)
        offsets = _item_offsets(column)
        lists = pa.LargeListArray.from_arrays(to_arrow(offsets), items, mask=column.is_null())
        return lists.cast(kind), np.diff(offsets_of(item_counts)[offsets])
    return column, counts


def _replace_in_fields(search: Search, fields: list[pa.Array], names: list[str]) -> tuple[list[pa.Array], Array]:
    """A field `value` gets its name, row by row, from a field `name` or `key` beside it."""
    labels = next((field for field, name in zip(fields, names, strict=True) if name in ("name", "key")), None)
    results = []
    for field, name in zip(fields, names, strict=True):
        if name == "value" and labels is not None and field.type in _TEXT_TYPES:
            roles = {row: role for row, label in enumerate(labels.to_pylist()) if (role := _role(search, str(label)))}
            results.append(_replace_in_strings(search, field, roles))
        else:
            results.append(_replace_in_column(search, field, "" if name == "key" and "value" in names else name))
    return [field for field, _ in results], np.sum([counts for _, counts in results], axis=0)


def _replace_in_strings(search: Search, column: pa.Array, roles: dict[int, Role]) -> tuple[pa.Array, Array]:
    """`roles` has the rows whose name may make the whole string a secret."""
    try:
        strings = column if column.type == pa.large_string() else column.cast(pa.large_string())
    except pa.ArrowInvalid:  # Bytes that are not text, such as images.
        return column, np.zeros(len(column), np.int64)
    counts = np.zeros(len(column), np.int64)
    changed = {}
    for row in {*search.suspects(from_column(strings)), *roles}:
        text, counts[row] = _replace_in_string(search, strings[row].as_py() or "", roles.get(row))
        if counts[row]:
            changed[row] = text.encode()
    return (with_texts(strings, changed).cast(column.type) if changed else column), counts


def _item_offsets(lists: pa.Array) -> Array:
    return offsets_of(to_numpy(lists.value_lengths().fill_null(0)))
