"""The control tokens of the known model families, and those with which their models end an answer.

A tokenizer's own files cannot be trusted for either. Qwen, CodeGemma, DeepSeek and Granite list some control tokens as
ordinary added tokens, and a config names only one end-of-text token, although a model may stop with several.

Tags that a model writes inside an answer, such as <think> and <tool_call>, are left out on purpose. Datasets spell them
out in their messages, and servers must be able to read them in a model's output.
"""

import re
from collections.abc import Container

# A base model may end an infilled middle with any of these.
_MIDDLE_ENDS = (
    *("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>"),  # Qwen
    *("<eos>", "<|file_separator|>"),  # Gemma
    *("<file_sep>", "<fim_pad>"),  # StarCoder
    "<|end_of_text|>",  # Granite and Llama 3
    "<｜end▁of▁sentence｜>",  # DeepSeek
    "▁<EOT>",  # Code Llama
)
# A chat model may end its turn with any of these.
_TURN_ENDS = (
    "<|im_end|>",  # Qwen
    *("<end_of_turn>", "<turn|>"),  # Gemma
    "<|EOT|>",  # DeepSeek
    *("<|eot_id|>", "<|eom_id|>"),  # Llama 3
    "<|end|>",  # Phi
)
# The sentinels of the infill formats are control tokens too. They are listed with the formats.
_KNOWN = {
    *_MIDDLE_ENDS,
    *_TURN_ENDS,
    *("<|im_start|>", "<start_of_turn>", "<|turn>"),  # Qwen and Gemma
    *("<filename>", "<reponame>", "<repo_name>", "<gh_stars>"),  # StarCoder
    *("<|filename|>", "<|reponame|>", "<|start_of_role|>", "<|end_of_role|>"),  # Granite
    *("<|User|>", "<|Assistant|>", "<｜User｜>", "<｜Assistant｜>", "<｜System｜>"),  # DeepSeek
    *(f"<｜{edge}▁of▁{part}｜>" for edge in ("begin", "end") for part in ("repo▁name", "file▁name", "file")),
    *("<|start_header_id|>", "<|end_header_id|>"),  # Llama 3
    *("<|system|>", "<|user|>", "<|assistant|>", "<|im_sep|>"),  # Phi
    *("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>", "<|observation|>"),  # GLM
}
# So is any tag whose name has one of these words, such as <pad> or <fim-pad>.
_USUAL_NAME = re.compile(r"(?i)<(.*[^a-z])?(fim|pad|bos|eos|eot)([^a-z].*)?>")


def is_control_token(text: str) -> bool:
    """Whether an added token is a control token, whatever its tokenizer says."""
    return text in _KNOWN or _USUAL_NAME.fullmatch(text) is not None


def middle_ends(vocab: Container[str]) -> list[str]:
    """The tokens of this vocabulary that end a middle. Callers add the config's end-of-text and the format's own."""
    return [token for token in _MIDDLE_ENDS if token in vocab]


def turn_ends(vocab: Container[str]) -> list[str]:
    """The tokens of this vocabulary that end a chat model's turn."""
    # gpt-oss writes <|end|> after its reasoning, in the middle of a turn, and stops with tokens of its own.
    if "<|return|>" in vocab and "<|call|>" in vocab:
        return ["<|return|>", "<|call|>"]
    return [token for token in _TURN_ENDS if token in vocab]
