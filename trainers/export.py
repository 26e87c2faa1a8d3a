"""What a run saves beside the weights (the tokenizer, the stop tokens and the card), and the upload to the hub."""

import copy
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from datakit import storage
from datakit.errors import DatakitError
from datakit.examples.editor.requests import prompt_template
from datakit.examples.formats import EDITOR_CONTEXT, Format, has_prompt
from datakit.exporting.gguf.model import FORMATS_FILE
from datakit.packing.inputs import joined_tokenizer
from datakit.shards.output import TOKENIZER, TokenOutput
from datakit.tokenization.control_tokens import middle_ends, turn_ends
from datakit.trainers.card import STAGES_FILE, Facts, model_card
from datakit.trainers.data import TrainingData, data_tokenizer
from datakit.trainers.plan import ModelPlan, read_json_of
from datakit.trainers.settings import TrainSettings
from datakit.wording import first_line

Files = dict[str, bytes]  # By name.

ADAPTED_CONFIG = "adapted_config.json"  # In an adapter's folder, which a config.json would make look like a model.

_GENERATION_CONFIG = "generation_config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_MIDDLE = 1  # Its number in a format's layout.

# Texts on which normalizers and pre-tokenizers differ. Words from the vocabulary are added to them.
_PROBES = (
    "def f(x):\n\tif x>=1234567 and y_2:\r\n        return [0.25, 'a']  # It's WE'LL\n\n\n",
    " getHTTPResponse2Code(); });\n  \n",
    "e\u0301 \u00e9 \ufb01 \uff21 \u4e2d\u6587 \u0440\u0443\u0441 \u0939\u093f\u0928\u094d \U0001f600",
)
_PROBED_IDS = 2000

# For some model types, such as qwen2, AutoTokenizer ignores the saved class, and rebuilds the tokenizer with that
# type's own rules. It does not where the config has an `auto_map`. Only trust_remote_code=True then reads this module.
_OWN_MODULE = b'''from transformers import PreTrainedTokenizerFast


class SavedTokenizer(PreTrainedTokenizerFast):
    """Takes tokenizer.json as it is."""
'''


class SideFiles:
    """Making one checks that AutoTokenizer will give the data's ids for the saved model.

    `origin` is the model or checkpoint whose generation settings are kept, if there is one.
    """

    def __init__(self, data: TrainingData, plan: ModelPlan, origin: str | None) -> None:
        self._config = copy.deepcopy(plan.config)
        self._config.get_text_config().vocab_size = plan.vocab_size
        self._formats = data.joined.manifest.formats
        self._reference = data_tokenizer(data.joined)
        self._tokenizer = _reloadable(_tokenizer_files(data), self._config, self._reference, data.joined)
        self._generation = read_json_of(origin, _GENERATION_CONFIG) if origin else {}
        vocab = self._reference.get_vocab()
        self._stop_ids = [data.joined.manifest.tokenizer.eos_id]
        for output in data.outputs:
            self._stop_ids += _ends_of_middles(output, vocab) + _ends_of_turns(output, vocab)

    def add_to_checkpoint(self, folder: str, history: Facts) -> None:
        self._config.save_pretrained(folder)
        self._add_generation_config(folder)
        self._add_tokenizer_and_history(folder, history)

    def add_to_adapter(self, folder: str, history: Facts) -> None:
        self._config.to_json_file(os.path.join(folder, ADAPTED_CONFIG))
        self._add_tokenizer_and_history(folder, history)
        self._add_card(folder, history, self._stop_ids, "peft")

    def add_to_model(self, folder: str, history: Facts) -> None:
        stop_ids = self._add_generation_config(folder)
        self._add_tokenizer_and_history(folder, history)
        self._add_card(folder, history, stop_ids, "transformers")
        if self._formats:
            storage.write_json(os.path.join(folder, FORMATS_FILE), self._formats)

    def _add_tokenizer_and_history(self, folder: str, history: Facts) -> None:
        _write(self._tokenizer, folder)
        storage.write_json(os.path.join(folder, STAGES_FILE), history)

    def _add_generation_config(self, folder: str) -> list[int]:
        """Returns the ids that end an answer."""
        generation = read_json_of(folder, _GENERATION_CONFIG) | self._generation
        known = generation.get("eos_token_id")
        if not isinstance(known, list):
            known = [] if known is None else [known]
        stop_ids = list(dict.fromkeys([*known, *self._stop_ids]))
        generation["eos_token_id"] = stop_ids if len(stop_ids) > 1 else stop_ids[0]
        generation.pop("_from_model_config", None)  # With it, loaders may prefer the end token in config.json.
        storage.write_json(os.path.join(folder, _GENERATION_CONFIG), generation)
        return stop_ids

    def _add_card(self, folder: str, history: Facts, stop_ids: list[int], library: str) -> None:
        vocab = self._reference.get_vocab()
        is_editor = EDITOR_CONTEXT in json.loads(self._tokenizer[_TOKENIZER_CONFIG])
        prompting = []
        for described in self._formats:
            format = Format(**described)
            facts: Facts = {"format": format.name}
            if has_prompt(format):
                facts["prompt"] = prompt_template(format, vocab, is_editor, "{prefix}", "{suffix}")
            if format.repo_level:
                facts["repo_level"] = True
            prompting.append(facts)
        stop_tokens = [self._reference.id_to_token(number) for number in dict.fromkeys(stop_ids)]
        prompting.append({"stop tokens": [token for token in stop_tokens if token is not None]})
        _write({"README.md": model_card(history, prompting, library).encode()}, folder)


def _ends_of_turns(output: TokenOutput, vocab: dict[str, int]) -> list[int]:
    manifest = output.manifest
    if "stop_tokens" in manifest.counts:  # The tokens with which the turns in this very data end.
        return [int(number) for number in manifest.counts["stop_tokens"]]
    has_chats = any(manifest.settings_of(entry).get("chat") for entry in manifest.inputs)
    return [vocab[token] for token in turn_ends(vocab)] if has_chats else []


def _ends_of_middles(output: TokenOutput, vocab: dict[str, int]) -> list[int]:
    tokens = []
    for described in output.manifest.formats:
        format = Format(**described)
        for order in format.orders:
            layout = format.layout(order, 1)
            following = layout[layout.index(_MIDDLE) + 1 :]
            if following and isinstance(following[0], str):
                tokens.append(following[0])
        tokens += middle_ends(vocab)
    return [vocab[token] for token in tokens]


def _tokenizer_files(data: TrainingData) -> Files:
    """Those of the widest tokenizer. In a mix, it gets the chat template and special tokens of the others."""
    files = _read(data.joined.path(TOKENIZER))
    if data.is_mix:
        with tempfile.TemporaryDirectory(prefix="datakit-") as folder:
            joined_tokenizer([*data.outputs, data.joined]).save(folder)
            files |= _read(folder)
    return files


def _reloadable(files: Files, config: Any, reference: Tokenizer, data: TokenOutput) -> Files:
    """The tokenizer's files in a form that AutoTokenizer, beside this model config, reads as `reference`."""
    difference = _reloading_difference(files, config, reference)
    if difference is None:
        return files
    settings = json.loads(files[_TOKENIZER_CONFIG])
    settings["auto_map"] = {"AutoTokenizer": [None, "tokenization_saved.SavedTokenizer"]}
    mended = files | {_TOKENIZER_CONFIG: json.dumps(settings, indent=1).encode(), "tokenization_saved.py": _OWN_MODULE}
    if _reloading_difference(mended, config, reference) is None:
        return mended
    raise DatakitError(
        f"The saved model would not read text as {data.folder} does: for a {config.model_type} model, AutoTokenizer "
        f"{difference}. Make the data again with a tokenizer of that family, or train another type of model."
    )


def _reloading_difference(files: Files, config: Any, reference: Tokenizer) -> str | None:
    """What AutoTokenizer does otherwise than `reference`, as the end of a sentence."""
    vocab = reference.get_vocab()
    ids = sorted(vocab.values())
    sample = ids[:: max(len(ids) // _PROBED_IDS, 1)]
    texts = [*_PROBES, reference.decode(sample, skip_special_tokens=False)]
    texts += [f"a {token.content} b" for token in reference.get_added_tokens_decoder().values()]
    with tempfile.TemporaryDirectory(prefix="datakit-") as folder:
        _write(files, folder)
        config.to_json_file(os.path.join(folder, "config.json"))
        try:
            reloaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            reloaded_ids = reloaded(texts, verbose=False)["input_ids"]
        except Exception as error:  # Each tokenizer class has errors of its own.
            return f"fails ({first_line(error)})"
    if reloaded.get_vocab() != vocab:
        return "gives another vocabulary"
    for text, theirs in zip(texts, reloaded_ids, strict=True):
        if theirs != reference.encode(text).ids:
            return f"gives other ids for {text[:40]!r}"
    return None


def _write(files: Files, folder: str) -> None:
    for name, content in files.items():
        Path(folder, name).write_bytes(content)


def _read(folder: str) -> Files:
    return {name: storage.read_bytes(storage.join(folder, name)) for name in storage.sizes(folder)}


def prepare_repository(settings: TrainSettings) -> str | None:
    """The full name of --push-to-hub. Called before the first step, so that a missing token shows at once."""
    name = settings.push_to_hub
    if not name:
        return None
    try:
        api = HfApi()
        name = api.create_repo(name, private=not settings.hub_public, exist_ok=True).repo_id
        private = api.model_info(name).private
    except Exception as error:  # The client raises those of its HTTP library too.
        raise DatakitError(
            f"--push-to-hub {name}: {first_line(error)}. Check the name, and run `hf auth login` with a write token."
        ) from None
    if not private and not settings.hub_public:
        raise DatakitError(f"--push-to-hub {name}: that repository is public. Add --hub-public, or name another.")
    return name


def upload(folder: str, files: list[str], name: str, step: int) -> None:
    """Only these files go to the hub, and none that the user has put beside them."""
    message = f"Upload the model of step {step}"
    try:
        HfApi().upload_folder(repo_id=name, folder_path=folder, allow_patterns=files, commit_message=message)
    except Exception as error:
        raise DatakitError(
            f"--push-to-hub {name}: {first_line(error)}. The model is safe in {folder}. The same command tries again."
        ) from None
