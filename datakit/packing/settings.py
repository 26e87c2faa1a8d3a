"""How examples are packed."""

from dataclasses import dataclass
from typing import Literal

from datakit.settings import option


@dataclass(frozen=True)
class PackSettings:
    strategy: Literal["best-fit", "concat"] = option(
        "best-fit", "best-fit keeps every example whole. concat joins them in order and cuts at each row's end."
    )
    seq_len: int | None = option(None, "Tokens in a row. Default: that of the inputs.", low=2, high=1 << 24)
