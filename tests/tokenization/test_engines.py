"""Long texts in windows, against the reference on the whole text."""

import functools
import random

import numpy as np
import pytest

from datakit.arrays.ragged import from_texts
from datakit.tokenization import engines
from datakit.tokenization.encoder import Encoder
from datakit.tokenization.fetching import fetch
from datakit.tokenization.tokenizer import prepare
from tests import tokenizers as small

TEXTS = [
    small.CODE[:6000],
    "",
    "short",
    "日本語のテキストです。🙂 cafe\u0301" * 150,
    "x" + "0123456789" * 400,
    "a" + " " * 4000 + "b",
    "".join(random.Random(0).choices("abcdefgh", k=4000)),
]


@functools.cache
def encoder(name, engine):
    return Encoder(prepare(name, *fetch(small.folder(name)))[0], engine)


def shorten_windows(monkeypatch):
    monkeypatch.setattr(engines, "_LONG_BYTES", 1501)
    monkeypatch.setattr(engines, "_WINDOW_BYTES", 1501)
    monkeypatch.setattr(engines, "_OVERLAP_BYTES", 400)


@pytest.mark.parametrize("engine", ["auto", "tokenizers"])
@pytest.mark.parametrize("name", [*small.BYTE_LEVEL, *small.SENTENCEPIECE, *small.OPAQUE])
def test_windows_change_no_id_and_no_place(monkeypatch, name, engine):
    whole = encoder(name, engine).tokenize(from_texts(TEXTS))
    shorten_windows(monkeypatch)
    found = encoder(name, engine).tokenize(from_texts(TEXTS))
    reference = small.reference(small.folder(name))
    for i, text in enumerate(TEXTS):
        assert found.ids.item(i).tolist() == reference.encode(text, add_special_tokens=False).ids, text[:20]
    assert np.array_equal(found.starts, whole.starts)


@pytest.mark.parametrize("name", ["gpt2", "llama2"])
def test_windows_that_cannot_be_joined_lose_nothing(monkeypatch, name):
    shorten_windows(monkeypatch)
    monkeypatch.setattr(engines, "_SHIFTS", 0)
    found = encoder(name, "auto").encode(from_texts([small.CODE]))
    assert small.reference(small.folder(name)).decode(found.values.tolist()) == small.CODE
