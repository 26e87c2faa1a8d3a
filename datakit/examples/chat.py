"""Chats: each example is one chat in its model's template, with labels on the assistant's words."""

import dataclasses
import datetime
import functools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import pyarrow as pa

from datakit import documents, storage
from datakit.arrays.copying import take, take_ranges
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import Ragged, from_column, from_texts, offsets_of
from datakit.chats.labels import encode_chats, truncated_lengths, wrong_label
from datakit.chats.rendering import Rendered, Renderer
from datakit.chats.turns import variables_and_tags
from datakit.chats.values import Unusable
from datakit.errors import DatakitError, UsageError
from datakit.examples.digests import DigestIndex, DigestWriter, pieces_match
from datakit.examples.formats import Format
from datakit.examples.kind import Kind, Maker
from datakit.examples.reading import ExampleReader, IndexedExample, Mismatch, OriginalDocument, ParsedExample, TextRange
from datakit.examples.settings import TokenizeCommand
from datakit.filters.rules import filter_documents, token_failures
from datakit.filters.settings import FilterSettings
from datakit.runtime.outputs import saved_identity
from datakit.shards.examples import IGNORED, Examples, id_dtype
from datakit.shards.ledger import Ledger, sample_dropped
from datakit.shards.manifest import TokenManifest
from datakit.shards.output import DROPPED
from datakit.tokenization.encoder import Encoder
from datakit.tokenization.fetching import read_template
from datakit.tokenization.tokenizer import Tokenizer
from datakit.wording import counted, one_line

_NO_TEXT = Rendered(b"", [], [], [])

# The reasons for a drop that the summary explains. Each has a way out, unless the drop's own detail gives it.
_DROPS = {
    "lost_by_template": "Give a --chat-template that writes every message, tool call and document.",
    "refused_by_template": "Mend the chats, or give another --chat-template.",
    "unclear_turns": "Give another --chat-template.",
    **dict.fromkeys(("preference_data", "invalid_tool_call", "not_text", "partial_weight", "reserved_character"), ""),
}
_KEPT = {
    "reasoning_left_out": "reasoning that the template leaves out or does not train. Give a --chat-template that "
    "keeps it in every turn.",
    "tools_left_out": "tool definitions that the template leaves out. Describe the tools in the system message, or "
    "give another --chat-template.",
    "without_stop_token": "an answer that no token ends, so it does not teach the model to stop. Give a "
    "--chat-template that ends every answer.",
}


class ChatMaker:
    def __init__(self, encoder: Encoder, settings: TokenizeCommand) -> None:
        self._encoder = encoder
        self._settings = settings
        self._added_ids = {token["content"]: token["id"] for token in encoder.tokenizer.spec["added_tokens"]}
        self._renderer = Renderer(encoder.tokenizer, settings.tokenize.chat_date)

    def screen(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        filters = self._settings.filters
        if filters == FilterSettings("none"):
            return filter_documents(batch, filters)
        return filter_documents(batch, filters, from_texts(map(_said, batch["content"].to_pylist())))

    def make(self, batch: pa.RecordBatch, ledger: Ledger) -> Examples:
        batch, rendered = self._render(batch)
        ids, labels, changed = encode_chats(self._encoder, rendered)
        lengths = ids.lengths
        if self._settings.tokenize.overflow == "truncate":
            lengths = truncated_lengths(self._encoder, ids, self._settings.example.seq_len)
        starts = ids.offsets[:-1]
        trained_before = offsets_of(labels != IGNORED)
        # Nothing predicts an example's first token, so it does not count.
        trained = trained_before[starts + lengths] - trained_before[starts + np.minimum(lengths, 1)]

        failures = list(token_failures(ids.lengths, self._settings.token_filters))
        failures += [("too_long", lengths > self._settings.example.seq_len), ("no_assistant_token", trained == 0)]
        for reason, mask in failures:
            batch = documents.drop(batch, mask, reason)

        kept = np.flatnonzero(documents.is_kept(batch))
        kept_ids = take_ranges(ids.values, starts[kept], lengths[kept])
        kept_labels = take_ranges(labels, starts[kept], lengths[kept])
        lost = (ids.lengths - lengths)[kept]
        controls = int(np.isin(kept_ids.values, self._encoder.tokenizer.special_ids, kind="table").sum())
        ledger.settle(batch, lengths)
        ledger.add("documents.changed_by_tokenizer", changed[kept].sum())
        ledger.add("documents.truncated", np.count_nonzero(lost))
        ledger.add("examples.total", len(kept))
        ledger.add("tokens.source", len(kept_ids.values) - controls)
        ledger.add("tokens.sentinels", controls)
        ledger.add("tokens.trained", trained[kept].sum())
        ledger.add("tokens.truncated", lost.sum())
        chats = [rendered[i] for i in kept.tolist()]
        ledger.add("chats.without_stop_token", sum("" in chat.stops for chat in chats))
        ledger.add("chats.reasoning_left_out", sum(chat.reasoning_left_out for chat in chats))
        ledger.add("chats.tools_left_out", sum(chat.tools_left_out for chat in chats))
        for stop, count in Counter(stop for chat in chats for stop in chat.stops).items():
            if stop in self._added_ids:
                ledger.add(f"stop_tokens.{self._added_ids[stop]}", count)

        narrow = Ragged(kept_ids.values.astype(id_dtype(self._encoder.tokenizer.vocab_size)), kept_ids.offsets)
        sources = take(from_column(batch["source"]), kept)
        return Examples(narrow, sources, np.zeros(len(kept), np.int32), kept_labels.values)

    def _render(self, batch: pa.RecordBatch) -> tuple[pa.RecordBatch, list[Rendered]]:
        """The chats as text, and the batch with those dropped that cannot be labelled."""
        contents = batch["content"].to_pylist()
        rendered = []
        reasons: list[str | None] = [None] * len(contents)
        details: list[str | None] = [None] * len(contents)
        for i, content in enumerate(contents):
            try:
                rendered.append(self._renderer.render(content))
            except Unusable as error:
                rendered.append(_NO_TEXT)
                reasons[i] = error.reason
                details[i] = str(error)
        if any(reasons):
            for name, values in (("reason", reasons), ("detail", details)):
                batch = documents.with_column(batch, name, pa.array(values, pa.large_string()))
        return batch, rendered


def _said(content: str) -> str:
    """What the character filters measure: the messages' text, a line apart."""
    messages = msgspec.json.decode(content)["messages"] if content else []
    return "\n".join(message["content"] for message in messages)


class ChatReader(ExampleReader[TokenizeCommand]):
    """A chat's control tokens are a part of its text, in whatever order its template has them."""

    def __init__(self, formats: Sequence[Format], tokenizer: Tokenizer) -> None:
        super().__init__(formats, tokenizer)
        self._renderer_for_date = functools.cache(functools.partial(Renderer, tokenizer))

    def read(self, example: IndexedExample) -> ParsedExample | None:
        if example.labels is None:
            return None
        return ParsedExample([TextRange(0, len(example.ids), [0])], infilled=False)

    def fault(self, example: IndexedExample) -> str | None:
        edges = _trained_edges(example)
        if not len(edges):
            return "has no token that is trained on"
        for start, end in edges.reshape(-1, 2).tolist():
            stop_follows = end < len(example.ids) and example.ids[end] == self.tokenizer.eos_id
            if stop_follows and not self.tokenizer.is_control[example.ids[start:end]].any():
                return "has an answer whose end token is not trained on"
        return None

    def record(self, example: IndexedExample, parsed: ParsedExample, digests: DigestWriter) -> None:
        super().record(example, parsed, digests)
        edges = [*_trained_edges(example).tolist(), len(example.ids)]
        digests.add_marks(example.source, [example.offsets[edge] - example.offsets[0] for edge in edges])

    def matches(self, document: OriginalDocument, settings: TokenizeCommand, digests: DigestIndex) -> bool:
        renderer = self._renderer_for_date(settings.tokenize.chat_date)
        if not document.text:
            return False
        try:
            rendered = renderer.render(document.text)
        except Unusable as error:
            raise Mismatch(f"is not listed as dropped, but {error}") from None
        text = self.encoder.spell(encode_chats(self.encoder, [rendered]).ids.values)
        if not pieces_match(digests.pieces(document.source), text, settings.tokenize.overflow == "truncate"):
            return False
        # Beside plain texts, a chat whose only control token is its last is read as one of them, and is not recorded.
        edges = digests.marks(document.source)
        if not edges:
            return True
        chat = msgspec.json.decode(document.text)
        may_pass_over = renderer.has_generation_blocks("tools" in chat)
        problem = wrong_label(chat["messages"], text, edges, may_pass_over)
        if problem:
            raise Mismatch(f"{problem} Make the output again with --overwrite.")
        return True


def _trained_edges(example: IndexedExample) -> Array:
    """The start and end of each run of trained tokens, one after the other."""
    assert example.labels is not None
    return np.flatnonzero(np.diff(example.labels != IGNORED, prepend=False, append=False))


class ChatKind(Kind[TokenizeCommand]):
    reader = ChatReader

    @classmethod
    def from_settings(cls, settings: TokenizeCommand, spec: dict[str, Any], config: dict[str, Any]) -> Self:
        own = settings.tokenize
        if own.overflow == "split" or own.suffix:
            raise UsageError("A chat is never split and takes no --suffix. Its --overflow is drop or truncate.")
        if own.chat_template:
            is_inline = "{{" in own.chat_template or "{%" in own.chat_template
            path = Path(own.chat_template)
            config["chat_template"] = own.chat_template if is_inline else read_template(path.expanduser())
        if not config.get("chat_template"):
            raise DatakitError(
                f'The tokenizer "{settings.tokenizer.tokenizer}" has no chat template. '
                "Give a chat model as --tokenizer, or add --chat-template."
            )
        date = _template_date(settings, config)
        own = dataclasses.replace(own, overflow=own.overflow or "drop", chat_date=date)
        variables, tags = variables_and_tags(config, date)
        for token in spec.get("added_tokens") or []:
            token["special"] |= token["content"] in tags  # Or a message that spells one would start a turn.
        source = dataclasses.replace(settings.source, template_columns=settings.source.template_columns or variables)
        return cls(dataclasses.replace(settings, source=source, tokenize=own))

    @property
    def has_labels(self) -> bool:
        return True

    def maker(self, encoder: Encoder) -> Maker:
        return ChatMaker(encoder, self.settings)

    def warnings(self, manifest: TokenManifest) -> list[str]:
        path = storage.join(storage.normalize(self.settings.out), DROPPED)
        counts = {reason: count for reason, count in manifest.dropped.items() if reason in _DROPS}
        warnings = []
        for reason, samples in sample_dropped(path, counts).items():
            warning = f"{counted(counts[reason], 'chat')} dropped as {reason} (see {DROPPED})."
            for sample in samples[:1]:
                warning += f" One is {sample['source']}: {sample['detail'][:300].rstrip('.')}."
            warnings.append(one_line(f"{warning} {_DROPS[reason]}".strip()))
        for name, text in _KEPT.items():
            count = manifest.count(f"chats.{name}")
            if count:
                warnings.append(f"{counted(count, 'chat')} kept with {text}")
        return warnings


def _template_date(settings: TokenizeCommand, config: dict[str, Any]) -> str | None:
    """The date that the template is told. A run keeps its date when it resumes a day later."""
    date = settings.tokenize.chat_date
    if not date and "strftime_now" in str(config["chat_template"]):
        earlier = None if settings.run.overwrite else saved_identity(storage.normalize(settings.out))
        date = str((earlier and earlier.settings.get("chat_date")) or datetime.date.today())
    try:
        return datetime.date.fromisoformat(date).isoformat() if date else None
    except ValueError:
        raise UsageError(f'--chat-date "{date}" is no date. Write it as year-month-day: 2026-12-25.') from None
