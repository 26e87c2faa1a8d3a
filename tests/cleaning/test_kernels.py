"""Each kernel against a few lines of obvious Python."""

import itertools

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datakit.arrays.ragged import from_texts, offsets_of
from datakit.cleaning import candidates, verdicts
from datakit.cleaning.contamination import StringIndex
from datakit.cleaning.scratch import read_each, write_joined
from datakit.cleaning.settings import DeduplicationSettings
from datakit.cleaning.signatures import Sketcher, Sketches, band_rows
from datakit.cleaning.spaces import squeeze
from tests.cleaning.support import code, edited, jaccard, shingles

SPACES = "".join(filter(str.isspace, map(chr, range(0x110000))))


def sketch(texts, settings, seed=0):
    return Sketcher(settings, seed).sketch(from_texts(texts), from_texts(texts))


@given(st.lists(st.text(st.sampled_from(SPACES + "a\0é¢—、ሴ😀") | st.characters(codec="utf-8"))))
def test_squeezing_is_splitting_and_joining(texts):
    squeezed = squeeze(from_texts(texts))
    assert [squeezed.text(i) for i in range(squeezed.size)] == ["".join(text.split()) for text in texts]


def test_squeezing_every_pattern_of_spaces_in_a_long_text():
    text = "".join(map("".join, itertools.product(*(letter + " " for letter in "abcdefgh")))) * 3
    assert squeeze(from_texts([text])).text(0) == text.replace(" ", "")


@given(st.lists(st.text("ab _(é你好กั𠀀한", max_size=12), min_size=2, max_size=20), st.integers(1, 3))
def test_signatures_are_equal_just_where_the_shingles_are(texts, ngram):
    sketches = sketch(texts, DeduplicationSettings(ngram=ngram))
    for (i, first), (j, second) in itertools.combinations(enumerate(texts), 2):
        is_copy = "".join(first.split()) == "".join(second.split())
        assert (sketches.digests[i] == sketches.digests[j]).all() == is_copy
        ours, theirs = shingles(first, ngram), shingles(second, ngram)
        expected = ours == theirs and (bool(ours) or is_copy)
        assert (sketches.signatures[i] == sketches.signatures[j]).all() == expected
        assert (sketches.keys[i, 1:] == sketches.keys[j, 1:]).all() == expected


@pytest.mark.parametrize("lines", [3, 40, 600])
def test_signatures_estimate_jaccard_as_independent_permutations_would(lines):
    errors = []
    for seed in range(120):
        first = code(seed, lines)
        second = edited(first, seed / 400, seed)
        ours, theirs = sketch([first, second], DeduplicationSettings(), seed).signatures
        chance = (255 * jaccard(first, second) + 1) / 256
        errors.append(((ours == theirs).mean() - chance) / (chance * (1 - chance) / 256) ** 0.5)
    assert abs(np.mean(errors)) < 0.3
    assert 0.75 < np.std(errors) < 1.25


def test_default_bands():
    assert band_rows(DeduplicationSettings()) == 8
    assert band_rows(DeduplicationSettings(threshold=1.0)) == 256


def grouped(folder, portions, tasks):
    """For portions of documents with two small numbers as keys: the files of members, and the portions' starts."""
    firsts = offsets_of(list(map(len, portions))).tolist()
    spread = [np.array(rows, np.uint64).reshape(-1, 2) * np.uint64((2**64 - 1) // 29) for rows in portions]
    slices = enumerate(map(candidates.sliced, spread))
    files = [write_joined(folder, f"keys-{i}", [data], sizes) for i, (data, sizes) in slices]
    shares = enumerate(candidates.shares((tasks << 20) - 1))
    return [candidates.group(folder, f"members-{i}", files, firsts, share, 100).file for i, share in shares], firsts


PORTIONS = st.lists(st.lists(st.tuples(st.integers(0, 14), st.integers(15, 29)), max_size=6), min_size=1, max_size=3)


@given(PORTIONS, st.sampled_from([1, 3]))
def test_grouping_by_slices_finds_every_shared_key(portions, tasks):
    folder = "memory://grouping"
    files, firsts = grouped(folder, portions, tasks)
    found = []
    for i, first in enumerate(firsts[:-1]):
        members = np.frombuffer(b"".join(read_each(folder, files, i, i + 1)), candidates.MEMBER)
        found += zip((members["row"] + first).tolist(), members["first"].tolist(), strict=True)
    rows = list(itertools.chain(*portions))
    holders = [[number for number, row in enumerate(rows) if key in row] for key in range(30)]
    assert sorted(found) == sorted((number, bucket[0]) for bucket in holders if len(bucket) > 1 for number in bucket)


@given(PORTIONS, st.integers(1, 6))
def test_parts_hold_whole_components(portions, part_size):
    folder = "memory://dividing"
    parts = candidates.divide(folder, "parts", *grouped(folder, portions, 2), part_size)
    rows = list(itertools.chain(*portions))
    connected = []
    for number, row in enumerate(rows):
        touched = [each for each in connected if any(set(row) & set(rows[other]) for other in each)]
        connected = [each for each in connected if each not in touched] + [{number}.union(*touched)]
    connected = [each for each in connected if len(each) > 1]
    found = np.frombuffer(parts.file.read(folder, 0, len(portions)), candidates.PART).tolist()
    part_of = dict(zip(sorted(set().union(*connected)), found, strict=True))
    assert set(found) == set(range(parts.count)) or not found
    for each in connected:
        [part] = {part_of[number] for number in each}
        assert found.count(part) <= max(part_size, len(each))


def judge(ranks, digests, signatures, keys, on_disk):
    """Each duplicate's keeper, and whether it is an exact copy of that."""
    count = len(ranks)
    names = pa.array(map(str, range(count)), pa.large_string())
    batch = candidates.signed_batch(names, ranks, Sketches(digests, signatures, None))
    batch = batch.append_column("number", pa.array(range(count), pa.int64()))
    batch = batch.append_column("keys", pa.array(keys, pa.large_list(pa.int64())))
    judge = verdicts.Judge(candidates.CandidateSizes(count, 2 * count, 7 * count, 40), 10, 0.7, on_disk)
    found = {}
    for rank in set(ranks.tolist()):
        numbers, is_exact, keepers = judge.judge(batch.filter(ranks == rank))
        found |= {number: (int(keepers.text(i)), is_exact[i]) for i, number in enumerate(numbers)}
    return found


@given(st.integers(0, 10**6), st.integers(1, 40), st.booleans())
def test_survivors_are_those_of_a_greedy_pass(seed, count, on_disk):
    draw = np.random.default_rng(seed)
    ranks = draw.integers(0, 3, count, np.uint8)
    texts = draw.integers(0, 30, count)
    signatures = draw.integers(0, 2, (30, 10), np.uint8)[texts]
    groups = [np.flatnonzero((draw.random(30) < 0.3)[texts]) for _ in range(6)]
    digests = np.stack([texts // 6, texts % 6], 1)  # Different texts share the half that is a key.
    groups += [np.flatnonzero(digests[:, 0] == half) for half in range(5)]
    keys = [[(key + 5) % 11 for key, group in enumerate(groups) if i in group] for i in range(count)]
    found = judge(ranks, digests, signatures, keys, on_disk)

    judged = {}
    fate = {}
    for i in sorted(range(count), key=lambda i: ranks[i]):
        if texts[i] not in fate:
            alike = (signatures == signatures[i]).sum(axis=1)
            met = [(j, keeper) for j, keeper in judged.items() if any(i in group and j in group for group in groups)]
            direct = [(-alike[j], j) for j, keeper in met if j == keeper and alike[j] >= 7]
            following = [(-alike[j], keeper) for j, keeper in met if alike[j] >= 8 and alike[keeper] >= 6]
            judged[i] = fate[texts[i]] = min(direct or following or [(0, i)])[1]
    assert found == {i: (fate[text], texts[fate[text]] == text) for i, text in enumerate(texts) if fate[text] != i}


@given(st.data(), st.lists(st.text("abé", min_size=23, max_size=40), min_size=1, max_size=5))
def test_finder_is_the_in_operator(data, strings):
    cut = [part for string in strings for part in (string, string[1:], string[:-1], " \n".join(string))]
    pieces = st.lists(st.sampled_from(cut) | st.text("ab \t", max_size=9), max_size=4).map("".join)
    texts = data.draw(st.lists(pieces, max_size=8))
    expected = [next((i for i, s in enumerate(strings) if s in "".join(text.split())), -1) for text in texts]
    assert StringIndex(strings).find(from_texts(texts)).tolist() == expected
