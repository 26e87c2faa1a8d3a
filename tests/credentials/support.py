"""Credentials that open nothing, made at run time, and a batch to put them in."""

import base64
import random
import string
import textwrap

import pyarrow as pa

from datakit import documents, languages
from datakit.credentials import scrub


def noise(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length))


def marker(side, kind="RSA "):
    return f"{'-' * 5}{side} {kind}PRIVATE KEY{' BLOCK' * (kind == 'PGP ')}{'-' * 5}"


def key(kind="RSA ", size=610, headers=()):
    body = textwrap.wrap(base64.b64encode(random.Random(0).randbytes(size)).decode(), 64)
    return [marker("BEGIN", kind), *headers, *body, marker("END", kind)]


def batch_of(texts, path=None, **others):
    """A slice, so that every column has an offset."""
    rows = [{"content": text, "path": path, "language": path and languages.of_path(path)} for text in ["é", *texts]]
    batch = pa.RecordBatch.from_pylist(rows, documents.SCHEMA)[1:]
    for name, column in others.items():
        batch = batch.append_column(name, column)
    return batch


def scrubbed(text, path=None):
    """The text and the count. Each call also checks that a second scrub changes nothing."""
    once = scrub(batch_of(["before é", text, "after"], path))
    twice = scrub(once)
    assert twice["content"].to_pylist() == once["content"].to_pylist()
    assert twice["credentials"].to_pylist() == [0, 0, 0]
    assert once["content"].to_pylist()[::2] == ["before é", "after"]
    return once["content"][1].as_py(), once["credentials"][1].as_py()
