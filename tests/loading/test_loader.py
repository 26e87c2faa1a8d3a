import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datakit import DatakitError, Loader
from datakit.arrays.ragged import to_arrow, to_lists
from datakit.errors import UsageError
from datakit.loading import reader
from datakit.loading.loader import locate_batch
from datakit.shards.files import read_shard
from tests.loading.support import numbered, numbers, steps, take, write_output
from tests.outputs import edit_manifest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("data"), 100)


@given(st.data(), st.sampled_from([65_536, 100_000, 2**32]), st.sampled_from(["packed", "examples"]), st.booleans())
def test_a_batch_is_its_rows_padded(tmp_path_factory, data, vocab_size, kind, labels):
    token = st.tuples(st.sampled_from([0, 5, 65_535, vocab_size - 1]), st.sampled_from([-100, 0, 9]))
    example = st.lists(token, max_size=4).map(lambda tokens: ([t[0] for t in tokens], [t[1] for t in tokens]))
    row = st.lists(example, min_size=1, max_size=3 if kind == "packed" else 1)
    rows = data.draw(st.lists(row, min_size=1, max_size=9))
    options = {"kind": kind, "labels": labels, "vocab_size": vocab_size, "eos_id": 5, "shard_rows": 5, "batch_rows": 2}
    folder = write_output(tmp_path_factory.mktemp("rows"), {"train": rows}, 12, **options)
    (batch,) = Loader(folder, global_batch_size=10).evaluation()

    for i, row in enumerate(rows + [[]] * (10 - len(rows))):
        tokens = [
            (token, -100 if position == 0 else wanted[position] if labels else token, position, segment)
            for segment, (ids, wanted) in enumerate(row, 1)
            for position, token in enumerate(ids)
        ]
        tokens += [(5, -100, position, 0) for position in range(12 - len(tokens))]
        names = "input_ids", "labels", "position_ids", "segment_ids"
        assert list(zip(*(batch[name][i].tolist() for name in names), strict=True)) == tokens
    assert [batch[name].dtype for name in names] == [np.int64, np.int64, np.int32, np.int32]
    assert all(array.flags.c_contiguous for array in batch.values())


@pytest.mark.slow
def test_real_ranks_see_the_same_global_batches_and_each_row_once_an_epoch(data, tmp_path):
    subprocess.run([sys.executable, "-m", "tests.loading.ranks", data, tmp_path], check=True, cwd=ROOT)
    alone = np.load(tmp_path / "1.npy")
    for size in 2, 4, 8:
        assert np.array_equal(np.load(tmp_path / f"{size}.npy"), alone)
    epochs = alone[:, 0, :, 0].reshape(4, 100)  # 25 steps of 16 rows: the epochs end inside batches.
    assert (np.sort(epochs) == np.arange(1, 101)).all()
    assert len(set(map(tuple, epochs))) == 4


def test_the_order_never_changes_between_releases(data):
    assert steps(Loader(data, global_batch_size=4, seed=1), 24, 26) == [87, 74, 32, 39, 78, 64, 36, 70]


def test_a_mix_holds_its_proportions_in_every_batch(data, tmp_path):
    other = numbered(tmp_path, 7, first=70_000, kind="examples", vocab_size=100_000)
    loader = Loader({data: 0.75, Path(other): 0.25}, global_batch_size=8)
    assert [sum(number >= 70_000 for number in numbers([loader.batch(step)])) for step in range(50)] == [2] * 50
    assert sorted(numbers(loader.evaluation())) == [*range(1, 101), *range(70_000, 70_007)]

    for (source, shard, row), number in zip(locate_batch(loader, 9), numbers([loader.batch(9)]), strict=True):
        table = pa.Table.from_batches(read_shard(f"{[data, other][source]}/{shard.file}", shard))
        assert table["input_ids"][row][0].as_py() == number


@pytest.mark.parametrize(
    ("change", "message"), [({"fingerprint": "x"}, "another tokenizer"), ({"seq_len": 8}, "--seq-len")]
)
def test_unlike_outputs_do_not_mix(data, tmp_path, change, message):
    with pytest.raises(DatakitError, match=message):
        Loader({data: 1, numbered(tmp_path, 3, **change): 1})


@pytest.mark.parametrize("prefetch", [0, 3])
def test_a_state_resumes_at_the_next_batch(data, prefetch):
    loader = Loader(data, global_batch_size=8, prefetch=prefetch)
    batches, states = iter(loader), []
    for step in range(15):
        states.append(json.loads(json.dumps(loader.state_dict())))
        assert take(batches, 1) == steps(loader, step, step + 1)
    for step, state in enumerate(states):
        half = Loader(data, global_batch_size=8, rank=1, world_size=2)
        half.load_state_dict(state)
        loader.load_state_dict(state)
        assert take(batches, 2) == steps(loader, step, step + 2)  # The iterator that is under way follows too.
        assert take(half, 1) == steps(loader, step, step + 1)[4:]
        assert take(loader, 1) == steps(loader, step + 2, step + 3)


def test_a_state_fits_a_copy_of_the_data_and_nothing_else(data, tmp_path):
    other = numbered(tmp_path / "other", 100, first=2)
    state = Loader({data: 1, other: 2}).state_dict() | {"step": 4}
    copy = Loader({shutil.copytree(data, tmp_path / "copy"): 0.5, other: 1})
    copy.load_state_dict(state)
    assert copy.step == 4
    for loader, message in [
        (Loader(other), "fingerprint"),
        (Loader({data: 2, other: 1}), "fingerprint"),
        (Loader({data: 1, other: 2}, seed=1), "seed 0, not 1"),
        (Loader({data: 1, other: 2}, global_batch_size=8), "global_batch_size 256, not 8"),
    ]:
        with pytest.raises(DatakitError, match=message):
            loader.load_state_dict(state)
    for damaged in {"step": 1}, state | {"sources": [1]}, state | {"sources": state["sources"][:1]}:
        with pytest.raises(DatakitError, match="not a Loader's state"):
            copy.load_state_dict(damaged)


def test_batches_are_read_ahead_in_the_background(data, monkeypatch):
    reads, threads, read = threading.Semaphore(0), set(), reader.RowReader.read

    def watched(self, rows):
        threads.add(threading.current_thread())
        reads.release()
        return read(self, rows)

    monkeypatch.setattr(reader.RowReader, "read", watched)
    batches = iter(Loader(data))
    next(batches)
    assert all(reads.acquire(timeout=60) for _ in range(3))
    batches.close()
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()


def test_memory_is_never_reused_while_any_part_of_a_batch_is_held(data):
    import torch

    loader = Loader(data, global_batch_size=8)
    held = [torch.from_numpy(batch["input_ids"])[:, 0] for batch in itertools.islice(loader, 200)]
    held += [loader.batch(step)["input_ids"][:, 0] for step in range(200, 220)]
    assert np.concatenate(held).tolist() == steps(loader, 220)


@pytest.mark.parametrize("world_size", [1, 3, 8])
@pytest.mark.parametrize("limit", [None, 1, 50, 1000])
def test_evaluation_sees_each_row_once_in_equal_steps(data, world_size, limit):
    loaders = [Loader(data, "train", 24, rank, world_size) for rank in range(world_size)]
    passes = [list(loader.evaluation(limit)) for loader in loaders]
    assert sorted(numbers(itertools.chain(*passes))) == list(range(1, 101))[:limit]
    assert len({len(batches) for batches in passes}) == 1
    assert {batch["labels"].shape for batches in passes for batch in batches} == {(24 // world_size, 4)}


def test_a_billion_rows_open_at_once_and_map_only_what_is_read(tmp_path, monkeypatch):
    folder = numbered(tmp_path, 10_000, shard_rows=10_000, batch_rows=4000, vocab_size=20_000)
    edit_manifest(folder, lambda manifest: manifest.update(shards=manifest["shards"] * 100_000))
    monkeypatch.setattr(reader, "MAPPED_SHARDS", 300)

    def maps():
        return Path("/proc/self/maps").read_text().count(folder)

    loader = Loader(folder)
    assert (loader.rows, maps()) == (10**9, 0)
    loader.batch(0)
    descriptors = len(os.listdir("/proc/self/fd"))
    tracemalloc.start()
    for step in 1, 10**6, 10**12:
        assert numbers([loader.batch(step)]) == [row + 1 for _, _, row in locate_batch(loader, step)]
    assert tracemalloc.get_traced_memory()[1] < 20e6
    tracemalloc.stop()
    assert maps() == 300
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_it_imports_no_framework(data):
    code = "import sys, datakit; next(iter(datakit.Loader(sys.argv[1]))); assert not {'torch', 'jax'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code, data], check=True, timeout=300)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_batch_size": 10, "world_size": 4}, "multiple of 4"),
        ({"global_batch_size": 0}, "global_batch_size"),
        ({"global_batch_size": 2.5}, "whole number"),
        ({"rank": 2, "world_size": 2}, "rank must be a whole number from 0 to 1"),
        ({"path": {}}, "mix"),
        ({"path": ["a", "b"]}, "mix"),
        ({"path": {"a": 0}}, "weight of a"),
        ({"path": {"a": float("nan")}}, "weight of a"),
    ],
)
def test_wrong_arguments_are_named(data, options, message):
    with pytest.raises(UsageError, match=message):
        Loader(**{"path": data} | options)


def test_missing_data_is_named(data, tmp_path):
    with pytest.raises(DatakitError, match='Did you mean "train"'):
        Loader(data, "trian")
    with pytest.raises(DatakitError, match="no rows"):
        Loader(numbered(tmp_path, 0))
    with pytest.raises(UsageError, match="step"):
        Loader(data).batch(-1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: os.remove(f"{folder}/train/data-00001.arrow"), "missing"),
        (lambda folder: os.truncate(f"{folder}/train/data-00001.arrow", 100), "100 bytes"),
        (lambda folder: edit_manifest(folder, lambda manifest: manifest["shards"][1].update(rows=9)), "has 4 rows"),
    ],
)
def test_a_damaged_shard_is_named(tmp_path, damage, message):
    damage(numbered(tmp_path, 20))
    with pytest.raises(DatakitError, match=f"data-00001.arrow.*{message}"):
        take(Loader(tmp_path), 1)


@pytest.mark.parametrize(
    ("offsets", "lengths"), [([0, 2**30, 6], [3, 3]), ([0, 5, 6], [5, 1]), ([0, 3, 6], [2**30, 3]), ([0, 3, 6], [2, 3])]
)
def test_offsets_and_lengths_are_checked_before_they_are_followed(tmp_path, offsets, lengths):
    columns = {
        "input_ids": to_lists(to_arrow(np.arange(6, dtype=np.uint16)), np.array(offsets)),
        "seq_lengths": to_lists(to_arrow(np.array(lengths, np.int32)), np.arange(3)),
    }
    batch = pa.record_batch(columns)
    path = Path(numbered(tmp_path, 2), "train/data-00000.arrow")
    with pa.ipc.new_stream(str(path), batch.schema) as stream:
        stream.write_batch(batch)
    edit_manifest(tmp_path, lambda manifest: manifest["shards"][0].update(bytes=path.stat().st_size))
    with pytest.raises(DatakitError, match=r"data-00000.arrow: row 0 is damaged"):
        list(Loader(tmp_path).evaluation())
