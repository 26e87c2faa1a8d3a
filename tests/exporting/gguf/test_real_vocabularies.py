"""Tiny random models on the vocabularies of real code models go through `adapt`, the converter and llama-server.

The tokenizers are put together from the tokens and merges that llama.cpp ships for its own tests. The converter knows
a tokenizer by the ids that it gives for a test text, so it takes only one that was put together rightly.
"""

import json
from pathlib import Path

import pytest
import yaml
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

import datakit
from datakit.evaluation.scoring import open_models
from datakit.evaluation.settings import EvalSettings
from datakit.examples.editor.requests import Snippet
from tests.adapting.test_command import QUICK, write_repository
from tests.exporting.gguf.servers import CHECKOUT, LlamaServer
from tests.tokenizers import QWEN2
from tests.trainers.support import make_model

pytestmark = [pytest.mark.slow, pytest.mark.systems]


def read_vocabulary(name):
    """The tokens and the merges. gguf's own reader takes many seconds for them."""
    data = Path(CHECKOUT, "models", f"ggml-vocab-{name}.gguf").read_bytes()

    def number(start):
        return int.from_bytes(data[start : start + 8], "little")

    def texts(key):
        start = data.index(key) + len(key) + 8  # After the types of the value and of its items.
        place = start + 8
        for _ in range(number(start)):
            length = number(place)
            yield data[place + 8 : place + 8 + length].decode()
            place += 8 + length

    return list(texts(b"tokenizer.ggml.tokens")), [tuple(merge.split(" ")) for merge in texts(b"tokenizer.ggml.merges")]


def byte_level(name, size, splitters, use_regex=False):
    """The tokenizer of the first `size` tokens, and all tokens."""
    tokens, merges = read_vocabulary(name)
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens[:size])}, merges))
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splitters, last])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, tokens


def split(pattern):
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def add(tokenizer, tokens, special, normalized=False):
    tokenizer.add_tokens([AddedToken(token, special=special, normalized=normalized) for token in tokens])


def qwen():
    """Qwen2.5-Coder has Qwen2's vocabulary, and more control tokens. It does not mark those of infilling special."""
    tokenizer, tokens = byte_level("qwen2", 151_643, [split(QWEN2)])
    tokenizer.normalizer = normalizers.NFC()
    marks = [f"<|{name}_{end}|>" for name in ("object_ref", "box", "quad", "vision") for end in ("start", "end")]
    add(tokenizer, [*tokens[151_643:151_646], *marks, "<|vision_pad|>", "<|image_pad|>", "<|video_pad|>"], special=True)
    names = ("fim_prefix", "fim_middle", "fim_suffix", "fim_pad", "repo_name", "file_sep")
    add(tokenizer, ["<tool_call>", "</tool_call>", *(f"<|{name}|>" for name in names)], special=False)
    assert tokenizer.token_to_id("<|fim_prefix|>") == 151_659
    return tokenizer, {"eos_token": "<|endoftext|>"}


def deepseek():
    patterns = [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+"]
    splitters = [*map(split, patterns), pre_tokenizers.Digits(individual_digits=True)]
    tokenizer, tokens = byte_level("deepseek-coder", 32_000, splitters)
    add(tokenizer, tokens[32_000:32_013], special=False, normalized=True)
    add(tokenizer, tokens[32_013:32_015], special=True)
    add(tokenizer, tokens[32_015:32_022], special=False)
    return tokenizer, {"bos_token": tokens[32_013], "eos_token": tokens[32_014], "add_bos_token": True}


def starcoder():
    """StarCoder2's."""
    tokenizer, tokens = byte_level("starcoder", None, [pre_tokenizers.Digits(individual_digits=True)], use_regex=True)
    add(tokenizer, tokens[:38], special=True)
    return tokenizer, {"eos_token": "<|endoftext|>"}


# By our name for the format: the tokenizer, the architecture, Zed's name for the format, and what ends a middle.
FAMILIES = {
    "qwen": (qwen, "qwen2", "qwen", ["<|endoftext|>", "<|fim_pad|>", "<|file_sep|>"]),
    "deepseek": (deepseek, "llama", "deepseek_coder", ["<｜end▁of▁sentence｜>"]),
    "starcoder": (starcoder, "starcoder2", "star_coder", ["<|endoftext|>", "<file_sep>"]),
}


@pytest.mark.parametrize("format", FAMILIES)
def test_the_server_sends_the_prompts_that_were_scored_and_stops_at_each_end_token(format, tmp_path):
    make_tokenizer, architecture, zed_format, end_tokens = FAMILIES[format]
    tokenizer, config = make_tokenizer()
    base = tmp_path / "base"
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "intermediate_size": 64}
    sizes |= {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 2048, "tie_word_embeddings": True}
    make_model(base, architecture, eos_token_id=tokenizer.token_to_id(config["eos_token"]), **sizes)
    tokenizer.save(str(base / "tokenizer.json"))
    (base / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    write_repository(tmp_path / "repository", range(20))
    (tmp_path / "quick.toml").write_text(QUICK.replace("steps = 4", "steps = 1").replace("samples = 16", "samples = 4"))

    out = tmp_path / "adapted"
    report = datakit.adapt(tmp_path / "repository", model=base, out=out, config=tmp_path / "quick.toml")
    assert (report["base"]["format"], report["adapted"]["format"], report["serving_problems"]) == (format, format, [])
    served = tmp_path / "served"
    export = datakit.export(out / "final", to="gguf", out=served, llama_cpp=CHECKOUT)
    assert export["notes"] == []
    [entry] = yaml.safe_load((served / "continue.yaml").read_text())["models"]
    assert set(end_tokens) <= set(entry["defaultCompletionOptions"]["stop"])
    zed = json.loads((served / "zed.json").read_text())["edit_predictions"]["open_ai_compatible_api"]
    assert zed["prompt_format"] == zed_format

    both = open_models(out, EvalSettings(against=str(base)))
    snippet = Snippet("other.py", "def other(name):\n    return 12\n")
    with LlamaServer(tmp_path).start(export["commands"]["llama.cpp"]) as server:
        for number, line in enumerate((out / "predictions.jsonl").read_text().splitlines()):
            mask = json.loads(line)
            snippets = [snippet] * (number % 2)
            lines, line_break, typed = mask["prefix"].rpartition("\n")
            body = {"input_prefix": lines + line_break, "prompt": typed, "input_suffix": mask["suffix"]}
            body["input_extra"] = [{"filename": each.path, "text": each.text} for each in snippets]
            sent = server.prompt_ids("/infill", body)
            assert [model.prompting.prompt(mask["prefix"], mask["suffix"], snippets).ids for model in both] == [
                sent
            ] * 2
        for token in end_tokens:
            bias = {"n_predict": 5, "logit_bias": [[tokenizer.token_to_id(token), 1000]]}
            answer = server.ask("/infill", body | bias)
            assert (answer["stop_type"], answer["content"]) == ("eos", ""), token
        endpoint = zed["api_url"].partition(":8012")[2]
        assert server.ask(endpoint, {"model": zed["model"], "prompt": "a", "max_tokens": 1})["choices"]
