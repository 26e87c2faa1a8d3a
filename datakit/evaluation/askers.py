"""How a model is asked for a middle: in its infill format or, if it has none, left to right."""

import bisect
import logging
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from datakit.errors import DatakitError
from datakit.infilling.prompts import Prompter
from datakit.infilling.requests import Snippet
from datakit.tokenization import anatomy
from datakit.tokenization.tokenizer import Tokenizer

log = logging.getLogger("datakit")


class Prompt(NamedTuple):
    ids: list[int]
    typed: bytes = b""  # The end of the prefix, which was taken off the prompt. The answer must start with it.


class Asker(Protocol):
    name: str
    tokenizer: Tokenizer
    stop_ids: set[int]  # With which a model says that it is done.
    sees_suffix: bool

    def prompt(self, prefix: str, suffix: str, snippets: Sequence[Snippet]) -> Prompt: ...

    def encode(self, text: str) -> list[int]:
        """The ids of a text that follows a prompt."""

    def first_ids(self, typed: bytes) -> list[int]:
        """The ids with which an answer that must start with `typed` may go on."""


class InfillAsker:
    sees_suffix = True

    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter
        self.name = prompter.format.name
        self.tokenizer = prompter.tokenizer
        self.stop_ids = {prompter.ending()[0], prompter.tokenizer.eos_id}

    def prompt(self, prefix: str, suffix: str, snippets: Sequence[Snippet]) -> Prompt:
        if self._prompter.is_editor or snippets:
            return Prompt(self._prompter.editor_prompt(prefix, suffix, snippets))
        return Prompt(self._prompter.prompt(prefix, suffix))

    def encode(self, text: str) -> list[int]:
        return self._prompter.encode(text)

    def first_ids(self, typed: bytes) -> list[int]:
        raise AssertionError("An infill prompt holds the whole prefix.")


class LeftToRightAsker:
    """For a model that never saw infilling. It gets any snippets as plain text, and all other room for the prefix.

    A cursor often stands inside a token, or after the space with which the next token would start. No such text was in
    the model's training, and it would answer badly. So the prefix's last token is taken off, and the model must write
    that text again, in tokens of its own choice. This is known as token healing.
    """

    name = "left to right"
    sees_suffix = False

    def __init__(self, prompter: Prompter, heals: bool = True) -> None:
        self._prompter = prompter
        self.tokenizer = prompter.tokenizer
        self.stop_ids = {prompter.tokenizer.eos_id}
        spellings = anatomy.spellings(prompter.tokenizer) if heals else None
        self._spellings = [spellings.item(i).tobytes() for i in range(spellings.size)] if spellings else []
        texts = set(range(len(self._spellings))) - set(self.tokenizer.special_ids)
        self._sorted = sorted((self._spellings[number], number) for number in texts if self._spellings[number])

    def prompt(self, prefix: str, suffix: str, snippets: Sequence[Snippet]) -> Prompt:
        quoted = "".join(f"{snippet.path}\n{snippet.text}\n" for snippet in snippets)
        ids = self._prompter.encode(quoted + prefix, follows_cut=False)
        typed = b""
        if len(ids) > 1 and self._spellings and self._spellings[ids[-1]].isascii():
            typed = self._spellings[ids.pop()]
        if self.tokenizer.bos_id is not None:
            return Prompt([self.tokenizer.bos_id, *ids], typed)
        return Prompt(ids or [self.tokenizer.eos_id], typed)  # Without a BOS, a file starts after end-of-text.

    def encode(self, text: str) -> list[int]:
        return self._prompter.encode(text)

    def first_ids(self, typed: bytes) -> list[int]:
        """Those that spell a start of it, and those that spell all of it and more."""
        ids = []
        for length in range(1, len(typed)):
            ids += self._between(typed[:length], typed[:length] + b"\0")
        return ids + self._between(typed, typed + b"\xff\xff")

    def _between(self, low: bytes, high: bytes) -> list[int]:
        start = bisect.bisect_left(self._sorted, (low,))
        stop = bisect.bisect_left(self._sorted, (high,))
        return [number for _, number in self._sorted[start:stop]]


def choose_asker(model: str, embeddings: int, prompter: Prompter, tokenizer: str, format_given: bool) -> Asker:
    """Refuses a format or a tokenizer that the model cannot have been trained with."""
    vocab = prompter.tokenizer.vocab
    needed = 1 + max(number for token, number in vocab.items() if token not in prompter.added)
    used_ids = [*prompter.prompt("", ""), prompter.ending()[0]]
    lacking = [sentinel for sentinel in prompter.added if vocab[sentinel] in used_ids]
    if lacking and format_given:
        raise DatakitError(
            f"{tokenizer}: its tokenizer lacks {' '.join(lacking)}, so the model was not trained in "
            f"the format {prompter.format.name}. Name its own with --format, or train it on `datakit infill` data."
        )
    if needed > embeddings:
        raise DatakitError(
            f"{model}: has {embeddings:,} embeddings, and the tokenizer has {needed:,} ids. "
            "Name the one that it was trained with as --tokenizer."
        )
    if lacking:
        log.info("%s has no infill sentinels, so it is scored left to right.", model)
        return LeftToRightAsker(prompter)
    return InfillAsker(prompter)
