"""What the groups of benchmarks share: their corpora, an output folder, and the commands that they time."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash

from benchmarks.corpora import Corpora
from benchmarks.measuring import Measured, datakit, measure, medians, python

Arm = Callable[[], Measured]  # One side of a comparison. Each call runs it once, into an empty output folder.


class Bench:
    def __init__(self, root: Path, corpora: Corpora, repeats: int) -> None:
        self.root = root
        self.out = root / "out"
        self.packed = self.out / "packed"
        self.corpora = corpora
        self.chart: dict[str, float] = {}
        self._repeats = repeats
        self.codegen25 = self.tokenizer("codegen25")

    def medians(self, *arms: Arm) -> list[Measured]:
        return medians(arms, self._repeats)

    def clear(self) -> None:
        shutil.rmtree(self.out, ignore_errors=True)
        self.out.mkdir(parents=True)

    def arm(self, *commands: list[str], cores: int | None = None, variables: dict[str, str] | None = None) -> Arm:
        """Commands that follow each other."""

        def run() -> Measured:
            self.clear()
            parts = [measure(command, cores, **(variables or {})) for command in commands]
            return Measured(
                seconds=sum(part.seconds for part in parts),
                cpu_seconds=sum(part.cpu_seconds for part in parts),
                memory=max(part.memory for part in parts),
                output="".join(part.output for part in parts),
            )

        return run

    def infill_packed(self, source: Path, *words: object, cores: int | None = None) -> Arm:
        """With the default flags, unless `words` has others."""
        command = datakit("infill", source, "--out", self.packed, "--pack", *words)
        return self.arm(command, cores=cores)

    def infill_then_pack(self, source: Path, *words: object) -> Arm:
        examples = self.out / "examples"
        infill = datakit("infill", source, "--out", examples, *words)
        return self.arm(infill, datakit("pack", examples, "--out", self.packed))

    def peer(self, module: str, *words: object) -> Arm:
        return self.arm(python(f"benchmarks.{module}", *words, self.out / "peer"))

    def tokenizer(self, name: str) -> Path:
        """The folder from which the peers load it. Making it also compiles the kernels and fills the hub's cache."""
        out = self.root / "tokenizers" / name
        source = self.corpora.small_repository()
        measure(datakit("infill", source, "--tokenizer", name, "--pack", "--out", out, "--overwrite"))
        return out / "tokenizer"

    def counts(self) -> dict[str, Any]:
        """The counts of the packed output that was made last."""
        return json.loads((self.packed / "manifest.json").read_text())["counts"]

    def checksum(self) -> str:
        """Of the shards of the packed output that was made last."""
        digest = xxhash.xxh3_64()
        for shard in sorted(self.packed.glob("*/*.arrow")):
            digest.update(shard.read_bytes())
        return digest.hexdigest()
