"""The control tokens of the known model families, and those with which their models end an answer.

A tokenizer's own files cannot be trusted for either. Qwen, CodeGemma, DeepSeek and Granite list some control tokens as
ordinary added tokens, and a config names only one end-of-text token, although a model may stop with several.

Tags that a model writes inside an answer, such as <think> and <tool_call>, are left out on purpose. Datasets spell them
out in their messages, and servers must be able to read them in a model's output.
"""

import re
from collections.abc import Container
from typing import NamedTuple


class Family(NamedTuple):
    """The sentinels of the infill formats are control tokens too. They are listed with the formats."""

    middle_ends: tuple[str, ...] = ()  # A base model may end an infilled middle with any of these.
    turn_ends: tuple[str, ...] = ()  # A chat model may end its turn with any of these.
    others: tuple[str, ...] = ()


FAMILIES = {
    "Qwen": Family(
        middle_ends=("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>"),
        turn_ends=("<|im_end|>",),
        others=("<|im_start|>",),
    ),
    "Gemma": Family(
        middle_ends=("<eos>", "<|file_separator|>"),
        turn_ends=("<end_of_turn>", "<turn|>"),
        others=("<bos>", "<pad>", "<start_of_turn>", "<|turn>"),
    ),
    "StarCoder": Family(
        middle_ends=("<|endoftext|>", "<file_sep>", "<fim_pad>"),
        others=("<filename>", "<reponame>", "<repo_name>", "<gh_stars>"),
    ),
    "Granite": Family(
        middle_ends=("<|end_of_text|>", "<|fim_pad|>"),
        others=("<|filename|>", "<|reponame|>", "<|start_of_role|>", "<|end_of_role|>"),
    ),
    "DeepSeek": Family(
        middle_ends=("<｜end▁of▁sentence｜>",),
        turn_ends=("<|EOT|>",),
        others=(
            "<pad>",
            "<|User|>",
            "<|Assistant|>",
            "<｜User｜>",
            "<｜Assistant｜>",
            "<｜System｜>",
            *(f"<｜{edge}▁of▁{part}｜>" for edge in ("begin", "end") for part in ("repo▁name", "file▁name", "file")),
        ),
    ),
    "Llama": Family(
        middle_ends=("<|end_of_text|>", "▁<EOT>"),
        turn_ends=("<|eot_id|>", "<|eom_id|>"),
        others=("<|start_header_id|>", "<|end_header_id|>"),
    ),
    "Phi": Family(turn_ends=("<|end|>",), others=("<|system|>", "<|user|>", "<|assistant|>", "<|im_sep|>")),
    "GLM": Family(others=("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>", "<|observation|>")),
}

_KNOWN = frozenset(token for family in FAMILIES.values() for tokens in family for token in tokens)
# For other families: a tag whose name has one of these words, such as <fim-pad>.
_USUAL_NAME = re.compile(r"(?i)<(.*[^a-z])?(fim|pad|bos|eos|eot)([^a-z].*)?>")


def is_control_token(text: str) -> bool:
    """Whether an added token is a control token, whatever its tokenizer says."""
    return text in _KNOWN or _USUAL_NAME.fullmatch(text) is not None


def middle_ends(vocab: Container[str]) -> list[str]:
    """The tokens of this vocabulary that end a middle. Callers add the config's end-of-text and the format's own."""
    tokens = dict.fromkeys(token for family in FAMILIES.values() for token in family.middle_ends)
    return [token for token in tokens if token in vocab]


def turn_ends(vocab: Container[str]) -> list[str]:
    """The tokens of this vocabulary that end a chat model's turn."""
    # gpt-oss writes <|end|> after its reasoning, in the middle of a turn, and stops with tokens of its own.
    if "<|return|>" in vocab and "<|call|>" in vocab:
        return ["<|return|>", "<|call|>"]
    tokens = dict.fromkeys(token for family in FAMILIES.values() for token in family.turn_ends)
    return [token for token in tokens if token in vocab]
