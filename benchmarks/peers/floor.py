"""The floor: read 1,000 rows, tokenize them with gigatoken on all cores, write them as uint16 Arrow, and again."""

import json
import sys
import time

import awkward as ak
import gigatoken
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def main(corpus: str, tokenizer: str, out: str) -> None:
    with open(f"{tokenizer}/tokenizer.json") as file:
        engine = gigatoken.Tokenizer.from_json(json.dumps(json.load(file) | {"added_tokens": []}))
    schema = pa.schema([("input_ids", pa.large_list(pa.uint16()))])
    engine_seconds = 0.0
    tokens = 0
    with pa.ipc.new_stream(out, schema) as writer:
        for batch in pq.ParquetFile(corpus).iter_batches(1000, columns=["content"]):
            _, offsets, data = batch[0].cast(pa.large_string()).buffers()
            texts = ak.contents.ListOffsetArray(
                ak.index.Index64(np.frombuffer(offsets, np.int64, len(batch) + 1)),
                ak.contents.NumpyArray(np.frombuffer(data, np.uint8), parameters={"__array__": "char"}),
                parameters={"__array__": "string"},
            )
            started = time.perf_counter()
            ids = engine.encode_batch(ak.Array(texts)).layout
            engine_seconds += time.perf_counter() - started
            values = ids.content.data.astype(np.uint16)
            tokens += len(values)
            # From buffers, because `pa.array` would import pandas and raise the floor.
            flat = pa.Array.from_buffers(pa.uint16(), len(values), [None, pa.py_buffer(values)])
            buffers = [None, pa.py_buffer(ids.offsets.data)]
            column = pa.Array.from_buffers(schema[0].type, len(batch), buffers, children=[flat])
            writer.write_batch(pa.RecordBatch.from_arrays([column], schema=schema))
    print("engine_seconds", engine_seconds)
    print("tokens", tokens)


if __name__ == "__main__":
    main(*sys.argv[1:])
