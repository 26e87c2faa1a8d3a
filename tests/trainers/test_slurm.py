"""The sbatch scripts of `ddp` and `zero`, on a real Slurm of one node with CPU ranks."""

import sys
import time

import pytest

from datakit.trainers.settings import RECIPES
from tests.slurm import command, slurm, wait_for_job  # noqa: F401
from tests.trainers.support import ENDLESS, SETTINGS, assert_same, flags, free_port, metrics, reference, saved_steps

pytestmark = pytest.mark.systems


@pytest.mark.parametrize(
    ("script", "ranks", "submit", "signal"),
    [("gpu-one-node", 1, [], ["--batch"]), ("gpu-many-nodes", 2, ["--ntasks-per-node", "2"], [])],
)
def test_a_job_trains_and_saves_when_slurm_warns_it(slurm, tiny, tmp_path, script, ranks, submit, signal):  # noqa: F811
    out = tmp_path / "a run's $HOME"
    log = tmp_path / "job.log"
    env = slurm | {"PYTHON": sys.executable, "MASTER_PORT": str(free_port()), "OMP_NUM_THREADS": "1"}
    words = flags(**SETTINGS | ENDLESS | tiny | {"out": out, "save_every": 0})
    path = RECIPES.parent / "slurm" / f"{script}.sbatch"
    job = command(env, "sbatch", "--parsable", "--output", log, *submit, path, "ddp", *words, cwd=tmp_path)
    try:
        deadline = time.monotonic() + 900
        while len(metrics(out)) < 4:
            assert command(env, "squeue", "--noheader", "--jobs", job), log.read_text()
            assert time.monotonic() < deadline
            time.sleep(0.1)
        command(env, "scancel", "--signal", "TERM", *signal, job)  # What the script's --signal line asks for.
        wait_for_job(env, job)
    except BaseException:
        command(env, "scancel", job)
        raise
    assert f"world size {ranks}," in log.read_text()
    assert saved_steps(out) == [len(metrics(out))], log.read_text()
    assert_same(metrics(out)[:4], reference(tiny["model"], tiny["data"], **ENDLESS | {"steps": 4}))
