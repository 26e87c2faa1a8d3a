"""The groups of `make bench` for the main job, its inputs and its options."""

import functools
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.corpora import LICENSES
from benchmarks.measuring import Measured, datakit, measure
from benchmarks.rows import Rows, added, against, printed, shown

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SELECTION_TIMES = 3  # Copies of the corpus for measuring an option, so that start-up does not hide its cost.


def main(bench: Bench) -> Rows:
    corpus = bench.corpora.parquet()
    floor, two_commands, one_command = _with_floor(bench, corpus, "java")
    yield from _floor_rows(bench, "the corpus", floor)
    counts = bench.counts()
    yield "rows", f"{counts['rows']['fill']:.2%} full, {counts['examples']['cut']} examples cut"
    yield "round trip", measure(datakit("verify", bench.packed, "--source")).output.splitlines()[-1]

    datatrove = bench.peer("peers.datatrove_stage", corpus, bench.codegen25)()
    usual = bench.peer("usual_recipe", corpus, bench.codegen25)()
    losses = f"discards {printed(usual, 'discarded'):.0%} of the tokens, cuts {printed(usual, 'cut'):.0%}"
    yield "`datasets.map` recipe", f"{shown(usual)}; {losses} of its infill examples"
    yield "datatrove, tokenizing only", shown(datatrove)
    for name, ours in (("`infill`, then `pack`", two_commands), ("`infill --pack`", one_command)):
        yield name, f"{against(ours, 'datatrove', datatrove)}; {ours.seconds / floor.seconds:.2f} times the floor"
    bench.chart = {
        "datasets.map recipe": usual.seconds,
        "datatrove (tokenize only)": datatrove.seconds,
        "datakit infill, then pack": two_commands.seconds,
        "datakit infill --pack": one_command.seconds,
        "bare gigatoken loop": floor.seconds,
    }


def large(bench: Bench) -> Rows:
    return _against_floor(bench, "10x", bench.corpora.parquet(10), "java")


def linux(bench: Bench) -> Rows:
    return _against_floor(bench, "Linux, 1 GB", bench.corpora.linux(), "c,cpp")


def formats(bench: Bench) -> Rows:
    sources = [bench.corpora.parquet(), bench.corpora.json_lines(), bench.corpora.folder()]
    parquet, *others = bench.medians(*(bench.infill_packed(source, "--lang", "java") for source in sources))
    for name, other in zip(("JSON Lines", "folder"), others, strict=True):
        yield name, f"{shown(other)}; {other.seconds / parquet.seconds:.2f} times Parquet"
    yield "10x: JSON Lines", shown(bench.infill_packed(bench.corpora.json_lines(10))())


def smollm2(bench: Bench) -> Rows:
    corpus = bench.corpora.parquet()
    datatrove = bench.peer("peers.datatrove_stage", corpus, bench.tokenizer(SMOL))()
    [ours] = bench.medians(bench.infill_packed(corpus, "--tokenizer", SMOL))
    yield "SmolLM2: `infill --pack`", against(ours, "datatrove", datatrove)


def chat(bench: Bench) -> Rows:
    chats = bench.corpora.chats()
    command = datakit("tokenize", chats, "--chat", "--pack", "--tokenizer", SMOL, "--out", bench.packed)
    [ours] = bench.medians(bench.arm(command))
    trl = bench.peer("peers.trl_chat", chats, SMOL)()
    yield "`tokenize --chat --pack`", against(ours, "TRL", trl)


def packing(bench: Bench) -> Rows:
    examples = bench.root / "short-examples"
    measure(
        datakit("tokenize", bench.corpora.short_texts(), "--overflow", "truncate", "--out", examples, "--overwrite")
    )
    pack = datakit("pack", examples, "--out", bench.packed)
    trl, ours = bench.medians(bench.peer("peers.trl_pack", examples), bench.arm(pack))
    fills = f"{bench.counts()['rows']['fill']:.2%} full against {printed(trl, 'fill'):.2%}"
    yield "`pack`, 300,000 examples", f"{against(ours, 'TRL', trl)}; {fills}"


def base64(bench: Bench) -> Rows:
    yield "500 MB of base64", shown(bench.infill_packed(bench.corpora.base64(), "--filters", "none")())


def small(bench: Bench) -> Rows:
    command = datakit("infill", bench.corpora.small_repository(), "--lang", "java", "--pack", "--out", bench.packed)
    empty_caches = {name: str(bench.out / name) for name in ("NUMBA_CACHE_DIR", "HF_HOME", "XDG_CACHE_HOME")}
    yield "100 files, first run ever", shown(bench.arm(command, variables=empty_caches)())
    [later] = bench.medians(bench.arm(command))
    yield "100 files, later runs", shown(later)


def where(bench: Bench) -> Rows:
    """The condition reads three columns and keeps every row, so that both arms go on to do the same work."""
    corpus = bench.corpora.with_metadata(_SELECTION_TIMES)
    condition = f"license IN {LICENSES} AND stars >= 0 AND meta.language = 'Java'"
    checksums = set()

    def run(*words: str) -> Measured:
        measured = bench.infill_packed(corpus, *words)()
        checksums.add(bench.checksum())
        return measured

    plain, chosen = bench.medians(run, lambda: run("--where", condition))
    same = "the same bytes" if len(checksums) == 1 else "DIFFERENT BYTES"
    yield f"{_SELECTION_TIMES}x: `--where`", f"{added(chosen, plain, 'no condition')}; {same}"


def strict(bench: Bench) -> Rows:
    """A filter saves work on what it drops, so the result says how many tokens each arm wrote."""
    corpus = bench.corpora.with_metadata(_SELECTION_TIMES)
    tokens = {}

    def run(filters: str) -> Measured:
        measured = bench.infill_packed(corpus, "--filters", filters)()
        tokens[filters] = bench.counts()["tokens"]["out"]
        return measured

    none, code, ours = bench.medians(lambda: run("none"), lambda: run("code"), lambda: run("strict"))
    for name, base in (("code", code), ("none", none)):
        kept = f"writes {tokens['strict'] / tokens[name]:.1%} of its tokens"
        yield f"{_SELECTION_TIMES}x: `--filters strict`", f"{added(ours, base, f'`--filters {name}`')}; {kept}"


def credentials(bench: Bench) -> Rows:
    corpus = bench.corpora.parquet(_SELECTION_TIMES)
    kept, ours = bench.medians(bench.infill_packed(corpus, "--keep-secrets"), bench.infill_packed(corpus))
    yield f"{_SELECTION_TIMES}x: the scan for credentials", added(ours, kept, "`--keep-secrets`")


def editor(bench: Bench) -> Rows:
    """Editor examples repeat their files' text, so the arms are compared by the tokens that they write in a second."""
    corpus = bench.corpora.parquet()
    arms = {"": (), "`--preset editor`": ("--preset", "editor")}
    arms["`--preset editor --context related`"] = related = ("--preset", "editor", "--context", "related")
    tokens = {}

    def run(name: str) -> Measured:
        measured = bench.infill_packed(corpus, *arms[name])()
        tokens[name] = bench.counts()["tokens"]["out"]
        return measured

    plain, *others = bench.medians(*(functools.partial(run, name) for name in arms))
    for name, ours in zip(list(arms)[1:], others, strict=True):
        wall = tokens[name] / ours.seconds / (tokens[""] / plain.seconds)
        cpu = tokens[name] / ours.cpu_seconds / (tokens[""] / plain.cpu_seconds)
        yield name, f"{shown(ours)}; {wall:.2f} times the tokens a second of `infill --pack` ({cpu:.2f} by CPU time)"
    many = bench.infill_packed(bench.corpora.large_repository(), *related)()
    yield "`--preset editor --context related`, a repository of 100,000 files", shown(many)


def _with_floor(bench: Bench, corpus: Path, lang: str) -> list[Measured]:
    """The floor, `infill` followed by `pack`, and `infill --pack`."""
    floor = bench.peer("peers.floor", corpus, bench.codegen25)
    words = ("--lang", lang)
    return bench.medians(floor, bench.infill_then_pack(corpus, *words), bench.infill_packed(corpus, *words))


def _floor_rows(bench: Bench, label: str, floor: Measured) -> Rows:
    """The floor tokenizes every file, so the rows also say how much the default filter has spared datakit."""
    counts = bench.counts()
    kept = f"{counts['documents']['kept']:,} of {counts['documents']['read']:,} files"
    yield f"{label}: kept", f"{kept}, {counts['tokens']['source'] / printed(floor, 'tokens'):.1%} of the floor's tokens"
    yield f"{label}: gigatoken alone", f"{printed(floor, 'engine_seconds'):.2f} s"
    yield f"{label}: the floor", shown(floor)


def _against_floor(bench: Bench, label: str, corpus: Path, lang: str) -> Rows:
    floor, two_commands, one_command = _with_floor(bench, corpus, lang)
    yield from _floor_rows(bench, label, floor)
    for name, ours in (("`infill`, then `pack`", two_commands), ("`infill --pack`", one_command)):
        yield f"{label}: {name}", f"{shown(ours)}; {ours.seconds / floor.seconds:.2f} times the floor"
