"""Runs in the `tpu` environment: one trainer command for each line of input, since the imports take ten seconds.

A request has the command's `flags`, and may ask for a `leaky` attention mask. The answer has its `status`, its
`output`, the `rows` of each step, and the share of the training state that one device `holds`.
"""

import contextlib
import functools
import io
import json
import os
import runpy
import sys
from unittest import mock

import jax
from jaxlib import _jax

from datakit.trainers.jax import arrays
from datakit.trainers.run import Run


def answer(flags, leaky=False):
    report = {"rows": [], "holds": None}
    steps = Run.steps
    save = arrays.save_checkpoint

    def noting_rows(run):
        for step in steps(run):
            report["rows"].append(step.batch["input_ids"].tolist())
            yield step

    def noting_state(folder, state):
        matrices = [array for array in jax.tree.leaves(state) if array.ndim == 2]
        report["holds"] = sum(a.addressable_data(0).size for a in matrices) / sum(a.size for a in matrices)
        save(folder, state)

    with contextlib.ExitStack() as stack:
        output = io.StringIO()
        stack.enter_context(contextlib.redirect_stdout(output))
        stack.enter_context(contextlib.redirect_stderr(output))
        stack.enter_context(mock.patch.object(sys, "argv", ["tpu", *flags]))
        stack.enter_context(mock.patch.object(Run, "steps", noting_rows))
        stack.enter_context(mock.patch.object(arrays, "save_checkpoint", noting_state))
        if leaky:
            from ejkernel.types import MaskInfo

            mask = MaskInfo.from_segments
            stack.enter_context(mock.patch.object(MaskInfo, "from_segments", lambda ids: mask(ids * 0 + 1)))
        try:
            runpy.run_module("datakit.trainers.tpu", run_name="__main__")
        except SystemExit as end:
            report["status"] = end.code
    return report | {"output": output.getvalue()}


if __name__ == "__main__":
    # JAX would listen on whatever address the machine's name has.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Native code prints too.
    for line in sys.stdin:
        print(json.dumps(answer(**json.loads(line))), file=answers, flush=True)
