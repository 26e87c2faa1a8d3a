"""How documents are infilled."""

import math
from dataclasses import dataclass

from datakit.errors import UsageError, suggest
from datakit.settings import option

MODES = ("char", "token", "line", "syntax")
CHAR, TOKEN, LINE, SYNTAX = range(4)


@dataclass(frozen=True)
class InfillSettings:
    format: str | None = option(
        None, "A format's name, or a TOML file. Default: the one whose sentinels the tokenizer has, else codegen."
    )
    rate: float = option(0.5, "The share of pieces that are infilled.", low=0, high=1)
    spans: str = option("char", "Where spans start and end: char, token, line, syntax, or a mix: syntax=0.9,char=0.1.")
    spm_rate: float = option(0.5, "The share of infilled pieces in SPM order, in formats that have it.", low=0, high=1)
    repo_level: bool = option(False, "Put a repository's files into examples together, with their paths.")

    def __post_init__(self) -> None:
        self.mode_shares()

    def mode_shares(self) -> list[float]:
        """The share of each of `MODES`."""
        weights = dict.fromkeys(MODES, 0.0)
        for item in self.spans.split(","):
            name, has_weight, weight = (part.strip() for part in item.partition("="))
            if name not in MODES:
                raise UsageError(f'--spans has no mode "{name}". {suggest(name, MODES)}')
            try:
                weights[name] += float(weight) if has_weight else 1.0
            except ValueError:
                weights[name] = math.nan
        total = sum(weights.values())
        if not 0 < total < math.inf or min(weights.values()) < 0:
            raise UsageError(f'--spans "{self.spans}" needs positive weights, as in syntax=0.9,char=0.1.')
        return [weight / total for weight in weights.values()]
