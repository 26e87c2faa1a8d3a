"""The masks of a public benchmark: HumanEval-Infilling, SantaCoder-FIM, or any table with their columns."""

import random

import xxhash

from datakit.errors import DatakitError
from datakit.evaluation.documents import Document
from datakit.evaluation.spans import Span
from datakit.sources.records import iter_records

_COLUMNS = ("prompt", "canonical_solution", "suffix")
_SANTACODER_COLUMNS = {"name", "language", "tests"}


def read_benchmark(path: str, samples: int | None, seed: int) -> list[tuple[Document, Span]]:
    """Each row as a document with one span; all of them, or a sample. Rows that mask one program share a `key`."""
    masks = []
    for number, record in enumerate(iter_records(path), 1):
        row = {name.lower(): value for name, value in record.items()}
        for name in _COLUMNS:
            if not isinstance(row.get(name), str):
                raise DatakitError(
                    f'{path}: row {number} has no text in the column "{name}" (found: {", ".join(record)}). '
                    f"A benchmark has the columns {', '.join(_COLUMNS)}."
                )
        prefix, middle, suffix = (row[name].encode(errors="replace") for name in _COLUMNS)
        if row.keys() >= _SANTACODER_COLUMNS:  # Its middle is one line, and the breaks on both sides are left out.
            prefix += b"\n" if prefix else b""
            suffix = b"\n" + suffix
        text = prefix + middle + suffix
        source = str(row.get("task_id") or f"{path}:{number}")
        language = str(row["language"]).lower() if row.get("language") else None
        key = xxhash.xxh3_64_intdigest(b"".join(text.split()))  # HumanEval's rows differ in their blank lines.
        document = Document(key, source, None, language, text)
        masks.append((document, (len(prefix), len(prefix) + len(middle))))
    if not masks:
        raise DatakitError(f"{path}: has no rows. Name a benchmark's file.")
    if samples is not None and samples < len(masks):
        return random.Random(seed).sample(masks, samples)
    return masks
