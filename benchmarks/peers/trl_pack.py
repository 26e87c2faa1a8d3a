"""TRL's `pack_dataset` with its defaults, from a `save_to_disk` folder to another."""

import sys
import time

import pyarrow.compute as pc
from datasets import load_from_disk
from trl import pack_dataset


def main(examples: str, out: str) -> None:
    started = time.perf_counter()
    dataset = load_from_disk(f"{examples}/train").select_columns(["input_ids"])
    packed = pack_dataset(dataset, 2048, map_kwargs={"keep_in_memory": True})
    packed.save_to_disk(out)
    print(f"\nwork_seconds {time.perf_counter() - started}")
    print(f"fill {pc.sum(pc.list_value_length(packed.data['input_ids'])).as_py() / len(packed) / 2048}")


if __name__ == "__main__":
    main(*sys.argv[1:])
