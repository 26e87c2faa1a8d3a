"""The inputs in a folder, or under a glob. `prefix` starts their names."""

import collections
import functools
import itertools
from collections.abc import Iterable

from datakit import storage
from datakit.errors import DatakitError
from datakit.languages import JUPYTER, Selection
from datakit.runtime.outputs import is_output
from datakit.shards.output import WORK, open_output
from datakit.sources import git, layouts, licenses, streams, walking
from datakit.sources.formats import ARCHIVES, COMPRESSED, format_of, without_compression
from datakit.sources.inputs import FILE, TEXT, TRAIN, Input, note, parent, some_of, valid_name
from datakit.sources.settings import SourceSettings
from datakit.sources.walking import Tree

_NOTEBOOK_LANGUAGES = frozenset({"python", "r", "julia"})
_FEWEST_LISTED = 20_000  # Even with --limit, so many files are listed to tell whether a folder holds code or data.


def of_folder(tree: Tree, prefix: str, settings: SourceSettings) -> list[Input]:
    if _is_output(tree):
        inputs = of_listed(tree, _cleaned_shards(tree), prefix, settings)
        for input in inputs:
            input.source_prefix = prefix
        return inputs
    paths = _enough(tree.walk(), prefix, settings)
    if tree.ignored and all(map(layouts.is_housekeeping, paths)):
        # Data is seldom committed, and a folder that holds nothing else was named for its sake.
        paths = sorted({*paths, *layouts.data_among(tree.walk(use_ignores=False), settings)})
    return _of_paths(tree, paths, prefix, settings)


def _is_output(tree: Tree) -> bool:
    return bool(walking.manifest_kind(tree.root)) or (WORK in tree.entries(tree.root) and is_output(tree.root))


def _cleaned_shards(tree: Tree) -> layouts.Splits:
    if walking.manifest_kind(tree.root) not in (None, "documents"):
        raise DatakitError(f"{tree.root}: holds tokens, not text. Name the sources that it was made from.")
    return {shard.file: shard.split for shard in open_output(tree.root, ("documents",)).manifest.shards}


def of_glob(tree: Tree, glob: str, prefix: str, settings: SourceSettings) -> list[Input]:
    """A glob takes the files that it matches, and those in the folders that it matches."""
    if not storage.exists(tree.root):
        return []
    fixed = list(itertools.takewhile(lambda name: name != "**", glob.split("/")))

    def enters(folder: str) -> bool:
        return walking.glob_matches("/".join(fixed[: folder.count("/") + 1]), folder, or_above=True)

    def matching(paths: Iterable[str]) -> list[str]:
        return _enough((path for path in paths if walking.glob_matches(glob, path, or_above=True)), prefix, settings)

    if walking.manifest_kind(tree.root) == "documents":
        shards = _cleaned_shards(tree)
        return of_listed(tree, {path: shards[path] for path in matching(shards)}, prefix, settings)
    if layouts.data_among([glob], settings):
        paths = matching(tree.walk(use_ignores=False, enters=enters))
        layouts.note_leftovers(tree, paths)
        return of_listed(tree, layouts.splits_by_name(layouts.data_among(paths, settings)), prefix, settings)
    paths = matching(tree.walk(enters=enters)) or matching(tree.walk(use_ignores=False, enters=enters))
    return _of_paths(tree, paths, prefix, settings)


def _enough(paths: Iterable[str], prefix: str, settings: SourceSettings) -> list[str]:
    """All the paths, or with --limit, only as many as surely hold that many documents."""
    if not settings.limit or settings.changed_since or settings.split:
        return list(paths)
    selection = Selection(settings.lang)
    taken = []
    wanted = 0
    for path in paths:
        taken.append(path)
        is_excluded = settings.exclude and walking.is_excluded(path, settings.exclude, [prefix])
        if selection.wants(path) and not is_excluded:
            wanted += 1
        if wanted >= settings.limit and len(taken) >= _FEWEST_LISTED:
            break
    return taken


def of_listed(tree: Tree, listed: layouts.Splits, prefix: str, settings: SourceSettings) -> list[Input]:
    inputs = []
    for path, split in listed.items():
        format = format_of(path)
        if format == FILE and settings.text_by != "file":
            format = TEXT
        inputs.append(of_path(prefix + valid_name(path), tree.root + path, tree.stat(path), format, path, tree.name))
        inputs[-1].split = split
    return inputs


def of_path(name: str, location: str, stat: tuple[int, str], format: str, path: str, repository: str) -> Input:
    plain = without_compression(path)
    input = Input(name, location, *stat, format=format, compressed=plain != path, path=valid_name(plain))
    input.repository = valid_name(repository) or None
    if format in ARCHIVES:
        input.top = without_compression(location).rsplit(".", 1)[0] + "/"
        input.repository = valid_name(plain).rpartition("/")[2].rsplit(".", 1)[0]
    return input


def _of_paths(tree: Tree, paths: list[str], prefix: str, settings: SourceSettings) -> list[Input]:
    ignored = [path for path in tree.ignored if not layouts.is_housekeeping(path)]
    listed = layouts.data_files(tree, paths, settings)
    if listed is not None:
        hidden = layouts.data_among(ignored, settings) + [path for path in ignored if path.endswith("/")]
        layouts.note_unread(tree, hidden, ".gitignore hides these")
        return of_listed(tree, listed, prefix, settings)
    guessed = [path for path in ignored if ".git" not in tree.entries(_up_to_top(tree, parent(tree.root + path))[-1])]
    if guessed:
        note(f"{tree.root}: .gitignore leaves out {some_of(guessed)}. It is no clone, so Git may track some of them.")
    selection = Selection(settings.lang)
    if _NOTEBOOK_LANGUAGES.intersection(settings.lang) and not selection.wants(".ipynb"):
        notebooks = [path for path in paths if path.endswith(".ipynb")]
        if notebooks:
            note(f"--lang leaves out the notebooks {some_of(notebooks)}. Add --lang {JUPYTER} to read them.")
    format = FILE if settings.text_by == "file" else TEXT
    inputs = []
    for path in paths:  # This runs on one core for every file of the corpus, so it does the least that it can.
        # A packed table or archive among source files is just a binary file.
        is_compressed = path.lower().endswith(COMPRESSED) and format_of(path) == FILE
        if selection.wants(without_compression(path) if is_compressed else path):
            name = prefix + valid_name(path)
            inputs.append(Input(name, tree.root + path, *tree.stat(path), TRAIN, format, is_compressed))
    add_origins(tree, inputs)
    return inputs


def add_origins(tree: Tree, inputs: list[Input]) -> None:
    """Give source files their repository, their path in it, their license and what Git knows of them."""
    licenses_in = functools.cache(functools.partial(_licenses_in, tree))
    by_repository = collections.defaultdict(list)
    rule_files: dict[str, set[str]] = collections.defaultdict(set)
    for folder, files in itertools.groupby(inputs, lambda input: parent(input.location)):
        folders = _up_to_top(tree, folder)
        top = folders[-1]
        outer_name = tree.name if top == tree.root else top[:-1].rpartition("/")[2]
        repository = valid_name(top[len(tree.root) : -1] or outer_name) or None
        license = licenses.joined(next(filter(None, map(licenses_in, folders)), []))
        rule_files[top].update(above + ".gitattributes" for above in folders if ".gitattributes" in tree.entries(above))
        for input in files:
            path = valid_name(input.location[len(top) :])
            input.path = without_compression(path) if input.compressed else path
            input.repository = repository
            input.top = top
            input.license = license
            by_repository[top].append(input)
    for top, own in by_repository.items():
        if rule_files[top]:
            git.add_attributes(top, sorted(rule_files[top]), own)
        if ".git" in tree.entries(top) and not storage.is_url(top):
            git.add_commits(top, tree.root[len(top) :], own)


def _up_to_top(tree: Tree, folder: str) -> list[str]:
    """The folder and those above it, up to the top of its repository."""
    folders = [folder]
    while folders[-1] != tree.top and ".git" not in tree.entries(folders[-1]):
        folders.append(parent(folders[-1]))
    return folders


def _licenses_in(tree: Tree, folder: str) -> list[str | None]:
    """The license of each license file in a folder."""
    found = []
    for name in filter(licenses.is_license_file, tree.files_in(folder)):
        try:
            with streams.open_location(folder + name) as file:
                found.append(licenses.of_text(file.read(licenses.LARGEST_FILE)))
        except (FileNotFoundError, PermissionError):
            found.append(None)
    return found
