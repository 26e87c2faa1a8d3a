"""Making inputs and reading outputs as a user would, with none of datakit's own readers."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa


def jsonl(path, records, column="content"):
    lines = (json.dumps(record if isinstance(record, dict) else {column: record}) + "\n" for record in records)
    Path(path).write_text("".join(lines))
    return str(path)


def rows(out, split="train"):
    files = sorted(Path(out, split).glob("data-*.arrow"))
    return [row for file in files for row in pa.ipc.open_stream(file.read_bytes()).read_all().to_pylist()]


def examples(out, split="train"):
    """The examples of either kind of output, by document and piece."""
    found = []
    for row in rows(out, split):
        if "seq_lengths" not in row:
            found.append(row)
            continue
        at = 0
        for length, source, piece in zip(row["seq_lengths"], row["sources"], row["pieces"], strict=True):
            lists = {key: row[key][at : at + length] for key in ("input_ids", "labels") if key in row}
            found.append({"source": source, "piece": piece, **lists})
            at += length
    return sorted(found, key=lambda example: (len(example["source"]), example["source"], example["piece"]))


def shard_bytes(out):
    return {str(file.relative_to(out)): file.read_bytes() for file in sorted(Path(out).glob("*/data-*"))}


def edit_manifest(folder, change):
    path = Path(folder, "manifest.json")
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def command(*words, cwd=None, env=None, stdin=None):
    words = [sys.executable, "-m", "datakit", *map(str, words)]
    return subprocess.run(words, cwd=cwd, env=env, input=stdin, capture_output=True, text=True, check=False)


def invoke(*words, env=None):
    """Run a command in this process. The result has `exit_code`, `stdout`, `stderr` and `output`."""
    from typer.testing import CliRunner

    from datakit.cli.main import build_app

    words = list(map(str, words))
    return CliRunner().invoke(build_app(words[0]), words, env=env, catch_exceptions=False, terminal_width=1000)
