"""The model that `datakit eval` scores: its greedy answers, and its loss on a middle."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers

from datakit import storage
from datakit.errors import DatakitError, require
from datakit.trainers.core import checkpoints
from datakit.trainers.core.configs import max_positions
from datakit.trainers.core.model_files import find_file
from datakit.trainers.core.packaging import ADAPTED_CONFIG
from datakit.trainers.core.stages import open_as_model
from datakit.trainers.pytorch.backend import DTYPES
from datakit.wording import first_line

_ADAPTER_CONFIG = "adapter_config.json"


class Request(NamedTuple):
    """A prompt. Both functions take the ids that the model has written so far."""

    prompt: list[int]
    allowed: Callable[[list[int]], list[int] | None] = lambda written: None  # The ids that may follow, or None for all.
    is_done: Callable[[list[int]], bool] = lambda written: False


class Completion(NamedTuple):
    ids: list[int]  # Without the one that ended it.
    end_id: int | None  # None if it ran to the limit.


class Model:
    """A transformers model, a PEFT adapter or a trainer's checkpoint. `folder` is where its tokenizer is.

    Making one reads only the config, so that mistakes show before the weights are loaded.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = name
        self._read: Callable[[Any], Any] = self._read_pretrained
        config_path = name
        if checkpoints.is_checkpoint(name):
            self._read = self._read_checkpoint
            self.folder = _describing_folder(name)
            config_path = self.folder
        elif os.path.isfile(os.path.join(name, _ADAPTER_CONFIG)):
            self._read = self._read_adapter
            with _loading(name):
                base = storage.read_json(os.path.join(name, _ADAPTER_CONFIG))["base_model_name_or_path"]
            self.folder = name if find_file(name, "tokenizer.json") else base
            config_path = find_file(name, ADAPTED_CONFIG) or base
        with _loading(name):
            self._config = transformers.AutoConfig.from_pretrained(config_path, trust_remote_code=False)
        self.vocab_size: int = self._config.get_text_config().vocab_size
        self.positions = max_positions(self._config)
        self.device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")

    @contextlib.contextmanager
    def loaded(self, precision: str | None) -> Iterator[None]:
        transformers.logging.disable_progress_bar()
        if precision is None and self.device.type == "cpu":
            precision = "fp32"
        with _loading(self.name):
            model = self._read(DTYPES[precision] if precision else "auto")
            self._model = model.to(self.device).eval()
        model.generation_config = transformers.GenerationConfig()  # A saved one may sample, or penalize repetition.
        self._trims_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        try:
            yield
        finally:
            del self._model  # The next model may need its memory.

    def _read_pretrained(self, dtype: Any) -> Any:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            self.name, config=self._config, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
        if report["missing_keys"]:  # transformers would go on with random values for them.
            raise ValueError(f"it lacks the weight {min(report['missing_keys'])}")
        return model

    def _read_checkpoint(self, dtype: Any) -> Any:
        if dtype == "auto":  # As training saw the weights, and as OUT/final has them.
            dtype = DTYPES[checkpoints.read_state(self.name).settings["precision"]]
        return open_as_model(self.name, self._config, dtype)

    def _read_adapter(self, dtype: Any) -> Any:
        require("peft", "eval")
        from datakit.trainers.pytorch.lora import merged_model

        model = merged_model(self.name, self._config)
        if dtype == "auto":
            dtype = self._config.dtype or torch.float32
        for parameter in model.parameters():  # `to` would round the rotary frequencies too.
            parameter.data = parameter.data.to(dtype)
        return model

    def complete(self, requests: list[Request], max_new_tokens: int, end_ids: list[int]) -> list[Completion]:
        """The greedy continuation of each prompt, up to the first of `end_ids`."""
        width = max(len(request.prompt) for request in requests)
        pad_id = end_ids[0]
        padded = [[pad_id] * (width - len(request.prompt)) + request.prompt for request in requests]
        attended = [[0] * (width - len(request.prompt)) + [1] * len(request.prompt) for request in requests]

        def constrain(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            for request, written, own_scores in zip(requests, ids[:, width:].tolist(), scores, strict=True):
                _allow_only(own_scores, request.allowed(written))
            return scores

        def are_done(ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
            rows = zip(requests, ids[:, width:].tolist(), strict=True)
            return torch.tensor([request.is_done(written) for request, written in rows], device=self.device)

        with _running():
            rows = self._model.generate(
                torch.tensor(padded, device=self.device),
                attention_mask=torch.tensor(attended, device=self.device),
                max_new_tokens=max_new_tokens,
                do_sample=False,
                eos_token_id=end_ids,
                pad_token_id=pad_id,
                use_cache=True,
                logits_processor=transformers.LogitsProcessorList([constrain]),
                stopping_criteria=transformers.StoppingCriteriaList([are_done]),
            )
        written = rows[:, width:].tolist()
        return [_cut_at_end(ids, set(end_ids), request) for ids, request in zip(written, requests, strict=True)]

    def loss(self, request: Request, middle: list[int]) -> float:
        """Summed over the middle's tokens, each among those that the request allows there."""
        ids = torch.tensor([request.prompt + middle], device=self.device)
        options: dict[str, Any] = {"logits_to_keep": len(middle)} if self._trims_logits else {}
        with _running():
            logits = self._model(ids[:, :-1], use_cache=False, **options).logits[0, -len(middle) :].float()
            for place, own_logits in enumerate(logits):
                _allow_only(own_logits, request.allowed(middle[:place]))
            return float(torch.nn.functional.cross_entropy(logits, ids[0, len(request.prompt) :], reduction="sum"))


def _allow_only(logits: torch.Tensor, allowed: list[int] | None) -> None:
    if allowed:
        kept = logits[allowed]
        logits.fill_(-torch.inf)
        logits[allowed] = kept


def _describing_folder(checkpoint: str) -> str:
    folder = checkpoints.describing_folder(checkpoint)
    if folder is None:
        raise DatakitError(
            f"{checkpoint}: is from release 0.1, and has no config or tokenizer. Resume its run for a step, which "
            "writes them to OUT/final."
        )
    return folder


def _cut_at_end(ids: list[int], end_ids: set[int], request: Request) -> Completion:
    """A row that was done is padded with an id that ends answers, which it did not write."""
    for place, number in enumerate(ids):
        if number in end_ids:
            return Completion(ids[:place], None if request.is_done(ids[:place]) else number)
    return Completion(ids, None)


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except DatakitError:
        raise
    except Exception as error:  # safetensors, the hub client and each model class all have errors of their own.
        raise DatakitError(
            f"{name}: cannot be loaded ({first_line(error)}). Name a causal language model: a hub name, or a folder "
            "with a config.json and weights, such as a run's OUT/final."
        ) from None


@contextlib.contextmanager
def _running() -> Iterator[None]:
    try:
        with torch.inference_mode():
            yield
    except torch.OutOfMemoryError as error:
        raise DatakitError(f"{first_line(error)}. Lower --batch-size or --seq-len.") from None
