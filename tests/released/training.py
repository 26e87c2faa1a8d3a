"""One tiny run for each trainer, started as a user starts it, in a folder that `write_inputs` filled."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.deepspeed_kernels import deepspeed_variables

ROOT = Path(__file__).parents[2]
SAVED_STEP = 2
# The steps after the checkpoint depend on its weights, on Adam's moments, and on the Loader's place.
FLAGS = (
    "--data released-examples --model model.json --from-scratch --out run --steps 5 --global-batch-size 2 "
    f"--lr 0.1 --schedule constant --weight-decay 0.1 --save-every {SAVED_STEP} --keep-last 0 --no-tensorboard"
).split()


def train(trainer, ranks, *more_flags):
    """Run the trainer to its end, and return each step's metrics."""
    python = ROOT / ".venv-tpu/bin/python" if trainer == "tpu" else Path(sys.executable)
    launcher = _torchrun(ranks) if ranks > 1 else []
    command = [python, *launcher, "-m", f"datakit.trainers.{trainer}", *FLAGS, *more_flags]
    with deepspeed_variables() if trainer == "zero" else contextlib.nullcontext({}) as variables:
        result = subprocess.run(
            command, env=_environment(python) | variables, capture_output=True, text=True, check=False
        )
    assert result.returncode == 0, result.stdout + result.stderr
    return [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]


def _torchrun(ranks):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    return f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}".split()


def _environment(python):
    """CPUs only, and every listener on loopback."""
    loopback = Path("loopback.so").resolve()
    subprocess.run(["cc", "-shared", "-fPIC", "-o", loopback, ROOT / "tests/trainers/loopback.c"], check=True)
    return os.environ | {
        "LD_PRELOAD": str(loopback),
        "PATH": os.pathsep.join([str(python.parent), os.environ["PATH"]]),
        "CUDA_VISIBLE_DEVICES": "",
        "XLA_FLAGS": "--xla_backend_optimization_level=0",
        "COMPILE_FUNC_DIR": str(Path("compiled").resolve()),
    }
