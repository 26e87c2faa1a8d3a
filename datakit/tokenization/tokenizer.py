"""A tokenizer as data: its tokenizer.json, what that implies, and how it is prepared for a run.

Throughout, `spec` is a parsed tokenizer.json and `config` is a parsed tokenizer_config.json.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import tokenizers
import xxhash
from numpy.typing import NDArray

from datakit import storage
from datakit.arrays.ragged import Ragged, from_texts, offsets_of, read_only, replace_items
from datakit.errors import DatakitError
from datakit.shards.manifest import TokenizerEntry
from datakit.shards.output import SAVED_TOKENIZER_FILES, TOKENIZER_FILES
from datakit.tokenization.control_tokens import is_control_token

Json = dict[str, Any]

SENTENCEPIECE_FILE = SAVED_TOKENIZER_FILES[-1]  # It is also the key under which a fetched config holds the file.

# The flags of an added token that matches its exact text, wherever that is.
PLAIN_TOKEN = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}

_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "</s>", "<eos>", "<|im_end|>", "[SEP]")
_KEPT_SETTINGS = ("model_max_length", "chat_template")

SPACE_SYMBOL = "▁"  # SentencePiece writes a space so.
REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_SYMBOL}
PREPEND = {"type": "Prepend", "prepend": SPACE_SYMBOL}

# What the normalizer of a converted SentencePiece model may remove. Neither holds as it is after a cut.
BEFORE_LONE_SYMBOL = rf"\A{SPACE_SYMBOL}(?="  # The start of a pattern.
EXTRA_SPACES = r"\A +| +\z| +(?= )"

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


def _byte_letters() -> dict[int, str]:
    """Byte-level vocabularies write each byte as one visible character: itself, or else the next from U+0100 on."""
    visible = [*range(ord("!"), ord("~") + 1), *range(ord("¡"), ord("¬") + 1), *range(ord("®"), ord("ÿ") + 1)]
    others = sorted(set(range(256)) - set(visible))
    return {byte: chr(byte) for byte in visible} | {byte: chr(point) for point, byte in enumerate(others, 0x100)}


BYTE_LETTERS = _byte_letters()


@dataclass(frozen=True, eq=False)
class Tokenizer:
    spec: Json  # tokenizer.json
    config: Json  # tokenizer_config.json
    sentencepiece_model: bytes = b""  # tokenizer.model. It is only passed on, for the tools that need it.

    @cached_property
    def spec_bytes(self) -> bytes:
        return msgspec.json.encode(self.spec)

    @property
    def checksum(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.spec_bytes + msgspec.json.encode(self.config))

    @cached_property
    def reference(self) -> tokenizers.Tokenizer:
        """Hugging Face's engine, set to treat the text of special tokens as ordinary text."""
        reference = tokenizers.Tokenizer.from_buffer(self.spec_bytes)
        reference.encode_special_tokens = True
        return reference

    @cached_property
    def vocab(self) -> dict[str, int]:
        return vocabulary(self.spec)

    @cached_property
    def vocab_size(self) -> int:
        return max(self.vocab.values()) + 1

    @cached_property
    def special_ids(self) -> list[int]:
        """The control ids: those that no text may produce."""
        model = self.spec["model"]
        unknown = model.get("unk_id", self.vocab.get(model.get("unk_token")))
        return [token["id"] for token in self.spec["added_tokens"] if token["special"] and token["id"] != unknown]

    @cached_property
    def is_control(self) -> NDArray[np.bool_]:
        """For each id, whether it is among `special_ids`."""
        table = np.zeros(self.vocab_size, bool)
        table[self.special_ids] = True
        return table

    @cached_property
    def spellings(self) -> Ragged | None:
        """The bytes of each id, or None where ids do not spell their text (WordPiece, or unknown characters)."""
        return _spellings(self)

    @cached_property
    def after_cut(self) -> "Tokenizer":
        """The tokenizer for text that follows a cut, which gets no implicit leading space. Most are their own."""
        spec = without_leading_space(self.spec)
        return self if spec is self.spec else Tokenizer(spec, self.config)

    @property
    def eos_id(self) -> int:
        return self.vocab[self.config["eos_token"]]

    @cached_property
    def bos_id(self) -> int | None:
        """The id that this tokenizer puts before every text, if any."""
        encoding = self.reference.encode("a")
        return encoding.ids[0] if len(encoding.ids) > 1 and encoding.special_tokens_mask[0] else None

    def save(self, folder: str) -> None:
        storage.write_bytes(storage.join(folder, TOKENIZER_FILES[0]), self.spec_bytes)
        storage.write_json(storage.join(folder, TOKENIZER_FILES[1]), self.config)
        if self.sentencepiece_model:
            storage.write_bytes(storage.join(folder, SENTENCEPIECE_FILE), self.sentencepiece_model)

    @classmethod
    def load(cls, folder: str) -> "Tokenizer":
        """Open the JSON files that `save` wrote."""
        try:
            return cls(
                *(msgspec.json.decode(storage.read_bytes(storage.join(folder, name))) for name in TOKENIZER_FILES)
            )
        except (FileNotFoundError, msgspec.DecodeError) as error:
            raise DatakitError(f"{folder}: the saved tokenizer is damaged ({error}). Make the output again.") from None


def vocabulary(spec: Json) -> dict[str, int]:
    vocab = spec["model"]["vocab"]
    ids = dict(vocab) if isinstance(vocab, dict) else {text: i for i, (text, _) in enumerate(vocab)}
    ids.update((token["content"], token["id"]) for token in spec.get("added_tokens") or [])
    return ids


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


def _spellings(tokenizer: Tokenizer) -> Ragged | None:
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
    if model.get("byte_fallback") and SPACE_SYMBOL in tokenizer.vocab and "<0x80>" in tokenizer.vocab:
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
    return bytes.fromhex(byte[1]) if byte else name.replace(SPACE_SYMBOL, " ")


def sentencepiece_decoder(has_leading_space: bool) -> Json:
    parts: list[Json] = [
        {"type": "Replace", "pattern": {"String": SPACE_SYMBOL}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if has_leading_space:
        parts.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": parts}


def without_leading_space(spec: Json) -> Json:
    """The same object, if the tokenizer puts no implicit space before a text."""
    normalizers = steps(spec.get("normalizer"))
    splitters = steps(spec.get("pre_tokenizer"))
    removes_spaces = any("Whitespace" in step["type"] for step in splitters)
    new_normalizers = [_keeping_edges(step) for step in normalizers if not _is_for_leading_space(step)]
    new_splitters = [_splitter_without_space(step, removes_spaces) for step in splitters]
    if new_normalizers == normalizers and new_splitters == splitters:
        return spec
    return spec | {
        "normalizer": sequence("normalizers", new_normalizers),
        "pre_tokenizer": sequence("pretokenizers", new_splitters),
    }


def _is_for_leading_space(step: Json) -> bool:
    return step.get("type") == "Prepend" or step.get("pattern", {}).get("Regex", "").startswith(BEFORE_LONE_SYMBOL)


def _keeping_edges(step: Json) -> Json:
    """A space beside a cut is no extra space."""
    return step | {"pattern": {"Regex": " +(?= )"}} if step.get("pattern") == {"Regex": EXTRA_SPACES} else step


def _splitter_without_space(step: Json, removes_spaces: bool) -> Json:
    if step.get("type") == "ByteLevel" and step.get("add_prefix_space"):
        return step | {"add_prefix_space": False}
    # After a step that removes white space, the implicit space is all that shows where a word starts.
    if step.get("type") != "Metaspace" or removes_spaces:
        return step
    old_style_scheme = "always" if step.get("add_prefix_space", True) else "never"
    if step.get("prepend_scheme", old_style_scheme) == "never":
        return step
    return {key: value for key, value in step.items() if key != "add_prefix_space"} | {"prepend_scheme": "never"}


def infill_settings(config: Json) -> Json:
    """What datakit has noted in a config about the examples that were made with it."""
    return {key: value for key, value in config.items() if key.startswith("infill_")}


def prepare(
    name: str, spec: Json, config: Json, sentinels: Iterable[str] = (), controls: Iterable[str] = ()
) -> tuple[Tokenizer, TokenizerEntry]:
    """The tokenizer for a run, and its entry in the manifest.

    Missing `sentinels` are added. They, those of `controls` that exist and the known control tokens become special:
    some tokenizers list them as ordinary added tokens, which the text of a source file would then produce.
    Truncation, padding and dropout are turned off, since they lose tokens or make them random.
    """
    try:
        tokenizer, added = _with_sentinels(spec, config, list(sentinels), set(controls))
        bos_id = tokenizer.bos_id
    except Exception as error:  # `tokenizers` raises bare Exceptions.
        raise DatakitError(f"{name}: not a tokenizer that `tokenizers` can load ({error}). Check the file.") from None
    return tokenizer, TokenizerEntry(
        name=name,
        fingerprint=_fingerprint(tokenizer, added),
        checksum=tokenizer.checksum,
        vocab_size=tokenizer.vocab_size,
        eos_id=tokenizer.eos_id,
        bos_id=bos_id,
        pad_id=tokenizer.vocab.get(tokenizer.config.get("pad_token", "")),
        added=added,
    )


def _fingerprint(tokenizer: Tokenizer, added: list[str]) -> str:
    """Equal for tokenizers that give text the same ids, whatever sentinels were `added` to them."""
    spec = tokenizer.spec
    added_ids = {tokenizer.vocab[text] for text in added}
    own_tokens = [(token["id"], token["content"]) for token in spec["added_tokens"] if token["id"] not in added_ids]
    model = spec["model"]
    identity = [model["vocab"], model.get("merges"), spec["normalizer"], spec["pre_tokenizer"], own_tokens]
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(identity))


def _with_sentinels(spec: Json, config: Json, sentinels: list[str], controls: set[str]) -> tuple[Tokenizer, list[str]]:
    spec = {"normalizer": None, "pre_tokenizer": None, **spec, "truncation": None, "padding": None}
    if spec["model"].get("dropout"):
        spec["model"] = {**spec["model"], "dropout": None}
    if "type" not in spec["model"]:  # Early files, such as GPT-2's, have none, and other tools need it.
        spec["model"] = {"type": _model_type(spec["model"]), **spec["model"]}
    vocab = vocabulary(spec)
    named = {key: text for key, text in named_tokens(config).items() if text in vocab}
    named.setdefault("eos_token", next((text for text in _END_TOKENS if text in vocab), _END_TOKENS[0]))
    wanted = list(dict.fromkeys([named["eos_token"], *sentinels]))
    added = [text for text in wanted if text not in vocab]
    first_free = max(vocab.values()) + 1
    vocab.update((text, first_free + i) for i, text in enumerate(added))

    tokens = {token["content"]: dict(token) for token in spec.get("added_tokens") or []}
    for text in wanted:
        tokens.setdefault(text, {"id": vocab[text], "content": text, **PLAIN_TOKEN})
    for text in tokens.keys() & {*wanted, *controls, *named.values(), *filter(is_control_token, tokens)}:
        tokens[text]["special"] = True
    spec["added_tokens"] = sorted(tokens.values(), key=lambda token: token["id"])

    # The generic class makes AutoTokenizer take tokenizer.json as it is; a model's own class would rebuild it.
    saved_config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, **named}
    saved_config |= {key: config[key] for key in _KEPT_SETTINGS if key in config}
    saved_config |= infill_settings(config)
    tokenizer = Tokenizer(spec, saved_config, config.get(SENTENCEPIECE_FILE, b""))
    lacks_bos = config.get("add_bos_token") and "bos_token" in named and tokenizer.bos_id is None
    if lacks_bos:
        bos = named["bos_token"]
        tokenizer.reference.post_processor = tokenizers.processors.TemplateProcessing(
            single=[bos, "$A"], pair=[bos, "$A", bos, "$B"], special_tokens=[(bos, vocab[bos])]
        )
    # `tokenizers` closes gaps between added ids as it loads, and its numbering is the one that counts.
    is_renumbered = any(tokenizer.reference.token_to_id(text) != token["id"] for text, token in tokens.items())
    if lacks_bos or is_renumbered:
        tokenizer = replace(tokenizer, spec=msgspec.json.decode(tokenizer.reference.to_str()))
    return tokenizer, added


def _model_type(model: Json) -> str:
    if "merges" in model:
        return "BPE"
    if isinstance(model["vocab"], list):
        return "Unigram"
    return "WordPiece" if "max_input_chars_per_word" in model else "WordLevel"


def named_tokens(config: Json) -> dict[str, str]:
    """The tokens that a config names, by keys such as bos_token. Chat templates read them under those keys."""
    return {key: text for key, text in config.items() if key.endswith("_token") and isinstance(text, str) and text}
