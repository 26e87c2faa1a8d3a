import pytest

from datakit.tokenization.control_tokens import middle_ends, turn_ends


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
