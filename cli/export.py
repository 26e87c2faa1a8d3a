"""`datakit export`."""

from typing import Annotated, Any

import typer

import datakit
from datakit.cli.options import given, with_settings
from datakit.exporting.settings import ExportSettings
from datakit.inspecting.summary import aligned


@with_settings([ExportSettings])
def export(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="An output of infill, tokenize, pack or clean.")],
    **flags: Any,
) -> None:
    """Write an output in the format of another tool: Megatron, a padded dataset, or Parquet for the hub."""
    done = datakit.export(folder, **given(flags))
    lines = [("output", done["out"]), ("format", done["to"])]
    for split, counts in done["splits"].items():
        lines.append((split, ", ".join(f"{count:,} {unit}" for unit, count in counts.items())))
    print(aligned(lines))
