"""Each kernel against a dense mask. The CUDA kernels are stand-ins."""

from unittest import mock

import pytest
import torch
import torch.nn.attention.varlen
import transformers
from transformers import modeling_flash_attention_utils

from datakit.trainers import attention
from datakit.trainers.attention import AttentionOptions, ExampleBounds
from tests.trainers import stand_ins
from tests.trainers.plain import STEADY, load, make, plain_loop
from tests.trainers.support import assert_same, train_here

CPU = torch.device("cpu")
SHAPES = ((6, 8), (2, 8), (2, 8))


@pytest.fixture
def cuda_kernels(monkeypatch):
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", stand_ins.varlen_operator)


@pytest.mark.parametrize("window", [None, 1, 4, 500])
@pytest.mark.parametrize(
    ("kernel", "softcap"),
    [("by_example", None), ("by_example", 0.5), ("variable_length", None)],
)
def test_a_kernel_gives_the_results_and_gradients_of_a_dense_mask(cuda_kernels, kernel, softcap, window):
    torch.manual_seed(0)
    examples = ExampleBounds([7, 1, 30, 4], CPU)
    inputs = [torch.randn(42, *shape, requires_grad=True) for shape in SHAPES]
    got = getattr(attention, kernel)(*inputs, examples, AttentionOptions(0.7, window, softcap))
    reach = (window - 1 if window else -1, 0)
    wanted = stand_ins.dense_attention(*inputs, torch.tensor([0, 7, 8, 38, 42]), reach, 0.7, softcap)
    torch.testing.assert_close(got, wanted)
    gradients = [torch.autograd.grad(output.square().sum(), inputs) for output in (got, wanted)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("architecture", "uses_it"), [("gemma3_text", True), ("gemma2", False)])
def test_training_through_the_variable_length_kernel(monkeypatch, tiny, tmp_path, architecture, uses_it):
    """It has no soft cap, which Gemma 2 needs."""
    operator = mock.Mock(wraps=stand_ins.varlen_operator)
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", operator)
    monkeypatch.setattr(attention, "has_variable_length_kernel", lambda _: True)
    model = make(tmp_path / "model", architecture)
    lines = train_here(data=tiny["data"], model=model, out=tmp_path, activation_checkpointing=True, **STEADY)
    assert operator.called == uses_it
    assert "Attention runs over each example alone" in (tmp_path / "train.log").read_text()
    assert_same(lines, plain_loop(load(model), (tiny["data"], 4)), 1e-4)


def test_a_kernel_that_fails_gives_way_to_the_attention_of_transformers(monkeypatch, tiny, expected, tmp_path):
    """The real one fails here, as it might on some GPU."""
    monkeypatch.setattr(attention, "has_variable_length_kernel", lambda _: True)
    assert_same(train_here(**tiny, out=tmp_path), expected, 1e-4)
    assert "keeps its sdpa attention" in (tmp_path / "train.log").read_text()


def test_transformers_own_flash_attention_keeps_examples_apart_in_several_rows(monkeypatch, tiny, expected, tmp_path):
    functions = (stand_ins.flash_attn_func, stand_ins.flash_attn_varlen_func, None, None, None)
    monkeypatch.setattr(modeling_flash_attention_utils, "_lazy_imports", lambda *_, **__: functions)
    # Left to itself, transformers would look for the package, and then for a kernel on the hub.
    accept = "_check_and_adjust_attn_implementation"
    monkeypatch.setattr(transformers.PreTrainedModel, accept, lambda _, name, *__, **___: name)
    lines = train_here(**tiny, out=tmp_path, attention="flash_attention_2", micro_batch_size=4)
    assert_same(lines, expected, 1e-4)
    assert "each runs on its own" not in (tmp_path / "train.log").read_text()
