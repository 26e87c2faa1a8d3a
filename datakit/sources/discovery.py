"""SOURCE arguments turned into a list of input files."""

import collections
import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from datakit import storage
from datakit.errors import DatakitError, UsageError, suggest
from datakit.languages import Selection
from datakit.shards.output import RESERVED
from datakit.sources import columns, folders, formats, git, hub, layouts, streams, walking
from datakit.sources.formats import ARCHIVES, TABLES, reader_of, without_compression
from datakit.sources.inputs import (
    FILE,
    HUB_CACHED,
    HUB_STREAMED,
    TEXT,
    TRAIN,
    Damaged,
    Input,
    collecting_notes,
    note,
    parent,
    some_of,
    stat,
    valid_name,
)
from datakit.sources.settings import SourceSettings
from datakit.sources.walking import RemoteTree, Tree
from datakit.wording import counted

_LFS_POINTER_SIZES = range(120, 141)
_WILDCARD = re.compile(r"[*?\[]")


class _Argument(NamedTuple):
    """One SOURCE argument."""

    given: str
    kind: str  # "file", "folder", "glob" or "hub".
    place: str  # The file, the folder, the folder where a glob starts, or the hub's name.
    glob: str = ""


def discover(sources: Sequence[str], settings: SourceSettings, out: str, as_in_0_1: bool = False) -> list[Input]:
    """One Input for each file of the sources, in their order and then by path. Nothing under `out` is among them."""
    out = out and storage.normalize(out)
    out = out if not out or storage.is_url(out) else os.path.realpath(out)
    placed = [_place(os.fspath(source)) for source in sources or ["."]]
    if settings.revision and all(source.kind != "hub" for source in placed):
        raise UsageError("--revision is for hub datasets, and no source is one. Check out that revision instead.")
    if settings.subset and all(source.kind in ("file", "glob") for source in placed):
        raise UsageError("--subset is for hub datasets and their clones, and no source is one. Leave it out.")
    found = _inputs_of_each(placed, settings, out, as_in_0_1)
    inputs = _of_splits(found[0] if len(placed) == 1 else _joined(placed, found), settings)
    if settings.changed_since:
        inputs = _changed_since(inputs, placed, settings.changed_since)
    if as_in_0_1:
        for input in inputs:
            input.as_in_0_1 = True
    else:
        _tell_repositories_apart(inputs)
    if settings.limit:
        inputs = _first(inputs, settings.limit)
    if len(placed) > 1 or placed[0].kind != "file":
        _refuse_versioned_tables(inputs)
    _check(inputs, settings)
    return inputs


def _inputs_of_each(placed: list[_Argument], settings: SourceSettings, out: str, as_in_0_1: bool) -> list[list[Input]]:
    names = _told_apart({source.place: 2 if source.kind == "hub" else 1 for source in placed})
    labels = [names[source.place] if len(placed) > 1 or source.kind == "file" else "" for source in placed]
    found = []
    with collecting_notes() as noted:
        for source, label in zip(placed, labels, strict=True):
            with _reaching(source.given):
                found.append(_inputs(source, label, settings, out, as_in_0_1))
        _add_origins(own[0] for source, own in zip(placed, found, strict=True) if source.kind == "file" and own)
        if settings.exclude:
            found = [_without_excluded(*each, settings.exclude) for each in zip(placed, labels, found, strict=True)]
    empty = [source.given for source, inputs in zip(placed, found, strict=True) if not inputs]
    wanted = f" for --lang {','.join(settings.lang)}" if settings.lang else ""
    if len(empty) == len(placed):
        way_out = "Check the path" + (", --lang" if settings.lang else "") + (", --exclude" if settings.exclude else "")
        problem = f"{', '.join(empty)}: no matching file{wanted}. {way_out} and any .gitignore."
        raise DatakitError(" ".join([problem, *noted[:2]]))  # A note may give the cause.
    for message in [*noted, *(f"{given}: no matching file{wanted}." for given in empty)]:
        note(message)
    return found


@contextlib.contextmanager
def _reaching(source: str) -> Iterator[None]:
    try:
        yield
    except DatakitError:
        raise
    except Exception as error:
        # Each fsspec backend has errors of its own. On a disk, anything but an OSError is a bug.
        if not isinstance(error, OSError) and os.path.exists(source):
            raise
        cause = " ".join(str(error).split()) or type(error).__name__
        raise DatakitError(f"{source}: cannot be read ({cause}). Check the path, its access and the network.") from None


def _place(given: str) -> _Argument:
    if not given:
        raise UsageError("A source is empty. Name a file, a folder, a glob, a URL or a hub dataset.")
    place = storage.normalize(given)
    if storage.is_url(place):
        with _reaching(given), contextlib.suppress(FileNotFoundError):
            if "*" not in place:
                is_folder = storage.filesystem(place).info(place)["type"] == "directory"
                return _Argument(given, "folder" if is_folder else "file", place)
    elif os.path.exists(place):
        if not os.path.isdir(place) and not os.path.isfile(place):
            raise DatakitError(f"{given}: a pipe or a device, which cannot be read twice. Save it to a file first.")
        return _Argument(given, "folder" if os.path.isdir(place) else "file", os.path.abspath(place))
    wildcard = _WILDCARD.search(_without_query(place))
    if wildcard:
        cut = place.rfind("/", 0, wildcard.start()) + 1
        start = place[:cut] if storage.is_url(place) else os.path.abspath(place[:cut])
        return _Argument(given, "glob", start, place[cut:])
    if hub.could_be_name(given):
        return _Argument(given, "hub", given)
    raise DatakitError(f"{given}: no such file or folder. Check the path.")


def _told_apart(depths: Mapping[str, int]) -> dict[str, str]:
    """A name for each place: its last few names, and as many folders before them as make it unique."""
    names = {place: _without_query(place).strip("/").split("/") for place in depths}
    while True:
        labels = {place: valid_name("/".join(names[place][-depth:])) for place, depth in depths.items()}
        counts = collections.Counter(labels.values())
        shared = [place for place, label in labels.items() if counts[label] > 1 and depths[place] < len(names[place])]
        if not shared:
            return labels
        depths = {**depths, **{place: depths[place] + 1 for place in shared}}


def _tell_repositories_apart(inputs: list[Input]) -> None:
    """shop/api and bank/api are two repositories."""
    names = {input.top: input.repository for input in inputs if input.top and input.repository}
    if len(set(names.values())) < len(names):
        labels = _told_apart({top: name.count("/") + 1 for top, name in names.items()})
        for input in inputs:
            input.repository = labels.get(input.top, input.repository)


def _without_query(place: str) -> str:
    return place.partition("?")[0] if place.startswith(("http://", "https://")) else place


def _inputs(source: _Argument, label: str, settings: SourceSettings, out: str, as_in_0_1: bool) -> list[Input]:
    prefix = label and label + "/"
    if source.kind == "file":
        return _of_file(source.place, label, settings)
    if source.kind == "hub":
        return _of_hub(source.place, prefix, settings)
    tree = (RemoteTree if storage.is_url(source.place) else Tree)(source.place, out, as_in_0_1)
    if source.kind == "glob":
        inputs = folders.of_glob(tree, source.glob, prefix, settings)
    else:
        inputs = folders.of_folder(tree, prefix, settings)
    if not storage.is_url(tree.root):
        return inputs
    if source.kind == "glob" and any(input.format in TABLES for input in inputs):
        layouts.refuse_versioned_table(tree.root, tree.walk(use_ignores=False))
    return layouts.in_language_folders(source.given, inputs, settings)


def _of_hub(name: str, prefix: str, settings: SourceSettings) -> list[Input]:
    root, listed = hub.resolve(name, settings)
    tree = RemoteTree(root)
    tree.name = name.rpartition("/")[2]
    if listed is None:
        inputs = folders.of_folder(tree, prefix, settings)
    else:
        inputs = folders.of_listed(tree, listed, prefix, settings)
    inputs = layouts.in_language_folders(name, inputs, settings)
    _check(inputs, settings)  # Now, while the files can be looked into without fetching them whole.
    if not settings.streaming and not settings.limit:
        for input in inputs:
            input.location = input.location.replace(HUB_STREAMED, HUB_CACHED)
    return inputs


def _of_file(location: str, name: str, settings: SourceSettings) -> list[Input]:
    *_, folder, file = f"/{_without_query(location)}".split("/")
    format = formats.format_of(file)
    if format == FILE:
        format = _sniffed(Input(name, location, *stat(location)), file, settings)
    input = folders.of_path(name, location, stat(location), format, file, folder)
    if format == "zip" and reader_of(input).is_empty_zip(input, settings):
        return []
    return [input] if format not in (FILE, TEXT) or Selection(settings.lang).wants(str(input.path)) else []


def _add_origins(inputs: Iterable[Input]) -> None:
    """For files that were named one by one, perhaps thousands of them by a shell's glob."""
    repository_above = functools.cache(walking.repository_above)
    by_top = collections.defaultdict(list)
    for input in inputs:
        if input.format in (FILE, TEXT) and not storage.is_url(input.location):
            by_top[repository_above(parent(input.location)) or parent(input.location)].append(input)
    for top, own in by_top.items():
        folders.add_origins(Tree(top), own)


def _without_excluded(source: _Argument, label: str, inputs: list[Input], patterns: tuple[str, ...]) -> list[Input]:
    """A pattern may start at the source's folder, at the top of a file's repository, or as the file's name does."""
    prefix = label and label + "/"
    starts = [prefix, storage.join(source.given.removeprefix("./"), ""), storage.join(source.place, "")]
    kept = []
    excluded = []
    for input in inputs:
        path = input.name.removeprefix(prefix)
        in_repository = input.path not in (None, path) and walking.is_excluded(str(input.path), patterns)
        if in_repository or walking.is_excluded(path, patterns, starts):
            excluded.append(input.name)
        else:
            kept.append(input)
    if excluded:
        note(f"{source.given}: --exclude leaves out {counted(len(excluded), 'file')}: {some_of(excluded)}.")
    elif inputs and all(input.format == FILE for input in inputs):
        note(f"{source.given}: --exclude matches none of its files.")
    return kept


def _sniffed(input: Input, file: str, settings: SourceSettings) -> str:
    """The format of a file that was named outright, and whose extension says none."""
    head = streams.head(input)
    formats.refuse_unread_format(_without_query(input.location), head)
    signed = formats.format_by_signature(head)
    if signed:
        return signed
    is_json = re.match(rb'\s*(\[\s*)?\{\s*"', head) is not None
    if settings.column or settings.chat:
        return "json" if is_json else "csv"
    if settings.text_by != "file":
        return TEXT
    return "json" if is_json and "." not in without_compression(file) else FILE


def _joined(sources: list[_Argument], found: list[list[Input]]) -> list[Input]:
    """The inputs of several sources, each file once. Sources named like train.jsonl and valid.jsonl are splits."""
    named = [_split_of(source, inputs) for source, inputs in zip(sources, found, strict=True)]
    splits = [TRAIN] * len(sources)
    if TRAIN in named or all(input.format in TABLES for inputs in found for input in inputs):
        splits = layouts.settle_splits([source.given.rstrip("/") for source in sources], named)
    joined: dict[str, Input] = {}
    locations = set()
    real_folder = functools.cache(walking.real_folder)
    for split, inputs in zip(splits, found, strict=True):
        for input in inputs:
            folder = parent(input.location)
            location = real_folder(folder) + input.location.removeprefix(folder)
            if location in locations:
                continue
            locations.add(location)
            if split != TRAIN:
                input.split = split
            while input.name in joined:
                input.name = "+" + input.name
            joined[input.name] = input
    repeats = sum(map(len, found)) - len(joined)
    if repeats:
        note(f"{repeats:,} of the files are in more than one source. Each is read once.")
    return list(joined.values())


def _split_of(source: _Argument, inputs: list[Input]) -> str | None:
    if any(input.split != TRAIN for input in inputs):
        return None
    *_, folder, name = f"/{source.place.rstrip('/')}".split("/")
    folder_split = folder if layouts.split_named_in(folder) == folder else None
    return layouts.split_named_in(source.glob) or layouts.split_named_in(name) or folder_split


def _of_splits(inputs: list[Input], settings: SourceSettings) -> list[Input]:
    known = {input.split for input in inputs}
    for split in settings.split:
        if split not in known:
            raise DatakitError(f'The sources have no split "{split}" for --split. {suggest(split, known)}')
    for split in sorted(settings.split or known):
        if not re.fullmatch(r"\w[\w.-]*", split) or split.lower() in RESERVED:
            raise DatakitError(f'A split named "{split}" cannot be a folder of the output. Choose others with --split.')
    return [input for input in inputs if input.split in settings.split] if settings.split else inputs


def _changed_since(inputs: list[Input], sources: list[_Argument], revision: str) -> list[Input]:
    """The files that are not as they were at a revision, whether the change is committed or not."""
    repository_above = functools.cache(walking.repository_above)
    named = {repository_above(storage.join(source.place, "")) for source in sources}

    def revision_of(top: str) -> str | None:
        """A submodule has the commit that the repository around it had for it, or None if it was added later."""
        outer = None if top in named else repository_above(parent(top))
        if outer is None or top[:-1] not in git.submodules(outer):
            return revision
        outer_revision = revision_of(outer)
        return outer_revision and git.blobs_at(outer, outer_revision).get(top[:-1])

    by_top = collections.defaultdict(list)
    for input in inputs:
        by_top[repository_above(parent(input.location))].append(input)
    changed = set()
    for top, own in by_top.items():
        if top is None:
            raise DatakitError(
                f"{some_of([input.name for input in own])}: in no local Git repository, which --changed-since needs. "
                "Name a clone, or leave them out with --exclude."
            )
        since = revision_of(top)
        changed |= {input.name for input in (git.changed_since(top, own, since) if since else own)}
    if not changed:
        raise DatakitError(f'No file of the sources has changed since "{revision}". Give an earlier revision.')
    note(f"--changed-since keeps {len(changed):,} of {counted(len(inputs), 'file')}.")
    return [input for input in inputs if input.name in changed]


def _first(inputs: list[Input], limit: int) -> list[Input]:
    """The inputs that may hold the first documents. The train split comes first, since it is what a look is for."""
    taken = []
    files = 0
    for input in sorted(inputs, key=lambda input: input.split != TRAIN):
        taken.append(input)
        files += input.format == FILE
        if files == limit:
            break
    return taken


def _refuse_versioned_tables(inputs: list[Input]) -> None:
    """Refuse the files of a Delta, Hudi or Iceberg table that a glob, or a folder inside it, has reached."""
    tables = [input for input in inputs if input.format in TABLES and not storage.is_url(input.location)]
    for folder in sorted({above for input in tables for above in walking.folders_up_from(parent(input.location))}):
        logs = [name for name in ("_delta_log/", ".hoodie/") if os.path.isdir(folder + name)]
        with contextlib.suppress(OSError):
            logs += [f"metadata/{name}" for name in os.listdir(folder + "metadata")]
        layouts.refuse_versioned_table(folder, logs)


def _check(inputs: list[Input], settings: SourceSettings) -> None:
    """Look into one file of each format, and any that is as small as an LFS pointer, before the run writes anything."""
    present = {input.format for input in inputs}
    if settings.chat and not present.issubset(TABLES):
        name = next(input.name for input in inputs if input.format not in TABLES)
        raise DatakitError(f"{name}: not a table, which --chat needs. Name Parquet, Arrow, JSON or CSV files.")
    if settings.column and present.isdisjoint(TABLES):
        note("--column has no effect, as no source is a table.")
    checked = set()
    for input in inputs:
        if input.format in (FILE, TEXT) or input.location.startswith(HUB_CACHED):
            continue
        if input.format in ARCHIVES and settings.text_by != "file":
            raise DatakitError(f"{input.name}: --text-by does not look into archives. Unpack it first.")
        if input.format not in checked or (input.size in _LFS_POINTER_SIZES and not storage.is_url(input.location)):
            checked.add(input.format)
            with _reaching(input.location), contextlib.suppress(Damaged):  # A run may skip what is damaged.
                _look_into(input, settings)


def _look_into(input: Input, settings: SourceSettings) -> None:
    is_compressed = streams.is_compressed(input)
    if input.format not in TABLES or (is_compressed and hasattr(reader_of(input), "schema")):
        return  # The schema of a compressed file is known only once all of it is unpacked.
    columns.of_input(input, settings)
    if settings.lang:
        labels = columns.labels_among(list(columns.search(input, settings, records=8)))
        if labels.keys().isdisjoint(("language", "path")):
            note(f"--lang cannot select in {input.name}, which has no language or path column. It is all read.")
