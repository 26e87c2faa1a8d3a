"""Line spans, and mixes of modes."""

import re

import pytest

from datakit.errors import UsageError
from datakit.examples.settings import InfillSettings
from tests import tokenizers as small
from tests.examples.support import counts, middles, run


def kind(text, start, end, piece_start, piece_end):
    """A piece's edge counts as a line's."""
    middle = text[start:end]
    if (start == piece_start or text[start - 1] == 10) and (middle.endswith(b"\n") or end == piece_end):
        return "lines"
    if not re.search(b"\n", middle) and (end == piece_end or re.match(b"\r?\n", text[end:])):
        return "rest"
    return "other"


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_spans_are_whole_lines_or_the_rest_of_one(tmp_path, ending):
    texts = [f"# é{n}日本\n{small.CODE}".replace("\n", ending) for n in range(6)]
    found = middles(run(tmp_path, texts, spans="line", seq_len=300))
    assert [text.decode() for text, _ in found] == texts
    spans = [(text, *span) for text, own in found for span in own]
    kinds = [kind(*span) for span in spans]
    assert set(kinds) == {"lines", "rest"}
    assert 0.35 < kinds.count("lines") / len(kinds) < 0.65
    assert {text[start:end].count(b"\n") for text, start, end, *_ in spans} == set(range(9))
    for text, start, end, *edges in spans:
        assert all(text[cut - 1 : cut + 1] != b"\r\n" for cut in {start, end} - set(edges))


def test_texts_with_few_lines(tmp_path):
    texts = ["x", "\n", "\n\n\n", "\r\n", "one line", "é" * 200]
    out = run(tmp_path, texts, spans="line", seq_len=64)
    found = middles(out)
    assert [text.decode() for text, _ in found] == texts
    assert all(spans for _, spans in found)
    assert all(kind(text, *span) != "other" for text, spans in found for span in spans)


def test_modes_mix_by_weight(tmp_path):
    texts = [f"{n}\n{small.CODE[:900]}" for n in range(400)]
    out = run(tmp_path, texts, spans="line=3,char=1")
    by_lines = [all(kind(text, *span) != "other" for span in spans) for text, spans in middles(out)]
    assert 0.68 < sum(by_lines) / counts(out)["examples"]["infilled"] < 0.83


@pytest.mark.parametrize("spans", ["", "lines", "line=", "line=x", "line=0", "line=2,char=-1", "line=inf", "line=nan"])
def test_a_wrong_mix_is_refused(spans):
    with pytest.raises(UsageError, match="--spans"):
        InfillSettings(spans=spans)
