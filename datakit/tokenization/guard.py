"""Where the fast engines are exact.

gigatoken accepts many configs that it does not implement, and then gives other ids without a word. So:

1. Only the configs listed here and in `schemes` reach it, and only with plain added tokens.
2. It must match the reference on the probes and on a sample of the real data, or the whole run falls back. Each task
   checks a further sample, and a difference then stops the run. `encoder` does both.
3. The words around a character on which the two engines might differ go to the reference. See `risky`.
4. It gets only valid UTF-8, and knows no special tokens.

The first two also hold for the word cache.
"""

import itertools
import re
import string

from datakit.tokenization.anatomy import BYTE_LETTERS, SPACE_MARK, is_byte_level, missing_bytes, sequence, steps
from datakit.tokenization.schemes import WORD_CACHE, scheme_of
from datakit.tokenization.tokenizer import PLAIN_TOKEN, Json

SEPARATOR = "\ufdd3"  # A noncharacter, so one of the risky ones. It stands between the texts of a batch.

MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
PREPEND = {"type": "Prepend", "prepend": SPACE_MARK}

_IN_WORDS = re.compile("^[A-Za-z]| ")

_PROBED_TOKENS = 40  # So many of the first added tokens are probed, and so many of the last.
_PROBES = [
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


def probes(spec: Json) -> list[str]:
    """Texts on which the engines are compared before a run."""
    added = [token["content"] for token in spec["added_tokens"]]
    del added[_PROBED_TOKENS:-_PROBED_TOKENS]
    return [*_PROBES, "".join(added), " x ".join(added), " ".join(reversed(added))]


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
    scheme = scheme_of(spec)
    if scheme is None:
        return "its pre-tokenizer"
    if scheme.engine == WORD_CACHE and steps(spec["normalizer"]):
        return "its normalizer"
    if scheme.engine == WORD_CACHE and any(_IN_WORDS.search(token["content"]) for token in spec["added_tokens"]):
        return "added tokens that can stand inside a word"
    return None


def _sentencepiece(spec: Json) -> str | None:
    model = spec["model"]
    normalizers = steps(spec["normalizer"])
    splitters = steps(spec["pre_tokenizer"])
    if not model.get("byte_fallback") or any(f"<0x{byte:02X}>" not in model["vocab"] for byte in range(256)):
        return "its BPE without bytes"
    if model.get("ignore_merges") or SPACE_MARK not in model["vocab"]:
        return "its BPE options"
    if not splitters:
        return None if normalizers in ([MARK_SPACES], [PREPEND, MARK_SPACES]) else "its normalizer"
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
    if steps(spec["normalizer"]) and not all(token["content"].isascii() for token in ordinary):
        return "non-ASCII added tokens under NFC"
    if splits_digits(spec) and any(char.isdigit() for token in ordinary for char in token["content"]):
        return "added tokens with digits"
    # The reference matches these three groups in separate steps, so that a token can hide one of another group.
    groups = [
        {token["content"] for token in spec["added_tokens"] if token["special"]},
        {token["content"] for token in ordinary if not token["normalized"]},
        {token["content"] for token in ordinary if token["normalized"]},
    ]
    if any(_overlap(left, right) for left, right in itertools.permutations(groups, 2)):
        return "added tokens that overlap"
    return None


def _overlap(left: set[str], right: set[str]) -> bool:
    """Whether a token of `right` can start inside one of `left`."""
    if not right:
        return False
    beginnings = {text[:n] for text in right for n in range(1, len(text) + 1)}
    tails = {text[n:] for text in left for n in range(len(text))}
    return any(tail in beginnings or any(tail[:n] in right for n in range(1, len(tail))) for tail in tails)


def splits_digits(spec: Json) -> bool:
    return any(step["type"] == "Digits" for step in steps(spec["pre_tokenizer"]))


def for_gigatoken(spec: Json) -> Json:
    """An equivalent config that gigatoken implements, for text without risky characters.

    Its last added token is `SEPARATOR`. Never load it in `tokenizers`, which would renumber the added tokens.
    """
    tokens = [token for token in spec["added_tokens"] if not token["special"]]  # It would match the special ones.
    vocab = spec["model"]["vocab"]
    splitters = steps(spec["pre_tokenizer"])
    free_ids = itertools.count(max([len(vocab), *(token["id"] + 1 for token in spec["added_tokens"])]))
    flags = PLAIN_TOKEN | {"special": False}
    if is_byte_level(spec) and missing_bytes(spec):  # It insists on all 256.
        vocab = vocab | {BYTE_LETTERS[byte]: next(free_ids) for byte in missing_bytes(spec)}
    if splits_digits(spec):  # Splitting at each digit is what ten added tokens do.
        tokens += [{"id": vocab[digit], "content": digit, **flags} for digit in string.digits]
        splitters = splitters[1:]
    for i, step in enumerate(splitters):
        if step.get("prepend_scheme") == "first":  # What follows a separator is the start of a text, too.
            splitters[i] = step | {"prepend_scheme": "always"}
    return spec | {
        "added_tokens": [*tokens, {"id": next(free_ids), "content": SEPARATOR, **flags}],
        "pre_tokenizer": sequence("pretokenizers", splitters),
        "model": spec["model"] | {"vocab": vocab},
    }
