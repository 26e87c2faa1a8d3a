"""Which tokenizer, and which engine runs it."""

from dataclasses import dataclass
from typing import Literal

from datakit.settings import option


@dataclass(frozen=True)
class TokenizerSettings:
    tokenizer: str = option("codegen25", "codegen25, a hub name, a local folder or a tokenizer.json.")
    engine: Literal["auto", "tokenizers"] = option(
        "auto", "auto uses a faster one wherever that is exact. Both give the same shards.", recorded=False
    )
