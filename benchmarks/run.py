"""The data benchmarks: datakit and its peers side by side, as whole processes. `make bench` runs this."""

import argparse
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import xxhash

from benchmarks.corpora import Corpora
from benchmarks.measuring import Measured, datakit, measure, python

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Row = tuple[str, str]


class Bench:
    """Each public method is one group of rows."""

    def __init__(self, root: Path, corpora: Corpora, repeats: int) -> None:
        self._root, self._out, self._data, self._repeats = root, root / "out", corpora, repeats
        self.chart: dict[str, float] = {}

    def _once(self, *commands: list[str], cores: int | None = None, **variables: str) -> Measured:
        """Commands that follow each other, into an empty folder."""
        shutil.rmtree(self._out, ignore_errors=True)
        self._out.mkdir(parents=True)
        parts = [measure(command, cores, **variables) for command in commands]
        seconds, cpu_seconds, memory, outputs = zip(*parts, strict=True)
        return Measured(sum(seconds), sum(cpu_seconds), max(memory), "".join(outputs))

    def _medians(self, *arms: Callable[[], Measured]) -> list[Measured]:
        """The arms take turns, so that a slow minute hits them all."""
        rounds = [[arm() for arm in arms] for _ in range(self._repeats)]
        return [sorted(runs)[len(runs) // 2] for runs in zip(*rounds, strict=True)]

    def _infill(self, source: Path, *words: object, out: str = "packed") -> list[str]:
        return datakit("infill", source, "--filters", "none", "--out", self._out / out, *words)

    def _fused(self, source: Path, *words: object, cores: int | None = None) -> Callable[[], Measured]:
        return lambda: self._once(self._infill(source, "--pack", *words), cores=cores)

    def _two_commands(self, source: Path) -> Callable[[], Measured]:
        pack = datakit("pack", self._out / "examples", "--out", self._out / "packed")
        return lambda: self._once(self._infill(source, out="examples"), pack)

    def _peer(self, module: str, *words: object) -> Measured:
        return self._once(python(f"benchmarks.{module}", *words, self._out / "peer"))

    def _tokenizer(self, name: str) -> Path:
        """The folder from which the peers load it. Making it also compiles the kernels and fills the hub's cache."""
        out = self._root / "tokenizers" / name
        measure(
            datakit("infill", self._data.small_repository(), "--tokenizer", name, "--pack", "--out", out, "--overwrite")
        )
        return out / "tokenizer"

    @cached_property
    def _codegen25(self) -> Path:
        return self._tokenizer("codegen25")

    def _checksum(self) -> str:
        return xxhash.xxh3_64_hexdigest(
            b"".join(xxhash.xxh3_64_digest(f.read_bytes()) for f in sorted(self._out.glob("packed/*/*.arrow")))
        )

    def main(self) -> Iterator[Row]:
        corpus, tokenizer = self._data.parquet(), self._codegen25
        floor, two, fused = self._medians(
            lambda: self._peer("peers.floor", corpus, tokenizer), self._two_commands(corpus), self._fused(corpus)
        )
        counts = json.loads((self._out / "packed/manifest.json").read_text())["counts"]
        yield "rows", f"{counts['rows']['fill']:.2%} full, {counts['examples']['cut']} examples cut"
        yield "round trip", measure(datakit("verify", self._out / "packed", "--source")).output.splitlines()[-1]
        datatrove, usual = (
            self._peer("peers.datatrove_stage", corpus, tokenizer),
            self._peer("usual_recipe", corpus, tokenizer),
        )
        losses = f"discards {_printed(usual, 'discarded'):.0%} of the tokens, cuts {_printed(usual, 'cut'):.0%}"
        yield "`datasets.map` recipe", f"{_shown(usual)}; {losses} of its infill examples"
        yield "datatrove, tokenizing only", _shown(datatrove)
        yield "the floor", _shown(floor)
        yield (
            "`infill`, then `pack`",
            f"{_shown(two)}; {datatrove.seconds / two.seconds:.1f} times faster than datatrove",
        )
        yield "`infill --pack`", f"{_shown(fused)}; {datatrove.seconds / fused.seconds:.1f} times faster than datatrove"
        self.chart = {
            "datasets.map recipe": usual.seconds,
            "datatrove (tokenize only)": datatrove.seconds,
            "datakit infill, then pack": two.seconds,
            "datakit infill --pack": fused.seconds,
            "bare gigatoken loop": floor.seconds,
        }

    def _against_floor(self, label: str, corpus: Path) -> Iterator[Row]:
        floor, two, fused = self._medians(
            lambda: self._peer("peers.floor", corpus, self._codegen25), self._two_commands(corpus), self._fused(corpus)
        )
        yield f"{label}: the floor", _shown(floor)
        for name, ours in (("`infill`, then `pack`", two), ("`infill --pack`", fused)):
            yield f"{label}: {name}", f"{_shown(ours)}; {ours.seconds / floor.seconds:.2f} times the floor"

    def large(self) -> Iterator[Row]:
        yield from self._against_floor("10x", self._data.parquet(10))

    def linux(self) -> Iterator[Row]:
        yield from self._against_floor("Linux, 1 GB", self._data.linux())

    def workers(self) -> Iterator[Row]:
        checksums = set()

        def arm(count: int) -> Measured:
            measured = self._fused(self._data.parquet(10), "--workers", count, cores=count)()
            checksums.add(self._checksum())
            return measured

        one, two = self._medians(lambda: arm(1), lambda: arm(2))
        same = "the same bytes" if len(checksums) == 1 else "DIFFERENT BYTES"
        yield (
            "10x: 2 workers against 1",
            f"{two.seconds:.2f} s against {one.seconds:.2f} s: {one.seconds / two.seconds:.2f} times faster; {same}",
        )

    def formats(self) -> Iterator[Row]:
        sources = self._data.parquet(), self._data.json_lines(), self._data.folder()
        parquet, *others = self._medians(*(self._fused(source, "--lang", "java") for source in sources))
        for name, other in zip(("JSON Lines", "folder"), others, strict=True):
            yield name, f"{_shown(other)}; {other.seconds / parquet.seconds:.2f} times Parquet"
        yield "10x: JSON Lines", _shown(self._fused(self._data.json_lines(10))())

    def smollm2(self) -> Iterator[Row]:
        datatrove = self._peer("peers.datatrove_stage", self._data.parquet(), self._tokenizer(SMOL))
        [ours] = self._medians(self._fused(self._data.parquet(), "--tokenizer", SMOL))
        yield "SmolLM2: `infill --pack`", _against(ours, "datatrove", datatrove)

    def chat(self) -> Iterator[Row]:
        chats = self._data.chats()
        command = datakit("tokenize", chats, "--chat", "--pack", "--tokenizer", SMOL, "--out", self._out / "packed")
        [ours] = self._medians(lambda: self._once(command))
        yield "`tokenize --chat --pack`", _against(ours, "TRL", self._peer("peers.trl_chat", chats, SMOL))

    def packing(self) -> Iterator[Row]:
        examples = self._root / "short-examples"
        measure(
            datakit("tokenize", self._data.short_texts(), "--overflow", "truncate", "--out", examples, "--overwrite")
        )
        trl, ours = self._medians(
            lambda: self._peer("peers.trl_pack", examples),
            lambda: self._once(datakit("pack", examples, "--out", self._out / "packed")),
        )
        fill = json.loads((self._out / "packed/manifest.json").read_text())["counts"]["rows"]["fill"]
        yield (
            "`pack`, 300,000 examples",
            f"{_against(ours, 'TRL', trl)}; {fill:.2%} full against {_printed(trl, 'fill'):.2%}",
        )

    def base64(self) -> Iterator[Row]:
        yield "500 MB of base64", _shown(self._fused(self._data.base64())())

    def small(self) -> Iterator[Row]:
        command = datakit(
            "infill", self._data.small_repository(), "--lang", "java", "--pack", "--out", self._out / "packed"
        )
        caches = {name: str(self._out / name) for name in ("NUMBA_CACHE_DIR", "HF_HOME", "XDG_CACHE_HOME")}
        yield "100 files, first run ever", _shown(self._once(command, **caches))  # type: ignore[arg-type]
        yield "100 files, later runs", _shown(self._medians(lambda: self._once(command))[0])


def _shown(measured: Measured) -> str:
    return f"{measured.seconds:.2f} s, {measured.memory / 1e9:.2f} GB"


def _printed(measured: Measured, name: str) -> float:
    return float(re.findall(rf"^{name} (\S+)$", measured.output, re.MULTILINE)[-1])


def _against(ours: Measured, name: str, peer: Measured) -> str:
    text = f"{_shown(ours)}; {peer.seconds / ours.seconds:.1f} times faster than {name} ({peer.seconds:.1f} s"
    return text + (
        f", {_printed(peer, 'work_seconds'):.1f} s without its start-up)" if "work_seconds" in peer.output else ")"
    )


def main() -> None:
    groups = [name for name in vars(Bench) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"Some of: {', '.join(groups)}. Default: all.")
    parser.add_argument("--corpus", type=Path, help="A folder of Java files. Default: the OpenJDK 17 sources.")
    parser.add_argument("--repeats", type=int, default=5, help="Quick commands run this often; the median counts.")
    parser.add_argument("--chart", help="Draw the main group into this image file.")
    args = parser.parse_args()
    if unknown := set(args.groups) - set(groups):
        parser.error(f"unknown groups: {', '.join(unknown)}")
    own = args.corpus and args.corpus.resolve()
    if own and not any(own.rglob("*.java")):
        parser.error(f"{own}: no Java files. Name a folder that has some.")
    root = Path("build/bench", xxhash.xxh32_hexdigest(os.fsencode(own)) if own else "").resolve()
    bench = Bench(root, Corpora(root / "corpora", own), args.repeats)
    assert bench._codegen25.exists()
    print("| Measurement | Result |\n|---|---|")
    for group in args.groups or [name for name in groups if name != "linux" or not own]:
        for label, result in getattr(bench, group)():
            print(f"| {label} | {result} |", flush=True)
    shutil.rmtree(root / "out", ignore_errors=True)
    if args.chart and bench.chart:
        from benchmarks.chart import draw

        draw(bench.chart, args.chart)


if __name__ == "__main__":
    main()
