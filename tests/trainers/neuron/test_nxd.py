"""`trainium --backend nxd`. Only AWS distributes its library, so without it the loop runs on stand-ins."""

import importlib.util
import os
import sys

import pytest

from datakit.errors import DatakitError
from datakit.trainers.neuron.nxd import import_libraries
from tests.trainers.neuron import stand_ins
from tests.trainers.support import (
    ENDLESS,
    Launch,
    assert_same,
    metrics,
    reference,
    saved_steps,
    torchrun,
    train_here,
    validation_loss,
)


@pytest.mark.systems
@pytest.mark.skipif(not importlib.util.find_spec("neuronx_distributed"), reason="neuronx-distributed is not installed")
def test_nxd_rehearses_trains_and_resumes(tiny, tmp_path):
    ranks = 4 if os.environ.get("PJRT_DEVICE") == "CPU" else 2  # The smallest Trn1 has two cores.
    out = tmp_path / "run"
    settings = tiny | ENDLESS | {"out": out, "backend": "nxd", "tensor_parallel": 2}
    env = {"NEURON_CC_FLAGS": "--auto-cast=none"}

    with Launch(
        "trainium",
        launcher=torchrun(1),
        env=env | {"NEURON_EXTRACT_GRAPHS_ONLY": "1"},
        **settings | {"tensor_parallel": 1},
    ) as launch:
        assert "nothing was saved" in launch.finish()
    assert not out.exists()

    with Launch("trainium", launcher=torchrun(ranks), env=env, **settings) as launch:
        launch.wait_for_step(5)
    saved = saved_steps(out)[-1]
    settings |= {"steps": saved + 4, "sequence_parallel": True, "activation_checkpointing": True}
    with Launch("trainium", launcher=torchrun(ranks), env=env, **settings) as launch:
        output = launch.finish()
    assert f"world size {ranks}, data-parallel size {ranks // 2}," in output
    assert f"Resuming after step {saved}\n" in output
    assert_same(metrics(out), reference(tiny["model"], tiny["data"], **ENDLESS | {"steps": saved + 4}))
    assert metrics(out)[-1]["eval_loss"] == pytest.approx(validation_loss(out / "final", tiny["data"]), abs=1e-3)


def test_the_loop_on_stand_ins_rehearses_trains_and_resumes(tiny, expected, tmp_path, monkeypatch):
    stand_ins.install(monkeypatch)
    settings = tiny | {"backend": "nxd", "out": tmp_path / "run", "activation_checkpointing": True}
    with monkeypatch.context() as patch:
        patch.setenv("NEURON_EXTRACT_GRAPHS_ONLY", "1")
        train_here("trainium", **settings)
    assert not (tmp_path / "run").exists()

    assert len(train_here("trainium", **settings, max_time="0s")) == 1
    lines = train_here("trainium", **settings, micro_batch_size=3)
    assert_same(lines, expected, 1e-4)
    assert lines[-1]["eval_loss"] == pytest.approx(validation_loss(tmp_path / "run/final", tiny["data"]), abs=1e-4)


def test_a_placeholder_package_is_explained(tmp_path, monkeypatch):
    (tmp_path / "neuronx_distributed.py").write_text("raise RuntimeError('WRONG PACKAGE')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(DatakitError, match=r"\(WRONG PACKAGE\)\. Install it from AWS's package index"):
        import_libraries()
    assert "transformers.utils.fx" not in sys.modules
