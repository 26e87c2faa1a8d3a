"""Tokenizers in the Hugging Face cache: those that are downloaded from the hub, and those given as Python objects."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import msgspec
import tokenizers
import xxhash

from datakit import storage
from datakit.errors import DatakitError, UsageError
from datakit.tokenization.tokenizer import SENTENCEPIECE_FILE, infill_settings
from datakit.wording import first_line

WAYS = "Give --tokenizer codegen25, a hub name such as bigcode/starcoder2-3b, a local folder or a tokenizer.json."
_CONFIG_ATTRIBUTES = ("chat_template", "model_max_length")


def hub_files(repository: str, names: tuple[str, ...]) -> dict[str, Path]:
    """Those of `names` that the repository has. What the hub's cache knows is not asked again.

    The answer is noted in the folder that the hub's client keeps for other libraries. That spares importing its cache
    calls (0.1 s), and a request for each absent file behind mirrors, where the client cannot remember those.
    """
    from huggingface_hub import constants

    files = _read_note(_note_path(repository, names))
    if files:
        return files
    files = _look_up(repository, names)
    if files and not constants.HF_HUB_OFFLINE:
        note = msgspec.json.encode({name: str(path) for name, path in files.items()})
        with contextlib.suppress(OSError, DatakitError):  # The folder may be read-only.
            storage.write_bytes(str(_note_path(repository, names)), note)
    return files


def _note_path(repository: str, names: tuple[str, ...]) -> Path:
    """It changes when the cache gets another revision of the repository."""
    from huggingface_hub import constants

    branch = Path(constants.HF_HUB_CACHE, "models--" + repository.replace("/", "--"), "refs", "main")
    revision = branch.read_text() if branch.is_file() else ""
    key = xxhash.xxh3_64_hexdigest(msgspec.json.encode([str(branch), revision, names]))
    return Path(constants.HF_ASSETS_CACHE, "datakit", "tokenizers", f"{key}.json")


def _read_note(path: Path) -> dict[str, Path]:
    """Nothing unless all its files are still there."""
    try:
        noted = msgspec.json.decode(path.read_bytes(), type=dict[str, str])
    except (OSError, msgspec.DecodeError):
        return {}
    files = {name: Path(file) for name, file in noted.items()}
    return files if all(file.is_file() for file in files.values()) else {}


def _look_up(repository: str, names: tuple[str, ...]) -> dict[str, Path]:
    from huggingface_hub import constants, errors, try_to_load_from_cache

    files: dict[str, Path] = {}
    for name in names:
        try:
            found = try_to_load_from_cache(repository, name)  # A path, a sign that there is no such file, or None.
        except errors.HFValidationError as error:
            raise _explain(repository, error) from None
        if found is None and not (files and constants.HF_HUB_OFFLINE):
            found = _download(repository, name)
        if isinstance(found, str):
            files[name] = Path(found)
    return files


def _download(repository: str, name: str) -> str | None:
    """None if the repository has no such file."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(repository, name))  # Fails at once, where a download would retry for long.
        return str(hf_hub_download(repository, name))
    except Exception as error:  # Which HTTP library raises it depends on the hub client's version.
        if _status(error) == 404 and not isinstance(error, errors.RepositoryNotFoundError):
            return None
        raise _explain(repository, error) from None


def _explain(repository: str, error: Exception) -> DatakitError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        cause = "is gated on the hub. Accept its terms there, then run `hf auth login`."
    elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or _status(error) in (401, 403):
        cause = f"is neither a local path nor on the hub (a private one needs `hf auth login`). {WAYS}"
    else:
        detail = first_line(error)
        cause = f"is not cached, and cannot be downloaded ({detail}). Check the network, or give a local folder."
    return DatakitError(f'The tokenizer "{repository}" {cause}')


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def with_tokenizer_name(keywords: dict[str, Any]) -> dict[str, Any]:
    """A command's keywords, with a name in place of a tokenizer object."""
    if keywords.get("tokenizer") is None:
        return keywords
    return keywords | {"tokenizer": tokenizer_name(keywords["tokenizer"])}


def tokenizer_name(tokenizer: Any) -> str:
    """A name that `--tokenizer` takes. An object is saved in the cache, in a folder that is named by its contents.

    So a cluster's jobs can load it, and an equal object resumes the same run.
    """
    if isinstance(tokenizer, str | os.PathLike):
        return str(os.fspath(tokenizer))
    from huggingface_hub import constants

    files = _files(tokenizer)
    key = xxhash.xxh3_128_hexdigest(b"".join(files.values()))
    folder = Path(constants.HF_ASSETS_CACHE, "datakit", "tokenizers", key)
    for name, data in files.items():
        if not (folder / name).is_file() or (folder / name).read_bytes() != data:
            storage.write_bytes(str(folder / name), data)
    return str(folder)


def object_stamp(tokenizer: Any) -> str:
    """Quick to get, and different once the object has more tokens or other special ones."""
    return repr((_backend(tokenizer).get_vocab_size(), _config(tokenizer)))


def _files(tokenizer: Any) -> dict[str, bytes]:
    files = {
        "tokenizer.json": _backend(tokenizer).to_str().encode(),
        "tokenizer_config.json": json.dumps(_config(tokenizer)).encode(),
    }
    model = str(getattr(tokenizer, "vocab_file", ""))
    if model.endswith(".model") and os.path.isfile(model):
        files[SENTENCEPIECE_FILE] = Path(model).read_bytes()
    return files


def _backend(tokenizer: Any) -> Any:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not isinstance(backend, tokenizers.Tokenizer | tokenizers.implementations.BaseTokenizer):
        raise UsageError(
            f"tokenizer cannot be a {type(tokenizer).__name__}. Give a name, a path, a tokenizers.Tokenizer, "
            "or a transformers tokenizer that is backed by one."
        )
    return backend


def _config(tokenizer: Any) -> dict[str, Any]:
    """What a transformers tokenizer knows beside its tokenizer.json."""
    config = {name: getattr(tokenizer, name, None) for name in _CONFIG_ATTRIBUTES}
    if isinstance(config["chat_template"], dict):  # Several templates, which files hold as a list.
        config["chat_template"] = [{"name": name, "template": text} for name, text in config["chat_template"].items()]
    config |= infill_settings(getattr(tokenizer, "init_kwargs", {}))
    return config | getattr(tokenizer, "special_tokens_map", {})
