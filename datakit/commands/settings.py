"""The settings of `pack`, `clean` and `verify`. Those of `infill` and `tokenize` are with the kinds of example."""

from dataclasses import dataclass
from typing import Literal

from datakit.cleaning.settings import ContentSettings, DeduplicationSettings
from datakit.examples.settings import PACKED_OUT
from datakit.filters.settings import FilterSettings
from datakit.runtime.settings import RunSettings
from datakit.settings import option
from datakit.sources.settings import ReadingSettings, SourceSettings

CLEAN_OUT = "datakit-out/clean"


@dataclass(frozen=True)
class PackSettings:
    strategy: Literal["best-fit", "concat"] = option(
        "best-fit", "best-fit keeps every example whole. concat joins them in order and cuts at the end of each row."
    )
    seq_len: int | None = option(None, "Tokens in a row. Default: that of the inputs.", low=2, high=1 << 24)


@dataclass(frozen=True)
class PackCommand:
    pack: PackSettings
    run: RunSettings

    @property
    def out(self) -> str:
        return self.run.out or PACKED_OUT


@dataclass(frozen=True)
class CleanCommand:
    deduplication: DeduplicationSettings
    content: ContentSettings
    source: SourceSettings
    reading: ReadingSettings
    filters: FilterSettings
    run: RunSettings

    @property
    def out(self) -> str:
        return self.run.out or CLEAN_OUT


@dataclass(frozen=True)
class VerifySettings:
    workers: int | None = option(
        None, "How many tasks run at once. Default: all cores. With Slurm, the jobs in an array.", low=1
    )
    executor: Literal["local", "ray", "slurm"] = option("local", "Where the tasks run.")
    sbatch_options: str = option("", 'For --executor slurm, such as "--partition=cpu --mem=8G".', recorded=False)
    scratch: str | None = option(
        None,
        "A folder or URL for temporary files. Default: the system's; on a cluster, the one that holds DIR.",
        recorded=False,
    )
