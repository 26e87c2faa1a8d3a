"""Taking editor examples apart with the `tokenizers` library alone."""

import json
import random
import re
from pathlib import Path
from typing import NamedTuple

from tests import tokenizers as small
from tests.outputs import examples

STDLIB_JSON = Path(json.__file__).parent
_QWEN = r"<\|fim_suffix\|>(?P<suffix>.*)<\|fim_prefix\|>(?P<prefix>.*)<\|fim_middle\|>(?P<middle>.*)<\|endoftext\|>"


class Request(NamedTuple):
    source: str
    before: str  # All that stands before the first of the three sentinels.
    prefix: str
    middle: str
    suffix: str
    ids: list
    labels: list


def requests(out, split="train"):
    """The examples of an output in the format qwen-suffix-first, with a byte-level tokenizer."""
    tokenizer = small.reference(Path(out) / "tokenizer")
    found = []
    for example in examples(out, split):
        text = tokenizer.decode(example["input_ids"], skip_special_tokens=False)
        parts = re.fullmatch(f"(?P<before>.*?){_QWEN}", text, re.DOTALL).groupdict()
        found.append(Request(example["source"], ids=example["input_ids"], labels=example.get("labels"), **parts))
    return found


def write_files(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(text.encode())
    return folder


def shop(count=24):
    """Files that each use the names of one other, and have a marker of their own in every line."""
    rng = random.Random(0)
    files = {}
    for number in range(count):
        lines = [f"value_{number}_{i} = topic{number // 2}x({rng.random():.4f})  # file{number}.\n" for i in range(25)]
        files[f"part{number % 3}/f{number}.py"] = "".join(lines)
    return files
