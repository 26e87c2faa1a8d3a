"""Finding a tokenizer's files by name: built in, local or on the hub."""

import contextlib
import os
from pathlib import Path
from typing import Any

import msgspec

from datakit.errors import DatakitError, require
from datakit.tokenization import codegen25

Json = dict[str, Any]

_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_WAYS = "Give --tokenizer codegen25, a hub name such as bigcode/starcoder2-3b, a local folder or a tokenizer.json."


def fetch(name: str) -> tuple[Json, Json]:
    """The parsed tokenizer.json, and the tokenizer's config with its special tokens and chat template."""
    if name == "codegen25":
        if not (files := _from_hub(codegen25.BASE, _FILES[:1])):
            raise DatakitError(f"codegen25 is built from {codegen25.BASE}, which this hub does not have. {_WAYS}")
        spec = _parse(files["tokenizer.json"])
        codegen25.extend_gpt2(spec)
        return spec, {"eos_token": "<|endoftext|>"}
    path = Path(name).expanduser()
    if path.exists():
        folder = path if path.is_dir() else path.parent
        files = {file: folder / file for file in _FILES if (folder / file).is_file()}
        if not path.is_dir():
            # Its neighbours belong to it only if it has the standard name.
            files = files if path.name == "tokenizer.json" else {"tokenizer.json": path}
    elif name.startswith((".", "/", "~")) or name.endswith(".json") or name.count("/") > 1:
        raise DatakitError(f"{name}: no such file or folder. {_WAYS}")
    else:
        files = _from_hub(name, _FILES)
    config: Json = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        if file in files:
            config.update({key: value for key, value in _parse(files[file]).items() if value is not None})
    if "chat_template.jinja" in files:
        config["chat_template"] = files["chat_template.jinja"].read_text(encoding="utf-8")
    if "tokenizer.json" not in files:
        return _convert(name, config, found=bool(files) or any(path.glob("*.model")) or any(path.glob("vocab.*")))
    spec = _parse(files["tokenizer.json"])
    if not isinstance(spec.get("model"), dict) or not isinstance(spec["model"].get("vocab"), dict | list):
        raise DatakitError(f"{files['tokenizer.json']}: not a tokenizer.json (it has no model). {_WAYS}")
    return spec, config


def _parse(path: Path) -> Json:
    data = path.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        raise DatakitError(f"{path}: a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
    try:
        return msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=dict)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise DatakitError(f"{path}: not a tokenizer's JSON file ({error}). {_WAYS}") from None


def _from_hub(repository: str, names: tuple[str, ...]) -> dict[str, Path]:
    """Those of `names` that the repository has. What the hub's cache knows is not asked again."""
    from huggingface_hub import constants

    # Read directly, because importing the hub's download code takes longer than a small run's own work.
    cache = Path(constants.HF_HUB_CACHE, "models--" + repository.replace("/", "--"))
    files = {}
    for name in names:
        commit = (cache / "refs/main").read_text().strip() if (cache / "refs/main").is_file() else "none"
        if (cached := cache / "snapshots" / commit / name).is_file():
            files[name] = cached
        elif not (absent := cache / ".no_exist" / commit / name).exists() and not (files and constants.HF_HUB_OFFLINE):
            if downloaded := _download(repository, name):
                files[name] = downloaded
            elif files:
                with contextlib.suppress(OSError):  # The hub's client notes this itself, but not behind every mirror.
                    absent.parent.mkdir(parents=True, exist_ok=True)
                    absent.touch()
    return files


def _download(repository: str, name: str) -> Path | None:
    """None if the repository has no such file."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(repository, name))  # Fails at once, where a download would retry for long.
        return Path(hf_hub_download(repository, name))
    except errors.GatedRepoError:
        cause = "is gated on the hub. Accept its terms there, then run `hf auth login`."
    except Exception as error:  # Which HTTP library raises it depends on the hub client's version.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 403):
            cause = f"is neither a local path nor on the hub (a private one needs `hf auth login`). {_WAYS}"
        elif status == 404:
            return None
        else:
            detail = str(error).partition("\n")[0] or type(error).__name__
            cause = f"is not cached, and cannot be downloaded ({detail}). Check the network, or give a local folder."
    raise DatakitError(f'The tokenizer "{repository}" {cause}')


def _convert(name: str, config: Json, found: bool) -> tuple[Json, Json]:
    """Older tokenizers ship only vocab.json or tokenizer.model, which transformers knows how to convert."""
    if "AutoTokenizer" in config.get("auto_map", {}):
        raise DatakitError(f"{name}: has no tokenizer.json, only remote code, which datakit never runs. {_WAYS}")
    if not found:
        raise DatakitError(f"{name}: has no tokenizer.json. {_WAYS}")
    try:
        loaded = require("transformers", "eval").AutoTokenizer.from_pretrained(
            os.path.expanduser(name), trust_remote_code=False
        )
        return msgspec.json.decode(loaded.backend_tokenizer.to_str()), {**config, **loaded.special_tokens_map}
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        raise DatakitError(f"{name}: has no tokenizer.json, and converting its other files failed: {cause}") from None
