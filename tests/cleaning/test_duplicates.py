"""Which duplicates `clean` removes, judged by exact Jaccard similarity."""

import random
import unicodedata

import pytest

import datakit
from datakit.runtime.run import DataRun
from datakit.runtime.tasks import Stopped
from tests.cleaning.support import code, contents, dropped, duplicates, edited, jaccard, snapshot
from tests.outputs import jsonl


@pytest.fixture
def clean(tmp_path):
    def run(texts, **settings):
        source = jsonl(tmp_path / "a.jsonl", texts)
        datakit.clean(source, **{"out": tmp_path / "out", "overwrite": True, "workers": 1, **settings})
        return tmp_path / "out"

    return run


def test_planted_copies_go_and_files_that_share_a_licence_stay(clean):
    draw, licence = random.Random(0), code("licence", 40)
    texts = [licence + code(seed, draw.randrange(20, 90)) for seed in range(1200)]  # At most half alike.
    originals = dict(enumerate(draw.sample(range(1200), 500), 1200))
    texts += [edited(texts[original], draw.uniform(0, 0.3), copy) for copy, original in originals.items()]
    removed = duplicates(clean(texts, task_bytes=500_000))
    close = [copy for copy, original in originals.items() if jaccard(texts[copy], texts[original]) >= 0.85]
    assert len(close) > 50
    assert all(removed.get(copy) == originals[copy] for copy in close)
    assert all(jaccard(texts[gone], texts[stays]) > 0.55 for gone, stays in removed.items())
    assert min(removed) >= 1200


def test_similarity_is_not_chained(clean):
    lines = code(0, 400).splitlines(keepends=True)
    texts = ["".join(lines[start : start + 100]) for start in range(0, 300, 5)]  # Neighbours are 0.9 alike.
    removed = duplicates(clean(texts))
    assert 9 <= len(texts) - len(removed) <= 22
    assert all(stays not in removed and jaccard(texts[gone], texts[stays]) > 0.5 for gone, stays in removed.items())


def test_modes_and_reasons(clean):
    first, near = code(0), edited(code(0), 0)
    texts = [first, first.replace(" ", "").replace("\n", "\r\n\u00a0"), near, near + "\n", code(1)]
    assert contents(clean(texts, dedup="none")) == texts
    assert duplicates(clean(texts, dedup="exact")) == {1: 0, 3: 2}
    out = clean(texts)
    assert duplicates(out) == {1: 0, 2: 0, 3: 0}
    assert [row["reason"] for row in dropped(out).values()] == ["exact_duplicate", "near_duplicate", "near_duplicate"]
    assert contents(out) == [texts[0], texts[4]]


def test_threshold_ngram_and_permutations_are_obeyed(clean):
    first = code(0, 100)
    texts = [first, edited(first, 0.17), " ".join(reversed(first.split()))]
    assert 0.5 < jaccard(first, texts[1]) < 0.6
    assert duplicates(clean(texts, filters="none")) == {}
    assert duplicates(clean(texts, filters="none", threshold=0.4, permutations=100)) == {1: 0}
    assert duplicates(clean(texts, filters="none", threshold=1, ngram=1)) == {2: 0}


def test_texts_shorter_than_a_shingle_match_only_exactly(clean):
    assert duplicates(clean(["a + b", "a - b", "a+b", "{}", "[]", "{ }"], filters="none")) == {2: 0, 5: 3}


@pytest.mark.parametrize(
    "script",
    [
        *("CJK UNIFIED IDEOGRAPH-5", "CJK UNIFIED IDEOGRAPH-20", "HIRAGANA", "HALFWIDTH KATAKANA", "YI", "ETHIOPIC"),
        *("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "TAI THAM", "NEW TAI LUE", "JAVANESE", "BALINESE"),
    ],
)
def test_text_without_spaces(clean, script):
    """The alphabets come from Unicode's names."""
    alphabet = [chr(point) for point in range(0x21000) if unicodedata.name(chr(point), "").startswith(script)]
    draw = random.Random(0)
    first = "".join(draw.choices(alphabet, k=600))
    other = "".join(draw.choices(alphabet, k=600))
    copy = first[:300] + alphabet[0] + first[300:]
    assert duplicates(clean([first, other, copy], filters="none")) == {2: 0}


def test_a_filtered_document_never_displaces_its_duplicate(clean):
    out = clean(["// auto-generated\n" + code(0), code(0), ""])
    assert contents(out) == [code(0)]
    assert [(row["reason"], row["duplicate_of"]) for row in dropped(out).values()] == [
        ("generated", None),
        ("empty", None),
    ]


def test_a_duplicate_across_splits_leaves_train(tmp_path):
    splits = {
        "train": [code(0), code(1), code(2), code(3)],
        "validation": [code(3), edited(code(1), 0)],
        "test": [code(0), code(3)],
    }
    sources = [jsonl(tmp_path / f"{name}.jsonl", texts) for name, texts in splits.items()]
    datakit.clean(sources, out=tmp_path / "out", workers=1)
    assert [contents(tmp_path / "out", name) for name in splits] == [
        [code(2)],
        splits["validation"][1:],
        splits["test"],
    ]
    assert {source: row["duplicate_of"] for source, row in dropped(tmp_path / "out").items()} == {
        "train.jsonl:1": "test.jsonl:1",
        "train.jsonl:2": "validation.jsonl:2",
        "train.jsonl:4": "test.jsonl:2",
        "validation.jsonl:1": "test.jsonl:2",
    }


def test_a_held_out_share_has_no_copy_in_train(clean):
    texts = [text for seed in range(60) for text in (code(seed), edited(code(seed), 0))]
    held_out = {
        texts.index(text) // 2 for text in contents(clean(texts, dedup="none", valid_fraction=0.3), "validation")
    }
    out = clean(texts, valid_fraction=0.3)
    assert sorted(texts.index(text) // 2 for text in contents(out, "validation")) == sorted(held_out) != []
    assert [texts.index(text) // 2 for text in contents(out)] == sorted(set(range(60)) - held_out)


@pytest.mark.parametrize("ending", ["", "// {}\n"])
@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_hundred_thousand_copies(clean, ending):
    """Comparing all pairs would take hours. benchmarks/dedup.py shows that the time is linear."""
    text = code(0, 8)
    out = clean((text + ending.format(i) for i in range(100_000)), task_bytes=8 << 20)
    assert contents(out) == [text + ending.format(0)]
    assert duplicates(out) == dict.fromkeys(range(1, 100_000), 0)


def test_judging_in_parts_gives_the_same_bytes(clean, monkeypatch, tmp_path):
    """Most components fill parts together. That of the licence is larger than a part, and is judged on disk."""
    draw = random.Random(0)
    texts = [code(seed) for seed in range(60)] + [code("licence") + code(seed, 9) for seed in range(60)]
    for _ in range(200):
        text = draw.choice(texts)
        texts.append(draw.choice([text, edited(text, 0.1, draw.random())]))
    draw.shuffle(texts)
    settings = {"task_bytes": 60_000, "valid_fraction": 0.3}
    whole = snapshot(clean(texts, **settings))

    monkeypatch.setattr("datakit.cleaning.duplicates.PART_SIZE", 20)
    monkeypatch.setattr("datakit.cleaning.candidates._KEYS_PER_TASK", 4000)
    monkeypatch.setattr("datakit.cleaning.candidates._MOST_DOCUMENTS_IN_MEMORY", 0)
    stages = {}
    stage = DataRun.stage

    def watch(run, name, tasks, **options):
        is_first_try = name not in stages
        stages[name] = tasks
        if name == "judge" and is_first_try:
            raise Stopped("The rest is resumed.")
        return stage(run, name, tasks, **options)

    monkeypatch.setattr(DataRun, "stage", watch)
    with pytest.raises(Stopped):
        clean(texts, **settings, workers=2)
    datakit.clean(tmp_path / "a.jsonl", out=tmp_path / "out", workers=2, **settings)
    divided = snapshot(tmp_path / "out")
    for each in (whole, divided):  # It records when the source was written.
        del each["run.json"]
    assert divided == whole
    on_disk = [task.arguments[-1] for task in stages["judge"]]
    assert on_disk.count(True) >= 1
    assert on_disk.count(False) >= 4
