"""The commands that train or score a model: train, eval and adapt."""

import functools
import json
import os
import sys
from importlib import import_module
from typing import Annotated, Any

import typer

import datakit
from datakit import storage, trainers
from datakit.adapting.settings import AdaptSettings
from datakit.errors import UsageError
from datakit.evaluation.settings import EvalCommand
from datakit.flags import AsJson, Sources, add_trainer, given, new_app, with_settings


def trainer_commands() -> typer.Typer:
    """`datakit train NAME` is the same as `python -m datakit.trainers.NAME`."""
    app = new_app(
        help="Train a model on shards, with the trainer for your hardware.",
        epilog="Example: datakit train ddp --data datakit-out/packed --model HuggingFaceTB/SmolLM2-135M --out run",
        no_args_is_help=True,
    )
    for name in trainers.TRAINERS:
        script = import_module(f"datakit.trainers.{name}")
        add_trainer(app, name, script.Settings, functools.partial(trainers.train, name), script.__doc__)
    return app


@with_settings(EvalCommand, first="Eval", without=["chat", "task_bytes"])
def eval(
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    sources: Sources = None,
    as_json: AsJson = False,
    predictions: str | None = typer.Option(None, metavar="FILE", help="Write each mask and its answer as JSON Lines."),
    **flags: Any,
) -> None:
    """Mask parts of held-out code, and score what a model fills in.

    MODEL is a hub name, or a folder such as run/final. A SOURCE is held-out code, as `infill` takes it.

    Example: datakit eval run/final held-out --lang java
    """
    import msgspec

    from datakit.evaluation.scores import score_tables
    from datakit.evaluation.scoring import evaluate

    if predictions is not None:
        predictions = storage.normalize(predictions)
        if os.path.isdir(predictions):
            raise UsageError(f"--predictions {predictions} is a folder. Name a file.")
    scores, answers = evaluate(model, *sources or [], **given(flags))
    print(json.dumps(msgspec.to_builtins(scores), indent=1) if as_json else score_tables(scores), flush=True)
    if predictions is not None:
        lines = [json.dumps(msgspec.to_builtins(answer)) + "\n" for answer in answers]
        storage.write_bytes(predictions, "".join(lines).encode())


@with_settings(AdaptSettings)
def adapt(sources: Sources = None, **flags: Any) -> None:
    """Fine-tune a model to complete your code, and compare it with its base.

    A SOURCE is code, as `infill` takes it. The default is this folder. The same command goes on with a stopped run.
    A --config file may also hold the tables [clean], [infill], [train] and [eval], with each stage's flags.

    Example: datakit adapt my-repo --model Qwen/Qwen2.5-Coder-1.5B --out adapted
    """
    import msgspec

    report = datakit.adapt(*sources or [], **given(flags))
    from datakit.adapting.report import Report, summary

    print(file=sys.stderr)
    print(summary(msgspec.convert(report, Report)), flush=True)
