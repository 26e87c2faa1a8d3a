"""How an export is served: the commands for llama.cpp and Ollama, and the settings for editors."""

import functools
import json
import os
import shlex
from collections.abc import Callable

import yaml

from datakit import storage
from datakit.examples.editor.requests import prompt_template
from datakit.examples.formats import FORMATS
from datakit.exporting.gguf.model import ServedModel, trained_model
from datakit.exporting.settings import CHECKOUT_VARIABLE

Template = Callable[[str, str], str]  # From a client's marks for the prefix and the suffix.

NAME = "datakit"  # Of the model, in servers and editors.
PORT = 8012  # llama.vim's default.
MODEL_FILE = "ggml/model-00001-of-00001.gguf"  # Tabby looks nowhere else.
MODELFILE = "Modelfile"

_LONGEST_CONTEXT = 8192
_LONGEST_BATCH = 2048
_LONGEST_ANSWER = 256
_ANSWERS_IN_CONTEXT = 16

_SERVER = f"http://127.0.0.1:{PORT}"
# Five snippets of ten lines, as with --context related. llama.vim cuts chunks of half its setting.
_VIM_CHUNKS = {"ring_n_chunks": 5, "ring_chunk_size": 20}
_MOST_BYTES_IN_TOKEN = 16  # On average over a prompt, even if it is mostly indentation.
# Zed takes no template, only the name of one of its own. These are its names for our formats.
_ZED_FORMATS = {
    "qwen": "qwen",
    "starcoder": "star_coder",
    "deepseek": "deepseek_coder",
    "codellama": "code_llama",
    "codestral": "codestral",
}


def next_commands(model: str, out: str) -> dict[str, str]:
    """By their labels, the commands that export a saved model to `out`, and then serve it."""
    export = ["datakit", "export", _as_operand(model), "--to", "gguf", "--out", _as_operand(out)]
    if not os.environ.get(CHECKOUT_VARIABLE):
        export += ["--llama-cpp", "CHECKOUT_OF_LLAMA_CPP"]
    return {"export": shlex.join(export)} | serving_commands(trained_model(model), out)


def serving_commands(model: ServedModel, out: str) -> dict[str, str]:
    """By the server's name. For an export at a URL, they are to be run in a copy of it."""
    folder = "." if storage.is_url(out) else _as_operand(out)
    commands = {"llama.cpp": _llama_server(model, os.path.join(folder, MODEL_FILE))}
    if model.format:
        commands["Ollama"] = ["ollama", "create", NAME, "--file", os.path.join(folder, MODELFILE)]
    return {server: shlex.join(words) for server, words in commands.items()}


def _llama_server(model: ServedModel, path: str) -> list[str]:
    words = ["llama-server", "--model", path, "--port", str(PORT)]
    if model.format is None:
        return words
    # /infill fits the prefix and the suffix into one batch. What stands before them gets the context less that batch
    # and two answers, so with the server's defaults a model of 2,048 positions would silently get none of it.
    context = min(model.context, _LONGEST_CONTEXT)
    batch = min(context // 2, _LONGEST_BATCH)
    words += ["--ctx-size", str(context), "--batch-size", str(batch), "--n-predict", str(_answer_tokens(model))]
    if model.format.has_three_sentinels and model.format.is_suffix_first:
        words.append("--spm-infill")
    return words


def _answer_tokens(model: ServedModel) -> int:
    return min(model.context // _ANSWERS_IN_CONTEXT, _LONGEST_ANSWER)


def _as_operand(path: str) -> str:
    return "./" + path if path.startswith("-") else path


def client_files(model: ServedModel) -> dict[str, str]:
    """By name, the files from which Ollama, Tabby, Continue, llama.vim and Zed learn how to prompt the model."""
    if model.format is None:
        return {}
    template = functools.partial(prompt_template, model.format, model.tokenizer.vocab, model.is_editor)
    tabby = {"prompt_template": template("{prefix}", "{suffix}")}
    files = {
        MODELFILE: _modelfile(template, model.stop_tokens),
        "tabby.json": json.dumps(tabby, indent=2, ensure_ascii=False) + "\n",
        "tabby-config.toml": _tabby_config(model),
        "continue.yaml": _continue_config(template, model.stop_tokens),
    }
    if model.format.has_three_sentinels:  # llama.vim speaks only to /infill.
        files["llama.vim"] = _vim_config(model)
    for name, zed_name in _ZED_FORMATS.items():
        if model.format.layout(model.format.psm, 1) == FORMATS[name].layout(FORMATS[name].psm, 1):
            files["zed.json"] = _zed_config(model, zed_name)
    return files


def _modelfile(template: Template, stop_tokens: list[str]) -> str:
    infill = template("{{ .Prompt }}", "{{ .Suffix }}")
    either = "{{ if .Suffix }}" + infill + "{{ else }}{{ .Prompt }}{{ end }}"
    lines = [f"FROM ./{MODEL_FILE}", f'TEMPLATE """{either}"""']
    lines += [f'PARAMETER stop "{token}"' for token in stop_tokens]
    lines.append("PARAMETER repeat_penalty 1")  # Code repeats its names, and Ollama's default punishes that.
    return "\n".join(lines) + "\n"


def _tabby_config(model: ServedModel) -> str:
    """By default Tabby keeps only the last 1,536 bytes of a prompt, which cuts off the first sentinel."""
    return f"[completion]\nmax_input_length = {_MOST_BYTES_IN_TOKEN * model.context}\n"


def _continue_config(template: Template, stop_tokens: list[str]) -> str:
    entry = {
        "name": NAME,
        "provider": "llama.cpp",
        "model": NAME,
        "apiBase": _SERVER,
        "roles": ["autocomplete"],
        "promptTemplates": {"autocomplete": template("{{{prefix}}}", "{{{suffix}}}")},
        "defaultCompletionOptions": {"stop": stop_tokens},
    }
    config = {"name": NAME, "version": "1.0.0", "schema": "v1", "models": [entry]}
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def _vim_config(model: ServedModel) -> str:
    settings: dict[str, str | int] = {"endpoint_fim": f"{_SERVER}/infill"}
    if model.is_editor:
        settings |= _VIM_CHUNKS
    return f"let g:llama_config = {json.dumps(settings)}\n"


def _zed_config(model: ServedModel, prompt_format: str) -> str:
    api = {
        "api_url": f"{_SERVER}/v1/completions",
        "model": NAME,
        "prompt_format": prompt_format,
        "max_output_tokens": _answer_tokens(model),
    }
    settings = {"edit_predictions": {"provider": "open_ai_compatible_api", "open_ai_compatible_api": api}}
    return json.dumps(settings, indent=2) + "\n"
