"""Each document's digest, its MinHash signature, and the keys by which similar documents are found.

1. Each word is hashed. A word is a run of letters, digits, underscores and characters outside ASCII. In a script
   without spaces, each character starts one.
2. Each *shingle*, a run of `ngram` words, is hashed.
3. For each permutation of the hashes, the least is kept. Two documents agree in a minimum with a probability equal to
   the Jaccard similarity of their shingles, so 256 minima estimate 0.7 with a standard error of 0.03.
4. The minima are cut into *bands* (32 of 8 at the defaults), and each band is hashed to a key. Only documents that
   share a key are compared: 85% of the pairs at 0.7, and all but 4 in 100,000 at 0.85.
"""

import itertools
import unicodedata
from functools import cache
from typing import NamedTuple

import numpy as np
import xxhash

from datakit.arrays.kernels import Array, kernel
from datakit.arrays.ragged import Ragged
from datakit.arrays.randomness import draw, seed_key
from datakit.arrays.utf8 import THREE_BYTE_LEAD, decode
from datakit.cleaning.settings import DeduplicationSettings
from datakit.cleaning.spaces import squeeze

_BYTE_VALUES = 256
_SHINGLES_AT_ONCE = 8  # In each pass over the signature.
_MOST_MISSED = 0.2  # Of the pairs right at the threshold.
_ALL_ONES = np.uint64(2**64 - 1)
_NO_MINIMUM = 2**32 - 1
_BYTE_MULTIPLIER = np.uint32(0x9E3779B1)  # Spreads a minimum's low bits into its top byte.
_SHINGLE_BASE = np.uint64(0x9FB21C651E98DF25)
_WORD_ROTATION = np.uint64(7)
_SHINGLE_SHIFT = np.uint64(29)

# The scripts that are written without spaces between words. First, ideographs and syllables with their punctuation.
_SYLLABIC = (
    range(0x1200, 0x13A0),  # Ethiopic, which separates its words with a sign of its own.
    range(0x2E80, 0x2FE0),  # Radicals
    range(0x3000, 0xA4D0),  # Chinese, Japanese, Bopomofo and Yi
    range(0xF900, 0xFB00),  # Compatibility ideographs
    range(0xFF66, 0xFF9E),  # Half-width katakana
    range(0x17000, 0x18D80),  # Tangut and Khitan
    range(0x1AFF0, 0x1B300),  # Historic kana and Nüshu
    range(0x20000, 0x33480),  # Rare ideographs
)
# Here a letter keeps its vowel signs and tone marks. Otherwise a shingle would be too short to tell texts apart.
_WITH_MARKS = (
    range(0x0E00, 0x10A0),  # Thai, Lao, Tibetan and Myanmar
    range(0x1780, 0x1800),  # Khmer
    range(0x1950, 0x1AB0),  # Tai Le, New Tai Lue, Buginese and Tai Tham
    range(0x1B00, 0x1C00),  # Balinese, Sundanese and Batak
    range(0xA840, 0xA880),  # Phags-pa
    range(0xA980, 0xAAE0),  # Javanese, Cham, Tai Viet and more of Myanmar
    range(0x11700, 0x11750),  # Ahom
)


class Sketches(NamedTuple):
    """One row for each document."""

    digests: Array  # 2 x uint64: a hash of the text without its white space.
    signatures: Array  # One byte of each minimum. Bytes that agree by chance raise a similarity of 0.7 by 0.001.
    keys: Array  # uint64: half the digest, then a hash of each band of whole minima.


def band_rows(settings: DeduplicationSettings) -> int:
    """The longest band with which a pair right at the threshold still shares a band four times in five.

    Sharing one only leads to a comparison of signatures, so short bands cost time and no precision.
    """
    longest = 1
    for rows in range(1, settings.permutations + 1):
        bands = settings.permutations // rows
        missed = (1 - settings.threshold**rows) ** bands
        if missed <= _MOST_MISSED:
            longest = rows
    return longest


class Sketcher:
    def __init__(self, settings: DeduplicationSettings, seed: int) -> None:
        self._ngram = settings.ngram
        self._band_rows = band_rows(settings)
        self.width = settings.permutations if settings.dedup == "near" else 0
        self.keys = 1 + self.width // self._band_rows

        numbers = _random_numbers(seed_key(seed), _BYTE_VALUES + self.width)
        characters = [chr(byte) for byte in range(_BYTE_VALUES)]
        in_word = np.array([not each.isascii() or each.isalnum() or each == "_" for each in characters])
        self._byte_values = np.where(in_word, numbers[:_BYTE_VALUES] | np.uint64(1), np.uint64(0))
        self._continues = np.where(in_word, _ALL_ONES, np.uint64(0))
        self._multipliers = numbers[_BYTE_VALUES:].astype(np.uint32) | np.uint32(1)

    def sketch(self, exact_texts: Ragged, texts: Ragged) -> Sketches:
        """The digests are of `exact_texts`, and the signatures of `texts`. The two differ only for chats."""
        digests = _digests(squeeze(exact_texts))
        signatures = np.empty((texts.size, self.width), np.uint8)
        keys = np.empty((texts.size, self.keys), np.uint64)
        keys[:, 0] = digests[:, 0]
        if self.width:
            tables = (self._byte_values, self._continues, _word_starts(), self._multipliers)
            _sign(texts.values, texts.offsets, *tables, self._ngram, self._band_rows, signatures, keys)
        return Sketches(digests, signatures, keys)


def _digests(texts: Ragged) -> Array:
    data = texts.values.data
    offsets = texts.offsets.tolist()
    digests = [xxhash.xxh3_128_digest(data[start:stop]) for start, stop in itertools.pairwise(offsets)]
    return np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)


@kernel
def _random_numbers(key: np.uint64, count: int) -> Array:
    numbers = np.empty(count, np.uint64)
    for i in range(count):
        numbers[i] = draw(key, np.uint64(i))
    return numbers


@kernel
def _sign(
    data: Array,
    offsets: Array,
    byte_values: Array,
    continues: Array,
    starts: Array,
    multipliers: Array,
    ngram: int,
    rows: int,
    signatures: Array,
    keys: Array,
) -> None:
    """Fill `signatures`, and `keys` from its second column on."""
    longest = 0
    for document in range(len(keys)):
        longest = max(longest, offsets[document + 1] - offsets[document])
    most_words = longest // 2 + 1
    hashes = np.empty(most_words + 1 + _SHINGLES_AT_ONCE, np.uint64)
    minima = np.empty(len(multipliers), np.uint32)
    for document in range(len(keys)):
        text = data[offsets[document] : offsets[document + 1]]
        words = _hash_words(text, byte_values, continues, starts, hashes)
        if words >= ngram:
            shingles = _hash_shingles(hashes, words, ngram)
        else:  # Its digest stands in for a shingle, so it resembles only its exact copies.
            shingles = 1
            hashes[0] = keys[document, 0]
        for i in range(_SHINGLES_AT_ONCE):  # Fill the last pass with repeats, which change no minimum.
            hashes[shingles + i] = hashes[0]
        _minimize(hashes, shingles, multipliers, minima)
        for i in range(len(minima)):
            signatures[document, i] = np.uint32(minima[i] * _BYTE_MULTIPLIER) >> 24
        for band in range(keys.shape[1] - 1):
            key = np.uint64(band)
            for i in range(band * rows, (band + 1) * rows):
                key = draw(key, np.uint64(minima[i]))
            keys[document, band + 1] = key


@kernel
def _hash_words(text: Array, byte_values: Array, continues: Array, starts: Array, hashes: Array) -> int:
    """Write each word's hash, and return their number.

    `byte_values[byte]` is random and odd for a byte of a word, else 0. `continues[byte]` is 0 if the byte ends the word
    before it, else all ones. `starts[code point]` is true if that character ends the word before it too.
    No branch depends on the ends of words, since they cannot be predicted.
    """
    count = np.uint64(0)
    word = np.uint64(0)
    in_word = np.uint64(0)
    for i in range(len(text)):
        value = byte_values[text[i]]
        mask = continues[text[i]]
        if text[i] >= THREE_BYTE_LEAD:
            point, _ = decode(text, i)
            if point < len(starts) and starts[point]:
                mask = np.uint64(0)
        hashes[count] = word
        count += in_word & ~mask
        in_word = value & np.uint64(1)
        rotated = word << _WORD_ROTATION | word >> (np.uint64(64) - _WORD_ROTATION)
        word = (rotated & mask) + value
    hashes[count] = word
    return int(np.int64(count + in_word))


@kernel
def _hash_shingles(hashes: Array, words: int, ngram: int) -> int:
    """Replace the words' hashes by a rolling hash of each run of `ngram`, and return the number of runs."""
    for i in range(words):
        hashes[i] = draw(hashes[i], np.uint64(0))
    window = np.uint64(0)
    leaving_weight = np.uint64(1)
    for i in range(ngram - 1):
        window = window * _SHINGLE_BASE + hashes[i]
        leaving_weight *= _SHINGLE_BASE
    entering = hashes[ngram - 1 : words]
    for i in range(len(entering)):
        window = window * _SHINGLE_BASE + entering[i]
        leaving = hashes[i]
        hashes[i] = window ^ (window >> _SHINGLE_SHIFT)
        window -= leaving * leaving_weight
    return len(entering)


@kernel
def _minimize(hashes: Array, count: int, multipliers: Array, minima: Array) -> None:
    """Permutation i takes a shingle's hash to `multipliers[i] * low half + high half`, in 32 bits."""
    minima[:] = _NO_MINIMUM
    halves = hashes.view(np.uint32)
    for first in range(0, 2 * count, 2 * _SHINGLES_AT_ONCE):
        h = halves[first:]
        low = (h[0], h[2], h[4], h[6], h[8], h[10], h[12], h[14])
        high = (h[1], h[3], h[5], h[7], h[9], h[11], h[13], h[15])
        for i in range(len(minima)):  # Vectorized, with the eight shingles in registers.
            least = minima[i]
            for j in range(_SHINGLES_AT_ONCE):
                least = min(least, np.uint32(multipliers[i] * low[j] + high[j]))
            minima[i] = least


@cache
def _word_starts() -> Array:
    """For each code point up to the last script without spaces: whether it starts a word."""
    starts = np.zeros(_SYLLABIC[-1].stop, bool)
    for block in _SYLLABIC:
        starts[block.start : block.stop] = True
    for block in _WITH_MARKS:
        starts[block.start : block.stop] = [not unicodedata.category(chr(point)).startswith("M") for point in block]
    return starts
