"""What is saved beside the weights: a tokenizer that reloads, and the tokens that end an answer."""

import json

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer, GenerationConfig

import datakit
from datakit import DatakitError, storage
from tests.inspecting.support import python_files, write_files, write_tokenizer
from tests.trainers.support import make_model, train_here

FILES = python_files(6)
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHATML += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def make_infill(folder, sentencepiece=False, format="codegen"):
    special = ["<|im_start|>", "<|im_end|>"]
    tokenizer = write_tokenizer(folder / "tokenizer", FILES.values(), 400, sentencepiece, special)
    source = write_files(folder / "source", FILES)
    datakit.infill(source, tokenizer=tokenizer, format=format, seq_len=64, pack=True, out=folder / "data", workers=1)
    return folder / "data"


def train_new(architecture, data, folder):
    model = make_model(folder / "model", architecture, intermediate_size=64, num_key_value_heads=2)
    train_here(data=data, model=model, from_scratch=True, steps=1, out=folder / "run")
    return folder / "run/final"


@pytest.mark.parametrize(("architecture", "sentencepiece"), [("qwen2", False), ("qwen2", True), ("llama", False)])
def test_autotokenizer_gives_the_ids_of_the_data(tmp_path, architecture, sentencepiece):
    data = make_infill(tmp_path, sentencepiece)
    (data / "tokenizer/tokenizer.model").write_bytes(b"kept as it is")
    final = train_new(architecture, data, tmp_path)
    reference = Tokenizer.from_file(str(data / "tokenizer/tokenizer.json"))
    for trust in None, False, True:
        reloaded = AutoTokenizer.from_pretrained(final, trust_remote_code=trust)
        for text in FILES.values():
            assert reloaded(text + "<eom>")["input_ids"] == reference.encode(text + "<eom>").ids
    assert (final / "tokenizer.model").read_bytes() == b"kept as it is"
    assert bool(list(final.glob("*.py"))) == (architecture == "qwen2")


def test_a_tokenizer_that_cannot_reload_is_refused_before_training(tmp_path):
    data = make_infill(tmp_path)
    path = data / "tokenizer/tokenizer_config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "LlamaTokenizer", "unk_token": "<u>"})
    )
    with pytest.raises(DatakitError, match=r"tokenizer_config\.json: is damaged or was changed"):
        train_new("llama", data, tmp_path)
    manifest = storage.read_json(str(data / "manifest.json"))
    manifest["side_files"]["tokenizer/tokenizer_config.json"] = storage.checksum(str(path))
    storage.write_json(str(data / "manifest.json"), manifest)
    with pytest.raises(DatakitError, match="would not read text as"):
        train_new("llama", data, tmp_path)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("format", "stops", "recorded"),
    [("codegen", ["<eom>"], True), ("codellama", ["▁<EOT>"], False), ("qwen", [], True)],
)
def test_generation_stops_where_middles_and_turns_of_a_mix_end(tmp_path, format, stops, recorded):
    code = make_infill(tmp_path, format=format)
    (tmp_path / "chats.jsonl").write_text(json.dumps({"prompt": "a", "completion": "b"}))
    options = {"chat": True, "chat_template": CHATML, "seq_len": 64, "pack": True, "workers": 1}
    datakit.tokenize(tmp_path / "chats.jsonl", tokenizer=tmp_path / "tokenizer", out=tmp_path / "chats", **options)
    if not recorded:  # As in the earliest outputs.
        manifest = storage.read_json(str(tmp_path / "chats/manifest.json"))
        manifest["counts"].pop("stop_tokens", None)
        storage.write_json(str(tmp_path / "chats/manifest.json"), manifest)
    final = train_new("llama", [code, tmp_path / "chats"], tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(final)
    stop_ids = GenerationConfig.from_pretrained(final).eos_token_id
    assert tokenizer.convert_ids_to_tokens(stop_ids) == ["<|endoftext|>", *stops, "<|im_end|>"]
    assert tokenizer.chat_template == CHATML


def test_a_pretrained_model_keeps_its_generation_settings(tiny, tmp_path):
    model = make_model(tmp_path / "model")
    GenerationConfig(eos_token_id=[7, 8], max_new_tokens=17).save_pretrained(model)
    train_here(data=tiny["data"], model=model, out=tmp_path / "first", steps=1)
    train_here(data=tiny["data"], from_checkpoint=tmp_path / "first", out=tmp_path / "next", steps=1)
    for run in "first", "next":
        saved = GenerationConfig.from_pretrained(tmp_path / run / "final")
        assert (saved.eos_token_id, saved.max_new_tokens) == ([7, 8, 0], 17)
