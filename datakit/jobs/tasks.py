"""A task: one call that any executor can run anywhere, and that leaves a receipt when its files are safe."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from datakit import storage


@dataclass(frozen=True)
class Task:
    function: Callable[..., Any]  # At the top level of a module. It returns a small JSON value, never token data.
    arguments: tuple[Any, ...]
    size: int  # In bytes, for the progress bar.
    receipt: str = ""


def perform(task: Task) -> Any:
    """Running a task twice, even at the same time, writes the same bytes twice."""
    result = task.function(*task.arguments)
    storage.write_json(task.receipt, result)
    return result
