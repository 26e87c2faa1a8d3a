"""`ddp` in real processes, against a plain PyTorch loop."""

import functools
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch

from datakit.trainers import ddp
from tests.trainers.support import (
    ENDLESS,
    Launch,
    assert_same,
    column,
    free_port,
    metrics,
    reference,
    reference_stages,
    saved_steps,
    torchrun,
    train,
    validation_loss,
)


def test_two_ranks_under_accelerate_launch_give_the_plain_losses(tiny, tmp_path):
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    launcher += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(free_port())]
    lines = train("ddp", 2, launcher=launcher, **tiny, out=tmp_path, micro_batch_size=3)
    assert len(set(column(lines, "trained_tokens"))) > 4
    assert_same(lines, reference(tiny["model"], tiny["data"]))
    assert lines[-1]["eval_loss"] == pytest.approx(validation_loss(tmp_path / "final", tiny["data"]), abs=1e-4)


def test_a_run_survives_a_kill_a_signal_and_another_number_of_ranks(tiny, tmp_path):
    settings = tiny | ENDLESS | {"out": tmp_path}
    with Launch("ddp", 2, launcher=torchrun(2), **settings) as launch:
        launch.wait_for_step(6)
        sockets = psutil.Process(launch.processes[0].pid).net_connections()
        assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}
        launch.kill()
        assert "world size 2," in launch.output
    before, saved = metrics(tmp_path), saved_steps(tmp_path)[-1]

    with Launch("ddp", 2, **settings | {"save_every": 0}) as launch:
        launch.wait_for_step(len(before) + 2)
        launch.processes[1].send_signal(signal.SIGTERM)  # Only one rank hears of it, and not the one that saves.
        output = launch.finish(143)
    stopped = len(metrics(tmp_path))
    assert "world size 2," in output
    assert f"Resuming after step {saved}\n" in output
    assert saved_steps(tmp_path)[-1] == stopped
    assert column(metrics(tmp_path))[: len(before)] == pytest.approx(column(before), abs=1e-6)
    assert not (tmp_path / "final").exists()

    lines = train("ddp", 1, **settings | {"steps": stopped + 4, "micro_batch_size": 8})
    assert f"Resuming after step {stopped}\n" in (tmp_path / "train.log").read_text()
    assert_same(lines, reference(tiny["model"], tiny["data"], **ENDLESS | {"steps": stopped + 4}))


def test_a_copy_of_the_script_trains_and_resumes_with_the_manuals_other_optimizer(tiny, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/training.md").read_text()
    old, new = re.search(r"^-(.*optimizer = .*)\n\+(.*)$", manual, re.MULTILINE).groups()
    script = Path(ddp.__file__).read_text()
    assert script.count(old.strip()) == 1
    copy = tmp_path / "my_trainer.py"
    copy.write_text(script.replace(old.strip(), new.strip()))

    settings = tiny | {"module": str(copy), "out": tmp_path / "run"}
    train("ddp", **settings, max_time="0s")
    lines = train("ddp", 2, **settings)
    sgd = functools.partial(torch.optim.SGD, momentum=0.9)
    assert_same(lines, reference_stages(tiny["model"], (tiny["data"], {}), optimizer_class=sgd)[0], 1e-4)


def test_ranks_that_cannot_reach_each_other_are_told_of_the_network_interface(tiny, tmp_path):
    with Launch("ddp", 2, **tiny, out=tmp_path / "run", env={"GLOO_SOCKET_IFNAME": "absent0"}) as launch:
        output = launch.finish(1)
    assert "set GLOO_SOCKET_IFNAME" in output
    assert "Traceback" not in output
