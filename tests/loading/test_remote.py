"""Rows from a URL. Most tests use fsspec's memory file system; those about requests use an S3 server on loopback."""

import hashlib
import itertools
import json
import os
import pickle
import random
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
import s3fs
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.s3_server import S3Server
from datakit import DatakitError, Loader, storage
from datakit.loading import remote
from tests.loading.support import numbered, steps, take, write_output
from tests.outputs import edit_manifest

SHARD = "train/data-00001.arrow"
EITHER_OUTPUT = pytest.mark.parametrize("has_index", [True, False], ids=["with an index", "older"])


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_SECONDS", (0.001,) * len(remote.RETRY_SECONDS))


def remove_index(folder):
    files = list(Path(folder).glob("*/rows-*.index"))
    assert files
    for file in files:
        file.unlink()


def upload(folder, has_index=True):
    if not has_index:
        remove_index(folder)
    url = f"memory://{folder}"
    fsspec.filesystem("memory").put(str(folder), url, recursive=True)
    return url


def replace(url, data):
    fsspec.filesystem("memory").pipe_file(url, data)


def everything(loader):
    return list(loader.evaluation())


@settings(max_examples=25)
@given(st.data(), st.sampled_from([1000, 2**32]), st.sampled_from(["packed", "examples"]), st.booleans(), st.booleans())
def test_remote_batches_equal_local_ones(tmp_path_factory, data, vocab_size, kind, labels, has_index):
    token = st.tuples(st.sampled_from([0, 5, vocab_size - 1]), st.sampled_from([-100, 9]))
    example = st.lists(token, max_size=4).map(lambda tokens: ([t[0] for t in tokens], [t[1] for t in tokens]))
    row = st.lists(example, min_size=1, max_size=3 if kind == "packed" else 1)
    rows = data.draw(st.lists(row, min_size=1, max_size=12))
    options = {"kind": kind, "labels": labels, "vocab_size": vocab_size, "shard_rows": 7, "batch_rows": 2}
    folder = write_output(tmp_path_factory.mktemp("rows"), {"train": rows}, 12, **options)
    fetching = Loader(upload(folder, has_index), global_batch_size=10)
    local = Loader(folder, global_batch_size=10)
    np.testing.assert_equal(everything(fetching), everything(local))
    np.testing.assert_equal(fetching.batch(7), local.batch(7))
    assert fetching.state_dict() == local.state_dict()


def test_a_state_of_release_0550619_resumes_from_a_url_with_that_releases_batches():
    outputs = Path(__file__).parents[1] / "fixtures/released/0550619/outputs"
    loader = Loader({upload(outputs / "packed"): 3, upload(outputs / "draws"): 1}, global_batch_size=2, seed=7)
    loader.load_state_dict({"step": 9, "fingerprint": "e325e6dc80c53551", "seed": 7, "global_batch_size": 2})
    labels = json.dumps([batch["labels"].tolist() for batch in itertools.islice(loader, 12)])
    assert hashlib.sha256(labels.encode()).hexdigest()[:16] == "96e7929fbfa3b9bd"


def test_a_mix_may_be_partly_remote_and_can_be_pickled(tmp_path):
    first = numbered(tmp_path / "first", 40)
    second = numbered(tmp_path / "second", 9, first=100)
    loader = Loader({upload(first): 2, second: 1}, global_batch_size=6)
    expected = Loader({first: 2, second: 1}, global_batch_size=6)
    assert take(loader, 3) == steps(expected, 3)
    assert take(pickle.loads(pickle.dumps(loader)), 3) == steps(expected, 3, 6)


def test_no_change_to_one_byte_gives_a_wrong_batch(tmp_path):
    rows = [[([3, 4], [-100, 4]), ([5, 6, 7], [5, 6, 7])], [([8, 9], [8, 9])]]
    folder = write_output(tmp_path, {"train": rows}, 6, labels=True)
    expected = everything(Loader(folder, global_batch_size=2))
    url = upload(folder)
    refused = 0
    for file in (*tmp_path.glob("train/*.arrow"), *tmp_path.glob("train/*.index")):
        sound = file.read_bytes()
        for place in range(len(sound)):
            replace(f"memory://{file}", sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])
            try:
                np.testing.assert_equal(everything(Loader(url, global_batch_size=2, prefetch=0)), expected)
            except DatakitError as error:
                assert "data-00000.arrow" in str(error)
                refused += 1
        replace(f"memory://{file}", sound)
    assert refused > 7 * (2 + 4)  # Each byte of the ids and of the labels, and more.


@EITHER_OUTPUT
@pytest.mark.parametrize("change", ["removed", "shortened", "other rows of the same size"])
def test_a_shard_that_changes_during_a_run_is_named(tmp_path, has_index, change):
    url = upload(numbered(tmp_path, 48), has_index)
    loader = Loader(url, global_batch_size=16)
    everything(loader)
    if change == "removed":
        storage.remove(f"{url}/{SHARD}")
    elif change == "shortened":
        replace(f"{url}/{SHARD}", (tmp_path / SHARD).read_bytes()[:900])
    else:
        other = (tmp_path / "train/data-00002.arrow").read_bytes()
        assert len(other) == (tmp_path / SHARD).stat().st_size
        replace(f"{url}/{SHARD}", other)
    with pytest.raises(DatakitError, match=SHARD):
        everything(loader)


@EITHER_OUTPUT
def test_a_shard_that_is_not_the_manifests_is_named(tmp_path, has_index):
    edit_manifest(numbered(tmp_path, 20), lambda manifest: manifest["shards"][1].update(rows=9))
    url = upload(tmp_path, has_index)
    with pytest.raises(DatakitError, match=f"{SHARD}: has 4 rows"):
        everything(Loader(url))
    replace(f"{url}/{SHARD}", b"too short")
    with pytest.raises(DatakitError, match=f"{SHARD}: has 9 bytes"):
        everything(Loader(url))


def test_short_replies_are_retried_and_a_lasting_failure_is_named(tmp_path, monkeypatch):
    url = upload(numbered(tmp_path, 20))
    loader = Loader(url, global_batch_size=1)
    cat_file = MemoryFileSystem.cat_file
    replies = itertools.cycle([lambda data: data[:-1], lambda data: data])
    monkeypatch.setattr(MemoryFileSystem, "cat_file", lambda *given, **span: next(replies)(cat_file(*given, **span)))
    assert steps(loader, 20) == steps(Loader(tmp_path, global_batch_size=1), 20)

    replies = itertools.repeat(lambda data: data[:-1])
    with pytest.raises(DatakitError, match=r"train/.*got 23 of the 24 bytes"):
        loader.batch(0)
    replies = itertools.repeat(lambda data: data + b"the rest of the file")
    with pytest.raises(DatakitError, match="cannot send a part of a file"):
        loader.batch(0)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its bucket `data` holds `new`, of 200 rows of up to 2,048 tokens, and `older`, the same with no row index."""
    root = tmp_path_factory.mktemp("s3")
    draw = random.Random(0)
    examples = [draw.choices(range(1000), k=draw.randint(900, 1024)) for _ in range(400)]
    rows = [[(ids, ids) for ids in examples[i : i + 2]] for i in range(0, 400, 2)]
    write_output(root / "data/new", {"train": rows}, 2048, shard_rows=50, batch_rows=30)
    remove_index(shutil.copytree(root / "data/new", root / "data/older"))
    with S3Server(root).in_a_thread() as server, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in server.environment.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield server
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.mark.parametrize("name", ["new", "older"])
def test_a_rank_fetches_little_more_than_its_own_rows(server, name):
    options = {"global_batch_size": 32, "rank": 3, "world_size": 8}
    server.bytes_sent = 0
    loader = Loader(f"s3://data/{name}", prefetch=0, **options)
    batches = list(itertools.islice(loader, 6))
    np.testing.assert_equal(batches, list(itertools.islice(Loader(server.root / "data/new", **options), 6)))
    used = 2 * sum(np.count_nonzero(batch["segment_ids"]) for batch in batches)
    assert used < server.bytes_sent < 1.2 * used


def test_a_row_of_two_examples_takes_three_requests_and_its_shard_one_for_each_record_batch(server):
    loader = Loader("s3://data/new", global_batch_size=10, prefetch=0)
    server.requests = 0
    next(loader.evaluation())
    assert server.requests == 10 * 3 + 2


def test_throttling_errors_and_cut_replies_are_retried(server):
    loader = Loader("s3://data/new", global_batch_size=8)
    server.faults[:] = ["throttle", "cut", "error"] * 4
    np.testing.assert_equal(loader.batch(0), Loader(server.root / "data/new", global_batch_size=8).batch(0))
    assert server.faults == []

    loader = Loader("s3://data/new", global_batch_size=1)
    server.faults[:] = ["error"] * 12  # More than s3fs or botocore would retry.
    assert steps(loader, 1) == steps(Loader(server.root / "data/new", global_batch_size=1), 1)


def test_a_shard_that_is_missing_or_shortened_on_s3_is_named(server):
    folder = shutil.copytree(server.root / "data/new", server.root / "data/damaged")
    loader = Loader("s3://data/damaged", global_batch_size=1, prefetch=0)
    next(loader.evaluation())
    os.truncate(folder / "train/data-00000.arrow", 100)
    with pytest.raises(DatakitError, match=r"data-00000\.arrow: has 100 bytes"):
        next(loader.evaluation())
    os.remove(folder / "train/data-00000.arrow")
    with pytest.raises(DatakitError, match=r"data-00000\.arrow: this file is missing"):
        next(loader.evaluation())


def test_an_older_shard_that_is_replaced_on_s3_is_named(server):
    loader = Loader("s3://data/older", global_batch_size=2)
    list(loader.evaluation(2))
    os.utime(server.root / "data/older/train/data-00000.arrow")  # The server makes the ETag from this time.
    with pytest.raises(DatakitError, match=r"data-00000\.arrow: has changed"):
        list(loader.evaluation(2))


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork.*")
def test_forked_workers_make_their_own_connections(server):
    from torch.utils.data import DataLoader

    loader = Loader("s3://data/new", global_batch_size=1)
    expected = steps(loader, 4)
    assert take(DataLoader(loader, batch_size=None, num_workers=2, multiprocessing_context="fork"), 4) == expected
