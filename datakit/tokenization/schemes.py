"""The known ways in which byte-level tokenizers split text into words, and the walls that follow from each."""

import re
import string
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from datakit.arrays.ragged import Ragged, from_texts
from datakit.arrays.utf8 import FIRST_NON_ASCII
from datakit.tokenization.anatomy import is_byte_level, steps
from datakit.tokenization.tokenizer import Json

GIGATOKEN = "gigatoken"
WORD_CACHE = "word cache"


class Scheme(NamedTuple):
    steps: list[str | re.Pattern[str]]  # In order. A compiled pattern matches a step that is too long to spell.
    walls: list[tuple[str, str]]  # A word ends wherever one of the first characters is followed by one of the second.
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

_NUMBER_WALLS = [(_DIGITS, _LETTERS + _SIGNS + _SPACES), (_LETTERS + _SIGNS, _DIGITS + " ")]
_USUAL_WALLS = [*_NUMBER_WALLS, (_LETTERS, _SIGNS + _SPACES)]
_GPT2_WALLS = [*_USUAL_WALLS, (_SIGNS, _SPACES), (_NO_APOSTROPHE, _LETTERS)]


def _run_walls(*runs: str) -> list[tuple[str, str]]:
    """For a scheme whose words are line breaks, digits, runs of one of these kinds after a space, and what is left."""
    visible = _LETTERS + _DIGITS + _SIGNS
    alone = _DIGITS + "\r\n"
    walls = [(alone, visible + _SPACES), (visible + " \t", "\r\n"), (visible, _DIGITS)]
    for run in runs:
        others = "".join(character for character in visible if character not in run)
        walls += [(run, others + " \t"), (others, run)]
    return walls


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


SCHEMES = {
    "GPT-2": Scheme([_BYTE_LEVEL_SPLIT], _GPT2_WALLS),
    "StarCoder": Scheme([_EACH_DIGIT, _BYTE_LEVEL_SPLIT], _GPT2_WALLS),
    "Llama 3": Scheme([_either(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _OTHERS)], _USUAL_WALLS),
    "Qwen2": Scheme([_either(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _OTHERS)], _USUAL_WALLS),
    "Qwen3.5": Scheme(
        [_either(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")], _USUAL_WALLS
    ),
    "o200k": Scheme(
        [_either(*(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), r"\p{N}{1,3}", _OTHERS_TO_SLASH)],
        [*_NUMBER_WALLS, (_LETTERS, _NO_APOSTROPHE + _SPACES)],
    ),
    "Tekken": Scheme([_either(*_CASED_WORDS, r"\p{N}", _OTHERS_TO_SLASH)], _USUAL_WALLS),
    "DeepSeek V3": Scheme(
        [
            r"\p{N}{1,3}",
            "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
            _either(_DEEPSEEK_WORDS, r" ?[\p{P}\p{S}]+[\r\n]*"),
        ],
        _USUAL_WALLS,
    ),
    "DeepSeek Coder": Scheme(
        [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _EACH_DIGIT],
        _run_walls(_LETTERS, _PUNCTUATION),
        WORD_CACHE,
    ),
    "DeepSeek V2": Scheme(
        [
            r"[\r\n]",
            re.compile(r"\\s\?\[A-Za-z(?:[^\0-\x7f](?:-[^\0-\x7f])?)*\]\+"),
            re.compile(r"\\s\?\[!-/:-~(?:[^\0-\x7f](?:-[^\0-\x7f])?)*\]\+"),
            r"\s+$",
            _DEEPSEEK_CJK,
            _EACH_DIGIT,
        ],
        _run_walls(_LETTERS, _SIGNS),
        WORD_CACHE,
    ),
}


def scheme_of(spec: Json) -> Scheme | None:
    """None for a tokenizer that is not byte-level, or splits in another way."""
    if not is_byte_level(spec):
        return None
    *before, last = steps(spec["pre_tokenizer"])
    if last["type"] != "ByteLevel" or (before and last.get("add_prefix_space", True)):
        return None
    found = [*map(_describe, before), *([_BYTE_LEVEL_SPLIT] if last.get("use_regex", True) else [])]
    for scheme in SCHEMES.values():
        if len(found) == len(scheme.steps) and all(map(_is_step, found, scheme.steps)):
            return scheme
    return None


def _describe(step: Json) -> str:
    if step == {"type": "Digits", "individual_digits": True}:
        return _EACH_DIGIT
    if step["type"] != "Split" or step["behavior"] != "Isolated" or step["invert"]:
        return ""
    return str(step["pattern"].get("Regex", "")).replace("\r", r"\r").replace("\n", r"\n")


def _is_step(found: str, known: str | re.Pattern[str]) -> bool:
    return found == known if isinstance(known, str) else bool(known.fullmatch(found))


def no_walls() -> NDArray[np.bool_]:
    return np.zeros((256, 256), bool)


def find_walls(spec: Json, spelled: Ragged) -> NDArray[np.bool_]:
    """`Tokens.walls` for a config that the guard knows. Walls stand only between ASCII bytes."""
    walls = no_walls()
    scheme = scheme_of(spec)
    if scheme:
        for before, after in scheme.walls:
            for byte in before.encode():
                walls[byte, list(after.encode())] = True
        unbreakable = from_texts(token["content"] for token in spec["added_tokens"] if not token["special"])
    else:
        # There is no split pattern, but no merge can cross two bytes that are neighbours in no token.
        walls[:FIRST_NON_ASCII, :FIRST_NON_ASCII] = True
        unbreakable = spelled
    is_inside_token = np.ones(len(unbreakable.values) + 1, bool)
    is_inside_token[unbreakable.offsets] = False
    places = np.flatnonzero(is_inside_token)
    walls[unbreakable.values[places - 1], unbreakable.values[places]] = False
    return walls
