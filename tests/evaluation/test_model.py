"""Opening a model, and its answers and losses beside those of a plain loop."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from datakit.errors import DatakitError
from datakit.evaluation.model import Query, SavedModel
from tests.trainers.support import SEQ_LEN, VOCAB, make_data, make_model, train_here

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [12], [13, 14, 15], [16, 17, 18, 19]]


def plain_loss(model, prompt, middle):
    labels = torch.tensor([[-100] * len(prompt) + middle])
    return model(torch.tensor([prompt + middle]), labels=labels).loss.item() * len(middle)


def plain_answer(model, prompt, length):
    ids = list(prompt)
    for _ in range(length):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[len(prompt) :]


@pytest.mark.slow
@pytest.mark.parametrize(("lora_rank", "tied"), [(None, False), (None, True), (2, False), (2, True)])
def test_all_that_a_run_saves_has_the_loss_of_its_final_model(tmp_path, lora_rank, tied):
    data = make_data(tmp_path / "data", added=["<a>", "<b>"])
    base = make_model(tmp_path / "model", tie_word_embeddings=tied)
    out = tmp_path / "run"
    train_here(data=data, model=base, out=out, steps=3, lora_rank=lora_rank, model_config="rms_norm_eps=0.1")
    query = Query([1, VOCAB, 2], [3, VOCAB + 1, 4])
    expected = plain_loss(AutoModelForCausalLM.from_pretrained(out / "final"), query.prompt, query.middle)

    for name in ["final", "checkpoints/step-00000003", *(["adapter"] if lora_rank else [])]:
        saved = SavedModel(out / name)
        assert (saved.vocab_size, saved.tokenizer_folder, saved.trained_seq_len) == (
            VOCAB + 2,
            str(out / name),
            SEQ_LEN,
        )
        with saved.loaded() as model:
            assert model.complete([query], 1, set())[0].loss == pytest.approx(expected, abs=3e-4), name


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("mistral", {"sliding_window": 4, "intermediate_size": 64, "num_key_value_heads": 2}),
        ("bloom", {}),
        ("mamba", {}),
    ],
)
def test_a_batch_gives_the_answers_and_losses_of_a_plain_loop(tmp_path, architecture, changes):
    """The true middles are the model's own answer, a start of it with a wrong end, something else, and nothing."""
    plain = AutoModelForCausalLM.from_pretrained(make_model(tmp_path, architecture, **changes))
    answers = [plain_answer(plain, prompt, 8) for prompt in PROMPTS]
    middles = [answers[0][:7], [*answers[1][:3], 1, 2], [3, 4], []]
    end_id = answers[2][4]
    with SavedModel(tmp_path).loaded() as model:
        completions = model.complete(list(map(Query, PROMPTS, middles)), 8, {end_id})
    for prompt, middle, answer, completion in zip(PROMPTS, middles, answers, completions, strict=True):
        expected = (answer[: answer.index(end_id)], end_id) if end_id in answer else (answer, None)
        assert (completion.ids, completion.end_id) == expected
        assert completion.loss == pytest.approx(plain_loss(plain, prompt, middle) if middle else 0, abs=1e-3)


def test_a_right_answer_costs_one_pass_over_its_tokens_and_none_with_cudnn(tmp_path):
    plain = AutoModelForCausalLM.from_pretrained(make_model(tmp_path))
    *middle, end_id = plain_answer(plain, PROMPTS[0], 5)
    passes = []

    def note(_, inputs):
        passes.append((inputs[0].shape[1], torch.backends.cuda.cudnn_sdp_enabled()))

    with SavedModel(tmp_path).loaded() as model:
        model.module.register_forward_pre_hook(note)
        (completion,) = model.complete([Query(PROMPTS[0], middle)], 8, {end_id})
    assert (completion.ids, completion.end_id) == (middle, end_id)
    assert passes == [(len(PROMPTS[0]), False), (len(middle), False)]


def test_the_batch_is_halved_until_it_fits(tmp_path):
    queries = [Query(prompt, [1]) for prompt in PROMPTS]
    room = 4

    def allocate(_, inputs):
        if len(inputs[0]) > room:
            torch.empty(1 << 60, dtype=torch.uint8)

    with SavedModel(make_model(tmp_path)).loaded() as model:
        model.module.register_forward_pre_hook(allocate)
        whole = model.complete(queries, 4, set())
        room = 3
        assert [each.ids for each in model.complete(queries, 4, set())] == [each.ids for each in whole[:2]]
        assert model.batch_size == 2
        room = 0
        with pytest.raises(DatakitError, match=r"a single prompt.*Lower --seq-len"):
            model.complete(queries, 4, set())


def test_the_precision_is_the_devices_and_not_the_saved_one(tmp_path):
    AutoModelForCausalLM.from_pretrained(make_model(tmp_path / "a"), dtype=torch.float16).save_pretrained(
        tmp_path / "b"
    )
    for precision, dtype in ((None, torch.float32), ("bf16", torch.bfloat16)):
        with SavedModel(tmp_path / "b").loaded(precision) as model:
            assert model.module.dtype == dtype
