"""The order of a repository's files: each Java or Python file comes after those that it imports.

Imports are found with regular expressions, which is fifty times faster than parsing and works on broken files. A false
import, in a comment or a string, only moves a file in the order.
"""

import bisect
import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Protocol

_JAVA_PACKAGE = re.compile(rb"package\s+([\w.$\x80-\xff]+)\s*;")
_JAVA_IMPORT = re.compile(rb"import\s+(?:static\s+)?([\w.$*\x80-\xff]+)\s*;")
# The names are in brackets, or run to the end of the statement. The limits keep the search linear.
_PYTHON_IMPORT = re.compile(rb"import\b[ \t]*(\([^()]{0,8000}\)|(?:\\\r?\n|[^\n;#]){1,8000})")
_PYTHON_FROM = re.compile(rb"(?:^|[;:])\s*from[ \t]*([\w.\x80-\xff]+)[ \t]*$")
_COMMENTS_AND_BRACKETS = re.compile(rb"#.*|[()\\]")
_LOOK_BACK_BYTES = 300
_MOST_NAME_PARTS = 64


def find_imports(data: bytes, language: str | None) -> tuple[str, list[str]]:
    """A Java file's package, and the dotted names that a file imports. Python's relative ones start with dots."""
    if language == "java":
        package = next(_java_names(_JAVA_PACKAGE, data), b"")
        names = _java_names(_JAVA_IMPORT, data)
    elif language == "python":
        package = b""
        names = _python_imports(data)
    else:
        return "", []
    return package.decode(), [name.decode() for name in dict.fromkeys(names)]


def _java_names(statement: re.Pattern[bytes], data: bytes) -> Iterator[bytes]:
    return (match[1] for match in statement.finditer(data) if _starts_statement(_line_before(data, match)))


def _python_imports(data: bytes) -> Iterator[bytes]:
    for match in _PYTHON_IMPORT.finditer(data):
        before = _line_before(data, match)
        if b"#" in before:
            continue
        origin = _PYTHON_FROM.search(before)
        if origin:
            module = origin[1] if origin[1].endswith(b".") else origin[1] + b"."
        elif _starts_statement(before):
            module = b""
        else:
            continue
        for item in _COMMENTS_AND_BRACKETS.sub(b" ", match[1]).split(b","):
            words = item.split()  # The name, and perhaps "as" and another.
            if words:
                yield module + words[0]


def _line_before(data: bytes, match: re.Match[bytes]) -> bytes:
    start = max(match.start() - _LOOK_BACK_BYTES, 0)
    return data[start : match.start()].rpartition(b"\n")[2]


def _starts_statement(before: bytes) -> bool:
    code = before.strip()
    if not code:
        return True
    is_comment = code.startswith((b"#", b"//", b"* "))
    return code.endswith((b";", b":", b"*/")) and not is_comment


class ImportingFile(Protocol):
    path: str
    language: str | None
    package: str
    imports: list[str]


def import_order(repository: str, files: Sequence[ImportingFile]) -> list[int]:
    """The positions of `files`, which are sorted by path, with each after all that it imports outside a cycle.

    It is a depth-first search from the files that nothing imports, which lists a file as it leaves it. So a file comes
    straight after the imports that it is the first to need, and they tend to share its example.
    """
    edges = _ImportGraph(repository, files).edges()
    imported = {target for targets in edges for target in targets}
    roots = sorted(range(len(files)), key=lambda file: file in imported)
    above_roots = len(edges)
    order = []
    seen = [False] * len(edges)
    stack = [(above_roots, iter(roots))]
    while stack:
        node, targets = stack[-1]
        target = next((target for target in targets if not seen[target]), None)
        if target is not None:
            seen[target] = True
            stack.append((target, iter(edges[target])))
            continue
        stack.pop()
        if node < len(files):
            order.append(node)
    return order


class _ImportGraph:
    """Finds the files that the names in import statements stand for."""

    def __init__(self, repository: str, files: Sequence[ImportingFile]) -> None:
        self._files = files
        self._java_classes: dict[str, list[int]] = defaultdict(list)
        self._java_packages: dict[str, list[int]] = defaultdict(list)  # By their wildcard import.
        self._python_modules: dict[str, list[int]] = defaultdict(list)  # By each name under which one can be imported.
        self._python_paths: dict[str, list[int]] = defaultdict(list)  # By their whole path, with dots.
        packages = {tuple(_module(file.path)) for file in files if file.path.rpartition("/")[2] == "__init__.py"}
        for i, file in enumerate(files):
            if file.language == "java":
                name = file.path.rpartition("/")[2].partition(".")[0]
                self._java_classes[f"{file.package}.{name}"].append(i)
                self._java_packages[f"{file.package}.*"].append(i)
            elif file.language == "python":
                parts = _module(file.path)
                self._python_paths[".".join(parts)].append(i)
                for name in _python_names(repository, parts, packages):
                    self._python_modules[name].append(i)

    def edges(self) -> list[list[int]]:
        """What each file imports. After the files come Java's packages, which import all their files."""
        package_nodes = {name: node for node, name in enumerate(self._java_packages, len(self._files))}
        edges = []
        for i, file in enumerate(self._files):
            targets = []
            for name in file.imports:
                if name == f"{file.package}.*":
                    continue
                is_package = file.language == "java" and name in package_nodes
                target = package_nodes[name] if is_package else self._find(i, name)
                if target is not None and target != i:
                    targets.append(target)
            edges.append(targets)
        return edges + list(self._java_packages.values())

    def _find(self, importer: int, name: str) -> int | None:
        """The file with the longest name that `name` starts with; of several, the nearest."""
        file = self._files[importer]
        known = self._java_classes if file.language == "java" else self._python_modules
        parts = name.lstrip(".").split(".")
        shortest = 1
        levels_up = len(name) - len(name.lstrip("."))
        if levels_up:
            folders = file.path.split("/")[:-levels_up]
            known = self._python_paths
            parts = folders + parts
            shortest = len(folders)
        for length in range(min(len(parts), _MOST_NAME_PARTS), shortest - 1, -1):
            candidates = known.get(".".join(parts[:length]))
            if candidates:
                place = bisect.bisect(candidates, importer)
                neighbors = candidates[max(place - 1, 0) : place + 1]
                return max(neighbors, key=lambda i: _shared_folders(file.path, self._files[i].path))
        return None


def _python_names(repository: str, parts: list[str], packages: set[tuple[str, ...]]) -> list[str]:
    """Any folder may be on the search path, unless it is a package. The repository itself may be a package, too."""
    names = [parts[depth:] for depth in range(len(parts)) if depth == 0 or tuple(parts[:depth]) not in packages]
    if () in packages:
        names.append([repository.rpartition("/")[2], *parts])
    return [".".join(name) for name in names]


def _shared_folders(first: str, second: str) -> int:
    same = map(operator.eq, first.split("/"), second.split("/"))
    return sum(itertools.takewhile(bool, same))


def _module(path: str) -> list[str]:
    *folders, name = path.split("/")
    stem = name.partition(".")[0]
    return folders if stem == "__init__" else [*folders, stem]
