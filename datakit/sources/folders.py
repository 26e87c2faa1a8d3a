"""The inputs in a folder, or under a glob. `prefix` starts their names."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

from datakit import storage
from datakit.errors import DatakitError
from datakit.languages import JUPYTER, Selection, key_of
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
        wanted += selection.wants(path) and not (
            settings.exclude and walking.is_excluded(path, settings.exclude, [prefix])
        )
        if wanted >= settings.limit and len(taken) >= _FEWEST_LISTED:
            break
    return taken


def of_listed(tree: Tree, listed: layouts.Splits, prefix: str, settings: SourceSettings) -> list[Input]:
    inputs = []
    for path, split in listed.items():
        format = format_of(path)
        if format == FILE and settings.text_by != "file":
            format = TEXT
        name = valid_name(path)
        plain = without_compression(name)
        input = Input(prefix + name, tree.root + path, *tree.stat(path), split, format, plain != name, plain, tree.name)
        if format in ARCHIVES:
            input.top = without_compression(input.location).rsplit(".", 1)[0] + "/"
            input.repository = plain.rpartition("/")[2].rsplit(".", 1)[0]
        inputs.append(input)
    return inputs


def _of_paths(tree: Tree, paths: list[str], prefix: str, settings: SourceSettings) -> list[Input]:
    ignored = [path for path in tree.ignored if not layouts.is_housekeeping(path)]
    listed = layouts.data_files(tree, paths, settings)
    if listed is not None:
        hidden = layouts.data_among(ignored, settings) + [path for path in ignored if path.endswith("/")]
        layouts.note_unread(tree, hidden, ".gitignore hides these")
        return of_listed(tree, listed, prefix, settings)
    guessed = [path for path in ignored if ".git" not in tree.entries(_top_of(tree, parent(tree.root + path)))]
    if guessed:
        note(f"{tree.root}: .gitignore leaves out {some_of(guessed)}. It is no clone, so Git may track some of them.")
    if _NOTEBOOK_LANGUAGES.intersection(settings.lang) and not Selection(settings.lang).wants(".ipynb"):
        notebooks = [path for path in paths if path.endswith(".ipynb")]
        if notebooks:
            note(f"--lang leaves out the notebooks {some_of(notebooks)}. Add --lang {JUPYTER} to read them.")
    return of_source_files(tree, paths, prefix, settings)


def of_source_files(tree: Tree, paths: list[str], prefix: str, settings: SourceSettings) -> list[Input]:
    """This loop runs on one core for every file of the corpus, so it does the least that it can."""
    format = FILE if settings.text_by == "file" else TEXT
    wanted = Selection(settings.lang).keys
    license_in = functools.cache(functools.partial(_license_in, tree))
    describe = functools.cache(functools.partial(_describe_folder, tree, license_in))
    inputs = []
    for path in paths:
        name = valid_name(path)
        key = key_of(name)
        # A packed table or archive among source files is just a binary file.
        is_compressed = key in COMPRESSED and format_of(name) == FILE
        if wanted and (key_of(without_compression(name)) if is_compressed else key) not in wanted:
            continue
        location = tree.root + path
        top, repository, license = describe(parent(location))
        within = valid_name(location[len(top) :])
        within = without_compression(within) if is_compressed else within
        size, stamp = tree.stat(path)
        inputs.append(
            Input(prefix + name, location, size, stamp, TRAIN, format, is_compressed, within, repository, top, license)
        )
    for top, own in by_repository(inputs).items():
        _add_what_git_knows(tree, top, own)
    return inputs


def by_repository(inputs: Iterable[Input]) -> dict[str, list[Input]]:
    found: dict[str, list[Input]] = {}
    for input in inputs:
        found.setdefault(input.top, []).append(input)
    return found


def _up_to_top(tree: Tree, folder: str) -> Iterator[str]:
    """The folder and those above it, up to the top of its repository."""
    for above in walking.folders_up_from(folder):
        yield above
        if above == tree.top or ".git" in tree.entries(above):
            return


def _top_of(tree: Tree, folder: str) -> str:
    return list(_up_to_top(tree, folder))[-1]


def _describe_folder(
    tree: Tree, license_in: Callable[[str], list[str | None]], folder: str
) -> tuple[str, str | None, str | None]:
    """The top of the folder's repository, the repository's name, and the license of the nearest license file."""
    folders = list(_up_to_top(tree, folder))
    top = folders[-1]
    name = tree.name if top == tree.root else top[:-1].rpartition("/")[2]
    if len(top) > len(tree.root):
        name = top[len(tree.root) : -1]
    nearest = next(filter(None, map(license_in, folders)), [])
    return top, valid_name(name) or None, licenses.joined(nearest)


def _license_in(tree: Tree, folder: str) -> list[str | None]:
    """The license of each license file in a folder."""
    found = []
    for name in filter(licenses.is_license_file, tree.files_in(folder)):
        try:
            with streams.open_location(folder + name) as file:
                found.append(licenses.of_text(file.read(licenses.LARGEST_FILE)))
        except (FileNotFoundError, PermissionError):
            found.append(None)
    return found


def _add_what_git_knows(tree: Tree, top: str, inputs: list[Input]) -> None:
    folders = {above for folder in {parent(input.location) for input in inputs} for above in _up_to_top(tree, folder)}
    rule_files = [folder + ".gitattributes" for folder in sorted(folders) if ".gitattributes" in tree.entries(folder)]
    if rule_files:
        git.add_attributes(top, rule_files, inputs)
    if storage.is_url(top) or ".git" not in tree.entries(top):
        return
    git.add_commits(top, tree.root[len(top) :], inputs)
    for input in inputs:
        if input.commit and input.format == TEXT and not git.holds(input):  # Its lines are read by many tasks.
            input.commit = None
