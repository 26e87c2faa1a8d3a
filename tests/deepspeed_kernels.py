"""Where the tests keep the kernels that DeepSpeed compiles."""

import contextlib
import fcntl
import hashlib
import importlib.metadata
import re
from pathlib import Path


@contextlib.contextmanager
def deepspeed_variables():
    """Variables for DeepSpeed on CPU ranks. Its kernels take a minute to compile, so they are kept between runs."""
    # They are built with -march=native, and suit only this kind of CPU and these releases.
    cpu = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[0]
    key = " ".join([cpu, *map(importlib.metadata.version, ("torch", "deepspeed"))])
    folder = Path.home() / ".cache/datakit-tests" / f"torch-extensions-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "tests.flock", "w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # The system frees this one when its holder is killed.
        for stale in folder.glob("*/lock"):  # Left by a killed build, and torch would wait on it for ever.
            stale.unlink()
        yield {"DS_ACCELERATOR": "cpu", "TORCH_EXTENSIONS_DIR": str(folder)}
