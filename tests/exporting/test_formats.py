"""Each export, read by the library that it is for."""

import html
import shutil
import warnings

import datasets
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import DatasetCard

import datakit
from tests import tokenizers as small
from tests.cleaning.support import code, contents, kept, snapshot
from tests.exporting.support import SEQ_LEN, known_output
from tests.outputs import jsonl, rows

with warnings.catch_warnings(action="ignore"):  # About the GPU libraries that it does without.
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder


@pytest.mark.parametrize(("kind", "vocab_size"), [("packed", 1000), ("examples", 65_536), ("packed", 100_000)])
def test_megatron_reads_every_token_and_would_write_the_same_bytes(tmp_path, kind, vocab_size):
    folder, splits = known_output(tmp_path / "in", kind, vocab_size=vocab_size)
    done = datakit.export(folder, to="megatron", out=tmp_path / "out")
    for split, packed in splits.items():
        expected = [ids for row in packed for ids, _ in row]
        dataset = IndexedDataset(str(tmp_path / "out" / split))
        assert [dataset[i].tolist() for i in range(len(dataset))] == expected
        # The lengths cover the whole file, end-of-text tokens too (NVIDIA/Megatron-LM 431).
        tokens = (tmp_path / f"out/{split}.bin").stat().st_size / dataset[0].itemsize
        assert dataset.sequence_lengths.sum() == tokens == done["splits"][split]["tokens"] == sum(map(len, expected))

        builder = IndexedDatasetBuilder(str(tmp_path / "own.bin"), np.uint16 if vocab_size <= 65_536 else np.int32)
        for ids in expected:
            builder.add_document(ids, [len(ids)])
        builder.finalize(str(tmp_path / "own.idx"))
        for ending in ("bin", "idx"):
            assert (tmp_path / f"out/{split}.{ending}").read_bytes() == (tmp_path / f"own.{ending}").read_bytes()
    assert (tmp_path / "out/tokenizer/tokenizer.json").read_text() == '{"copied": "as it is"}'


@pytest.mark.parametrize(
    ("to", "kind", "labels", "message"),
    [
        ("megatron", "examples", True, "has labels"),
        ("megatron", "packed", True, "has labels"),
        ("padded", "packed", False, "attend to each other"),
        ("padded", "packed", True, "attend to each other"),
    ],
)
def test_a_format_that_would_train_something_else_is_refused(tmp_path, to, kind, labels, message):
    folder, _ = known_output(tmp_path / "in", kind, labels)
    with pytest.raises(datakit.DatakitError, match=f"{message}.*datakit.PackedDataset"):
        datakit.export(folder, to=to, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("labels", "vocab_size"), [(False, 65_536), (True, 100_000)])
def test_padded_rows(tmp_path, labels, vocab_size):
    folder, splits = known_output(tmp_path / "in", "examples", labels, vocab_size)
    datakit.export(folder, to="padded", out=tmp_path / "out")
    loaded = datasets.load_from_disk(str(tmp_path / "out"))
    assert list(loaded) == list(splits)
    for split, packed in splits.items():
        for found, row in zip(loaded[split], packed, strict=True):
            spare = SEQ_LEN - sum(len(ids) for ids, _ in row)
            assert found == {
                "input_ids": [id for ids, _ in row for id in ids] + [0] * spare,
                "attention_mask": [1] * (SEQ_LEN - spare) + [0] * spare,
                "labels": [label for _, wanted in row for label in (-100, *wanted[1:])] + [-100] * spare,
                "position_ids": [i for ids, _ in row for i in range(len(ids))] + list(range(spare)),
            }
        assert loaded[split]._fingerprint != datasets.load_from_disk(str(folder / split))._fingerprint


def tiny_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=1000, initializer_range=0.2, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.slow
def test_trainer_trains_on_padded_with_the_default_collator(tmp_path):
    folder, splits = known_output(tmp_path / "in")
    datakit.export(folder, to="padded", out=tmp_path / "out")
    dataset = datasets.load_from_disk(str(tmp_path / "out/train"))
    model, examples = tiny_model(), [torch.tensor([ids]) for row in splits["train"] for ids, _ in row]
    with torch.no_grad():
        alone = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in examples)
    alone /= sum(ids.numel() - 1 for ids in examples)

    def losses(dataset, steps):
        settings = {"per_device_train_batch_size": 40, "learning_rate": 0.02, "logging_steps": 1, "max_steps": steps}
        quiet = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(str(tmp_path / "run"), **settings, **quiet)
        trainer = transformers.Trainer(tiny_model(), arguments, train_dataset=dataset)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    found = losses(dataset, 12)
    assert found[-1] < 0.7 * found[0]
    assert found[0] == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize(("kind", "labels", "vocab_size"), [("examples", False, 65_536), ("packed", True, 100_000)])
def test_parquet_loads_by_its_card(tmp_path, kind, labels, vocab_size):
    folder, _ = known_output(tmp_path / "in", kind, labels, vocab_size)
    datakit.export(folder, to="parquet", out=tmp_path / "out")
    loaded = datasets.load_dataset(str(tmp_path / "out"), cache_dir=str(tmp_path / "cache"))
    assert {name: split.to_list() for name, split in loaded.items()} == {
        "train": rows(folder),
        "held_out": rows(folder, "held-out"),
    }
    card = DatasetCard.load(tmp_path / "out/README.md")
    assert "| `train` | 40 |" in card.text
    assert all(f"| `{column}` |" in card.text for column in loaded["train"].column_names)


def test_the_other_columns_of_cleaned_documents_are_exported_and_named_as_text(tmp_path):
    odd = "a|b <i>`"
    first = jsonl(tmp_path / "a.jsonl", [{"content": code(0), "origin": "mit", odd: 1}])
    second = jsonl(tmp_path / "b.jsonl", [{"content": code(1), "meta": {"stars": 7}}])
    datakit.clean(first, second, task_bytes=1, out=tmp_path / "in", workers=1)
    datakit.export(tmp_path / "in", to="parquet", out=tmp_path / "out")
    loaded = datasets.load_dataset(str(tmp_path / "out"), cache_dir=str(tmp_path / "cache"))["train"]
    assert loaded.select_columns(["origin", odd, "meta"]).to_list() == [
        {"origin": "mit", odd: 1, "meta": None},
        {"origin": None, odd: None, "meta": {"stars": 7}},
    ]
    card = (tmp_path / "out/README.md").read_text()
    assert "| `meta` | as it was in the input |" in card
    assert "<i>" not in card
    assert f"| <code>{odd}</code> |" in html.unescape(card)


def test_cleaned_documents_go_to_the_hub_without_local_paths(tmp_path):
    source = jsonl(tmp_path / "a.jsonl", [code(0), code(0), code(1)])
    benchmark = jsonl(tmp_path / "secret.jsonl", [code(2)])
    datakit.clean(source, decontaminate=benchmark, out=tmp_path / "in", workers=1)
    datakit.export(tmp_path / "in", to="parquet", out=tmp_path / "out")
    loaded = datasets.load_dataset(str(tmp_path / "out"), cache_dir=str(tmp_path / "cache"))
    assert loaded["train"].to_list() == kept(tmp_path / "in")
    card = (tmp_path / "out/README.md").read_text()
    assert '"exact_duplicate": 1' in card
    assert '\n    decontaminated_against: "1 benchmark"\n' in card
    assert "secret" not in card
    assert str(tmp_path) not in card

    datakit.clean(tmp_path / "out", out=tmp_path / "again", workers=1)
    assert contents(tmp_path / "again") == [code(0), code(1)]


@pytest.mark.parametrize("tokenizer", ["secret", "secret/tokenizer", "./models/secret"])
def test_no_exported_file_names_a_local_tokenizer(tmp_path, monkeypatch, tokenizer):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(small.folder("gpt2"), tokenizer)
    datakit.infill(jsonl("a.jsonl", [code(0)]), tokenizer=tokenizer, pack=True, out="secret-data", workers=1)
    datakit.export("secret-data", to="parquet", out="out")
    files = snapshot(tmp_path / "out")
    assert b"vocab_size" in files["README.md"]
    assert [name for name, data in files.items() if b"secret" in data] == []
