"""Examples as text, in parts that say what each stretch of tokens is for."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from datakit.infilling.formats import Format
from datakit.infilling.undoing import Reader
from datakit.shards.examples import Examples
from datakit.shards.manifest import TOKENIZER, Output
from datakit.shards.schema import IGNORED
from datakit.tokenization import anatomy
from datakit.tokenization.tokenizer import Tokenizer

Json = dict[str, Any]

_KEPT_LINES = 4  # At each end of a shortened part.
_KEPT_CHARACTERS = 600


class Decoder:
    def __init__(self, output: Output) -> None:
        about = output.manifest["tokenizer"]
        self._tokenizer = tokenizer = Tokenizer.load(output.path(TOKENIZER))
        self._spell = speller(tokenizer)
        self._controls = {token["id"]: token["content"] for token in tokenizer.spec["added_tokens"]}
        formats = [Format(**values) for values in output.manifest["formats"]]
        self._reader = Reader(formats, tokenizer.vocab, tokenizer.special_ids, about["bos_id"], about["eos_id"])

    def knows(self, row: pa.RecordBatch) -> bool:
        return bool(Examples.from_batch(row).ids.values.max(initial=0) < self._tokenizer.vocab_size)

    def examples(self, row: pa.RecordBatch, text: bool = True) -> list[Json]:
        ids, sources, pieces, labels = Examples.from_batch(row)
        found = []
        for i in range(ids.size):
            own = slice(ids.offsets[i], ids.offsets[i + 1])
            parts = self._parts(ids.item(i), None if labels is None else labels[own], text)
            found.append(
                {
                    "source": sources.text(i),
                    "piece": int(pieces[i]),
                    "tokens": len(ids.item(i)),
                    "infilled": any("middle" in part["role"] for part in parts),
                    "parts": parts,
                }
            )
        return found

    def _parts(self, ids: NDArray[Any], labels: NDArray[Any] | None, text: bool) -> list[Json]:
        """A part ends at each sentinel, and where training starts or stops."""
        if len(ids) == 0:
            return []
        control = np.isin(ids, self._tokenizer.special_ids)
        trained = np.ones(len(ids), bool) if labels is None else labels != IGNORED
        edges = [0, *(np.flatnonzero(control[1:] | control[:-1] | (trained[1:] != trained[:-1])) + 1).tolist()]
        # Chats, and examples that `--strategy concat` has cut, have no reading.
        reading = self._reader.read(ids)
        stretches = reading.stretches if reading and reading.infilled else []
        last = max((segment for stretch in stretches for segment in stretch.segments), default=0)
        roles = {s.start: "+".join(_role(segment, last) for segment in s.segments) or "text" for s in stretches}
        parts = []
        for start, stop in zip(edges, [*edges[1:], len(ids)], strict=True):
            role = "sentinel" if control[start] else roles.get(start, "text")
            parts.append({"role": role, "tokens": stop - start, "trained": bool(trained[start])})
            if text:
                own = ids[start:stop].tolist()
                parts[-1]["text"] = self._controls[own[0]] if control[start] else self._spell(own)
        return parts


def speller(tokenizer: Tokenizer) -> Callable[[list[int]], str]:
    """Gives the text of ids. Unlike a tokenizer's decoder, it keeps a leading space, which after a cut is real."""
    spellings = anatomy.spellings(tokenizer)
    if spellings is None:
        return functools.partial(tokenizer.reference.decode, skip_special_tokens=False)
    return lambda ids: b"".join(spellings.item(i).tobytes() for i in ids).decode(errors="backslashreplace")


def _role(segment: int, last: int) -> str:
    return "middle" if segment % 2 else "prefix" if segment == 0 else "suffix" if segment == last else "between"


def look(part: Json) -> str:
    """How a part is drawn: sentinel, middle, joined (a middle with no sentinel before it), text or untrained."""
    if part["role"] in ("sentinel", "middle"):
        return str(part["role"])
    return "joined" if "middle" in part["role"] else "text" if part["trained"] else "untrained"


def shortened(text: str, full: bool) -> tuple[str, str, str]:
    """The start of a long text, a remark on what is left out, and its end."""
    lines = text.split("\n")
    head = "\n".join(lines[:_KEPT_LINES])[:_KEPT_CHARACTERS]
    tail = "\n".join(lines[-_KEPT_LINES:])[-_KEPT_CHARACTERS:]
    left_out = text[len(head) : len(text) - len(tail)]
    if full or len(head) + len(tail) + 200 > len(text):
        return text, "", ""
    if left_out[0] == left_out[-1] == "\n":
        count = left_out.count("\n") - 1
        return head + "\n", f"… {count:,} line{'s' * (count != 1)} …", "\n" + tail
    return head, f" … {len(left_out):,} characters … ", tail
