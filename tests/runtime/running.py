"""A small corpus, and ways to start, watch and compare runs over it."""

import contextlib
import gzip
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

import datakit
from datakit.runtime.outputs import Identity
from datakit.runtime.run import run_job
from datakit.runtime.settings import RunSettings
from datakit.settings import flag
from datakit.shards.manifest import Manifest, Shard

ROOT = Path(__file__).parents[2]
DATAKIT = (sys.executable, "-m", "datakit")
TIMEOUT = 300
VARIANTS = {
    "infill --pack": {"pack": True},
    "infill --repo-level": {"repo_level": True, "format": "qwen", "fill_rows": True, "pack": True},
    "infill --preset": {"preset": "editor", "context": "related", "draws": 2, "middles": 3, "pack": True},
}


def documents(count, seed=0):
    """Java of about 4 kB each, with some that are empty and some that are copies."""
    draw = random.Random(seed)
    words = ["".join(draw.choices("abcdefghijklmnop", k=6)) for _ in range(500)]
    lines = [f"    int {a} = {b}({c}, {d});\n" for a, b, c, d in (draw.sample(words, 4) for _ in range(5000))]
    texts = [f"class C{i} {{\n{''.join(draw.choices(lines, k=draw.randrange(5, 200)))}}}\n" for i in range(count)]
    return ["" if i % 50 == 7 else texts[i // 2] if i % 50 == 9 else text for i, text in enumerate(texts)]


class Workload:
    """Sources (one is read in place, one through a spool) and a tokenizer with about one token for each byte."""

    def __init__(self, folder, count, task_bytes):
        self.folder = folder
        self.task_bytes = task_bytes
        self.sources = folder / "sources"
        self.sources.mkdir()
        rows = [
            {"content": text, "repository": f"r{number % 13}", "path": f"C{number}.java"}
            for number, text in enumerate(documents(count))
        ]
        pq.write_table(pa.Table.from_pylist(rows[::2]), self.sources / "a.parquet", row_group_size=count // 40)
        records = "".join(json.dumps(row) + "\n" for row in rows[1::2])
        (self.sources / "b.jsonl.gz").write_bytes(gzip.compress(records.encode(), 1, mtime=0))
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        vocab = {text: i for i, text in enumerate([*alphabet, "in", "int"])}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("i", "n"), ("in", "t")]))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        tokenizer.add_special_tokens(["<|endoftext|>"])
        self.tokenizer = folder / "tokenizer.json"
        tokenizer.save(str(self.tokenizer))

    def call(self, command, **settings):
        """The input and the settings of a command. Each of `VARIANTS` is one too."""
        name = command.partition(" ")[0]
        settings = VARIANTS.get(command, {}) | settings
        if name == "pack":
            return name, self.reference("infill"), settings
        settings = {"task_bytes": self.task_bytes, "valid_fraction": 0.1, **settings}
        if name != "clean":
            settings = {"tokenizer": self.tokenizer, "seq_len": 512, **settings}
        return name, self.sources, settings

    def run(self, command, out, source=None, **settings):
        name, usual, settings = self.call(command, **{"workers": 1, **settings})
        return getattr(datakit, name)(source or usual, out=out, **settings)

    def words(self, command, out, source=None, **settings):
        name, usual, settings = self.call(command, out=out, **settings)
        given = {key: value for key, value in settings.items() if value is not False}
        return [name, str(source or usual), *(flag(k) if v is True else f"{flag(k)}={v}" for k, v in given.items())]

    def reference(self, command):
        """The output of an undisturbed run in one process."""
        out = self.folder / command.replace(" --", "-")
        if not out.exists():
            self.run(command, out)
        return out

    def expected(self, command):
        return snapshot(self.reference(command))


class Stall:
    """Holds up the tasks that write a shard numbered 3 or more, or that open what another pattern matches."""

    def __init__(self, folder):
        self.path = folder / "stall"
        folders = filter(None, [str(ROOT / "tests/runtime/stalling"), os.environ.get("PYTHONPATH")])
        self.env = {"DATAKIT_TEST_STALL": str(self.path), "PYTHONPATH": os.pathsep.join(folders)}

    def begin(self, pattern=r"data-(?!0000[012])"):
        for pid in self.caught():
            Path(f"{self.path}.{pid}").unlink()
        self.path.write_text(pattern)

    def end(self):
        self.path.unlink(missing_ok=True)

    def caught(self):
        return [int(path.suffix[1:]) for path in self.path.parent.glob("stall.*")]


def run_stages(out, stages, inputs=None, **settings):
    """What `stages(run)` returns, in a run of its own that writes no shard."""
    results = []

    def work(run):
        results.append(stages(run))
        return Manifest(kind="documents", inputs=[], counts={}, shards=[Shard("train/none", "train")])

    run_job(str(out), RunSettings(**settings), Identity("test", {}, inputs or {}, ["train"]), work, again=None)
    return results[0]


def files_of(receipt):
    return list(json.loads(receipt.read_text())["receipt"]["files"])


def shards_of(receipt):
    return [file for file in files_of(receipt) if file.endswith(".arrow")]


def snapshot(folder):
    """Each file's bytes, and None for each folder."""
    paths = sorted(Path(folder).rglob("*"))
    return {str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None for path in paths}


def differences(found, expected):
    return sorted(name for name in found | expected if found.get(name, 0) != expected.get(name, 0))


def receipts(out, stage="*"):
    try:
        return list(Path(out).glob(f".datakit/receipts/{stage}/*.json"))
    except FileNotFoundError:
        return []


def wait_until(condition, pause=0.002):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])


def children(pid):
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def stamps(folder):
    """Changes when a file is written again, even with the same bytes."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def started(words, **options):
    """A process in a group of its own, of which nothing is left afterwards."""
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True, **options}
    with subprocess.Popen([str(word) for word in words], start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finished(words, **options):
    """The exit status and stderr of `datakit WORDS`."""
    with started([*DATAKIT, *words], **options) as process:
        stderr = process.communicate(timeout=TIMEOUT)[1]
    assert "Traceback" not in stderr, stderr
    return process.returncode, stderr


def run_all_but_the_manifest(work, *arguments, **settings):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("datakit.runtime.run.write_manifest", interrupt)
        work.run(*arguments, **settings)
