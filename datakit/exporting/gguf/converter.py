"""Running llama.cpp's `convert_hf_to_gguf.py`, from a checkout of the user's, in a process of its own."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from datakit import storage
from datakit.errors import DatakitError, UsageError
from datakit.examples.editor.requests import PREFIX_SENTINELS, serving_difference
from datakit.examples.formats import three_sentinels
from datakit.exporting.gguf.model import CONFIG, ServedModel, known_obstacles, planned_model
from datakit.exporting.gguf.serving import NAME
from datakit.exporting.settings import CHECKOUT_VARIABLE
from datakit.shards.output import TOKENIZER_FILES

NOT_ASKED = (
    "Only llama.cpp's converter knows whether it takes this architecture and this tokenizer. "
    f"To ask it before training, set {CHECKOUT_VARIABLE} to a checkout of llama.cpp."
)

_SCRIPT = "convert_hf_to_gguf.py"
_LAUNCHER = Path(__file__).with_name("launcher.py")
_TOKENIZER_CONFIG = TOKENIZER_FILES[1]


class ConverterRefusal(DatakitError):
    """The converter ran, and does not take this model."""


def named_checkout(named: str | None) -> str | None:
    return named or os.environ.get(CHECKOUT_VARIABLE) or None


def find_checkout(named: str | None) -> Path:
    name = named_checkout(named)
    if name is None:
        raise UsageError(
            "--to gguf runs llama.cpp's converter. Clone github.com/ggml-org/llama.cpp, and name that folder with "
            f"--llama-cpp or in {CHECKOUT_VARIABLE}."
        )
    checkout = Path(name).expanduser().absolute()
    if not (checkout / _SCRIPT).is_file():
        raise UsageError(f"{name}: has no {_SCRIPT}. Name a checkout of llama.cpp's source, not its programs.")
    return checkout


def obstacles(model: str, format: str | None = None, llama_cpp: str | None = None) -> list[str]:
    """Why a base model, trained on editor examples, could not be served by llama.cpp's /infill.

    The converter is asked too, if a checkout is named.
    """
    planned = planned_model(model, format)
    found = known_obstacles(planned)
    difference = serving_difference(planned.format) if planned.format else None
    if difference:
        found.append(f"{difference} Leave out --format.")
    if found or not named_checkout(llama_cpp):
        return found
    with tempfile.TemporaryDirectory(prefix="datakit-") as scratch:
        folder = Path(scratch, "planned")
        planned.tokenizer.save(str(folder))
        rows = max(planned.config.get("vocab_size", 0), planned.tokenizer.vocab_size)
        storage.write_json(str(folder / CONFIG), planned.config | {"vocab_size": rows})
        try:
            convert(find_checkout(llama_cpp), planned, folder, Path(scratch), vocab_only=True)
        except ConverterRefusal as refusal:
            return [str(refusal)]
    return []


def convert(checkout: Path, model: ServedModel, folder: Path, scratch: Path, vocab_only: bool = False) -> Path:
    """Convert the model's `folder`, and return the GGUF file, which is in `scratch`."""
    staged = scratch / "model"
    _stage(model, folder, staged)
    result = scratch / "model.gguf"
    command = [sys.executable, "-P", str(_LAUNCHER), str(checkout / _SCRIPT), str(staged)]
    command += ["--outfile", str(result), "--model-name", NAME]
    if vocab_only:
        command.append("--vocab-only")
    done = subprocess.run(
        command,
        input=json.dumps({"metadata": _metadata(model), "hidden_ids": _hidden_ids(model)}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
    )
    if done.returncode != 0:
        raise _explain(model, done.returncode, done.stdout)
    return result


def _stage(model: ServedModel, folder: Path, staged: Path) -> None:
    """Link the model's files, but for its Python code, which the converter would run for some families."""
    staged.mkdir()
    for file in folder.iterdir():
        if file.is_file() and file.suffix != ".py" and file.name != _TOKENIZER_CONFIG:
            (staged / file.name).symlink_to(file.absolute())
    own = folder / _TOKENIZER_CONFIG
    settings = json.loads(own.read_bytes()) if own.is_file() else {}
    if model.tokenizer.sentencepiece_model:
        # Beside a tokenizer.model, the converter does not look into tokenizer.json for added tokens.
        settings["added_tokens_decoder"] = {
            token["id"]: {key: value for key, value in token.items() if key != "id"}
            for token in model.tokenizer.spec["added_tokens"]
        }
    (staged / _TOKENIZER_CONFIG).write_text(json.dumps(settings))


def _metadata(model: ServedModel) -> dict[str, Any]:
    """What llama.cpp would else guess from the tokens' spellings and the model's family. None removes a key."""
    tokenizer = model.tokenizer
    values: dict[str, Any] = {
        "add_bos_token": tokenizer.bos_id is not None,
        "add_eos_token": False,
        "add_space_prefix": model.has_leading_space,
        "eos_token_id": tokenizer.eos_id,
    }
    if tokenizer.bos_id is not None:
        values["bos_token_id"] = tokenizer.bos_id
    if model.format:
        values["eot_token_id"] = tokenizer.vocab[model.stop_tokens[0]]
        # llama.cpp knows most end tokens by their spelling, but not CodeGemma's or StarCoder2's. This key adds one.
        others = [token for token in model.stop_tokens[1:] if tokenizer.vocab[token] != tokenizer.eos_id]
        if others:
            values["eom_token_id"] = tokenizer.vocab[others[0]]
        values |= dict.fromkeys(("prefix_token_id", "suffix_token_id", "middle_token_id"))  # Older keys, which win.
    if model.format and model.format.has_three_sentinels:
        prefix, suffix, middle = three_sentinels(model.format)
        values["fim_pre_token_id"] = tokenizer.vocab[prefix]
        values["fim_suf_token_id"] = tokenizer.vocab[suffix]
        values["fim_mid_token_id"] = tokenizer.vocab[middle]
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def _hidden_ids(model: ServedModel) -> list[int]:
    """The tokens that lose their spelling, so that /infill refuses a format and does not send another family's."""
    if model.format is None or model.format.has_three_sentinels:
        return []
    foreign = set(PREFIX_SENTINELS) - set(model.format.sentinels)
    return [token["id"] for token in model.tokenizer.spec["added_tokens"] if token["content"] in foreign]


def _explain(model: ServedModel, status: int, output: str) -> DatakitError:
    module = re.search(r"^ModuleNotFoundError: No module named '(.*)'", output, re.MULTILINE)
    if module:
        return DatakitError(f'llama.cpp\'s converter needs {module[1]}. In a clone of datakit: pip install ".[gguf]"')
    if "pre-tokenizer was not recognized" in output:
        return ConverterRefusal(
            f"{model.name}: llama.cpp does not know its tokenizer. It takes only those of the models that it lists, so "
            "update the checkout, or train with the tokenizer of a well-known model."
        )
    architecture = re.search(r"Model (\w+) is not supported", output)
    if architecture:
        return ConverterRefusal(
            f"{model.name}: llama.cpp does not run the architecture {architecture[1]}. Update the checkout, or choose "
            "another model."
        )
    if status < 0:
        return DatakitError(f"{model.name}: llama.cpp's converter was ended by signal {-status}. Is memory short?")
    last_line = output.strip().rpartition("\n")[2]
    return ConverterRefusal(
        f"{model.name}: llama.cpp's converter failed ({last_line}). Check the model, or update llama.cpp."
    )
