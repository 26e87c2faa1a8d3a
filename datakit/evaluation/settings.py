"""The settings of `datakit eval`."""

from dataclasses import dataclass
from typing import Literal

from datakit.errors import UsageError, suggest
from datakit.filters.settings import FilterSettings
from datakit.settings import option
from datakit.sources.settings import ReadingSettings, SourceSettings
from datakit.trainers.settings import seconds

TASKS = ("cursor", "line", "lines", "syntax")


@dataclass(frozen=True)
class EvalSettings:
    tasks: tuple[str, ...] = option(
        (), "What to mask: cursor, line, lines, syntax. Default: all, but cursor only for editor models or --against."
    )
    against: str | None = option(None, "A base model to score on the same masks, and to compare with.")
    benchmark: str | None = option(None, "Score on this file of HumanEval-Infilling or SantaCoder-FIM, with no SOURCE.")
    context: Literal["none", "related"] | None = option(
        None, "Whether prompts hold snippets of related files. Default: as the model was trained."
    )
    samples: int = option(
        200, "The number of masks for each task. Unless it is given, a benchmark is scored whole.", low=1
    )
    max_time: str | None = option(None, "Stop after about this long, as in 10m, and score the masks that are answered.")
    seed: int = option(0, "Chooses the documents and the masks.")
    format: str | None = option(None, "The model's infill format, or a TOML file. Default: that of its tokenizer.")
    tokenizer: str | None = option(None, "A hub name, a folder or a tokenizer.json. Default: the model's own.")
    token_healing: bool = option(True, "Let a model that cannot infill write the last token of the prefix again.")
    seq_len: int | None = option(
        None, "The most tokens in a prompt and its answer. Default: as the model was trained, and at most 2048.", low=16
    )
    max_new_tokens: int | None = option(
        None, "The most tokens in an answer. Default: a quarter of --seq-len, and at most 256.", low=2
    )
    batch_size: int | None = option(
        None, "Prompts to answer at once, halved if memory runs out. Default: 32 on a GPU and 8 on a CPU.", low=1
    )
    precision: Literal["fp32", "bf16", "fp16"] | None = option(
        None, "The type of the weights, for both models. Default: fp32 on a CPU, and bf16 on a recent GPU."
    )

    def __post_init__(self) -> None:
        tasks = [task.strip() for listed in self.tasks for task in listed.split(",")]
        for task in tasks:
            if task not in TASKS:
                raise UsageError(f'--tasks has no task "{task}". {suggest(task, TASKS)}')
        object.__setattr__(self, "tasks", tuple(dict.fromkeys(tasks)))
        if self.max_time is not None:
            seconds(self.max_time)


@dataclass(frozen=True)
class EvalCommand:
    eval: EvalSettings
    source: SourceSettings
    reading: ReadingSettings
    filters: FilterSettings
