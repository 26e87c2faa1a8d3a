"""The commands that read a finished output: inspect, verify and export."""

import io
import json
import sys
from typing import Annotated, Any

from typer import Argument, Option

import datakit
from datakit import storage
from datakit.commands.settings import VerifySettings
from datakit.errors import UsageError, log_only_errors, printable
from datakit.exporting.settings import ExportSettings
from datakit.flags import AsJson, given, with_settings
from datakit.kinds.settings import EXAMPLES_OUT, PACKED_OUT
from datakit.wording import aligned, counted

_SAMPLES_IN_TERMINAL = 2
_SAMPLES_IN_PAGE = 6

_Folder = Annotated[str, Argument(metavar="DIR")]


def inspect(
    folders: Annotated[list[str] | None, Argument(metavar="[DIR]...")] = None,
    split: str | None = Option(None, metavar="NAME", help="The split to show. Default: the first."),
    samples: int | None = Option(None, metavar="N", min=0, help="How many rows to decode. Default: 2, or 6 in a page."),
    rows: Annotated[list[int] | None, Option("--row", metavar="N", help="Decode this row, counted from 0.")] = None,
    full: bool = Option(False, "--full", help="Leave no lines out of the samples."),
    seed: int = Option(0, metavar="N", help="Chooses the samples. With --step, the seed of the training run."),
    as_json: AsJson = False,
    html: str | None = Option(None, metavar="FILE", help="Write one self-contained page."),
    step: int | None = Option(None, metavar="N", help="List the sources in this training step, counted from 1."),
    global_batch_size: int | None = Option(None, metavar="N", min=1, help="With --step, the rows in a step."),
) -> None:
    """Show an output's counts, histograms and decoded samples.

    DIR defaults to datakit-out/packed, or else datakit-out/examples. With --step it can be a mix: DIR=WEIGHT...

    Example: datakit inspect datakit-out/packed --html report.html
    """
    if not folders:
        folders = [PACKED_OUT if storage.exists(PACKED_OUT) else EXAMPLES_OUT]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The data may hold what the terminal's encoding lacks.
    if step is None:
        if len(folders) > 1 or global_batch_size is not None:
            raise UsageError(
                "Several folders and --global-batch-size describe a training run. Add --step, or name one."
            )
        _show_output(folders[0], split, samples, rows or [], full, seed, as_json, html)
        return
    if html is not None or rows or samples is not None or full:
        raise UsageError("--step only lists a batch's rows. To decode one, run again with --row and no --step.")
    if global_batch_size is None:
        raise UsageError("--step needs the run's --global-batch-size, and its --seed if that was not 0.")
    _show_step(folders, split or "train", global_batch_size, seed, step, as_json)


def _show_output(
    folder: str,
    split: str | None,
    samples: int | None,
    rows: list[int],
    full: bool,
    seed: int,
    as_json: bool,
    html: str | None,
) -> None:
    from datakit.inspecting.report import View

    if samples is None:
        samples = _SAMPLES_IN_TERMINAL if html is None else _SAMPLES_IN_PAGE
    view = View(folder, split, seed)
    report = view.report(samples, rows)
    if html is not None:
        from datakit.inspecting.page import write_page

        write_page(html, report, view.picture(), full)
    if as_json:
        print(json.dumps(report.to_dict(), indent=1))
    elif html is not None:
        print(aligned([*report.summary, ("page", html)]))
    else:
        from datakit.inspecting.terminal import show_report

        show_report(report, full)


def _show_step(folders: list[str], split: str, batch_size: int, seed: int, step: int, as_json: bool) -> None:
    from datakit.inspecting.step import describe_step, step_table
    from datakit.trainers.core.data import parse_mix

    batch = describe_step(parse_mix(folders), split, batch_size, seed, step)
    print(json.dumps(batch.to_dict(), indent=1) if as_json else step_table(batch))


@with_settings(VerifySettings)
def verify(
    folder: _Folder,
    moved: Annotated[list[str] | None, Argument(metavar="[SOURCE]...")] = None,
    source: bool = Option(False, "--source", help="Also rebuild every kept document, and compare it with the input."),
    as_json: AsJson = False,
    quiet: bool = Option(False, "--quiet", help="Print only errors."),
    **flags: Any,
) -> None:
    """Check an output's checksums, ids, lengths, sentinels and sums.

    If the sources have moved since DIR was made, name them after --source.

    Example: datakit verify datakit-out/packed --source
    """
    if moved and not source:
        raise UsageError("verify takes one DIR. To compare it with sources, put --source before them.")
    if quiet:
        log_only_errors()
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
def export(folder: _Folder, **flags: Any) -> None:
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
