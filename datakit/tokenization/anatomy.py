"""What a tokenizer.json implies: the bytes that each id spells, and an implicit leading space."""

import re

import numpy as np

from datakit.arrays.ragged import Ragged, from_texts, offsets_of, read_only, replace_items
from datakit.tokenization.tokenizer import Json, Tokenizer

SPACE_MARK = "▁"

# What the normalizer of a converted SentencePiece model may remove. Neither holds as it is after a cut.
BEFORE_LONE_SYMBOL = rf"\A{SPACE_MARK}(?="  # The start of a pattern.
EXTRA_SPACES = r"\A +| +\z| +(?= )"

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


def _byte_letters() -> dict[int, str]:
    """Byte-level vocabularies write each byte as one visible character: itself, or else the next from U+0100 on."""
    visible = [*range(ord("!"), ord("~") + 1), *range(ord("¡"), ord("¬") + 1), *range(ord("®"), ord("ÿ") + 1)]
    others = sorted(set(range(256)) - set(visible))
    return {byte: chr(byte) for byte in visible} | {byte: chr(point) for point, byte in enumerate(others, 0x100)}


BYTE_LETTERS = _byte_letters()


def steps(component: Json | None) -> list[Json]:
    """A normalizer or a pre-tokenizer as a flat list."""
    if component is None:
        return []
    if component.get("type") == "Sequence":
        parts = component.get("normalizers") or component.get("pretokenizers", [])
        return [step for part in parts for step in steps(part)]
    return [component]


def sequence(key: str, parts: list[Json]) -> Json | None:
    """The opposite of `steps`."""
    if len(parts) > 1:
        return {"type": "Sequence", key: parts}
    return parts[0] if parts else None


def is_byte_level(spec: Json) -> bool:
    return any(step.get("type") == "ByteLevel" for step in steps(spec["pre_tokenizer"]))


def missing_bytes(spec: Json) -> list[int]:
    """The bytes for which a byte-level vocabulary has no token."""
    return [byte for byte, letter in BYTE_LETTERS.items() if letter not in spec["model"]["vocab"]]


def spellings(tokenizer: Tokenizer) -> Ragged | None:
    """The bytes of each id, or None where ids do not spell their text (WordPiece, or unknown characters)."""
    spec = tokenizer.spec
    model = spec["model"]
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        return None
    names = [""] * tokenizer.vocab_size
    for text, i in tokenizer.vocab.items():
        names[i] = text
    if is_byte_level(spec) and "merges" in model:
        if model.get("unk_token") and missing_bytes(spec):
            return None
        added = {token["id"]: np.frombuffer(token["content"].encode(), np.uint8) for token in spec["added_tokens"]}
        return replace_items(_byte_level_spellings(names), added)
    if model.get("byte_fallback") and SPACE_MARK in tokenizer.vocab and "<0x80>" in tokenizer.vocab:
        return from_texts(map(_sentencepiece_spelling, names))
    return None


def _byte_level_spellings(names: list[str]) -> Ragged:
    """Added tokens are not written in the byte letters, and come out wrong."""
    points = [ord(letter) for letter in BYTE_LETTERS.values()]
    byte_of_point = np.zeros(max(points) + 1, np.uint8)
    byte_of_point[points] = list(BYTE_LETTERS)
    letters = np.frombuffer("".join(names).encode("utf-32-le"), np.uint32)
    return Ragged(read_only(byte_of_point.take(letters, mode="clip")), offsets_of(list(map(len, names))))


def _sentencepiece_spelling(name: str) -> str | bytes:
    byte = _BYTE_TOKEN.fullmatch(name)
    return bytes.fromhex(byte[1]) if byte else name.replace(SPACE_MARK, " ")


def after_cut(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer for text that follows a cut, which gets no implicit leading space. Most are their own."""
    normalizers = steps(tokenizer.spec["normalizer"])
    splitters = steps(tokenizer.spec["pre_tokenizer"])
    removes_spaces = any("Whitespace" in step["type"] for step in splitters)
    new_normalizers = [_keeping_edges(step) for step in normalizers if not _is_for_leading_space(step)]
    new_splitters = [_without_leading_space(step, removes_spaces) for step in splitters]
    if new_normalizers == normalizers and new_splitters == splitters:
        return tokenizer
    changes = {
        "normalizer": sequence("normalizers", new_normalizers),
        "pre_tokenizer": sequence("pretokenizers", new_splitters),
    }
    return Tokenizer(tokenizer.spec | changes, tokenizer.config)


def _is_for_leading_space(step: Json) -> bool:
    return step.get("type") == "Prepend" or step.get("pattern", {}).get("Regex", "").startswith(BEFORE_LONE_SYMBOL)


def _keeping_edges(step: Json) -> Json:
    """A space beside a cut is no extra space."""
    return step | {"pattern": {"Regex": " +(?= )"}} if step.get("pattern") == {"Regex": EXTRA_SPACES} else step


def _without_leading_space(step: Json, removes_spaces: bool) -> Json:
    if step.get("type") == "ByteLevel" and step.get("add_prefix_space"):
        return step | {"add_prefix_space": False}
    # After a step that removes white space, the implicit space is all that marks where a word starts.
    if step.get("type") != "Metaspace" or removes_spaces:
        return step
    old_style_scheme = "always" if step.get("add_prefix_space", True) else "never"
    if step.get("prepend_scheme", old_style_scheme) == "never":
        return step
    return {key: value for key, value in step.items() if key != "add_prefix_space"} | {"prepend_scheme": "never"}
