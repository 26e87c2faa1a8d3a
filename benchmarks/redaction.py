"""What `--redact` replaces in code that holds no secrets: `python -m benchmarks.redaction CORPUS.parquet`.

It reads the corpus (a `content` column) and Python's library, and prints the speed and the count of each kind. `--show`
lists each distinct finding in its line, to be read for false alarms. The peer is detect-secrets' patterns, without its
tests of entropy and its checks over the network, on every 25th document.
"""

import argparse
import sysconfig
import time
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class
from detect_secrets.plugins.base import RegexBasedDetector

from datakit.credentials.redaction import KINDS, redact

PEER_STEP = 25
CONTEXT = 30


def python_library() -> list[str]:
    files = sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
    return [file.read_text(errors="replace") for file in files if "site-packages" not in file.parts]


def megabytes(texts: list[str]) -> float:
    return sum(len(text.encode()) for text in texts) / 1e6


def ours(texts: list[str], show: bool) -> None:
    column = pa.array(texts, pa.large_string())
    start = time.process_time()
    _, counts = redact(column)
    speed = megabytes(texts) / (time.process_time() - start)
    print(f"  datakit: {speed:,.0f} MB/s, {dict(zip(KINDS, counts.sum(axis=0).tolist(), strict=True))}")
    if not show:
        return
    for number, (name, kind) in enumerate(KINDS.items()):
        lines = {}
        for row in counts[:, number].nonzero()[0]:
            text = texts[row]
            for first, stop in kind.find(text):
                lines[text[first:stop]] = text[max(first - CONTEXT, 0) : stop + CONTEXT]
        for line in lines.values():
            print(f"    {name}: {line[: 4 * CONTEXT]!r}")


def peer(texts: list[str]) -> None:
    classes: list[type] = list(get_mapping_from_secret_type_to_class().values())
    detectors = [each() for each in classes if issubclass(each, RegexBasedDetector)]
    start = time.process_time()
    counts = Counter(each.secret_type for text in texts for each in detectors for _ in each.analyze_string(text))
    speed = megabytes(texts) / (time.process_time() - start)
    print(f"  detect-secrets, on 1 in {PEER_STEP}: {speed:,.1f} MB/s, {dict(counts)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, metavar="CORPUS.parquet")
    parser.add_argument("--show", action="store_true")
    arguments = parser.parse_args()
    corpus = pq.read_table(arguments.corpus, columns=["content"])["content"].to_pylist()
    for name, texts in ((arguments.corpus.name, corpus), ("Python's library", python_library())):
        print(f"{name}: {len(texts):,} files, {megabytes(texts):,.0f} MB")
        ours(texts, arguments.show)
        peer(texts[::PEER_STEP])


if __name__ == "__main__":
    main()
