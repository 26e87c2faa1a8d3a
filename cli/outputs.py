"""The commands that read a finished output: inspect, verify and export."""

import io
import json
import sys
from typing import Annotated, Any, Literal, get_args

import msgspec
from typer import Argument, Option

import datakit
from datakit import storage
from datakit.commands.settings import VerifySettings
from datakit.errors import UsageError, log_only_errors, printable
from datakit.examples.settings import EXAMPLES_OUT, PACKED_OUT
from datakit.exporting.settings import ExportSettings
from datakit.flags import AsJson, given, with_settings
from datakit.wording import aligned, counted

_SAMPLES_IN_TERMINAL = 2
_SAMPLES_IN_PAGE = 6
_GROUPS_IN_OVERVIEW = 10
_GROUPS_IN_TERMINAL = 25
_GROUPS_IN_JSON = 1000

_Group = Literal["repository", "language", "license", "file"]


def _default_folder() -> str:
    return PACKED_OUT if storage.exists(PACKED_OUT) else EXAMPLES_OUT


def inspect(
    folders: Annotated[list[str] | None, Argument(metavar="[DIR]...")] = None,
    by: Annotated[_Group | None, Option(help="Sum the tokens by repository, language, license or file.")] = None,
    split: str | None = Option(None, metavar="NAME", help="The split to show. Default: the first, or all with --by."),
    samples: int | None = Option(None, metavar="N", min=0, help="How many rows to decode. Default: 2, or 6 in a page."),
    rows: Annotated[list[int] | None, Option("--row", metavar="N", help="Decode this row, counted from 0.")] = None,
    full: bool = Option(False, "--full", help="Show long texts whole, and with --by every group."),
    seed: int | None = Option(None, metavar="N", help="Chooses the samples. With --step, the run's seed. Default: 0."),
    as_json: AsJson = False,
    html: str | None = Option(None, metavar="FILE", help="Write one self-contained page."),
    step: int | None = Option(None, metavar="N", help="List the sources in this training step, counted from 1."),
    global_batch_size: int | None = Option(None, metavar="N", min=1, help="With --step, the rows in a step."),
) -> None:
    """Show an output's counts, histograms and decoded samples, or what a model was trained on.

    DIR is an output or a trainer's folder. It defaults to datakit-out/packed, or else datakit-out/examples. With --step
    it can be a mix: DIR=WEIGHT...

    Example: datakit inspect datakit-out/packed --html report.html
    """
    from datakit.shards.output import is_training_run

    folders = folders or [_default_folder()]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The data may hold what the terminal's encoding lacks.
    decodes_rows = bool(rows) or samples is not None
    if step is not None:
        if by or html is not None or decodes_rows or full:
            raise UsageError("--step only lists a batch's rows. To decode one, run again with --row and no --step.")
        _show_step(folders, step, split, global_batch_size, seed, as_json)
        return
    if len(folders) > 1 or global_batch_size is not None:
        raise UsageError("Several folders and --global-batch-size describe a training run. Add --step, or name one.")

    folder = storage.normalize(folders[0])
    if by and (decodes_rows or html is not None):
        raise UsageError("--by only prints sums. Leave it out to decode rows, or to write a page, which has them too.")
    if by or (is_training_run(folder) and not decodes_rows):
        _show_origins(folder, by, split, full, as_json, html)
        return

    from datakit.inspecting.origins import breakdowns
    from datakit.inspecting.report import Inspector
    from datakit.inspecting.terminal import show_report

    if samples is None:
        samples = _SAMPLES_IN_TERMINAL if html is None else _SAMPLES_IN_PAGE
    inspector = Inspector(folder, split, seed or 0)
    report = inspector.report(samples, rows or [])
    if html is not None:
        from datakit.inspecting.page import write_page

        origins = breakdowns(folder, get_args(_Group), None, _GROUPS_IN_OVERVIEW) if inspector.output.list_files else []
        write_page(html, report, inspector.picture(), origins, full)
    if as_json:
        print(json.dumps(report.to_dict(), indent=1))
    elif html is not None:
        print(aligned([*report.summary, ("page", html)]))
    else:
        show_report(report, full)


def _show_origins(folder: str, by: str | None, split: str | None, full: bool, as_json: bool, html: str | None) -> None:
    """Without `by`, the folder is a trainer's, and the largest groups of every kind are shown."""
    from datakit.inspecting.origins import breakdowns
    from datakit.inspecting.terminal import show_breakdowns

    most = _GROUPS_IN_TERMINAL if by else _GROUPS_IN_OVERVIEW
    if as_json:
        most = _GROUPS_IN_JSON
    origins = breakdowns(folder, [by] if by else get_args(_Group), split, None if full else most)
    if html is not None:
        from datakit.inspecting.page import write_run_page

        write_run_page(html, folder, origins)
    if as_json:
        print(json.dumps(msgspec.to_builtins(origins[0] if by else {each.by: each for each in origins}), indent=1))
    elif html is not None:
        print(aligned([("page", html)]))
    else:
        show_breakdowns(origins)


def _show_step(
    folders: list[str], step: int, split: str | None, batch_size: int | None, seed: int | None, as_json: bool
) -> None:
    from datakit.inspecting.step import describe_run_step, describe_step, step_table
    from datakit.loading.mixes import parse_mix
    from datakit.shards.output import is_training_run

    first = storage.normalize(folders[0])
    if is_training_run(first):
        if len(folders) > 1 or (split, batch_size, seed) != (None, None, None):
            raise UsageError(f"{first}: a trainer's folder records its data, batch size and seed. Give only --step.")
        batch = describe_run_step(first, step)
    elif batch_size is None:
        raise UsageError("--step needs a trainer's folder, or else the run's --global-batch-size and --seed.")
    else:
        batch = describe_step(parse_mix(folders), split or "train", batch_size, seed or 0, step)
    print(json.dumps(msgspec.to_builtins(batch), indent=1) if as_json else step_table(batch))


@with_settings(VerifySettings)
def verify(
    folder: Annotated[str | None, Argument(metavar="[DIR]")] = None,
    moved: Annotated[list[str] | None, Argument(metavar="[SOURCE]...")] = None,
    source: bool = Option(False, "--source", help="Also rebuild every kept document, and compare it with the input."),
    as_json: AsJson = False,
    quiet: bool = Option(False, "--quiet", help="Print only errors."),
    **flags: Any,
) -> None:
    """Check an output's checksums, ids, lengths, sentinels and sums.

    DIR defaults to datakit-out/packed, or else datakit-out/examples. If the sources have moved since it was made, name
    DIR, and name them after --source.

    Example: datakit verify datakit-out/packed --source
    """
    if moved and not source:
        raise UsageError("verify takes one DIR. To compare it with sources, put --source before them.")
    if quiet:
        log_only_errors()
    folder = folder or _default_folder()
    checked = datakit.verify(folder, source=moved or source, **given(flags))
    if as_json:
        print(json.dumps(checked, indent=1))
    if as_json or quiet:
        return
    sizes = ", ".join(f"{name}: {checked[name]:,}" for name in ("shards", "rows", "tokens"))
    print(printable(f"{folder} is sound ({sizes})."))
    if source and checked["documents"] == 1:
        print("The 1 kept document was rebuilt, and matches its source.")
    elif source:
        print(f"All {checked['documents']:,} kept documents were rebuilt, and match the sources.")


@with_settings(ExportSettings)
def export(folder: Annotated[str, Argument(metavar="DIR")], **flags: Any) -> None:
    """Write an output or a model in the format of another tool.

    DIR is an output of infill, tokenize, pack or clean. For --to gguf, it is a trained model, such as run/final.

    Example: datakit export datakit-out/packed --to megatron --out megatron-data
    """
    done = datakit.export(folder, **given(flags))
    lines = [("output", done["out"]), ("format", done["to"])]
    for split, counts in done.get("splits", {}).items():
        lines.append((split, ", ".join(counted(count, unit.removesuffix("s")) for unit, count in counts.items())))
    if done["to"] == "gguf":
        lines.append(("files", ", ".join(done["files"])))
        lines += done["commands"].items()
    print(aligned(lines))
