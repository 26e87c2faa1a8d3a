"""The filters' thresholds, and the presets that fill them in."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from datakit.errors import UsageError
from datakit.settings import option

_CODE = {"max_line_length": 1000, "max_mean_line_length": 100.0, "min_alphanumeric": 0.25, "generated_lines": 5}
PRESETS: dict[str, dict[str, Any]] = {
    "code": _CODE,
    "strict": _CODE | {"generated_lines": 40},  # Far enough to pass a license header.
    "none": {},
}


@dataclass(frozen=True)
class FilterSettings:
    filters: Literal["code", "strict", "none"] | None = option(
        None,
        "code drops vendored packages, lock files and minified files, and sets the four limits that follow. strict "
        "also drops data and repetitive files. Default: code, but none for `tokenize` and for chats.",
    )
    max_line_length: int | None = option(None, "Drop code that has a longer line (code: 1000).", low=1)
    max_mean_line_length: float | None = option(None, "Drop code with longer lines on average (code: 100).", low=0)
    min_alphanumeric: float | None = option(
        None,
        "Drop a document if letters and digits are a smaller share of its visible characters (code: 0.25).",
        low=0,
        high=1,
    )
    generated_lines: int | None = option(
        None, "Drop a document that says in its first N lines that it is generated (code: 5, strict: 40).", low=0
    )
    min_chars: int | None = option(None, "Drop a document with fewer characters, or only white space.", low=0)
    max_chars: int | None = option(None, "Drop a document with more characters.", low=1)

    def __post_init__(self) -> None:
        _check_order("chars", self.min_chars, self.max_chars)

    def with_preset(self, default: str) -> "FilterSettings":
        """These settings, with the preset's value for each threshold that was not given."""
        name: Any = self.filters or default
        unset = {key: value for key, value in PRESETS[name].items() if getattr(self, key) is None}
        return dataclasses.replace(self, filters=name, **unset)


@dataclass(frozen=True)
class TokenFilterSettings:
    min_tokens: int | None = option(None, "Drop a document with fewer tokens.", low=0)
    max_tokens: int | None = option(None, "Drop a document with more tokens.", low=1)

    def __post_init__(self) -> None:
        _check_order("tokens", self.min_tokens, self.max_tokens)


def _check_order(unit: str, low: int | None, high: int | None) -> None:
    if low is not None and high is not None and low > high:
        raise UsageError(f"--min-{unit} {low} is above --max-{unit} {high}, so nothing would be kept. Swap them.")
