"""The order of a repository's files: each after those that it imports, for Java and Python.

Imports are found by patterns, which is fifty times faster than parsing and works on broken files. A false one, in a
comment or a string, only moves a file.
"""

import bisect
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Protocol

_JAVA_PACKAGE = re.compile(rb"package\s+([\w.$\x80-\xff]+)\s*;")
_JAVA_IMPORT = re.compile(rb"import\s+(?:static\s+)?([\w.$*\x80-\xff]+)\s*;")
_PYTHON_IMPORT = re.compile(rb"import\b[ \t]*(\([^()]{0,8000}\)|(?:\\\r?\n|[^\n;#]){1,8000})")
_PYTHON_FROM = re.compile(rb"(?:^|[;:])\s*from[ \t]*([\w.\x80-\xff]+)[ \t]*$")
_LOOK_BACK = 300  # Bytes.


class File(Protocol):
    path: str
    language: str | None
    package: str
    imports: list[str]


def find_imports(data: bytes, language: str | None) -> tuple[str, list[str]]:
    """A Java file's package, and the dotted names that a file imports. Python's relative ones start with dots."""
    if language == "java":
        package = next((m[1] for m in _JAVA_PACKAGE.finditer(data) if _starts_statement(_before(data, m))), b"")
        names = [m[1] for m in _JAVA_IMPORT.finditer(data) if _starts_statement(_before(data, m))]
    elif language == "python":
        package, names = b"", list(_python_imports(data))
    else:
        return "", []
    return package.decode(), [name.decode() for name in dict.fromkeys(names)]


def _before(data: bytes, match: re.Match[bytes]) -> bytes:
    return data[max(match.start() - _LOOK_BACK, 0) : match.start()].rpartition(b"\n")[2]


def _starts_statement(before: bytes) -> bool:
    code = before.strip()
    return not code or (code.endswith((b";", b":", b"*/")) and not code.startswith((b"#", b"//", b"* ")))


def _python_imports(data: bytes) -> Iterator[bytes]:
    for match in _PYTHON_IMPORT.finditer(data):
        before = _before(data, match)
        if b"#" in before:
            continue
        if origin := _PYTHON_FROM.search(before):
            module = origin[1] if origin[1].endswith(b".") else origin[1] + b"."
        elif _starts_statement(before):
            module = b""
        else:
            continue
        for item in re.sub(rb"#.*|[()\\]", b" ", match[1]).split(b","):
            yield from (module + name for name in item.split()[:1])


def import_order(repository: str, files: Sequence[File]) -> list[int]:
    """The positions of `files`, which are sorted by path, with each after all that it imports outside a cycle.

    A file comes straight after the imports that it is the first to need, so that they tend to share its example.
    """
    edges = _Names(repository, files).edges()
    imported = {target for targets in edges for target in targets}
    order, seen = [], [False] * len(edges)
    waiting = [(len(edges), iter(sorted(range(len(files)), key=imported.__contains__)))]
    while waiting:
        target = next((target for target in waiting[-1][1] if not seen[target]), None)
        if target is not None:
            seen[target] = True
            waiting.append((target, iter(edges[target])))
        elif (done := waiting.pop()[0]) < len(files):
            order.append(done)
    return order


class _Names:
    """What the names in imports stand for."""

    def __init__(self, repository: str, files: Sequence[File]) -> None:
        self._files = files
        self._java: dict[str, list[int]] = {}
        self._packages: dict[str, list[int]] = {}
        self._python: dict[str, list[int]] = {}  # By the name under which it can be imported,
        self._rooted: dict[str, list[int]] = {}  # and by its whole path, with dots.
        packages = {tuple(_module(file.path)) for file in files if file.path.rpartition("/")[2] == "__init__.py"}
        for i, file in enumerate(files):
            if file.language == "java":
                name = file.path.rpartition("/")[2].partition(".")[0]
                self._java.setdefault(f"{file.package}.{name}", []).append(i)
                self._packages.setdefault(f"{file.package}.*", []).append(i)
            elif file.language == "python":
                parts = _module(file.path)
                self._rooted.setdefault(".".join(parts), []).append(i)
                # Any folder may be on the search path, unless it is a package. The top may be one, too.
                names = [parts[n:] for n in range(len(parts)) if n == 0 or tuple(parts[:n]) not in packages]
                for each in names + [[repository.rpartition("/")[2], *parts]] * (() in packages):
                    self._python.setdefault(".".join(each), []).append(i)

    def edges(self) -> list[list[int]]:
        """What each file imports. After the files come Java's packages, which stand for all their files."""
        numbers = {name: len(self._files) + n for n, name in enumerate(self._packages)}
        edges = []
        for i, file in enumerate(self._files):
            found = [
                numbers[name] if name in numbers and file.language == "java" else self._find(i, name)
                for name in file.imports
                if name != f"{file.package}.*"
            ]
            edges.append([target for target in found if target not in (-1, i)])
        return edges + list(self._packages.values())

    def _find(self, importer: int, name: str) -> int:
        """The file with the longest name that `name` starts with; of several, the nearest. -1 if there is none."""
        file = self._files[importer]
        known = self._java if file.language == "java" else self._python
        parts = name.lstrip(".").split(".")
        least = 1
        if up := len(name) - len(name.lstrip(".")):
            above = file.path.split("/")[:-up]
            known, parts, least = self._rooted, above + parts, len(above)
        for length in range(min(len(parts), 64), least - 1, -1):
            if candidates := known.get(".".join(parts[:length])):
                at = bisect.bisect(candidates, importer)
                near = candidates[max(at - 1, 0) : at + 1]
                return max(near, key=lambda i: _shared_folders(file.path, self._files[i].path))
        return -1


def _shared_folders(first: str, second: str) -> int:
    pairs = zip(first.split("/"), second.split("/"), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _module(path: str) -> list[str]:
    *folders, name = path.split("/")
    stem = name.partition(".")[0]
    return folders if stem == "__init__" else [*folders, stem]
