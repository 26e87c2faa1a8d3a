"""The files under a folder on a disk or at a URL, and the patterns that choose among them.

A *location* is an absolute path or a URL. A *path* starts at the walked folder. Those of a folder end with a slash.
"""

import contextlib
import fnmatch
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from datakit import storage
from datakit.errors import DatakitError, UsageError
from datakit.runtime.outputs import is_output
from datakit.shards.output import EXPORT_RECORD, MANIFEST, WORK
from datakit.sources import git
from datakit.sources.inputs import note, parent, remote_stat, stat, valid_name
from datakit.wording import first_line

SKIPPED_FOLDERS = frozenset({".git", ".hg", ".svn", "datakit-out", WORK, "__MACOSX"})
BARE_REPOSITORY = "a bare Git repository, which has no files checked out. Clone it, and name the clone."

# The copies that editors and merge tools leave: Jupyter, VS Code, RStudio, Delphi, Emacs, Vim, nano, JetBrains, ...
AUTOSAVE_FOLDERS = frozenset(
    {".ipynb_checkpoints", ".virtual_documents", ".history", ".lh", ".localhistory", ".Rproj.user", "__history"}
    | {"__recovery", ".vs"}
)
AUTOSAVE_STARTS = (".#", ".~", "~$", ".goutputstream-")
AUTOSAVE_ENDS = (
    *("~", "#", ".swp", ".swo", ".swn", ".kate-swp", ".bak", ".orig", ".rej", ".save", ".autosave", ".asv"),
    *("___jb_tmp___", "___jb_old___", "-checkpoint.ipynb"),
)

_FILE = "file"
_FOLDER = "folder"
_LINK = "link"  # To a folder.
_DEEPEST = 100  # A table's cell may hold anything. Folders above so many are not looked at.

IsIgnored = Callable[[str], bool]


def is_autosaved_name(name: str) -> bool:
    return name.lower().endswith(AUTOSAVE_ENDS) or name.startswith(AUTOSAVE_STARTS)


def is_autosaved(path: str) -> bool:
    *folders, name = path.split("/")
    return is_autosaved_name(name) or not AUTOSAVE_FOLDERS.isdisjoint(folders)


class Tree:
    """A folder on a disk. `out` is never entered. With `as_in_0_1`, what release 0.1 read is read too."""

    def __init__(self, root: str, out: str = "", as_in_0_1: bool = False) -> None:
        self.root = storage.join(root, "")
        self.name = root.rstrip("/").rpartition("/")[2]
        self.top = repository_above(self.root) or self.root
        self.ignored: list[str] = []  # The paths that the last walk left out because Git ignores them.
        self._out = out
        self._as_in_0_1 = as_in_0_1
        self._entries: dict[str, dict[str, str]] = {}

    def entries(self, folder: str) -> dict[str, str]:
        """The kind of each name at a location. Pipes and devices are left out, and a broken link is a file."""
        if folder in self._entries:
            return self._entries[folder]
        found = self._entries[folder] = {}
        try:
            for entry in os.scandir(folder):
                if entry.is_file(follow_symlinks=False):
                    found[entry.name] = _FILE
                elif entry.is_dir(follow_symlinks=False):
                    found[entry.name] = _FOLDER
                elif os.path.isdir(entry.path):
                    found[entry.name] = _LINK
                elif os.path.isfile(entry.path) or not os.path.exists(entry.path):
                    found[entry.name] = _FILE
        except PermissionError as error:
            if folder == self.root:
                raise DatakitError(f"{folder}: {error.strerror}. Name a folder that can be read.") from None
            note(f"{folder}: {error.strerror}. Its files are left out.")
        return found

    def files_in(self, folder: str) -> list[str]:
        return [name for name, kind in self.entries(folder).items() if kind == _FILE]

    def stat(self, path: str) -> tuple[int, str]:
        return stat(self.root + path)

    def walk(self, use_ignores: bool = True, enters: Callable[[str], bool] = bool) -> Iterator[str]:
        """The sorted paths of the files, but for ignored ones, autosaved copies and datakit's own outputs."""
        self.ignored = []
        links = _FolderLinks(self.root)
        # A file's path alone, or a folder's with its real location and the rules that hold in it. The next is last.
        pending: list[tuple[str, str, IsIgnored | None]] = [("", links.root, None)]
        while pending:
            path, real_folder, is_ignored = pending.pop()
            if not real_folder:
                yield path
                continue
            location = self.root + path
            entries = self.entries(location)
            if self._is_bare_repository(path, entries) or (path and _is_datakits(location, entries)):
                continue
            if use_ignores:
                is_ignored = self._rules_in(location, is_ignored)
            found: list[tuple[str, str, IsIgnored | None]] = []
            for name, kind in sorted(entries.items()):
                child = path + name + ("" if kind == _FILE else "/")
                if self._is_skipped(name, kind) or (kind != _FILE and not enters(child[:-1])):
                    continue
                if is_ignored and is_ignored(location + name + ("/" if kind == _FOLDER else "")):
                    self.ignored.append(child)
                elif kind == _FILE:
                    found.append((child, "", None))
                else:
                    real_child = links.enter(real_folder, name, is_link=kind == _LINK)
                    if real_child and self._out not in (real_child[:-1], location + name):
                        found.append((child, real_child, is_ignored if kind == _FOLDER else None))
            pending += sorted(found, reverse=True)

    def _is_skipped(self, name: str, kind: str) -> bool:
        if kind == _FILE:
            return name == ".git" or (not self._as_in_0_1 and is_autosaved_name(name))
        return name in SKIPPED_FOLDERS or (not self._as_in_0_1 and name in AUTOSAVE_FOLDERS)

    def _is_bare_repository(self, path: str, entries: dict[str, str]) -> bool:
        if self._as_in_0_1 or not ("HEAD" in entries and "objects" in entries and "config" in entries):
            return False
        if not path:
            raise DatakitError(f"{self.root}: {BARE_REPOSITORY}")
        note(f"{self.root}{path}: {BARE_REPOSITORY}")
        return True

    def _rules_in(self, folder: str, inherited: IsIgnored | None) -> IsIgnored | None:
        """In a repository, Git says what is ignored. Anywhere else, the .gitignore files do."""
        entries = self.entries(folder)
        if ".git" in entries or (folder == self.root and self.top != self.root):
            top = folder if ".git" in entries else self.top
            try:
                ignored = git.ignored(top, folder.removeprefix(top), with_excludes=not self._as_in_0_1)
            except git.GitError as error:
                note(
                    f"{top}: Git cannot be asked ({error}), so commits are unknown, and .gitignore hides tracked files."
                )
                return self._by_gitignore(folder, in_repository=True)
            if ignored is not None:  # A folder that is ignored whole was asked for by name.
                return ignored.__contains__
        if inherited is None and ".gitignore" in entries:
            return self._by_gitignore(folder, in_repository=False)
        return inherited

    def _by_gitignore(self, folder: str, in_repository: bool) -> IsIgnored:
        import rignore

        flags = ("require_git", "read_parents_ignores", "read_git_exclude", "read_global_git_ignore")
        options: dict[str, Any] = dict.fromkeys(flags, in_repository)
        walker = rignore.walk(folder, ignore_hidden=False, read_ignore_files=False, **options)  # type: ignore[arg-type]
        visible: set[str] = set()
        while True:
            try:
                visible.update(map(str, walker))
                break
            except (OSError, ValueError):  # A folder that cannot be read, or a name that is not UTF-8.
                continue
        return lambda location: location.rstrip("/") not in visible and location == valid_name(location)


class RemoteTree(Tree):
    """A folder at a URL. It is listed in one go."""

    def __init__(self, root: str, out: str = "", as_in_0_1: bool = False) -> None:
        from fsspec.core import strip_protocol

        super().__init__(root, out, as_in_0_1)
        found = storage.filesystem(root).find(root, detail=True)
        prefix = storage.join(strip_protocol(root), "")
        self._details = {key.removeprefix(prefix): info for key, info in found.items() if not key.endswith("/")}
        for path in self._details:
            *folders, name = path.split("/")
            location = self.root
            for folder in folders:
                self.entries(location)[folder] = _FOLDER
                location += folder + "/"
            self.entries(location)[name] = _FILE

    def entries(self, folder: str) -> dict[str, str]:
        return self._entries.setdefault(folder, {})

    def stat(self, path: str) -> tuple[int, str]:
        return remote_stat(self._details.get(path, {}))

    def _rules_in(self, folder: str, inherited: IsIgnored | None) -> IsIgnored | None:
        outer = None if ".git" in self.entries(folder) else inherited
        if ".gitignore" not in self.entries(folder):
            return outer
        lines = storage.read_bytes(folder + ".gitignore").decode("utf-8-sig", "replace").splitlines()
        rules = _compiled(tuple(lines), folder + ".gitignore")

        def is_ignored(location: str) -> bool:
            verdict = rules.check_file(location.removeprefix(folder)).include
            return bool(outer and outer(location)) if verdict is None else verdict

        return is_ignored


class _FolderLinks:
    """Follows links to folders so that each real folder is walked once."""

    def __init__(self, root: str) -> None:
        self.root = real_folder(root)
        self._entered = {self.root}

    def enter(self, real_parent: str, name: str, is_link: bool) -> str | None:
        """The real location of a folder, or None if it is not to be walked from here."""
        if not is_link:
            child = f"{real_parent}{name}/"
            return None if child in self._entered else child
        target = real_folder(real_parent + name)
        if any(folder in self._entered for folder in folders_up_from(target)):
            return None
        if real_parent.startswith(target) or self.root.startswith(target):
            note(f"{real_parent}{name}: links to a folder above it, and is not followed.")
            return None
        self._entered.add(target)
        return target


def real_folder(folder: str) -> str:
    return folder if storage.is_url(folder) else storage.join(os.path.realpath(folder), "")


def folders_up_from(folder: str) -> Iterator[str]:
    while folder:
        yield folder
        folder = parent(folder)


def repository_above(folder: str) -> str | None:
    """The nearest folder at or above this one that has a .git. At a URL, there is no asking Git."""
    if storage.is_url(folder):
        return None
    return next((above for above in folders_up_from(folder) if os.path.exists(above + ".git")), None)


def manifest_kind(folder: str) -> str | None:
    """The kind of datakit output that a folder is. Many other programs write a manifest.json too."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        manifest = storage.read_json(storage.join(folder, MANIFEST))
        if manifest["format_version"] and isinstance(manifest["shards"], list):
            return str(manifest["kind"])
    return None


def _is_datakits(folder: str, entries: dict[str, str]) -> bool:
    """An output of shards, finished or not, an export, or a training run."""
    if EXPORT_RECORD in entries or (WORK in entries and is_output(folder)):
        return True
    if "run.json" in entries:
        with contextlib.suppress(OSError):
            if b'"datakit_run"' in storage.read_range(folder + "run.json", 0, 4096):
                return True
    return MANIFEST in entries and manifest_kind(folder) is not None


def glob_matches(glob: str, path: str, or_above: bool = False) -> bool:
    """Whether the glob matches the path, `or_above` a folder that holds it. `**` is any number of folders."""
    names = path.split("/")
    matched = {0}  # How many of the names the glob so far can stand for.
    for pattern in filter(None, glob.split("/")):
        if pattern == "**":
            matched = set(range(min(matched, default=len(names) + 1), len(names) + 1))
        else:
            matched = {n + 1 for n in matched if n < len(names) and fnmatch.fnmatchcase(names[n], pattern)}
    return bool(matched) if or_above else len(names) in matched


def is_excluded(path: str, patterns: tuple[str, ...], prefixes: Sequence[str] = ()) -> bool:
    """Whether --exclude's lines of a .gitignore hide the path. A line may start with one of the `prefixes`."""
    lines = []
    for pattern in patterns:
        sign = "!" if pattern.startswith("!") else ""
        glob = pattern.removeprefix("!").removeprefix("./")
        lines.append(sign + glob)
        for prefix in prefixes:
            if prefix and glob.startswith(prefix) and glob != prefix:
                lines.append(f"{sign}/{glob.removeprefix(prefix)}")
    return _hides(tuple(lines), "/".join(valid_name(path).strip("/").split("/")[-_DEEPEST:]))


@functools.lru_cache(maxsize=1 << 16)
def _hides(lines: tuple[str, ...], path: str) -> bool:
    """As in Git, nothing in a hidden folder can be brought back."""
    folder = parent(path)
    return (bool(folder) and _hides(lines, folder)) or _compiled(lines, "--exclude").match_file(path)


@functools.lru_cache(maxsize=64)
def _compiled(lines: tuple[str, ...], origin: str) -> Any:
    """pathspec matches with Hyperscan, so that no pattern takes more than linear time."""
    import pathspec

    try:
        return pathspec.GitIgnoreSpec.from_lines(lines)
    except Exception as error:  # Both libraries have errors of their own.
        raise UsageError(f"{origin} holds a pattern that cannot be read ({first_line(error)}). Mend it.") from None
