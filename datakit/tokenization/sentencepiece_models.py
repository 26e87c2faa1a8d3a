"""Making a tokenizer.json give the ids of the SentencePiece model that it was converted from.

transformers orders the merges by id and not by score, and leaves out the implicit space before a text that starts with
a space. Either changes the ids of most indented lines.
"""

import base64
import re
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from datakit.errors import DatakitError, require
from datakit.tokenization.tokenizer import (
    BEFORE_LONE_SYMBOL,
    EXTRA_SPACES,
    PLAIN_TOKEN,
    PREPEND,
    REPLACE_SPACES,
    SPACE_SYMBOL,
    Json,
    sentencepiece_decoder,
    sequence,
)
from datakit.wording import first_line

_PROBED_PIECES = 1000
_PROBES = [
    "def area(r):\n    return 3.14 * r ** 2\n",
    "  if (x != null) {\r\n\t\treturn  y;  }  ",
    "".join(" " * count + "x\n" for count in range(40)),
    "naïve café, Привет, 日本語",
]


def read_model(path: Path) -> Any:
    """The file's `ModelProto`."""
    require("sentencepiece", "eval")
    require("google.protobuf", "eval")
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    try:
        model.ParseFromString(path.read_bytes())
        _processor(model)
    except (DecodeError, RuntimeError) as error:
        raise DatakitError(f"{path}: not a SentencePiece model ({first_line(error)}). Download it again.") from None
    return model


def bare_tokenizer(model: Any) -> tuple[Json, Json]:
    """The vocabulary and the config of a model that comes with no other file. `corrected` makes it whole."""
    trainer = model.trainer_spec
    if trainer.model_type == trainer.BPE:
        vocab = {piece.piece: i for i, piece in enumerate(model.pieces)}
        own = {"type": "BPE", "vocab": vocab, "merges": [], "unk_token": trainer.unk_piece}
    else:
        scored = [[piece.piece, piece.score] for piece in model.pieces]
        own = {"type": "Unigram", "vocab": scored, "unk_id": trainer.unk_id}
    controls = [
        {"id": i, "content": piece.piece, **PLAIN_TOKEN, "special": True}
        for i, piece in enumerate(model.pieces)
        if piece.type in (piece.CONTROL, piece.UNKNOWN)
    ]
    config = {f"{name}_token": getattr(trainer, f"{name}_piece") for name in ("bos", "eos", "unk", "pad")}
    pieces = {token["content"] for token in controls}
    return {"model": own, "added_tokens": controls}, {key: text for key, text in config.items() if text in pieces}


def corrected(spec: Json, model: Any, path: Path) -> Json:
    """The tokenizer with the model's merges and its treatment of text. The vocabulary keeps its ids."""
    is_bpe = "merges" in spec["model"]
    if not is_bpe and _agrees(spec, model):
        return spec
    own = spec["model"] | {"byte_fallback": model.trainer_spec.byte_fallback}
    if is_bpe:
        own |= {"merges": _merges(model, own["vocab"]), "fuse_unk": True}
    symbols = [piece.piece for piece in model.pieces if is_bpe and piece.type == piece.USER_DEFINED]
    spec = spec | {
        "model": own,
        "added_tokens": _with_symbols(spec, symbols),
        "normalizer": sequence("normalizers", _normalizers(model.normalizer_spec, symbols)),
        "pre_tokenizer": None,
        "decoder": sentencepiece_decoder(model.normalizer_spec.add_dummy_prefix),
    }
    if not _agrees(spec, model):
        raise DatakitError(
            f"{path}: this SentencePiece model cannot be converted so that it gives the same ids. "
            "Give a tokenizer.json that its model was trained with."
        )
    return spec


def _merges(model: Any, vocab: dict[str, int]) -> list[list[str]]:
    """Every way to make a piece from two others, with the best score first.

    Of equal scores SentencePiece takes the leftmost, and so grows a run of spaces from its start. Putting longer left
    parts first does the same.
    """
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == piece.NORMAL and piece.piece in vocab}
    merges = []
    for piece in scores:
        splits = ([piece[:length], piece[length:]] for length in range(1, len(piece)))
        merges += [[left, right] for left, right in splits if left in scores and right in scores]
    merges.sort(key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))
    return merges


def _with_symbols(spec: Json, symbols: list[str]) -> list[Json]:
    """The model's own symbols are found in the normalized text, so that no implicit space follows them."""
    tokens = {token["content"]: token for token in spec["added_tokens"]}
    for text in symbols:
        if text in spec["model"]["vocab"] and not tokens.get(text, {}).get("special"):
            flags = PLAIN_TOKEN | {"normalized": True, "special": False}
            tokens[text] = {"id": spec["model"]["vocab"][text], "content": text, **flags}
    return sorted(tokens.values(), key=lambda token: token["id"])


def _normalizers(settings: Any, symbols: list[str]) -> list[Json]:
    steps: list[Json] = []
    if settings.precompiled_charsmap:
        table = base64.b64encode(settings.precompiled_charsmap).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": table})
    if settings.remove_extra_whitespaces:
        steps.append(_remove(EXTRA_SPACES))
    if settings.add_dummy_prefix:
        steps.append(PREPEND)
    steps.append(REPLACE_SPACES)
    if symbols and settings.add_dummy_prefix:
        # `tokenizers` also normalizes the symbols that it looks for, and they must not get the implicit space.
        steps.append(_remove(f"{BEFORE_LONE_SYMBOL}(?:{'|'.join(map(re.escape, symbols))})\\z)"))
    return steps


def _remove(pattern: str) -> Json:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": ""}


def _agrees(spec: Json, model: Any) -> bool:
    """It compares the tokens' names, since some families number them differently on purpose."""
    converted = tokenizers.Tokenizer.from_buffer(msgspec.json.encode(spec))
    original = _processor(model)
    pieces = [piece.piece for piece in model.pieces if piece.type in (piece.NORMAL, piece.USER_DEFINED, piece.UNUSED)]
    own_words = [piece.replace(SPACE_SYMBOL, " ") for piece in pieces[:: len(pieces) // _PROBED_PIECES + 1]]
    for text in _PROBES + [f"a {word} b" for word in own_words]:
        found = [converted.id_to_token(i) for i in converted.encode(text, add_special_tokens=False).ids]
        if found != original.id_to_piece(original.encode(text)):
            return False
    return True


def _processor(model: Any) -> Any:
    import sentencepiece

    processor = sentencepiece.SentencePieceProcessor()
    processor.load_from_serialized_proto(model.SerializeToString())
    return processor
