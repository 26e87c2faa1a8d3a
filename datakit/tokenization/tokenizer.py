"""A tokenizer as data: its tokenizer.json with the sentinels in place, as it is saved with an output."""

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
from datakit.errors import DatakitError
from datakit.shards.manifest import TokenizerEntry
from datakit.shards.names import SAVED_TOKENIZER_FILES, TOKENIZER_FILES
from datakit.tokenization.control_tokens import CONTROL_TOKENS

Json = dict[str, Any]

SENTENCEPIECE_FILE = SAVED_TOKENIZER_FILES[-1]  # It is also the key under which a fetched config holds the file.

# The flags of an added token that matches its exact text, wherever that is.
PLAIN_TOKEN = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}

_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "</s>", "<eos>", "<|im_end|>", "[SEP]")
_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
_KEPT_SETTINGS = ("model_max_length", "chat_template")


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


def infill_settings(config: Json) -> Json:
    """What datakit has noted in a config about the examples that were made with it."""
    return {key: value for key, value in config.items() if key.startswith("infill_")}


def prepare(
    name: str, spec: Json, config: Json, sentinels: Iterable[str] = (), controls: Iterable[str] = ()
) -> tuple[Tokenizer, TokenizerEntry]:
    """The tokenizer for a run, and its entry in the manifest.

    Missing `sentinels` are added. They, and those of `controls` that exist, become special tokens: some tokenizers
    (Qwen's, DeepSeek's) ship them as ordinary added tokens, which the text of a source file would then produce.
    Truncation, padding and dropout are turned off, since they lose tokens or make them random.
    """
    try:
        tokenizer, added = _with_sentinels(spec, config, list(sentinels), {*CONTROL_TOKENS, *controls})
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
    named = _named_tokens(config, vocab)
    wanted = list(dict.fromkeys([named["eos_token"], *sentinels]))
    added = [text for text in wanted if text not in vocab]
    first_free = max(vocab.values()) + 1
    vocab.update((text, first_free + i) for i, text in enumerate(added))

    tokens = {token["content"]: dict(token) for token in spec.get("added_tokens") or []}
    for text in wanted:
        tokens.setdefault(text, {"id": vocab[text], "content": text, **PLAIN_TOKEN})
    for text in tokens.keys() & {*wanted, *controls, *named.values()}:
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


def _named_tokens(config: Json, vocab: dict[str, int]) -> dict[str, str]:
    """The config's BOS, padding and like tokens that exist. There is always an end-of-text token, perhaps a new one."""
    texts = {key: _token_text(config.get(key)) for key in _NAMED_TOKENS}
    named = {key: text for key, text in texts.items() if text in vocab}
    usual_ends = (text for text in _END_TOKENS if text in vocab)
    named.setdefault("eos_token", next(usual_ends, _END_TOKENS[0]))
    return named


def _token_text(entry: Any) -> str:
    return str(entry.get("content") if isinstance(entry, dict) else entry or "")
