"""The rules of .gitignore files, merged into a few regular expressions so that a path costs microseconds."""

import itertools
import re
import warnings
from typing import NamedTuple

_TOKEN = re.compile(r"(?:^|(?<=/))\*\*+(?:/|$)|\*+|\\.|\[[!^]?+\]?+(?>(?:\[:\w+:\]|\\.|[^\]])*)\]|.", re.DOTALL)
_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": r" \t",
    "digit": "0-9",
    "lower": "a-z",
    "space": r"\s",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}


class Rule(NamedTuple):
    """Neighbouring patterns of one sign. `name` matches a last component, and `path` a path from `base`."""

    ignores: bool
    base: int  # The length of the prefix that is the .gitignore's folder.
    name: re.Pattern[str]
    path: re.Pattern[str]


def parse(text: str, base: int) -> list[Rule]:
    """The rules of one file, last first, which is the order of their rank."""
    patterns = []
    for line in text.split("\n"):
        line = line.removesuffix("\r")
        bare = line.rstrip(" ")
        line = bare + " " if bare != line and (len(bare) - len(bare.rstrip("\\"))) % 2 else bare
        if line and not line.startswith("#"):
            glob = line.removeprefix("!").removesuffix("/")
            if (expression := translate(glob.removeprefix("/"))) is not None:
                patterns.append(
                    (not line.startswith("!"), "/" in glob, expression + ("/" if line[-1] == "/" else "/?"))
                )
    rules = []
    for ignores, run in itertools.groupby(reversed(patterns), lambda pattern: pattern[0]):
        group = list(run)
        name, path = ("|".join(p[2] for p in group if p[1] == anchored) or "(?!)" for anchored in (False, True))
        rules.append(Rule(ignores, base, re.compile(name, re.DOTALL), re.compile(path, re.DOTALL)))
    return rules


def is_ignored(rules: list[Rule], folder: str, name: str) -> bool:
    """`folder` is empty or ends with a slash, and so does the `name` of a folder."""
    for ignores, base, by_name, by_path in rules:
        if by_name.fullmatch(name) or by_path.fullmatch(folder + name, base):
            return ignores
    return False


def translate(glob: str) -> str | None:
    """A glob, with `**` for any folders, as a regular expression. None if it is broken, and so matches nothing."""
    parts = []
    for token in _TOKEN.findall(glob):
        if token in ("[", "\\"):
            return None
        if token.startswith("*"):
            parts.append("(?:[^/]+/)*" if token.endswith("/") else "[^/]*")
        elif token.startswith("["):
            if (characters := _character_class(token)) is None:
                return None
            parts.append(characters)
        else:
            parts.append("[^/]" if token == "?" else re.escape(token[-1]))
    if re.search(r"(?:^|/)\*\*+$", glob):
        parts[-1] = ".+"
    # A last component is never empty, so that "a/*" does not match the folder "a/" itself.
    return "".join(parts) + "(?<!/)" if parts else None


def _character_class(token: str) -> str | None:
    negated = token[1] in "!^"
    items = re.findall(r"\[:\w+:\]|\\.|.", token[1 + negated : -1], re.DOTALL)
    body = "".join(
        _CLASSES.get(item[2:-2], "") if len(item) > 2 else item if item == "-" else re.escape(item[-1])
        for item in items
    )
    expression = f"(?!/)[{'^' * negated}{body}]"
    try:
        with warnings.catch_warnings(action="error"):
            re.compile(expression)
    except (re.error, FutureWarning):
        return None
    return expression
