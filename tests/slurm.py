"""A real one-node Slurm for tests: `from tests.slurm import slurm`, then pass the fixture as `env` to its commands."""

import fcntl
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / ".ci" / "slurm"


@pytest.fixture(scope="module")
def slurm():
    """The environment for sbatch. It leads to the cluster of `.ci/slurm start`, or else to this module's own."""
    # Inside another cluster's job, these would lead the commands there.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "SBATCH_", "SQUEUE_"))}
    if config := subprocess.run([SCRIPT, "status"], stdout=subprocess.PIPE, text=True).stdout.strip():
        yield env | {"SLURM_CONF": config}
        return
    with tempfile.TemporaryDirectory(prefix="datakit-") as parent:  # Not tmp_path: a socket's path must be short.
        own = env | {"DATAKIT_TEST_SLURM": os.path.join(parent, "slurm")}
        try:
            with open(SCRIPT) as lock:  # Two workers must not install the packages at once.
                fcntl.flock(lock, fcntl.LOCK_EX)
                config = command(own, SCRIPT, "start")
            yield env | {"SLURM_CONF": config}
        finally:
            command(own, SCRIPT, "stop")


def command(env, *words, cwd=None):
    """What a command that must succeed prints."""
    done = subprocess.run([str(word) for word in words], env=env, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def wait_for_job(env, job, timeout=900, until=lambda: False):
    """The job's state, such as COMPLETED or FAILED, once it has ended or `until()` holds."""
    deadline = time.monotonic() + timeout
    while not until() and command(env, "squeue", "--noheader", "--jobs", job):
        if time.monotonic() > deadline:
            command(env, "scancel", job)
            pytest.fail(f"job {job} did not end in {timeout} seconds")
        time.sleep(0.3)
    return re.search(r"JobState=(\w+)", command(env, "scontrol", "show", "job", job))[1]
