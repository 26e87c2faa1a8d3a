"""The three stages of the quality benchmark, and the tables that they print."""

import argparse
import json
import logging
import multiprocessing
import re
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import torch

import datakit
from benchmarks.quality import corpora
from benchmarks.quality.arms import ARMS, LONG_ROW, SHORT_ROW, TOKENS_IN_STEP, make_examples, train_arm
from benchmarks.quality.stand_in import Distillation
from datakit.errors import log_to_stderr
from datakit.evaluation.scores import Answer, in_points, is_exact_match, mean_with_interval, task_scores
from datakit.evaluation.scoring import evaluate

_STOPS_BY_ITSELF = 0.9
_CHECKED_CURSORS = 300

Cursor = tuple[str | None, str, int, str]  # A repository, a file, a line, and the true middle.
Answers = dict[Cursor, Answer]


def make_stand_in(arguments: argparse.Namespace) -> str:
    """It must end nine in ten answers by itself. Its exact match is printed beside its original's."""
    work = arguments.work / "stand-in"
    model = work / "model"
    if not model.exists():
        code = corpora.other_code(corpora.jdk_folder(arguments.jdk))
        distillation = Distillation(arguments.model, code)
        torch.set_float32_matmul_precision("medium" if arguments.precision == "bf16" else "highest")
        distillation.train(arguments.stand_in_steps, arguments.workers)
        distillation.save(work / "unfinished")
        (work / "unfinished").rename(model)

    cleaned = _tuning_code(arguments)
    flags = _scoring_flags(SHORT_ROW, min(arguments.samples, _CHECKED_CURSORS), arguments)
    models: dict[str, tuple[str, dict[str, Any]]] = {
        "stand-in": (str(model), {"tokenizer": _served_tokenizer(str(model), arguments)}),
        "original": (arguments.model, {"token_healing": False}),
        "original, with token healing": (arguments.model, {"token_healing": True}),
    }
    jobs = [(work / _file_name(name), path, cleaned, flags | own) for name, (path, own) in models.items()]
    runs = dict(zip(models, _in_parallel(_score, jobs, arguments), strict=True))
    cursors = _in_all(runs.values())
    scores = {name: task_scores([run[cursor] for cursor in cursors], too_long=0) for name, run in runs.items()}
    _print_heading(f"The base is a stand-in. {_counts(cursors)}", "model", "exact match", "stopped")
    for name, own in scores.items():
        _print_row(name, f"{own.exact_match:.1%}", f"{own.stopped:.0%}")
    if scores["stand-in"].stopped < _STOPS_BY_ITSELF:
        sys.exit("The stand-in does not stop by itself. Raise --stand-in-steps, in another WORK_DIR.")
    return str(model)


def compare_arms(base: str, arguments: argparse.Namespace) -> None:
    _served_tokenizer(base, arguments)
    jobs = [(name, seed, base, arguments) for name in arguments.arms for seed in arguments.seeds]
    runs: dict[str, list[Answers]] = {name: [] for name in arguments.arms}
    for job, answers in zip(jobs, _in_parallel(_run_arm, jobs, arguments), strict=True):
        runs[job[0]].append(answers)

    for seq_len in sorted({ARMS[name].seq_len for name in runs}):
        names = [name for name in ARMS if name in runs and ARMS[name].seq_len == seq_len]
        cursors = _in_all(run for name in names for run in runs[name])
        scores = {
            name: task_scores([run[cursor] for run in runs[name] for cursor in cursors], too_long=0) for name in names
        }
        first, best = names[0], min(names, key=lambda name: scores[name].loss)
        title = f"Rows of {seq_len}, seeds {arguments.seeds}. {_counts(cursors)}"
        _print_heading(title, "model", "exact match", "gain", "against the best", "loss", "against the best", "stopped")
        for name, own in scores.items():
            gain = _differences(runs[name], runs[first], cursors)[0] if name != first else ""
            exact, loss = _differences(runs[name], runs[best], cursors) if name != best else ("", "")
            _print_row(name, f"{own.exact_match:.1%}", gain, exact, f"{own.loss:.3f}", loss, f"{own.stopped:.0%}")


def _run_arm(name: str, seed: int, base: str, arguments: argparse.Namespace) -> Answers:
    arm = ARMS[name]
    cleaned = _tuning_code(arguments)
    folder = arguments.work / "arms" / _file_name(f"{name} {seed}")
    flags = _scoring_flags(arm.seq_len, arguments.samples, arguments)
    if arm.seq_len == LONG_ROW:
        flags |= {"samples": arguments.samples // 2, "context": "related"}
    if not arm.loss:
        return _score(folder, base, cleaned, flags | {"tokenizer": _served_tokenizer(base, arguments)})
    if (folder / "answers.json").exists():
        return _score(folder, "", cleaned, flags)
    return _score(folder, train_arm(arm, base, cleaned, seed, folder, arguments), cleaned, flags)


def _differences(ours: list[Answers], theirs: list[Answers], cursors: list[Cursor]) -> tuple[str, str]:
    """In exact match and in the loss of a token, each averaged over the seeds."""

    def mean(runs: list[Answers], cursor: Cursor, measure: Callable[[Answer], float]) -> float:
        return statistics.fmean(measure(run[cursor]) for run in runs)

    def difference(measure: Callable[[Answer], float]) -> Any:
        values = [mean(ours, cursor, measure) - mean(theirs, cursor, measure) for cursor in cursors]
        return mean_with_interval(values, [cursor[:2] for cursor in cursors])

    usual_tokens = statistics.fmean(ours[0][cursor].tokens for cursor in cursors)
    loss = difference(lambda answer: answer.loss * answer.tokens / usual_tokens)
    interval = "too few files" if loss.low is None else f"{loss.low:+.3f} to {loss.high:+.3f}"
    return in_points(difference(lambda answer: answer.exact_match)), f"{loss.difference:+.3f} ({interval})"


def test_adapt(base: str, arguments: argparse.Namespace) -> None:
    """The length is set in steps and not in time, so that the result does not depend on the machine's load.

    As a control, each repository is also scored with the model of the next one. What that gains is not the repository.
    """
    work = arguments.work / "test"
    work.mkdir(exist_ok=True)
    flags = _scoring_flags(SHORT_ROW, arguments.samples, arguments)
    train = {"steps": arguments.test_steps, "global_batch_size": TOKENS_IN_STEP // SHORT_ROW}
    tables = {
        "clean": {"workers": 1},
        "infill": {"workers": 1},
        "train": train | {"precision": arguments.precision},
        "eval": flags | {"max_time": "10d"},
    }
    config = work / "adapt.toml"
    config.write_text(
        "".join(f"{stage}.{k} = {json.dumps(v)}\n" for stage, own in tables.items() for k, v in own.items())
    )

    codes = [corpora.check_out(name, arguments.clones or work / "code") for name in corpora.TEST_REPOSITORIES]
    outs = [work / code.name for code in codes]
    adapted = _in_parallel(_adapt, [(code, base, work / code.name, config) for code in codes], arguments)
    others = outs[1:] + outs[:1]
    jobs = [
        (work / f"control-{out.name}", other / "final", out / "clean", flags)
        for out, other in zip(outs, others, strict=True)
    ]
    controls = {cursor: answer for run in _in_parallel(_score, jobs, arguments) for cursor, answer in run.items()}

    results = {out.name: answers for out, answers in zip(outs, adapted, strict=True)}
    results["all three"] = {cursor: answer for answers in adapted for cursor, answer in answers.items()}
    _print_heading("adapt", "repository", "cursors", "base", "adapted", "gain", "control", "gain over the control")
    for name, answers in results.items():
        cursors = _in_all([answers, controls])
        before = {
            cursor: msgspec.structs.replace(own, exact_match=is_exact_match(own.base_answer or "", own.middle))
            for cursor, own in answers.items()
        }
        shares = [f"{statistics.fmean(run[c].exact_match for c in cursors):.1%}" for run in (before, answers, controls)]
        gains = [_differences([answers], [other], cursors)[0] for other in (before, controls)]
        _print_row(name, _counts(cursors), shares[0], shares[1], gains[0], shares[2], gains[1])


def _adapt(code: Path, base: str, out: Path, config: Path) -> Answers:
    datakit.adapt(code, model=base, out=out, seq_len=SHORT_ROW, max_time="10d", config=config)
    return _by_cursor(msgspec.json.Decoder(Answer).decode_lines((out / "predictions.jsonl").read_bytes()))


def _tuning_code(arguments: argparse.Namespace) -> Path:
    cleaned = arguments.work / "tuning-code"
    if not (cleaned / "manifest.json").exists():
        code = corpora.jdk_folder(arguments.jdk) / corpora.TUNING_MODULE
        datakit.clean(code, lang="java", filters="strict", valid_fraction=0.2, valid_by="path", out=cleaned, workers=1)
    return cleaned


def _served_tokenizer(base: str, arguments: argparse.Namespace) -> str:
    """With the tokenizer of editor examples, `eval` gives the base a server's prompts, as it does the arms."""
    out = arguments.work / "served"
    if not (out / "manifest.json").exists():
        make_examples(ARMS["base"], base, _tuning_code(arguments), 0, out, preset="editor")
    return str(out)


def _scoring_flags(seq_len: int, samples: int, arguments: argparse.Namespace) -> dict[str, Any]:
    flags = {"tasks": "cursor", "filters": "none", "context": "none", "max_new_tokens": 32, "batch_size": 32}
    return flags | {"samples": samples, "seq_len": seq_len, "precision": arguments.precision}


def _score(folder: Path, model: str | Path, cleaned: Path, flags: dict[str, Any]) -> Answers:
    saved = folder / "answers.json"
    if not saved.exists():
        save(saved, evaluate(model, cleaned, **flags)[1])
    return _by_cursor(msgspec.json.decode(saved.read_bytes(), type=list[Answer]))


def _by_cursor(answers: Iterable[Answer]) -> Answers:
    return {(answer.repository, answer.source, answer.line, answer.middle): answer for answer in answers}


def _in_all(runs: Iterable[Answers]) -> list[Cursor]:
    first, *others = runs
    return [cursor for cursor in first if all(cursor in run for run in others)]


def _in_parallel(
    function: Callable[..., Answers], jobs: Sequence[tuple[Any, ...]], arguments: argparse.Namespace
) -> list[Answers]:
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn"), start_process) as pool:
        return list(pool.map(function, *zip(*jobs, strict=True)))


def start_process() -> None:
    torch.set_num_threads(1)
    log_to_stderr(logging.INFO)


def save(path: Path, value: Any) -> None:
    """As JSON, and whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".tmp")
    unfinished.write_bytes(msgspec.json.encode(value))
    unfinished.rename(path)


def _file_name(name: str) -> str:
    return re.sub(r"\W+", "-", name)


def _counts(cursors: Sequence[Cursor]) -> str:
    return f"{len(cursors):,} cursors in {len({cursor[:2] for cursor in cursors})} files"


def _print_heading(title: str, *cells: str) -> None:
    print(f"\n{title}\n")
    _print_row(*cells)
    print("|---" * len(cells) + "|")


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
