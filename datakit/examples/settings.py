"""The settings of `infill` and `tokenize`, the two commands that make examples."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from datakit.errors import UsageError, suggest
from datakit.filters.settings import FilterSettings, TokenFilterSettings
from datakit.runtime.settings import RunSettings
from datakit.settings import option
from datakit.sources.settings import ReadingSettings, SourceSettings
from datakit.tokenization.settings import TokenizerSettings

EXAMPLES_OUT = "datakit-out/examples"
PACKED_OUT = "datakit-out/packed"

SPAN_MODES = ("char", "token", "line", "syntax")
CHAR, TOKEN, LINE, SYNTAX = range(4)
EDITOR = "editor"  # This value of --spans asks for another kind of example, so it does not mix with the modes.

PRESETS: dict[str, dict[str, Any]] = {"editor": {"spans": EDITOR, "train_on": "middle"}}

# Editor examples overlap, so a byte of text can become two tokens, and a task holds all of them to pack them.
_EDITOR_TASK_BYTES = 4 << 20


@dataclass(frozen=True)
class ExampleSettings:
    seq_len: int = option(2048, "The most tokens in an example, and in a packed row.", low=2, high=1 << 24)
    pack: bool = option(False, "Write packed rows straight away, as a later `datakit pack` would.")


@dataclass(frozen=True)
class InfillSettings:
    format: str | None = option(
        None, "The infill format, by name or as a TOML file. Default: the tokenizer's own, or codegen if it has none."
    )
    rate: float = option(0.5, "The share of examples that are infilled. The others stay plain text.", low=0, high=1)
    spans: str = option(
        "char", "Where middles start and end: char, token, line, syntax, a mix (syntax=0.9,char=0.1), or editor."
    )
    spm_rate: float = option(
        0.5, "The share of infilled examples in suffix-prefix-middle (SPM) order, if the format has it.", low=0, high=1
    )
    repo_level: bool = option(False, "Put several files of a repository into each example, with their paths.")
    fill_rows: bool = option(False, "With --repo-level, split a file between two examples to fill the first.")
    train_on: Literal["all", "middle", "file"] = option(
        "all", "Which tokens have a loss: all, only the middle, or in editor examples the file without the snippets."
    )
    context: Literal["none", "related"] = option(
        "none", "With related, an editor example starts with snippets from the repository's other files."
    )
    middles: int = option(
        1,
        "The most middles in an editor example. With 8, a model that cannot infill learns it sooner.",
        low=1,
        high=256,
    )
    preset: Literal["editor"] | None = option(
        None, "With editor, make examples for fine-tuning a code completion model. Other flags override it."
    )
    draws: int = option(
        1,
        "Make N copies of the training split, each with different infill spans, so that N epochs do not repeat.",
        low=1,
        high=1000,
    )

    def __post_init__(self) -> None:
        if self.fill_rows and not self.repo_level:
            raise UsageError("--fill-rows is for --repo-level. Other examples fill their rows without it.")
        if self.is_editor:
            self._check_editor()
            return
        self.mode_shares()
        if self.context != "none":
            raise UsageError("--context related is for editor examples. Add --spans editor, or use --repo-level.")
        if self.middles > 1:
            raise UsageError("--middles is for editor examples. Add --preset editor.")
        if self.train_on == "file":
            raise UsageError("--train-on file is for editor examples. Add --preset editor, or use --train-on all.")
        if self.repo_level and self.train_on == "middle" and self.spm_rate:
            raise UsageError("--repo-level with --train-on middle cannot use the SPM order. Add --spm-rate 0.")

    @property
    def is_editor(self) -> bool:
        return self.spans.strip() == EDITOR

    @property
    def joins_files(self) -> bool:
        """Whether an example holds text of several files, which must then be regrouped by repository."""
        return self.repo_level or self.context == "related"

    def _check_editor(self) -> None:
        if self.repo_level:
            raise UsageError("Editor examples are not made with --repo-level. For other files, add --context related.")
        if self.rate != 1 or self.spm_rate != 0:
            raise UsageError("Every editor example is infilled, in one order. Leave out --rate and --spm-rate.")
        if self.middles > 1 and self.train_on != "middle":
            raise UsageError("--middles needs a loss on the middles alone. Add --train-on middle.")

    def mode_shares(self) -> list[float]:
        """The share of each of `SPAN_MODES`, as --spans gives them."""
        weights = dict.fromkeys(SPAN_MODES, 0.0)
        for item in self.spans.split(","):
            name, has_weight, weight = (part.strip() for part in item.partition("="))
            if name == EDITOR:
                raise UsageError("--spans editor cannot be mixed with other modes. Make two outputs, and pack both.")
            if name not in SPAN_MODES:
                raise UsageError(f'--spans has no mode "{name}". {suggest(name, [*SPAN_MODES, EDITOR])}')
            try:
                weights[name] += float(weight) if has_weight else 1.0
            except ValueError:
                weights[name] = math.nan
        total = sum(weights.values())
        if not 0 < total < math.inf or min(weights.values()) < 0:
            raise UsageError(f'--spans "{self.spans}" needs positive weights, as in syntax=0.9,char=0.1.')
        return [weight / total for weight in weights.values()]


def with_implied(given: dict[str, Any]) -> dict[str, Any]:
    """The given flags, with what their preset sets, and with the defaults that follow from both."""
    values = PRESETS.get(given.get("preset", ""), {}) | given
    is_editor = values.get("spans", "").strip() == EDITOR
    trains_on_middle = values.get("train_on") == "middle"
    implied: dict[str, Any] = {}
    if is_editor or trains_on_middle:
        implied["rate"] = 1.0  # A plain example has no middle.
    if is_editor or (trains_on_middle and values.get("repo_level")):
        implied["spm_rate"] = 0.0
    if is_editor:
        implied["task_bytes"] = _EDITOR_TASK_BYTES
    return implied | values


@dataclass(frozen=True)
class TokenizeSettings:
    suffix: str = option("", "Text to append to each document. The filters on characters do not see it.")
    overflow: Literal["split", "truncate", "drop"] | None = option(
        None, "What happens to a document that is longer than --seq-len. Default: split, but drop for a chat."
    )
    chat_template: str | None = option(None, "A Jinja chat template, or a file that holds one.")
    chat_date: str | None = option(None, "The date for a chat template that asks for it: 2026-12-25. Default: today.")


@dataclass(frozen=True)
class MakingSettings:
    """What both commands take."""

    source: SourceSettings
    reading: ReadingSettings
    tokenizer: TokenizerSettings
    example: ExampleSettings
    filters: FilterSettings
    token_filters: TokenFilterSettings
    run: RunSettings

    @property
    def out(self) -> str:
        return self.run.out or (PACKED_OUT if self.example.pack else EXAMPLES_OUT)

    @property
    def draws(self) -> int:
        """How many copies of the training split are written."""
        return 1


@dataclass(frozen=True)
class InfillCommand(MakingSettings):
    infill: InfillSettings

    @property
    def draws(self) -> int:
        return self.infill.draws


@dataclass(frozen=True)
class TokenizeCommand(MakingSettings):
    tokenize: TokenizeSettings
