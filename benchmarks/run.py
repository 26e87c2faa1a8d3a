"""The data benchmarks: datakit and its peers side by side, as whole processes. `make bench` runs this."""

import argparse
import os
import shutil
from pathlib import Path

import xxhash

from benchmarks import groups, paths, stack
from benchmarks.bench import Bench
from benchmarks.corpora import Corpora

GROUPS = {
    group.__name__: group
    for group in (
        *(groups.main, groups.large, groups.linux, groups.formats, groups.smollm2, groups.chat, groups.packing),
        *(groups.base64, groups.small, groups.where, groups.strict, groups.credentials, groups.editor),
        *(paths.serial, paths.workers, paths.deepseek, paths.syntax, paths.verify, paths.fragments),
        *(paths.clean, paths.repositories, stack.stack),
    )
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"Some of: {', '.join(GROUPS)}. Default: all.")
    parser.add_argument("--corpus", type=Path, help="A folder of Java files. Default: the OpenJDK 17 sources.")
    parser.add_argument("--repeats", type=int, default=5, help="Quick commands run this often; the median counts.")
    parser.add_argument("--chart", help="Draw the main group into this image file.")
    arguments = parser.parse_args()
    unknown = [name for name in arguments.groups if name not in GROUPS]
    if unknown:
        parser.error(f"unknown groups: {', '.join(unknown)}")
    if arguments.corpus and not any(arguments.corpus.rglob("*.java")):
        parser.error(f"{arguments.corpus}: no Java files. Name a folder that has some.")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    root = Path("build/bench").resolve()
    own_corpus = None
    default_groups = list(GROUPS)
    if arguments.corpus:
        own_corpus = arguments.corpus.resolve()
        root /= xxhash.xxh32_hexdigest(os.fsencode(own_corpus))
        default_groups.remove("linux")  # It needs a Debian package, which a user's own corpus is there to avoid.
    bench = Bench(root, Corpora(root / "corpora", own_corpus), arguments.repeats)
    print("| Measurement | Result |\n|---|---|")
    for name in arguments.groups or default_groups:
        for label, result in GROUPS[name](bench):
            print(f"| {label} | {result} |", flush=True)
    shutil.rmtree(bench.out, ignore_errors=True)
    if arguments.chart and bench.chart:
        from benchmarks.chart import draw

        draw(bench.chart, arguments.chart)


if __name__ == "__main__":
    main()
