"""`eval`: mask held-out code, let a model fill it in, and score the answers."""

import logging
import os
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from datakit.errors import DatakitError, UsageError, require
from datakit.evaluation.askers import Asker, choose_asker
from datakit.evaluation.benchmark import read_benchmark
from datakit.evaluation.comparing import differences_by
from datakit.evaluation.documents import Document, all_documents, sample_documents
from datakit.evaluation.masks import DrawnMasks, Lengths, draw_masks
from datakit.evaluation.neighbours import Neighbours
from datakit.evaluation.scores import Answer, Comparison, Scores, task_scores
from datakit.evaluation.settings import RELEASED_TASKS, TASKS, EvalCommand, EvalSettings
from datakit.evaluation.spans import Span, SpanDrawer, spans_in_turn
from datakit.infilling.formats import editor_format
from datakit.infilling.prompts import Prompter
from datakit.settings import build, resolve
from datakit.sources.corpus import Paths
from datakit.wording import counted

if TYPE_CHECKING:
    from datakit.evaluation.model import Model

log = logging.getLogger("datakit")

_DEFAULT_SEQ_LEN = 2048
_LONGEST_DEFAULT_ANSWER = 256


class Subject(NamedTuple):
    """A model that is scored. Its weights are not loaded yet."""

    model: "Model"
    prompter: Prompter
    asker: Asker


class Exam(NamedTuple):
    """The masks of each task, for each of the subjects that they were drawn for."""

    tasks: dict[str, DrawnMasks]
    lengths: Lengths
    documents: dict[str, Any]  # Their counts.

    def as_far_as(self, answers: list[Answer]) -> "Exam":
        """Without the masks that a deadline left unanswered."""
        tasks = {}
        for task, drawn in self.tasks.items():
            count = len(_of_task(answers, task))
            tasks[task] = drawn._replace(by_asker=[masks[:count] for masks in drawn.by_asker])
        return self._replace(tasks=tasks)

    def among(self, answers: list[Answer]) -> list[Answer]:
        """Of the answers to a longer exam, those to the masks that this one has kept."""
        kept = []
        for task, drawn in self.tasks.items():
            kept += _of_task(answers, task)[: len(drawn.by_asker[0])]
        return kept


def evaluate(model: str | os.PathLike[str], *sources: Paths, **keywords: Any) -> tuple[Scores, list[Answer]]:
    """The scores, and each mask with its answer. The keywords are the flags of `datakit eval`."""
    values = resolve([EvalCommand], keywords)
    command = build(EvalCommand, values)
    settings = command.eval
    if command.source.chat:
        raise UsageError("`datakit eval` masks code, not chats. Leave out chat.")
    if bool(sources) == bool(settings.benchmark):
        raise UsageError("Name the held-out code as SOURCE, or give --benchmark FILE, but not both.")
    subjects = [open_subject(model, settings.tokenizer, settings.format)]
    if settings.against:
        subjects.append(open_subject(settings.against))
    if settings.benchmark:
        exam = _benchmark_exam(settings.benchmark, values.get("samples"), settings, subjects)
    else:
        exam = set_exam(sources, command, subjects)

    scores, answers = sit(exam, 0, subjects[0], settings)
    if settings.against:
        base_scores, base_answers = sit(exam, 1, subjects[1], settings)
        scores.against = compare(exam, answers, base_scores, base_answers)
        for answer, base_answer in zip(answers, base_answers, strict=True):
            answer.base_answer = base_answer.answer
    return scores, answers


def open_subject(name: str | os.PathLike[str], tokenizer: str | None = None, format: str | None = None) -> Subject:
    for module in ("torch", "transformers", "rapidfuzz"):
        require(module, "eval")
    from datakit.evaluation.model import Model

    model = Model(_model_name(name))
    tokenizer = tokenizer or model.folder
    prompter = Prompter(tokenizer, format)
    if not format and prompter.format.name == "starcoder":  # Its tokens alone make a Mellum pass for a StarCoder.
        own = editor_format(tokenizer, prompter.tokenizer.vocab, prompter.tokenizer.config)
        prompter = prompter if own.name == "starcoder" else Prompter(tokenizer, own.name)
    return Subject(model, prompter, choose_asker(model.name, model.vocab_size, prompter, tokenizer, bool(format)))


def _model_name(model: str | os.PathLike[str]) -> str:
    """A trainer's --out stands for its final model."""
    name = os.path.expanduser(model)
    final = os.path.join(name, "final")
    if os.path.isdir(final) and not os.path.exists(os.path.join(name, "config.json")):
        return final
    return name


def set_exam(sources: Sequence[Paths], command: EvalCommand, subjects: Sequence[Subject]) -> Exam:
    """The first subject decides the default tasks and context."""
    settings = command.eval
    prompter = subjects[0].prompter
    if prompter.format.repo_level and command.reading.valid_fraction:
        raise UsageError(
            f"{settings.tokenizer}: was made with --repo-level, which holds out other documents than --valid-fraction "
            "does here. Name the held-out repositories as the sources."
        )
    lengths = _lengths(subjects, settings)
    documents, counts = sample_documents(sources, command)
    neighbours = None
    if (settings.context or prompter.trained_context) == "related":
        neighbours = Neighbours(documents, all_documents(sources, command))
    drawers = [SpanDrawer(document) for document in documents]
    names = settings.tasks or (TASKS if prompter.is_editor or settings.against else RELEASED_TASKS)
    askers = [subject.asker for subject in subjects]
    tasks = {
        task: draw_masks(spans_in_turn(drawers, task), settings.samples, askers, lengths, neighbours) for task in names
    }
    return Exam(_with_masks(tasks, bool(settings.tasks)), lengths, counts)


def _benchmark_exam(path: str, samples: int | None, settings: EvalSettings, subjects: Sequence[Subject]) -> Exam:
    if settings.tasks:
        raise UsageError("A benchmark brings its own masks. Leave out --tasks.")
    spans: Iterable[tuple[Document, Span]] = read_benchmark(path, samples, settings.seed)
    lengths = _lengths(subjects, settings)
    drawn = draw_masks(spans, None, [subject.asker for subject in subjects], lengths)
    rows = len(drawn.by_asker[0]) + drawn.too_long
    return Exam(_with_masks({"benchmark": drawn}, True), lengths, {"read": rows, "kept": rows, "dropped": {}})


def sit(
    exam: Exam, seat: int, subject: Subject, settings: EvalSettings, deadline: float | None = None
) -> tuple[Scores, list[Answer]]:
    """Load a model, let it answer its masks, and free it. `seat` is its place among the exam's subjects.

    With a `deadline` on the monotonic clock, the tasks share the time, and each may get only its first masks answered.
    """
    from datakit.evaluation.answers import Answerer

    answers = []
    with subject.model.loaded(settings.precision):
        answerer = Answerer(subject.model, subject.asker, settings.batch_size, exam.lengths.answer)
        for done, (task, drawn) in enumerate(exam.tasks.items()):
            log.info("%s: %s answers %s", task, subject.model.name, counted(len(drawn.by_asker[seat]), "mask"))
            answers += answerer.answer(task, drawn.by_asker[seat], _first_share(deadline, len(exam.tasks) - done))
    return sum_up(exam, subject, settings, answers), answers


def _first_share(deadline: float | None, shares: int) -> float | None:
    """When the first of so many equal shares of the time that is left will end."""
    if deadline is None:
        return None
    now = time.monotonic()
    return now + (deadline - now) / shares


def sum_up(exam: Exam, subject: Subject, settings: EvalSettings, answers: list[Answer]) -> Scores:
    return Scores(
        model=subject.model.name,
        device=subject.model.device.type,
        format=subject.asker.name,
        seq_len=sum(exam.lengths),
        max_new_tokens=exam.lengths.answer,
        seed=settings.seed,
        documents=exam.documents | {"masked": len({answer.source for answer in answers})},
        tasks={task: task_scores(_of_task(answers, task), drawn.too_long) for task, drawn in exam.tasks.items()},
    )


def _of_task(answers: list[Answer], task: str) -> list[Answer]:
    return [answer for answer in answers if answer.task == task]


def compare(exam: Exam, answers: list[Answer], base: Scores, base_answers: list[Answer]) -> Comparison:
    files = [mask.document.key for drawn in exam.tasks.values() for mask in drawn.by_asker[0]]
    return Comparison(
        base=base,
        tasks=differences_by(lambda _: "all", answers, base_answers, files)["all"],
        languages=differences_by(lambda answer: answer.language, answers, base_answers, files),
        repositories=differences_by(lambda answer: answer.repository, answers, base_answers, files),
    )


def _lengths(subjects: Sequence[Subject], settings: EvalSettings) -> Lengths:
    limits = {subject.model.name: subject.model.positions for subject in subjects if subject.model.positions}
    seq_len = settings.seq_len or min([_DEFAULT_SEQ_LEN, *limits.values()])
    for name, positions in limits.items():
        if seq_len > positions:
            raise UsageError(f"{name} has {positions} positions, fewer than --seq-len {seq_len}. Lower it.")
    answer = settings.max_new_tokens or min(_LONGEST_DEFAULT_ANSWER, seq_len // 4)
    if answer >= seq_len:
        raise UsageError(f"--max-new-tokens {answer} leaves none of the {seq_len} tokens for a prompt. Lower it.")
    return Lengths(prompt=seq_len - answer, answer=answer)


def _with_masks(tasks: dict[str, DrawnMasks], named: bool) -> dict[str, DrawnMasks]:
    """The tasks that have masks. One without is an error if it was asked for by name, or if no other is left."""
    with_masks = {task: drawn for task, drawn in tasks.items() if drawn.by_asker[0]}
    for task, drawn in tasks.items():
        if task not in with_masks:
            why = _why_no_masks(task, drawn.too_long)
            if named or not with_masks:
                raise DatakitError(f'The task "{task}" has no masks: {why}')
            log.warning('The task "%s" is left out: %s', task, why)
        elif drawn.too_long:
            log.info("%s: passed over %s too long for the answer or the prompt", task, counted(drawn.too_long, "span"))
    return with_masks


def _why_no_masks(task: str, too_long: int) -> str:
    if too_long:
        return f"all {too_long:,} spans are too long. Raise --max-new-tokens or --seq-len."
    if task == "syntax":
        return "no document parses in a language with a grammar. For a table without paths, add --lang."
    return "the documents have no such span. Name other sources."
