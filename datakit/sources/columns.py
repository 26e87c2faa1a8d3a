"""Which columns of a table hold the text, and what is known about it."""

from collections.abc import Iterable
from typing import NamedTuple

from datakit.errors import DatakitError
from datakit.sources.settings import SourceSettings

TEXT = ("content", "text", "code")
CHAT = ("messages", "conversation", "conversations")
PATH = ("path", "file_path", "filepath", "max_stars_repo_path", "func_path_in_repository", "file_name", "filename")
REPOSITORY = ("repository", "repo_name", "repo", "max_stars_repo_name", "repository_name", "repo_id")
LANGUAGE = ("language", "lang", "programming_language")


class NoColumn(DatakitError):
    """A table has no column of text."""


class Columns(NamedTuple):
    """Names as the table spells them. A prompt comes with a `completion`, and any chat may have `tools`."""

    text: str
    path: str | None = None
    repository: str | None = None
    language: str | None = None
    completion: str | None = None
    tools: str | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in dict.fromkeys(self) if name is not None]


def _folded(name: str) -> str:
    return name.strip().lower().replace(" ", "_").replace("-", "_")


def find(names: Iterable[str], settings: SourceSettings) -> Columns | None:
    names = list(names)
    spelled = {_folded(name): name for name in reversed(names)} | {name: name for name in names}

    def first(usual: Iterable[str]) -> str | None:
        return next((spelled[name] for name in usual if name in spelled), None)

    completion = None
    if settings.column is not None:
        text = first([settings.column, _folded(settings.column)])
    else:
        text = first(CHAT if settings.chat else TEXT)
    if (
        settings.chat
        and "completion" in spelled
        and (text or not settings.column)
        and text in (None, first(["prompt"]))
    ):
        text, completion = first(["prompt"]), spelled["completion"]
    if text is None:
        return None
    labels = [name if name != text else None for name in map(first, (PATH, REPOSITORY, LANGUAGE))]
    return Columns(text, labels[0], labels[1], labels[2], completion, first(["tools"]) if settings.chat else None)


def choose(where: str, names: Iterable[str], settings: SourceSettings) -> Columns:
    names = list(names)
    if columns := find(names, settings):
        return columns
    raise NoColumn(f"{where}: {missing(names, settings)}")


def missing(names: Iterable[str], settings: SourceSettings, wanted: str | None = None) -> str:
    names = list(names)
    usual = '"messages", "conversation", "conversations" or "prompt" and "completion"'
    if wanted := wanted or settings.column:
        usual = f'"{wanted}"'
    elif not settings.chat:
        usual = '"content", "text" or "code"'
    found = ", ".join(name[:40] for name in names[:30]) + (", ..." if len(names) > 30 else "")
    is_chat = not settings.chat and find(names, SourceSettings(chat=True))
    way_out = "Choose one with --column" + (", or read chats with `datakit tokenize --chat`." if is_chat else ".")
    return f"no column {usual} (found: {found or 'none'}). {way_out}"
