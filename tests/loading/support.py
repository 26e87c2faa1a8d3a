"""Small outputs with known rows, written straight through datakit.shards."""

import itertools

import msgspec
import pyarrow as pa

from datakit.shards.examples import id_dtype, shard_schema
from datakit.shards.files import shard_file, write_shard
from datakit.shards.manifest import TokenManifest
from datakit.shards.output import write_manifest


def write_output(folder, splits, seq_len, *, kind="packed", labels=False, shard_rows=16, batch_rows=5, **tokenizer):
    """`splits` maps a name to rows. A row is a list of examples, and an example is `(ids, labels)`."""
    about = {"name": "tiny", "fingerprint": "tiny", "vocab_size": 1000, "eos_id": 0, "bos_id": None, "pad_id": None}
    about |= {"added": [], **tokenizer}
    schema = shard_schema(kind, id_dtype(about["vocab_size"]), labels)
    shards = []
    for split, rows in splits.items():
        records = [
            {
                "input_ids": list(itertools.chain.from_iterable(ids for ids, _ in row)),
                "labels": list(itertools.chain.from_iterable(wanted for _, wanted in row)),
                "seq_lengths": [len(ids) for ids, _ in row],
                "sources": [f"{number}-{i}" for i in range(len(row))],
                "pieces": [0] * len(row),
                "source": str(number),
                "piece": 0,
            }
            for number, row in enumerate(rows)
        ]
        for number, start in enumerate(range(0, max(len(rows), 1), shard_rows)):
            table = pa.Table.from_pylist(records[start : start + shard_rows], schema)
            shards.append(
                write_shard(str(folder), shard_file(split, number), split, schema, table.to_batches(batch_rows))
            )
    manifest = {"kind": kind, "seq_len": seq_len, "labels": labels, "tokenizer": about, "formats": [], "shards": shards}
    write_manifest(str(folder), msgspec.convert(manifest | {"counts": {}, "inputs": []}, TokenManifest))
    return str(folder)


def numbered(folder, count, first=1, split="train", **options):
    """Rows of one example that start with their own number, counted from `first`."""
    rows = [[([number, 7, 8], [number, 7, 8])] for number in range(first, first + count)]
    return write_output(folder, {split: rows}, options.pop("seq_len", 4), **options)


def numbers(batches):
    """The numbers of the rows in these batches, without rows of padding."""
    return [int(number) for batch in batches for number in batch["input_ids"][batch["segment_ids"][:, 0] > 0, 0]]


def take(batches, count):
    return numbers(itertools.islice(batches, count))


def steps(loader, *span):
    return numbers(map(loader.batch, range(*span)))
