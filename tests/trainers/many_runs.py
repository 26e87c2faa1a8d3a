"""Many runs of a trainer in one launch, all in the process group that this program starts as their caller."""

import json
import sys

import torch.distributed as dist

from datakit import trainers
from tests.trainers.support import SETTINGS, Launch


def train_all(trainer, runs, env=None):
    """`runs` is a list of settings. Returns what the two ranks printed."""
    keywords = json.dumps([SETTINGS | settings for settings in runs], default=str)
    with Launch(trainer, 2, module=__name__, words=[trainer, keywords], env=env, out=None) as launch:
        return launch.finish()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for run in json.loads(sys.argv[2]):
        trainers.train(sys.argv[1], **run)
    dist.barrier()  # It fails if a run has destroyed the group.
