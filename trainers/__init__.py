"""One thin trainer for each kind of hardware. Start reading at ddp.py, which shows a whole training loop."""

import importlib
from typing import Any

TRAINERS = ("ddp", "zero", "trainium", "tpu")


def train(trainer: str = "ddp", **keywords: Any) -> str:
    """Run a trainer in this process, with its flags as keywords. Returns the folder of the final model.

    After Ctrl-C or SIGTERM it saves, and then raises KeyboardInterrupt or SystemExit. The same call resumes.
    """
    from datakit.errors import UsageError, suggest
    from datakit.trainers.settings import from_keywords

    if trainer not in TRAINERS:
        raise UsageError(f'There is no trainer "{trainer}". {suggest(trainer, TRAINERS)}')
    script = importlib.import_module(f"datakit.trainers.{trainer}")
    return script.train(from_keywords(script.Settings, keywords))
