"""Prompts as text with two marks in it, for the clients that fill in a template and for a model's card."""

from collections.abc import Container

from datakit.infilling.formats import MIDDLE, PREFIX, SUFFIX, Format
from datakit.infilling.requests import FILE_LINE, PROJECT_LINE, REPOSITORY_SENTINELS, SEPARATOR_SENTINELS


def has_prompt(format: Format) -> bool:
    """Whether the prefix and the suffix both come before the middle."""
    layout = format.layout(format.psm, 1)
    return layout.index(MIDDLE) > max(layout.index(PREFIX), layout.index(SUFFIX))


def prompt_template(format: Format, vocab: Container[str], is_editor: bool, prefix: str, suffix: str) -> str:
    """All that comes before the middle, but for a BOS. Editor examples open as a request to llama.cpp does."""
    parts = []
    if is_editor and format.has_three_sentinels:
        parts += [text + PROJECT_LINE for text in REPOSITORY_SENTINELS if text in vocab][:1]
        parts += [text + FILE_LINE for text in SEPARATOR_SENTINELS if text in vocab][:1]
    marks = {PREFIX: prefix, SUFFIX: suffix}
    layout = format.layout(format.psm, 1)
    for item in layout[: layout.index(MIDDLE)]:
        parts.append(item if isinstance(item, str) else marks[item])
    return "".join(parts)


def stop_sentinels(format: Format) -> list[str]:
    """The sentinel that follows the middle, if the format has one."""
    layout = format.layout(format.psm, 1)
    following = layout[layout.index(MIDDLE) + 1 :]
    return [item for item in following[:1] if isinstance(item, str)]


def three_sentinels(format: Format) -> tuple[str, str, str]:
    """Those before the prefix, the suffix and the middle, in a format that `has_three_sentinels`."""
    layout = format.layout(format.psm, 1)
    before = {segment: str(layout[layout.index(segment) - 1]) for segment in (PREFIX, SUFFIX, MIDDLE)}
    return before[PREFIX], before[SUFFIX], before[MIDDLE]
