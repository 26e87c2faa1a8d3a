"""The model that `datakit eval` scores: opening it, its loss on a true middle, and its greedy answers."""

import contextlib
import copy
import gc
import inspect
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from datakit import storage
from datakit.errors import DatakitError, require
from datakit.shards import document_list
from datakit.trainers import checkpoint
from datakit.trainers.card import STAGES_FILE
from datakit.trainers.export import ADAPTED_CONFIG
from datakit.trainers.model import DTYPES, is_out_of_memory
from datakit.trainers.plan import find_file, max_positions, read_json_of
from datakit.trainers.ranks import best_precision, local_device
from datakit.trainers.run_folder import RunFolder, run_of
from datakit.trainers.weights import open_as_model
from datakit.wording import first_line

log = logging.getLogger("datakit")

_ADAPTER_CONFIG = "adapter_config.json"
_GPU_BATCH_SIZE = 32
_CPU_BATCH_SIZE = 8  # A process that runs out of main memory is usually killed, and gets no second try.

# All but cuDNN's, which corrupts generation on B200 for models with few key-value heads.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_ATTENTION_CACHES = (DynamicLayer, DynamicSlidingWindowLayer)


class Query(NamedTuple):
    """A prompt and its true answer. Both functions take the ids that the model has written so far."""

    prompt: list[int]
    middle: list[int]
    allowed: Callable[[list[int]], list[int]] = lambda written: []  # The ids that may follow. Empty allows all.
    is_done: Callable[[list[int]], bool] = lambda written: False


class Completion(NamedTuple):
    ids: list[int]  # Without the one that ended it.
    end_id: int | None  # None if the model did not end it.
    loss: float  # Summed over the true middle.


class SavedModel:
    """A transformers model, a PEFT adapter or a trainer's checkpoint. A trainer's --out stands for its final model.

    Making one reads only the config, so that mistakes show before the weights are loaded.
    """

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.path.expanduser(name)
        final = os.path.join(self.name, "final")
        if os.path.isdir(final) and not os.path.exists(os.path.join(self.name, "config.json")):
            self.name = final
        self.tokenizer_folder = self.name
        self._read: Callable[[Any], Any] = self._read_pretrained
        config_path = self.name
        if checkpoint.is_checkpoint(self.name):
            self._read = self._read_checkpoint
            checkpoint.require_config(self.name)
        elif os.path.isfile(os.path.join(self.name, _ADAPTER_CONFIG)):
            self._read = self._read_adapter
            with _loading(self.name):
                base = storage.read_json(os.path.join(self.name, _ADAPTER_CONFIG))["base_model_name_or_path"]
            self.tokenizer_folder = self.name if find_file(self.name, "tokenizer.json") else base
            config_path = find_file(self.name, ADAPTED_CONFIG) or base
        with _loading(self.name):
            self._config = transformers.AutoConfig.from_pretrained(config_path, trust_remote_code=False)
        end_ids = read_json_of(self.tokenizer_folder, "generation_config.json").get("eos_token_id")
        self.end_ids: set[int] = {end_ids} if isinstance(end_ids, int) else set(end_ids or ())
        self.vocab_size: int = self._config.get_text_config().vocab_size
        self.positions = max_positions(self._config)
        last_stage = read_json_of(self.name, STAGES_FILE).get("stages", [{}])[-1]  # If datakit trained it.
        self.trained_seq_len: int | None = last_stage.get("seq_len")
        self.trained_steps: int | None = last_stage.get("steps")
        self.device = local_device()

    def run_folder(self) -> str | None:
        """The trainer's folder that this model lies in, if that lists the documents that it was trained on."""
        run = run_of(self.name) if os.path.isdir(self.name) else None
        record = RunFolder(run).record() if run else None
        has_list = bool(run and record and document_list.files(run))
        if (record or self.trained_steps) and (not has_list or (record and record.unlisted)):
            log.warning(f"{self.name}: not all of its training documents are listed beside it, so some may be scored.")
        return run if has_list else None

    @contextlib.contextmanager
    def loaded(self, precision: str | None = None, batch_size: int | None = None) -> Iterator["LoadedModel"]:
        transformers.logging.disable_progress_bar()
        dtype = DTYPES[precision or best_precision(self.device)]
        default_size = _CPU_BATCH_SIZE if self.device.type == "cpu" else _GPU_BATCH_SIZE
        with _loading(self.name):
            loaded = LoadedModel(self.name, self._read(dtype).to(self.device).eval(), batch_size or default_size)
        try:
            yield loaded
        finally:
            del loaded.module  # The next model may need its memory.
            gc.collect()

    def _read_pretrained(self, dtype: Any) -> Any:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            self.name,
            config=self._config,
            dtype=dtype,
            trust_remote_code=False,
            use_kernels=False,
            output_loading_info=True,
        )
        if report["missing_keys"]:  # transformers would go on with random values for them.
            raise ValueError(f"it lacks the weight {min(report['missing_keys'])}")
        return model

    def _read_checkpoint(self, dtype: Any) -> Any:
        return open_as_model(self.name, self._config, dtype)

    def _read_adapter(self, dtype: Any) -> Any:
        require("peft", "eval")
        from datakit.trainers.lora import merged_model

        model = merged_model(self.name, self._config)
        for parameter in model.parameters():  # `to` would round the rotary frequencies too.
            parameter.data = parameter.data.to(dtype)
        return model


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except DatakitError:
        raise
    except Exception as error:  # safetensors, the hub client and each model class all have errors of their own.
        if is_out_of_memory(error):
            raise DatakitError(
                f"{name}: does not fit in memory ({first_line(error)}). Choose a smaller model."
            ) from None
        raise DatakitError(
            f"{name}: cannot be loaded ({first_line(error)}). Name a causal language model: a hub name, or a folder "
            "with a config.json and weights, such as a run's OUT/final."
        ) from None


class LoadedModel:
    def __init__(self, name: str, module: Any, batch_size: int) -> None:
        self.name = name
        self.module = module
        self.batch_size = batch_size

    def complete(self, queries: Sequence[Query], max_new_tokens: int, end_ids: set[int]) -> list[Completion]:
        """Answer the first `batch_size` queries. If memory runs out, the batch size is halved and stays so."""
        while True:
            batch = queries[: self.batch_size]
            try:
                with torch.inference_mode(), sdpa_kernel(_ATTENTION_KERNELS):
                    return _complete(self.module, batch, max_new_tokens, end_ids)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if len(batch) == 1:
                    raise DatakitError(
                        f"{self.name}: memory ran out for a single prompt ({first_line(error)}). Lower --seq-len."
                    ) from None
            self.batch_size = len(batch) // 2
            log.info(f"Memory ran out. Going on with a batch size of {self.batch_size}.")


def _complete(module: Any, queries: Sequence[Query], max_new_tokens: int, end_ids: set[int]) -> list[Completion]:
    """Each prompt runs through the model once.

    1. Read the prompts, and keep their keys and values.
    2. Go on with the true middles, in one forward pass. That gives the loss, and also the greedy answer as far as its
       first token that differs from the true middle.
    3. Where that is not the whole answer, go on from the prompt again, a token at a time.
    """

    def is_over(query: Query, written: list[int]) -> bool:
        return written[-1] in end_ids or len(written) == max_new_tokens or query.is_done(written)

    sequences = _Sequences(module, [query.prompt for query in queries])
    first_logits = sequences.first_logits
    later_logits = sequences.copy().append([query.middle for query in queries])
    losses = []
    answers = []
    for query, first, later in zip(queries, first_logits, later_logits, strict=True):
        logits = torch.cat([first[None], later[: len(query.middle)]]).float()
        for place, own in enumerate(logits):
            _allow_only(own, query.allowed(query.middle[:place]))
        true_ids = torch.tensor(query.middle, dtype=torch.long, device=logits.device)
        losses.append(float(torch.nn.functional.cross_entropy(logits[:-1], true_ids, reduction="sum")))
        greedy = logits.argmax(-1).tolist()
        length = 1
        while greedy[:length] == query.middle[:length] and not is_over(query, greedy[:length]):
            length += 1
        answers.append(greedy[:length] if is_over(query, greedy[:length]) else [])
    del later_logits

    rows = [row for row, answer in enumerate(answers) if not answer]
    sequences.keep(rows)
    logits = first_logits[rows]
    while rows:
        for row, own in zip(rows, logits, strict=True):
            _allow_only(own, queries[row].allowed(answers[row]))
        for row, number in zip(rows, logits.argmax(-1).tolist(), strict=True):
            answers[row].append(number)
        unfinished = [place for place, row in enumerate(rows) if not is_over(queries[row], answers[row])]
        rows = [rows[place] for place in unfinished]
        if rows:
            sequences.keep(unfinished)
            logits = sequences.append([answers[row][-1:] for row in rows])[:, 0]

    return [
        Completion(answer[:-1], answer[-1], loss) if answer[-1] in end_ids else Completion(answer, None, loss)
        for answer, loss in zip(answers, losses, strict=True)
    ]


def _allow_only(logits: torch.Tensor, allowed: list[int]) -> None:
    if allowed:
        kept = logits[allowed]
        logits.fill_(-torch.inf)
        logits[allowed] = kept


class _Sequences:
    """A batch of ids that the model has read, padded on the left, with the model's cache of their keys and values."""

    def __init__(self, module: Any, prompts: list[list[int]]) -> None:
        width = max(map(len, prompts))
        self._module = module
        self._keywords = inspect.signature(module.forward).parameters
        self._ids = torch.tensor([[0] * (width - len(ids)) + ids for ids in prompts], device=module.device)
        self._mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=module.device)
        self._cache: Any = None
        self.first_logits = self._forward(width, kept=1)[:, 0]

    def copy(self) -> "_Sequences":
        other = copy.copy(self)
        other._cache = copy.deepcopy(self._cache)
        return other

    def keep(self, rows: list[int]) -> None:
        if len(rows) == len(self._ids):
            return
        index = torch.tensor(rows, dtype=torch.long, device=self._ids.device)
        self._ids = self._ids[index]
        self._mask = self._mask[index]
        if self._cache is not None:
            self._cache.reorder_cache(index)

    def append(self, continuations: list[list[int]]) -> torch.Tensor:
        """The logits after each new id. Shorter continuations are padded on the right, where no real id looks."""
        width = max(1, *map(len, continuations))
        added = torch.tensor([ids + [0] * (width - len(ids)) for ids in continuations], device=self._ids.device)
        self._ids = torch.cat([self._ids, added], dim=1)
        self._mask = torch.cat([self._mask, torch.ones_like(added)], dim=1)
        return self._forward(width, kept=width)

    def _forward(self, new: int, kept: int) -> torch.Tensor:
        """The logits of the last `kept` places. Without a cache, the model reads all ids again."""
        cache_name = "cache" if "cache" in self._keywords else "past_key_values"  # transformers 5 has renamed it.
        start = 0 if self._cache is None else -new
        optional = {
            "attention_mask": self._mask,
            "position_ids": (self._mask.cumsum(1) - 1).clamp(min=0)[:, start:],
            cache_name: self._cache,
            "logits_to_keep": kept,
        }
        keywords = {name: value for name, value in optional.items() if name in self._keywords}
        output = self._module(self._ids[:, start:], use_cache=True, **keywords)
        # Recurrent layers go on from their state only one token at a time, so their cache is of no use here.
        layers = getattr(output.get(cache_name), "layers", [None])
        self._cache = output[cache_name] if all(type(layer) in _ATTENTION_CACHES for layer in layers) else None
        return output.logits[:, -kept:]
