"""The settings of `datakit adapt`: its own flags, and a table of a --config file for each stage."""

from dataclasses import dataclass

from datakit.errors import UsageError
from datakit.settings import flag, option
from datakit.trainers.core.settings import seconds


@dataclass(frozen=True)
class AdaptSettings:
    model: str = option("", "The base model: a hub name or a folder, such as Qwen/Qwen2.5-Coder-1.5B.")
    out: str = option("", "The folder for the data, the model and the report.")
    lang: tuple[str, ...] = option((), "Keep these languages (java, python) or extensions (.proto). Default: all.")
    exclude: tuple[str, ...] = option((), "Leave out the paths that match this line of a .gitignore: vendor/.")
    seq_len: int | None = option(
        None, "The tokens in a row. Default: 2048 on a GPU and 128 on a CPU.", low=32, high=1 << 24
    )
    max_time: str | None = option(None, "Train for at most this long, as in 90m or 1h30m. Default: 1h.")
    valid_fraction: float | None = option(
        None, "The share of the files that is held out for scoring, by their paths. Default: 0.2.", low=0, high=1
    )
    overwrite: bool = option(False, "Remove what adapt wrote there before, and start afresh.")

    def __post_init__(self) -> None:
        missing = [flag(name) for name in ("model", "out") if not getattr(self, name)]
        if missing:
            raise UsageError(f"Give {' and '.join(missing)}, as flags or in the --config file.")
        if "://" in self.out:
            raise UsageError(f"--out cannot be a URL ({self.out}). Name a folder on this machine.")
        if self.max_time is not None and seconds(self.max_time) == 0:
            raise UsageError("--max-time must be above 0.")


@dataclass(frozen=True)
class ScoringTime:
    """The key that [eval] takes beside the flags of `datakit eval`."""

    max_time: str | None = option(None, "For both models together. Default: half the training's, from 1 to 15 minutes.")
