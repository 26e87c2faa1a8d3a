"""Kill every command that writes an output at random moments, far more often than CI can.

    python -m tests.runtime.many_kills [KILLS]

A run is killed and started again until it ends by itself. Its bytes must then be those of an undisturbed one.
"""

import collections
import contextlib
import math
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests import tokenizers
from tests.adapting.test_command import QUICK, write_model, write_repository
from tests.outputs import jsonl
from tests.runtime.launcher import launcher
from tests.runtime.running import VARIANTS, Workload, differences, documents, snapshot

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"


def commands(work):
    """For each command, what gives its words for an output folder and a number of workers."""

    def usual(command):
        return lambda out, workers: work.words(command, out, workers=workers)

    def export(form):
        return lambda out, _: ["export", str(work.reference("pack")), "--to", form, "--out", str(out)]

    def chat(out, workers):
        return work.words("tokenize", out, chats, workers=workers, chat=True, chat_template=TEMPLATE, task_bytes=20_000)

    turns = [[("user", text[:150]), ("assistant", text[150:300])] for text in documents(300) if text]
    chats = jsonl(work.folder / "chats.jsonl", [{"messages": [{"role": r, "content": c} for r, c in t]} for t in turns])
    found = {command: usual(command) for command in ("clean", "infill", "tokenize", "pack", *VARIANTS)}
    return found | {"tokenize --chat": chat, "export parquet": export("parquet"), "export megatron": export("megatron")}


def kill_until_done(launch, words, out, seconds, draw):
    """How many kills struck."""
    kills = 0
    while True:
        run = launch(words(out, draw.choice([1, 2, 3])))
        time.sleep(draw.random() * seconds * (1 + kills / 5))
        with contextlib.suppress(ProcessLookupError):
            draw.choice([os.kill, os.killpg])(run.pid, signal.SIGKILL)  # The driver alone, or its workers too.
        status, stderr = run.wait()
        if status == 0:
            return kills
        assert status == -signal.SIGKILL, stderr
        kills += 1


def strike(folder, all_words, wanted, compared=snapshot):
    """Kill these commands `wanted` times in all, each about as often."""
    draw = random.Random(0)
    kills = collections.Counter()
    runs = collections.Counter()
    out = folder / "out"
    references = {name: folder / f"reference {name}" for name in all_words}
    records = Path(tempfile.mkdtemp(dir=folder))
    with launcher(records, [words(references[name], 1) for name, words in all_words.items()]) as launch:
        seconds = {}
        for name, words in [*all_words.items()] * 2:
            started = time.monotonic()
            status, stderr = launch(words(out, 1)).wait()
            assert status == 0, stderr
            seconds[name] = min(time.monotonic() - started, seconds.get(name, math.inf))
            shutil.rmtree(out)
        while kills.total() < wanted:
            name = min(all_words, key=kills.__getitem__)
            kills[name] += kill_until_done(launch, all_words[name], out, seconds[name], draw)
            runs[name] += 1
            assert not differences(compared(out), compared(references[name])), name
            shutil.rmtree(out)
    for name in all_words:
        print(f"{name}: {runs[name]} runs ended in the right bytes, after {kills[name]} kills", flush=True)


def adapt(folder):
    write_repository(folder / "repository", range(40))
    write_model(folder / "model", tokenizers.folder("gpt2"))
    (folder / "quick.toml").write_text(QUICK)
    words = ["adapt", folder / "repository", "--model", folder / "model", "--config", folder / "quick.toml", "--out"]
    return lambda out, _: [*map(str, words), str(out)]


def model_and_answers(out):
    """Logs and reports hold times."""
    return {name: (out / name).read_bytes() for name in ("final/model.safetensors", "predictions.jsonl")}


def main(wanted):
    os.environ["OMP_NUM_THREADS"] = "1"  # The launcher forks after torch has run, which its threads do not survive.
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        of_adapt = wanted // 25  # Each takes far longer.
        strike(folder, {"adapt": adapt(folder)}, of_adapt, model_and_answers)
        strike(folder, commands(Workload(folder, 120, task_bytes=80_000)), wanted - of_adapt)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
