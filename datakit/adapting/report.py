"""report.json, and its summary for the terminal."""

import msgspec

from datakit import storage
from datakit.adapting.folder import AdaptFolder
from datakit.adapting.history import History
from datakit.adapting.scoring import Intervals
from datakit.adapting.sizing import Code
from datakit.adapting.verdict import Verdict
from datakit.evaluation.scores import Answer, Differences, Scores
from datakit.wording import aligned, counted, one_line


class Gains(msgspec.Struct):
    """The adapted model minus the base, as in `against` of `datakit eval --json`."""

    tasks: dict[str, Differences]
    languages: dict[str, dict[str, Differences]]
    repositories: dict[str, dict[str, Differences]]


class Report(msgspec.Struct):
    verdict: Verdict
    base: Scores
    adapted: Scores
    difference: Gains
    intervals: dict[str, Intervals]
    code: Code
    training: History
    page: str
    serving_problems: list[str]
    next_commands: dict[str, str]  # By what each is for.


def write_report(folder: AdaptFolder, report: Report, answers: list[Answer]) -> None:
    storage.write_bytes(folder.predictions, msgspec.json.Encoder().encode_lines(answers))
    storage.write_json(folder.report, msgspec.to_builtins(report))


def read_report(folder: AdaptFolder) -> Report | None:
    """None if it is missing or damaged."""
    try:
        return msgspec.json.decode(storage.read_bytes(folder.report), type=Report)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def duration(seconds: float) -> str:
    """Such as "1h30m", as --max-time takes it."""
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = [f"{number}{unit}" for number, unit in ((hours, "h"), (minutes, "m"), (rest, "s")) if number]
    return "".join(parts) or f"{seconds:.1g}s"


def training_line(history: History) -> str:
    amount = f"{counted(history.steps, 'step')}, {counted(history.tokens, 'token')}"
    return f"{amount}, {history.epochs:.2g} epochs, in {duration(history.seconds)}"


def summary(report: Report) -> str:
    """The verdict comes first."""
    verdict = report.verdict
    opening = [verdict.headline, verdict.evidence]
    opening += [f"Likely cause: {cause}" for cause in verdict.causes[:1]]
    opening += [f"Also: {cause}" for cause in verdict.causes[1:]]
    code = report.code
    facts = [
        ("code", f"{counted(code.training_files, 'file')} to train on, and {code.held_out_files:,} held out"),
        ("training", training_line(report.training)),
        ("model", report.adapted.model),
        ("report", report.page),
    ]
    serving = [one_line(f"warning: {problem}") for problem in report.serving_problems]
    serving.append("To serve the adapted model, export it, and then start one of the servers:")
    serving.append(aligned(list(report.next_commands.items())))
    return "\n\n".join(["\n".join(opening), aligned(facts), "\n".join(serving)])
