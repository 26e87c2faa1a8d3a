"""File infill: each example is a piece of one document, and some have spans moved to their end."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from datakit.arrays.ragged import from_column
from datakit.infilling import formats
from datakit.infilling.assembly import compile_layouts, infill_rules
from datakit.infilling.formats import Format
from datakit.infilling.requests import EDITOR_CONTEXT
from datakit.infilling.settings import SYNTAX, InfillSettings
from datakit.infilling.spans import ChooseSpans, choose_spans
from datakit.infilling.undoing import Reading
from datakit.kinds.base import Document, Kind, Maker, Undoer
from datakit.kinds.digests import Digests
from datakit.kinds.pieces import PieceMaker, PieceUndoer
from datakit.kinds.settings import InfillCommand
from datakit.shards.examples import Example, Examples
from datakit.shards.ledger import Ledger
from datakit.shards.schema import IGNORED
from datakit.tokenization.encoder import Encoder
from datakit.tokenization.tokenizer import vocabulary

log = logging.getLogger("datakit")


class InfillMaker(PieceMaker):
    def __init__(self, encoder: Encoder, settings: InfillCommand, format: Format) -> None:
        tokenizer = encoder.tokenizer
        layouts = compile_layouts(format, tokenizer.vocab, tokenizer.bos_id, tokenizer.eos_id)
        super().__init__(encoder, settings, layouts, infill_rules(layouts, settings.example.seq_len, settings.infill))
        self._command = settings
        self.trains_on_middles = settings.infill.train_on == "middle"

    def make(self, batch: pa.RecordBatch, ledger: Ledger) -> Examples:
        split = self.split(batch, from_column(batch["content"]))
        with choosing_spans(split.batch, self._command, ledger) as choose:
            return self.finish(split, ledger, choose)


@contextlib.contextmanager
def choosing_spans(batch: pa.RecordBatch, settings: InfillCommand, ledger: Ledger) -> Iterator[ChooseSpans]:
    """What chooses this batch's spans. Its fallbacks are counted afterwards."""
    if not settings.infill.mode_shares()[SYNTAX]:
        yield choose_spans
        return
    from datakit.infilling.syntax import SyntaxSpans

    # A document that does not tell its language is taken to be in the one that --lang names.
    assumed = settings.source.lang[0] if len(settings.source.lang) == 1 else None
    languages = [language or assumed for language in batch["language"].to_pylist()]
    choose = SyntaxSpans(languages, batch["path"].to_pylist())
    yield choose
    for name, count in choose.counts().items():
        ledger.add(name, count)


def has_sound_labels(example: Example, reading: Reading) -> bool:
    """Whether all is trained on, or else just each middle and the token after it."""
    if example.labels is None or example.is_all_trained:
        return True
    trained = example.labels != IGNORED
    expected = np.zeros(len(trained), bool)
    may_be_spm = reading.stretches[0].start == reading.stretches[0].stop  # That reads as PSM with an empty prefix.
    for start, stop, segments in reading.stretches:
        if not any(segment % 2 for segment in segments):
            continue
        if len(segments) > 1 or may_be_spm:  # No sentinel parts the middle from the text before it.
            start += int(np.argmax(trained[start : stop + 1]))
        if segments[-1] % 2 == 0:  # Nor from the text after it, in a format of the user's own.
            stop = start + int(np.count_nonzero(trained[start : stop + 1])) - 1
        expected[start : stop + 1] = True
    return reading.infilled and bool((trained == expected).all())


class InfillUndoer(PieceUndoer[InfillCommand]):
    def read(self, example: Example) -> Reading | None:
        reading = self.reader.read(example.ids)
        return reading if reading and has_sound_labels(example, reading) else None

    def matches(self, document: Document, settings: InfillCommand, digests: Digests) -> bool:
        return self.spells(digests.pieces(document.source), document.text)

    def roles(self, reading: Reading) -> dict[int, str]:
        """A stretch with several segments gets all their names, as in "prefix+middle"."""
        if not reading.infilled:
            return {}
        last = max(segment for stretch in reading.stretches for segment in stretch.segments)
        return {
            stretch.start: "+".join(_role(segment, last) for segment in stretch.segments)
            for stretch in reading.stretches
            if stretch.segments
        }


def _role(segment: int, last: int) -> str:
    if segment % 2:
        return "middle"
    if segment == 0:
        return "prefix"
    return "suffix" if segment == last else "between"


@dataclass(frozen=True)
class InfillKind(Kind[InfillCommand]):
    format: Format

    undoer: ClassVar[type[Undoer[Any]]] = InfillUndoer

    @classmethod
    def settle(cls, settings: InfillCommand, spec: dict[str, Any], config: dict[str, Any]) -> Self:
        own = settings.infill
        format = cls.choose_format(settings, spec, config)
        config.pop(EDITOR_CONTEXT, None)
        config["infill_format"] = format.name
        if own.spm_rate not in (0, InfillSettings.spm_rate) and not format.spm:
            log.warning("--spm-rate has no effect: the format %s has only one order.", format.name)
        own = dataclasses.replace(own, format=own.format or format.name)
        return cls(dataclasses.replace(settings, infill=own), format)

    @staticmethod
    def choose_format(settings: InfillCommand, spec: dict[str, Any], config: dict[str, Any]) -> Format:
        if settings.infill.format:
            return formats.named_format(settings.infill.format)
        if settings.infill.preset:
            return formats.editor_format(str(settings.tokenizer.tokenizer), vocabulary(spec), config)
        return formats.default_format(vocabulary(spec), config)

    @property
    def has_labels(self) -> bool:
        return self.settings.infill.train_on == "middle"

    @property
    def formats(self) -> list[Format]:
        return [self.format]

    def maker(self, encoder: Encoder) -> Maker:
        return InfillMaker(encoder, self.settings, self.format)
