"""Reading repository examples back.

A shard names only the source of an example's first file. Every other file starts its document in this example, and is
found by the hash of its path and text.
"""

from collections.abc import Sequence

import pyarrow as pa

from datakit.examples.digests import DigestIndex, DigestWriter, digest, repository_digest
from datakit.examples.formats import REPOSITORY_LAYOUTS, Format
from datakit.examples.infill.reading import InfillReader, has_valid_labels
from datakit.examples.reading import IndexedExample, OriginalDocument, ParsedExample, TextRange
from datakit.examples.settings import InfillCommand
from datakit.tokenization.tokenizer import Tokenizer


def repositories_and_paths(batch: pa.RecordBatch) -> tuple[list[str], list[str]]:
    """Each document's names in the examples. The rows of a table that name no repository take the table's name."""
    named = zip(batch["repository"].to_pylist(), batch["source"].to_pylist(), strict=True)
    repositories = [repository or _table_name(source) for repository, source in named]
    paths = [path or "" for path in batch["path"].to_pylist()]
    return repositories, paths


def _table_name(source: str) -> str:
    """For "data/code.jsonl.gz:12", it is "code"."""
    file = source.rpartition(":")[0]
    return file.rpartition("/")[2].partition(".")[0]


class ParsedRepository(ParsedExample):
    """`ranges` are the last file, with its path."""

    name: TextRange
    earlier_files: list[TextRange]
    separator: str  # The text with which the name and each earlier file end.


class RepositoryReader(InfillReader):
    def __init__(self, formats: Sequence[Format], tokenizer: Tokenizer) -> None:
        super().__init__(formats, tokenizer)
        layouts = [REPOSITORY_LAYOUTS[format.name] for format in formats if format.repo_level]
        self._layouts = {tokenizer.vocab[layout.opening]: layout for layout in layouts}

    def read(self, example: IndexedExample) -> ParsedRepository | None:
        ids = example.ids
        start = self.after_bos(example)
        if start is None or start == len(ids):
            return None
        layout = self._layouts.get(int(ids[start]))
        if layout is None:
            return None

        # The opening sentinel comes first, then one for each file, and then those of the last file's infill.
        file_id = self.tokenizer.vocab[layout.file]
        sentinels = [position for position in example.sentinels if position >= start]
        files = example.sentinel_ids.count(file_id)
        if files == 0 or (ids[sentinels[1 : files + 1]] != file_id).any():
            return None
        name, *earlier_files = (TextRange(sentinels[i] + 1, sentinels[i + 1], [0]) for i in range(files))

        last_file = sentinels[files] + 1
        is_infilled = len(sentinels[files + 1 :]) > 1  # A plain file has end-of-text at most.
        text_start = sentinels[files + 1] if is_infilled and not layout.path_in_prefix else last_file
        parsed = self.parse(example, text_start)
        if parsed is None or not has_valid_labels(example, parsed):
            return None
        path = [TextRange(last_file, text_start, [])] if last_file < text_start else []
        return ParsedRepository(path + parsed.ranges, parsed.infilled, name, earlier_files, layout.separator)

    def documents_started(self, example: IndexedExample, parsed: ParsedExample) -> int:
        assert isinstance(parsed, ParsedRepository)
        return int(example.piece == 0) + len(parsed.earlier_files)

    def record(self, example: IndexedExample, parsed: ParsedExample, digests: DigestWriter) -> None:
        assert isinstance(parsed, ParsedRepository)
        separator = parsed.separator.encode()
        name, *files = (example.text([each]).removesuffix(separator) for each in (parsed.name, *parsed.earlier_files))
        files.append(example.text(parsed.ranges))
        digests.add(example.source, example.piece, files[0], name)
        for text in files[1:]:
            digests.add_unnamed(text, name)

    def matches(self, document: OriginalDocument, settings: InfillCommand, digests: DigestIndex) -> bool:
        texts = (document.repository, document.path + "\n", document.text)
        if _file_matches(digests, document.source, *map(str.encode, texts)):
            return True
        return _file_matches(digests, document.source, *(self.as_tokenized(text, follows_cut=True) for text in texts))


def _file_matches(digests: DigestIndex, source: str, repository: bytes, path: bytes, text: bytes) -> bool:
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
        expected = (number, digest(path + text[position : position + length]), repository_digest(repository))
        if (piece.number, piece.text, piece.repository) != expected:
            return False
        position += length
        number += 1
    return first_is_named or digests.find_unnamed(path + text[:unnamed_length], repository)
