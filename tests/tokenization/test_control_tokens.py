import json

import pytest

from datakit.arrays.ragged import from_texts
from datakit.tokenization.control_tokens import middle_ends, turn_ends
from datakit.tokenization.encoder import Encoder
from datakit.tokenization.tokenizer import prepare
from tests import tokenizers as small


@pytest.mark.parametrize(
    ("vocab", "ends"),
    [
        (["<|fim_prefix|>", "<|fim_pad|>", "<|file_sep|>", "<|im_end|>", "</s>"], ["<|fim_pad|>", "<|file_sep|>"]),
        (["<|fim_prefix|>", "<|file_separator|>", "<end_of_turn>"], ["<|file_separator|>"]),
        (["<fim_prefix>", "<file_sep>", "<repo_name>"], ["<file_sep>"]),
    ],
)
def test_a_middle_ends_with_its_familys_tokens(vocab, ends):
    assert middle_ends(vocab) == ends


def test_a_token_that_one_family_writes_inside_a_turn_does_not_end_it():
    assert turn_ends(["<|end|>", "<|user|>"]) == ["<|end|>"]
    assert turn_ends(["<|end|>", "<|return|>", "<|call|>"]) == ["<|return|>", "<|call|>"]


@pytest.mark.parametrize("name", ["qwen2", "llama2"])
def test_a_control_token_that_is_not_marked_special_stays_text(name):
    controls = ["<|fim_pad|>", "<|file_separator|>", "<｜User｜>", "<|EOT|>", "<start_of_turn>", "<[fim-pad]>"]
    original = small.reference(small.folder(name))
    expected = original.encode(" ".join(controls), add_special_tokens=False).ids
    original.add_tokens(controls)
    encoder = Encoder(prepare(name, json.loads(original.to_str()), {})[0])
    assert encoder.encode(from_texts([" ".join(controls)])).values.tolist() == expected
