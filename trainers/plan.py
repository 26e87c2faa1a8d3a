"""Which model to build for the data, and whether the two fit. This reads configs and tokenizers, never weights."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from datakit import storage
from datakit.errors import DatakitError, UsageError, suggest
from datakit.shards.output import TokenOutput
from datakit.trainers import checkpoint
from datakit.trainers.data import data_tokenizer, sentinel_ids
from datakit.trainers.run_folder import ADAPTER
from datakit.trainers.settings import RECIPES, TrainSettings
from datakit.wording import first_line

log = logging.getLogger(__name__)

_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model", "vocab.txt", "spiece.model")


@dataclass
class ModelPlan:
    """Pretrained weights have `config.vocab_size` embeddings, which grow to `vocab_size` for added sentinels."""

    weights: str | None  # A hub name or a folder. None from scratch, or if a checkpoint will bring all weights.
    config: Any  # A transformers config.
    vocab_size: int
    seq_len: int
    # Sentinels whose ids fall on spare rows of the pretrained embeddings. Training has pushed those rows far from all
    # others (a loss in the hundreds, in Pythia), so they start again from the mean of the rows before them.
    spare_ids: Sequence[int] = ()
    sentinel_ids: Sequence[int] = ()  # The embeddings that LoRA trains.

    @property
    def lasting_name(self) -> str | None:
        """`weights`, in a form that holds in any working directory."""
        return os.path.abspath(self.weights) if self.weights and os.path.isdir(self.weights) else self.weights


def plan_model(name: str, settings: TrainSettings, data: TokenOutput) -> ModelPlan:
    """For a hub name, a model's folder, a checkpoint, a config file or the name of a shipped config."""
    name = os.path.expanduser(name)
    shipped = RECIPES / f"{name}.json"
    if os.sep not in name and not os.path.exists(name) and shipped.exists():
        name = str(shipped)
    if os.path.isfile(name) and not settings.from_scratch:
        raise UsageError(f"--model {settings.model} is a config without weights. Add --from-scratch, or name a folder.")
    config = load_config(name, settings.model_config)
    return _plan_new_model(config, data) if settings.from_scratch else _plan_pretrained_model(name, config, data)


def plan_next_stage(start: str, settings: TrainSettings, data: TokenOutput) -> ModelPlan:
    """For a model that the checkpoint `start` will be loaded into."""
    plan = _plan_pretrained_model(start, load_config(start, settings.model_config), data)
    text_config = plan.config.get_text_config()
    base = checkpoint.read_state(start).base
    if base and os.path.isdir(os.path.join(start, ADAPTER)):  # With LoRA, the frozen weights come from the base model.
        text_config.vocab_size = load_config(base).get_text_config().vocab_size
        plan.weights = base
        plan.spare_ids = _spare_ids(base, text_config.vocab_size, data)
        plan.sentinel_ids = sorted({*plan.sentinel_ids, *trained_sentinel_ids(start)})  # None may lose its training.
    else:
        text_config.vocab_size = plan.vocab_size
        plan.weights = None
        plan.spare_ids = ()
    return plan


def trained_sentinel_ids(folder: str) -> list[int]:
    """The embeddings that the run of a LoRA checkpoint trained."""
    tables = read_json_of(os.path.join(folder, ADAPTER), "adapter_config.json").get("trainable_token_indices")
    return next(iter(tables.values())) if tables else []


def _plan_new_model(config: Any, data: TokenOutput) -> ModelPlan:
    text_config = config.get_text_config()
    tokenizer = data.manifest.tokenizer
    text_config.vocab_size = max(text_config.vocab_size, tokenizer.vocab_size)
    text_config.bos_token_id = tokenizer.bos_id
    text_config.eos_token_id = tokenizer.eos_id
    text_config.pad_token_id = None  # It would freeze that embedding at zero, and it may be the end-of-text token.
    if _is_too_short(config, data):
        _extend_positions(config, data)
    return ModelPlan(None, config, text_config.vocab_size, data.manifest.seq_len)


def _plan_pretrained_model(name: str, config: Any, data: TokenOutput) -> ModelPlan:
    embeddings = config.get_text_config().vocab_size
    spare_ids = _spare_ids(name, embeddings, data)
    seq_len = data.manifest.seq_len
    if _is_too_short(config, data):
        positions = max_positions(config)
        problem = f"{name} has {positions} positions, and {data.folder} has rows of {seq_len} tokens."
        rope = getattr(config.get_text_config(), "rope_parameters", None)
        if not rope:
            raise DatakitError(f"{problem} Make the data with --seq-len {positions}.")
        if rope.get("rope_type") == "default":
            _extend_positions(config, data)
        else:  # The scaled types compute with the number of positions, so it must stay.
            log.warning(f"{problem} Its rotary positions will run past that length.")
    vocab_size = max(embeddings, data.manifest.tokenizer.vocab_size)
    return ModelPlan(name, config, vocab_size, seq_len, spare_ids, sentinel_ids(data))


def max_positions(config: Any) -> int | None:
    """None for a model without a limit. Some configs say that with -1."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    return positions if positions and positions > 0 else None


def _is_too_short(config: Any, data: TokenOutput) -> bool:
    positions = max_positions(config)
    return positions is not None and positions < data.manifest.seq_len


def _extend_positions(config: Any, data: TokenOutput) -> None:
    seq_len = data.manifest.seq_len
    log.info(f"The model gets {seq_len} positions, the length of a row, in place of {max_positions(config)}.")
    config.get_text_config().max_position_embeddings = seq_len


def _spare_ids(model: str, embeddings: int, data: TokenOutput) -> list[int]:
    """The added sentinels that the model has a row for, and has never seen. Any other difference in ids is refused."""
    data_ids = data_tokenizer(data).get_vocab()
    added = set(data.manifest.tokenizer.added)

    def mismatch(why: str) -> DatakitError:
        return DatakitError(
            f"{data.folder} was made with the tokenizer {data.manifest.tokenizer.name}, which does not match the "
            f"model {model}: {why}. Make the data with --tokenizer {model}, or train --from-scratch."
        )

    model_tokens = _tokens_by_id(model)
    if model_tokens is None:
        needed = 1 + max(number for token, number in data_ids.items() if token not in added)
        if needed > embeddings:
            raise mismatch(f"it has {needed:,} ids, and the model has {embeddings:,}")
        log.warning(f"{model} has no tokenizer, so only the number of ids could be compared with the data's.")
        return []

    spare = []
    for token, number in sorted(data_ids.items(), key=lambda item: item[1]):
        if number in model_tokens:
            if model_tokens[number] != token:
                raise mismatch(f"id {number} is {token!r} in the data and {model_tokens[number]!r} in the model")
        elif token not in added:
            raise mismatch(f"the model does not know {token!r} (id {number})")
        elif number < embeddings:
            spare.append(number)
    return spare


def _tokens_by_id(model: str) -> dict[int, str] | None:
    try:
        # Asked first, because AutoTokenizer makes up an empty tokenizer for a folder that has none.
        if not any(find_file(model, name) for name in _TOKENIZER_FILES):
            return None
        ids = AutoTokenizer.from_pretrained(model, trust_remote_code=False).get_vocab()
    except Exception as error:  # The hub client and each tokenizer class have errors of their own.
        raise DatakitError(f"--model {model}: cannot read its tokenizer ({first_line(error)}). Mend it.") from None
    return {number: token for token, number in ids.items()}


def find_file(model: str, name: str) -> str | None:
    """The local path of one file of a folder or hub model, downloaded if need be. None if there is no such file."""
    if os.path.isdir(model):
        path = os.path.join(model, name)
        return path if os.path.isfile(path) else None

    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return str(hf_hub_download(model, name))
    except EntryNotFoundError:
        return None


def read_json_of(model: str, name: str) -> dict[str, Any]:
    """One JSON file of a folder or hub model. Empty if the model has no such file."""
    try:
        path = find_file(model, name)
        return dict(storage.read_json(path)) if path else {}
    except (OSError, ValueError, TypeError) as error:
        raise DatakitError(f"{model}: cannot read {name} ({first_line(error)}). Mend it.") from None


def load_config(name: str, changes: Sequence[str] = ()) -> Any:
    """A model's transformers config, with the `changes` of --model-config."""
    if checkpoint.is_checkpoint(name):
        checkpoint.require_config(name)
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The hub client, JSON and each config class all have errors of their own.
        raise DatakitError(
            f"--model {name}: cannot read its config ({first_line(error)}). Name a hub model or a folder with a "
            "config.json. A gated model needs `hf auth login`."
        ) from None
    if not changes:
        return config
    # Rebuilt from what was stored, so that values derived from the changed ones (a head's size) are derived again.
    values, _ = type(config).get_config_dict(name)
    for change in changes:
        _apply(change, values, config)
    try:
        return type(config).from_dict(values)
    except Exception as error:
        reason = first_line(error.__cause__ or error)  # The check of a config wraps what it found in a heading.
        raise UsageError(f"--model-config: {reason}. Change these values so that they agree.") from None


def _apply(change: str, values: dict[str, Any], config: Any) -> None:
    """Put `KEY=VALUE`, or `SECTION.KEY=VALUE`, into the stored `values` of `config`."""
    key, equals, text = change.partition("=")
    if not equals:
        raise UsageError(f'--model-config takes KEY=VALUE, not "{change}".')
    current = config.to_dict()
    sections = {name: section for name, section in current.items() if isinstance(section, dict)}
    nested_keys = [f"{name}.{inner}" for name, section in sections.items() for inner in section]
    section, _, inner = key.partition(".")
    if hasattr(config, key):
        key = config.attribute_map.get(key, key)
        values[key] = _parsed(text, like=getattr(config, key))
    elif key in nested_keys:
        stored = values.get(section) or current[section]
        values[section] = stored | {inner: _parsed(text, like=current[section][inner])}
    else:
        in_a_section = [nested for nested in nested_keys if nested.endswith(f".{key}")]
        hint = f'Did you mean "{in_a_section[0]}"?' if in_a_section else suggest(key, [*current, *nested_keys])
        raise UsageError(f'--model-config: a {config.model_type} model has no "{key}". {hint}')
    if section == "rope_parameters":
        values.pop("rope_scaling", None)  # Its older name, which would override it.


def _parsed(text: str, like: Any) -> Any:
    """What follows `KEY=`: JSON, one of Python's constants, or else plain text."""
    if text in _PYTHON_CONSTANTS:
        return _PYTHON_CONSTANTS[text]
    try:
        value = json.loads(text)
    except ValueError:
        return text
    return float(value) if isinstance(like, float) and type(value) is int else value
