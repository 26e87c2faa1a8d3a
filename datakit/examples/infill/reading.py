"""Reading back examples that are pieces of a document, infilled or plain."""

import bisect
from collections.abc import Sequence

import numpy as np

from datakit.examples.digests import DigestIndex, PieceDigest, pieces_match
from datakit.examples.formats import Format, Gaps, split_layout
from datakit.examples.reading import ExampleReader, IndexedExample, OriginalDocument, ParsedExample, S, TextRange
from datakit.examples.settings import InfillCommand
from datakit.shards.examples import IGNORED
from datakit.tokenization.tokenizer import Tokenizer


def _text_order(gaps: Gaps) -> tuple[list[tuple[int, list[int]]], list[int]]:
    """The numbers of the gaps that hold text, with their segments and in the text's order; and those of the others."""
    filled = [(gap, segments) for gap, segments in enumerate(gaps) if segments]
    empty = [gap for gap, segments in enumerate(gaps) if not segments]
    return sorted(filled, key=lambda pair: pair[1]), empty


class PieceReader(ExampleReader[S]):
    """Recognizes an example's format, order and number of spans by the ids of its sentinels."""

    def __init__(self, formats: Sequence[Format], tokenizer: Tokenizer) -> None:
        super().__init__(formats, tokenizer)
        eos = tokenizer.eos_id
        self._bos = tokenizer.bos_id
        self._orders = {(): [_text_order([[0]])], (eos,): [_text_order([[0], []])]}
        for format in formats:
            for order in format.orders:
                for spans in range(1, format.max_spans + 1):
                    sentinels, gaps = split_layout(format.layout(order, spans))
                    ids = (*(tokenizer.vocab[text] for text in sentinels), eos)
                    self._orders.setdefault(ids, []).append(_text_order([*gaps, []]))

    def after_bos(self, example: IndexedExample, start: int = 0) -> int | None:
        """The position after the BOS at `start`. None if the tokenizer has a BOS and it is not there."""
        if self._bos is None:
            return start
        return start + 1 if start < len(example.ids) and example.ids[start] == self._bos else None

    def parse(self, example: IndexedExample, start: int | None) -> ParsedExample | None:
        """The example from `start` on. None if its sentinels are in no order that the formats allow."""
        if start is None:
            return None
        skipped = bisect.bisect_left(example.sentinels, start)
        sentinel_ids = tuple(example.sentinel_ids[skipped:])
        edges = [start - 1, *example.sentinels[skipped:], len(example.ids)]  # Gap n lies between edges n and n + 1.
        for filled, empty in self._orders.get(sentinel_ids, ()):
            if all(edges[gap] + 1 == edges[gap + 1] for gap in empty):
                ranges = [TextRange(edges[gap] + 1, edges[gap + 1], segments) for gap, segments in filled]
                return ParsedExample(ranges, infilled=len(sentinel_ids) > 1)
        return None

    def pieces_give(self, pieces: list[PieceDigest], text: str, may_stop_early: bool = False) -> bool:
        """Whether they give the text, or what the tokenizer makes of it: with a leading space, or normalized."""
        if pieces_match(pieces, text.encode(), may_stop_early):
            return True
        if self.encoder.leading_space and pieces_match(pieces, b" " + text.encode(), may_stop_early):
            return True
        return pieces_match(pieces, self.as_tokenized(text), may_stop_early)


class InfillReader(PieceReader[InfillCommand]):
    def read(self, example: IndexedExample) -> ParsedExample | None:
        parsed = self.parse(example, self.after_bos(example))
        return parsed if parsed and has_valid_labels(example, parsed) else None

    def matches(self, document: OriginalDocument, settings: InfillCommand, digests: DigestIndex) -> bool:
        return self.pieces_give(digests.pieces(document.source), document.text)

    def roles(self, parsed: ParsedExample) -> dict[int, str]:
        """A range with several segments gets all their names, as in "prefix+middle"."""
        if not parsed.infilled:
            return {}
        last = max(segment for each in parsed.ranges for segment in each.segments)
        named = [each for each in parsed.ranges if each.segments]
        return {each.start: "+".join(_role(segment, last) for segment in each.segments) for each in named}


def _role(segment: int, last: int) -> str:
    if segment % 2:
        return "middle"
    if segment == 0:
        return "prefix"
    return "suffix" if segment == last else "between"


def has_valid_labels(example: IndexedExample, parsed: ParsedExample) -> bool:
    """Whether every token is trained on, or else exactly each middle and the token after it."""
    if example.labels is None or example.is_all_trained:
        return True
    trained = example.labels != IGNORED
    expected = np.zeros(len(trained), bool)
    may_be_spm = parsed.ranges[0].start == parsed.ranges[0].stop  # SPM looks like PSM with an empty prefix.
    for each in parsed.ranges:
        if not any(segment % 2 for segment in each.segments):
            continue
        start = each.start
        stop = each.stop
        if len(each.segments) > 1 or may_be_spm:  # No sentinel marks the middle's start, so the labels must.
            start += int(np.argmax(trained[start : stop + 1]))
        if each.segments[-1] % 2 == 0:  # In a user's own format, none may mark its end.
            stop = start + int(np.count_nonzero(trained[start : stop + 1])) - 1
        expected[start : stop + 1] = True
    return parsed.infilled and bool((trained == expected).all())
