"""The settings of reading."""

import codecs
from dataclasses import dataclass
from typing import Literal

from datakit import languages
from datakit.errors import UsageError
from datakit.settings import flag, option

_MAX_DOCUMENT_BYTES = 64 << 20
_LONGEST_ESCAPE = len(r"\u0000")
_OTHER_COLUMNS_BYTES = 1 << 20


@dataclass(frozen=True)
class SourceSettings:
    lang: tuple[str, ...] = option(
        (), "Keep only these languages (java, python), extensions (.proto), or all programming languages (code)."
    )
    where: str | None = option(None, "Keep only the documents for which this SQL condition is true: stars >= 5.")
    exclude: tuple[str, ...] = option((), "Leave out the paths that match this .gitignore pattern, such as vendor/.")
    changed_since: str | None = option(None, "Keep the files that were added or changed since this Git revision.")
    column: str | None = option(None, "The column that holds the text. Default: content, text or code.")
    chat: bool = option(False, "Read chats, in OpenAI's, ShareGPT's or Alpaca's layout, or as prompt and completion.")
    template_columns: tuple[str, ...] = option(
        (), "Columns to give to the chat template as variables. Default: all that the template reads."
    )
    split: tuple[str, ...] = option((), "Read only these splits of the sources. Default: all.")
    text_by: Literal["file", "line", "paragraph"] = option(
        "file", "Whether a document is a whole text file, a line or a paragraph."
    )
    quoting: Literal["double", "none"] | None = option(
        None,
        "In CSV and TSV, whether double quotes enclose a field. Default: they do, but stop where that is in doubt.",
    )
    fallback_encoding: str | None = option(None, "The encoding of files that are not UTF-8 and declare none: cp1252.")
    max_document_bytes: int = option(
        _MAX_DOCUMENT_BYTES, "Drop larger documents, without holding them in memory.", low=1, high=1 << 30
    )
    keep_secrets: bool = option(False, "Leave credentials in the text. By default they are replaced or dropped.")
    limit: int | None = option(None, "Read only the first N documents, for a quick look.", low=1)
    subset: str | None = option(None, "Which config (subset) of a hub dataset, or of its clone, to read.")
    revision: str | None = option(None, "The branch, tag or commit of a hub dataset.")
    streaming: bool = option(False, "Read a hub dataset over the network, and keep no copy.", recorded=False)

    def __post_init__(self) -> None:
        # One spelling for each meaning, so that a resumed run sees equal settings as equal.
        splits = {name.strip() for listed in self.split for name in listed.split(",")} - {""}
        object.__setattr__(self, "split", tuple(sorted(splits)))
        object.__setattr__(self, "lang", languages.parse(self.lang))
        if self.fallback_encoding is not None:
            try:
                "a".encode(self.fallback_encoding)
            except (LookupError, ValueError):
                raise UsageError(
                    f'--fallback-encoding does not know "{self.fallback_encoding}". '
                    "Name a text encoding such as cp1252, latin-1, shift_jis or gbk."
                ) from None
            object.__setattr__(self, "fallback_encoding", codecs.lookup(self.fallback_encoding).name)
        for name in ("where", "changed_since"):
            value = getattr(self, name)
            if value is not None and (not value.strip() or "\0" in value):
                raise UsageError(f"{flag(name)} cannot be {value!r}. Give it a value, or leave it out.")
        if self.chat and self.text_by != "file":
            raise UsageError("--chat reads tables and --text-by reads plain text. Give one of them.")

    @property
    def max_record_bytes(self) -> int:
        """The longest stored record that is parsed. Under a low limit it leaves room for escapes and other columns."""
        escaped = _LONGEST_ESCAPE * self.max_document_bytes + _OTHER_COLUMNS_BYTES
        return max(self.max_document_bytes, min(escaped, _MAX_DOCUMENT_BYTES))


@dataclass(frozen=True)
class ReadingSettings:
    on_error: Literal["stop", "skip"] = option(
        "stop", "Whether a malformed record stops the run, or is dropped and counted.", recorded=False
    )
    valid_fraction: float = option(
        0.0, "Move this share of the training documents to a split named validation.", low=0, high=1
    )
    valid_by: Literal["content", "path", "repository"] | None = option(
        None, "Keep the documents with the same content, path or repository in one split. Default: content."
    )
    task_bytes: int | None = option(
        None, "The bytes of text in each task, and so in each shard. Default: 8 to 128 MiB.", low=1
    )

    def __post_init__(self) -> None:
        if self.valid_by and not self.valid_fraction:
            raise UsageError("--valid-by says how --valid-fraction chooses. Add that, such as --valid-fraction 0.01.")
