"""Real gloo ranks that gather their batches: `python -m tests.loading.ranks DATA OUT`. Forked, to import torch once."""

import multiprocessing
import sys

import numpy as np
import torch
import torch.distributed as dist

from datakit import Loader


def rank_main(data, out, rank, size):
    dist.init_process_group("gloo", init_method=f"file://{out}/store-{size}", rank=rank, world_size=size)
    assert dist.get_world_size() == size
    loader = Loader(data, global_batch_size=16, rank=dist.get_rank(), world_size=dist.get_world_size(), seed=5)
    steps = [np.stack(list(batch.values())) for _, batch in zip(range(25), loader, strict=False)]
    ours = torch.from_numpy(np.stack(steps))
    parts = [torch.empty_like(ours) for _ in range(size)]
    dist.all_gather(parts, ours)
    if rank == 0:
        np.save(f"{out}/{size}.npy", torch.cat(parts, dim=2).numpy())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    data, out = sys.argv[1:]
    Loader(data).batch(0)  # Loads the kernels once too.
    for size in 1, 2, 4, 8:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=rank_main, args=(data, out, rank, size), daemon=True) for rank in range(size)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(300)
            assert process.exitcode == 0
