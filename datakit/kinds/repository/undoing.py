"""Reading a repository's examples back.

The columns name only an example's first file. Every other file starts its document in this example, and is found by
the hash of its path and text.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from datakit.arrays.ragged import from_texts
from datakit.infilling.formats import REPOSITORY_LAYOUTS, Format
from datakit.infilling.repositories import path_line
from datakit.infilling.undoing import Reading, Stretch
from datakit.kinds.base import Document
from datakit.kinds.digests import Digests, Notes, digest
from datakit.kinds.infill import InfillUndoer, has_sound_labels
from datakit.kinds.settings import InfillCommand
from datakit.shards.examples import Example
from datakit.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class RepositoryReading(Reading):
    """`stretches` are the last file, with its path."""

    name: Stretch
    earlier_files: list[Stretch]
    separator: str  # The text with which the name and each earlier file end.


class RepositoryUndoer(InfillUndoer):
    def __init__(self, formats: Sequence[Format], tokenizer: Tokenizer) -> None:
        super().__init__(formats, tokenizer)
        layouts = [REPOSITORY_LAYOUTS[format.name] for format in formats if format.repo_level]
        self._layouts = {tokenizer.vocab[layout.opening]: layout for layout in layouts}

    def read(self, example: Example) -> RepositoryReading | None:
        ids = example.ids
        start = self.reader.text_start(ids)
        if start is None or start == len(ids):
            return None
        layout = self._layouts.get(int(ids[start]))
        if layout is None:
            return None

        # The opening sentinel comes first, then one for each file, and then those of the last file's infill.
        file_id = self.tokenizer.vocab[layout.file]
        sentinels = self.reader.sentinel_positions(ids, start).tolist()
        files = int((ids[sentinels] == file_id).sum())
        if files == 0 or (ids[sentinels[1 : files + 1]] != file_id).any():
            return None
        name, *earlier_files = (Stretch(sentinels[i] + 1, sentinels[i + 1], [0]) for i in range(files))

        last_file = sentinels[files] + 1
        is_infilled = len(sentinels[files + 1 :]) > 1  # A plain file has end-of-text at most.
        text = sentinels[files + 1] if is_infilled and not layout.path_in_prefix else last_file
        reading = self.reader.read_from(ids, text)
        if reading is None or not has_sound_labels(example, reading):
            return None
        path = [Stretch(last_file, text, [])] if last_file < text else []
        return RepositoryReading(path + reading.stretches, reading.infilled, name, earlier_files, layout.separator)

    def documents_started(self, example: Example, reading: Reading) -> int:
        assert isinstance(reading, RepositoryReading)
        return int(example.piece == 0) + len(reading.earlier_files)

    def note(self, example: Example, reading: Reading, notes: Notes) -> None:
        assert isinstance(reading, RepositoryReading)
        name, *files = (
            self.spell(example.ids[stretch.start : stretch.stop]).removesuffix(reading.separator.encode())
            for stretch in (reading.name, *reading.earlier_files)
        )
        files.append(self.spell(reading.text_ids(example.ids)))
        notes.add(example.source, example.piece, files[0], name)
        for text in files[1:]:
            notes.add_unnamed(text, name)

    def matches(self, document: Document, settings: InfillCommand, digests: Digests) -> bool:
        forms = self._file_forms(document.repository, path_line(document.path), document.text)
        return any(_spell_file(digests, document.source, *form) for form in forms)

    def _file_forms(self, *texts: str) -> Iterator[list[bytes]]:
        """The texts, and then what the tokenizer makes of them."""
        yield [text.encode() for text in texts]
        ids = self.encoder.encode(from_texts(texts), follows_cut=True)
        yield [self.spell(ids.item(i)) for i in range(ids.size)]


def _spell_file(digests: Digests, source: str, repository: bytes, path: bytes, text: bytes) -> bool:
    """Each piece starts with the path. What the named pieces leave over at the file's start is an unnamed piece."""
    pieces = digests.pieces(source)
    lengths = [piece.length - len(path) for piece in pieces]
    unnamed_length = len(text) - sum(lengths)
    first_is_named = bool(pieces) and pieces[0].number == 0
    if unnamed_length < 0 or first_is_named != (unnamed_length == 0):
        return False
    position = unnamed_length
    number = 0 if first_is_named else 1
    for piece, length in zip(pieces, lengths, strict=True):
        expected = (number, digest(path + text[position : position + length]), digests.group_digest(repository))
        if (piece.number, piece.text, piece.group) != expected:
            return False
        position += length
        number += 1
    return first_is_named or digests.find_unnamed(path + text[:unnamed_length], repository)
