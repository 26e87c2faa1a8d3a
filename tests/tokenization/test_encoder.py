import functools
import json
import random

import gigatoken
import numpy as np
import pytest
import tiktoken
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st

from datakit import DatakitError
from datakit.arrays.ragged import from_texts
from datakit.tokenization import gigatoken_engine
from datakit.tokenization.encoder import Encoder
from datakit.tokenization.fetching import fetch
from datakit.tokenization.tokenizer import prepare
from tests import tokenizers as small

PUBLISHED = ["codegen25", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct", "FacebookAI/roberta-base"]
FAST = small.BYTE_LEVEL + small.SENTENCEPIECE + PUBLISHED


@functools.cache
def encoder(name):
    return Encoder(prepare(name, *fetch(name if name in PUBLISHED else small.folder(name)))[0])


def ids(encoder, texts, **options):
    encoded = encoder.encode(from_texts(texts), **options)
    return [encoded.item(i).tolist() for i in range(len(texts))]


def expected(encoder, texts):
    return [encoder.tokenizer.reference.encode(text, add_special_tokens=False).ids for text in texts]


@pytest.mark.parametrize("name", FAST)
@given(texts=st.lists(small.texts, min_size=1, max_size=5))
def test_gigatoken_gives_the_ids_of_the_reference(name, texts):
    assert encoder(name).engine == "gigatoken", encoder(name).reason
    assert ids(encoder(name), texts) == expected(encoder(name), texts)


@pytest.mark.parametrize("name", ["qwen2", "llama3", "digits"])
def test_every_character_that_reaches_gigatoken_splits_and_normalizes_alike(name):
    safe = [
        chr(p)
        for p in np.flatnonzero(~gigatoken_engine.risky_characters(encoder(name).tokenizer.spec))
        if not 0xD7FF < p < 0xF900
    ]
    # The ideographs and syllables are each of one kind, so a sample stands for them.
    safe = [char for char in safe if not 0x3400 <= ord(char) <= 0xD7A3 or ord(char) % 64 == 0]
    texts = ["".join(f"e{c}\u0334{c}'s 1{c}.{c} " for c in safe[at : at + 50]) for at in range(0, len(safe), 50)]
    assert len(safe) > 5000
    assert ids(encoder(name), texts) == expected(encoder(name), texts)


def test_recent_characters_go_to_the_reference_because_gigatoken_differs_on_them():
    texts = ["x = \u088f's + 1", "a \u07fd\u0334 b"]
    pythia = encoder("EleutherAI/pythia-70m")
    unguarded = gigatoken.Tokenizer.from_json(pythia.tokenizer.spec_bytes).encode_batch_list(texts, parallel=False)
    assert all(got != right for got, right in zip(unguarded, expected(pythia, texts), strict=True))
    assert ids(pythia, texts) == expected(pythia, texts)


@pytest.mark.parametrize("name", FAST)
@given(text=small.texts, start=st.integers(0, len(small.CODE)))
def test_text_divided_at_a_token_boundary_keeps_its_ids(name, text, start):
    data = (text + small.CODE[start : start + 40] + text).encode()
    boundaries = [i for i in range(1, len(data)) if encoder(name).boundaries[data[i - 1], data[i]]]
    parts = [data[a:b] for a, b in zip([0, *boundaries], [*boundaries, len(data)], strict=True)]
    joined = encoder(name).encode(from_texts(parts), np.arange(len(parts)) > 0).values.tolist()
    assert [joined] == expected(encoder(name), [data.decode()])


@pytest.mark.parametrize("name", ["gpt2", "llama2", "prefix-space"])
def test_long_texts_in_several_calls_and_a_restarted_cache_change_nothing(name, monkeypatch):
    monkeypatch.setattr(gigatoken_engine, "_CALL_BYTES", 700)
    monkeypatch.setattr(gigatoken_engine, "_CACHE_BYTES", -(1 << 40))
    texts = [small.CODE, "", "日" * 3000, small.CODE[:900] + "🙂\u088f's" + small.CODE[:900]]
    assert ids(encoder(name), texts) == expected(encoder(name), texts)


def _added(content, **flags):
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    return lambda spec: spec["added_tokens"].append(
        {"id": spec["added_tokens"][-1]["id"] + 1, "content": content, **plain, **flags}
    )


_DIGITS = {"type": "Digits", "individual_digits": True}
UNSAFE = {
    "no pre-tokenizer": ("gpt2", lambda spec: spec.update(pre_tokenizer=None)),
    "no pattern": ("gpt2", lambda spec: spec["pre_tokenizer"].update(use_regex=False)),
    "split and digits": ("llama3", lambda spec: spec["pre_tokenizer"]["pretokenizers"].insert(0, _DIGITS)),
    "two patterns": ("llama3", lambda spec: spec["pre_tokenizer"]["pretokenizers"][1].update(use_regex=True)),
    "split and space": ("llama3", lambda spec: spec["pre_tokenizer"]["pretokenizers"][1].update(add_prefix_space=True)),
    "removed": ("llama3", lambda spec: spec["pre_tokenizer"]["pretokenizers"][0].update(behavior="Removed")),
    "digit runs": ("digits", lambda spec: spec["pre_tokenizer"]["pretokenizers"][0].update(individual_digits=False)),
    "word suffix": ("gpt2", lambda spec: spec["model"].update(end_of_word_suffix="</w>")),
    "duplicate merges": ("gpt2", lambda spec: spec["model"]["merges"].append(spec["model"]["merges"][0])),
    "NFKC": ("gpt2", lambda spec: spec.update(normalizer={"type": "NFKC"})),
    "single word": ("gpt2", _added("self_", single_word=True)),
    "overlap": ("gpt2", _added("oftext")),
    "non-ASCII under NFC": ("qwen2", _added("café!")),
    "digits in an added token": ("digits", _added("<x1>")),
}


@pytest.mark.parametrize("case", UNSAFE)
def test_configs_that_gigatoken_misreads_go_to_the_reference(case):
    name, change = UNSAFE[case]
    spec, config = fetch(small.folder(name))
    change(spec)
    chosen = Encoder(prepare(name, spec, config)[0])
    assert chosen.engine == "tokenizers"
    assert "not known to be exact" in chosen.reason
    assert ids(chosen, [small.CODE]) == expected(chosen, [small.CODE])


def test_truncation_padding_and_dropout_are_turned_off():
    spec, config = fetch(small.folder("gpt2"))
    spec["model"]["dropout"] = 0.5
    spec["truncation"] = {"direction": "Right", "max_length": 5, "strategy": "LongestFirst", "stride": 0}
    assert ids(Encoder(prepare("", spec, config)[0]), [small.CODE]) == expected(encoder("gpt2"), [small.CODE])


def _miswired(monkeypatch, word):
    """An encoder whose gigatoken has one wrong id, which the list of known configs cannot see."""
    rewrite = gigatoken_engine.for_gigatoken

    def wrong(spec):
        config = rewrite(spec)
        separator = config["added_tokens"][-1]
        return config | {"added_tokens": [separator | {"id": separator["id"] + 1, "content": word}, separator]}

    monkeypatch.setattr(gigatoken_engine, "for_gigatoken", wrong)
    return Encoder(encoder("gpt2").tokenizer)


def test_a_difference_on_a_probe_or_a_sample_falls_back_and_a_late_one_stops_the_run(monkeypatch):
    assert "probe" in _miswired(monkeypatch, "static").reason
    monkeypatch.undo()
    data, late = from_texts(["the zebra " * 400]), _miswired(monkeypatch, "zebra")
    with pytest.raises(DatakitError, match="--engine tokenizers"):
        late.spot_check(data)
    late.check_on_sample(data)
    assert (late.engine, "sample" in late.reason) == ("tokenizers", True)
    assert ids(late, ["a zebra"]) == expected(late, ["a zebra"])


@pytest.mark.parametrize("name", [*FAST, *small.OPAQUE])
def test_special_token_text_stays_text(name):
    specials = [token["content"] for token in encoder(name).tokenizer.spec["added_tokens"] if token["special"]]
    found = ids(encoder(name), [" ".join(specials), "".join(specials)])
    assert not {*found[0], *found[1]} & set(encoder(name).tokenizer.special_ids)


@functools.cache
def codegen25_in_tiktoken():
    """The vocabulary as CodeGen2.5 defines it: GPT-2's ranks, then runs of spaces and of tabs."""
    with open(hf_hub_download("openai-community/gpt2", "tokenizer.json")) as file:
        vocab = json.load(file)["model"]["vocab"]
    visible = [b for b in range(256) if chr(b).isprintable() and b != 32]
    byte_of = {chr(b): b for b in visible} | {
        chr(256 + i): b for i, b in enumerate(sorted(set(range(256)) - set(visible)))
    }
    ranks = {bytes(map(byte_of.get, text)): rank for text, rank in vocab.items() if rank < 50256}
    runs = [b" " * n for n in range(31, 1, -1)] + [b"\t" * n for n in range(9, 1, -1)]
    ranks |= {run: 50257 + i for i, run in enumerate(runs)}
    pattern = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
    return tiktoken.Encoding("codegen25", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})


def test_codegen25_matches_tiktoken():
    rng = random.Random(0)
    texts = [small.CODE, *("a\n" + gap * n + "b" + gap * n for gap in " \t" for n in range(140))]
    texts += ["".join(rng.choices([" ", "\t", "\n", "x", " " * 7, "\t" * 4], k=40)) for _ in range(500)]
    assert ids(encoder("codegen25"), texts) == [codegen25_in_tiktoken().encode_ordinary(text) for text in texts]
