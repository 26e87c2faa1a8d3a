"""The related snippets for a mask, from the other files of its repository, by the picker that training uses."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from datakit.arrays.ragged import from_texts
from datakit.evaluation.documents import Document
from datakit.infilling.related import NO_CHUNK, Picker
from datakit.infilling.requests import Snippet

# In training, snippets come from about 4 MB of neighbouring files.
_FOLDER_BYTES = 1 << 20
_REPOSITORY_BYTES = 3 << 20

_Place = tuple[str | None, str | None]  # A repository, and a folder in it or None for all of it.


class Neighbours:
    """Keeps the first files of each masked document's folder and repository, and no others."""

    def __init__(self, masked: list[Document], everything: Iterable[Document]) -> None:
        room: dict[_Place, int] = {}
        for document in masked:
            room[_folder(document)] = _FOLDER_BYTES
            room[document.repository, None] = _REPOSITORY_BYTES
        self._files: dict[_Place, list[Document]] = defaultdict(list)
        for document in everything:
            for place in (_folder(document), (document.repository, None)):
                if document.path and len(document.text) <= room.get(place, 0):
                    room[place] -= len(document.text)
                    self._files[place].append(document)

    def snippets(self, document: Document, start: int, stop: int) -> list[Snippet]:
        """The best first."""
        near = [*self._files[_folder(document)], *self._files[document.repository, None]]
        others = {other.source: other for other in near if other.source != document.source}
        files = [document, *others.values()]
        texts = from_texts(file.text for file in files)
        paths = [file.path or "" for file in files]
        picker = Picker(texts, paths, np.zeros(len(files), np.int64), np.arange(len(files)) > 0)
        (picked,) = picker.pick(np.zeros(1, np.int64), np.array([start]), np.array([stop]))
        documents, starts, stops = (column[picked[picked != NO_CHUNK]].tolist() for column in picker.chunks)
        return [
            Snippet(paths[number], texts.values[first:last].tobytes().decode())
            for number, first, last in zip(documents, starts, stops, strict=True)
        ]


def _folder(document: Document) -> _Place:
    return document.repository, posixpath.dirname(document.path or "")
