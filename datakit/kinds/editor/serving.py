"""Tokenizing the texts of many requests as the server does."""

import numpy as np

from datakit.arrays.copying import copy_ranges, take_ranges
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import Ragged, from_texts, offsets_of, read_only
from datakit.infilling.formats import Format
from datakit.infilling.requests import as_served, request_layout
from datakit.kinds.editor.columns import Column
from datakit.tokenization.encoder import Encoder


class ServedEncoder:
    def __init__(self, encoder: Encoder, format: Format) -> None:
        self._encoder = encoder
        tokenizer = encoder.tokenizer
        self.layout = request_layout(format, tokenizer.vocab, tokenizer.bos_id, tokenizer.eos_id, self._encode_one)

    def request_column(self, data: Array, starts: Array, stops: Array) -> Column:
        """The ids of each text `data[starts[i]:stops[i]]` of a request."""
        if not self._encoder.leading_space:
            return self.plain_column(data, starts, stops)
        spaces = (stops > starts).astype(np.int64)
        offsets = offsets_of(spaces + stops - starts)
        spaced = np.full(offsets[-1], ord(" "), np.uint8)
        copy_ranges(data, starts, stops - starts, spaced, offsets[:-1] + spaces)
        return self._column(Ragged(read_only(spaced), offsets))

    def answer_column(self, data: Array, starts: Array, stops: Array) -> Column:
        """The model writes these texts, so they get no leading space."""
        return self.plain_column(data, starts, stops)._replace(is_answer=True)

    def plain_column(self, data: Array, starts: Array, stops: Array) -> Column:
        return self._column(take_ranges(data, starts, stops - starts))

    def _column(self, texts: Ragged) -> Column:
        ids, is_exact = self._encoder.encode_fragments(texts, np.ones(texts.size, bool))
        return Column(ids.values, ids.offsets[:-1], ids.lengths, is_exact)

    def _encode_one(self, text: str) -> list[int]:
        served = from_texts([as_served(text, self._encoder.leading_space)])
        return list(self._encoder.encode(served, follows_cut=True).values.tolist())
