"""Letting a model answer masks, and measuring each answer."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator

from rapidfuzz.distance import Levenshtein

from datakit.evaluation.askers import Asker
from datakit.evaluation.masks import Mask
from datakit.evaluation.model import Completion, Model, Request
from datakit.evaluation.scores import Answer
from datakit.inspecting.decoding import speller
from datakit.runtime.progress import progress


class Answerer:
    def __init__(self, model: Model, asker: Asker, batch_size: int, max_new_tokens: int) -> None:
        tokenizer = asker.tokenizer
        self._model = model
        self._asker = asker
        self._batch_size = batch_size
        self._max_new_tokens = max_new_tokens
        self._spell = speller(tokenizer)
        # Any id that spells no text ends an answer, those with which an embedding table is padded too.
        textless = {*tokenizer.special_ids, *range(tokenizer.vocab_size, model.vocab_size)}
        self._end_ids = sorted(number for number in asker.stop_ids | textless if number < model.vocab_size)

    def answer(self, task: str, masks: list[Mask], deadline: float | None = None) -> list[Answer]:
        """The longest prompts go first, so that batches need little padding and a lack of memory shows at once.

        With a `deadline` on the monotonic clock they go in their order, and the batch that passes it is the last.
        """
        order = list(range(len(masks)))
        if deadline is None:
            order.sort(key=lambda index: -len(masks[index].prompt.ids))
        by_index: dict[int, Answer] = {}
        with _timed_progress(task, sum(map(_size, masks)), deadline) as advance:
            for start in range(0, len(order), self._batch_size):
                indices = order[start : start + self._batch_size]
                requests = [self._request(masks[index]) for index in indices]
                completions = self._model.complete(requests, self._max_new_tokens, self._end_ids)
                for index, request, completion in zip(indices, requests, completions, strict=True):
                    by_index[index] = self._measure(task, masks[index], request, completion)
                advance(sum(_size(masks[index]) for index in indices))
                if deadline is not None and time.monotonic() >= deadline:
                    break
        return [by_index[index] for index in range(len(by_index))]

    def _request(self, mask: Mask) -> Request:
        if self._asker.sees_suffix:
            return Request(mask.prompt.ids)
        return Request(mask.prompt.ids, functools.partial(self._allowed, mask), functools.partial(self._is_done, mask))

    def _allowed(self, mask: Mask, written: list[int]) -> list[int] | None:
        """Until the answer has caught up with what was typed, only ids that agree with that."""
        left = mask.prompt.typed[len(self._spell(written[: len(mask.prompt.typed)]).encode()) :]
        return self._asker.first_ids(left) if left else None

    def _is_done(self, mask: Mask, written: list[int]) -> bool:
        return self._text(mask, written).count("\n") > _inner_breaks(mask.middle)

    def _text(self, mask: Mask, written: list[int]) -> str:
        return self._spell(written)[len(mask.prompt.typed) :]

    def _measure(self, task: str, mask: Mask, request: Request, completion: Completion) -> Answer:
        text = self._text(mask, completion.ids)
        if task == "cursor":
            text = text.partition("\n")[0]
        elif not self._asker.sees_suffix:
            text = _cut_to_shape(text, mask)
        tokens = len(self._asker.encode(mask.middle))
        return Answer(
            task=task,
            source=mask.document.source,
            language=mask.document.language,
            repository=mask.document.repository,
            line=mask.line,
            prefix=mask.prefix,
            middle=mask.middle,
            suffix=mask.suffix,
            answer=text,
            exact_match=text.strip() == mask.middle.strip(),
            edit_similarity=Levenshtein.normalized_similarity(text.strip(), mask.middle.strip()),
            stopped=completion.end_id in self._asker.stop_ids,
            tokens=tokens,
            loss=self._loss(mask, request) / tokens if tokens else 0.0,
        )

    def _loss(self, mask: Mask, request: Request) -> float:
        return self._model.loss(request, self._asker.encode(mask.prompt.typed.decode() + mask.middle))


@contextlib.contextmanager
def _timed_progress(label: str, total: int, deadline: float | None) -> Iterator[Callable[[int], None]]:
    """It shows the share of the work or of the time, whichever will end first."""
    started = time.monotonic()
    done = 0
    shown = 0

    def advance(size: int) -> None:
        nonlocal done, shown
        done += size
        reached = max(done, round(total * _share_of_time(started, deadline)))
        show(reached - shown)
        shown = reached

    with progress(label, total, 0) as show:
        yield advance


def _share_of_time(started: float, deadline: float | None) -> float:
    if deadline is None:
        return 0.0
    now = time.monotonic()
    return 1.0 if now >= deadline else (now - started) / (deadline - started)


def _size(mask: Mask) -> int:
    return len(mask.prefix) + len(mask.middle) + len(mask.suffix)


def _inner_breaks(middle: str) -> int:
    return middle.rstrip().count("\n")


def _cut_to_shape(text: str, mask: Mask) -> str:
    """A model that cannot see the suffix cannot know where to stop, so it is stopped in the right place.

    It keeps as many lines as the true middle has, and loses what the suffix holds of the last one.
    """
    text = "\n".join(text.split("\n")[: _inner_breaks(mask.middle) + 1])
    rest_of_line = "" if mask.middle.endswith("\n") else mask.suffix.partition("\n")[0].rstrip()
    return text.rstrip().removesuffix(rest_of_line)
