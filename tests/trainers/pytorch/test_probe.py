"""What the probe makes of real architectures, and that a step then equals running each example alone."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from datakit.trainers.pytorch.ddp import DdpBackend
from datakit.trainers.pytorch.micro_batches import Layout, MicroBatch
from datakit.trainers.pytorch.probe import probe
from datakit.trainers.pytorch.summed_loss import SummedLoss
from tests.trainers.pytorch.plain import MIXTURE, SLIDING, STEADY, load, make, plain_loop, with_peft
from tests.trainers.support import assert_same, make_data, metrics, train_here, train_with

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("architecture", "changes", "layout", "fuses_head"),
    [
        ("gemma2", {}, Layout.FLAT, True),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 4}, Layout.FLAT, True),
        ("granite", {"intermediate_size": 64, "logits_scaling": 0.5}, Layout.FLAT, False),
        ("gpt_oss", MIXTURE | SLIDING, Layout.ROWS, True),  # It has attention sinks.
        ("phimoe", MIXTURE | {"sliding_window": 12, "router_jitter_noise": 0.0}, Layout.ROWS, True),
        ("lfm2", {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]}, Layout.ALONE, True),
    ],
)
def test_a_model_runs_in_the_fastest_way_that_is_right(tiny, tmp_path, architecture, changes, layout, fuses_head):
    found = []

    class Watched(DdpBackend):
        def build(self, blueprint):
            super().build(blueprint)
            found.append((self.summed_loss.layout, self.summed_loss.fuses_head))

    model = make(tmp_path / "model", architecture, **changes)
    train_with(Watched, data=tiny["data"], model=model, out=tmp_path, micro_batch_size=3, **STEADY)
    plain = load(model)
    assert_same(metrics(tmp_path), plain_loop(plain, (tiny["data"], 4)), 1e-4)
    assert found == [(layout, fuses_head)]


@pytest.mark.parametrize(("architecture", "changes"), [("llama", {}), ("granite", {"logits_scaling": 0.5})])
def test_mere_padding_has_no_loss_and_gives_every_weight_a_gradient(tmp_path, architecture, changes):
    """Otherwise the other ranks would wait for this one's gradients."""
    loss = SummedLoss(load(make(tmp_path, architecture, intermediate_size=8, **changes)))
    device = torch.device("cpu")
    probe(loss, device, choose_attention=True, may_fuse=True, half=False)
    zeros = np.zeros((2, 32), int)
    rows = {"input_ids": zeros, "position_ids": zeros, "segment_ids": zeros, "labels": zeros - 100}
    value = loss(MicroBatch(rows, loss.layout, device))
    value.backward()
    assert value == 0
    assert not any(parameter.grad.any() for parameter in loss.parameters())


@pytest.mark.parametrize(("architecture", "lora_rank"), [("qwen3_moe", 0), ("gemma2", 4)])
def test_compiled_layers_work_with_a_router_lora_and_sharding(tiny, tmp_path, architecture, lora_rank):
    """Traced by the real compiler, without the minute that generating C++ takes. `test_models` runs that too."""
    model = make(tmp_path / "model", architecture)
    settings = STEADY | {"compile": True, "fsdp": True, "lora_rank": lora_rank, "eval_split": "none"}
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="eager"):
        lines = train_here(data=tiny["data"], model=model, out=tmp_path, **settings)
    plain = with_peft(load(model)) if lora_rank else load(model)
    assert_same(lines, plain_loop(plain, (tiny["data"], 4)), 1e-4)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_step_waits_for_the_device_only_to_read_its_loss_and_norm(tiny, tmp_path, lora_rank):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            calls.append((operator, bool(tags & set(operator.tags))))
            return operator(*arguments, **options or {})

    class Watched(DdpBackend):
        def train_step(self, *arguments):
            with Recorder():
                return super().train_step(*arguments)

    data = make_data(tmp_path / "data", added=["<a>"])
    train_with(Watched, data=data, model=tiny["model"], out=tmp_path, steps=1, lora_rank=lora_rank)
    assert [operator for operator, waits in calls if waits] == [torch.ops.aten._local_scalar_dense.default] * 2
    assert [waits for _, waits in calls[-2:]] == [True, True]
