"""The picker of related snippets, against BM25 written out plainly."""

import math
import re

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from datakit.arrays.ragged import from_texts
from datakit.examples.editor.related import SnippetIndex

_NAMES = [f"name{letter}" for letter in "abcdefghijklmnop"]
_LINE = st.lists(st.sampled_from([*_NAMES, "if", "="]), max_size=4).map(" ".join)


def bm25(query, chunks):
    terms = [re.findall(r"\w{3,}", chunk) for chunk in chunks]
    mean = max(sum(map(len, terms)), 1) / len(chunks)
    scores = [0.0] * len(chunks)
    for term in set(re.findall(r"\w{3,}", query)):
        holders = sum(term in own for own in terms)
        rarity = math.log(1 + (len(chunks) - holders + 0.5) / (holders + 0.5))
        for i, own in enumerate(terms):
            scores[i] += rarity * own.count(term) * 2.2 / (own.count(term) + 1.2 * (0.25 + 0.75 * len(own) / mean))
    return scores


@given(st.lists(st.lists(_LINE, min_size=1, max_size=25), min_size=2, max_size=6))
def test_the_best_chunks_of_other_files_are_picked(files):
    texts = ["".join(f"{line} {number}\n" for line in lines) for number, lines in enumerate(files)]
    paths = [f"folder{number % 2}/{number}.py" for number in range(len(texts))]
    picker = SnippetIndex(from_texts(texts), paths, np.zeros(len(texts)), np.ones(len(texts), bool))
    cursor = len(texts[0]) - 2
    (picked,) = picker.pick(np.array([0]), np.array([cursor]), np.array([cursor + 1]))

    chunks = [(number, chunk) for number, text in enumerate(texts) for chunk in re.findall("(?:.*\n){1,10}", text)]
    scores = bm25("\n".join(texts[0][:cursor].split("\n")[-10:]), [chunk for _, chunk in chunks])
    scores = [score * (1 if n % 2 else 1.5) * (n != 0) for score, (n, _) in zip(scores, chunks, strict=True)]
    best = sorted((score for score in scores if score), reverse=True)[:5]
    assert np.allclose([scores[chunk] for chunk in picked if chunk >= 0], best)
