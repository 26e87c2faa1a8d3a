"""`eval` opens a run's checkpoint and its adapter as it opens the final model."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from datakit.evaluation.model import Model, Request
from tests.trainers.support import VOCAB, make_data, make_model, train_here

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("lora_rank", "tied"), [(None, False), (None, True), (2, False), (2, True)])
def test_all_that_a_run_saves_has_the_loss_of_its_final_model(tmp_path, lora_rank, tied):
    data = make_data(tmp_path / "data", added=["<a>", "<b>"])
    base = make_model(tmp_path / "model", tie_word_embeddings=tied)
    out = tmp_path / "run"
    train_here(data=data, model=base, out=out, steps=3, lora_rank=lora_rank, model_config="rms_norm_eps=0.1")
    prompt = [1, VOCAB, 2]
    middle = [3, VOCAB + 1, 4]
    final = AutoModelForCausalLM.from_pretrained(out / "final")
    expected = final(torch.tensor([prompt + middle]), labels=torch.tensor([[-100, -100, -100, *middle]])).loss.item()

    names = ["final", "checkpoints/step-00000003"]
    if lora_rank:
        names.append("adapter")
    for name in names:
        model = Model(str(out / name))
        assert (model.vocab_size, model.folder) == (VOCAB + 2, str(out / name))
        assert (out / name / "tokenizer.json").exists()
        with model.loaded(None):
            assert model.loss(Request(prompt), middle) / len(middle) == pytest.approx(expected, abs=1e-4), name
