"""`--middles`: several answers that share one context."""

import re

import pytest

import datakit
from tests import tokenizers as small
from tests.examples.editor.support import STDLIB_JSON, shop, write_files
from tests.examples.editor.test_examples import infill
from tests.inspecting.support import command, inspected
from tests.outputs import examples, shard_bytes

FLAGS = {"lang": "python", "filters": "none", "preset": "editor", "middles": 6}


def test_earlier_middles_end_their_lines_and_only_the_last_has_a_stop_token(tmp_path):
    out = tmp_path / "out"
    manifest = infill(STDLIB_JSON, out, **FLAGS, seq_len=512)
    tokenizer = small.reference(out / "tokenizer")
    layout = r"<\|fim_suffix\|>(.*)<\|fim_prefix\|>(.*)<\|endoftext\|>"
    counts = []
    for example in examples(out):
        ids = example["input_ids"]
        suffix, rest = re.fullmatch(layout, tokenizer.decode(ids, skip_special_tokens=False), re.DOTALL).groups()
        prefix, *earlier, last = rest.split("<|fim_middle|>")
        assert prefix + "".join(earlier) + last + suffix in (STDLIB_JSON / example["source"]).read_text()
        answers = [*(text.partition("\n")[0] for text in earlier), last]
        trained = [number for answer in answers for number in tokenizer.encode(answer).ids]
        assert [label for label in example["labels"] if label != -100] == [*trained, ids[-1]]
        assert all(text.strip() and "\n" in text for text in earlier)
        counts.append(len(answers))
    assert (min(counts), max(counts)) == (1, 6)
    assert 3 < sum(counts) / len(counts) < 5.5
    assert manifest["counts"]["examples"]["spans"] == sum(counts)


@pytest.mark.parametrize("name", ["gpt2", "llama3", "mistral"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_verify_and_inspect_read_them(tmp_path, name, line_end):
    files = {path: text.replace("\n", line_end) for path, text in shop(6).items()}
    out = tmp_path / "out"
    infill(write_files(tmp_path / "shop", files), out, name, **FLAGS, context="related")
    assert datakit.verify(out, source=True)["documents"] == 6
    shown = [row["examples"][0]["parts"] for row in inspected(out, "--samples", 99)["samples"]]
    assert max(sum(part["role"] == "middle" for part in parts) for parts in shown) == 6


def test_short_rows_keep_most_examples_and_workers_change_nothing(tmp_path):
    flags = FLAGS | {"seq_len": 128, "task_bytes": 10_000}
    plain = infill(STDLIB_JSON, tmp_path / "plain", **flags | {"middles": 1})
    one = infill(STDLIB_JSON, tmp_path / "one", **flags)
    infill(STDLIB_JSON, tmp_path / "two", **flags, workers=2)
    assert one["counts"]["examples"]["total"] >= 0.9 * plain["counts"]["examples"]["total"]
    assert shard_bytes(tmp_path / "one") == shard_bytes(tmp_path / "two")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"preset": None}, "is for editor examples"),
        ({"train_on": "all"}, "Add --train-on middle"),
        ({"format": "qwen"}, "already infills"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, flags, message):
    with pytest.raises(datakit.DatakitError, match=message):
        infill(STDLIB_JSON, tmp_path / "out", **FLAGS | flags)


def test_the_command_takes_a_flag_that_needs_its_preset(tmp_path):
    words = [
        "--preset",
        "editor",
        "--middles",
        3,
        "--context",
        "related",
        "--filters",
        "none",
        "--tokenizer",
        small.folder("gpt2"),
    ]
    assert "in a middle" in command("infill", STDLIB_JSON, "--lang", "python", *words, "--out", tmp_path / "out")
