"""PackedDataset and collate with real models and trainers. The reference is each example run alone."""

import itertools
import pickle
import random

import datasets
import fsspec
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
import trl
from torch.utils.data import DataLoader, Subset
from transformers import modeling_flash_attention_utils as flash

import datakit
from datakit import DatakitError
from tests import tokenizers as small
from tests.loading.support import write_output

VOCAB_SIZE = 100
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def known_rows(labels):
    """Rows of several lengths. One is full, and one has an example of a single token."""
    draw = random.Random(0)

    def example(length):
        ids = draw.choices(range(VOCAB_SIZE), k=length)
        return ids, [-100 if labels and 1 <= i <= length // 3 else id for i, id in enumerate(ids)]

    return [list(map(example, lengths)) for lengths in ([9, 6, 5], [4, 1, 7], [12], [3, 8], [2, 2, 2, 9])]


@pytest.fixture(scope="module", params=[False, True], ids=["text", "labels"])
def output(request, tmp_path_factory):
    rows = known_rows(request.param)
    options = {"labels": request.param, "vocab_size": VOCAB_SIZE, "shard_rows": 3, "batch_rows": 2}
    return write_output(tmp_path_factory.mktemp("data"), {"train": rows, "validation": rows[:2]}, 20, **options), rows


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = transformers.AutoTokenizer.from_pretrained(small.folder("gpt2"))
    tokenizer.pad_token_id = 0
    return tokenizer


def tiny_model(family="llama", attention="sdpa", **settings):
    torch.manual_seed(0)
    shared = {"vocab_size": VOCAB_SIZE, "initializer_range": 0.3, "num_key_value_heads": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **SIZES | shared | settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


@torch.no_grad()
def loss_alone(model, rows):
    losses = []
    for ids, labels in itertools.chain(*rows):
        logits = model(torch.tensor([ids])).logits[0, :-1]
        targets = torch.tensor(labels[1:], dtype=torch.int64)
        losses.append(F.cross_entropy(logits, targets, reduction="none")[targets != -100])
    return pytest.approx(torch.cat(losses).mean().item(), abs=1e-4)


def test_item_i_is_row_i(output):
    folder, rows = output
    dataset = datakit.PackedDataset(folder)
    assert (len(dataset), len(datakit.PackedDataset(folder, "validation"))) == (5, 2)
    for item, row in zip(dataset, rows, strict=True):
        assert item["input_ids"].tolist() == [id for ids, _ in row for id in ids]
        assert item["labels"].tolist() == [label for _, labels in row for label in (-100, *labels[1:])]
        assert item["position_ids"].tolist() == [i for ids, _ in row for i in range(len(ids))]
        assert item["seq_lengths"] == [len(ids) for ids, _ in row]
    with pytest.raises(IndexError):
        dataset[5]

    fsspec.filesystem("memory").put(folder, f"memory://{folder}", recursive=True)
    for same in pickle.loads(pickle.dumps(dataset)), datakit.PackedDataset(f"memory://{folder}"):
        np.testing.assert_equal(same[-1], dataset[4])
    np.testing.assert_equal(dataset.select([3, 1])[0], dataset[3])


def test_what_datasets_would_do_to_the_row_numbers_is_refused(output):
    dataset = datakit.PackedDataset(output[0])
    for name in "labels", "input_ids":
        with pytest.raises(DatakitError, match="cannot be changed"):
            dataset.map(lambda _, name=name: {name: [1]}, keep_in_memory=True)[0]
    other = datakit.PackedDataset(output[0], "validation")
    for changed in dataset.with_format("torch"), datasets.concatenate_datasets([dataset, other]):
        with pytest.raises(DatakitError, match="leave its format as it is"):
            datakit.collate([changed[0]])


@pytest.mark.parametrize(
    ("family", "attention", "settings"),
    [
        ("llama", "eager", {}),
        ("llama", "sdpa", {}),
        ("llama", "flex_attention", {}),
        ("gpt2", "sdpa", {}),
        ("gpt_neox", "sdpa", {}),
        ("gpt_bigcode", "sdpa", {}),
        ("mistral", "sdpa", {"sliding_window": 4}),
        ("qwen2", "sdpa", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore::DeprecationWarning")
def test_each_example_gets_its_own_loss(output, family, attention, settings):
    folder, rows = output
    batch = datakit.collate(list(datakit.PackedDataset(folder)))
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):  # Compiling flex attention takes a minute.
        loss = tiny_model(family, attention, **settings)(**batch).loss.item()
    assert loss == loss_alone(tiny_model(family, "eager", **settings), rows)


def test_flash_attention_is_told_the_boundaries(output, monkeypatch):
    """transformers' own code for FlashAttention runs. Only the GPU kernels, which it imports, are stand-ins."""

    def whole_rows(q, k, v, causal=False, softmax_scale=None):
        heads_first = (tensor.transpose(-2, -3) for tensor in (q, k, v))
        return F.scaled_dot_product_attention(*heads_first, is_causal=causal, scale=softmax_scale).transpose(-2, -3)

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=False, softmax_scale=None):
        assert cu_seqlens_q.dtype == torch.int32
        assert max_seqlen_q == max_seqlen_k == cu_seqlens_k.diff().max()
        parts = [slice(*edges) for edges in itertools.pairwise(cu_seqlens_q.tolist())]
        return torch.cat([whole_rows(q[part], k[part], v[part], causal, softmax_scale) for part in parts])

    monkeypatch.setattr(flash, "_loaded_implementation", None)
    monkeypatch.setattr(flash, "_lazy_imports", lambda *_, **__: (whole_rows, varlen, None, None, None))
    folder, rows = output
    model = tiny_model()
    expected = loss_alone(model, rows)
    model.config._attn_implementation = "flash_attention_2"
    assert model(**datakit.collate(list(datakit.PackedDataset(folder)))).loss.item() == expected


def test_collate_takes_a_loaders_batch_and_the_shards_own_rows(output):
    folder, rows = output
    model = tiny_model()
    (batch,) = datakit.Loader(folder, global_batch_size=6).evaluation()
    for items in batch, list(datasets.load_from_disk(folder)["train"]):
        assert model(**datakit.collate(items)).loss.item() == loss_alone(model, rows)


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([], "no rows"),
        ([{"input_ids": [1, 2, 3]}], "does not say where its examples start"),
        ([{"input_ids": [1, 2, 3], "seq_lengths": [2, 2]}], "3 tokens whose examples add up to 4"),
        ({"input_ids": [1, 2, 3], "seq_lengths": [3]}, "list of rows"),
    ],
)
def test_collate_refuses_rows_without_true_boundaries(items, message):
    with pytest.raises(DatakitError, match=message):
        datakit.collate(items)


def trainer_of(kind, tmp_path, dataset, settings=None, **options):
    """A trainer whose one step covers the whole dataset, and changes nothing."""
    shared = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "max_steps": 1, "learning_rate": 0}
    shared |= {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    config = trl.SFTConfig if kind is trl.SFTTrainer else transformers.TrainingArguments
    return kind(tiny_model(), config(str(tmp_path), **shared | (settings or {})), train_dataset=dataset, **options)


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: Subset(rows, range(5))], ids=["plain", "wrapped"])
def test_trainer_gives_each_examples_own_loss(output, tokenizer, tmp_path, wrap):
    folder, rows = output
    dataset = wrap(datakit.PackedDataset(folder))
    options = {"data_collator": datakit.collate, "processing_class": tokenizer}
    trainer = trainer_of(transformers.Trainer, tmp_path, dataset, {"use_cache": True}, **options)
    assert trainer.train().training_loss == loss_alone(tiny_model(), rows)
    validation = datakit.PackedDataset(folder, "validation")
    assert trainer.evaluate(validation)["eval_loss"] == loss_alone(tiny_model(), rows[:2])


@pytest.mark.parametrize("collator", [datakit.collate, None], ids=["ours", "forgotten"])
def test_trl_gives_each_examples_own_loss(output, tokenizer, tmp_path, collator):
    folder, rows = output
    dataset = datakit.PackedDataset(folder)
    options = {"data_collator": collator, "processing_class": tokenizer}
    with pytest.raises(ValueError, match="skip_prepare_dataset"):  # Preparing would cut the rows.
        trainer_of(trl.SFTTrainer, tmp_path, dataset, **options)
    settings = {"dataset_kwargs": {"skip_prepare_dataset": True}}
    trainer = trainer_of(trl.SFTTrainer, tmp_path, dataset, settings, **options)
    assert trainer.train().training_loss == loss_alone(tiny_model(), rows)


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: Subset(rows, range(5))], ids=["plain", "wrapped"])
def test_forgetting_the_collator_is_a_clear_error(output, tokenizer, tmp_path, wrap, batch_size):
    dataset = wrap(datakit.PackedDataset(output[0]))
    padding = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    settings = {"per_device_train_batch_size": batch_size}
    for options in {}, {"processing_class": tokenizer}, {"data_collator": padding}:
        with pytest.raises(DatakitError, match=r"data_collator=datakit\.collate"):
            trainer_of(transformers.Trainer, tmp_path, dataset, settings, **options).train()
    with pytest.raises(DatakitError, match=r"collate_fn=datakit\.collate"):
        next(iter(DataLoader(dataset, batch_size)))
