"""The settings of a run, whatever its command."""

import logging
from dataclasses import dataclass
from typing import Literal

from datakit.settings import option

DEFAULT_FOLDER = "datakit-out"  # Holds the outputs of commands that are given no --out.


@dataclass(frozen=True)
class RunSettings:
    out: str | None = option(None, "The output folder or URL. Default: one under datakit-out/.", recorded=False)
    overwrite: bool = option(False, "Remove what datakit wrote there before, and start afresh.", recorded=False)
    seed: int = option(0, "Decides every random choice.")
    workers: int | None = option(
        None, "How many tasks run at once. Default: all cores. With Slurm, the jobs in an array.", low=1, recorded=False
    )
    executor: Literal["local", "ray", "slurm"] = option("local", "Where the tasks run.", recorded=False)
    sbatch_options: str = option("", 'For --executor slurm, such as "--partition=cpu --mem=8G".', recorded=False)
    quiet: bool = option(False, "Show no progress, and print only errors.", recorded=False)

    def warn_of_unused(self) -> None:
        if self.sbatch_options and self.executor != "slurm":
            logging.getLogger("datakit").warning("--sbatch-options has no effect without --executor slurm.")
