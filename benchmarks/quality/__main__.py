"""Fine-tune one model on each kind of rows, at equal tokens, and score them all and the base on the same masks.

    python -m benchmarks.quality WORK_DIR [--corpus python] [--arms preset] [--set train_on=all]

What is finished in WORK_DIR is kept, so the same command resumes. Runs of other --seeds or --arms can share it.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import msgspec

import datakit
import datakit.trainers
from benchmarks.quality.corpora import HELD_OUT, write_corpus
from benchmarks.quality.usual import write_usual_rows
from datakit.evaluation.answers import Answerer
from datakit.evaluation.askers import LeftToRightAsker
from datakit.evaluation.comparing import paired_difference
from datakit.evaluation.masks import Mask
from datakit.evaluation.model import Request
from datakit.evaluation.scores import Answer, task_scores
from datakit.evaluation.scoring import Subject, open_subject, set_exam
from datakit.evaluation.settings import EvalCommand
from datakit.evaluation.tables import in_points
from datakit.settings import parse
from datakit.shards.output import open_tokens

# The flags of `datakit infill` for each arm. The usual recipe takes only its tokenizer and length from them.
ARMS: dict[str, dict[str, Any]] = {
    "usual": {"format": "qwen"},
    "default": {"format": "qwen"},
    "preset": {"preset": "editor"},
    "middles": {"preset": "editor", "middles": 8},
}
BASES = {"base": True, "base without healing": False}
_BATCH_SIZE = 32


class _MatchesOnly(Answerer):
    """The loss would take as long again as the answers, and is not reported."""

    def _loss(self, mask: Mask, request: Request) -> float:
        return 0.0


def rows_of(arm: str, seed: int, arguments: argparse.Namespace, folder: Path) -> Path:
    files = arguments.work / "train.parquet"
    flags = ARMS[arm] | (dict(each.split("=") for each in arguments.set) if "preset" in ARMS[arm] else {})
    shared = {"tokenizer": arguments.model, "seq_len": arguments.seq_len, "seed": seed, "workers": 1}
    datakit.infill(files, pack=True, out=folder / "rows", **shared, **flags)
    if arm != "usual":
        return folder / "rows"
    write_usual_rows(files, open_tokens(folder / "rows"), folder / "usual-rows", seed)
    return folder / "usual-rows"


def train(rows: Path, seed: int, arguments: argparse.Namespace, folder: Path) -> str:
    """Rows differ in how full they are, so the steps follow from the tokens."""
    shards = open_tokens(rows).manifest.shards
    tokens_in_row = sum(shard.tokens for shard in shards) / sum(shard.rows for shard in shards)
    return datakit.trainers.train(
        data=rows,
        model=arguments.model,
        out=folder / "run",
        lora_rank=arguments.lora_rank,
        lr=arguments.lr,
        sentinel_lr_factor=arguments.sentinel_lr_factor,
        steps=round(arguments.tokens / (arguments.batch_size * tokens_in_row)),
        global_batch_size=arguments.batch_size,
        micro_batch_size=arguments.batch_size,
        warmup_steps=5,
        beta2=0.95,
        weight_decay=0,
        seed=seed,
        tensorboard=False,
    )


def answers_of(name: str, seed: int, arguments: argparse.Namespace) -> list[Answer]:
    folder = arguments.work / (name if name in BASES else f"{name}-{seed}")
    saved = folder / "answers.json"
    if not saved.exists():
        print(f"== {folder.name}", file=sys.stderr)
        folder.mkdir(exist_ok=True)
        if name in BASES:
            base = open_subject(arguments.model)
            subject = base._replace(asker=LeftToRightAsker(base.prompter, heals=BASES[name]))
        else:
            subject = open_subject(train(rows_of(name, seed, arguments, folder), seed, arguments, folder))
        saved.write_bytes(msgspec.json.encode(score(subject, arguments)))
    return msgspec.json.decode(saved.read_bytes(), type=list[Answer])


def score(subject: Subject, arguments: argparse.Namespace) -> list[Answer]:
    """No model gets snippets, so that all have the same text to go by."""
    flags = {"tasks": arguments.tasks, "samples": arguments.samples, "context": "none"}
    lengths = {"seq_len": arguments.prompt_tokens + arguments.answer_tokens, "max_new_tokens": arguments.answer_tokens}
    command = parse(EvalCommand, flags | lengths)
    exam = set_exam([arguments.work / "held-out.parquet"], command, [subject])
    with subject.model.loaded(precision=None):
        answerer = _MatchesOnly(subject.model, subject.asker, _BATCH_SIZE, exam.lengths.answer)
        return [answer for task, drawn in exam.tasks.items() for answer in answerer.answer(task, drawn.by_asker[0])]


def report(task: str, runs: dict[str, list[list[Answer]]]) -> None:
    """Each arm's figures for its seeds, and their mean's paired difference from each base."""
    by_mask = {name: [_by_mask(answers, task) for answers in own] for name, own in runs.items()}
    masks = sorted(set.intersection(*(set(answers) for own in by_mask.values() for answers in own)))
    files = [source for source, _, _ in masks]
    bases = [name for name in runs if name in BASES]
    print(f"\n{task}: {len(masks)} masks in {len(set(files))} files\n")
    print("| model | exact match | edit similarity | stopped |", *(f"against {name} |" for name in bases))
    print("|---" * (4 + len(bases)) + "|")
    matches = {
        name: [statistics.fmean(answers[mask].exact_match for answers in own) for mask in masks]
        for name, own in by_mask.items()
    }
    for name, own in by_mask.items():
        scores = [task_scores([answers[mask] for mask in masks], 0) for answers in own]
        forms = {"exact_match": ".1%", "edit_similarity": ".1%", "stopped": ".0%"}
        cells = [", ".join(format(getattr(each, measure), form) for each in scores) for measure, form in forms.items()]
        for base in bases:
            gains = [ours - theirs for ours, theirs in zip(matches[name], matches[base], strict=True)]
            cells.append("" if name in BASES else in_points(paired_difference(gains, files)))
        print(f"| {name} | {' | '.join(cells)} |")


def _by_mask(answers: list[Answer], task: str) -> dict[tuple[str, int, str], Answer]:
    return {(answer.source, answer.line, answer.middle): answer for answer in answers if answer.task == task}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", metavar="WORK_DIR", type=Path)
    parser.add_argument("--corpus", choices=list(HELD_OUT), default="jdk")
    parser.add_argument("--arms", nargs="+", choices=[*BASES, *ARMS], default=[*BASES, *ARMS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--set", nargs="+", default=[], metavar="FLAG=TEXT", help="overrides of the preset")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=50_000, help="to train on")
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--lora-rank", type=int, default=16)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--sentinel-lr-factor", type=float, default=10)
    parser.add_argument("--tasks", nargs="+", default=["cursor"])
    parser.add_argument("--samples", type=int, default=300, help="masks for each task")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--answer-tokens", type=int, default=32)
    arguments = parser.parse_args()

    work: Path = arguments.work
    work.mkdir(parents=True, exist_ok=True)
    settings = {name: value for name, value in vars(arguments).items() if name not in ("work", "arms", "seeds")}
    stamp = work / "settings.json"
    if not stamp.exists():
        write_corpus(arguments.corpus, work, Path("build/bench/corpora").resolve())
        stamp.write_text(json.dumps(settings))
    elif json.loads(stamp.read_text()) != settings:
        sys.exit(f"{work} holds a run with other settings. Choose another folder.")
    runs = {}
    for name in arguments.arms:
        seeds = [0] if name in BASES else arguments.seeds
        runs[name] = [answers_of(name, seed, arguments) for seed in seeds]
    for task in arguments.tasks:
        report(task, runs)


if __name__ == "__main__":
    main()
