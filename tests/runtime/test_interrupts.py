"""Ctrl-C ends the program with one line, wherever it lands."""

import subprocess
import sys

import pytest

PRESS = "signal.raise_signal(signal.SIGINT)"


def assert_ends_plainly(program, *words, cwd=None):
    done = subprocess.run([sys.executable, "-c", program, *words], cwd=cwd, capture_output=True, text=True, timeout=120)
    assert done.returncode == 130, done.stderr
    assert done.stderr.strip().startswith("Interrupted") and done.stderr.strip().count("\n") == 0


@pytest.mark.parametrize("module", ["typer", "datakit.errors", "numpy._core._multiarray_umath", "pyarrow.lib"])
def test_during_an_import(tmp_path, module):
    program = f"""
import signal, sys
sys.addaudithook(lambda event, arguments: event == "import" and arguments[0] == {module!r} and {PRESS})
from datakit.cli.main import run_and_exit
run_and_exit()
"""
    assert_ends_plainly(program, "infill", ".", cwd=tmp_path)


@pytest.mark.parametrize(
    "code",
    [
        f"ctypes.CFUNCTYPE(None)(lambda: {PRESS})()",
        f"try: {PRESS}\nexcept KeyboardInterrupt: raise SystemError",
        f"try: {PRESS}\nexcept KeyboardInterrupt: {PRESS}",
    ],
    ids=["in a callback from C", "turned into another error", "twice"],
)
def test_where_a_library_does_not_pass_it_on(code):
    assert_ends_plainly(f"import ctypes, signal, datakit.runtime.interrupts as i\ni.handle_ctrl_c()\n{code}")
