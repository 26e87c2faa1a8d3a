"""`infill_prompt`: what an infill example holds before its middle, for use at inference."""

import functools
import os
from collections.abc import Mapping
from typing import Any, Literal

from datakit.errors import UsageError
from datakit.examples.editor.requests import Snippet
from datakit.examples.prompts import Prompter
from datakit.shards.output import MANIFEST
from datakit.tokenization.cache import object_stamp, tokenizer_name


def infill_prompt(
    prefix: str,
    suffix: str,
    *,
    tokenizer: str | os.PathLike[str] | Any = "codegen25",
    format: str | os.PathLike[str] | None = None,
    order: Literal["psm", "spm"] = "psm",
    repository: str | None = None,
    path: str | None = None,
    files: Mapping[str, str] | None = None,
) -> list[int]:
    """The ids after which a model writes the text between `prefix` and `suffix`: those that it saw in training.

    `tokenizer` and `format` are as for `datakit infill`. An output folder as `tokenizer` supplies both.
    With the `repository`'s name and this file's `path`, the prompt is that of `--repo-level`, after other `files`
    (paths and their texts). After editor examples it is the server's, and `files` alone gives its snippets.
    """
    if repository is None and path is None:
        prompter = _prompter(tokenizer, format, repo_level=False)
        if prompter.is_editor and order == "psm" and isinstance(files or {}, Mapping):
            return prompter.editor_prompt(prefix, suffix, [Snippet(*item) for item in (files or {}).items()])
        if files is None:
            return prompter.prompt(prefix, suffix, order)
    files = files or {}
    if not (isinstance(repository, str) and isinstance(path, str) and isinstance(files, Mapping)):
        raise UsageError('Give a repository and a path, as in repository="r", path="b.py", files={"a.py": "..."}.')
    prompter = _prompter(tokenizer, format, repo_level=True)
    return prompter.repository_prompt(prefix, suffix, order, repository, path, files)


def _prompter(tokenizer: Any, format: str | os.PathLike[str] | None, repo_level: bool) -> Prompter:
    """It is kept between calls, until the object or one of the local files that it was made from changes."""
    format_name = "" if format is None else os.fspath(format)
    stamps = [_stamp(format_name)]
    if isinstance(tokenizer, str | os.PathLike):
        name = os.fspath(tokenizer)
        stamps += map(_stamp, (name, f"{name}/{MANIFEST}", f"{name}/tokenizer.json"))
    else:
        stamps.append(object_stamp(tokenizer))
    return _cached(tokenizer, format_name, repo_level, tuple(stamps))


@functools.lru_cache(maxsize=4)
def _cached(tokenizer: Any, format: str, repo_level: bool, _stamps: object) -> Prompter:
    return Prompter(tokenizer_name(tokenizer), format, repo_level)


def _stamp(path: str) -> object:
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return status.st_ino, status.st_mtime_ns, status.st_size
