"""Making repository examples from a batch of files that are in their repositories' order.

1. Tokenize each file, to learn how long it is and where it can be split.
2. Fill examples with the files, in order. Split a file only if it does not fit one example.
3. In each example, choose a middle in the last file, which has all the others in view.
4. Tokenize all that stands between two sentinels again as one text, such as a path and its file.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from datakit import documents
from datakit.arrays.copying import take
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import Ragged, from_column, from_texts, offsets_of, to_numpy
from datakit.arrays.randomness import draw
from datakit.arrays.utf8 import CARRIAGE_RETURN, LINE_FEED, LONGEST_CHARACTER
from datakit.examples.formats import REPOSITORY_LAYOUTS, Format, M, repository_layout
from datakit.examples.infill.assembly import ATTEMPTS
from datakit.examples.infill.making import BaseMaker, InfillKind, choosing_spans, in_groups, infill_rules, join_groups
from datakit.examples.infill.spans import NO_CUT, ChooseSpans
from datakit.examples.kind import Maker
from datakit.examples.pieces import PIECE, SPAN_MARGIN, draw_infill, find_end
from datakit.examples.repository.reading import RepositoryReader, repositories_and_paths
from datakit.examples.settings import TOKEN, InfillCommand
from datakit.shards.examples import IGNORED, Examples
from datakit.shards.ledger import Ledger
from datakit.tokenization.encoder import Encoder
from datakit.tokenization.tokens import Tokens

# These count tokens.
_EXAMPLE_SENTINELS = 2  # The opening one, and end-of-text.
_FILE_SENTINELS = 1
_JOINT_MARGIN = 1  # Kept free for each file, in case it takes more tokens together with its path than apart.
_LEAST_ROOM = 20
_FEWEST_FILLING_TOKENS = 32  # With --fill-rows, a file starts in the current example if so much of it fits there.

_WORTH_FILLING = 4  # A file that must be split anyway starts in the current example if a quarter of that is free.

# The pairs of bytes between which a piece prefers to end: line breaks, since the next piece starts under a path.
_LINE_BREAKS = np.zeros((256, 256), bool)
_LINE_BREAKS[LINE_FEED, :] = True
_LINE_BREAKS[:, LINE_FEED] = True
_LINE_BREAKS[CARRIAGE_RETURN, LINE_FEED] = False


class RepositoryKind(InfillKind):
    reader = RepositoryReader

    def maker(self, encoder: Encoder) -> Maker:
        return RepositoryMaker(encoder, self.settings, self.format)


class _FilePiece(NamedTuple):
    document: int
    number: int
    first: int  # Its tokens are ids[first:stop] of the batch.
    stop: int


class _Files(NamedTuple):
    texts: Tokens
    repositories: Tokens  # Their names.
    paths: Tokens
    last_in_repository: set[int]


class _TokenizedText(NamedTuple):
    data: Array
    ids: Array  # From the first tokenization.


_Pieces = list[list[_FilePiece]]  # The pieces of each example.
# An example before its second tokenization. Each item is an array of special ids, or the texts between two sentinels.
_Parts = list[Array | list[_TokenizedText]]


class RepositoryMaker(BaseMaker[InfillCommand]):
    """Makes examples from the batches of a `RepositoryPortion`."""

    def __init__(self, encoder: Encoder, settings: InfillCommand, format: Format) -> None:
        super().__init__(encoder, settings)
        tokenizer = encoder.tokenizer
        self._format = format
        self._sentinels = {text: np.array([tokenizer.vocab[text]], np.uint32) for text in format.sentinels}
        self._bos = np.array([] if tokenizer.bos_id is None else [tokenizer.bos_id], np.uint32)
        self._eos = np.array([tokenizer.eos_id], np.uint32)
        self._separator = _whole(self._tokenize(from_texts([REPOSITORY_LAYOUTS[format.name].separator])), 0)
        overhead = len(self._bos) + _EXAMPLE_SENTINELS
        if settings.infill.rate > 0:  # Any example may turn out to be infilled, so all leave room for that.
            overhead += sum(isinstance(item, str) for item in format.layout(format.psm, 1)) + SPAN_MARGIN
        self.check_seq_len(overhead + _LEAST_ROOM)
        self._room = self.seq_len - overhead
        self._rules = infill_rules(settings.infill, self._room, np.zeros((2, 2), np.int64))  # Two orders, one span.

    def make(self, batch: pa.RecordBatch, ledger: Ledger) -> Examples:
        texts = from_column(batch["content"])
        repository_names, path_names = repositories_and_paths(batch)
        repositories = self._tokenize(from_texts(repository_names))
        paths = self._tokenize(from_texts(path + "\n" for path in path_names))
        batch, tokens, examples = self._split(batch, self._tokenize(texts), repositories, paths)
        files = _Files(tokens, repositories, paths, _last_in_repository(batch))
        targets = self._targets(tokens, examples, self.keys(texts))
        owners, numbers, firsts, _ = _as_columns([pieces[0] for pieces in examples])
        with choosing_spans(batch, self.settings, ledger) as choose:
            groups = in_groups(tokens, firsts)
            ids = join_groups(self._ids(files, examples[group], targets[group], choose, ledger) for group in groups)
        labels = self._middle_labels(ids) if self.settings.infill.train_on == "middle" else None
        self.record(ledger, batch, tokens, *_token_shares(examples, ids.lengths, paths.ids.lengths))
        self.count(ledger, ids, labels, int(np.count_nonzero(self.encoder.tokenizer.is_control[ids.values])))
        return Examples(ids, take(from_column(batch["source"]), owners), numbers.astype(np.int32), labels)

    def _tokenize(self, texts: Ragged) -> Tokens:
        """All text follows a sentinel or a path, so none gets a leading space."""
        return self.encoder.tokenize(texts, follows_cut=True)._replace(leading_space=False)

    def _split(
        self, batch: pa.RecordBatch, tokens: Tokens, repositories: Tokens, paths: Tokens
    ) -> tuple[pa.RecordBatch, Tokens, _Pieces]:
        """Divide the files among examples. One with no place to cut is tokenized in short runs, or else dropped."""
        rooms = self._room - repositories.ids.lengths
        costs = _FILE_SENTINELS + paths.ids.lengths + len(self._separator.ids) + _JOINT_MARGIN
        text_rooms = rooms - costs
        batch = self.filter_by_tokens(batch, tokens)
        batch = documents.drop(batch, text_rooms < LONGEST_CHARACTER, "path_too_long")
        retokenized: set[int] = set()
        while True:
            examples, unsplittable = _fill_examples(batch, tokens, rooms, costs, self.settings.infill.fill_rows)
            if not unsplittable:
                return batch, tokens, examples
            untried = sorted(set(unsplittable) - retokenized)
            if untried and not self.encoder.leading_space:
                characters = int(text_rooms[untried].min()) // LONGEST_CHARACTER
                tokens = self.encoder.loosen(tokens, np.array(untried), characters)
                retokenized.update(untried)
            else:
                batch = self.drop_unsplittable(batch, unsplittable)

    def _targets(self, tokens: Tokens, examples: _Pieces, keys: Array) -> Array:
        """Each example's last piece as a `PIECE`, with the draws that say whether and how it is infilled."""
        targets = np.zeros(len(examples), PIECE)
        for i, pieces in enumerate(examples):
            piece = pieces[-1]
            key = np.uint64(draw(keys[piece.document], np.uint64(piece.number)))
            targets[i] = (*piece, *_byte_range(tokens, piece), key, *draw_infill(key, self._rules), self._room)
        return targets

    def _ids(self, files: _Files, examples: _Pieces, targets: Array, choose: ChooseSpans, ledger: Ledger) -> Ragged:
        """Each example's ids. Cuts that do not fit the row are drawn again.

        The last resort is to cut between tokens and keep the ids of the first tokenization, which always fit.
        """
        done: dict[int, Array] = {}
        infilled = 0
        for attempt in range(ATTEMPTS + 1):
            pending = [i for i in range(len(examples)) if i not in done]
            if not pending:
                break
            todo = targets[pending]
            is_last_resort = attempt == ATTEMPTS
            if is_last_resort:
                todo["mode"] = TOKEN
                ledger.add("examples.cut_between_tokens", todo["spans"].sum())
            all_cuts = _middles(files.texts, todo, choose, attempt)
            all_parts = [
                self._parts(files, examples[i], order, cuts)
                for i, order, cuts in zip(pending, todo["order"].tolist(), all_cuts, strict=True)
            ]
            found = map(_first_ids, all_parts) if is_last_resort else self._tokenize_again(all_parts)
            for i, ids, cuts in zip(pending, found, all_cuts, strict=True):
                if ids is not None and len(ids) <= self.seq_len:
                    done[i] = ids
                    infilled += bool(cuts)
        ledger.add("examples.infilled", infilled)
        ledger.add("examples.spans", infilled)

        in_order = [done[i] for i in range(len(examples))]
        values = np.concatenate([np.zeros(0, self.dtype), *in_order], dtype=self.dtype, casting="unsafe")
        return Ragged(values, offsets_of([len(ids) for ids in in_order]))

    def _parts(self, files: _Files, pieces: list[_FilePiece], order: int, cuts: list[int]) -> _Parts:
        """The example with these pieces. `cuts` are the edges of the last one's middle, or none if it is plain."""
        *earlier, last = pieces
        context = [(_whole(files.paths, piece.document), _segments(files.texts, piece, [])[0]) for piece in earlier]
        name = _whole(files.repositories, last.document)
        path = _whole(files.paths, last.document)
        segments = _segments(files.texts, last, cuts)
        own_order = self._format.orders[order]
        parts: _Parts = [self._bos]
        for item in repository_layout(self._format, own_order, name, self._separator, context, path, segments):
            parts.append(self._sentinels[item] if isinstance(item, str) else item)
        if cuts or (last.document in files.last_in_repository and _ends_file(files.texts, last)):
            parts.append(self._eos)
        return parts

    def _tokenize_again(self, all_parts: list[_Parts]) -> Iterator[Array | None]:
        """Each example's ids, with the texts between two sentinels as one. None if a normalizer changes any."""
        joined = [item for parts in all_parts for item in parts if isinstance(item, list)]
        texts = from_texts(b"".join(text.data.data for text in item) for item in joined)
        ids, is_intact = self.encoder.encode_fragments(texts, np.ones(texts.size, bool))
        done = 0
        for parts in all_parts:
            first = done
            own_ids = []
            for item in parts:
                own_ids.append(ids.item(done) if isinstance(item, list) else item)
                done += isinstance(item, list)
            yield np.concatenate(own_ids) if is_intact[first:done].all() else None

    def _middle_labels(self, ids: Ragged) -> Array:
        """In both layouts the middle's sentinel comes last. An example without it is trained on whole."""
        psm = self._format.psm
        labels = ids.values.astype(np.int32)
        sentinels = np.flatnonzero(ids.values == self._sentinels[str(psm[psm.index(M) - 1])][0])
        starts = ids.offsets[ids.offsets.searchsorted(sentinels, "right") - 1]
        for start, sentinel in zip(starts.tolist(), sentinels.tolist(), strict=True):
            labels[start : sentinel + 1] = IGNORED
        return labels


def _fill_examples(
    batch: pa.RecordBatch, tokens: Tokens, rooms: Array, costs: Array, fills_rows: bool
) -> tuple[_Pieces, list[int]]:
    """The pieces of each example, and the documents that have no place to cut where they need one.

    Files of one section may share an example, which has `rooms[document]` tokens for them. Each piece takes
    `costs[document]` more than its text. Only an example's last piece may stop short of its file's end.
    """
    examples: _Pieces = []
    unsplittable = []
    offsets = tokens.ids.offsets.tolist()
    sections = to_numpy(batch["section"])
    section = None
    left = 0  # The tokens that are free in the current example. At 0 it is closed.
    for document in np.flatnonzero(documents.is_kept(batch)).tolist():
        first = offsets[document]
        last = offsets[document + 1]
        room = int(rooms[document])
        cost = int(costs[document])
        if sections[document] != section or _needs_new_example(last - first, cost, left, room, fills_rows):
            left = 0
        section = sections[document]

        number = 0
        while first < last:
            opens_example = left <= cost
            free = (room if opens_example else left) - cost
            if last - first <= free:
                stop = last
                left = free - (last - first)
            else:
                stop = find_end(tokens.texts.values, tokens.starts, _LINE_BREAKS, first, first + free, True)
                left = 0
            if stop > first:
                if opens_example:
                    examples.append([])
                examples[-1].append(_FilePiece(document, number, first, stop))
                first = stop
                number += 1
            elif opens_example:
                unsplittable.append(document)
                break
    return examples, unsplittable


def _needs_new_example(tokens: int, cost: int, left: int, room: int, fills_rows: bool) -> bool:
    if cost + tokens <= left:
        return False
    if fills_rows:
        return left < cost + _FEWEST_FILLING_TOKENS
    return cost + tokens <= room or left < room // _WORTH_FILLING


def _as_columns(pieces: list[_FilePiece]) -> Array:
    return np.array(pieces, np.int64).reshape(-1, len(_FilePiece._fields)).T


def _token_shares(examples: _Pieces, lengths: Array, path_lengths: Array) -> tuple[Array, Array]:
    """Each piece's document, and its share of its example: its text, path and sentinel. The last gets the rest."""
    owners, _, firsts, stops = _as_columns([piece for pieces in examples for piece in pieces])
    shares = stops - firsts + path_lengths[owners] + _FILE_SENTINELS
    edges = offsets_of([len(pieces) for pieces in examples])
    shares[edges[1:] - 1] += lengths - np.diff(offsets_of(shares)[edges])
    return owners, shares


def _last_in_repository(batch: pa.RecordBatch) -> set[int]:
    """The last kept document of each section that ends its repository."""
    kept = np.flatnonzero(documents.is_kept(batch))
    sections = to_numpy(batch["section"])[kept]
    last_in_section = kept[np.diff(sections, append=-1) != 0]
    ends_repository = to_numpy(batch["ends_repository"])[last_in_section] > 0
    return set(last_in_section[ends_repository].tolist())


def _middles(tokens: Tokens, targets: Array, choose: ChooseSpans, attempt: int) -> list[list[int]]:
    """The start and end of each target's middle, or nothing if it stays plain."""
    cuts = np.full((len(targets), 2), NO_CUT)
    infilled = targets["spans"] > 0
    cuts[infilled] = choose(tokens, targets[infilled], attempt)[:, :2]
    return [[] if start == NO_CUT else [start, end] for start, end in cuts.tolist()]


def _first_ids(parts: _Parts) -> Array:
    """The example in the ids of the first tokenization. They are only right for cuts between tokens."""
    ids = []
    for item in parts:
        ids += [text.ids for text in item] if isinstance(item, list) else [item]
    return np.concatenate(ids)


def _byte_range(tokens: Tokens, piece: _FilePiece) -> tuple[int, int]:
    end = tokens.texts.offsets[piece.document + 1] if _ends_file(tokens, piece) else tokens.starts[piece.stop]
    return tokens.starts[piece.first], end


def _ends_file(tokens: Tokens, piece: _FilePiece) -> bool:
    return bool(piece.stop == tokens.ids.offsets[piece.document + 1])


def _whole(tokens: Tokens, document: int) -> _TokenizedText:
    return _TokenizedText(tokens.texts.item(document), tokens.ids.item(document))


def _segments(tokens: Tokens, piece: _FilePiece, cuts: list[int]) -> list[_TokenizedText]:
    """A piece's text between the cuts."""
    start, end = _byte_range(tokens, piece)
    starts = tokens.starts[piece.first : piece.stop]
    edges = [(start, piece.first)]  # Each as a byte and as a token.
    for cut in cuts:
        token = piece.stop if cut == end else piece.first + int(starts.searchsorted(np.int32(cut)))
        edges.append((cut, token))
    edges.append((end, piece.stop))
    return [
        _TokenizedText(tokens.texts.values[left:right], tokens.ids.values[first:stop])
        for (left, first), (right, stop) in itertools.pairwise(edges)
    ]
