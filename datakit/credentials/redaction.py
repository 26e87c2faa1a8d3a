"""Private keys, access tokens, passwords in URLs and e-mail addresses, replaced by placeholders.

Arrow's regular expressions pick out the few documents that may hold something. Only those reach Python.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datakit.arrays.kernels import Array
from datakit.arrays.ragged import from_column, from_texts, offsets_of, to_arrow, to_numpy, to_strings
from datakit.chats import strings
from datakit.credentials import emails, passwords, private_keys, tokens
from datakit.credentials.spans import Spans


class _Kind(NamedTuple):
    hint: str
    find: Callable[[str], Spans]
    placeholder: str


# In this order, since a password may be a token, and `password@host` looks like an address.
KINDS = {
    "private_key": _Kind(private_keys.HINT, private_keys.find, "<PRIVATE_KEY>"),
    "token": _Kind(tokens.HINT, tokens.find, "<TOKEN>"),
    "password": _Kind(passwords.HINT, passwords.find, "<PASSWORD>"),
    "email": _Kind(emails.HINT, emails.find, "<EMAIL>"),
}


def redact(column: pa.Array, are_chats: bool = False, emails: bool = True) -> tuple[pa.Array, Array]:
    """The large_string texts with placeholders, and `counts[text, kind]`. A chat's JSON stays valid."""
    counts = np.zeros((len(column), len(KINDS)), np.int64)
    rows = _matching(column, "|".join(kind.hint for kind in KINDS.values()))
    suspects = column.take(to_arrow(rows))
    original = from_column(suspects)
    replace = _replace_in_chat if are_chats else _replace
    changed: dict[int, str] = {}
    for number, kind in enumerate(list(KINDS.values())[: None if emails else -1]):
        for i in _matching(suspects, kind.hint).tolist():
            text, count = replace(changed.get(i) or original.text(i), kind)
            if count:
                changed[i] = text
                counts[rows[i], number] = count
    if not changed:
        return column, counts
    replacements = to_strings(from_texts(changed[i] for i in sorted(changed)))
    return pc.replace_with_mask(column, to_arrow(counts.sum(axis=1) > 0), replacements), counts


def redact_values(column: pa.Array) -> tuple[pa.Array, Array]:
    """A column of any type with placeholders in its strings, at any depth, and `counts[row, kind]`."""
    kind = column.type
    counts = np.zeros((len(column), len(KINDS)), np.int64)
    if pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        texts, counts = redact(column.cast(pa.large_string()))
        return texts.cast(kind), counts
    if pa.types.is_dictionary(kind):
        values, counts = redact_values(column.dictionary_decode())
        return values.dictionary_encode().cast(kind), counts
    if pa.types.is_struct(kind) and kind.num_fields:
        fields, field_counts = zip(*map(redact_values, column.flatten()), strict=True)
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=column.is_null()), sum(field_counts, counts)
    if pa.types.is_map(kind):
        entries = column.cast(pa.list_(pa.field("entries", pa.struct([kind.key_field, kind.item_field]), False)))
        lists, counts = redact_values(entries)
        keys, items = lists.values.flatten()
        return pa.MapArray.from_arrays(lists.offsets, keys, items, kind, mask=column.is_null()), counts
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        items, item_counts = redact_values(column.flatten())
        lengths = to_numpy(column.value_lengths().fill_null(0))
        np.add.at(counts, np.repeat(np.arange(len(column)), lengths), item_counts)
        lists = pa.LargeListArray.from_arrays(to_arrow(offsets_of(lengths)), items, mask=column.is_null())
        return lists.cast(kind), counts
    return column, counts


def _matching(column: pa.Array, pattern: str) -> Array:
    return to_numpy(pc.indices_nonzero(pc.match_substring_regex(column, pattern))).astype(np.int64)


def _replace(text: str, kind: _Kind) -> tuple[str, int]:
    parts = []
    done = 0
    for start, stop in kind.find(text):
        if stop > done:
            parts.append(text[done:start])
            done = stop
    return kind.placeholder.join([*parts, text[done:]]), len(parts)


def _replace_in_chat(content: str, kind: _Kind) -> tuple[str, int]:
    counts = []

    def change(text: str) -> str:
        text, count = _replace(text, kind)
        counts.append(count)
        return text

    content = strings.rewrite(content, change)
    if kind.find is tokens.find:  # A tool call's argument can be named for the key that it holds.
        content, count = _replace(content, kind._replace(find=tokens.find_named))
        counts.append(count)
    return content, sum(counts)
