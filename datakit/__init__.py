"""Turn source code, text and chats into packed, tokenized Arrow shards."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datakit.adapting.command import adapt
    from datakit.commands.clean import clean
    from datakit.commands.export import export
    from datakit.commands.infill import infill
    from datakit.commands.infill_prompt import infill_prompt
    from datakit.commands.pack import pack
    from datakit.commands.tokenize import tokenize
    from datakit.commands.verify import verify
    from datakit.errors import DatakitError
    from datakit.loading.collating import collate
    from datakit.loading.dataset import PackedDataset
    from datakit.loading.loader import Loader

__version__ = "0.2.0"

__all__ = [
    "DatakitError",
    "Loader",
    "PackedDataset",
    "adapt",
    "clean",
    "collate",
    "export",
    "infill",
    "infill_prompt",
    "pack",
    "tokenize",
    "verify",
]

# Imported on first use, so that `datakit --help` and `import datakit` wait for neither numba nor Arrow.
_HOMES = {
    "DatakitError": "errors",
    "Loader": "loading.loader",
    "PackedDataset": "loading.dataset",
    "adapt": "adapting.command",
    "clean": "commands.clean",
    "collate": "loading.collating",
    "export": "commands.export",
    "infill": "commands.infill",
    "infill_prompt": "commands.infill_prompt",
    "pack": "commands.pack",
    "tokenize": "commands.tokenize",
    "verify": "commands.verify",
}


def __getattr__(name: str) -> Any:
    if name == "trainers":
        return import_module("datakit.trainers")
    if name not in _HOMES:
        raise AttributeError(f"module 'datakit' has no attribute {name!r}")
    return getattr(import_module(f"datakit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
