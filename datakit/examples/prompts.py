"""Prompts: what an infill example holds before its middle. They come from the same formats as the examples."""

import functools
import os
from collections.abc import Mapping, Sequence

from datakit import storage
from datakit.errors import UsageError
from datakit.examples import formats
from datakit.examples.editor.requests import RequestLayout, Snippet, as_served, request_layout
from datakit.examples.formats import EDITOR_CONTEXT, PREFIX, REPOSITORY_LAYOUTS, SUFFIX, Format, Order
from datakit.shards.output import MANIFEST, TOKENIZER, open_tokens
from datakit.tokenization.engines import Reference
from datakit.tokenization.fetching import fetch
from datakit.tokenization.tokenizer import Tokenizer, prepare, vocabulary


class Prompter:
    """Makes prompts for a tokenizer and a format. An output folder as `tokenizer` supplies both.

    `added` lists the sentinels that the tokenizer lacked. They have the ids that `datakit infill` gives them.
    """

    def __init__(self, tokenizer: str, format: str | None = None, repo_level: bool = False) -> None:
        chosen = formats.named_format(format) if format else None
        if _is_output(tokenizer):
            output = open_tokens(tokenizer)
            saved = Tokenizer.load(output.path(TOKENIZER))
            spec = saved.spec
            config = saved.config
            trained = [Format(**values) for values in output.manifest.formats]
            chosen = _trained_format(tokenizer, trained, chosen, repo_level)
        else:
            spec, config = fetch(tokenizer)
        self.format = chosen or formats.default_format(vocabulary(spec), config, repo_level)
        if repo_level:
            self.format = formats.at_repo_level(self.format)
        self.tokenizer, entry = prepare(tokenizer, spec, config, self.format.sentinels, formats.all_sentinels())
        self.added: list[str] = entry.added
        self._at_start = Reference(self.tokenizer)
        self._after_cut = Reference(self.tokenizer.after_cut)
        self._has_leading_space = self._after_cut.encode_text("a") != self._at_start.encode_text("a")
        self.trained_context: str | None = config.get(EDITOR_CONTEXT)

    @property
    def is_editor(self) -> bool:
        """Whether the tokenizer is that of editor examples, or of a model that was trained on them."""
        return self.trained_context is not None

    def encode(self, text: str, follows_cut: bool = True) -> list[int]:
        """The ids of a middle or a suffix. A prefix follows no cut, and so gets the tokenizer's leading space."""
        reference = self._after_cut if follows_cut else self._at_start
        return reference.encode_text(_valid(text))

    def prompt(self, prefix: str, suffix: str, order: str = "psm") -> list[int]:
        before, _ = self.format.around_middle(self._order(order))
        if PREFIX not in before or SUFFIX not in before:
            raise UsageError(f"The format {self.format.name} has no prompt, since its middle is not its last part.")
        texts = {PREFIX: self.encode(prefix, follows_cut=False), SUFFIX: self.encode(suffix)}
        ids = self._bos()
        for item in before:
            ids += [self.tokenizer.vocab[item]] if isinstance(item, str) else texts[item]
        return ids

    def editor_prompt(self, prefix: str, suffix: str, snippets: Sequence[Snippet]) -> list[int]:
        if snippets and not self._request_layout.is_llama_cpp:
            raise UsageError(f"The format {self.format.name} has no place for snippets of other files. Leave them out.")
        valid = [Snippet(os.fspath(snippet.path), _valid(snippet.text)) for snippet in snippets]
        return self._request_layout.prompt_ids(_valid(prefix), _valid(suffix), valid, self._encode_as_served)

    @functools.cached_property
    def _request_layout(self) -> RequestLayout:
        return request_layout(self.format, self.tokenizer, self._encode_as_served)

    def _encode_as_served(self, text: str) -> list[int]:
        return self.encode(as_served(text, self._has_leading_space))

    def repository_prompt(
        self, prefix: str, suffix: str, order: str, repository: str, path: str, files: Mapping[str, str]
    ) -> list[int]:
        context = [(os.fspath(name) + "\n", _valid(text)) for name, text in files.items()]
        separator = REPOSITORY_LAYOUTS[self.format.name].separator
        # The middle is the last part in both layouts, so an example with an empty one is the prompt.
        segments = [_valid(prefix), "", _valid(suffix)]
        own_order = self._order(order)
        items = formats.repository_layout(self.format, own_order, repository, separator, context, path + "\n", segments)
        ids = self._bos()
        for item in items:
            ids += [self.tokenizer.vocab[item]] if isinstance(item, str) else self.encode("".join(item))
        return ids

    def ending(self, order: str = "psm") -> list[int]:
        """The ids that follow the middle in training, up to end-of-text. The first tells that the model is done."""
        _, after = self.format.around_middle(self._order(order))
        sentinels = [self.tokenizer.vocab[item] for item in after if isinstance(item, str)]
        return [*sentinels, self.tokenizer.eos_id]

    def _bos(self) -> list[int]:
        return [] if self.tokenizer.bos_id is None else [self.tokenizer.bos_id]

    def _order(self, name: str) -> Order:
        if name == "psm":
            return self.format.psm
        if name != "spm":
            raise UsageError(f'order cannot be "{name}". Give "psm" or "spm".')
        if not self.format.spm:
            raise UsageError(f'The format {self.format.name} has one order only. Leave out order="spm".')
        return self.format.spm


def _valid(text: str) -> str:
    """With U+FFFD for a lone surrogate, as sources are read."""
    if not isinstance(text, str):
        raise UsageError(f"A prompt is made of text, not of {type(text).__name__}. Decode it first.")
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _is_output(name: str) -> bool:
    """A manifest alone does not tell: a model's folder may have one of its own kind."""
    if storage.is_url(name):
        return True
    folder = storage.normalize(name)
    return all(storage.exists(storage.join(folder, part)) for part in (MANIFEST, TOKENIZER))


def _trained_format(folder: str, trained: list[Format], chosen: Format | None, repo_level: bool) -> Format:
    """The one of an output's formats that the caller means."""
    if repo_level:
        trained = [format for format in trained if format.repo_level]
        if not trained:
            raise UsageError(f"{folder}: was made without --repo-level. Leave out repository, path and files.")
    if not trained:
        raise UsageError(f"{folder}: holds no infill examples. Name an output of `datakit infill`, or a tokenizer.")
    names = ", ".join(format.name for format in trained)
    if chosen is None:
        if any(format.psm != trained[0].psm for format in trained):
            raise UsageError(f"{folder}: was packed from several formats ({names}). Choose one with `format`.")
        return trained[0]
    for format in trained:
        if format.name == chosen.name and format.layout(format.psm, 1) == chosen.layout(chosen.psm, 1):
            return format
    raise UsageError(f"{folder}: was made in the format {names}, not {chosen.name}. Leave out `format`.")
