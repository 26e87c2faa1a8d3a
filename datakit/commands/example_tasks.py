"""One task of `infill` or `tokenize`: a portion's documents into one shard for each split.

With --draws, each portion of the train split has one more task for each later draw. Those write nothing for other
splits, and count only their examples and tokens: the documents are accounted for in draw 0.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from datakit import storage
from datakit.arrays.ragged import from_column
from datakit.kinds.base import Kind, Maker
from datakit.packing.rounds import Packer, Written
from datakit.runtime.tasks import Task
from datakit.shards.document_list import ListWriter
from datakit.shards.examples import Examples
from datakit.shards.files import ShardWriter, shard_file
from datakit.shards.ledger import Account, Ledger
from datakit.shards.output import TOKENIZER
from datakit.sources.corpus import Portion
from datakit.sources.splits import TRAIN
from datakit.tokenization.encoder import Encoder
from datakit.tokenization.tokenizer import Tokenizer

_COUNTED_ONCE = ("documents.", "coverage.", "credentials.")

# This process's encoder and maker, kept from task to task: the engine's cache of words is worth much.
_encoders: dict[tuple[str, str], Encoder] = {}
_makers: dict[tuple[str, str, str], Maker] = {}


class Result(msgspec.Struct):
    written: Written
    account: Account
    list_files: dict[str, str]


@dataclass(frozen=True)
class ExampleTasks:
    out: str
    dropped_folder: str
    kind: Kind[Any]
    tokenizer_checksum: str
    engine: str
    packer: Packer | None

    def plan(self, portions: Sequence[Portion]) -> list[Task[Result]]:
        """The tasks, draw by draw. A later draw's shards are numbered after those of the draw before."""
        tasks = [Task(self.process, (portion, 0, portion.number), portion.size) for portion in portions]
        train = [portion for portion in portions if portion.split == TRAIN]
        for draw in range(1, self.kind.settings.draws):
            for portion in train:
                number = draw * len(train) + portion.number
                tasks.append(Task(self.process, (portion, draw, number), portion.size))
        return tasks

    def process(self, portion: Portion, draw: int, number: int) -> Result:
        if draw == 0:
            with ListWriter(self.out, f"{portion.split}-{number:05d}") as document_list:
                ledger = Ledger(document_list)
                written = self._write_shards(portion, draw, number, ledger)
            return Result(written, ledger.close(self.dropped_folder, portion.name), document_list.checksums)
        ledger = Ledger()
        written = self._write_shards(portion, draw, number, ledger)
        counts = {name: count for name, count in ledger.counts.items() if not name.startswith(_COUNTED_ONCE)}
        return Result(written, Account(counts, dropped=None), {})

    def _write_shards(self, portion: Portion, draw: int, number: int, ledger: Ledger) -> Written:
        examples = self._examples(portion, draw, ledger)
        written = _pack(self.packer, examples, number) if self.packer else _write(self.out, examples, number)
        written.set_draw(draw)
        return written

    def keep_loaded(self, encoder: Encoder, maker: Maker, kind: Kind[Any]) -> None:
        """Let this process's tasks, and those of workers forked from it, use these."""
        _encoders.clear()
        _encoders[self.tokenizer_checksum, self.engine] = encoder
        _makers.clear()
        _makers[self.tokenizer_checksum, self.engine, repr(kind)] = maker

    def _load(self, kind: Kind[Any]) -> tuple[Encoder, Maker]:
        encoder = _encoders.get((self.tokenizer_checksum, self.engine))
        if encoder is None:
            tokenizer = Tokenizer.load(storage.join(self.out, TOKENIZER))
            encoder = Encoder(tokenizer, "tokenizers" if self.engine == "tokenizers" else "auto")
        maker = _makers.get((self.tokenizer_checksum, self.engine, repr(kind)))
        if maker is None:
            maker = kind.maker(encoder)
            self.keep_loaded(encoder, maker, kind)
        return encoder, maker

    def _examples(self, portion: Portion, draw: int, ledger: Ledger) -> Iterator[tuple[str, Examples]]:
        """Each batch's examples, with their split."""
        encoder, maker = self._load(self.kind.for_draw(draw))
        for position, batch in enumerate(portion.read()):
            if position == 0:
                encoder.spot_check(from_column(batch["content"]))
            for split, kept in portion.by_split(ledger.keep(maker.screen(batch))):
                if draw > 0 and split != TRAIN:
                    continue
                ledger.split = split
                examples = maker.make(kept, ledger)
                if examples.ids.size:
                    yield split, examples


def _write(out: str, made: Iterator[tuple[str, Examples]], number: int) -> Written:
    writers: dict[str, ShardWriter] = {}
    with contextlib.ExitStack() as stack:
        for split, examples in made:
            rows = examples.to_batch()
            if split not in writers:
                writers[split] = stack.enter_context(ShardWriter(out, shard_file(split, number), split, rows.schema))
            writers[split].write(rows)
    return Written([writer.shard for writer in writers.values()], leftovers=[])


def _pack(packer: Packer, made: Iterator[tuple[str, Examples]], number: int) -> Written:
    by_split: dict[str, list[Examples]] = {}
    for split, examples in made:
        by_split.setdefault(split, []).append(examples)
    written = Written([], [])
    for split, window in by_split.items():
        own = packer.first_round(window, split, number)
        written.shards += own.shards
        written.leftovers += own.leftovers
    return written
