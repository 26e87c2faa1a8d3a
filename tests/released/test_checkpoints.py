"""A stored checkpoint resumes, with the losses that the release which wrote it gave in an unbroken run.

The steps after a checkpoint depend on its weights, on Adam's moments and on the Loader's place.
"""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

from tests.deepspeed_kernels import deepspeed_variables
from tests.trainers.support import SETTINGS, Launch, column, metrics

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
SAVED_STEP = 2
COMMON = dict.fromkeys(SETTINGS) | {"data": "examples", "out": "run", "steps": 5, "global_batch_size": 2}
COMMON |= {"lr": 0.1, "schedule": "constant", "weight_decay": 0.1, "tensorboard": False}
NEW_MODEL = {"model": "model.json", "from_scratch": True}
LORA = {"model": "base", "lora_rank": 2}
TPU = {"python": str(ROOT / ".venv-tpu/bin/python")}


@pytest.mark.parametrize(
    ("release", "run", "trainer", "ranks", "settings"),
    [
        ("0.1.0", "ddp", "ddp", 1, NEW_MODEL),
        ("0.1.0", "zero", "zero", 2, NEW_MODEL),
        ("0.1.0", "trainium", "trainium", 1, NEW_MODEL),
        ("0.1.0", "trainium", "trainium", 4, NEW_MODEL | {"tensor_parallel": 2}),
        pytest.param("0.1.0", "tpu", "tpu", 1, NEW_MODEL | TPU, marks=pytest.mark.systems),
        ("0550619", "lora", "ddp", 1, LORA | {"sentinel_lr_factor": 2}),
        ("0550619", "fsdp", "ddp", 2, NEW_MODEL | {"fsdp": True}),
        ("0550619", "fsdp", "ddp", 1, NEW_MODEL),
        ("0550619", "lora-fsdp", "ddp", 2, LORA | {"fsdp": True}),
    ],
)
def test_a_stored_checkpoint_resumes(release, run, trainer, ranks, settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = FIXTURES / "released" / release
    shutil.copytree(stored / "runs" / run, "run")
    shutil.copytree(FIXTURES / "v1/examples", "examples")
    shutil.copytree(FIXTURES / "released/0550619/base", "base")
    shutil.copy(FIXTURES / "released/model.json", ".")
    jax = {"XLA_FLAGS": "--xla_backend_optimization_level=0", "COMPILE_FUNC_DIR": str(tmp_path / "compiled")}
    with (
        deepspeed_variables() if trainer == "zero" else contextlib.nullcontext(jax) as env,
        Launch(trainer, ranks, env=env, **COMMON | settings, keep_last=1) as launch,
    ):
        assert f"Resuming after step {SAVED_STEP}" in launch.finish()
    losses = json.loads((stored / "losses.json").read_text())[run]
    assert column(metrics("run"))[SAVED_STEP:] == pytest.approx(losses, abs=1e-3)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000005"]
