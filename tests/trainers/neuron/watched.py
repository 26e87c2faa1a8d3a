"""`trainium`, where each rank prints `holds` after its first step, and then its rows and what it has in memory."""

import gc
import json
import os
import runpy

import torch
from torch.distributed.tensor import DTensor

from datakit.trainers.run import Run

steps = Run.steps


def floats(tensors):
    """How many numbers lie in the storages behind these tensors, so that a view of a whole weight counts as whole."""
    storages = [(t.to_local() if isinstance(t, DTensor) else t).untyped_storage() for t in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) // 4


def reporting(run):
    for step in steps(run):
        yield step
        if run.step == 1:
            gc.collect()
            objects = gc.get_objects()
            (optimizer,) = [each for each in objects if type(each) is torch.optim.AdamW]
            moments = [t for state in optimizer.state.values() for t in state.values() if t.ndim]
            alive = [t for t in objects if type(t) in (torch.Tensor, torch.nn.Parameter) and t.is_cpu]
            sizes = {"weights": floats(optimizer.state), "moments": floats(moments), "all": floats(alive)}
            rows = {"rank": run.ranks.rank, "rows": step.batch["input_ids"].tolist()}
            os.write(1, f"\nholds {json.dumps(sizes | rows)}\n".encode())


Run.steps = reporting
runpy.run_module("datakit.trainers.trainium", run_name="__main__")
