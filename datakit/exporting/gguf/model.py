"""What a server must know of a model: its tokenizer, format and context, and why it cannot be served.

No weights are read.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from datakit.errors import DatakitError, UsageError
from datakit.examples import formats
from datakit.examples.editor.requests import serving_difference
from datakit.examples.formats import EDITOR_CONTEXT, FORMATS, Format, has_prompt, stop_sentinels
from datakit.tokenization.cache import hub_files
from datakit.tokenization.control_tokens import middle_ends
from datakit.tokenization.engines import Reference
from datakit.tokenization.fetching import fetch
from datakit.tokenization.tokenizer import Tokenizer, is_byte_level, prepare, vocabulary

CONFIG = "config.json"
FORMATS_FILE = "infill_formats.json"  # The trainers write it: a list of what `Format.describe` gives.

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_USUAL_CONTEXT = 2048

# What the templates of Ollama, Tabby and Continue would obey. Tabby's and Continue's are not run here, so a token with
# one of these is refused and not escaped.
_TEMPLATE_SYNTAX = re.compile(r'[{}"\\\x00-\x1f]')


@dataclass(frozen=True)
class ServedModel:
    name: str
    config: dict[str, Any]
    tokenizer: Tokenizer
    format: Format | None  # None if it does not infill.

    @property
    def context(self) -> int:
        config = self.config.get("text_config") or self.config
        return next((int(config[key]) for key in _CONTEXT_KEYS if config.get(key)), _USUAL_CONTEXT)

    @property
    def is_editor(self) -> bool:
        """Whether it was trained on editor examples."""
        return EDITOR_CONTEXT in self.tokenizer.config

    @property
    def has_leading_space(self) -> bool:
        after_cut = Reference(self.tokenizer.after_cut)
        return after_cut.encode_text("a") != Reference(self.tokenizer).encode_text("a")

    @property
    def stop_tokens(self) -> list[str]:
        """The first ends a middle in our examples. A base model may have learned to end with any of the others."""
        own = stop_sentinels(self.format) if self.format else []
        return list(dict.fromkeys([*own, self.tokenizer.config["eos_token"], *middle_ends(self.tokenizer.vocab)]))


def trained_model(folder: str, format: str | None = None) -> ServedModel:
    """A saved model, in the format that it was trained in unless `format` names another."""
    _check_is_model(folder)
    spec, settings = fetch(folder)
    vocab = vocabulary(spec)
    chosen = _trained_format(folder, vocab, settings, format)
    missing = [sentinel for sentinel in chosen.sentinels if sentinel not in vocab] if chosen else []
    if chosen and missing:
        raise UsageError(f"{folder}: has no token {missing[0]}, so it was not trained in the format {chosen.name}.")
    tokenizer, _ = prepare(folder, spec, settings)
    return ServedModel(folder, _read_json(Path(folder, CONFIG), dict), tokenizer, chosen)


def planned_model(name: str, format: str | None = None) -> ServedModel:
    """What a base model will be once it is trained on the examples of --preset editor."""
    folder = Path(name).expanduser()
    config = folder / CONFIG if folder.exists() else hub_files(name, (CONFIG,)).get(CONFIG)
    if config is None or not config.is_file():
        raise DatakitError(f"{name}: has no {CONFIG}. Name a model's folder, or a model on the hub.")
    spec, settings = fetch(name)
    chosen = formats.named_format(format) if format else formats.servable_format(vocabulary(spec), settings)
    tokenizer, _ = prepare(name, spec, settings, chosen.sentinels, formats.all_sentinels())
    return ServedModel(name, _read_json(config, dict), tokenizer, chosen)


def known_obstacles(model: ServedModel) -> list[str]:
    """The reasons why llama.cpp cannot serve the model that its converter does not report, or is not needed for."""
    found = []
    if model.config.get("model_type") == "codegen":
        found.append(f"{model.name}: llama.cpp does not run CodeGen's architecture. Choose another model.")
    if is_byte_level(model.tokenizer.spec):
        if model.has_leading_space:
            found.append(f"{model.name}: its tokenizer adds a leading space, and llama.cpp would not. Choose another.")
    elif not model.tokenizer.sentencepiece_model:
        found.append(
            f"{model.name}: its tokenizer is not byte-level and has no tokenizer.model, so llama.cpp would give text "
            "other ids. Copy the base model's tokenizer.model into its folder, or choose another model."
        )
    if model.format is None:
        return found
    if not has_prompt(model.format):
        found.append(f"The format {model.format.name} writes the middle too early for a prompt. Move it last.")
    for token in [*model.format.sentinels, *model.stop_tokens]:
        if _TEMPLATE_SYNTAX.search(token):
            found.append(f"The token {token!r} has a character that servers' templates would obey. Spell it otherwise.")
    return found


def serving_notes(model: ServedModel) -> list[str]:
    """How the model will be served otherwise than it was trained."""
    if model.format is None:
        return ["This model has no infill format, so there are no settings for editors."]
    way_out = "To mend that, train on the examples of --preset editor."
    found = []
    difference = serving_difference(model.format)
    if difference:
        found.append(f"{difference} {way_out}")
    if model.has_leading_space and not model.is_editor:
        found.append(f"Servers put a space before each text of a prompt, which only editor examples have. {way_out}")
    return found


def _check_is_model(folder: str) -> None:
    if os.path.isfile(os.path.join(folder, CONFIG)):
        return
    for final in (os.path.join(folder, "final"), os.path.join(os.path.dirname(folder), "final")):
        if os.path.isdir(folder) and os.path.isfile(os.path.join(final, CONFIG)):
            raise DatakitError(f"{folder}: is not a whole model. Name {final}.")
    raise DatakitError(f"{folder}: is not a model's folder on this disk. Name one with a {CONFIG}, such as OUT/final.")


def _trained_format(folder: str, vocab: dict[str, int], settings: dict[str, Any], name: str | None) -> Format | None:
    record = Path(folder, FORMATS_FILE)
    recorded = _recorded_formats(record) if record.is_file() else []
    if name:
        same_name = [format for format in recorded if format.name == name]
        return same_name[0] if same_name else formats.named_format(name)
    if recorded:
        if any(format.psm != recorded[0].psm for format in recorded):
            names = ", ".join(format.name for format in recorded)
            raise UsageError(f"{folder}: was trained in several formats ({names}). Choose one with --format.")
        return min(recorded, key=lambda format: format.repo_level)

    noted = settings.get("infill_format")
    if noted is not None and noted not in FORMATS:
        raise UsageError(f"{folder}: was trained in a format of your own. Name its .toml file with --format.")
    format = formats.default_format(vocab, settings)
    if not all(sentinel in vocab for sentinel in format.sentinels):
        return None
    return format


def _recorded_formats(path: Path) -> list[Format]:
    try:
        return [Format(**values) for values in _read_json(path, list)]
    except TypeError:
        raise DatakitError(f"{path}: does not list formats. Remove it, and give --format.") from None


def _read_json(path: Path, kind: type) -> Any:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DatakitError(f"{path}: is damaged ({error}). Copy it again.") from None
