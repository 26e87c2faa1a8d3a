"""Pieces, char and token spans, and assembly, against a few lines of plain Python over the reference tokenizer."""

import collections
import functools
import itertools
import json
import math
import re

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import datakit
from datakit import documents
from datakit.examples.formats import FORMATS
from datakit.examples.infill.making import InfillMaker
from datakit.examples.settings import InfillCommand
from datakit.settings import parse
from datakit.shards.ledger import Ledger
from datakit.tokenization.encoder import Encoder
from datakit.tokenization.fetching import fetch
from datakit.tokenization.tokenizer import prepare
from tests import tokenizers as small
from tests.outputs import examples, jsonl


@functools.cache
def encoder(name, format):
    source = name if name == "codegen25" else small.folder(name)
    return Encoder(prepare(name, *fetch(source), FORMATS[format].sentinels, FORMATS["qwen"].sentinels)[0])


def infill(name, texts, format="codegen", seq_len=64, seed=0, **settings):
    """The examples of each text, and the counts."""
    command = parse(InfillCommand, {"seq_len": seq_len, "seed": seed, **settings})
    records = [{"source": str(i), "content": text, "repaired": False} for i, text in enumerate(texts)]
    maker, ledger = InfillMaker(encoder(name, format), command, FORMATS[format]), Ledger()
    made = maker.make(pa.RecordBatch.from_pylist(records, documents.SCHEMA), ledger).to_batch().to_pylist()
    grouped = [[row for row in made if row["source"] == str(i)] for i in range(len(texts))]
    assert all([row["piece"] for row in rows] == list(range(len(rows))) for rows in grouped)
    return [[row["input_ids"] for row in rows] for rows in grouped], ledger.counts


def undo(tokenizer, ids):
    """The segments of an example in the order of the text, and its shape: plain, open, codegen, psm or spm."""
    if tokenizer.bos_id is not None:
        assert ids[0] == tokenizer.bos_id
        ids = ids[1:]
    gaps, marks = [[]], ""
    for i in ids:
        if i in tokenizer.special_ids:
            marks += "$" if i == tokenizer.eos_id else tokenizer.reference.id_to_token(i).replace("<|endoftext|>", "$")
            gaps.append([])
        else:
            gaps[-1].append(i)
    if marks:
        assert marks.endswith("$")
        assert gaps.pop() == []
    if marks in ("", "$"):
        return gaps, "plain" if marks else "open"
    if marks == "<fim_prefix><fim_suffix><fim_middle>$":
        nothing, prefix, suffix, rest = gaps
        assert nothing == []
        return [prefix, rest, suffix], "psm" if prefix else "spm"
    masks = [f"<mask_{n + 1}>" for n in range(marks.count("<eom>"))]
    assert marks == "".join(masks) + "$<sep>" + "<eom>".join(masks) + "<eom>$"
    contexts, answers = gaps[: len(masks) + 1], gaps[len(masks) + 1 :]
    assert not any([answers[0], *answers[1::2]])
    assert all(answers[2::2]), "a span is empty"
    assert all(contexts[1:-1]), "two spans touch"
    return [contexts[0], *itertools.chain(*zip(answers[2::2], contexts[1:], strict=True))], "codegen"


def as_the_tokenizer_has_it(tokenizer, text):
    return tokenizer.reference.decode(tokenizer.reference.encode(text).ids)


settings = {
    "texts": st.lists(
        small.texts.filter(bool) | st.integers(1, 3000).map(lambda n: small.CODE[n : 2 * n]), min_size=1, max_size=3
    ),
    "format": st.sampled_from(["codegen", "starcoder"]),
    "seq_len": st.integers(16, 200),
    "seed": st.integers(-(2**62), 2**62),
    "rate": st.sampled_from([0, 0.5, 1, 1]),
    "spans": st.sampled_from(["char", "char", "token", "char=1,token=1"]),
}


@pytest.mark.parametrize("name", ["codegen25", *small.BYTE_LEVEL, *small.SENTENCEPIECE])
@given(**settings)
def test_undoing_the_infill_gives_back_the_text(name, texts, format, seq_len, seed, rate, spans):
    made, counts = infill(name, texts, format, seq_len, seed, rate=rate, spans=spans)
    tokenizer = encoder(name, format).tokenizer
    for text, pieces in zip(texts, made, strict=True):
        undone = [undo(tokenizer, ids) for ids in pieces]
        segments = [segment for own, _ in undone for segment in own]
        rebuilt = tokenizer.reference.decode(list(itertools.chain(*segments)))
        assert rebuilt == (
            text if name in ("codegen25", "gpt2", "llama3", "digits") else as_the_tokenizer_has_it(tokenizer, text)
        )
        assert sum(tokenizer.reference.decode(ids).count("\ufffd") for ids in segments) == text.count("\ufffd")
        assert max(map(len, pieces)) <= seq_len
        shapes = [shape for _, shape in undone]
        assert "plain" not in shapes[:-1]
        assert shapes[-1] != "open"
    assert counts["tokens.source"] + counts["tokens.sentinels"] == sum(len(ids) for pieces in made for ids in pieces)


@functools.cache
def without_leading_space(name):
    spec = json.loads(encoder(name, "codegen").tokenizer.reference.to_str())
    if name in small.SENTENCEPIECE:
        spec.update(normalizer={"type": "Replace", "pattern": {"String": " "}, "content": "▁"}, pre_tokenizer=None)
        spec["decoder"]["decoders"].pop()
    elif name == "prefix-space":
        spec["pre_tokenizer"]["add_prefix_space"] = False
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.encode_special_tokens = True
    return tokenizer


@pytest.mark.parametrize("name", ["codegen25", *small.BYTE_LEVEL, *small.SENTENCEPIECE])
@given(text=small.texts, start=st.integers(0, 9000), seed=st.integers(0, 99))
def test_each_segment_has_the_ids_of_its_text_alone(name, text, start, seed):
    text = small.CODE[start : start + 300] + text
    [[ids]], _ = infill(name, [text], seq_len=4096, seed=seed, rate=1)
    tokenizer = encoder(name, "codegen").tokenizer
    quiet, segments = without_leading_space(name), undo(tokenizer, ids)[0]
    assert len(segments) > 1
    assert segments == [quiet.encode(quiet.decode(segment), add_special_tokens=False).ids for segment in segments]


@pytest.mark.parametrize("name", ["gpt2", "llama2", *small.OPAQUE])
@given(seed=st.integers(0, 99), seq_len=st.integers(20, 300))
def test_token_spans_keep_the_ids_of_the_whole_document(name, seed, seq_len):
    [pieces], _ = infill(name, [small.CODE[:3000]], seq_len=seq_len, seed=seed, rate=0.8, spans="token")
    tokenizer = encoder(name, "codegen").tokenizer
    undone = [i for ids in pieces for segment in undo(tokenizer, ids)[0] for i in segment]
    assert undone == tokenizer.reference.encode(small.CODE[:3000], add_special_tokens=False).ids


@pytest.mark.parametrize("name", small.OPAQUE)
@given(seed=st.integers(0, 99), seq_len=st.integers(20, 300))
def test_char_spans_lose_no_letter_where_ids_do_not_spell_the_text(name, seed, seq_len):
    text = "\n".join(small.CORPUS[3:9]).replace("#", "") + " café"
    [pieces], _ = infill(name, [text], seq_len=seq_len, seed=seed, rate=1, format="starcoder")
    tokenizer = encoder(name, "starcoder").tokenizer
    names = [tokenizer.reference.id_to_token(i) for ids in pieces for own in undo(tokenizer, ids)[0] for i in own]
    assert re.sub(r"[\s▁#]", "", "".join(names)) == re.sub(r"\s", "", text)
    assert max(map(len, pieces)) <= seq_len


@pytest.mark.timeout(120)
def test_tokens_that_straddle_characters_for_longer_than_a_row_are_cut_at_a_character(tmp_path):
    # Its one merge joins the last byte of an é to the first byte of the next.
    vocab = {text: i for i, text in enumerate([*pre_tokenizers.ByteLevel.alphabet(), "©Ã"])}
    tokenizer = Tokenizer(models.BPE(vocab, [("©", "Ã")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert tokenizer.encode("ééé").tokens == ["Ã", "©Ã", "©Ã", "©"]
    data = jsonl(tmp_path / "d.jsonl", ["a " * 20 + "é" * 99])
    datakit.infill(
        data, out=tmp_path / "out", tokenizer=tmp_path / "tokenizer.json", seq_len=24, rate=0, filters="none"
    )
    texts = [tokenizer.decode(example["input_ids"]) for example in examples(tmp_path / "out")]
    assert "".join(texts) == "a " * 20 + "é" * 99


def test_the_rates_and_the_number_of_spans_follow_their_distributions():
    texts = [f"{n} {small.CODE[:400]}" for n in range(3000)]
    tokenizer = encoder("gpt2", "codegen").tokenizer
    made, _ = infill("gpt2", texts, seq_len=2048, rate=0.6)
    spans = collections.Counter(len(undo(tokenizer, ids)[0]) // 2 for [ids] in made)
    for n, share in enumerate([0.4, *(0.6 / math.e / math.factorial(k) for k in range(4))]):
        assert spans[n] / len(texts) == pytest.approx(share, abs=0.025)

    tokenizer = encoder("gpt2", "starcoder").tokenizer
    undone = [undo(tokenizer, ids) for [ids] in infill("gpt2", texts, "starcoder", 2048, rate=1, spm_rate=0.2)[0]]
    in_order = [segments for segments, shape in undone if shape == "psm"]
    assert len(in_order) / len(texts) == pytest.approx(0.8, abs=0.03)
    for part in range(3):  # Two uniform cuts make three parts that are equal on average.
        mean = sum(len(tokenizer.reference.decode(segments[part])) for segments in in_order) / len(in_order)
        assert mean == pytest.approx(405 / 3, rel=0.06)


def test_a_documents_examples_depend_on_its_text_and_the_seed_alone():
    [alone], _ = infill("gpt2", [small.CODE])
    assert infill("gpt2", ["other", small.CODE, "more"])[0][1] == alone
    assert infill("gpt2", [small.CODE], seed=1)[0][0] != alone


def test_a_row_too_short_for_the_sentinels_is_refused_with_the_least_that_works(tmp_path):
    data, options = jsonl(tmp_path / "d.jsonl", [small.CODE + "🙂𝔘"]), {"out": tmp_path / "out", "rate": 1}
    with pytest.raises(datakit.DatakitError, match=r"--seq-len 6 .* at least (\d+)") as refusal:
        datakit.infill(data, seq_len=6, **options)
    least = int(re.findall(r"\d+", str(refusal.value))[-1])
    datakit.infill(data, seq_len=least, **options)
    assert max(len(example["input_ids"]) for example in examples(tmp_path / "out")) <= least
    assert datakit.verify(tmp_path / "out", source=True)["documents"] == 1
