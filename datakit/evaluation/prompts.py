"""How a model is prompted for a middle: in its infill format or, if it has none, with the prefix alone."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from datakit.examples.editor.requests import Snippet
from datakit.examples.prompts import Prompter


class Prompt(NamedTuple):
    ids: list[int]
    typed: bytes = b""  # The end of the prefix, if token healing took it off. The answer must start with it.


class InfillPrompting:
    """With `as_served`, every prompt has the layout that llama.cpp sends. Otherwise only those with snippets do."""

    def __init__(self, prompter: Prompter, as_served: bool) -> None:
        self.prompter = prompter
        self.name = prompter.format.name
        self._as_served = as_served

    def prompt(self, prefix: str, suffix: str, snippets: Sequence[Snippet]) -> Prompt:
        if not self.prompter.format.has_three_sentinels:
            snippets = []  # Such a format has no place for them, so no server sends any.
        if self._as_served or snippets:
            return Prompt(self.prompter.editor_prompt(prefix, suffix, snippets))
        return Prompt(self.prompter.prompt(prefix, suffix))


class PrefixPrompting:
    """For a model that cannot infill. It gets any snippets as plain text, and then the prefix.

    A cursor often stands inside a token, or after the space with which the next token would start. The model never saw
    text that is split so, and answers badly. With token healing, the prefix's last token is taken off, and the model
    must write that text again, in tokens of its own choice. llama.cpp does not do this.
    """

    name = "left to right"

    def __init__(self, prompter: Prompter, token_healing: bool) -> None:
        self.prompter = prompter
        spellings = prompter.tokenizer.spellings if token_healing else None
        self._spellings = [spellings.item(i).tobytes() for i in range(spellings.size)] if spellings else []
        text_ids = set(range(len(self._spellings))) - set(prompter.tokenizer.special_ids)
        self._sorted = sorted((self._spellings[number], number) for number in text_ids if self._spellings[number])

    def prompt(self, prefix: str, suffix: str, snippets: Sequence[Snippet]) -> Prompt:
        tokenizer = self.prompter.tokenizer
        quoted = "".join(f"{snippet.path}\n{snippet.text}\n" for snippet in snippets)
        ids = self.prompter.encode(quoted + prefix, follows_cut=False)
        typed = b""
        if len(ids) > 1 and self._spellings and self._spellings[ids[-1]].isascii():
            typed = self._spellings[ids.pop()]
        if tokenizer.bos_id is not None:
            return Prompt([tokenizer.bos_id, *ids], typed)
        return Prompt(ids or [tokenizer.eos_id], typed)  # Without a BOS, a file starts after end-of-text.

    def allowed_ids(self, typed: bytes, written: list[int]) -> list[int]:
        """The ids that agree with the part of `typed` that the model has yet to write. Empty if there is none."""
        done = sum(len(self._spellings[number]) for number in written[: len(typed)])
        left = typed[done:]
        if not left:
            return []
        ids = []
        for length in range(1, len(left)):
            ids += self._spelled_between(left[:length], left[:length] + b"\0")
        return ids + self._spelled_between(left, left + b"\xff\xff")

    def _spelled_between(self, low: bytes, high: bytes) -> list[int]:
        start = bisect.bisect_left(self._sorted, (low,))
        stop = bisect.bisect_left(self._sorted, (high,))
        return [number for _, number in self._sorted[start:stop]]


Prompting = InfillPrompting | PrefixPrompting
