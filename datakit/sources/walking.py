"""The files under a folder, less the untracked ones that Git ignores and datakit's own outputs."""

import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple

import webencodings

from datakit import storage
from datakit.errors import DatakitError
from datakit.runtime.ownership import is_output
from datakit.shards.names import EXPORT_RECORD, MANIFEST, WORK
from datakit.sources import git, ignoring
from datakit.sources.ignoring import Rule
from datakit.sources.notes import note, some_of
from datakit.sources.trees import Entries, Tree, parent, real_folder

SKIPPED = frozenset({".git", ".hg", ".svn", "datakit-out", WORK, "__MACOSX"})


class Listing(NamedTuple):
    paths: list[str]  # Sorted.
    repositories: set[str]  # The folders below the top that have a .git.
    ignored: list[str]  # The files and folders that a .gitignore hides.
    with_attributes: list[str]  # The folders that have a .gitattributes.


def walk(tree: Tree, out: str, *, gitignore: bool = True, enters: Callable[[str], bool] = bool) -> Listing:
    above = tree.root.removeprefix(tree.enclosing_repository())  # Rules match paths from the repository's top.
    links = _Links(tree.root)
    listing = Listing([], set(), [], [])
    pending = [("", links.root, _inherited_rules(tree.root, above) if gitignore else [])]
    while pending:
        folder, real_path, rules = pending.pop()
        entries = _entries(tree, folder)
        if folder and _is_datakits(tree.root + folder, entries):
            continue
        if folder and (".git" in entries.folders or ".git" in entries.files):
            listing.repositories.add(folder)
            rules = []
        if ".gitattributes" in entries.files:
            listing.with_attributes.append(folder)
        inside = above + folder
        if gitignore and ".gitignore" in entries.files:
            rules = _rules(tree.root + folder, len(inside)) + rules
        files = [name for name in entries.files if name != ".git"]
        if rules:
            hidden = {name for name in files if ignoring.is_ignored(rules, inside, name)}
            listing.ignored.extend(folder + name for name in hidden)
            files = [name for name in files if name not in hidden]
        listing.paths.extend(folder + name for name in files)

        children = []
        link_names = set(entries.folder_links)
        for name in sorted(entries.folders + entries.folder_links):
            if name in SKIPPED or not enters(folder + name):
                continue
            if ignoring.is_ignored(rules, inside, name + "/"):
                listing.ignored.append(f"{folder}{name}/")
                continue
            child = links.enter(real_path, name, is_link=name in link_names)
            if child and out not in (child[:-1], tree.root + folder + name):
                children.append((f"{folder}{name}/", child, rules))
        pending += reversed(children)
    listing.ignored.sort()
    listing.paths.extend(_tracked_among_ignored(tree, listing, out))
    listing.paths.sort()
    return listing


def repository_of(path: str, repositories: set[str]) -> str:
    """The folder of the innermost of these repositories that holds the path. Empty if none does."""
    while path and path not in repositories:
        path = parent(path)
    return path


def _tracked_among_ignored(tree: Tree, listing: Listing, out: str) -> list[str]:
    """A .gitignore has no say over the files that Git tracks."""
    outer = tree.enclosing_repository()
    by_repository: dict[str, list[str]] = {}
    for path in listing.ignored:
        inner = repository_of(path, listing.repositories)
        by_repository.setdefault(tree.root + inner if inner else outer, []).append(path)
    found = set()
    for top, ignored in by_repository.items():
        try:
            if storage.is_url(top) or not os.path.exists(top + ".git"):
                raise git.GitError("it is no local Git repository")
            tracked = [top + path for path in git.tracked_but_ignored(top)]
        except git.GitError as error:
            note(f"{top}: .gitignore leaves out {some_of(ignored)}. Whether Git tracks them is unknown ({error}).")
            continue
        for location in tracked:
            path = location.removeprefix(tree.root)
            is_wanted = path != location and SKIPPED.isdisjoint(path.split("/"))
            if is_wanted and os.path.isfile(location) and not (out and location.startswith(out + "/")):
                found.add(path)
    return list(found.difference(listing.paths)) if found else []


class _Links:
    """Follows links to folders so that each real folder is walked once."""

    def __init__(self, root: str) -> None:
        self.root = real_folder(root)
        self._entered = {self.root}

    def enter(self, real_parent: str, name: str, is_link: bool) -> str | None:
        """The real path of a folder, or None if it is not to be walked from here."""
        if not is_link:
            child = f"{real_parent}{name}/"
            return None if child in self._entered else child
        target = real_folder(real_parent + name)
        holder = target
        while holder and holder not in self._entered:
            holder = parent(holder)
        if holder:
            return None
        if real_parent.startswith(target) or self.root.startswith(target):
            note(f"{real_parent}{name}: links to a folder above it, and is not followed.")
            return None
        self._entered.add(target)
        return target


def _entries(tree: Tree, folder: str) -> Entries:
    try:
        return tree.entries(folder)
    except OSError as error:
        if not folder:
            raise DatakitError(f"{tree.root}: {error.strerror}. Name a folder that can be read.") from None
        note(f"{tree.root}{folder}: {error.strerror}. Its files are left out.")
        return Entries([], [], [])


def manifest_kind(folder: str) -> str | None:
    """The kind of datakit output that a folder is. Many other programs write a manifest.json too."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        manifest = storage.read_json(storage.join(folder, MANIFEST))
        if manifest["format_version"] and isinstance(manifest["shards"], list):
            return str(manifest["kind"])
    return None


def _is_datakits(folder: str, entries: Entries) -> bool:
    """An output of shards, finished or not, an export, or a training run."""
    if EXPORT_RECORD in entries.files or (WORK in entries.folders and is_output(folder)):
        return True
    if MANIFEST in entries.files and manifest_kind(folder):
        return True
    if "checkpoints" in entries.folders and "run.json" in entries.files:
        with contextlib.suppress(OSError):
            return b'"datakit_run"' in storage.read_bytes(folder + "run.json")
    return False


def _rules(folder: str, base: int) -> list[Rule]:
    try:
        text, _ = webencodings.decode(storage.read_bytes(folder + ".gitignore"), "utf-8")
    except OSError:
        return []
    return ignoring.parse(text, base)


def _inherited_rules(root: str, above: str) -> list[Rule]:
    """The rules from the folders above. None hold if they ignore the root itself, which was asked for by name."""
    top = root.removesuffix(above)
    folder = ""
    rules: list[Rule] = []
    for name in above.split("/")[:-1]:
        rules = _rules(top + folder, len(folder)) + rules
        if ignoring.is_ignored(rules, folder, name + "/"):
            return []
        folder += name + "/"
    return rules
