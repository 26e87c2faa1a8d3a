import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest

from datakit import DatakitError, Loader, storage
from tests.loading.support import numbered, numbers


@pytest.fixture
def outputs(tmp_path):
    """Five shards of about one size, on disk and in fsspec's memory file system."""
    local, url = numbered(tmp_path / "data", 80), f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put(local, url, recursive=True)
    yield local, url
    storage.remove(url)


def cached_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).iterdir())


def test_remote_batches_equal_local_ones_and_are_fetched_once(outputs, tmp_path):
    local, url = outputs
    expected = numbers([Loader(local).batch(0)])
    with ThreadPoolExecutor(4) as pool:
        loaders = [Loader(url, rank=rank, world_size=4, cache_dir=tmp_path / "cache") for rank in range(4)]
        assert numbers(pool.map(lambda loader: loader.batch(0), loaders)) == expected
    assert loaders[0].state_dict() == Loader(local).state_dict()

    storage.remove(f"{url}/train")
    loader = Loader(url, cache_dir=tmp_path / "cache")
    assert numbers([loader.batch(0)]) == expected
    assert numbers(loader.evaluation()) == list(range(1, 81))


def test_the_cache_stays_within_its_bound_and_spares_other_files(outputs, tmp_path):
    local, url = outputs
    size, cache = os.path.getsize(f"{local}/train/data-00000.arrow"), tmp_path / "cache"
    cache.mkdir()
    (cache / "notes.txt").touch()
    (cache / f"killed.datakit-shard.0{storage.TEMPORARY}").write_bytes(bytes(size))
    with pytest.warns(UserWarning, match="do not fit the cache"):
        loader = Loader({url: 1, local: 1}, global_batch_size=32, cache_dir=cache, cache_gb=2.5 * size / 1e9)
    twin = Loader({local + "/": 1, local: 1}, global_batch_size=32)
    for step in range(4):
        assert numbers([loader.batch(step)]) == numbers([twin.batch(step)])
        assert 2 * size <= cached_bytes(cache) <= 2.5 * size
        assert str(cache) not in Path("/proc/self/maps").read_text()  # A map would keep an evicted file's space.
    assert (cache / "notes.txt").exists()

    with pytest.warns(UserWarning), pytest.raises(DatakitError, match="Raise cache_gb"):
        Loader(url, cache_dir=tmp_path / "small", cache_gb=size / 2e9).batch(0)


def test_a_changed_or_missing_remote_shard_is_refused_and_not_cached(outputs, tmp_path):
    path = f"{outputs[1]}/train/data-00000.arrow"
    data = bytearray(storage.read_bytes(path))
    data[-20] ^= 1
    fsspec.filesystem("memory").pipe(path, bytes(data))
    loader = Loader(outputs[1], global_batch_size=4, prefetch=0, cache_dir=tmp_path / "cache")
    with pytest.raises(DatakitError, match=r"data-00000.arrow: its checksum differs"):
        next(loader.evaluation())
    assert cached_bytes(tmp_path / "cache") == 0
    storage.remove(path)
    with pytest.raises(DatakitError, match=r"data-00000.arrow: this shard is missing"):
        next(loader.evaluation())


def test_a_damaged_copy_is_fetched_again(outputs, tmp_path):
    loader = Loader(outputs[1], cache_dir=tmp_path / "cache")
    expected = numbers([loader.batch(0)])
    for path in (tmp_path / "cache").iterdir():
        os.truncate(path, 10)
    assert numbers([loader.batch(0)]) == expected
