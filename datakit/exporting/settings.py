"""The settings of `datakit export`."""

from dataclasses import dataclass
from typing import Literal

from datakit.settings import option


@dataclass(frozen=True)
class ExportSettings:
    to: Literal["megatron", "padded", "parquet"] | None = option(None, "The format to write. Required.")
    out: str | None = option(None, "A new or empty folder, or a URL. Required.")
    overwrite: bool = option(False, "Replace an earlier export in that folder.")
