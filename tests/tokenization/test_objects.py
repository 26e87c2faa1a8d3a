import pytest
from huggingface_hub import constants
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import datakit
from datakit.errors import UsageError
from datakit.tokenization.cache import with_tokenizer_name
from tests import tokenizers as small
from tests.outputs import examples, jsonl


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))


def plain(folder):
    return Tokenizer.from_file(f"{folder}/tokenizer.json")


@pytest.mark.parametrize("load", [plain, AutoTokenizer.from_pretrained])
@pytest.mark.parametrize("name", ["llama3", "llama2"])
def test_an_object_gives_what_its_folder_gives(tmp_path, name, load):
    folder = small.folder(name)
    data = jsonl(tmp_path / "data.jsonl", [small.CODE])
    datakit.infill(data, out=tmp_path / "folder", tokenizer=folder, workers=1)
    datakit.infill(data, out=tmp_path / "object", workers=1, **with_tokenizer_name({"tokenizer": load(folder)}))
    assert examples(tmp_path / "object") == examples(tmp_path / "folder")
    prompt = datakit.infill_prompt("a = ", "\n", tokenizer=load(folder))
    assert prompt == datakit.infill_prompt("a = ", "\n", tokenizer=folder)


def test_a_changed_object_is_read_again():
    tokenizer = plain(small.folder("gpt2"))
    before = datakit.infill_prompt("zebra", "", tokenizer=tokenizer)
    tokenizer.add_tokens(["zebra"])
    assert datakit.infill_prompt("zebra", "", tokenizer=tokenizer)[0] == tokenizer.token_to_id("zebra") != before[0]


def test_another_object_is_refused():
    with pytest.raises(UsageError, match="tokenizer cannot be a dict"):
        datakit.infill_prompt("", "", tokenizer={})
