"""Which documents a training run saw in one step."""

from typing import Any

import msgspec

from datakit.errors import DatakitError, UsageError
from datakit.inspecting.origins import TrainedRun
from datakit.inspecting.rows import SplitRows
from datakit.loading.loader import Loader, locate_batch
from datakit.loading.mixes import parse_mix
from datakit.shards.examples import Examples
from datakit.shards.output import open_tokens
from datakit.wording import counted, one_line


class StepExample(msgspec.Struct):
    source: str
    piece: int
    tokens: int


class StepRow(msgspec.Struct):
    folder: str
    row: int
    shard: str
    examples: list[StepExample]


class StepSource(msgspec.Struct):
    folder: str
    source: str
    tokens: int
    rows: list[int]


class StepBatch(msgspec.Struct):
    step: int  # From 1, as in a trainer's log.
    loader_step: int
    split: str
    global_batch_size: int
    seed: int
    mix: dict[str, float]
    sources: list[StepSource]  # The largest first.
    rows: list[StepRow]


def describe_run_step(folder: str, step: int) -> StepBatch:
    """A step of the run in a trainer's folder, which records how its batches are chosen."""
    run = TrainedRun.read(folder)
    if not run.settings:
        raise DatakitError(
            f"{folder}: does not record its data. Name the run's --data folders, and give its --global-batch-size."
        )
    flags = run.settings
    mix = parse_mix(flags["data"])
    return describe_step(mix, flags["split"], flags["global_batch_size"], flags["seed"], step, run.loader)


def describe_step(
    mix: dict[str, float], split: str, global_batch_size: int, seed: int, step: int, state: dict[str, Any] | None = None
) -> StepBatch:
    """`state` is the Loader's. A run that continues an earlier one needs it, since it starts within its sources."""
    if step < 1:
        raise UsageError(f"--step counts from 1, as the trainers do, so it cannot be {step}. Add 1 to a Loader's step.")
    loader = Loader(mix, split, global_batch_size, seed=seed)
    if state:
        loader.load_state_dict(state)
    outputs = [open_tokens(folder) for folder in mix]
    readers = [SplitRows(output, split) for output in outputs]
    rows = []
    for source, shard, place in locate_batch(loader, step - 1):
        row = readers[source].first_row(shard.file) + place
        examples = Examples.from_batch(readers[source].row(row)).each()
        listed = [StepExample(example.source, example.piece, len(example.ids)) for example in examples]
        rows.append(StepRow(outputs[source].folder, row, shard.file, listed))
    return StepBatch(step, step - 1, split, global_batch_size, seed, mix, _by_source(rows), rows)


def _by_source(rows: list[StepRow]) -> list[StepSource]:
    sources: dict[tuple[str, str], StepSource] = {}
    for row in rows:
        for example in row.examples:
            entry = sources.setdefault((row.folder, example.source), StepSource(row.folder, example.source, 0, []))
            entry.tokens += example.tokens
            if row.row not in entry.rows:
                entry.rows.append(row.row)
    return sorted(sources.values(), key=lambda entry: -entry.tokens)


def step_table(step: StepBatch) -> str:
    total = sum(source.tokens for source in step.sources)
    sizes = f"{counted(len(step.rows), 'row')}, {counted(total, 'token')} from {counted(len(step.sources), 'document')}"
    lines = [
        f"Step {step.step}, which is loader.batch({step.loader_step}): {sizes}",
        "",
        f"{'tokens':>9} {'share':>6}  source (rows, for --row)",
    ]
    for source in step.sources:
        where = ", ".join(map(str, source.rows))
        if len(step.mix) > 1:
            where = f"{source.folder}: {where}"
        lines.append(one_line(f"{source.tokens:>9,} {source.tokens / total:>6.1%}  {source.source} ({where})"))
    return "\n".join(lines)
