"""Each known config against `tokenizers`, with a vocabulary in which every misplaced end of a word changes the ids."""

import functools
import itertools
import json
import random
import string

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers

from datakit.tokenization import engines, gigatoken_engine
from datakit.tokenization.encoder import Encoder
from datakit.tokenization.tokenizer import prepare
from tests import tokenizers as small
from tests.tokenization.test_encoder import expected, ids

_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+CONTRACTION|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*CONTRACTION|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CJK = "[一-龥ࠀ-一가-\ud7ff]+"
# As the models' own files have them, but for most of the letters in DeepSeek V2's long list. None stands for Digits.
PATTERNS = {
    "llama3": [small.LLAMA3],
    "qwen3.5": [small.QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")],
    "o200k": [_CASED.replace("CONTRACTION", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?")],
    "tekken": [_CASED.replace("CONTRACTION", "").replace("{1,3}", "")],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[一-龥\u3040-ゟ゠-ヿ]+",
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
        "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
    "deepseek-coder": ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, None],
    "deepseek-v2": ["[\r\n]", r"\s?[A-Za-zµÀ-ÖØ-ö]+", "\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+", r"\s+$", _CJK, None],
}
CACHED = ["deepseek-coder", "deepseek-v2"]


@functools.cache
def spec_text(name):
    """Any two bytes merge if one is ASCII, in a random order."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    plain = [letter for letter in letters if letter.isascii() or letter in "ĠĊčĉ"]
    pairs = sorted({*itertools.product(plain, letters), *itertools.product(letters, plain)})
    random.Random(0).shuffle(pairs)
    vocab = {text: number for number, text in enumerate([*letters, *map("".join, pairs)])}
    tokenizer = Tokenizer(models.BPE(vocab, pairs))
    steps = [
        pre_tokenizers.Split(Regex(pattern), "isolated") if pattern else pre_tokenizers.Digits(individual_digits=True)
        for pattern in PATTERNS[name]
    ]
    level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, level])
    tokenizer.add_special_tokens(["<｜end▁of▁sentence｜>"])
    tokenizer.add_tokens(["<|User|>", "<｜fim▁hole｜>"])
    return tokenizer.to_str()


@functools.cache
def encoder(name):
    return Encoder(prepare(name, json.loads(spec_text(name)), {})[0])


def random_texts():
    rng = random.Random(0)
    bits = [
        *string.printable,
        *" \t\n\r" * 6,
        *"\0\x1c\x7f\x85\xa0éü日の。²🙂",
        "'s",
        "'LL",
        "<|User|>",
        "<｜fim▁hole｜>",
    ]
    return ["", *("".join(rng.choices(bits, k=rng.randint(1, 60))) for _ in range(1500)), "", small.CODE]


@pytest.mark.parametrize("name", PATTERNS)
def test_the_fast_engine_gives_the_ids_of_the_reference(name):
    assert encoder(name).engine == ("word cache" if name in CACHED else "gigatoken"), encoder(name).reason
    assert ids(encoder(name), random_texts()) == expected(encoder(name), random_texts())
    assert ids(encoder(name), []) == []


@pytest.mark.parametrize("name", PATTERNS)
def test_text_divided_at_every_token_boundary_keeps_its_ids(name):
    data = "".join(random_texts()[:500]).encode()
    edges = [0, *(i for i in range(1, len(data)) if encoder(name).boundaries[data[i - 1], data[i]]), len(data)]
    parts = [data[start:stop].decode() for start, stop in itertools.pairwise(edges)]
    assert len(parts) > 3000
    assert [list(itertools.chain(*expected(encoder(name), parts)))] == expected(encoder(name), [data.decode()])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PATTERNS if name not in CACHED])
def test_every_character_that_reaches_gigatoken_has_the_same_class_there(name):
    points = np.flatnonzero(~gigatoken_engine.risky_characters(encoder(name).tokenizer.spec)).tolist()
    points = [point for point in points if not 0x3400 <= point < 0xF900 or (point < 0xD800 and point % 64 == 0)]
    texts = [f"a{c}a A{c}A\n{c}Aa 1{c}1.{c}. {c} " for c in map(chr, points)]
    pairs = zip(texts, ids(encoder(name), texts), expected(encoder(name), texts), strict=True)
    assert [text[1] for text, got, right in pairs if got != right] == []


def test_a_full_cache_and_several_calls_change_nothing(monkeypatch):
    monkeypatch.setattr(engines, "_CALL_BYTES", 700)
    monkeypatch.setattr(engines, "_CACHE_BYTES", 5000)
    own = Encoder(encoder("deepseek-coder").tokenizer)
    assert ids(own, random_texts()) == expected(own, random_texts())


@pytest.mark.parametrize("token", ["self>", "<a b>"])
def test_an_added_token_that_could_stand_inside_a_word_turns_the_cache_off(token):
    tokenizer = Tokenizer.from_str(spec_text("deepseek-coder"))
    tokenizer.add_tokens([token])
    assert Encoder(prepare("", json.loads(tokenizer.to_str()), {})[0]).engine == "tokenizers"


@pytest.mark.parametrize("special", [False, True])
def test_deepseek_v4s_overlapping_tokens_keep_the_fast_engine(special):
    """Its first tokens are in the vocabulary too, and one token's last character begins another."""
    spec = json.loads(spec_text("deepseek-v3"))
    spec["normalizer"] = {"type": "Sequence", "normalizers": []}
    spec["model"]["vocab"]["<｜end▁of▁sentence｜>"] = len(spec["model"]["vocab"])
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.add_tokens(["｜DSML｜", "<dsml:", "</dsml:", "<think>"])
    tokenizer.add_tokens([AddedToken("<｜/table>｜", normalized=False, special=special)])
    tokenizer.add_special_tokens(["<｜place▁holder▁no▁0｜>", "<|place_holder_mm_span_0021|>"])
    own = Encoder(prepare("", json.loads(tokenizer.to_str()), {})[0])
    assert own.engine == "gigatoken", own.reason
    rng = random.Random(0)
    bits = ["<｜/table>", "｜", "DSML｜", "<dsml:", "<think>", "<｜end▁of▁sentence｜>", "<", "a", " ", "1", "\n"]
    texts = ["".join(rng.choices(bits, k=12)) for _ in range(2000)]
    assert ids(own, texts) == expected(own, texts)
