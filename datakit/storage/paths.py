"""A path is text: a local path, or a URL."""

import os

from datakit.errors import check_path


def is_url(path: str) -> bool:
    return "://" in path


def normalize(path: str | os.PathLike[str]) -> str:
    """The form that the other functions take: no `file://`, no `~` and no trailing slash."""
    text = check_path("A path", path).removeprefix("file://")
    if is_url(text):
        return text.rstrip("/")
    return os.path.normpath(os.path.expanduser(text))


def join(path: str, *names: str) -> str:
    return "/".join([path.rstrip("/"), *names])


def absolute(path: str) -> str:
    """A path or URL that means the same in every folder."""
    return path if is_url(path) else os.path.abspath(path)
