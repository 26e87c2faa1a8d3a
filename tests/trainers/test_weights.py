"""A new stage of `ddp` from a checkpoint whose data had other sentinels."""

import pytest
import torch

from tests.trainers.plain import STEADY, load, plain_loop, with_peft
from tests.trainers.support import VOCAB, assert_same, checkpoint_weights, make_data, train_here, validation_loss

CHECKPOINT = "checkpoints/step-00000004"
STILL = {"steps": 1, "lr": 0, "final_lr": 0}


def test_lora_goes_on_with_its_optimizer_on_other_data(tiny, tmp_path):
    first = make_data(tmp_path / "first", added=["<a>", "<b>"])
    second = make_data(tmp_path / "second", added=["<a>", "<b>"], seed=1)
    train_here(data=first, model=tiny["model"], out=tmp_path / "one", lora_rank=4, **STEADY)
    lines = train_here(data=second, from_checkpoint=tmp_path / "one" / CHECKPOINT, out=tmp_path / "two", **STEADY)
    plain = with_peft(load(tiny["model"]), [0, VOCAB, VOCAB + 1])
    assert_same(lines, plain_loop(plain, (first, 4), (second, 4)), 1e-4)
    assert lines[-1]["eval_loss"] == pytest.approx(validation_loss(tmp_path / "two/final", second), abs=1e-4)


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("added", [[], ["<a>", "<b>"]])
def test_nothing_learned_is_lost_when_sentinels_come_or_go(tiny, tmp_path, lora_rank, added):
    first = make_data(tmp_path / "first", added=["<a>"])
    second = make_data(tmp_path / "second", added=added)
    train_here(data=first, model=tiny["model"], out=tmp_path / "one", lora_rank=lora_rank, **STEADY)
    train_here(data=second, from_checkpoint=tmp_path / "one" / CHECKPOINT, out=tmp_path / "two", **STILL)
    before = load(tmp_path / "one/final").state_dict()
    after = load(tmp_path / "two/final").state_dict()
    assert len(after["lm_head.weight"]) == VOCAB + max(len(added), 1)
    torch.testing.assert_close({name: after[name][: len(weight)] for name, weight in before.items()}, before)
    torch.testing.assert_close(checkpoint_weights(tmp_path / "two/checkpoints/step-00000001"), after)
    if added and not lora_rank:
        torch.testing.assert_close(after["lm_head.weight"][-1], before["lm_head.weight"].mean(0))
