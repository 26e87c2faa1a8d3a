"""`datakit verify`."""

from typing import Any

import click

import datakit
from datakit.cli.options import Command, given, with_settings
from datakit.commands.settings import VerifySettings
from datakit.errors import UsageError, printable


@with_settings(VerifySettings)
@click.command(cls=Command)
@click.argument("folder", metavar="DIR")
@click.argument("moved", metavar="[SOURCE]...", nargs=-1)
@click.option("--source", is_flag=True, help="Also rebuild every kept document, and compare it with the input.")
def verify(folder: str, moved: tuple[str, ...], source: bool, **flags: Any) -> None:
    """Check an output's checksums, ids, lengths, sentinels and sums.

    If the sources have moved since DIR was made, name them after --source.
    """
    if moved and not source:
        raise UsageError("verify takes one DIR. To compare it with sources, put --source before them.")
    checked = datakit.verify(folder, source=moved or source, **given(flags))
    sizes = ", ".join(f"{name}: {checked[name]:,}" for name in ("shards", "rows", "tokens"))
    print(printable(f"{folder} is sound ({sizes})."))
    if source and checked["documents"] == 1:
        print("The 1 kept document was rebuilt, and matches its source.")
    elif source:
        print(f"All {checked['documents']:,} kept documents were rebuilt, and match the sources.")
