"""Outputs of known examples. The end-of-text id is 0, and so is the padding's."""

import random
from pathlib import Path

from tests.loading.support import write_output

SEQ_LEN = 24


def known_output(folder, kind="examples", labels=False, vocab_size=1000, seed=0):
    """The folder, and for each split its rows: lists of examples, each `(ids, labels)`."""
    draw = random.Random(seed)

    def example(length):
        ids = [vocab_size - 1, *draw.choices(range(1, vocab_size), k=length - 2), 0]
        return ids, [-100 if labels and i < length // 2 else id for i, id in enumerate(ids)]

    def row(number):
        lengths = (
            [SEQ_LEN] if number == 3 else draw.choices(range(2, 9), k=draw.randint(1, 3) if kind == "packed" else 1)
        )
        return list(map(example, lengths))

    splits = {"train": list(map(row, range(40))), "held-out": list(map(row, range(5)))}
    write_output(folder, splits, SEQ_LEN, kind=kind, labels=labels, vocab_size=vocab_size)
    Path(folder, "tokenizer").mkdir()
    Path(folder, "tokenizer", "tokenizer.json").write_text('{"copied": "as it is"}')
    return folder, splits
