"""Whether a folder holds source files or data files, and which split each data file belongs to."""

import re
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import unquote

from datakit import languages, storage
from datakit.errors import DatakitError, suggest
from datakit.sources import columns, formats, hub, streams
from datakit.sources.formats import TABLES, format_of, without_compression
from datakit.sources.inputs import FILE, TRAIN, Damaged, Input, note, parent, some_of
from datakit.sources.settings import SourceSettings
from datakit.sources.walking import Tree, glob_matches

# Files that lie beside data without being any: hidden ones, papers, pictures, and what tools leave behind.
_HOUSEKEEPING = re.compile(
    r"(?:^|/)(?:\.|_(?:temporary|delta_log|spark_metadata)/|_(?:started|committed)_\d+$|__pycache__/|"
    r"(?:(?:readme|licen[cs]e|citation|changelog|notice)(?:\.(?:md|txt|rst|cff|bib))?"
    r"|_success|_(?:common_)?metadata|thumbs\.db|desktop\.ini|~\$[^/]*|[^/]*\.(?:png|jpe?g|gif|svg|pdf|crc|lock)"
    r"|cache-[0-9a-f]{16}\w*\.arrow|(?:dataset_infos?|dataset_dict|state|package|package-lock|[jt]sconfig|composer)\.json)$)",
    re.IGNORECASE,
)
_PROJECT_FILES = frozenset({"pyproject.toml", "setup.py", "setup.cfg", "__init__.py"})
_FIXTURES = re.compile(r"(?:^|/)(?:tests|fixtures|testdata|test_data|resources)/")
_SCRIPTS = ("python", "shell")
_SIDE_FILES = (".json", ".csv", ".tsv")
_MOST_SCRIPTS = 10  # A dataset may come with the few scripts that made or load it.
# The log of a table whose folder also keeps the files of old versions.
_TABLE_LOG = re.compile(
    r"(?:^|/)(?:(?P<Delta>_delta_log/)|(?P<Hudi>\.hoodie/)|(?P<Iceberg>metadata/[^/]+\.metadata\.json(?:\.gz)?$))"
)

_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?:ing)?(?![a-z])")
_SHARD = re.compile(r"(?:^|/)(\w+)-\d{5}-of-\d{5}[^/]*$")

Splits = dict[str, str]  # Each file's split, by its path.


def is_housekeeping(path: str) -> bool:
    return _HOUSEKEEPING.search(path) is not None


def data_among(paths: Iterable[str], settings: SourceSettings) -> list[str]:
    """The tables and archives, but for those that --lang asks for as source files."""
    selection = languages.Selection(settings.lang)
    return [
        path
        for path in paths
        if path.lower().endswith(formats.DATA_EXTENSIONS)
        and format_of(path) != FILE
        and not is_housekeeping(path)
        and not (selection.chosen and selection.wants(without_compression(path)))
    ]


def data_files(tree: Tree, paths: list[str], settings: SourceSettings) -> Splits | None:
    """The data files of a folder with their splits, or None if it is a folder of source files."""
    data = data_among(paths, settings)
    is_said_to_be_data = bool(settings.subset or settings.column or settings.chat)
    is_project = not is_said_to_be_data and _is_project(paths)
    if not is_project:
        _refuse_unread_formats(tree, paths, data)
    if data or settings.text_by != "file" or settings.subset:
        listed = _of_saved_dataset(tree.root, paths)
        card = _read_card(tree.root + "README.md") if not listed and "README.md" in paths else None
        if card and isinstance(card.get("configs"), list):
            listed = _of_card(tree, card["configs"], paths, data, settings.subset)
        if listed:
            return listed
        is_said_to_be_data = is_said_to_be_data or card is not None
    if not data and not settings.subset:
        return None if settings.lang else _of_text_files(paths)
    if not is_said_to_be_data and (is_project or not _is_mostly_data(tree, paths, data, settings)):
        tables = [path for path in data if format_of(path) in TABLES and not path.lower().endswith(".json")]
        note_unread(tree, tables, "read as a folder of source files, so these are not read as tables")
        return None
    others = _besides(data, paths)
    if data and not (len(others) == 1 and languages.of_path(others[0]) in _SCRIPTS):
        note_unread(tree, others, "read as a folder of data files, so these are not read")
    note_leftovers(tree, paths)
    return _of_subset(tree, data, settings)


def _is_project(paths: list[str]) -> bool:
    """This and `_is_mostly_data` are the table under "Code or data" in docs/sources.md."""
    scripts = 0
    for path in paths:
        if path.rpartition("/")[2] in _PROJECT_FILES:
            return True
        language = languages.of_path(path)
        if language in languages.CODE and not is_housekeeping(path):
            scripts += 1
            if language not in _SCRIPTS or scripts > _MOST_SCRIPTS:
                return True
    return False


def _besides(data: list[str], paths: list[str]) -> list[str]:
    return [path for path in sorted(set(paths).difference(data)) if not is_housekeeping(path)]


def _is_mostly_data(tree: Tree, paths: list[str], data: list[str], settings: SourceSettings) -> bool:
    others = _besides(data, paths)
    if not others:
        return True
    if all(map(_FIXTURES.search, data)):
        return False
    has_scripts = any(languages.of_path(path) in _SCRIPTS for path in others)
    sizes = {path: tree.stat(path)[0] for path in data}
    largest = max(data, key=sizes.__getitem__)
    if format_of(largest) in TABLES and not _has_text(tree, largest, settings):
        # Parquet and Arrow are never text files, so with no code about, the wrong column is the thing to report.
        return format_of(largest) in ("parquet", "arrow") and not has_scripts
    if len(others) == 1 and has_scripts:
        with streams.open_location(tree.root + others[0]) as script:
            if re.search(rb"^(?:import|from) datasets\b", script.read(streams.HEAD), re.MULTILINE):
                return True
    return sum(sizes.values()) > sum(tree.stat(path)[0] for path in others)


def _has_text(tree: Tree, path: str, settings: SourceSettings) -> bool:
    """False only for a table that can be read and has no text column. Worse faults are for the reader to report."""
    try:
        columns.of_input(Input(path, tree.root + path, *tree.stat(path), format=format_of(path)), settings)
    except (DatakitError, Damaged) as error:
        return not isinstance(error, columns.NoColumn)
    return True


def _refuse_unread_formats(tree: Tree, paths: list[str], data: list[str]) -> None:
    refuse_versioned_table(tree.root, [*paths, *tree.ignored])
    unread = [path for path in paths if without_compression(path).lower().endswith(formats.REFUSED_EXTENSIONS)]
    if unread and not data and 2 * len(unread) >= len(_besides(data, paths)):
        formats.refuse_unread_format(tree.root + unread[0])


def refuse_versioned_table(root: str, paths: Iterable[str]) -> None:
    log = next(filter(None, map(_TABLE_LOG.search, paths)), None)
    if log:
        raise DatakitError(
            f"{root}{log.string[: log.start()]}: a table in the {log.lastgroup} format, whose files also hold deleted "
            "and outdated rows. Export its current rows to Parquet, or pass them to datakit as a DataFrame."
        )


def _of_subset(tree: Tree, data: list[str], settings: SourceSettings) -> Splits:
    folder = f"{settings.subset}/" if settings.subset else ""
    inside = [path for path in data if f"/{folder}" in f"/{path}"]
    if not inside:
        known = {name for path in data for name in path.split("/")[:-1]}
        way_out = suggest(folder[:-1], known) if known else "Leave it out."
        raise DatakitError(f'{tree.root}: no config "{settings.subset}" for --subset. {way_out}')
    # The likes of stats.json are left out: a JSON or CSV file with no text, among data files of another kind.
    keys = {path: languages.key_of(path) for path in inside}
    if len(set(keys.values())) > 1:
        main = keys[max(inside, key=lambda path: (keys[path] not in _SIDE_FILES, tree.stat(path)[0]))]
        candidates = [path for path in inside if keys[path] != main and keys[path] in _SIDE_FILES]
        side = [path for path in candidates if not _has_text(tree, path, settings)]
        note_unread(tree, side, "these have no text column, and are not read")
        inside = sorted(set(inside) - set(side))
    return splits_by_name(inside, folder)


def note_leftovers(tree: Tree, paths: list[str]) -> None:
    """Name the tables that are passed over for where they lie, such as in Spark's _temporary/."""
    tables = [path for path in paths if format_of(path) in TABLES]
    hidden = [path for path in tables if is_housekeeping(parent(path)) or path.rpartition("/")[2].startswith(".")]
    note_unread(tree, hidden, "these are hidden or left over from a job, and are not read")


def note_unread(tree: Tree, paths: list[str], what: str) -> None:
    if paths:
        note(f"{tree.root}: {what}: {some_of(paths)}. Name them as sources to read them.")


def in_language_folders(source: str, inputs: list[Input], settings: SourceSettings) -> list[Input]:
    """Where tables lie in a folder for each language, only those of --lang. The others need not be downloaded."""
    if not settings.lang or not inputs or not all(input.format in TABLES for input in inputs):
        return inputs
    wanted = {languages.of_path(word) if word.startswith(".") else word for word in settings.lang}
    folders = [input.name.split("/")[:-1] for input in inputs]
    for depth in range(min(map(len, folders))):
        named = [languages.named(unquote(names[depth].rpartition("=")[2])) for names in folders]
        known = set(named) - {None}
        if len(known) < 2:
            continue
        if not wanted <= known:
            present = some_of(sorted({names[depth] for names in folders}))
            note(f"{source}: not all of --lang has a folder ({present}), so all are read. Choose one with a glob.")
            break
        kept = [input for input, language in zip(inputs, named, strict=True) if language in wanted]
        note(f"{source}: has a folder for each language. Only the {len(kept):,} files of --lang's are read.")
        return kept
    return inputs


def split_named_in(path: str) -> str | None:
    """The split that a path spells, as it spells it. A folder of just that name outranks the file's own name."""
    *folders, name = path.lower().split("/")
    matches = (*map(_SPLIT_WORD.fullmatch, folders), *map(_SPLIT_WORD.search, [name, *folders]))
    return next((match[1] for match in matches if match), None)


def splits_by_name(paths: Sequence[str], folder: str = "") -> Splits:
    """The split of each data file, by its path within the `folder`."""
    within = [path.removeprefix(folder) for path in paths]
    names = [split_named_in(path) for path in within]
    shards = [match[1] if match else None for match in map(_SHARD.search, within)]
    if TRAIN in shards:  # As `push_to_hub` names them, and there a split can have any name.
        names = [shard or name for name, shard in zip(names, shards, strict=True)]
    is_laid_out = all(names) and (len(set(names)) > 1 or all(shards) or all("/" in path for path in within))
    return dict(zip(paths, settle_splits(within, names, is_laid_out, says_so=not all(shards)), strict=True))


def settle_splits(
    paths: Sequence[str], names: Sequence[str | None], is_laid_out: bool = False, says_so: bool = True
) -> list[str]:
    """The splits of files whose paths spell these `names`.

    Without a file named "train", only one that is named for nothing but its split is held out, and only beside other
    data: `test.jsonl` is, and `unit-test.jsonl` is not.
    """
    spelled = set(names)
    found = []
    for path, name in zip(paths, names, strict=True):
        is_plainly_named = None in spelled and path.rpartition("/")[2].partition(".")[0].lower() == name
        found.append(name if name and (TRAIN in spelled or is_laid_out or is_plainly_named) else TRAIN)
    rows = list(zip(paths, names, found, strict=True))
    held_out = [f"{path} ({split})" for path, _, split in rows if split != TRAIN]
    unnamed = [path for path, name, _ in rows if name is None]
    misnamed = [path for path, name, split in rows if name not in (None, split)]
    if says_so and held_out:
        note(f"Not in train, because of their names: {some_of(held_out)}.")
    if says_so and held_out and unnamed:
        note(f"In train, because their names say no split: {some_of(unnamed)}.")
    if says_so and misnamed:
        note(f'In train despite their names, because no file is named "train": {some_of(misnamed)}.')
    return found


def _of_text_files(paths: Iterable[str]) -> Splits | None:
    """The splits of a corpus of plain text, such as train.txt and test.txt. In code, "test" is no split."""
    named = {}
    for path in paths:
        if not is_housekeeping(path):
            named[path] = split_named_in(path)
            is_text = languages.key_of(without_compression(path)) in (".txt", ".text", ".raw", ".tokens")
            if named[path] is None or not is_text:
                return None
    return splits_by_name(list(named)) if TRAIN in named.values() else None


def _of_saved_dataset(root: str, paths: Sequence[str]) -> Splits:
    """The files of `save_to_disk` at the top. Its state lists them, and the cache files beside them are not data."""
    has_splits = "dataset_dict.json" in paths
    if not has_splits and not ("state.json" in paths and "dataset_info.json" in paths):
        return {}
    location = root + "dataset_dict.json"
    found = {}
    try:
        for name in storage.read_json(location)["splits"] if has_splits else [None]:
            folder = f"{name}/" if name else ""
            location = f"{root}{folder}state.json"
            for file in storage.read_json(location)["_data_files"]:
                found[folder + file["filename"]] = name or TRAIN
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise DatakitError(f"{location}: missing or damaged. Save the dataset again, or name its files.") from None
    missing = sorted(set(found) - set(paths))
    if missing:
        raise DatakitError(f"{root}{missing[0]}: missing from its saved dataset. Save or copy the dataset again.")
    return found


def _read_card(readme: str) -> dict[str, Any] | None:
    """The header of a dataset card, or None if the README is not one. `datasets` is optional, and slow to import."""
    text = storage.read_range(readme, 0, 4 << 20).decode("utf-8-sig", "replace") if storage.exists(readme) else ""
    match = re.match(r"---\s*\n(.*?)\n---", text, re.DOTALL)
    if not match or not re.search(r"^(configs|dataset_info|task_categories|size_categories):", match[1], re.MULTILINE):
        return None
    import yaml

    try:
        return dict(yaml.load(match[1], getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise DatakitError(f"{readme}: its header is not valid YAML ({cause}). Mend it, or name the files.") from None


def _of_card(tree: Tree, listed: list[Any], paths: list[str], data: list[str], subset: str | None) -> Splits:
    """The files of one of a card's configs."""
    configs = {str(config.get("config_name", "default")): config for config in listed if isinstance(config, dict)}
    if not configs:
        return {}
    defaults = [name for name, config in configs.items() if config.get("default") or len(configs) == 1]
    config = configs.get(subset or next(iter(defaults), "default"))
    if config is None:
        raise hub.no_such_subset(tree.root + "README.md", subset, list(configs))
    folder = storage.join(str(config.get("data_dir") or ""), "").removeprefix("./").lstrip("/")
    inside = [path for path in paths if path.startswith(folder) and not is_housekeeping(path)]
    found = {} if config.get("data_files") else splits_by_name(inside, folder)
    for entry in _as_list(config.get("data_files") or []):
        split, globs = (entry.get("split", TRAIN), entry.get("path")) if isinstance(entry, dict) else (TRAIN, entry)
        for glob in _as_list(globs):
            matched = [path for path in inside if glob_matches(folder + str(glob).removeprefix("./"), path)]
            found = dict.fromkeys(matched, str(split)) | found
    if not found:
        raise DatakitError(f"{tree.root}: has none of the files that its card lists. Fetch them, or name the files.")
    if len(configs) == 1:
        note_unread(tree, [path for path in data if path not in found], "its card does not list these")
    elif not subset:
        note(f"{tree.root}: has several configs, and only the default one is read. Choose with --subset.")
    return dict(sorted(found.items()))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
