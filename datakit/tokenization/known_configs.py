"""The tokenizer configs for which a fast engine is exact, and the token boundaries that follow from each.

gigatoken accepts many configs that it does not implement, and then gives other ids without a word. So:

1. Only the configs that this file knows reach it.
2. It must match the reference on probes and on a sample of the real data, or the whole run falls back. Each task checks
   a further sample, and a difference then stops the run. The `Encoder` does both.
3. The words around a character on which the two engines might differ go to the reference.
4. It gets only valid UTF-8, and knows no special tokens.

The first two also hold for the word cache.
"""

import itertools
import re
import string
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from datakit.arrays.ragged import Ragged, from_texts
from datakit.arrays.utf8 import FIRST_NON_ASCII
from datakit.tokenization.tokenizer import (
    PREPEND,
    REPLACE_SPACES,
    SPACE_SYMBOL,
    Json,
    is_byte_level,
    missing_bytes,
    steps,
)

GIGATOKEN = "gigatoken"
WORD_CACHE = "word cache"

_IN_WORDS = re.compile("^[A-Za-z]| ")


class PreTokenizer(NamedTuple):
    """A known way in which byte-level tokenizers split text into words."""

    steps: list[str | re.Pattern[str]]  # In order. A compiled pattern matches a step that is too long to spell.
    boundaries: list[tuple[str, str]]  # A word ends wherever one of the first characters precedes one of the second.
    engine: str = GIGATOKEN


# Steps that are not patterns.
_BYTE_LEVEL_SPLIT = "ByteLevel's own pattern"
_EACH_DIGIT = "each digit"

_LETTERS = string.ascii_letters
_DIGITS = string.digits
_SIGNS = string.punctuation
_SPACES = string.whitespace
_NO_APOSTROPHE = _SIGNS.replace("'", "")  # It may begin a contraction.
_SYMBOLS = "$+<=>^`|~"  # The signs that Unicode does not count as punctuation.
_PUNCTUATION = "".join(sign for sign in _SIGNS if sign not in _SYMBOLS)

_NUMBER_BOUNDARIES = [(_DIGITS, _LETTERS + _SIGNS + _SPACES), (_LETTERS + _SIGNS, _DIGITS + " ")]
_USUAL_BOUNDARIES = [*_NUMBER_BOUNDARIES, (_LETTERS, _SIGNS + _SPACES)]
_GPT2_BOUNDARIES = [*_USUAL_BOUNDARIES, (_SIGNS, _SPACES), (_NO_APOSTROPHE, _LETTERS)]


def _run_boundaries(*runs: str) -> list[tuple[str, str]]:
    """For words that are line breaks, digits, runs of one of these kinds after a space, and what is left."""
    visible = _LETTERS + _DIGITS + _SIGNS
    alone = _DIGITS + "\r\n"
    boundaries = [(alone, visible + _SPACES), (visible + " \t", "\r\n"), (visible, _DIGITS)]
    for run in runs:
        others = "".join(character for character in visible if character not in run)
        boundaries += [(run, others + " \t"), (others, run)]
    return boundaries


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_OTHERS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_OTHERS_TO_SLASH = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DEEPSEEK_WORDS = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _either(*patterns: str) -> str:
    return "|".join([*patterns, _BLANKS])


PRE_TOKENIZERS = {
    "GPT-2": PreTokenizer([_BYTE_LEVEL_SPLIT], _GPT2_BOUNDARIES),
    "StarCoder": PreTokenizer([_EACH_DIGIT, _BYTE_LEVEL_SPLIT], _GPT2_BOUNDARIES),
    "Llama 3": PreTokenizer([_either(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _OTHERS)], _USUAL_BOUNDARIES),
    "Qwen2": PreTokenizer([_either(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _OTHERS)], _USUAL_BOUNDARIES),
    "Qwen3.5": PreTokenizer(
        [_either(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")],
        _USUAL_BOUNDARIES,
    ),
    "o200k": PreTokenizer(
        [_either(*(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), r"\p{N}{1,3}", _OTHERS_TO_SLASH)],
        [*_NUMBER_BOUNDARIES, (_LETTERS, _NO_APOSTROPHE + _SPACES)],
    ),
    "Tekken": PreTokenizer([_either(*_CASED_WORDS, r"\p{N}", _OTHERS_TO_SLASH)], _USUAL_BOUNDARIES),
    "DeepSeek V3": PreTokenizer(
        [
            r"\p{N}{1,3}",
            "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
            _either(_DEEPSEEK_WORDS, r" ?[\p{P}\p{S}]+[\r\n]*"),
        ],
        _USUAL_BOUNDARIES,
    ),
    "DeepSeek Coder": PreTokenizer(
        [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _EACH_DIGIT],
        _run_boundaries(_LETTERS, _PUNCTUATION),
        WORD_CACHE,
    ),
    "DeepSeek V2": PreTokenizer(
        [
            r"[\r\n]",
            re.compile(r"\\s\?\[A-Za-z(?:[^\0-\x7f](?:-[^\0-\x7f])?)*\]\+"),
            re.compile(r"\\s\?\[!-/:-~(?:[^\0-\x7f](?:-[^\0-\x7f])?)*\]\+"),
            r"\s+$",
            _DEEPSEEK_CJK,
            _EACH_DIGIT,
        ],
        _run_boundaries(_LETTERS, _SIGNS),
        WORD_CACHE,
    ),
}


def known_pre_tokenizer(spec: Json) -> PreTokenizer | None:
    """None for a tokenizer that is not byte-level, or splits in another way."""
    if not is_byte_level(spec):
        return None
    *before, last = steps(spec["pre_tokenizer"])
    if last["type"] != "ByteLevel" or (before and last.get("add_prefix_space", True)):
        return None
    found = [*map(_describe, before), *([_BYTE_LEVEL_SPLIT] if last.get("use_regex", True) else [])]
    for known in PRE_TOKENIZERS.values():
        if len(found) == len(known.steps) and all(map(_is_step, found, known.steps)):
            return known
    return None


def _describe(step: Json) -> str:
    if step == {"type": "Digits", "individual_digits": True}:
        return _EACH_DIGIT
    if step["type"] != "Split" or step["behavior"] != "Isolated" or step["invert"]:
        return ""
    return str(step["pattern"].get("Regex", "")).replace("\r", r"\r").replace("\n", r"\n")


def _is_step(found: str, known: str | re.Pattern[str]) -> bool:
    return found == known if isinstance(known, str) else bool(known.fullmatch(found))


def no_boundaries() -> NDArray[np.bool_]:
    return np.zeros((256, 256), bool)


def find_boundaries(spec: Json, spelled: Ragged) -> NDArray[np.bool_]:
    """`Tokens.boundaries` for a known config. They stand only between ASCII bytes."""
    boundaries = no_boundaries()
    known = known_pre_tokenizer(spec)
    if known:
        for before, after in known.boundaries:
            for byte in before.encode():
                boundaries[byte, list(after.encode())] = True
        # The text of a special token matters only where it can hide an ordinary one.
        with_special = bool(overlaps(spec))
        unbreakable = from_texts(
            each["content"] for each in spec["added_tokens"] if with_special or not each["special"]
        )
    else:
        # There is no split pattern, but no merge can cross two bytes that are neighbours in no token.
        boundaries[:FIRST_NON_ASCII, :FIRST_NON_ASCII] = True
        unbreakable = spelled
    is_inside_token = np.ones(len(unbreakable.values) + 1, bool)
    is_inside_token[unbreakable.offsets] = False
    places = np.flatnonzero(is_inside_token)
    boundaries[unbreakable.values[places - 1], unbreakable.values[places]] = False
    return boundaries


def unknown_part(spec: Json) -> str | None:
    """The first part of this config that is not known to be safe, or None."""
    family_check = _byte_level if is_byte_level(spec) else _sentencepiece
    return _model(spec["model"]) or family_check(spec) or _added_tokens(spec)


def _model(model: Json) -> str | None:
    if "merges" not in model:
        return f"its {model.get('type', 'non-BPE')} model"
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            return f"its {key}"
    merges = model["merges"]
    if merges and not isinstance(merges[0], str):
        merges = list(map(" ".join, merges))
    if len(set(merges)) != len(merges):
        return "its duplicate merges"
    ids = model["vocab"].values()
    if len(set(ids)) != len(ids) or max(ids) >= len(ids):
        return "the gaps in its ids"
    return None


def _byte_level(spec: Json) -> str | None:
    if steps(spec["normalizer"]) not in ([], [{"type": "NFC"}]):
        return "its normalizer"
    common_bytes = set(string.printable.encode())
    if spec["model"].get("byte_fallback") or common_bytes.intersection(missing_bytes(spec)):
        return "its incomplete alphabet"
    known = known_pre_tokenizer(spec)
    if known is None:
        return "its pre-tokenizer"
    if known.engine == WORD_CACHE and steps(spec["normalizer"]):
        return "its normalizer"
    if known.engine == WORD_CACHE and any(_IN_WORDS.search(token["content"]) for token in spec["added_tokens"]):
        return "added tokens that can stand inside a word"
    return None


def _sentencepiece(spec: Json) -> str | None:
    model = spec["model"]
    normalizers = steps(spec["normalizer"])
    splitters = steps(spec["pre_tokenizer"])
    if not model.get("byte_fallback") or any(f"<0x{byte:02X}>" not in model["vocab"] for byte in range(256)):
        return "its BPE without bytes"
    if model.get("ignore_merges") or SPACE_SYMBOL not in model["vocab"]:
        return "its BPE options"
    if not splitters:
        return None if normalizers in ([REPLACE_SPACES], [PREPEND, REPLACE_SPACES]) else "its normalizer"
    is_metaspace = [(step["type"], step.get("replacement")) for step in splitters] == [("Metaspace", SPACE_SYMBOL)]
    return None if is_metaspace and not normalizers else "its pre-tokenizer"


def _added_tokens(spec: Json) -> str | None:
    ordinary = [token for token in spec["added_tokens"] if not token["special"]]
    if not ordinary:
        return None
    if any(token["single_word"] or token["lstrip"] or token["rstrip"] for token in ordinary):
        return "added tokens that depend on their neighbours"
    splitters = steps(spec["pre_tokenizer"])
    if not is_byte_level(spec) or splitters[-1].get("add_prefix_space", True):
        return "added tokens together with an implicit leading space"
    if steps(spec["normalizer"]) and not all(token["content"].isascii() for token in ordinary):
        return "non-ASCII added tokens under NFC"
    if splits_digits(spec) and any(char.isdigit() for token in ordinary for char in token["content"]):
        return "added tokens with digits"
    if any(text.isascii() for text in overlaps(spec)):  # Any other text is found quickly, and goes to the reference.
        return "added tokens that overlap"
    return None


def overlaps(spec: Json) -> set[str]:
    """The texts that can be a part of two added tokens at once, where the engines might choose different ones.

    The reference matches three groups of added tokens in separate steps, so a token can hide one of another group.
    DeepSeek V4 has a token that ends with the character with which another begins.
    """
    groups: dict[str | bool, set[str]] = {}
    for token in spec["added_tokens"]:
        groups.setdefault("special" if token["special"] else token["normalized"], set()).add(token["content"])
    found = set()
    for left, right in itertools.permutations(groups.values(), 2):
        beginnings = {text[:n] for text in right for n in range(1, len(text) + 1)}
        tails = {text[n:] for text in left for n in range(len(text)) if text[n] in beginnings}
        found |= tails & beginnings
        found |= {tail[:n] for tail in tails for n in range(1, len(tail))} & right
    return found


def splits_digits(spec: Json) -> bool:
    return any(step["type"] == "Digits" for step in steps(spec["pre_tokenizer"]))
