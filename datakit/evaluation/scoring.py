"""`eval`: mask held-out code, let each model fill it in, and score the answers."""

import functools
import itertools
import logging
import math
import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from datakit.errors import DatakitError, UsageError, require
from datakit.evaluation.documents import RelatedFiles, all_documents, read_benchmark, sample_documents
from datakit.evaluation.masks import Lengths, Mask, SpanDrawer, draw_masks, spans_in_turn
from datakit.evaluation.prompts import InfillPrompting, PrefixPrompting, Prompting
from datakit.evaluation.scores import Answer, Scores, compare, edit_similarity, is_exact_match, task_scores
from datakit.evaluation.settings import TASKS, EvalCommand, EvalSettings
from datakit.examples.prompts import Prompter
from datakit.inspecting.rows import speller
from datakit.runtime.progress import progress
from datakit.settings import build, resolve
from datakit.sources.corpus import Paths
from datakit.tokenization.control_tokens import middle_ends
from datakit.trainers.settings import seconds
from datakit.wording import counted

if TYPE_CHECKING:
    from datakit.evaluation.model import Completion, Query, SavedModel

log = logging.getLogger("datakit")

_LONGEST_DEFAULT_SEQ_LEN = 2048
_LONGEST_DEFAULT_ANSWER = 256


class PromptedModel(NamedTuple):
    """A model whose weights are not loaded yet, and how it is prompted."""

    saved: "SavedModel"
    prompting: Prompting


class MaskSet(NamedTuple):
    masks: list[list[Mask]]  # For each span, a mask for each model. The tasks take turns, so any first part is fair.
    too_long: dict[str, int]  # By task, the spans that were passed over.
    lengths: Lengths
    documents: dict[str, Any]  # How many were read, kept and dropped.


def evaluate(model: str | os.PathLike[str], *sources: Paths, **keywords: Any) -> tuple[Scores, list[Answer]]:
    """The scores, and each mask with its answer. The keywords are the flags of `datakit eval`.

    With --max-time the first model answers masks for its share of the time, and the base then answers the same ones.
    """
    values = resolve([EvalCommand], keywords)
    command = build(EvalCommand, values)
    settings = command.eval
    if command.source.chat:
        raise UsageError("`datakit eval` masks code, not chats. Leave out chat.")
    if bool(sources) == bool(settings.benchmark):
        raise UsageError("Name the held-out code as SOURCE, or give --benchmark FILE, but not both.")
    models = open_models(model, settings)
    if settings.benchmark:
        drawn = _benchmark_masks(settings.benchmark, values.get("samples"), settings, models)
    else:
        drawn = source_masks(sources, command, models)

    allowed_seconds = seconds(settings.max_time) / len(models) if settings.max_time else math.inf
    answers = score_model(models[0], [masks[0] for masks in drawn.masks], drawn.lengths, settings, allowed_seconds)
    if len(answers) < len(drawn.masks):
        log.info(f"The time for scoring ended after {len(answers):,} of {len(drawn.masks):,} masks.")
    scores = _summed_up(models[0], answers, drawn, settings)
    if settings.against:
        base_masks = [masks[1] for masks in drawn.masks[: len(answers)]]
        base_answers = score_model(models[1], base_masks, drawn.lengths, settings)
        base_scores = _summed_up(models[1], base_answers, drawn, settings)
        scores.against = compare(answers, base_scores, base_answers, [mask.document.key for mask in base_masks])
        for answer, base_answer in zip(answers, base_answers, strict=True):
            answer.base_answer = base_answer.answer
    return scores, sorted(answers, key=lambda answer: list(scores.tasks).index(answer.task))


def open_models(name: str | os.PathLike[str], settings: EvalSettings) -> list[PromptedModel]:
    """The model, and its base if there is one. If the model was trained for an editor, both get a server's prompts."""
    for module in ("torch", "transformers", "rapidfuzz"):
        require(module, "eval")
    from datakit.evaluation.model import SavedModel

    saved = SavedModel(name)
    prompter = Prompter(settings.tokenizer or saved.tokenizer_folder, settings.format)
    if settings.format and _missing_sentinels(prompter):
        raise DatakitError(
            f"{settings.tokenizer or saved.name}: its tokenizer lacks {' '.join(_missing_sentinels(prompter))}, so the "
            f"model was not trained in the format {prompter.format.name}. Name its own with --format, or train it on "
            "`datakit infill` data."
        )
    models = [_prompted(saved, prompter, prompter.is_editor, settings)]
    if settings.against:
        base = SavedModel(settings.against)
        base_prompter = Prompter(base.tokenizer_folder)
        models.append(_prompted(base, base_prompter, prompter.is_editor or base_prompter.is_editor, settings))
    return models


def _missing_sentinels(prompter: Prompter) -> list[str]:
    used_ids = [*prompter.prompt("", ""), prompter.ending()[0]]
    return [sentinel for sentinel in prompter.added if prompter.tokenizer.vocab[sentinel] in used_ids]


def _prompted(saved: "SavedModel", prompter: Prompter, as_served: bool, settings: EvalSettings) -> PromptedModel:
    ids = 1 + max(number for token, number in prompter.tokenizer.vocab.items() if token not in prompter.added)
    if ids > saved.vocab_size:
        raise DatakitError(
            f"{saved.name}: has {saved.vocab_size:,} embeddings, and the tokenizer has {ids:,} ids. "
            "Name the one that it was trained with as --tokenizer."
        )
    if _missing_sentinels(prompter):
        return PromptedModel(saved, PrefixPrompting(prompter, settings.token_healing))
    return PromptedModel(saved, InfillPrompting(prompter, as_served))


def source_masks(sources: Sequence[Paths], command: EvalCommand, models: Sequence[PromptedModel]) -> MaskSet:
    """The first model decides the default tasks and whether prompts hold snippets."""
    settings = command.eval
    prompter = models[0].prompting.prompter
    if prompter.format.repo_level and command.reading.valid_fraction:
        raise UsageError(
            f"{settings.tokenizer}: was made with --repo-level, which holds out other documents than --valid-fraction "
            "does here. Name the held-out repositories as the sources."
        )
    lengths = _lengths(models, settings)
    runs = [run for run in (model.saved.run_folder() for model in models) if run]
    documents, counts = sample_documents(sources, command, runs)
    related = None
    if (settings.context or prompter.trained_context) == "related":
        if isinstance(models[0].prompting, InfillPrompting) and not prompter.format.has_three_sentinels:
            raise UsageError(f"The format {prompter.format.name} has no place for snippets. Add --context none.")
        related = RelatedFiles(documents, all_documents(sources, command))

    tasks = settings.tasks or [task for task in TASKS if task != "cursor" or prompter.is_editor or settings.against]
    drawers = [SpanDrawer(document) for document in documents]
    promptings = [model.prompting for model in models]
    by_task = {
        task: draw_masks(task, spans_in_turn(drawers, task), settings.samples, promptings, lengths, related)
        for task in tasks
    }
    return _mask_set(by_task, lengths, counts, all_required=bool(settings.tasks))


def _benchmark_masks(path: str, samples: int | None, settings: EvalSettings, models: list[PromptedModel]) -> MaskSet:
    if settings.tasks:
        raise UsageError("A benchmark brings its own masks. Leave out --tasks.")
    spans = read_benchmark(path, samples, settings.seed)
    lengths = _lengths(models, settings)
    drawn = draw_masks("benchmark", spans, None, [model.prompting for model in models], lengths)
    counts = {"read": len(spans), "kept": len(spans), "dropped": {}}
    return _mask_set({"benchmark": drawn}, lengths, counts, all_required=True)


def _lengths(models: Sequence[PromptedModel], settings: EvalSettings) -> Lengths:
    positions = {model.saved.name: model.saved.positions for model in models if model.saved.positions}
    trained = [model.saved.trained_seq_len for model in models if model.saved.trained_seq_len]
    seq_len = settings.seq_len or min([_LONGEST_DEFAULT_SEQ_LEN, *positions.values(), *trained])
    for name, most in positions.items():
        if seq_len > most:
            raise UsageError(f"{name} has {most} positions, fewer than --seq-len {seq_len}. Lower it.")
    answer = settings.max_new_tokens or min(_LONGEST_DEFAULT_ANSWER, seq_len // 4)
    if answer >= seq_len:
        raise UsageError(f"--max-new-tokens {answer} leaves none of the {seq_len} tokens for a prompt. Lower it.")
    return Lengths(prompt=seq_len - answer, answer=answer)


def _mask_set(
    by_task: dict[str, tuple[list[list[Mask]], int]], lengths: Lengths, counts: dict[str, Any], all_required: bool
) -> MaskSet:
    """A task without masks is left out, unless it was asked for by name or no other has any."""
    turns = itertools.zip_longest(*(drawn for drawn, _ in by_task.values()))
    masks = [each for turn in turns for each in turn if each]
    for task, (drawn, too_long) in by_task.items():
        if drawn and too_long:
            log.info("%s: passed over %s too long for the answer or the prompt", task, counted(too_long, "span"))
        elif not drawn and (all_required or not masks):
            raise DatakitError(f'The task "{task}" has no masks: {_why_no_masks(task, too_long)}')
        elif not drawn:
            log.warning('The task "%s" is left out: %s', task, _why_no_masks(task, too_long))
    return MaskSet(masks, {task: too_long for task, (_, too_long) in by_task.items()}, lengths, counts)


def _why_no_masks(task: str, too_long: int) -> str:
    if too_long:
        return f"all {too_long:,} spans are too long. Raise --max-new-tokens or --seq-len."
    if task == "syntax":
        return "no document parses in a language with a grammar. For a table without paths, add --lang."
    return "the documents have no such span. Name other sources."


def score_model(
    model: PromptedModel, masks: list[Mask], lengths: Lengths, settings: EvalSettings, allowed_seconds: float = math.inf
) -> list[Answer]:
    """Load the model, let it answer the masks, and free it. If the time ends, the first masks are those answered."""
    log.info("%s answers %s (format: %s)", model.saved.name, counted(len(masks), "mask"), model.prompting.name)
    rules = _AnswerRules(model)
    order = list(range(len(masks)))
    if allowed_seconds == math.inf:  # Prompts of similar length need little padding.
        order.sort(key=lambda index: -len(masks[index].prompt.ids))
    queries = [rules.query(masks[index]) for index in order]
    completions: list[Completion] = []
    with model.saved.loaded(settings.precision, settings.batch_size) as loaded:
        deadline = time.monotonic() + allowed_seconds
        with progress("score", sum(len(query.prompt) for query in queries), 0) as advance:
            while len(completions) < len(queries):
                waiting = queries[len(completions) :]
                done = loaded.complete(waiting, lengths.answer, rules.end_ids)
                completions += done
                advance(sum(len(query.prompt) for query in waiting[: len(done)]))
                if time.monotonic() >= deadline:
                    break
    by_index = dict(zip(order, completions, strict=False))
    return [rules.answer(masks[index], by_index[index]) for index in range(len(by_index))]


class _AnswerRules:
    """Where one model's answers end, and what text they stand for."""

    def __init__(self, model: PromptedModel) -> None:
        self._prompting = model.prompting
        prompter = model.prompting.prompter
        tokenizer = prompter.tokenizer
        self._encode = prompter.encode
        self._spell = speller(tokenizer)
        # The tokens with which a model says that it is done.
        self._stop_ids = {prompter.ending()[0], tokenizer.eos_id}
        self._stop_ids.update(model.saved.end_ids.intersection(token["id"] for token in tokenizer.spec["added_tokens"]))
        self._stop_ids.update(tokenizer.vocab[token] for token in middle_ends(tokenizer.vocab))
        # Any id that spells no text ends an answer too, such as those that pad an embedding table.
        self.end_ids = {*self._stop_ids, *tokenizer.special_ids, *range(tokenizer.vocab_size, model.saved.vocab_size)}

    def query(self, mask: Mask) -> "Query":
        from datakit.evaluation.model import Query

        middle = self._encode(mask.prompt.typed.decode() + mask.middle)
        if isinstance(self._prompting, InfillPrompting):
            return Query(mask.prompt.ids, middle)
        allowed = functools.partial(self._prompting.allowed_ids, mask.prompt.typed)
        return Query(mask.prompt.ids, middle, allowed, functools.partial(self._has_enough_lines, mask))

    def answer(self, mask: Mask, completion: "Completion") -> Answer:
        text = self._text(mask, completion.ids)
        if mask.task == "cursor":
            text = text.partition("\n")[0]
        elif isinstance(self._prompting, PrefixPrompting):
            text = _cut_like_the_middle(text, mask)
        tokens = len(self._encode(mask.middle))
        return Answer(
            task=mask.task,
            source=mask.document.source,
            language=mask.document.language,
            repository=mask.document.repository,
            line=mask.line,
            prefix=mask.prefix,
            middle=mask.middle,
            suffix=mask.suffix,
            answer=text,
            exact_match=is_exact_match(text, mask.middle),
            edit_similarity=edit_similarity(text, mask.middle),
            stopped=completion.end_id in self._stop_ids,
            tokens=tokens,
            loss=completion.loss / tokens if tokens else 0.0,
        )

    def _has_enough_lines(self, mask: Mask, written: list[int]) -> bool:
        return self._text(mask, written).count("\n") >= _line_count(mask.middle)

    def _text(self, mask: Mask, written: list[int]) -> str:
        return self._spell(written)[len(mask.prompt.typed) :]


def _line_count(middle: str) -> int:
    return middle.rstrip().count("\n") + 1


def _cut_like_the_middle(text: str, mask: Mask) -> str:
    """A model that does not see the suffix cannot know where to stop, so its answer is cut for it.

    It keeps as many lines as the true middle has, and loses what the suffix holds of the last one.
    """
    text = "\n".join(text.split("\n")[: _line_count(mask.middle)])
    rest_of_line = "" if mask.middle.endswith("\n") else mask.suffix.partition("\n")[0].rstrip()
    return text.rstrip().removesuffix(rest_of_line)


def _summed_up(model: PromptedModel, answers: list[Answer], drawn: MaskSet, settings: EvalSettings) -> Scores:
    by_task = {task: [answer for answer in answers if answer.task == task] for task in drawn.too_long}
    return Scores(
        model=model.saved.name,
        device=model.saved.device.type,
        format=model.prompting.name,
        seq_len=sum(drawn.lengths),
        max_new_tokens=drawn.lengths.answer,
        seed=settings.seed,
        documents=drawn.documents | {"masked": len({answer.source for answer in answers})},
        tasks={task: task_scores(own, drawn.too_long[task]) for task, own in by_task.items() if own},
    )
