"""A real Ray cluster gives the local run's bytes."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from datakit import DatakitError
from tests.outputs import flip_a_bit
from tests.runtime.ray_cluster import ray_environment, two_nodes
from tests.runtime.running import (
    DATAKIT,
    ROOT,
    TIMEOUT,
    Stall,
    Workload,
    differences,
    finished,
    is_alive,
    parent,
    receipts,
    snapshot,
    stamps,
    started,
    wait_until,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

COMMANDS = ("clean", "infill", "tokenize", "pack", "infill --repo-level", "infill --preset")


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return Workload(tmp_path_factory.mktemp("work"), 80, task_bytes=40_000)


@pytest.fixture(scope="module")
def stall(tmp_path_factory):
    return Stall(tmp_path_factory.mktemp("stall"))


@pytest.fixture(scope="module")
def cluster(stall):
    with two_nodes(stall.env) as cluster:
        yield cluster


@pytest.mark.parametrize("command", COMMANDS)
def test_a_node_is_killed_in_the_middle(work, cluster, stall, tmp_path, command):
    node = cluster.second_node()
    stall.begin()
    with started([*DATAKIT, *work.words(command, tmp_path / "out", executor="ray")], env=cluster.env) as run:
        wait_until(lambda: run.poll() is not None or len(stall.caught()) == 2, 0.05)
        assert run.poll() is None, run.stderr.read()
        [victim] = [pid for pid in stall.caught() if parent(pid) == node]
        cluster.kill_second_node()
        wait_until(lambda: not is_alive(victim), 0.05)
        stall.end()
        stderr = run.communicate(timeout=TIMEOUT)[1]
    assert run.returncode == 0, stderr
    assert not differences(snapshot(tmp_path / "out"), work.expected(command))


def test_a_run_goes_from_ray_to_this_machine(work, cluster, stall, tmp_path):
    out = tmp_path / "out"
    stall.begin("data-00005")
    with started([*DATAKIT, *work.words("infill", out, executor="ray", workers=1)], env=cluster.env) as run:
        wait_until(stall.caught, 0.05)
        os.killpg(run.pid, signal.SIGINT)
        stderr = run.communicate(timeout=TIMEOUT)[1]
    assert run.returncode == 130 and "Traceback" not in stderr and len(receipts(out, "infill")) == 5
    before = {path: stamp for path, stamp in stamps(out / "train").items() if path.suffix == ".arrow"}
    work.run("infill", out)
    stall.end()
    assert not differences(snapshot(out), work.expected("infill"))
    assert before.items() <= stamps(out).items()


def test_verify_runs_on_the_cluster_and_leaves_nothing(work, cluster, tmp_path):
    out = shutil.copytree(work.reference("infill --repo-level"), tmp_path / "out")
    words = ["verify", out, "--source", "--executor", "ray"]
    assert finished(words, env=cluster.env)[0] == 0
    flip_a_bit(next(out.glob("train/*.arrow")))
    status, stderr = finished(words, env=cluster.env)
    assert status == 1 and "its checksum differs" in stderr
    assert os.listdir(tmp_path) == ["out"]


def variables_of(pid):
    return dict(entry.partition("=")[::2] for entry in Path(f"/proc/{pid}/environ").read_text().split("\0"))


def test_a_cluster_of_its_own_stays_on_loopback_and_tasks_keep_the_users_home(tmp_path):
    script = """
import os, ray, sys
from datakit.runtime.tasks import Task
from tests.runtime.running import run_stages

ray._private.services.node_ip_address_from_perspective = None  # Fail, rather than look for an outward address.

def work(run):
    seen = run.stage("test", [Task(os.getenv, (name,), 1) for name in ("HOME", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")])
    print(*seen, ray.nodes()[0]["NodeManagerAddress"])

run_stages(sys.argv[1], work, executor="ray", workers=1)
print(os.environ["HOME"], os.getenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"), ray.is_initialized())
"""
    with ray_environment() as env:
        del env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
        with started([sys.executable, "-c", script, tmp_path / "out"], env=env, cwd=ROOT, stdout=-1) as run:
            stdout, stderr = run.communicate(timeout=TIMEOUT)
    assert stdout.endswith(f"{env['HOME']} 0 127.0.0.1\n{env['HOME']} None False\n"), stderr


def test_without_a_cluster_one_is_started_and_it_finishes_a_local_run(work, tmp_path):
    source, out = tmp_path / "a.jsonl", tmp_path / "out"
    source.write_text("".join(f'{{"text": "{n} {"word " * 200}"}}\n' for n in range(500)) + "{broken\n")
    with pytest.raises(DatakitError, match="--on-error skip"):
        work.run("tokenize", out, source)
    stall = Stall(tmp_path)
    stall.begin("data-")
    words = work.words("tokenize", out, source, executor="ray", on_error="skip")
    with ray_environment() as env, started([*DATAKIT, *words], env=env | stall.env) as run:
        wait_until(lambda: run.poll() is not None or stall.caught(), 0.05)
        # With this file in its home folder, the head does not ask the clouds' metadata addresses.
        home = variables_of(parent(stall.caught()[0]))["HOME"]
        assert home != env["HOME"] and Path(home, "ray_bootstrap_config.yaml").read_text() == "{}"
        stall.end()
        stderr = run.communicate(timeout=TIMEOUT)[1]
    assert run.returncode == 0 and "Resuming" in stderr and not os.path.exists(home), stderr
    work.run("tokenize", tmp_path / "local", source, on_error="skip")
    assert not differences(snapshot(out), snapshot(tmp_path / "local"))


def test_a_tasks_error_is_plain_and_the_programs_own_connection_stays(work, cluster, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "fine"}\n{broken\n')
    script = f"""
import datakit, ray
ray.init()
try:
    datakit.tokenize("a.jsonl", tokenizer={str(work.tokenizer)!r}, out="out", executor="ray")
except datakit.DatakitError as error:
    print(ray.is_initialized(), error)
"""
    with started([sys.executable, "-c", script], env=cluster.env, cwd=tmp_path, stdout=-1) as run:
        stdout, stderr = run.communicate(timeout=TIMEOUT)
    assert "True a.jsonl:2: " in stdout and "--on-error skip" in stdout, stderr


def test_without_ray_the_earlier_output_stays(work, tmp_path, monkeypatch):
    work.run("infill", tmp_path / "out")
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(DatakitError, match=r'ray is not installed.*pip install "\.\[ray\]"'):
        work.run("infill", tmp_path / "out", executor="ray", overwrite=True)
    assert not differences(snapshot(tmp_path / "out"), work.expected("infill"))
