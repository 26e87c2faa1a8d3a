"""Tiny models are trained, exported and served. The servers must give them the ids of their training examples."""

import importlib.metadata
import itertools
import json
import shutil
import urllib.error
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import datakit
from datakit.exporting.gguf.converter import obstacles
from tests import tokenizers as small
from tests.examples.editor.support import STDLIB_JSON
from tests.exporting.gguf.servers import CHECKOUT, LlamaServer, Ollama
from tests.outputs import examples
from tests.trainers.support import train_here

pytestmark = [pytest.mark.slow, pytest.mark.systems]

SMOL = "HuggingFaceTB/SmolLM2-135M"
MISTRAL = importlib.metadata.distribution("mistral-common").locate_file("mistral_common/data/tokenizer.model.v1")
QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
STARCODER = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")
UNNAMED = "\n\n--- snippet ---\n\n"
TINY = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}


def gpt2_with(folder, *tokens):
    tokenizer = Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    tokenizer.add_special_tokens(list(tokens))
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


def two_families(folder):
    return gpt2_with(folder, *STARCODER, *QWEN, "<|repo_name|>", "<|file_sep|>")


def sentencepiece(folder):
    folder.mkdir()
    shutil.copy(MISTRAL, folder / "tokenizer.model")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    return str(folder)


# By name: the tokenizer, --format, the sentinels of the prefix, the suffix and the middle, and the stop token.
CASES = {
    "bpe-suffix-first": (lambda _: SMOL, None, QWEN, "<|endoftext|>"),
    "bpe-prefix-first": (two_families, "starcoder", STARCODER, "<|endoftext|>"),
    "sentencepiece-suffix-first": (
        sentencepiece,
        "seed-coder",
        ("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>"),
        "</s>",
    ),
    "sentencepiece-prefix-first": (sentencepiece, "codellama", ("▁<PRE>", "▁<SUF>", "▁<MID>"), "▁<EOT>"),
}


class Request(NamedTuple):
    ids: list  # Those of the example, up to its middle.
    lines: str
    line: str
    suffix: str
    chunks: list


class Served(NamedTuple):
    folder: Path
    export: dict
    tokenizer: Tokenizer
    requests: list
    sentinels: tuple
    stop: str


def train_and_export(folder, **flags):
    datakit.infill(STDLIB_JSON, lang="python", seq_len=512, out=folder / "data", workers=1, **flags)
    (folder / "tiny.json").write_text(json.dumps(TINY))
    sizes = {"steps": 1, "warmup_steps": 0, "global_batch_size": 1, "micro_batch_size": 1}
    train_here(data=folder / "data", model=folder / "tiny.json", from_scratch=True, out=folder / "run", **sizes)
    return datakit.export(folder / "run/final", to="gguf", out=folder / "it's served", llama_cpp=CHECKOUT)


def as_request(example, tokenizer, sentinels, space):
    """What the editor sent, read back from an example. `space` is what the server puts before each text."""
    prefix_id, suffix_id, middle_id = map(tokenizer.token_to_id, sentinels)
    ids = example["input_ids"][: example["input_ids"].index(middle_id) + 1]
    starts = sorted(ids.index(sentinel) for sentinel in (prefix_id, suffix_id, middle_id))
    texts = {ids[start]: tokenizer.decode(ids[start + 1 : stop]) for start, stop in itertools.pairwise(starts)}
    lines, line_break, line = texts[prefix_id].rpartition("\n")
    if line_break:
        line = line.removeprefix(space)

    before = space + tokenizer.decode(ids[: starts[0]], skip_special_tokens=False).removesuffix("<s>")
    if "<|file_sep|>" in before:
        named = [chunk.split("\n", 1) for chunk in before.split("<|file_sep|>")[1:-1]]
        chunks = [{"filename": name, "text": text} for name, text in named]
    else:
        chunks = [{"filename": "unsent.py", "text": text} for text in before.split(space + UNNAMED + space)[1:]]

    source = (STDLIB_JSON / example["source"]).read_text()
    assert lines + line_break + line in source and texts[suffix_id] in source
    return Request(ids, lines + line_break, line, texts[suffix_id], chunks)


@pytest.fixture(scope="module", params=CASES)
def served(request, tmp_path_factory):
    make_tokenizer, format, sentinels, stop = CASES[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    base = make_tokenizer(folder / "base")
    export = train_and_export(folder, preset="editor", context="related", tokenizer=base, format=format)
    assert export["notes"] == []
    tokenizer = small.reference(folder / "data/tokenizer")
    space = " " if make_tokenizer is sentencepiece else ""
    requests = [as_request(example, tokenizer, sentinels, space) for example in examples(folder / "data")]
    return Served(Path(export["out"]), export, tokenizer, requests, sentinels, stop)


def as_text(served):
    """The prefix, suffix and ids of examples without snippets. In a template, the prefix is tokenized in one piece."""
    prefix_id, suffix_id, middle_id = map(served.tokenizer.token_to_id, served.sentinels)
    found = []
    for request in served.requests:
        prefix = request.lines + request.line
        if prefix and request.suffix and not request.chunks:
            start = request.ids.index(prefix_id) + 1
            stop = next(i for i in range(start, len(request.ids)) if request.ids[i] in (suffix_id, middle_id))
            whole = served.tokenizer.encode(prefix, add_special_tokens=False).ids
            found.append((prefix, request.suffix, request.ids[:start] + whole + request.ids[stop:]))
    assert found
    return found


def test_llama_server_builds_the_ids_of_the_examples(served, tmp_path):
    assert {bool(request.chunks) for request in served.requests} == {False, True}
    with LlamaServer(tmp_path).start(served.export["commands"]["llama.cpp"]) as server:
        for request in served.requests:
            body = {"input_prefix": request.lines, "prompt": request.line, "input_suffix": request.suffix}
            assert server.prompt_ids("/infill", body | {"input_extra": request.chunks}) == request.ids

        stop = served.tokenizer.token_to_id(served.stop)
        answer = server.ask("/infill", body | {"n_predict": 5, "logit_bias": [[stop, 1000]]})
        assert (answer["stop_type"], answer["content"]) == ("eos", "")

        # Tabby and Continue fill in their templates, and send the text to this endpoint.
        tabby = json.loads((served.folder / "tabby.json").read_text())["prompt_template"]
        [entry] = yaml.safe_load((served.folder / "continue.yaml").read_text())["models"]
        assert entry["promptTemplates"]["autocomplete"] == tabby.format(prefix="{{{prefix}}}", suffix="{{{suffix}}}")
        for prefix, suffix, ids in as_text(served):
            assert server.prompt_ids("/completion", {"prompt": tabby.format(prefix=prefix, suffix=suffix)}) == ids


def test_the_card_has_the_prompt_that_is_served(served):
    card = (served.folder.parent / "run/final/README.md").read_text()
    template = json.loads((served.folder / "tabby.json").read_text())["prompt_template"]
    assert json.dumps(template, ensure_ascii=False) in card and f'"{served.stop}"' in card


def test_ollama_builds_the_ids_of_the_examples(served, tmp_path):
    bos = served.tokenizer.token_to_id("<s>")
    with Ollama(tmp_path).start() as server:
        server.run(served.export["commands"]["Ollama"])
        for prefix, suffix, ids in as_text(served):
            context, count = server.prompt_ids(prefix, suffix)
            expected = [number for number in ids if number != bos]
            assert (context[: len(expected)], count) == (expected, len(ids))


def test_infill_refuses_a_format_that_it_cannot_send_and_a_template_sends_it(tmp_path):
    """The default tokenizer also has StarCoder's sentinels, which the server would find by their spelling."""
    export = train_and_export(tmp_path)
    assert "cannot send the format codegen" in export["notes"][0] and "llama.vim" not in export["files"]
    template = json.loads(Path(export["out"], "tabby.json").read_text())["prompt_template"]
    with LlamaServer(tmp_path).start(export["commands"]["llama.cpp"]) as server:
        with pytest.raises(urllib.error.HTTPError, match="501"):
            server.ask("/infill", {"input_prefix": "a = ", "input_suffix": "\n"})
        ids = server.prompt_ids("/completion", {"prompt": template.format(prefix="def f(", suffix="):\n    pass\n")})
    assert ids == datakit.infill_prompt("def f(", "):\n    pass\n", tokenizer=tmp_path / "data")


def test_the_converter_is_asked_about_a_base_without_weights(tmp_path):
    base = shutil.copytree(small.folder("gpt2"), tmp_path / "base")
    (base / "config.json").write_text(json.dumps(TINY))
    [obstacle] = obstacles(str(base), llama_cpp=CHECKOUT)
    assert "llama.cpp does not know its tokenizer" in obstacle
    assert obstacles(SMOL, llama_cpp=CHECKOUT) == []
