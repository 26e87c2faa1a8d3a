"""Reading a tokenizer by its name: built in, local or on the hub. It is what all the files in its folder say."""

import codecs
import contextlib
import os
from pathlib import Path
from typing import Any

import msgspec

from datakit.errors import DatakitError, require
from datakit.tokenization.cache import WAYS, hub_files
from datakit.tokenization.tokenizer import (
    PLAIN_TOKEN,
    PREPEND,
    REPLACE_SPACES,
    SENTENCEPIECE_FILE,
    SPACE_SYMBOL,
    Json,
    named_tokens,
    sentencepiece_decoder,
    sequence,
    steps,
    vocabulary,
    without_leading_space,
)
from datakit.wording import first_line

_SPEC = "tokenizer.json"
_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_ADDED_TOKENS = "added_tokens.json"
_TEMPLATE = "chat_template.jinja"
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_PROCESSOR_TEMPLATE = "chat_template.json"
_FILES = (_SPEC, _SPECIAL_TOKENS, _CONFIG, _TEMPLATE)
_RARE_FILES = (_ADDED_TOKENS, _TOOL_TEMPLATE, _PROCESSOR_TEMPLATE)
_LFS_POINTER = b"version https://git-lfs"

_LISTED = "added_tokens_decoder"  # The config's tokens, by id.
# transformers gives new ids to a config's other tokens in this order.
_NAMED = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_UNNAMED = ("additional_special_tokens", "extra_special_tokens")
_BERT_SETTINGS = {"do_lower_case": "lowercase", "strip_accents": "strip_accents"}

_GPT2 = "openai-community/gpt2"
_LONGEST_RUNS = {"Ġ": 31, "ĉ": 9}  # The byte-level alphabet's space and tab.
_CODEGEN25_TOKENS = [
    *(f"<fim_{name}>" for name in ("prefix", "middle", "suffix", "pad")),
    "<filename>",
    "<gh_stars>",
    *(f"<issue_{name}>" for name in ("start", "comment", "closed")),
    *(f"<jupyter_{name}>" for name in ("start", "text", "code", "output")),
    "<empty_output>",
    *(f"<commit_{name}>" for name in ("before", "msg", "after")),
    "<reponame>",
    *(f"<dummy_{n}>" for n in range(4)),
    "<sep>",
    "<eom>",
    *(f"<mask_{n}>" for n in range(881, 0, -1)),
]


def fetch(name: str) -> tuple[Json, Json]:
    """The parsed tokenizer.json, and the tokenizer's config with its special tokens and chat template."""
    if name == "codegen25":
        return _codegen25()
    files = _find_files(name)
    config = _read_config(files)
    spec = _read_spec(name, files[_SPEC], config) if _SPEC in files else _convert(name, files, config)
    _add_config_tokens(name, spec, config)
    return _with_config_settings(name, spec, config), config


def _codegen25() -> tuple[Json, Json]:
    """CodeGen2.5's vocabulary, built from GPT-2's so that no remote code runs.

    0-50256       GPT-2's tokens, ending in <|endoftext|>
    50257-50294   runs of 31 down to 2 spaces, then of 9 down to 2 tabs
    50295-51199   the special tokens

    The white-space runs are BPE ranks, not added tokens: as added tokens they would match before the split pattern,
    and nearly every source file would get other ids. tiktoken merges any two neighbours that spell a known token, so
    every two-way split of a run is a merge.
    """
    files = hub_files(_GPT2, (_SPEC,))
    if not files:
        raise DatakitError(f"codegen25 is built from {_GPT2}, which this hub does not have. {WAYS}")
    spec = _parse(files[_SPEC])
    model = spec["model"]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    for letter, longest in _LONGEST_RUNS.items():
        for length in range(longest, 1, -1):
            model["vocab"][letter * length] = len(model["vocab"])
            merges += [[letter * left, letter * (length - left)] for left in range(1, length)]
    model.update(type="BPE", merges=merges, ignore_merges=True)
    template = {**spec["added_tokens"][0], "normalized": False}
    first = len(model["vocab"])
    spec["added_tokens"] += [{**template, "id": first + i, "content": text} for i, text in enumerate(_CODEGEN25_TOKENS)]
    return spec, {"eos_token": "<|endoftext|>"}


def _find_files(name: str) -> dict[str, Path]:
    path = Path(name).expanduser()
    if not path.exists():
        if name.startswith((".", "/", "~")) or name.endswith((".json", ".model")) or name.count("/") > 1:
            raise DatakitError(f"{name}: no such file or folder. {WAYS}")
        files = hub_files(name, _FILES)
        with contextlib.suppress(DatakitError):  # A cache that transformers filled must do without the network.
            files |= hub_files(name, _FILES + _RARE_FILES)
        return files
    if path.is_dir():
        folder = path
    elif path.name == _SPEC:  # A file's neighbours belong to it only if it has the standard name.
        folder = path.parent
    else:
        return {} if _is_named_like_model(path) else {_SPEC: path}
    return {file: folder / file for file in _FILES + _RARE_FILES if (folder / file).is_file()}


def _find_sentencepiece_model(name: str) -> Path | None:
    path = Path(name).expanduser()
    if not path.exists():
        return hub_files(name, (SENTENCEPIECE_FILE,)).get(SENTENCEPIECE_FILE)
    if path.is_dir():
        path /= SENTENCEPIECE_FILE
    elif path.name == _SPEC:
        path = path.with_name(SENTENCEPIECE_FILE)
    return path if path.is_file() and _is_named_like_model(path) else None


def _is_named_like_model(path: Path) -> bool:
    return ".model" in path.suffixes and path.suffix != ".json"


def _read_spec(name: str, path: Path, config: Json) -> Json:
    spec = _parse(path)
    if not isinstance(spec.get("model"), dict) or not isinstance(spec["model"].get("vocab"), dict | list):
        raise DatakitError(f"{path}: not a tokenizer.json (it has no model). {WAYS}")
    if SPACE_SYMBOL in spec["model"]["vocab"] or spec["model"].get("type") == "Unigram":
        with contextlib.suppress(DatakitError):  # The ids do not depend on this file.
            model_path = _find_sentencepiece_model(name)
            if model_path:
                config[SENTENCEPIECE_FILE] = _read(model_path)
    return spec


def _read_config(files: dict[str, Path]) -> Json:
    """tokenizer_config.json with what the other small files say. Where they disagree, it follows transformers."""

    def read(file: str) -> Json:
        values = _parse(files[file]) if file in files else {}
        return {key: value for key, value in values.items() if value is not None}

    own = read(_CONFIG)
    if _LISTED in own:
        config = read(_PROCESSOR_TEMPLATE) | read(_SPECIAL_TOKENS) | own
    else:
        config = read(_PROCESSOR_TEMPLATE) | own | read(_SPECIAL_TOKENS)
        config[_LISTED] = {str(number): {"content": text} for text, number in read(_ADDED_TOKENS).items()}
    if _TEMPLATE in files:
        config["chat_template"] = read_template(files[_TEMPLATE])
    if _TOOL_TEMPLATE in files and isinstance(config.get("chat_template"), str):
        templates = {"default": config["chat_template"], "tool_use": read_template(files[_TOOL_TEMPLATE])}
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    if isinstance(config.get("extra_special_tokens"), dict):
        config |= config.pop("extra_special_tokens")
    return config | {key: _content(value) for key, value in config.items() if key.endswith("_token")}


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _add_config_tokens(name: str, spec: Json, config: Json) -> None:
    """Add the tokens that only the config has, and give the others the flags that it sets."""
    try:
        listed = msgspec.convert(config.get(_LISTED, {}), dict[int, Json], strict=False)
        texts = {number: msgspec.convert(entry.get("content"), str) for number, entry in sorted(listed.items())}
        unnamed = msgspec.convert([_content(token) for key in _UNNAMED for token in config.get(key, ())], list[str])
        tokens = {token["content"]: token for token in spec.get("added_tokens") or []}
        vocab = vocabulary(spec)
        next_id = max(vocab.values()) + 1
    except (msgspec.ValidationError, TypeError, KeyError, ValueError) as error:
        raise DatakitError(f"{name}: a list of its tokens is damaged ({error}). Download it again.") from None
    named = named_tokens(config)
    specials = dict.fromkeys([*(named[key] for key in _NAMED if key in named), *named.values(), *unnamed])
    entries = {text: listed[number] | {"id": number} for number, text in texts.items()}
    # A special token that is an ordinary word of the vocabulary, such as a "!" for padding, must stay one.
    entries |= {text: {} for text in specials if text not in entries and (text not in vocab or text[-1] in ">]")}

    for text, entry in entries.items():
        if text not in vocab:
            if entry.get("id", next_id) != next_id:
                raise DatakitError(
                    f'{name}: its files disagree. The config gives "{text}" the id {entry["id"]}, but the vocabulary '
                    f"lacks it, and its next free id is {next_id}. Add the token to tokenizer.json, or remove it."
                )
            vocab[text] = next_id
            next_id += 1
        is_special = bool(entry.get("special")) or text in specials
        new = {"id": vocab[text], "content": text, **PLAIN_TOKEN, "normalized": not is_special}
        token = tokens.setdefault(text, new)
        token.update({flag: entry[flag] for flag in PLAIN_TOKEN if flag in entry})
        token["special"] = token.get("special") or is_special
    spec["added_tokens"] = list(tokens.values())


def _with_config_settings(name: str, spec: Json, config: Json) -> Json:
    """Apply the config's settings that override tokenizer.json in transformers."""
    normalizers = steps(spec.get("normalizer"))
    for step in normalizers:
        if step.get("type") == "BertNormalizer":
            step.update({flag: config[key] for key, flag in _BERT_SETTINGS.items() if key in config})

    wants_space = config.get("add_prefix_space")
    if not isinstance(wants_space, bool):
        return spec
    splitter = spec.get("pre_tokenizer") or {}
    levels = [step for step in steps(splitter) if step.get("type") == "ByteLevel"]
    family = str(config.get("tokenizer_class"))
    if splitter.get("type") == "ByteLevel":
        return spec | {"pre_tokenizer": splitter | {"add_prefix_space": wants_space}}
    if levels and wants_space and not levels[0].get("add_prefix_space") and family.startswith(("GPT", "Qwen")):
        raise DatakitError(
            f"{name}: {_CONFIG} sets add_prefix_space, and {_SPEC} does not. Versions of transformers disagree on "
            "which counts, so make the two files agree."
        )
    if levels or "Llama" not in family:
        return spec
    if not wants_space:
        return without_leading_space(spec) | {"decoder": sentencepiece_decoder(has_leading_space=False)}
    if splitter.get("prepend_scheme") == "never":
        changes = {"pre_tokenizer": splitter | {"prepend_scheme": "first"}}
    elif normalizers == [REPLACE_SPACES]:
        changes = {"normalizer": sequence("normalizers", [PREPEND, REPLACE_SPACES])}
    else:
        return spec
    return spec | changes | {"decoder": sentencepiece_decoder(has_leading_space=True)}


def read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "not UTF-8"
        raise DatakitError(f"{path}: {cause}. Give --chat-template a Jinja template, or a file with one.") from None


def _read(path: Path) -> bytes:
    data = path.read_bytes()
    if data.startswith(_LFS_POINTER):
        raise DatakitError(f"{path}: a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
    return data


def _parse(path: Path) -> Json:
    data = _read(path)
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=dict)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise DatakitError(f"{path}: not a tokenizer's JSON file ({error}). {WAYS}") from None


def _convert(name: str, files: dict[str, Path], config: Json) -> Json:
    """Older tokenizers ship only vocab.json or tokenizer.model. What a conversion finds is added to `config`."""
    if "AutoTokenizer" in config.get("auto_map", {}):
        raise DatakitError(f"{name}: has no tokenizer.json, only remote code, which datakit never runs. {WAYS}")
    folder = Path(name).expanduser()
    model_path = _find_sentencepiece_model(name)
    if not (files or model_path or any(folder.glob("*.model")) or any(folder.glob("vocab.*"))):
        raise DatakitError(f"{name}: has no tokenizer.json. {WAYS}")
    if model_path is None:
        return _through_transformers(name, config)

    from datakit.tokenization import sentencepiece_models

    config[SENTENCEPIECE_FILE] = _read(model_path)
    model = sentencepiece_models.read_model(model_path)
    if _CONFIG in files or (folder / "config.json").is_file():  # They may name a family with tokens of its own.
        spec = _through_transformers(name, config)
    else:
        spec, named = sentencepiece_models.bare_tokenizer(model)
        config |= named | config
    return sentencepiece_models.corrected(spec, model, model_path)


def _through_transformers(name: str, config: Json) -> Json:
    try:
        transformers = require("transformers", "eval")
        loaded = transformers.AutoTokenizer.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
        config |= loaded.special_tokens_map
        return msgspec.json.decode(loaded.backend_tokenizer.to_str(), type=dict)
    except Exception as error:
        cause = first_line(error)
        raise DatakitError(f"{name}: has no tokenizer.json, and converting its other files failed: {cause}") from None
