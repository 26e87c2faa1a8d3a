"""What follows from the kind of device, and the process group of a caller."""

import pytest
import torch
import torch.distributed as dist

from datakit.trainers import ranks
from tests.trainers.support import train_here


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA L40S", 362),
        ("TPU v5 lite x 8", 197),
        ("TPU v5 x 8", 459),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_peak_is_known_only_for_the_very_device(name, tflops):
    assert ranks.peak_flops(name) == (tflops and tflops * 1e12)


@pytest.mark.parametrize(
    ("capability", "precision"),
    [((6, 1), "fp32"), ((7, 0), "fp16"), ((7, 5), "fp16"), ((8, 0), "bf16"), ((12, 0), "bf16")],
)
def test_a_gpu_gets_the_precision_that_it_is_fast_in(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert ranks.best_precision(torch.device("cuda")) == precision


def test_a_new_run_takes_the_precision_of_its_device_and_keeps_it_on_another(tiny, tmp_path, monkeypatch):
    train_here(**tiny, out=tmp_path / "cpu", precision=None, steps=1)
    monkeypatch.setattr(ranks, "best_precision", lambda _: "bf16")
    train_here(**tiny, out=tmp_path / "cpu", precision=None, steps=2)
    train_here(data=tiny["data"], from_checkpoint=tmp_path / "cpu", out=tmp_path / "next", precision=None, steps=1)
    train_here(**tiny, out=tmp_path / "gpu", precision=None, steps=1)
    counts = [(tmp_path / name / "train.log").read_text().count("size 1, fp32") for name in ("cpu", "next", "gpu")]
    assert counts == [2, 1, 0]


def test_a_run_ends_the_process_group_that_it_started_and_no_other(tiny, tmp_path):
    train_here(**tiny, out=tmp_path / "own", steps=1, fsdp=True)
    assert not dist.is_initialized()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        train_here(**tiny, out=tmp_path / "shared", steps=1, fsdp=True)
        assert dist.is_initialized()
    finally:
        dist.destroy_process_group()
