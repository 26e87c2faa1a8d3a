"""The settings of `datakit clean`, apart from those of the filters."""

from dataclasses import dataclass
from typing import Literal

from datakit.errors import UsageError
from datakit.settings import option


@dataclass(frozen=True)
class DeduplicationSettings:
    dedup: Literal["none", "exact", "near"] = option(
        "near", "exact drops copies, ignoring white space. near also drops similar documents."
    )
    ngram: int = option(5, "Similarity is measured over n-grams of this many words.", low=1, high=1024)
    permutations: int = option(256, "The length of a MinHash signature.", low=16, high=4096)
    threshold: float = option(0.7, "The Jaccard similarity from which a document is a near duplicate.", low=0.1, high=1)


@dataclass(frozen=True)
class ContentSettings:
    decontaminate: tuple[str, ...] = option((), "Drop documents that hold a prompt or solution from this file.")
    decontaminate_column: tuple[str, ...] = option(
        (), "A column of that file to look for. Default: its prompts and solutions, or else all its text."
    )
    redact: bool = option(False, "Replace e-mail addresses with a placeholder, as credentials are by default.")

    def __post_init__(self) -> None:
        if self.decontaminate_column and not self.decontaminate:
            raise UsageError("--decontaminate-column names a column of a benchmark. Add --decontaminate FILE.")
