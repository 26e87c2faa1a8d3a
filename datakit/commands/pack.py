"""`pack`: shards of examples or of packed rows in, shards of packed rows out."""

import dataclasses
import functools
import os
from collections import Counter
from typing import Any

from datakit import storage
from datakit.commands.settings import PackCommand
from datakit.errors import UsageError
from datakit.examples.settings import EXAMPLES_OUT, PACKED_OUT
from datakit.packing.inputs import PackInputs
from datakit.runtime.outputs import Identity
from datakit.runtime.run import run_job
from datakit.settings import as_keywords, parse, recorded
from datakit.shards.output import open_tokens
from datakit.sources.corpus import Paths, path_list


def pack(*folders: Paths, **settings: Any) -> dict[str, Any]:
    """Pack the examples in these outputs into rows, and return the manifest. The keywords are the command's flags."""
    command = parse(PackCommand, settings)
    out = storage.normalize(command.out)
    inputs = _open_inputs(path_list(folders) or [_default_input()], out)
    seq_len = command.pack.seq_len or inputs.seq_len
    command = dataclasses.replace(command, pack=dataclasses.replace(command.pack, seq_len=seq_len))
    if command.pack.strategy == "best-fit":
        inputs.check_fit(seq_len)

    work = functools.partial(inputs.pack, seq_len, command.run.seed, command.pack.strategy)
    identity = Identity("pack", recorded(command), inputs.stamps(), inputs.splits)
    again = functools.partial(pack, *folders, **as_keywords(command))
    return run_job(out, command.run, identity, work, again).to_dict()


def _default_input() -> str:
    """The default output of `infill`, which with --pack is packed already."""
    if storage.exists(PACKED_OUT) and not storage.exists(EXAMPLES_OUT):
        return PACKED_OUT
    return EXAMPLES_OUT


def _open_inputs(folders: list[str], out: str) -> PackInputs:
    outputs = [open_tokens(_absolute(folder)) for folder in folders]
    for folder, count in Counter(output.folder for output in outputs).items():
        if folder == _absolute(out):
            raise UsageError(f"{folder}: is named twice, as an input and as --out. Choose another --out.")
        if count > 1:
            raise UsageError(f"{folder}: is named twice among the inputs. Name each folder once.")
    return PackInputs(outputs)


def _absolute(folder: str) -> str:
    folder = storage.normalize(folder)
    return folder if storage.is_url(folder) else os.path.realpath(folder)
