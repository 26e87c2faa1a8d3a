"""The settings of `datakit eval`."""

from dataclasses import dataclass
from typing import Literal

from datakit.errors import UsageError, suggest
from datakit.filters.settings import FilterSettings
from datakit.settings import LARGEST_SEED, option
from datakit.sources.settings import ReadingSettings, SourceSettings

RELEASED_TASKS = ("line", "lines", "syntax")
TASKS = ("cursor", *RELEASED_TASKS)


@dataclass(frozen=True)
class EvalSettings:
    tasks: tuple[str, ...] = option(
        (),
        "What to mask: cursor, line, lines, syntax. Default: all for editor models or --against, else the last three.",
    )
    against: str | None = option(None, "A base model to score on the same masks, and to compare with.")
    benchmark: str | None = option(None, "Score on this file of HumanEval-Infilling or SantaCoder-FIM, with no SOURCE.")
    context: Literal["none", "related"] | None = option(
        None, "Whether prompts hold snippets of related files. Default: as the model was trained."
    )
    samples: int = option(200, "Masks for each task. A benchmark is scored whole unless this is given.", low=1)
    seed: int = option(0, "Chooses the documents and the masks.", low=-LARGEST_SEED, high=LARGEST_SEED)
    format: str | None = option(None, "The model's format, or a TOML file. Default: the one that its tokenizer shows.")
    tokenizer: str | None = option(None, "A hub name, a folder or a tokenizer.json. Default: the model's own.")
    seq_len: int | None = option(
        None, "The most tokens in a prompt and its answer. Default: 2048, or the model's positions if fewer.", low=16
    )
    max_new_tokens: int | None = option(
        None, "The longest answer. Default: a quarter of --seq-len, and at most 256.", low=2
    )
    batch_size: int = option(8, "Prompts that are answered at once.", low=1)
    precision: Literal["fp32", "bf16", "fp16"] | None = option(
        None, "Default: fp32 on a CPU, else the type that the model was saved in."
    )

    def __post_init__(self) -> None:
        tasks = [task.strip() for listed in self.tasks for task in listed.split(",")]
        for task in tasks:
            if task not in TASKS:
                raise UsageError(f'--tasks has no task "{task}". {suggest(task, TASKS)}')
        object.__setattr__(self, "tasks", tuple(dict.fromkeys(tasks)))


@dataclass(frozen=True)
class EvalCommand:
    eval: EvalSettings
    source: SourceSettings
    reading: ReadingSettings
    filters: FilterSettings
