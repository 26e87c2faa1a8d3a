"""How documents are infilled."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from datakit.errors import UsageError, suggest
from datakit.settings import option

MODES = ("char", "token", "line", "syntax")
CHAR, TOKEN, LINE, SYNTAX = range(4)
EDITOR = "editor"  # Spans of another kind of example, which mix with none of the modes.

# A byte of text can become two tokens of editor examples, and a task holds all its examples to pack them.
_EDITOR_TASK_BYTES = 4 << 20

PRESETS: dict[str, dict[str, Any]] = {"editor": {"spans": EDITOR, "train_on": "middle", "context": "related"}}


@dataclass(frozen=True)
class InfillSettings:
    format: str | None = option(
        None, "A format's name, or a TOML file. Default: the one whose sentinels the tokenizer has, else codegen."
    )
    rate: float = option(0.5, "The share of pieces that are infilled.", low=0, high=1)
    spans: str = option(
        "char", "Where spans start and end: char, token, line, syntax, a mix (syntax=0.9,char=0.1), or editor."
    )
    spm_rate: float = option(0.5, "The share of infilled pieces in SPM order, in formats that have it.", low=0, high=1)
    repo_level: bool = option(False, "Put a repository's files into examples together, with their paths.")
    fill_rows: bool = option(False, "At --repo-level, divide any file that an example has only some room for.")
    train_on: Literal["all", "middle"] = option("all", "With middle, only middles and their stop tokens have a loss.")
    context: Literal["none", "related"] = option(
        "none", "With related, snippets of the repository's other files stand before an editor example's prompt."
    )
    middles: int = option(
        1, "The most middles in an editor example. 8 teaches a model that never infilled sooner.", low=1, high=256
    )
    preset: Literal["editor"] | None = option(None, "All that a completion model needs. A flag overrides its preset.")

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
        if self.repo_level and self.train_on == "middle" and self.spm_rate:
            raise UsageError("At --repo-level, no token parts an SPM prefix from its middle. Add --spm-rate 0.")

    @property
    def is_editor(self) -> bool:
        return self.spans.strip() == EDITOR

    def _check_editor(self) -> None:
        if self.repo_level:
            raise UsageError("Editor examples are not made at --repo-level. For other files, add --context related.")
        if self.rate != 1 or self.spm_rate != 0:
            raise UsageError("Every editor example is infilled, in one order. Leave out --rate and --spm-rate.")
        if self.middles > 1 and self.train_on != "middle":
            raise UsageError("With --middles, only the labels tell where a middle ends. Add --train-on middle.")

    def mode_shares(self) -> list[float]:
        """The share of each of `MODES`."""
        weights = dict.fromkeys(MODES, 0.0)
        for item in self.spans.split(","):
            name, has_weight, weight = (part.strip() for part in item.partition("="))
            if name == EDITOR:
                raise UsageError("--spans editor stands alone. To mix it with others, make two outputs and pack both.")
            if name not in MODES:
                raise UsageError(f'--spans has no mode "{name}". {suggest(name, [*MODES, EDITOR])}')
            try:
                weights[name] += float(weight) if has_weight else 1.0
            except ValueError:
                weights[name] = math.nan
        total = sum(weights.values())
        if not 0 < total < math.inf or min(weights.values()) < 0:
            raise UsageError(f'--spans "{self.spans}" needs positive weights, as in syntax=0.9,char=0.1.')
        return [weight / total for weight in weights.values()]


def with_implied(given: dict[str, Any]) -> dict[str, Any]:
    """The given flags, over what their preset sets, over the defaults that those imply."""
    values = PRESETS.get(given.get("preset", ""), {}) | given
    is_editor = values.get("spans", "").strip() == EDITOR
    if not is_editor and "context" not in given:
        values.pop("context", None)
    implied: dict[str, Any] = {}
    if is_editor or values.get("train_on") == "middle":
        implied["rate"] = 1.0  # A plain piece has no middle.
    if is_editor or (values.get("train_on") == "middle" and values.get("repo_level")):
        implied["spm_rate"] = 0.0
    if is_editor:
        implied["task_bytes"] = _EDITOR_TASK_BYTES
    return implied | values
