"""A training step on a device that is not the CPU, as far as that can be had without a GPU.

Fake tensors on the meta device have no values. An operation that mixes one with a CPU tensor fails, as it would on a
GPU, and so does reading a value, which on a GPU would make the step wait.
"""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from datakit import Loader
from datakit.trainers import attention, loss, model
from datakit.trainers.lora import add_lora
from datakit.trainers.plan import ModelPlan, load_config
from tests.trainers.plain import make

DEVICE = torch.device("meta")


def take_step(folder, data, architecture, lora_rank):
    plan = ModelPlan(make(folder, architecture), load_config(str(folder)), 96, 32, sentinel_ids=[0, 5])
    network = model.load_model(plan, seed=0, attention=attention.NAME)
    if lora_rank:
        add_lora(network, plan, lora_rank, 8, seed=0)
    packed_loss = loss.PackedLoss(network.to(DEVICE), DEVICE).train()
    packed_loss.packing = loss.Packing.JOINED
    packed_loss.own_attention = True
    packed_loss.fuses_head = True
    optimizer = torch.optim.AdamW(model.parameter_groups(network, 0.1))
    batch = Loader(data, global_batch_size=3).batch(0)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for part in packed_loss.micro_batches(batch, 2):
            packed_loss(part).backward()
        norm = model.clip_gradient(network, 1.0)
    return norm, optimizer


@pytest.fixture(autouse=True)
def without_autocast(monkeypatch):
    """The meta device has none."""
    autocast = torch.autocast
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: autocast("cpu", enabled=False))


@pytest.mark.parametrize(("architecture", "lora_rank"), [("llama", 0), ("gemma2", 4)])
def test_a_step_leaves_no_tensor_on_the_cpu_and_reads_no_value(tiny, tmp_path, architecture, lora_rank):
    norm, optimizer = take_step(tmp_path, tiny["data"], architecture, lora_rank)
    gradients = [parameter.grad for group in optimizer.param_groups for parameter in group["params"]]
    assert {tensor.device for tensor in [norm, *gradients]} == {DEVICE}


def test_a_tensor_that_is_left_on_the_cpu_is_caught(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(loss, "to_device", lambda array, _device: torch.from_numpy(array))
    with pytest.raises(RuntimeError, match="same device"):
        take_step(tmp_path, tiny["data"], "llama", 0)
