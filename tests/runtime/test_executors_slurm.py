"""A real Slurm gives the local run's bytes, whether or not the submitting process lives."""

import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest

import datakit
from datakit import DatakitError
from datakit.errors import UsageError
from tests.outputs import flip_a_bit
from tests.runtime.running import (
    DATAKIT,
    Stall,
    Workload,
    differences,
    is_alive,
    receipts,
    snapshot,
    stamps,
    started,
    wait_until,
)
from tests.slurm import command as run_command
from tests.slurm import slurm  # noqa: F401

pytestmark = [pytest.mark.systems, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return Workload(tmp_path_factory.mktemp("work"), 80, task_bytes=40_000)


@pytest.fixture(autouse=True)
def stall(slurm, tmp_path, monkeypatch):  # noqa: F811
    """Leads this process and its jobs to the cluster, with a home folder of their own for the logs."""
    stall = Stall(tmp_path)
    for name in os.environ.keys() - slurm.keys() - {"PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    for name, value in (slurm | stall.env | {"HOME": str(tmp_path / "home 100%j")}).items():
        monkeypatch.setenv(name, value)
    yield stall
    stall.end()


def name_of(out):
    [folder] = (out / ".datakit/slurm").iterdir()
    return folder.name


def queue(name, *options):
    return run_command(None, "squeue", "--noheader", "--array", f"--name={name}", "--format=%i", *options).split()


def submit_and_die(work, command, out, stall, interrupt=False, **settings):
    """Returns the name of the jobs, once their submitter is dead and each of their workers is held up."""
    stall.begin()
    with started([*DATAKIT, *work.words(command, out, executor="slurm", **settings)]) as run:
        line = run.stderr.readline()
        assert line.startswith("Submitted"), line + run.stderr.read()
        if interrupt:
            wait_until(stall.caught, 0.05)
            run.terminate()
            assert "The Slurm jobs go on" in run.stderr.read()
    wait_until(stall.caught, 0.05)
    return re.search(r"scancel --name (\S+)", line)[1]


@pytest.mark.parametrize("command", ["clean", "tokenize"])
def test_the_call_returns_the_local_runs_manifest(work, out, command):
    manifest = work.run(command, out, executor="slurm")
    assert not differences(snapshot(out), work.expected(command))
    assert manifest == work.run(command, work.reference(command))
    assert not list(Path.home().rglob("*.log"))


def test_the_jobs_finish_alone_retry_a_lost_one_and_keep_other_writers_out(work, out, stall):
    shutil.copytree(work.reference("tokenize"), out)
    name = submit_and_die(work, "infill", out, stall, workers=2, overwrite=True)
    wait_until(lambda: len(stall.caught()) == 2, 0.05)
    for settings in ({}, {"overwrite": True}, {"overwrite": True, "executor": "slurm"}):
        with pytest.raises(DatakitError, match=f"another datakit run is writing here.*scancel --name {name}"):
            work.run("infill", out, **settings)
    os.kill(stall.caught()[0], signal.SIGKILL)
    stall.end()
    wait_until(lambda: not queue(name), 0.3)
    assert not differences(snapshot(out), work.expected("infill"))
    assert len(queue(name, "--states=FAILED")) == 1


@pytest.mark.parametrize("command", ["infill --repo-level", "infill --preset"])
def test_examples_that_draw_on_several_files_survive_a_lost_job(work, out, stall, command):
    name = submit_and_die(work, command, out, stall, workers=2)
    os.kill(stall.caught()[0], signal.SIGKILL)
    stall.end()
    wait_until(lambda: not queue(name), 0.3)
    assert not differences(snapshot(out), work.expected(command))
    assert len(queue(name, "--states=FAILED")) == 1


def test_verify_runs_as_jobs_and_leaves_nothing(work, tmp_path):
    out = shutil.copytree(work.reference("infill --preset"), tmp_path / "data" / "out")
    assert datakit.verify(out, source=True, executor="slurm") == datakit.verify(out, source=True)
    flip_a_bit(next(out.glob("train/*.arrow")))
    with pytest.raises(DatakitError, match="its checksum differs"):
        datakit.verify(out, executor="slurm")
    assert os.listdir(out.parent) == ["out"]


def test_the_same_command_follows_the_jobs_and_users_text_stays_text(work, stall, tmp_path, monkeypatch):
    text = 'it\'s $(touch pwned) `touch pwned` %j \\n\n#SBATCH --hold\n; "touch" pwned'
    out = tmp_path / text
    monkeypatch.chdir(tmp_path)
    options = "--cpus-per-task=2 --comment '$(touch pwned); two words'"
    name = submit_and_die(work, "pack", out, stall, interrupt=True, sbatch_options=options)
    wait_until(lambda: len(stall.caught()) == 2, 0.05)  # One job, with a worker for each of its CPUs.
    described = run_command(None, "squeue", "--noheader", f"--name={name}", "--format=%k")
    assert described.splitlines() == ["$(touch pwned); two words"] * 2
    with started([*DATAKIT, *work.words("pack", out, executor="slurm")]) as run:
        assert run.stderr.readline().startswith(f"Following the Slurm jobs named {name}")
        os.kill(stall.caught()[0], signal.SIGKILL)
        stall.end()
        assert run.wait() == 0 and "warning: A Slurm job lost a worker" in run.stderr.read()
    assert not differences(snapshot(out), work.expected("pack"))
    assert not list(tmp_path.rglob("pwned"))


def test_a_cancelled_run_is_finished_on_this_machine(work, out, stall):
    stall.begin()
    with started([*DATAKIT, *work.words("pack", out, executor="slurm")]) as run:
        wait_until(lambda: stall.caught() and len(receipts(out, "pack")) == 3, 0.05)
        run_command(None, "scancel", "--state=PENDING", f"--name={name_of(out)}")
        run_command(None, "scancel", f"--name={name_of(out)}")
        assert run.wait() == 1 and "its Slurm jobs were cancelled" in run.stderr.read()
    work.run("pack", out)
    assert not differences(snapshot(out), work.expected("pack"))


def test_jobs_that_cannot_be_asked_about_block_nothing_and_write_nothing(work, out, stall, monkeypatch):
    name = submit_and_die(work, "pack", out, stall)
    with monkeypatch.context() as without_slurm:
        without_slurm.setenv("PATH", "")
        work.run("tokenize", out, overwrite=True)
    before = stamps(out)
    assert is_alive(stall.caught()[0])
    stall.end()
    wait_until(lambda: not queue(name), 0.3)
    assert stamps(out) == before and not differences(snapshot(out), work.expected("tokenize"))


def test_a_tasks_error_reaches_the_submitter_and_is_not_retried(work, out, tmp_path):
    source = tmp_path / "a.jsonl"
    source.write_text("".join(f'{{"text": "{n} {"word " * 200}"}}\n' for n in range(500)) + "{broken\n")
    with pytest.raises(DatakitError, match="--on-error skip"):
        work.run("tokenize", out, source)
    before = stamps(out / "train")
    with pytest.raises(DatakitError, match=r"^a.jsonl:501: .*--on-error skip"):
        work.run("tokenize", out, source, executor="slurm")
    assert len(queue(name_of(out), "--states=all")) == 2
    work.run("tokenize", out, source, executor="slurm", on_error="skip")
    work.run("tokenize", tmp_path / "local", source, on_error="skip")
    assert not differences(snapshot(out), snapshot(tmp_path / "local"))
    assert before and before.items() <= stamps(out).items()


def test_jobs_that_always_die_are_given_up(work, out, stall):
    stall.begin("data-")
    with started([*DATAKIT, *work.words("pack", out, executor="slurm")]) as run:
        killed = set()
        while run.poll() is None:
            for pid in set(stall.caught()) - killed:
                os.kill(pid, signal.SIGKILL)
                killed.add(pid)
            time.sleep(0.05)
        assert len(killed) == 3 and "ended 3 times without finishing a pack task" in run.stderr.read()


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ("--partition=absent", DatakitError, "invalid partition.*Check --sbatch-options"),
        ("--time=5 stray.sh", DatakitError, "Check --sbatch-options"),
        ("--array=0-3", UsageError, "cannot hold --array"),
        ("-Jmine", UsageError, "cannot hold --job-name"),
        ("--comment='open", UsageError, "no closing quotation"),
    ],
)
def test_bad_options_cost_no_earlier_output(work, out, options, kind, message):
    shutil.copytree(work.reference("pack"), out)
    with pytest.raises(kind, match=message):
        work.run("pack", out, executor="slurm", sbatch_options=options, overwrite=True)
    assert not differences(snapshot(out), work.expected("pack"))


def test_without_slurm(work, out, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(DatakitError, match="sbatch is not installed here"):
        work.run("pack", out, executor="slurm")
    assert not out.exists()
