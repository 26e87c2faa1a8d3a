"""The commands that make an output: infill, tokenize, pack and clean."""

from collections.abc import Callable
from typing import Any

import click

import datakit
from datakit.cli.options import Command, given, with_settings
from datakit.commands.settings import CleanCommand, PackCommand
from datakit.infilling.settings import with_implied
from datakit.kinds.settings import InfillCommand, TokenizeCommand
from datakit.settings import build, resolve

_SOURCES = "A SOURCE is a folder, a file, a glob, a URL or a hub dataset. The default is this folder."


@with_settings(InfillCommand, without=["chat"])
@click.command(cls=Command, epilog=_SOURCES)
@click.argument("source", nargs=-1)
def infill(source: tuple[str, ...], **flags: Any) -> None:
    """Turn source code into fill-in-the-middle examples."""
    _make(datakit.infill, InfillCommand, source, flags)


@with_settings(TokenizeCommand)
@click.command(cls=Command, epilog=_SOURCES)
@click.argument("source", nargs=-1)
def tokenize(source: tuple[str, ...], **flags: Any) -> None:
    """Turn text or chats into examples, without infilling."""
    _make(datakit.tokenize, TokenizeCommand, source, flags)


@with_settings(PackCommand)
@click.command(cls=Command)
@click.argument("folders", metavar="[DIR]...", nargs=-1)
def pack(folders: tuple[str, ...], **flags: Any) -> None:
    """Pack whole examples into rows.

    Each DIR is an output of infill, tokenize or pack. The default is datakit-out/examples.
    """
    _make(datakit.pack, PackCommand, folders, flags)


@with_settings(CleanCommand)
@click.command(cls=Command, epilog=_SOURCES)
@click.argument("source", nargs=-1)
def clean(source: tuple[str, ...], **flags: Any) -> None:
    """Filter, deduplicate, decontaminate and redact documents.

    Those that are kept are written as Parquet.
    """
    _make(datakit.clean, CleanCommand, source, flags)


def _make(function: Callable[..., Any], group: type[Any], inputs: tuple[str, ...], flags: dict[str, Any]) -> None:
    values = resolve([group], given(flags))  # Once: --config may be a pipe, or be edited during the run.
    function(*inputs, **values)
    _print_summary(build(group, with_implied(values)).out)


def _print_summary(out: str) -> None:
    from datakit.inspecting.summary import summary
    from datakit.shards.output import open_output

    print(summary(out, open_output(out).manifest))
