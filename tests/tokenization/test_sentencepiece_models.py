"""Against the real sentencepiece library, on Mistral's files and on small models of other kinds."""

import argparse
import functools
import importlib.metadata
import inspect
import json
import shutil

import pytest
import sentencepiece
from hypothesis import given
from transformers import AutoTokenizer

import datakit
from datakit.arrays.ragged import from_texts
from datakit.tokenization.encoder import Encoder
from datakit.tokenization.fetching import fetch
from datakit.tokenization.tokenizer import prepare
from tests import tokenizers as small
from tests.outputs import examples, jsonl

MISTRAL = importlib.metadata.distribution("mistral-common").locate_file("mistral_common/data")
V1 = MISTRAL / "tokenizer.model.v1"
V3 = MISTRAL / "mistral_instruct_tokenizer_240323.model.v3"
CODE = inspect.getsource(argparse)
TEXTS = [
    CODE[:20_000],
    *CODE.splitlines(),
    *(" " * count + "x" + " " * count for count in range(70)),
    "[REFERENCE_DOC_1] a[REFERENCE_DOC_12]b [REFERENCE_DOC_2] c",
    "<s> [INST] <unk> <0x41>",
]


@functools.cache
def load(name):
    return Encoder(prepare("", *fetch(str(name)))[0])


def ids(name, texts):
    found = load(name).encode(from_texts(texts))
    return [found.item(i).tolist() for i in range(found.size)]


@functools.cache
def original(path):
    return sentencepiece.SentencePieceProcessor(str(path))


@pytest.mark.slow
@pytest.mark.parametrize("config", [None, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}])
@pytest.mark.parametrize("model", [V1, V3], ids=["v1", "v3"])
def test_the_ids_are_those_of_sentencepiece_and_outputs_keep_the_model(tmp_path, model, config):
    folder = tmp_path / "own"
    folder.mkdir()
    shutil.copy(model, folder / "tokenizer.model")
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert ids(folder, TEXTS) == original(model).encode(TEXTS)

    data = jsonl(tmp_path / "data.jsonl", [small.CODE, TEXTS[-2] * 20])
    out = tmp_path / "out"
    datakit.tokenize(data, tokenizer=folder, out=out, seq_len=100_000, filters="none", workers=1)
    expected = original(model).encode(small.CODE, add_bos=bool(config))
    assert examples(out)[0]["input_ids"] == [*expected, original(model).eos_id()]
    saved = AutoTokenizer.from_pretrained(out / "tokenizer")
    assert saved(small.CODE)["input_ids"] == expected
    assert saved.decode(expected, skip_special_tokens=True) == small.CODE

    datakit.infill(data, tokenizer=out / "tokenizer", out=tmp_path / "again", seq_len=64, filters="none", workers=1)
    assert datakit.verify(tmp_path / "again", source=True)["documents"] == 2
    assert (tmp_path / "again/tokenizer/tokenizer.model").read_bytes() == model.read_bytes()


@given(text=small.texts)
def test_any_text(text):
    assert ids(V3, [text]) == [original(V3).encode(text)]


def train(folder, **options):
    lines = CODE.splitlines()[:900]
    options |= {"vocab_size": 500, "num_threads": 1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_prefix=folder / "own", **options)
    return lines


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False},
        {"add_dummy_prefix": False, "user_defined_symbols": ["self", "=="]},
    ],
)
def test_models_with_other_settings(tmp_path, kind, options):
    lines = train(tmp_path, model_type=kind, **options)
    assert ids(tmp_path / "own.model", lines) == original(tmp_path / "own.model").encode(lines)


@pytest.mark.parametrize("options", [{"treat_whitespace_as_suffix": True}, {"model_type": "word"}])
def test_a_model_that_cannot_be_converted_exactly_is_refused(tmp_path, options):
    train(tmp_path, **{"model_type": "bpe", **options})
    with pytest.raises(datakit.DatakitError, match=r"own\.model.*same ids"):
        fetch(str(tmp_path / "own.model"))


def test_added_tokens_beside_a_bare_model(tmp_path):
    train(tmp_path, model_type="bpe")
    (tmp_path / "own.model").rename(tmp_path / "tokenizer.model")
    (tmp_path / "added_tokens.json").write_text('{"<cite>": 500}')
    assert load(tmp_path).tokenizer.vocab["<cite>"] == 500


@pytest.mark.parametrize("content", [b"no model", b""])
def test_a_bad_model_is_named(tmp_path, content):
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(datakit.DatakitError, match=r"tokenizer\.model: not a SentencePiece"):
        fetch(str(tmp_path))
