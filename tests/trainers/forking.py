"""Starts Python modules as processes of their own, from a server that has imported the training stack once.

The imports take far longer than any run of these tests. Run as a module, this is the server.
"""

import contextlib
import functools
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[2]
_SCRATCH = tempfile.TemporaryDirectory(prefix="datakit-tests-")


@functools.cache
def loopback_library():
    """With it preloaded, a program that would listen on every interface listens on loopback."""
    library = os.path.join(_SCRATCH.name, "loopback.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("loopback.c")], check=True)
    return library


@functools.cache
def _server():
    env = os.environ | {"LD_PRELOAD": loopback_library(), "CUDA_VISIBLE_DEVICES": ""}
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-m", __name__], cwd=ROOT, env=env, stdin=pipe, stdout=pipe, text=True)


class Forked:
    """Like a `subprocess.Popen` of `python -m MODULE WORDS`, or of a script's path, that appends to the file `log`."""

    def __init__(self, module, words, env, log):
        self._status = Path(tempfile.mkdtemp(dir=_SCRATCH.name), "status")
        request = [module, words, dict(env), os.getcwd(), log, str(self._status)]
        print(json.dumps(request), file=_server().stdin, flush=True)
        self.pid = int(_server().stdout.readline())

    def poll(self):
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return int(self._status.read_text()) if self._status.exists() else -signal.SIGKILL
        return None

    def wait(self, timeout=900):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            assert time.monotonic() < deadline
            time.sleep(0.005)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            self.send_signal(signal.SIGKILL)


def _run(module, words, env, folder, log, status_file):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for descriptor in 1, 2:
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    sys.argv = [module, *words]
    status = 0
    try:
        (runpy.run_path if module.endswith(".py") else runpy.run_module)(module, run_name="__main__")
    except SystemExit as end:
        status = end.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    Path(status_file).write_text(str(status))
    os._exit(0)


if __name__ == "__main__":
    import accelerate  # noqa: F401
    import transformers.models.llama.modeling_llama  # noqa: F401

    import datakit.trainers.lora
    import datakit.trainers.run  # noqa: F401

    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that a process that has ended is gone.
    for line in sys.stdin:
        child = os.fork()
        if child == 0:
            _run(*json.loads(line))
        print(child, flush=True)
