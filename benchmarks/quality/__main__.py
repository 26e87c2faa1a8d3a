"""Measure what `adapt` gains on a model that already infills. It uses one thread, and about twelve hours.

    python -m benchmarks.quality WORK_DIR stand-in   teach SmolLM2-135M to infill, on other code
    python -m benchmarks.quality WORK_DIR arms       compare ways to fine-tune it on one repository, at equal computing
    python -m benchmarks.quality WORK_DIR test       run `adapt` on three other repositories, and pool the gain

Make the best arm adapt's default before `test`, which runs `adapt` as it is. With --base, a model that was pretrained
on infilling takes the stand-in's place. What is finished in WORK_DIR is kept, so the same command resumes.
"""

import argparse
import json
import logging
import re
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec
import torch

import datakit
from benchmarks.quality import corpora
from benchmarks.quality.training import ARMS, BATCH_SIZE, make_stand_in, save, scoring_flags, train_arm
from datakit.errors import log_to_stderr
from datakit.evaluation.scores import Answer, in_points, is_exact_match, mean_with_interval, task_scores
from datakit.evaluation.scoring import evaluate

# These say what to run, or where its inputs are. All other arguments must stay the same within a WORK_DIR.
_CHANGEABLE = ("work", "stage", "arms", "seeds", "jdk", "clones")

Cursor = tuple[str, int, str]  # A file, a line, and the true middle.


def base_model(arguments: argparse.Namespace) -> str:
    if arguments.base:
        return str(arguments.base)
    code = arguments.work / "other-code.parquet"
    if not code.exists():
        corpora.write_other_code(corpora.jdk_folder(arguments.jdk), code)
    return make_stand_in(code, arguments.work / "stand-in", arguments)


def compare_arms(base: str, arguments: argparse.Namespace) -> None:
    """A model is scored with snippets if it was trained with them, and the base both with and without."""
    work = arguments.work / "arms"
    cleaned = work / "clean"
    repository = corpora.jdk_folder(arguments.jdk) / corpora.TUNING_MODULE
    datakit.clean(
        repository, lang="java", filters="strict", valid_fraction=0.2, valid_by="path", out=cleaned, workers=1
    )

    def answers(name: str, context: str, seed: int = 0) -> dict[Cursor, Answer]:
        folder = work / re.sub(r"\W+", "-", f"{name} {seed}")
        saved = folder / "answers.json"
        if not saved.exists():
            print(f"== {name}, seed {seed}", file=sys.stderr)
            model = train_arm(ARMS[name], base, cleaned, seed, folder, arguments) if name in ARMS else base
            save(saved, evaluate(model, cleaned, context=context, filters="none", **scoring_flags(arguments))[1])
        loaded = msgspec.json.decode(saved.read_bytes(), type=list[Answer])
        return {(answer.source, answer.line, answer.middle): answer for answer in loaded}

    bases = {"none": "base", "related": "base, snippets"}
    runs = {name: [answers(name, context)] for context, name in bases.items()}
    for name in arguments.arms:
        runs[name] = [answers(name, ARMS[name].context, seed) for seed in arguments.seeds]

    cursors = sorted(set.intersection(*(set(run) for own in runs.values() for run in own)))
    files = [source for source, _, _ in cursors]

    def gain(name: str, other: str) -> str:
        def matches(own: list[dict[Cursor, Answer]]) -> list[float]:
            return [statistics.fmean(run[cursor].exact_match for run in own) for cursor in cursors]

        gains = [ours - theirs for ours, theirs in zip(matches(runs[name]), matches(runs[other]), strict=True)]
        return "" if name == other else in_points(mean_with_interval(gains, files))

    first = arguments.arms[0]
    print(f"\n{corpora.TUNING_MODULE}: {len(cursors):,} cursors in {len(set(files))} files, seeds {arguments.seeds}\n")
    _print_heading("model", "exact match", "loss", "stopped", "against its base", f'against "{first}"')
    for name, own in runs.items():
        scores = task_scores([run[cursor] for run in own for cursor in cursors], too_long=0)
        gains = [gain(name, bases[ARMS[name].context]), gain(name, first)] if name in ARMS else ["", ""]
        _print_row(name, f"{scores.exact_match:.1%}", f"{scores.loss:.3f}", f"{scores.stopped:.0%}", *gains)


def test_adapt(base: str, arguments: argparse.Namespace) -> None:
    """The length is set in steps and not in time, so that the result does not depend on the machine's load."""
    work = arguments.work / "test"
    work.mkdir(exist_ok=True)
    steps = max(round(arguments.tokens / (BATCH_SIZE * arguments.seq_len)), 1)
    tables = {
        "clean": {"workers": 1},
        "infill": {"workers": 1},
        "train": {"steps": steps, "global_batch_size": BATCH_SIZE, "precision": arguments.precision},
        "eval": scoring_flags(arguments) | {"max_time": "10d"},
    }
    lines = [
        f"{stage}.{name} = {json.dumps(value)}\n" for stage, flags in tables.items() for name, value in flags.items()
    ]
    config = work / "adapt.toml"
    config.write_text("".join(lines))

    results: dict[str, list[Answer]] = {}
    for repository in corpora.TEST_REPOSITORIES:
        code = corpora.check_out(repository, arguments.clones or work / "code")
        name = code.name
        flags = {"model": base, "seq_len": arguments.seq_len, "max_time": "10d", "config": config}
        datakit.adapt(code, out=work / name, **flags)
        results[name] = msgspec.json.Decoder(Answer).decode_lines((work / name / "predictions.jsonl").read_bytes())
    results["all three"] = [answer for answers in results.values() for answer in answers]

    print()
    _print_heading("repository", "cursors", "files", "base", "adapted", "gain, in points")
    for name, answers in results.items():
        _print_row(name, *_gain_cells(answers))


def _gain_cells(answers: Sequence[Answer]) -> list[str]:
    files = [(answer.repository, answer.source) for answer in answers]
    base = [is_exact_match(answer.base_answer or "", answer.middle) for answer in answers]
    adapted = [answer.exact_match for answer in answers]
    gain = mean_with_interval([ours - theirs for ours, theirs in zip(adapted, base, strict=True)], files)
    shares = [f"{statistics.fmean(matches):.1%}" for matches in (base, adapted)]
    return [f"{len(answers):,}", str(len(set(files))), *shares, in_points(gain)]


def _print_heading(*cells: str) -> None:
    _print_row(*cells)
    print("|---" * len(cells) + "|")


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", metavar="WORK_DIR", type=lambda text: Path(text).resolve())
    parser.add_argument("stage", choices=["stand-in", "arms", "test"])
    parser.add_argument("--base", help="a model that already infills. Default: the stand-in")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="what the stand-in is made from")
    parser.add_argument("--stand-in-tokens", type=int, default=1_000_000, help="to train on, between checks")
    parser.add_argument("--tokens", type=int, default=200_000, help="to train on, in each arm and each test")
    parser.add_argument("--samples", type=int, default=1000, help="cursors to score in each repository")
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="bf16 is faster on some CPUs")
    parser.add_argument("--arms", nargs="+", choices=list(ARMS), default=list(ARMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--jdk", type=Path, help="the JDK's sources, a folder for each module. Default: Debian's")
    parser.add_argument("--clones", type=Path, help="a folder with the test repositories. Default: fetch them")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    log_to_stderr(logging.INFO)
    settings = {name: value for name, value in vars(arguments).items() if name not in _CHANGEABLE}
    stamp = arguments.work / "settings.json"
    if not stamp.exists():
        save(stamp, settings)
    elif json.loads(stamp.read_text()) != settings:
        sys.exit(f"{arguments.work} holds a run with other settings: {stamp.read_text()}. Choose another folder.")

    base = base_model(arguments)
    if not arguments.base:
        print(f"The base is a stand-in: {(arguments.work / 'stand-in/scores.json').read_text()}")
    if arguments.stage == "arms":
        compare_arms(base, arguments)
    elif arguments.stage == "test":
        test_adapt(base, arguments)


if __name__ == "__main__":
    main()
