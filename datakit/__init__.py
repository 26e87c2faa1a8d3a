"""Turn source code, text and chats into packed, tokenized Arrow shards."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from datakit.errors import DatakitError

if TYPE_CHECKING:
    from datakit.jobs.clean import clean
    from datakit.jobs.export import export
    from datakit.jobs.pack import pack
    from datakit.jobs.prepare import infill, tokenize
    from datakit.jobs.prompt import infill_prompt
    from datakit.jobs.verify import verify
    from datakit.loading.loader import Loader

__all__ = ["DatakitError", "Loader", "clean", "export", "infill", "infill_prompt", "pack", "tokenize", "verify"]

# Run from a clone's root, Python finds this folder before the installed package. `cli` and `trainers` lie beside it.
if os.path.isfile(os.path.join(__path__[0], os.pardir, "trainers", "loop.py")):
    __path__.append(os.path.dirname(__path__[0]))

# Imported on first use, so that `datakit --help` and `import datakit` wait for neither numba nor Arrow.
_HOMES = {
    "Loader": "loading.loader",
    "clean": "jobs.clean",
    "export": "jobs.export",
    "infill": "jobs.prepare",
    "infill_prompt": "jobs.prompt",
    "pack": "jobs.pack",
    "tokenize": "jobs.prepare",
    "verify": "jobs.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'datakit' has no attribute {name!r}")
    return getattr(import_module(f"datakit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
