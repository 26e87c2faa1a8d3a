"""Where gigatoken is exact.

gigatoken accepts many configs that it does not implement, and then gives other ids without a word. So only the configs
listed here reach it, and characters on which the two engines' Unicode tables might differ go to the reference.
"""

import itertools
import unicodedata
from functools import cache

import numpy as np
from numpy.typing import NDArray

from datakit.tokenization.anatomy import BYTE_LETTERS, SPACE_MARK, is_byte_level, sequence, steps
from datakit.tokenization.fetching import Json

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPLIT_PATTERNS = {"llama3": _WORDS + r"\p{N}{1,3}" + _REST, "qwen2": _WORDS + r"\p{N}" + _REST}

SEPARATOR = "\ufdd3"  # A noncharacter, so one of the risky ones. It stands between the texts of a batch.

_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
_PREPEND = {"type": "Prepend", "prepend": SPACE_MARK}

PROBES = [
    "",
    " ",
    "a",
    " leading and trailing  ",
    "\n\n\tpublic static void main(String[] args) {\r\n        return x1 +  0x1F_00L;\n    }\n\n\n",
    "I'm sure THEY'RE fine, it's 1234567 o'clock; we'LL see 'd' ''s",
    "".join(" " * n + "x" + "\t" * (n % 11) + "\n" for n in range(0, 40, 3)) + " " * 70,
    "".join(map(chr, range(128))),
    "naïve cafe\u0301 Ångström \u212b ½ ² ٣ Привет мир 日本語のテキスト 한국어 \u00a0\u2003\u0085x ▁▁a",
    "emoji 👩‍💻🙂 \u088f's \u07fd\u0334 \U00050000\ufeff\ufffd\ufdd3 end",
]


def unknown_part(spec: Json) -> str | None:
    """The first part of this config that is not known to be safe, or None."""
    model = spec["model"]
    if "merges" not in model:
        return f"its {model.get('type', 'non-BPE')} model"
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            return f"its {key}"
    merges = model["merges"]
    if len(set(merges if merges and isinstance(merges[0], str) else map(" ".join, merges))) != len(merges):
        return "its duplicate merges"
    if len(set(model["vocab"].values())) != len(model["vocab"]) or max(model["vocab"].values()) >= len(model["vocab"]):
        return "the gaps in its ids"
    return (_byte_level(spec) if is_byte_level(spec) else _sentencepiece(spec)) or _added_tokens(spec)


def _byte_level(spec: Json) -> str | None:
    if steps(spec["normalizer"]) not in ([], [{"type": "NFC"}]):
        return "its normalizer"
    if spec["model"].get("byte_fallback") or any(32 <= b < 127 or 9 <= b <= 13 for b in _missing_bytes(spec)):
        return "its incomplete alphabet"
    *before, last = steps(spec["pre_tokenizer"])
    own_pattern, own_space = last.get("use_regex", True), last.get("add_prefix_space", True)
    splits = [
        [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}]
        for pattern in SPLIT_PATTERNS.values()
    ]
    if own_pattern:
        known = not before or (before == [{"type": "Digits", "individual_digits": True}] and not own_space)
    else:
        known = before in splits and not own_space
    return None if known and last["type"] == "ByteLevel" else "its pre-tokenizer"


def _sentencepiece(spec: Json) -> str | None:
    model, normalizers, splitters = spec["model"], steps(spec["normalizer"]), steps(spec["pre_tokenizer"])
    if not model.get("byte_fallback") or any(f"<0x{byte:02X}>" not in model["vocab"] for byte in range(256)):
        return "its BPE without bytes"
    if model.get("ignore_merges") or SPACE_MARK not in model["vocab"]:
        return "its BPE options"
    if not splitters:
        return None if normalizers in ([_MARK_SPACES], [_PREPEND, _MARK_SPACES]) else "its normalizer"
    is_metaspace = [(step["type"], step.get("replacement")) for step in splitters] == [("Metaspace", SPACE_MARK)]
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
    if spec["normalizer"] and not all(token["content"].isascii() for token in ordinary):
        return "non-ASCII added tokens under NFC"
    if _splits_digits(spec) and any(char.isdigit() for token in ordinary for char in token["content"]):
        return "added tokens with digits"
    # The reference matches these three groups in separate steps, so that a token can hide one of another group.
    groups = [
        {token["content"] for token in spec["added_tokens"] if token["special"]},
        *({token["content"] for token in ordinary if token["normalized"] == flag} for flag in (False, True)),
    ]
    if any(_overlap(left, right) for left in groups for right in groups if left is not right):
        return "added tokens that overlap"
    return None


def _overlap(left: set[str], right: set[str]) -> bool:
    """Whether a token of `right` can start inside one of `left`."""
    beginnings = {text[:n] for text in right for n in range(1, len(text) + 1)}
    tails = {text[n:] for text in left for n in range(len(text))} if right else set()
    return any(tail in beginnings or any(tail[:n] in right for n in range(1, len(tail))) for tail in tails)


def _splits_digits(spec: Json) -> bool:
    return any(step["type"] == "Digits" for step in steps(spec["pre_tokenizer"]))


def _missing_bytes(spec: Json) -> list[int]:
    return [byte for byte, letter in BYTE_LETTERS.items() if letter not in spec["model"]["vocab"]]


def for_gigatoken(spec: Json) -> Json:
    """An equivalent config that gigatoken implements, for text without risky characters.

    Its last added token is `SEPARATOR`. Never load it in `tokenizers`, which would renumber the added tokens.
    """
    tokens = [token for token in spec["added_tokens"] if not token["special"]]  # It would match the special ones.
    vocab, splitters = spec["model"]["vocab"], steps(spec["pre_tokenizer"])
    free = itertools.count(max([len(vocab), *(token["id"] + 1 for token in spec["added_tokens"])]))
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    if is_byte_level(spec) and (missing := _missing_bytes(spec)):
        vocab = vocab | {BYTE_LETTERS[byte]: next(free) for byte in missing}  # It insists on all 256.
    if _splits_digits(spec):  # Splitting at each digit is what ten added tokens do.
        tokens += [{"id": vocab[digit], "content": digit, **plain} for digit in "0123456789"]
        splitters = splitters[1:]
    # What follows a separator is the start of a text.
    splitters = [s | {"prepend_scheme": "always"} if s.get("prepend_scheme") == "first" else s for s in splitters]
    return spec | {
        "added_tokens": [*tokens, {"id": next(free), "content": SEPARATOR, **plain}],
        "pre_tokenizer": sequence("pretokenizers", splitters),
        "model": spec["model"] | {"vocab": vocab},
    }


def risky_characters(spec: Json) -> NDArray[np.bool_]:
    """Which code points go to the reference. The last entry stands for all above U+FFFF."""
    if not is_byte_level(spec):
        return np.arange(0x10001) == ord(SEPARATOR)
    risky = _recent_characters().copy()
    points = np.arange(len(risky), dtype=np.uint32)
    if _splits_digits(spec):
        # Letters with a numeric value, such as 三, are no digits to the reference either.
        numeric = np.flatnonzero(np.strings.isnumeric(points.view("U1")))
        risky[[point for point in numeric[10:] if unicodedata.category(chr(point))[0] == "N"]] = True
    for byte in _missing_bytes(spec):
        if byte < 128:
            risky[byte] = True
        elif byte < 0xF0 and byte not in (0xC0, 0xC1):  # The others occur only above U+FFFF, or never.
            risky[128:] = True
    return risky


@cache
def _recent_characters() -> NDArray[np.bool_]:
    """All that Unicode 3.2 lacked. Each Python has that version's table, and both engines' tables are later ones."""
    categories = map(unicodedata.ucd_3_2_0.category, map(chr, range(0x10000)))
    return np.append(np.fromiter(map("Cn".__eq__, categories), bool, 0x10000), True)
