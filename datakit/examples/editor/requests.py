"""The ids that llama.cpp's `/infill` builds for an editor's request. Examples and prompts both follow this layout.

    REPOSITORY "myproject\\n"   SEPARATOR name text ...   SEPARATOR "filename\\n"   BOS   the format's first order

The server sends the first sentinel only if the vocabulary has one that it knows, and the separators likewise. Without
a separator, each snippet follows a fixed line of text and has no name. It tokenizes each text alone, and the cursor's
own line apart from the lines before it. (`format_prompt_infill` in its tools/server/server-common.cpp.)
"""

import enum
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from datakit.errors import UsageError
from datakit.examples.formats import PREFIX, REPOSITORY_LAYOUTS, SUFFIX, Format
from datakit.tokenization.tokenizer import Tokenizer

# The spellings by which the server finds these sentinels (its src/llama-vocab.cpp).
PREFIX_SENTINELS = (
    *("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>"),
    *("<|code_prefix|>", "<|prefix|>", "<|plamo:fim_prefix|>"),
)
REPOSITORY_SENTINELS = ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>")
SEPARATOR_SENTINELS = ("<|file_sep|>", "<|plamo:file_separator|>")
PROJECT_LINE = "myproject\n"
FILE_LINE = "filename\n"
UNNAMED_SNIPPET = "\n\n--- snippet ---\n\n"

SNIPPET_SHARE = 1 / 3  # Of a prompt, at most.

Encode = Callable[[str], list[int]]


class RequestField(enum.Enum):
    """A text of the request."""

    PREFIX = enum.auto()  # The whole lines before the cursor's.
    LINE = enum.auto()  # The cursor's line, up to the cursor.
    MIDDLE = enum.auto()
    SUFFIX = enum.auto()


_SEGMENT_FIELDS = ([RequestField.PREFIX, RequestField.LINE], [RequestField.MIDDLE], [RequestField.SUFFIX])


class Snippet(NamedTuple):
    path: str
    text: str


class RequestLayout(NamedTuple):
    """An example is `opening`, then `before_snippet` and each snippet, then `before_file`, `prompt`, the middle."""

    is_llama_cpp: bool  # Else the server cannot send this format, and the layout is the format's order alone.
    opening: list[int]
    before_snippet: list[int]
    names_snippets: bool  # A snippet then starts with its path and a line break.
    before_file: list[int]
    prompt: list[int | RequestField]
    ending: list[int]  # What follows the middle, up to end-of-text.

    @property
    def fixed_length(self) -> int:
        """The ids that every example has, whatever its texts."""
        sentinels = sum(isinstance(item, int) for item in self.prompt)
        return len(self.opening) + len(self.before_file) + sentinels + len(self.ending)

    def prompt_ids(self, before: str, suffix: str, snippets: Sequence[Snippet], encode: Encode) -> list[int]:
        """`before` is all the text before the cursor."""
        line_start = before.rfind("\n") + 1 if self.is_llama_cpp else len(before)
        texts = {
            RequestField.PREFIX: before[:line_start],
            RequestField.LINE: before[line_start:],
            RequestField.SUFFIX: suffix,
        }
        ids = list(self.opening)
        for snippet in snippets:
            ids += self.before_snippet
            ids += encode(snippet.path + "\n") if self.names_snippets else []
            ids += encode(snippet.text)
        ids += self.before_file
        for item in self.prompt:
            ids += [item] if isinstance(item, int) else encode(texts[item])
        return ids


def request_layout(format: Format, tokenizer: Tokenizer, encode: Encode) -> RequestLayout:
    """`encode` gives the ids that the server has for a text."""
    vocab = tokenizer.vocab
    items: list[int | RequestField] = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    for item in format.layout(format.psm, 1):
        items += [vocab[item]] if isinstance(item, str) else _SEGMENT_FIELDS[item]
    middle = items.index(RequestField.MIDDLE)
    ending = [item for item in items[middle + 1 :] if isinstance(item, int)]
    if len(ending) < len(items[middle + 1 :]):
        raise UsageError(f"The format {format.name} has text after the middle, so no editor can use it. Move it last.")

    if not format.has_three_sentinels:
        return RequestLayout(False, [], [], False, [], items[:middle], [*ending, tokenizer.eos_id])
    repository = [vocab[text] for text in REPOSITORY_SENTINELS if text in vocab][:1]
    separator = [vocab[text] for text in SEPARATOR_SENTINELS if text in vocab][:1]
    return RequestLayout(
        is_llama_cpp=True,
        opening=repository + encode(PROJECT_LINE) if repository else [],
        before_snippet=separator or encode(UNNAMED_SNIPPET),
        names_snippets=bool(separator),
        before_file=separator + encode(FILE_LINE) if separator else [],
        prompt=items[:middle],
        ending=[*ending, tokenizer.eos_id],
    )


def prompt_template(format: Format, vocab: Container[str], is_editor: bool, prefix: str, suffix: str) -> str:
    """A prompt without its BOS, as text with the placeholders `prefix` and `suffix`, for clients and model cards."""
    parts = []
    if is_editor and format.has_three_sentinels:
        parts += [text + PROJECT_LINE for text in REPOSITORY_SENTINELS if text in vocab][:1]
        parts += [text + FILE_LINE for text in SEPARATOR_SENTINELS if text in vocab][:1]
    marks = {PREFIX: prefix, SUFFIX: suffix}
    before, _ = format.around_middle(format.psm)
    parts += [item if isinstance(item, str) else marks[item] for item in before]
    return "".join(parts)


def serving_difference(format: Format) -> str | None:
    """Why the server cannot prompt a model as examples in this format teach it. None if it can."""
    if not format.has_three_sentinels:
        return f"llama.cpp's /infill cannot send the format {format.name}."
    if format.repo_level and REPOSITORY_LAYOUTS[format.name].file not in SEPARATOR_SENTINELS:
        return f"llama.cpp's /infill does not send the --repo-level layout of {format.name}."
    return None


def as_served(text: str, leading_space: bool) -> str:
    """With a SentencePiece tokenizer that adds a leading space, the server adds it to every text of a request."""
    return " " + text if leading_space and text else text
