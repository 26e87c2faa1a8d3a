"""One of eight ranks reading from object storage, beside litData: `python -m benchmarks.remote PACKED_DIR`.

The folder's shards are linked again and again until there are 10,000, and served by an S3 server on loopback that
delays each reply by 50 ms and does not limit the bandwidth. litData gets the same rows, padded, in one chunk for each
shard. The two shuffle differently: the Loader draws each row from all the data, and litData from one chunk at a time.
litData also fetches chunks far ahead, so its bytes fetched for each byte used fall as --steps grows.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from benchmarks.s3_server import S3Server

RANK = 3
RANKS = 8
GLOBAL_BATCH_SIZE = 256

# Each is the name of a folder in the bucket. "older" is an output without the row index.
CONTENDERS = {"datakit": "datakit.Loader", "older": "datakit.Loader, no index", "litdata": "litData"}

_LITDATA_VARIABLES = {
    "WORLD_SIZE": str(RANKS),
    "GLOBAL_RANK": str(RANK),
    "NNODES": str(RANKS),
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}


class Reading(NamedTuple):
    first_batch_seconds: float  # From opening the data.
    seconds: float  # For all batches but the first.
    cpu_seconds: float
    disk_bytes: int  # In the cache at the end.


def link_shards(source: Path, target: Path, count: int, with_index: bool) -> None:
    manifest = json.loads((source / "manifest.json").read_text())
    originals = itertools.cycle([shard for shard in manifest["shards"] if shard["split"] == "train"])
    (target / "train").mkdir(parents=True)
    shards = []
    for number, shard in enumerate(itertools.islice(originals, count)):
        shards.append(shard | {"file": f"train/data-{number:05d}.arrow"})
        (target / shards[-1]["file"]).symlink_to(source / shard["file"])
    for index in source.glob("train/rows-*.index") if with_index else ():
        (target / "train" / index.name).symlink_to(index)
    (target / "manifest.json").write_text(json.dumps(manifest | {"shards": shards, "counts": {}}, indent=1))


def write_chunks(source: Path, target: Path, count: int, seq_len: int) -> None:
    """Write a litData chunk for each shard with litData's own writer, and link those too."""
    import litdata
    from litdata.streaming.writer import BinaryWriter

    chunks = []
    for number, shard in enumerate(sorted(source.glob("train/data-*.arrow"))):
        rows = pa.ipc.open_stream(shard.read_bytes()).read_all()["input_ids"].to_numpy()
        padded = np.concatenate([np.pad(row, (0, seq_len - len(row))) for row in rows])
        folder = target / f"original-{number}"
        folder.mkdir(parents=True)
        writer = BinaryWriter(str(folder), chunk_bytes=2 * padded.nbytes, item_loader=litdata.TokensLoader(seq_len))
        writer[0] = padded
        writer.done()
        writer.merge()
        index = json.loads((folder / "index.json").read_text())
        chunks += [(folder / chunk["filename"], chunk) for chunk in index["chunks"]]
    index["chunks"] = []
    for number, (file, chunk) in enumerate(itertools.islice(itertools.cycle(chunks), count)):
        index["chunks"].append(chunk | {"filename": f"chunk-0-{number}.bin"})
        (target / f"chunk-0-{number}.bin").symlink_to(file)
    (target / "index.json").write_text(json.dumps(index))


def read(name: str, steps: int, seq_len: int, cache: Path) -> Reading:
    """It runs in a new process. The clock starts after the imports."""
    url = f"s3://bucket/{name}"
    batches: Iterator[Any]
    if name == "litdata":
        os.environ.update(_LITDATA_VARIABLES)
        import litdata.streaming.downloader

        litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # It has no setting for plain HTTP.
        started = time.perf_counter()
        rows = litdata.TokensLoader(seq_len)
        dataset = litdata.StreamingDataset(url, cache_dir=str(cache), item_loader=rows, shuffle=True, drop_last=True)
        batches = iter(litdata.StreamingDataLoader(dataset, batch_size=GLOBAL_BATCH_SIZE // RANKS))
    else:
        from datakit import Loader

        started = time.perf_counter()
        batches = iter(Loader(url, "train", GLOBAL_BATCH_SIZE, RANK, RANKS))
    next(batches)
    first = time.perf_counter()
    cpu = time.process_time()
    for _ in range(steps - 1):
        next(batches)
    seconds = time.perf_counter() - first
    disk_bytes = sum(file.stat().st_size for file in cache.rglob("*.bin"))
    return Reading(first - started, seconds, time.process_time() - cpu, disk_bytes)


def compare(server: S3Server, manifest: dict[str, Any], steps: int, scratch: Path) -> None:
    seq_len = manifest["seq_len"]
    rows_a_step = GLOBAL_BATCH_SIZE // RANKS
    tokens_a_step = rows_a_step * seq_len * manifest["counts"]["rows"]["fill"]
    id_bytes = 2 if manifest["tokenizer"]["vocab_size"] <= 1 << 16 else 4
    titles = ("first batch s", "tokens/s", "per CPU second", "fetched/used", "requests/row", "disk MB")
    print(f"{'':<26}" + "".join(f"{title:>16}" for title in titles))
    for name, title in CONTENDERS.items():
        server.requests = 0
        server.bytes_sent = 0
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            reading = process.submit(read, name, steps, seq_len, scratch / "cache").result()
        shutil.rmtree(scratch / "cache", ignore_errors=True)
        figures = (
            f"{reading.first_batch_seconds:.1f}",
            f"{(steps - 1) * tokens_a_step / reading.seconds:,.0f}",
            f"{(steps - 1) * tokens_a_step / reading.cpu_seconds:,.0f}",
            f"{server.bytes_sent / (steps * tokens_a_step * id_bytes):.2f}",
            f"{server.requests / (steps * rows_a_step):.3f}",
            f"{reading.disk_bytes / 1e6:.0f}",
        )
        print(f"{title:<26}" + "".join(f"{figure:>16}" for figure in figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="PACKED_DIR", type=Path, help="packed rows without labels")
    parser.add_argument("--shards", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--delay", type=float, default=0.05, help="seconds before each reply")
    arguments = parser.parse_args()
    source = arguments.folder.absolute()
    manifest = json.loads((source / "manifest.json").read_text())

    with tempfile.TemporaryDirectory() as scratch, S3Server(scratch, arguments.delay).in_a_thread() as server:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_", "LIGHTNING_"))]:
            del os.environ[name]
        os.environ.update(server.environment)
        bucket = Path(scratch, "bucket")
        link_shards(source, bucket / "datakit", arguments.shards, with_index=True)
        link_shards(source, bucket / "older", arguments.shards, with_index=False)
        write_chunks(source, bucket / "litdata", arguments.shards, manifest["seq_len"])
        compare(server, manifest, arguments.steps, Path(scratch))


if __name__ == "__main__":
    main()
