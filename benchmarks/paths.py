"""The groups of `make bench` for start-up, scaling, and the paths off the main job."""

from concurrent.futures import ThreadPoolExecutor

from tokenizers import Regex, Tokenizer, pre_tokenizers

from benchmarks.bench import Bench
from benchmarks.corpora import DEEP_FILES
from benchmarks.measuring import Measured, datakit, measure, python
from benchmarks.rows import Rows, against, printed, shown
from datakit.shards.output import open_tokens
from datakit.tokenization.known_configs import PRE_TOKENIZERS

_ROW_GROUPS = 20_000
_DEEPSEEK_CODER_PATTERNS = ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+")


def serial(bench: Bench) -> Rows:
    """All of `infill --pack` but its main stage, against all of the floor on a corpus of a few files."""
    words = ("infill", bench.corpora.parquet(), "--lang", "java", "--pack", "--out", bench.packed)
    whole = bench.arm(python("benchmarks.serial", *words))

    def outside_stage() -> Measured:
        measured = whole()
        return measured._replace(seconds=measured.seconds - printed(measured, "stage_seconds"))

    floor, ours = bench.medians(bench.peer("peers.floor", bench.corpora.few_rows(), bench.codegen25), outside_stage)
    ratio = f"{ours.seconds / floor.seconds:.2f} times the floor's start-up ({floor.seconds:.2f} s)"
    yield "on one core, before the first task and after the last", f"{ours.seconds:.2f} s; {ratio}"


def workers(bench: Bench) -> Rows:
    """Two runs side by side share only the machine, so they show what a second core can give."""
    corpus = bench.corpora.parquet(10)
    checksums = set()

    def run(count: int) -> Measured:
        measured = bench.infill_packed(corpus, "--workers", count, cores=count)()
        checksums.add(bench.checksum())
        return measured

    def side_by_side() -> Measured:
        words = ("infill", corpus, "--pack", "--workers", 1, "--out")
        bench.clear()
        with ThreadPoolExecutor(2) as threads:
            return max(threads.map(lambda name: measure(datakit(*words, bench.out / name), cores=2), "ab"))

    one, two, pair = bench.medians(lambda: run(1), lambda: run(2), side_by_side)
    same = "the same bytes" if len(checksums) == 1 else "DIFFERENT BYTES"
    times = f"{two.seconds:.2f} s against {one.seconds:.2f} s: {one.seconds / two.seconds:.2f} times faster"
    share = f"{pair.seconds / 2 / two.seconds:.0%} of the rate of two runs side by side ({pair.seconds:.2f} s)"
    yield "10x: 2 workers against 1", f"{times}; {share}; {same}"


def deepseek(bench: Bench) -> Rows:
    """codegen25's vocabulary with DeepSeek's patterns, and V4's overlapping tokens. Those decide the engine."""
    coder = [*map(_split, _DEEPSEEK_CODER_PATTERNS), pre_tokenizers.Digits(individual_digits=True)]
    # The model's file has the line breaks themselves in its patterns, and gigatoken knows them only in that form.
    newer = [_split(str(each).replace(r"\r\n", "\r\n")) for each in PRE_TOKENIZERS["DeepSeek V3"].steps]
    corpus = bench.corpora.parquet()
    for name, steps in (("DeepSeek Coder", coder), ("DeepSeek V4", newer)):
        tokenizer = Tokenizer.from_file(str(bench.codegen25 / "tokenizer.json"))
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
        if steps is newer:
            tokenizer.add_tokens(["｜DSML｜"])
            tokenizer.add_special_tokens(["<｜/table>｜"])
        file = bench.root / "deepseek.json"
        tokenizer.save(str(file))
        bench.infill_packed(bench.corpora.few_rows(), "--tokenizer", file)()  # It compiles this engine's kernels.

        arms = (bench.peer("peers.floor", corpus, bench.codegen25), bench.infill_packed(corpus, "--tokenizer", file))
        floor, ours = bench.medians(*arms)
        engine = open_tokens(bench.packed).manifest.tokenizer.engine
        yield f"{name}'s pattern: `infill --pack`", f"{_times(ours, 'the floor', floor)}; on {engine}"


def _split(pattern: str) -> pre_tokenizers.Split:
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def syntax(bench: Bench) -> Rows:
    folder = bench.corpora.folder()
    command = datakit("infill", folder, "--lang", "java", "--spans", "syntax", "--out", bench.out)
    parsing, ours = bench.medians(bench.arm(python("benchmarks.syntax", folder, "--parse-only")), bench.arm(command))
    yield "`--spans syntax`", _times(ours, "parsing alone", parsing)


def verify(bench: Bench) -> Rows:
    check = datakit("verify", bench.packed, "--source")
    made, checked = bench.medians(bench.infill_packed(bench.corpora.short_texts()), lambda: measure(check))
    yield "`verify --source`, 300,000 short documents", _times(checked, "their `infill --pack`", made)


def fragments(bench: Bench) -> Rows:
    """Inputs in very many small parts, against as many documents in ordinary row groups."""
    corpora = bench.corpora
    cases = (
        ("Parquet in one-row groups", "group", _ROW_GROUPS, corpora.few_rows(_ROW_GROUPS, rows_in_group=1)),
        ("small files, 20 folders deep", "file", DEEP_FILES, corpora.deep_folder()),
    )
    for name, part, count, source in cases:
        table, ours = bench.medians(bench.infill_packed(corpora.few_rows(count)), bench.infill_packed(source))
        each = f"{1000 * ours.seconds / count:.3f} ms a {part}"
        yield f"{name}, {count:,}", f"{_times(ours, 'an ordinary table', table)}; {each}"


def clean(bench: Bench) -> Rows:
    corpus = bench.corpora.parquet()
    script = bench.arm(python("benchmarks.dedup_rensa", corpus, bench.out / "peer.parquet", 2, "tuned"))
    command = bench.arm(datakit("clean", corpus, "--out", bench.out, "--workers", 2))
    peer, ours = bench.medians(script, command)
    yield "`clean`, 2 workers", against(ours, "the tuned `rensa` script", peer)


def repositories(bench: Bench) -> Rows:
    for flags in (["--repo-level"], ["--repo-level", "--fill-rows"]):
        measured = bench.infill_packed(bench.corpora.parquet(), *flags)()
        yield f"`{' '.join(flags)}`", f"{shown(measured)}; rows {bench.counts()['rows']['fill']:.2%} full"


def _times(ours: Measured, name: str, base: Measured) -> str:
    return f"{shown(ours)}; {ours.seconds / base.seconds:.2f} times as long as {name} ({base.seconds:.2f} s)"
