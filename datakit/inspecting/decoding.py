"""Examples as text, in parts that say what each stretch of tokens is for."""

import functools
import itertools
from collections.abc import Callable

import msgspec
import numpy as np

from datakit.kinds.table import Undoers
from datakit.shards.examples import IGNORED, Example
from datakit.shards.output import TOKENIZER, TokenOutput
from datakit.tokenization import anatomy
from datakit.tokenization.tokenizer import Tokenizer


class Part(msgspec.Struct):
    role: str  # "sentinel", "text", or what the example's kind calls it.
    tokens: int
    trained: bool
    text: str

    @property
    def look(self) -> str:
        """How it is drawn: sentinel, middle, joined (a middle with no sentinel before it), text or untrained."""
        if self.role in ("sentinel", "middle"):
            return self.role
        if "middle" in self.role:
            return "joined"
        return "text" if self.trained else "untrained"


class DecodedExample(msgspec.Struct):
    source: str
    piece: int
    tokens: int
    infilled: bool
    parts: list[Part]


class Decoder:
    def __init__(self, output: TokenOutput) -> None:
        self.tokenizer = Tokenizer.load(output.path(TOKENIZER))
        self._spell = speller(self.tokenizer)
        self._controls = {token["id"]: token["content"] for token in self.tokenizer.spec["added_tokens"]}
        self._undoers = Undoers(output.manifest, self.tokenizer)

    def decode(self, example: Example, with_text: bool) -> DecodedExample:
        roles: dict[int, str] = {}
        infilled = False
        found = self._undoers.read(example)
        if found:
            undoer, reading = found
            roles = undoer.roles(reading)
            infilled = reading.infilled
        parts = self._parts(example, roles, with_text) if len(example.ids) else []
        return DecodedExample(example.source, example.piece, len(example.ids), infilled, parts)

    def _parts(self, example: Example, roles: dict[int, str], with_text: bool) -> list[Part]:
        """A part ends at each sentinel, and where training starts or stops."""
        ids = example.ids
        is_control = np.isin(ids, self.tokenizer.special_ids)
        trained = np.ones(len(ids), bool) if example.labels is None else example.labels != IGNORED
        ends_part = is_control[1:] | is_control[:-1] | (trained[1:] != trained[:-1])
        edges = sorted({0, *(np.flatnonzero(ends_part) + 1).tolist(), *roles, len(ids)})
        parts = []
        role = "text"
        for start, stop in itertools.pairwise(edges):
            if is_control[start]:
                role = "sentinel"
                text = self._controls[int(ids[start])]
            else:
                role = roles.get(start, "text" if start == 0 or is_control[start - 1] else role)
                text = self._spell(ids[start:stop].tolist()) if with_text else ""
            parts.append(Part(role, stop - start, bool(trained[start]), text))
        return parts


def speller(tokenizer: Tokenizer) -> Callable[[list[int]], str]:
    """Gives the text of ids. Unlike a tokenizer's decoder, it keeps a leading space, which after a cut is real."""
    spellings = anatomy.spellings(tokenizer)
    if spellings is None:
        return functools.partial(tokenizer.reference.decode, skip_special_tokens=False)
    return lambda ids: b"".join(spellings.item(i).tobytes() for i in ids).decode(errors="backslashreplace")
