"""The contestants of the training benchmarks: datakit's trainers, a plain loop, `transformers.Trainer` and TRL.

Each trains the same weights on the same rows in the same order, with examples kept apart and fused AdamW, in a process
of its own. The peers' rows are ready in memory. Start-up and the first steps are not timed.
"""

import contextlib
import importlib.util
import json
import multiprocessing
import os
import resource
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import datakit
from benchmarks.measuring import QUIET
from datakit import trainers
from datakit.shards.examples import IGNORED

_LR = 1e-4
_SHORTEST_TEXT = 100
_TOKENIZER_TEXT = 2000  # Longer texts would only make its training slow.
_END = "<|endoftext|>"


class Job(NamedTuple):
    data: str
    model: str
    rows: int  # In a step.
    micro_rows: int
    steps: int
    untimed_steps: int = 1
    precision: str = "fp32"
    lora_rank: int = 0

    def batches(self) -> list[dict[str, np.ndarray]]:
        loader = datakit.Loader(self.data, global_batch_size=self.rows)
        return [loader.batch(step) for step in range(self.steps)]

    def tokens(self) -> list[int]:
        return [int(np.count_nonzero(batch["segment_ids"])) for batch in self.batches()]


class Result(NamedTuple):
    losses: list[float]
    tokens_per_second: float
    memory: int  # The peak on the GPU, or of the process.


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it in a new, silent process. All start with the same libraries imported, which takes seconds only once."""
    os.environ.update(QUIET)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.models.llama.modeling_llama", "transformers.trainer", "peft"])
    with ProcessPoolExecutor(1, context, _silence) as pool:
        return pool.submit(function, *arguments).result()


def _silence() -> None:
    for descriptor in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _texts(longest: int) -> Iterator[str]:
    """The functions and classes of Python's own library."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for text in path.read_text(encoding="utf-8", errors="replace").split("\n\n\n"):
            if _SHORTEST_TEXT <= len(text) <= longest:
                yield text


def make_data(folder: str, tokenizer: str, seq_len: int, longest_text: int, characters: int) -> str:
    """Packed rows of at most so many characters in all."""
    source = f"{folder}.jsonl"
    with open(source, "w") as file:
        for text in _texts(longest_text):
            characters -= len(text)
            if characters < 0:
                break
            print(json.dumps({"text": text}), file=file)
    datakit.tokenize(source, out=folder, tokenizer=tokenizer, seq_len=seq_len, pack=True, workers=1)
    return folder


def make_llama(folder: str, shape: dict[str, int]) -> str:
    """Random weights, and a tokenizer of at most `shape["vocab_size"]` tokens that is trained on the spot."""
    import tokenizers
    import torch
    import transformers

    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(_texts(_TOKENIZER_TEXT), shape["vocab_size"], special_tokens=[_END])
    core = tokenizers.Tokenizer.from_str(tokenizer.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_END).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("llama", max_position_embeddings=8192, eos_token_id=0, **shape)
    transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16).save_pretrained(folder)
    return folder


class _Trained(Exception):
    """Ends a run before it saves, which is not measured and would fill the disk."""


def run_datakit(job: Job, trainer: str = "ddp", *flags: str) -> Result:
    from datakit.trainers.run_folder import RunFolder

    def stop(_: RunFolder) -> None:
        raise _Trained

    RunFolder.clear_staging = stop  # type: ignore[method-assign, assignment]
    with tempfile.TemporaryDirectory() as out:
        keywords: dict[str, Any] = {
            "data": job.data,
            "model": job.model,
            "out": out,
            "steps": job.steps,
            "global_batch_size": job.rows,
            "micro_batch_size": job.micro_rows,
            "precision": job.precision,
            "lr": _LR,
            "schedule": "constant",
            "eval_split": "none",
            "lora_rank": job.lora_rank or None,
        }
        for flag in ["--no-tensorboard", *flags]:  # All are switches.
            name = flag.removeprefix("--").removeprefix("no-")
            keywords[name.replace("-", "_")] = not flag.startswith("--no-")
        with contextlib.suppress(_Trained):
            trainers.train(trainer, **keywords)
        lines = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    ends = np.cumsum([line["tokens"] / line["tokens_per_second"] for line in lines])
    return _result(job, [line["loss"] for line in lines], ends.tolist(), job.tokens())


def run_plain(job: Job) -> Result:
    """The reference for the losses: one example at a time, with nothing clever."""
    import torch

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = _load(job, "sdpa").to(device).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, _LR, weight_decay=0, fused=True)
    losses = []
    ends = []
    for batch in job.batches():
        count = np.count_nonzero(batch["labels"] != IGNORED)
        total = 0.0
        for example in _examples(batch):
            inputs = {name: torch.tensor([values], device=device) for name, values in example.items()}
            with torch.autocast(device.type, torch.bfloat16, enabled=job.precision == "bf16"):
                loss = model(**inputs, num_items_in_batch=count).loss
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total)
        ends.append(_now())
    return _result(job, losses, ends, job.tokens())


def run_transformers(job: Job) -> Result:
    """The rows as they are, with the positions from which transformers makes its mask."""
    import torch
    import transformers

    rows = [
        {name: torch.from_numpy(batch[name][row]).long() for name in ("input_ids", "labels", "position_ids")}
        for batch in job.batches()
        for row in range(job.rows)
    ]
    with tempfile.TemporaryDirectory() as out:
        arguments = transformers.TrainingArguments(out, **_trainer_options(job))
        return _train(job, transformers.Trainer(_load(job, "sdpa"), arguments, train_dataset=rows), job.tokens())


def run_trl(job: Job) -> Result:
    """Packed rows: padding-free with flash-attn where that is installed, and with Liger where that is."""
    import torch

    rows = []
    for batch in job.batches():
        for ids, labels, segments in zip(batch["input_ids"], batch["labels"], batch["segment_ids"], strict=True):
            real = segments > 0
            lengths = np.bincount(segments)[1:]
            rows.append({"input_ids": ids[real], "labels": labels[real], "seq_lengths": lengths})

    def usable(package: str) -> bool:
        return torch.cuda.is_available() and importlib.util.find_spec(package) is not None

    # Without a kernel that takes the boundaries, joining the rows would only make the mask larger.
    padding_free = usable("flash_attn") or job.micro_rows == 1
    model = _load(job, "flash_attention_2" if usable("flash_attn") else "sdpa")
    options = _trainer_options(job) | {"padding_free": padding_free, "use_liger_kernel": usable("liger_kernel")}
    return _train_with_trl(job, model, rows, options, job.tokens())


def run_trl_unpacked(job: Job) -> Result:
    """One example at a time, which needs neither a mask nor padding. Its steps hold other examples than the others'."""
    examples = [example for batch in job.batches() for example in _examples(batch)]
    each = len(examples) // job.steps
    lengths = [len(example["input_ids"]) for example in examples]
    tokens = [sum(lengths[step * each : (step + 1) * each]) for step in range(job.steps)]
    options = _trainer_options(job) | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": each}
    return _train_with_trl(job, _load(job, "sdpa"), examples, options, tokens)


def _train_with_trl(job: Job, model: Any, rows: list[Any], options: dict[str, Any], tokens: list[int]) -> Result:
    import datasets
    import trl

    with tempfile.TemporaryDirectory() as out:
        config = trl.SFTConfig(out, max_length=None, dataset_kwargs={"skip_prepare_dataset": True}, **options)
        return _train(job, trl.SFTTrainer(model, config, train_dataset=datasets.Dataset.from_list(rows)), tokens)


def _load(job: Job, attention: str) -> Any:
    import peft
    import torch
    import transformers

    dtype = torch.bfloat16 if job.lora_rank and job.precision == "bf16" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job.model, dtype=dtype, attn_implementation=attention, use_cache=False
    )
    if not job.lora_rank:
        return model
    torch.manual_seed(0)
    config = peft.LoraConfig("CAUSAL_LM", r=job.lora_rank, lora_alpha=2 * job.lora_rank, target_modules="all-linear")
    return peft.get_peft_model(model, config)


def _examples(batch: dict[str, np.ndarray]) -> list[dict[str, list[int]]]:
    return [
        {name: batch[name][row][segments == number].tolist() for name in ("input_ids", "labels")}
        for row, segments in enumerate(batch["segment_ids"])
        for number in range(1, segments.max() + 1)
    ]


def _trainer_options(job: Job) -> dict[str, Any]:
    import torch

    return {
        "max_steps": job.steps,
        "per_device_train_batch_size": job.micro_rows,
        "gradient_accumulation_steps": job.rows // job.micro_rows,
        "gradient_checkpointing": False,  # TRL's default would make it slower.
        "bf16": job.precision == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        "learning_rate": _LR,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _train(job: Job, trainer: Any, tokens: list[int]) -> Result:
    import transformers

    ends = []

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(_now())

    trainer.add_callback(Timer())
    trainer.train()
    return _result(job, [line["loss"] for line in trainer.state.log_history if "loss" in line], ends, tokens)


def _now() -> float:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _result(job: Job, losses: list[float], ends: list[float], tokens: list[int]) -> Result:
    """`ends` and `tokens` have an entry for each step."""
    import torch

    seconds = ends[-1] - ends[job.untimed_steps - 1]
    if torch.cuda.is_available():
        memory = torch.cuda.max_memory_allocated()
    else:
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return Result(losses, sum(tokens[job.untimed_steps :]) / seconds, memory)
