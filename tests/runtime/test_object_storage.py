"""Sources and outputs on a real S3-compatible server (moto's) on loopback."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import s3fs

import datakit
from datakit import DatakitError, Loader, storage
from datakit.runtime import lock
from tests.runtime.running import (
    DATAKIT,
    Stall,
    Workload,
    differences,
    documents,
    finished,
    free_port,
    snapshot,
    started,
    wait_until,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def s3():
    """A client of the server, which the environment leads to as well. Its bucket is `bucket`."""
    port = free_port()

    def is_up():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    words = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", port]
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        with started(words, stderr=subprocess.DEVNULL) as server:
            wait_until(is_up, 0.1)
            s3fs.S3FileSystem.clear_instance_cache()
            client = s3fs.S3FileSystem(use_listings_cache=False)
            client.mkdir("bucket")
            yield client
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return Workload(tmp_path_factory.mktemp("work"), 40, task_bytes=80_000)


@pytest.fixture
def url(s3, tmp_path):
    return f"s3://bucket/{tmp_path.name}"


def download(s3, url):
    return {name.removeprefix(url[5:] + "/"): s3.cat_file(name) for name in s3.find(url)}


def files(folder):
    return {name: data for name, data in snapshot(folder).items() if data is not None}


@pytest.mark.parametrize(("command", "workers"), [("clean", 1), ("infill", 2), ("tokenize --pack", 1), ("pack", 1)])
def test_from_s3_to_s3_gives_the_local_shards(s3, work, url, command, workers):
    s3.put(str(work.call(command)[1]), f"{url}/in", recursive=True)
    manifest = work.run(command, f"{url}/out", f"{url}/in", workers=workers)
    expected = work.reference(command)
    # These two name the sources, which were elsewhere.
    assert set(differences(download(s3, f"{url}/out"), files(expected))) <= {"manifest.json", "run.json"}
    assert manifest | {"inputs": 0} == storage.read_json(str(expected / "manifest.json")) | {"inputs": 0}
    assert not s3.list_multipart_uploads("bucket")
    before = s3.find(url, detail=True)
    assert work.run(command, f"{url}/out", f"{url}/in") == manifest
    assert s3.find(url, detail=True) == before


def test_the_loader_and_verify_read_from_s3_and_check_what_they_read(s3, work, url, tmp_path):
    local = work.reference("pack")
    s3.put(str(local), url, recursive=True)
    remote, twin = Loader(url, global_batch_size=8), Loader(local, global_batch_size=8)
    for step in (0, 1, 500):
        np.testing.assert_equal(remote.batch(step), twin.batch(step))
    datakit.verify(url)


def test_a_live_run_is_the_one_writer_and_a_killed_one_blocks_nothing(s3, work, url, tmp_path, monkeypatch):
    source, stall = tmp_path / "java", Stall(tmp_path)
    source.mkdir()
    for number, text in enumerate(documents(30)):
        (source / f"C{number:02}.java").write_text(text)
    stall.begin("C29.java")
    words = work.words("infill", url, source, workers=1, task_bytes=30_000)
    with started([*DATAKIT, *words], env=os.environ | stall.env) as run:
        wait_until(lambda: stall.caught() and s3.exists(f"{url}/.datakit/receipts/infill"), 0.1)
        with pytest.raises(DatakitError, match="another datakit run is writing here"):
            work.run("infill", url, source, overwrite=True)
        with pytest.raises(DatakitError, match="its run has not finished"):
            Loader(url)
        os.kill(run.pid, signal.SIGKILL)
    monkeypatch.setattr(lock, "_EXPIRY_SECONDS", 1e9)  # On its own machine a dead run's lease need not expire.
    work.run("infill", url, source, task_bytes=30_000)
    work.run("infill", tmp_path / "local", source, task_bytes=30_000)
    assert not differences(download(s3, url), files(tmp_path / "local"))


def test_the_lease_of_a_dead_run_on_another_machine_expires(s3, work, url, monkeypatch):
    s3.pipe_file(f"{url}/.datakit/lock-{'0' * 16}", b'{"machine": "elsewhere", "pid": 1}')
    monkeypatch.setattr(lock, "_EXPIRY_SECONDS", 1)
    work.run("pack", url)
    assert not differences(download(s3, url), files(work.reference("pack")))


def test_of_runs_that_ask_for_the_lease_at_once_one_gets_it(s3, url, monkeypatch):
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 0.1)
    start, outcomes = threading.Barrier(4), []

    def contend(_):
        start.wait()
        try:
            with lock.locked(url):
                outcomes.append("held")
                wait_until(lambda: len(outcomes) == 4, 0.05)
        except lock.Busy:
            outcomes.append("refused")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(contend, range(4)))
    assert sorted(outcomes) == ["held", "refused", "refused", "refused"]
    assert not s3.find(url)


def test_overwrite_spares_other_objects_even_if_the_url_looks_like_a_pattern(s3, work, url):
    neighbours = {f"out1/{name}": b"theirs" for name in ("manifest.json", "train/data-00000.arrow")}
    for name, data in neighbours.items():
        s3.pipe_file(f"{url}/{name}", data)
    s3.call_s3("put_object", Bucket="bucket", Key=f"{url.rpartition('/')[2]}/out[1]/")  # A console's empty folder.
    work.run("tokenize", f"{url}/out[1]")
    s3.pipe_file(f"{url}/out[1]/train/notes.txt", b"mine")
    with pytest.raises(DatakitError, match="written by `datakit tokenize`"):
        work.run("pack", f"{url}/out[1]")
    work.run("pack", f"{url}/out[1]", overwrite=True)
    ours = files(work.reference("pack")) | {"train/notes.txt": b"mine", "": b""}
    with pytest.raises(DatakitError, match="holds files that datakit did not write"):
        work.run("pack", f"{url}/out1", overwrite=True)
    assert not differences(download(s3, url), neighbours | {f"out[1]/{name}": data for name, data in ours.items()})


def test_an_upload_in_parts_appears_whole_or_not_at_all(s3, url, monkeypatch):
    monkeypatch.setattr(storage.filesystem(url), "default_block_size", 5 << 20)
    for blocks, fails in itertools.product((0, 2), (True, False)):
        path, data = f"{url}/{blocks}-{fails}", os.urandom(5 << 20) * blocks
        try:
            with storage.create(path) as file:
                file.write(data)
                assert not s3.exists(path)
                if fails:
                    raise KeyboardInterrupt
        except KeyboardInterrupt:
            del file
        assert not s3.exists(path) if fails else s3.cat_file(path) == data
    assert not s3.list_multipart_uploads("bucket")


def test_a_missing_bucket_is_named_and_not_created(s3, work):
    with pytest.raises(DatakitError, match=r"^s3://absent/out: no such bucket\. Create it"):
        work.run("pack", "s3://absent/out")
    with pytest.raises(DatakitError, match=r"^s3://absent/in.*no such"):
        work.run("infill", "s3://bucket/unused", "s3://absent/in")
    with pytest.raises(DatakitError, match=r"^s3://absent/out.*no such"):
        Loader("s3://absent/out")
    assert s3.ls("") == ["bucket"]


def test_missing_credentials(s3, work, url):
    env = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    status, stderr = finished(work.words("pack", url), env=env)
    assert status == 1 and stderr.startswith(f"error: {url}: Unable to locate credentials. Check the credentials")


def test_no_connection(s3, work, url):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        env = os.environ | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{deaf.getsockname()[1]}", "AWS_MAX_ATTEMPTS": "1"}
        status, stderr = finished(["pack", url, "--out", f"{url}-packed"], env=env)
    assert status == 1 and stderr.startswith(f"error: {url}/manifest.json: Could not connect") and "network" in stderr
