import pytest
import torch

from datakit.trainers import head_loss
from datakit.trainers.head_loss import Head


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("tokens", "spread"), [(300, 1), (64, 1), (0, 1), (200, 100)])
def test_it_equals_a_linear_layer_and_cross_entropy(monkeypatch, autocast, softcap, frozen, tokens, spread):
    monkeypatch.setattr(head_loss, "_CPU_LOGITS", 1)  # Chunks of 64 tokens.
    torch.manual_seed(0)
    hidden = (torch.randn(tokens, 8) * spread).requires_grad_()
    targets = torch.randint(50, (tokens,))
    weight = torch.randn(50, 8, requires_grad=not frozen)
    rows = torch.randn(3, 8, requires_grad=True)
    head = Head(weight, softcap=softcap)
    if frozen:
        head = Head(weight, torch.tensor([0, 48, 49]), rows, softcap)
        weight = torch.cat([rows[:1], weight[1:48], rows[1:]])
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        ours = head_loss.head_loss(hidden, head, targets)
        logits = (hidden @ weight.T).float()
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    plain = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-4)
    gradients = (torch.autograd.grad(loss * 0.3, [hidden, rows if frozen else weight]) for loss in (ours, plain))
    for got, wanted in zip(*gradients, strict=True):
        assert (got - wanted).norm() <= (0.02 if autocast else 1e-4) * wanted.norm()


def test_a_frozen_head_costs_two_products_in_place_of_three():
    def products(weight):
        with torch.profiler.profile() as profile:
            head_loss.head_loss(torch.randn(5, 8, requires_grad=True), Head(weight), torch.arange(5)).backward()
        return sum(event.name in ("aten::mm", "aten::addmm_") for event in profile.events())

    assert products(torch.randn(50, 8)) == 2
    assert products(torch.randn(50, 8, requires_grad=True)) == 3
