"""What is said before the converter runs, and when it fails. A short script stands in for it here."""

import json
import shlex
import shutil
import tomllib

import pytest

import datakit
from datakit.errors import DatakitError
from datakit.examples.formats import FORMATS, at_repo_level
from datakit.exporting.gguf.converter import obstacles
from datakit.exporting.gguf.model import serving_notes, trained_model
from datakit.exporting.gguf.serving import client_files, next_commands
from tests import tokenizers as small


@pytest.fixture(autouse=True)
def no_checkout(monkeypatch):
    monkeypatch.delenv("DATAKIT_LLAMA_CPP", raising=False)


def model(folder, *formats, tokenizer="digits", **config):
    shutil.copytree(small.folder(tokenizer), folder)
    words = small.reference(folder)
    words.add_special_tokens([sentinel for format in formats for sentinel in format.sentinels])
    words.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "max_position_embeddings": 2048, **config}))
    (folder / "model.safetensors").touch()
    if formats:
        (folder / "infill_formats.json").write_text(json.dumps([format.describe() for format in formats]))
    return str(folder)


def checkout(folder, script):
    (folder / "gguf-py").mkdir(parents=True)
    (folder / "gguf-py/gguf.py").write_text("class GGUFWriter:\n    write_header_to_file = None\n")
    (folder / "convert_hf_to_gguf.py").write_text(script)
    return folder


@pytest.mark.parametrize(
    ("base", "format", "words"),
    [
        ({"model_type": "codegen"}, None, "CodeGen's architecture"),
        ({"tokenizer": "llama2"}, None, "has no tokenizer.model"),
        ({"tokenizer": "wordpiece"}, None, "is not byte-level"),
        ({"tokenizer": "prefix-space"}, None, "adds a leading space"),
        ({}, "incoder", "cannot send the format incoder"),
    ],
)
def test_a_base_that_cannot_be_served_is_found_without_a_checkout(base, format, words, tmp_path):
    [obstacle] = obstacles(model(tmp_path / "base", **base), format)
    assert words in obstacle


def test_a_sentinel_never_becomes_template_code(tmp_path):
    base = model(tmp_path / "base")
    assert obstacles(base) == []
    (tmp_path / "own.toml").write_text('psm = ["{{ .System }}", "{prefix}", "<s>", "{suffix}", "<m>", "{middle}"]')
    [obstacle] = obstacles(base, str(tmp_path / "own.toml"))
    assert "templates would obey" in obstacle


def test_the_recorded_format_counts_and_not_the_vocabulary(tmp_path):
    folder = model(tmp_path / "a b; c", FORMATS["mellum"])
    commands = {label: shlex.split(command) for label, command in next_commands(folder, "-o $(x)").items()}
    assert commands["export"][:7] == ["datakit", "export", folder, "--to", "gguf", "--out", "./-o $(x)"]
    assert commands["Ollama"][-1] == "./-o $(x)/Modelfile"
    sizes = ["--ctx-size", "2048", "--batch-size", "1024", "--n-predict", "128"]
    assert commands["llama.cpp"][-7:] == [*sizes, "--spm-infill"]
    assert "--spm-infill" not in next_commands(model(tmp_path / "b", FORMATS["starcoder"]), "o")["llama.cpp"]


def test_tabby_keeps_whole_prompts_and_zed_gets_only_a_format_that_it_can_send(tmp_path):
    files = client_files(trained_model(model(tmp_path / "a", FORMATS["starcoder"])))
    assert tomllib.loads(files["tabby-config.toml"])["completion"]["max_input_length"] >= 8 * 2048
    assert json.loads(files["zed.json"])["edit_predictions"]["open_ai_compatible_api"]["prompt_format"] == "star_coder"
    assert "zed.json" not in client_files(trained_model(model(tmp_path / "b", FORMATS["mellum"])))


@pytest.mark.parametrize("context", ["none", "related"])
def test_llama_vim_sends_snippets_however_the_examples_were_made(tmp_path, context):
    folder = model(tmp_path / "model", FORMATS["qwen"])
    (tmp_path / "model/tokenizer_config.json").write_text(json.dumps({"infill_editor_context": context}))
    settings = json.loads(client_files(trained_model(folder))["llama.vim"].partition(" = ")[2])
    assert (settings["ring_n_chunks"], settings["ring_chunk_size"]) == (5, 20)


def test_of_several_formats_the_user_chooses(tmp_path):
    folder = model(tmp_path / "model", FORMATS["qwen"], FORMATS["starcoder"])
    with pytest.raises(DatakitError, match=r"several formats \(qwen, starcoder\)"):
        trained_model(folder)
    assert trained_model(folder, "qwen").format.name == "qwen"
    with pytest.raises(DatakitError, match="not trained in the format deepseek"):
        trained_model(folder, "deepseek")


def test_notes_tell_of_layouts_that_are_served_otherwise(tmp_path):
    assert serving_notes(trained_model(model(tmp_path / "qwen", at_repo_level(FORMATS["qwen"])))) == []
    [note] = serving_notes(trained_model(model(tmp_path / "starcoder", at_repo_level(FORMATS["starcoder"]))))
    assert "--repo-level" in note and "--preset editor" in note
    [note] = serving_notes(trained_model(model(tmp_path / "spaces", FORMATS["qwen"], tokenizer="llama2")))
    assert "a space before each text" in note
    [note] = serving_notes(trained_model(model(tmp_path / "plain", tokenizer="gpt2")))
    assert "no infill format" in note


def test_wrong_folders_are_named(tmp_path):
    (tmp_path / "run/adapter").mkdir(parents=True)
    final = model(tmp_path / "run/final")
    for folder, flags, words in [
        (tmp_path / "run", {}, f"Name {final}"),
        (tmp_path / "run/adapter", {}, f"Name {final}"),
        (tmp_path / "none", {}, "is not a model's folder"),
        (final, {}, "--llama-cpp or in DATAKIT_LLAMA_CPP"),
        (final, {"llama_cpp": tmp_path}, "has no convert_hf_to_gguf.py"),
    ]:
        with pytest.raises(DatakitError, match=words):
            datakit.export(folder, to="gguf", out=tmp_path / "out", **flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("import no_such_module", r"needs no_such_module.*\[gguf\]"),
        ("raise SystemExit('ERROR:hf-to-gguf:Model Odd is not supported')", "does not run the architecture Odd"),
        ("raise KeyError('rope')", r"failed \(KeyError: 'rope'\)"),
    ],
)
def test_a_failed_conversion_says_why_and_leaves_nothing(script, words, tmp_path, monkeypatch):
    monkeypatch.setenv("DATAKIT_LLAMA_CPP", str(checkout(tmp_path / "llama.cpp", script)))
    with pytest.raises(DatakitError, match=words):
        datakit.export(model(tmp_path / "model"), to="gguf", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_export_is_made_again_only_for_a_changed_model(tmp_path):
    script = "import os, sys\nopen(sys.argv[3], 'w').write(str(os.getpid()))"
    flags = {"to": "gguf", "out": tmp_path / "out", "llama_cpp": checkout(tmp_path / "llama.cpp", script)}
    folder = model(tmp_path / "model")
    file = tmp_path / "out" / datakit.export(folder, **flags)["files"][0]
    first = file.read_text()
    datakit.export(folder, **flags)
    assert file.read_text() == first
    (tmp_path / "model/model.safetensors").write_text("trained further")
    with pytest.raises(DatakitError, match="--overwrite"):
        datakit.export(folder, **flags)
    datakit.export(folder, **flags, overwrite=True)
    assert file.read_text() != first
