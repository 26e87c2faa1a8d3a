"""The verify command."""

from typing import Annotated

import typer

import datakit
from datakit.errors import UsageError, printable


def verify(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="An output folder or URL.")],
    moved: Annotated[
        list[str] | None, typer.Argument(metavar="SOURCE", help="With --source: the sources, if they have moved.")
    ] = None,
    source: Annotated[
        bool, typer.Option("--source", help="Also rebuild every kept document, and compare it with the input.")
    ] = False,
) -> None:
    """Check an output's checksums, ids, lengths, sentinel order and sums."""
    if moved and not source:
        raise UsageError("verify takes one DIR. To compare it with sources, put --source before them.")
    checked = datakit.verify(folder, source=moved or source)
    sizes = ", ".join(f"{name}: {checked[name]:,}" for name in ("shards", "rows", "tokens"))
    print(printable(f"{folder} is sound ({sizes})."))
    if source:
        print(f"All {checked['documents']:,} kept documents were rebuilt, and match the sources.")
