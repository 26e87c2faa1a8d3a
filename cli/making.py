"""The commands that make an output: infill, tokenize, pack and clean."""

import json
from collections.abc import Callable
from typing import Annotated, Any

import typer

import datakit
from datakit.commands.settings import CleanCommand, PackCommand
from datakit.errors import log_only_errors
from datakit.examples.settings import InfillCommand, TokenizeCommand, with_implied
from datakit.flags import AsJson, Sources, given, with_settings
from datakit.settings import build, resolve


@with_settings(InfillCommand, first="Infill", without=["chat"])
def infill(sources: Sources = None, as_json: AsJson = False, **flags: Any) -> None:
    """Turn source code into fill-in-the-middle examples.

    A SOURCE is a folder, a file, a glob, a URL or a hub dataset. The default is this folder.

    Example: datakit infill my-repo --lang java --pack
    """
    _make(datakit.infill, InfillCommand, sources, as_json, flags)


@with_settings(TokenizeCommand, first="Tokenize")
def tokenize(sources: Sources = None, as_json: AsJson = False, **flags: Any) -> None:
    """Turn text or chats into examples, without infilling.

    A SOURCE is a folder, a file, a glob, a URL or a hub dataset. The default is this folder.

    Example: datakit tokenize chats.jsonl --chat --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --pack
    """
    _make(datakit.tokenize, TokenizeCommand, sources, as_json, flags)


@with_settings(PackCommand, first="Pack")
def pack(
    folders: Annotated[list[str] | None, typer.Argument(metavar="[DIR]...")] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Pack whole examples into rows.

    Each DIR is an output of infill, tokenize or pack. The default is datakit-out/examples.

    Example: datakit pack code-examples chat-examples --out packed
    """
    _make(datakit.pack, PackCommand, folders, as_json, flags)


@with_settings(CleanCommand)
def clean(sources: Sources = None, as_json: AsJson = False, **flags: Any) -> None:
    """Filter, deduplicate and decontaminate documents, and write them as Parquet.

    A SOURCE is a folder, a file, a glob, a URL or a hub dataset. The default is this folder.

    Example: datakit clean crawl --decontaminate HumanEval.jsonl.gz --out cleaned
    """
    _make(datakit.clean, CleanCommand, sources, as_json, flags)


def _make(
    function: Callable[..., Any], group: type[Any], inputs: list[str] | None, as_json: bool, flags: dict[str, Any]
) -> None:
    values = resolve([group], given(flags))  # Once: --config may be a pipe, or be edited during the run.
    if values.get("quiet"):
        log_only_errors()
    manifest = function(*inputs or [], **values)
    if as_json:
        print(json.dumps(manifest, indent=1))
    elif not values.get("quiet"):
        from datakit.inspecting.summary import summary
        from datakit.shards.output import open_output

        out = build(group, with_implied(values)).out
        print(summary(out, open_output(out).manifest))
