import json
import os
import shutil
import socket

import pytest
from transformers import AutoTokenizer

import datakit
from datakit.tokenization.fetching import fetch
from datakit.tokenization.tokenizer import prepare
from tests import tokenizers as small
from tests.outputs import command, examples, jsonl


@pytest.fixture
def data(tmp_path):
    return jsonl(tmp_path / "data.jsonl", [small.CODE])


def test_remote_code_never_runs(data, tmp_path):
    folder = tmp_path / "remote"
    folder.mkdir()
    (folder / "tokenization.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"auto_map": {"AutoTokenizer": ["tokenization.Own", None]}})
    )
    with pytest.raises(datakit.DatakitError, match="remote code"):
        datakit.infill(data, out=tmp_path / "out", tokenizer=folder)
    shutil.copy(f"{small.folder('gpt2')}/tokenizer.json", folder)
    datakit.infill(data, out=tmp_path / "out", tokenizer=folder)
    assert len(AutoTokenizer.from_pretrained(tmp_path / "out/tokenizer")) > 900
    assert not (tmp_path / "ran").exists()


def test_a_folder_with_only_vocab_and_merges_is_converted(data, tmp_path):
    (folder := tmp_path / "old").mkdir()
    small.reference(small.folder("gpt2")).model.save(str(folder))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    for name, tokenizer in (("old-out", folder), ("new-out", small.folder("gpt2"))):
        datakit.tokenize(data, out=tmp_path / name, tokenizer=tokenizer)
    assert examples(tmp_path / "old-out") == examples(tmp_path / "new-out")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no such file"),
        ("{", "not a tokenizer's JSON"),
        ("{}", "has no model"),
        ('{"model": {"vocab": {"a": 0}, "type": "Odd"}}', "can load"),
        ('{"model": {"vocab": 3}}', "has no model"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_bad_tokenizer_is_named_and_nothing_is_written(content, message, data, tmp_path):
    if content:
        (tmp_path / "t.json").write_text(content)
    with pytest.raises(datakit.DatakitError, match=f"t.json.*{message}"):
        datakit.infill(data, out=tmp_path / "out", tokenizer=tmp_path / "t.json")
    assert not (tmp_path / "out").exists()


def test_no_network_is_one_clear_message(data, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": str(tmp_path / "empty")}
        result = command("infill", data, "--out", tmp_path / "out", env=os.environ | hub)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert "network" in result.stderr
    assert not (tmp_path / "out").exists()


def folder_with(tmp_path, name, files):
    """A small tokenizer with more in its JSON files."""
    folder = shutil.copytree(small.folder(name), tmp_path / "own")
    for file, values in files.items():
        before = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
        (folder / file).write_text(json.dumps(before | values))
    return str(folder)


CONFIG = "tokenizer_config.json"
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
NO_SPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never", "split": False}
WHOLE_FOLDERS = {
    "listed": (
        "gpt2",
        {CONFIG: GENERIC | {"added_tokens_decoder": {902: {"content": "<b>"}, 901: {"content": "<a>"}}}},
    ),
    "flags": ("qwen2", {CONFIG: GENERIC | {"added_tokens_decoder": {904: {"content": "<tool_call>", "lstrip": True}}}}),
    "added_tokens.json": ("gpt2", {CONFIG: GENERIC, "added_tokens.json": {"<b>": 902, "<a>": 901}}),
    "named": ("gpt2", {CONFIG: GENERIC | {"pad_token": "[PAD]", "eos_token": "<end>", "bos_token": "<go>"}}),
    "unnamed": ("gpt2", {CONFIG: GENERIC | {"additional_special_tokens": ["<y>", "<x>"], "pad_token": "[PAD]"}}),
    "map": ("gpt2", {CONFIG: GENERIC, "special_tokens_map.json": {"eos_token": {"content": "<end>"}}}),
    "space": ("gpt2", {CONFIG: {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}}),
    "no space": ("prefix-space", {CONFIG: {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": False}}),
    "space that counts for nothing": ("llama3", {CONFIG: GENERIC | {"add_prefix_space": True}}),
    "Llama without": ("llama2", {CONFIG: {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}}),
    "Llama with": (
        "mistral",
        {
            CONFIG: {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": True},
            "tokenizer.json": {"pre_tokenizer": NO_SPACE},
        },
    ),
}


@pytest.mark.parametrize("case", WHOLE_FOLDERS)
def test_a_tokenizer_is_what_transformers_makes_of_its_whole_folder(case, tmp_path):
    folder = folder_with(tmp_path, *WHOLE_FOLDERS[case])
    ours = prepare(folder, *fetch(folder))[0]
    theirs = AutoTokenizer.from_pretrained(folder)
    text = "return <a> self<b> <tool_call>"
    assert ours.reference.encode(text).ids == theirs(text)["input_ids"]
    assert ours.vocab == theirs.get_vocab()
    assert ours.eos_id == theirs.eos_token_id


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("gpt2", {"added_tokens_decoder": {950: {"content": "<a>"}}}, '"<a>" the id 950'),
        ("gpt2", {"added_tokens_decoder": {900: {"content": "<a>"}}}, '"<a>" the id 900'),
        ("gpt2", {"added_tokens_decoder": ["<a>"]}, "damaged"),
        ("digits", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, "add_prefix_space"),
    ],
)
def test_files_that_disagree_are_refused(name, config, message, tmp_path):
    with pytest.raises(datakit.DatakitError, match=message):
        fetch(folder_with(tmp_path, name, {CONFIG: config}))


def test_templates_in_files_of_their_own(tmp_path):
    folder = folder_with(tmp_path, "gpt2", {"chat_template.json": {"chat_template": "plain"}})
    assert fetch(folder)[1]["chat_template"] == "plain"
    (tmp_path / "own/additional_chat_templates").mkdir()
    (tmp_path / "own/additional_chat_templates/tool_use.jinja").write_text("tools")
    assert [each["template"] for each in fetch(folder)[1]["chat_template"]] == ["plain", "tools"]


def test_smollm2_keeps_the_step_for_digits_that_it_was_trained_with():
    """The model writes an empty line as one token before a digit. transformers 5 drops the step that does so."""
    tokenizer = prepare("", *fetch("HuggingFaceTB/SmolLM2-135M-Instruct"))[0]
    assert tokenizer.reference.encode(":\n\n1.").tokens == [":", "ĊĊ", "1", "."]
