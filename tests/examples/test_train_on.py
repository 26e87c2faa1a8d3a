"""`--train-on middle` for the spans that keep all of a file."""

import re

import pytest

import datakit
from tests import tokenizers as small
from tests.outputs import examples, jsonl


def made(tmp_path, **flags):
    """Each example's text, and the part of it that is trained on."""
    source = jsonl(tmp_path / "in.jsonl", [{"content": small.CODE, "path": "decoder.py"}])
    out = tmp_path / "out"
    datakit.infill(source, tokenizer=small.folder("gpt2"), train_on="middle", seq_len=200, out=out, workers=1, **flags)
    assert datakit.verify(out, source=True)["documents"] == 1
    decode = small.reference(out / "tokenizer").decode
    trained = [[label for label in example["labels"] if label != -100] for example in examples(out)]
    return [
        (decode(each["input_ids"], False), decode(own, False)) for each, own in zip(examples(out), trained, strict=True)
    ]


@pytest.mark.parametrize(
    "flags",
    [{"format": "qwen", "spm_rate": 0}, {"format": "qwen-suffix-first"}, {"format": "qwen", "repo_level": True}],
)
def test_one_middle_and_its_stop_token(tmp_path, flags):
    for text, trained in made(tmp_path, **flags):
        assert trained == text.split("<|fim_middle|>")[1]


def test_several_middles(tmp_path):
    found = made(tmp_path, format="codegen")
    assert any(trained.count("<eom>") > 1 for _, trained in found)
    for text, trained in found:
        assert trained == re.sub(r"<mask_\d+>|<\|endoftext\|>", "", text.split("<sep>")[1])


def test_the_prefix_of_an_spm_example_is_not_trained_on(tmp_path):
    psm = [trained for _, trained in made(tmp_path, format="qwen", spm_rate=0)]
    assert [trained for _, trained in made(tmp_path, format="qwen", spm_rate=1, overwrite=True)] == psm


def test_a_plain_piece_is_trained_on_whole(tmp_path):
    plain = [(text, trained) for text, trained in made(tmp_path, format="qwen", rate=0.5) if "<|fim" not in text]
    assert plain and all(text == trained for text, trained in plain)
