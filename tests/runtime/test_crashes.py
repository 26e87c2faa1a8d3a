"""However a run is stopped, the same command ends in the bytes of an undisturbed one."""

import contextlib
import itertools
import os
import pty
import random
import shutil
import signal
import sys
import termios
import threading
import time

import pytest

from datakit import DatakitError, storage
from datakit.runtime.tasks import Task
from datakit.shards.output import open_output
from tests.runtime.launcher import launcher
from tests.runtime.running import (
    DATAKIT,
    TIMEOUT,
    Stall,
    Workload,
    children,
    differences,
    is_alive,
    receipts,
    run_stages,
    shards_of,
    snapshot,
    stamps,
    started,
    wait_until,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """Its tasks are large enough for both rounds of packing to write shards."""
    return Workload(tmp_path_factory.mktemp("work"), 2000, task_bytes=1_500_000)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return Workload(tmp_path_factory.mktemp("small"), 40, task_bytes=80_000)


@pytest.fixture(scope="module")
def launch(work, tmp_path_factory):
    folder = tmp_path_factory.mktemp("launcher")
    warm_ups = [work.words(command, folder / command, workers=1) for command in ("infill --pack", "pack")]
    with launcher(folder, warm_ups) as launch:
        yield launch


@pytest.fixture
def stall(tmp_path):
    stall = Stall(tmp_path)
    stall.begin()
    yield stall
    stall.end()


@pytest.fixture
def stalled(work, launch, out, stall):
    """A run that has finished three tasks, and whose two workers are held up in the next ones."""
    command = launch(work.words("infill", out, workers=2), stall=str(stall.path))
    wait_until(lambda: len(receipts(out, "infill")) == 3 and len(stall.caught()) == 2)
    return command


def assert_resumes(work, launch, out):
    """Readers refuse the folder; the same command finishes it, and leaves finished tasks' shards alone."""
    with pytest.raises(DatakitError, match="Run the same command again"):
        open_output(out)
    done = [shard for receipt in receipts(out, "infill") for shard in shards_of(receipt)]
    before = stamps(out)
    status, stderr = launch(work.words("infill", out, workers=3)).wait()
    assert status == 0 and "Resuming" in stderr
    assert not differences(snapshot(out), work.expected("infill"))
    assert done and all(stamps(out)[out / file] == before[out / file] for file in done)


@pytest.mark.parametrize(
    ("command", "kills", "overwrite"),
    [("infill", 8, False), ("pack", 8, False), ("infill --pack", 6, False), ("infill", 6, True)],
)
def test_kill_9_at_random_moments(work, launch, out, command, kills, overwrite):
    expected, draw, moments = work.expected(command), random.Random(command), []
    tasks = sum(name.startswith("train/data-") for name in expected)
    for _ in range(10 * kills):
        shutil.rmtree(out, ignore_errors=True)
        if overwrite:
            shutil.copytree(work.reference("infill --pack"), out)
        words = work.words(command, out, workers=draw.choice([1, 2, 3]), overwrite=overwrite)
        # By progress rather than by the clock, so that the moments fall within the work on any machine.
        run, target = launch(words), draw.randrange(tasks + 1)
        wait_until(lambda: run.has_ended() or ((out / ".datakit").exists() and len(receipts(out)) >= target))  # noqa: B023
        time.sleep(draw.random() * 0.02)
        with contextlib.suppress(ProcessLookupError):
            draw.choice([os.kill, os.killpg])(run.pid, signal.SIGKILL)  # The driver alone, or its workers too.
        if run.wait()[0] == 0 or not (out / ".datakit").exists():
            continue
        moments.append(len(receipts(out)))
        assert launch(words).wait()[0] == 0
        assert not differences(snapshot(out), expected)
        if len(moments) == kills:
            break
    assert len(moments) == kills and len(set(moments)) >= 2


def test_kill_9_before_every_rename_and_removal_of_an_overwrite(small, launch, out):
    """This reaches the moments that chance would not: while the old output is removed, and around the manifest."""
    old, new = small.expected("tokenize"), small.expected("pack")
    for change in itertools.count():
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(small.reference("tokenize"), out)
        (out / "notes.txt").write_bytes(b"mine")
        if launch(small.words("pack", out, workers=1, overwrite=True), kill_at_change=change).wait()[0] == 0:
            break
        left = {name: data for name, data in snapshot(out).items() if not name.startswith((".datakit", "notes"))}
        assert "manifest.json" not in left or left in (old, new)
        # Once the old run is gone, the command needs no --overwrite. Until then it must not resume that run.
        try:
            small.run("pack", out)
        except DatakitError as error:
            assert "written by `datakit tokenize`" in str(error) or left.keys() <= {"train", "validation"}
            small.run("pack", out, overwrite=True)
        assert not differences(snapshot(out), new | {"notes.txt": b"mine"})
    assert change > 30


@pytest.mark.parametrize(
    ("send", "number", "status", "message"),
    [
        (os.killpg, signal.SIGINT, 130, "Interrupted"),
        (os.kill, signal.SIGTERM, -signal.SIGTERM, "Terminated"),
        (os.kill, signal.SIGKILL, -signal.SIGKILL, ""),
    ],
)
def test_a_signal_ends_the_workers_too(work, launch, out, stalled, send, number, status, message):
    workers = children(stalled.pid)
    assert len(workers) == 2
    send(stalled.pid, number)
    found, stderr = stalled.wait()
    assert found == status and message in stderr and stderr.strip().count("\n") == 0
    wait_until(lambda: not any(map(is_alive, workers)))
    assert_resumes(work, launch, out)


def test_a_killed_worker(work, launch, out, stalled):
    os.kill(children(stalled.pid)[0], signal.SIGKILL)
    status, stderr = stalled.wait()
    assert status == 1 and stderr.startswith("error: A worker was killed")
    assert_resumes(work, launch, out)


def test_two_runs_cannot_write_one_folder(work, launch, out, stalled, stall):
    others = [launch(work.words("infill", out, overwrite=overwrite)) for overwrite in (False, True)]
    for other in others:
        status, stderr = other.wait()
        assert status == 1 and "another datakit run is writing here" in stderr
    stall.end()
    assert stalled.wait()[0] == 0
    assert not differences(snapshot(out), work.expected("infill"))


def test_runs_that_start_together_take_turns(small, launch, out):
    outcomes = [run.wait() for run in [launch(small.words("infill", out)) for _ in range(4)]]
    assert all(status == 0 or "another datakit run" in stderr for status, stderr in outcomes), outcomes
    assert not differences(snapshot(out), small.expected("infill"))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_full_disk(work, launch, out, stalled, workers):
    """A limit on the size of files fails a write as a full disk does, and needs no privileges."""
    os.killpg(stalled.pid, signal.SIGKILL)
    stalled.wait()
    receipts(out, "infill")[0].unlink()
    status, stderr = launch(work.words("infill", out, workers=workers), file_bytes=500_000).wait()
    assert status == 1 and f"error: {out}/train/data-0000" in stderr and "Free some space" in stderr
    assert_resumes(work, launch, out)


def test_lost_shards_and_damaged_receipts_are_redone(work, launch, out, stalled):
    os.killpg(stalled.pid, signal.SIGKILL)
    stalled.wait()
    first, second, third = sorted(receipts(out, "infill"))[:3]
    (out / shards_of(first)[0]).unlink()
    os.truncate(out / shards_of(second)[0], 10)
    os.truncate(third, 0)
    assert launch(work.words("infill", out)).wait()[0] == 0
    assert not differences(snapshot(out), work.expected("infill"))


def test_the_disk_is_waited_for_during_the_next_task_and_before_the_receipt(out, monkeypatch):
    events, second_began = [], threading.Event()
    fsync, replace = os.fsync, os.replace

    def name(path):
        return os.path.relpath(path, out).partition(".")[0] or "receipt"

    def slow_fsync(descriptor):
        if name(path := os.readlink(f"/proc/self/fd/{descriptor}")) == "train/first":
            assert second_began.wait(TIMEOUT)
        fsync(descriptor)
        events.append(f"sync {name(path)}")

    def task(file):
        if file == "second":
            second_began.set()
        else:
            storage.write_bytes(f"{out}/train/{file}", b"data")

    def stages(run):
        monkeypatch.setattr(os, "fsync", slow_fsync)
        monkeypatch.setattr(os, "replace", lambda old, new: (replace(old, new), events.append(f"rename {new}")))
        run.stage("test", [Task(task, (file,), 1) for file in ("first", "second")])

    run_stages(out, stages, workers=1)
    receipt = next(event for event in events if "/receipts/test/0." in event)
    order = ["sync train/first", f"rename {out}/train/first", "sync train", receipt, f"rename {out}/manifest.json"]
    assert [event for event in events if event in order] == order


@pytest.mark.parametrize("library", ["polars", "torch"])
def test_a_script_without_a_main_guard_and_with_thread_pools(work, out, tmp_path, library):
    name, source, settings = work.call("infill --pack", out=str(out), workers=2, tokenizer=str(work.tokenizer))
    use = "polars.Series(range(10**5)).sort()" if library == "polars" else "torch.ones(300, 300).matrix_power(2)"
    script = f"import {library}, datakit\n{use}\nprint('once')\ndatakit.{name}({str(source)!r}, **{settings!r})\n"
    (tmp_path / "script.py").write_text(script)
    (tmp_path / "here").mkdir()
    (tmp_path / "here" / "pickle.py").write_text("raise SystemExit('a file of the corpus was imported')")
    with started([sys.executable, tmp_path / "script.py"], cwd=tmp_path / "here", stdout=-1) as process:
        assert process.communicate(timeout=TIMEOUT) == ("once\n", "")
    assert not differences(snapshot(out), work.expected("infill --pack"))


def test_a_terminal_gets_a_bar_that_leaves_no_trace(work, out, stall):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    words, env = [*DATAKIT, *work.words("tokenize", out, workers=1)], os.environ | stall.env | {"TERM": "xterm"}
    with started(words, stderr=theirs, env=env) as process, open(ours, "rb", 0) as screen:
        os.close(theirs)
        wait_until(stall.caught)
        time.sleep(0.2)  # A shorter stage shows no bar.
        stall.end()
        shown = b""
        with contextlib.suppress(OSError):
            while data := screen.read(4096):
                shown += data
        assert process.wait() == 0, shown
    assert b"tokenize: " in shown and b"MB" in shown and shown.endswith(b"   \r")
