"""What a folder is (code, data files, a saved dataset) and so which of its files to read, and how."""

import logging
import re
from collections.abc import Sequence

from datakit import languages, storage
from datakit.errors import DatakitError, suggest
from datakit.sources import splits, streams
from datakit.sources.columns import NoColumn
from datakit.sources.inputs import DATA_EXTENSIONS, FILE, TABLES, Input, format_of, reader_of, without_compression
from datakit.sources.settings import SourceSettings
from datakit.sources.walking import Tree

log = logging.getLogger("datakit")

# Files that lie beside data without being any: hidden ones, papers, pictures, and what tools leave behind.
_HOUSEKEEPING = re.compile(
    r"(?:^|/)(?:\.|(?:(?:readme|licen[cs]e|citation|changelog|notice)(?:\.(?:md|txt|rst|cff|bib))?"
    r"|_success|_(?:common_)?metadata|thumbs\.db|desktop\.ini|~\$[^/]*|[^/]*\.(?:png|jpe?g|gif|svg|pdf|crc|lock)"
    r"|cache-[0-9a-f]{16}\w*\.arrow|(?:dataset_infos?|dataset_dict|state|package|package-lock|[jt]sconfig|composer)\.json)$)",
    re.IGNORECASE,
)
_PROJECT_FILES = frozenset({"pyproject.toml", "setup.py", "setup.cfg", "__init__.py"})
_FIXTURES = re.compile(r"(?:^|/)(?:tests|fixtures|testdata|test_data|resources)/")
_SCRIPTS = ("python", "shell")
_MOST_SCRIPTS = 10  # A dataset may come with the few scripts that made or load it.


def is_housekeeping(path: str) -> bool:
    return _HOUSEKEEPING.search(path) is not None


def data_among(paths: Sequence[str], settings: SourceSettings) -> list[str]:
    """The tables and archives, but for those that --lang asks for as source files."""
    selection = languages.Selection(settings.lang)
    return [
        path
        for path in paths
        if path.lower().endswith(DATA_EXTENSIONS)
        and format_of(path) != FILE
        and not is_housekeeping(path)
        and not (selection.chosen and selection.wants(without_compression(path)))
    ]


def data_files(tree: Tree, paths: list[str], settings: SourceSettings) -> dict[str, str] | None:
    """The data files of a folder with their splits, or None if it is a folder of source files."""
    data = data_among(paths, settings)
    if not data and settings.text_by == "file" and not settings.subset:
        return None
    if saved := _saved_datasets(tree, paths, data):
        return saved
    readme = tree.root + "README.md"
    card = splits.read_card(readme) if "README.md" in paths else None
    if card is not None:
        listed = splits.by_card(readme, card, [path for path in paths if not is_housekeeping(path)], settings.subset)
        if listed is not None:
            return listed
    if not data and not settings.subset:
        return None
    if not (
        card is not None or settings.subset or settings.column or settings.chat or _is_data(tree, paths, data, settings)
    ):
        if tables := [path for path in data if format_of(path) in TABLES and not path.lower().endswith(".json")]:
            _warn(tree, tables, "read as a folder of source files, so these are not read as tables")
        return None
    if data and (others := _others(paths, data)):
        scripts = [path for path in others if languages.of_path(path) in _SCRIPTS]
        if len(others) > len(scripts) or len(scripts) > 1:
            _warn(tree, others, "read as a folder of data files, so these are not read")
    folder = f"{settings.subset}/" if settings.subset else ""
    inside = [path for path in data if f"/{folder}" in f"/{path}"]
    if not inside:
        known = {name for path in data for name in path.split("/")[:-1]}
        way_out = suggest(folder[:-1], known) if known else "Leave it out."
        raise DatakitError(f'{tree.root}: no config "{settings.subset}" for --subset. {way_out}')
    inside = _without_side_files(tree, inside, settings)
    return dict(zip(inside, splits.by_name([path.removeprefix(folder) for path in inside]), strict=True))


def _others(paths: list[str], data: list[str]) -> list[str]:
    known = set(data)
    return [path for path in paths if path not in known and not is_housekeeping(path)]


def _is_data(tree: Tree, paths: list[str], data: list[str], settings: SourceSettings) -> bool:
    scripts = 0
    for path in paths:
        if path.rpartition("/")[2] in _PROJECT_FILES:
            return False
        language = languages.of_path(path)
        if language in languages.CODE and not is_housekeeping(path):
            scripts += 1
            if language not in _SCRIPTS or scripts > _MOST_SCRIPTS:
                return False
    others = _others(paths, data)
    if not others:
        return True
    if all(map(_FIXTURES.search, data)):
        return False
    sizes = {path: tree.stat(path)[0] for path in data}
    largest = max(data, key=sizes.__getitem__)
    if format_of(largest) in TABLES and not _has_text(tree, largest, settings):
        # Parquet and Arrow are never text files, so with no code about, the wrong column is the thing to report.
        return format_of(largest) in ("parquet", "arrow") and not scripts
    if len(others) == 1 and scripts and _is_loading_script(tree.root + others[0]):
        return True
    return sum(sizes.values()) > sum(tree.stat(path)[0] for path in others)


def _is_loading_script(location: str) -> bool:
    try:
        with storage.open_read(location) as file:
            return re.search(rb"^(?:import|from) datasets\b", file.read(streams.HEAD), re.MULTILINE) is not None
    except OSError:
        return False


def _has_text(tree: Tree, path: str, settings: SourceSettings) -> bool:
    """False only for a table that can be read and has no text column. Worse faults are for the reader to report."""
    input = Input(path, "", *tree.stat(path), tree.root + path, format_of(path))
    try:
        reader_of(input).check(input, settings)
    except NoColumn:
        return False
    except (DatakitError, streams.Damaged):
        pass
    return True


def _without_side_files(tree: Tree, data: list[str], settings: SourceSettings) -> list[str]:
    """Leave out the likes of stats.json: a JSON or CSV file with no text, among data files of another kind."""
    keys = {path: languages.key_of(path) for path in data}
    if len(set(keys.values())) == 1:
        return data
    main = keys[max(data, key=lambda path: (keys[path] not in (".json", ".csv", ".tsv"), tree.stat(path)[0]))]
    side = [
        path for path in data if main != keys[path] in (".json", ".csv", ".tsv") and not _has_text(tree, path, settings)
    ]
    if side:
        _warn(tree, side, "these have no text column, and are not read")
    return sorted(set(data) - set(side))


def _saved_datasets(tree: Tree, paths: list[str], data: list[str]) -> dict[str, str]:
    """The files of `save_to_disk` at the top. Its state lists them, and the cache files beside them are not data."""
    if "dataset_dict.json" not in paths and not ("state.json" in paths and "dataset_info.json" in paths):
        return {}
    location, found = tree.root + "dataset_dict.json", {}
    try:
        names = storage.read_json(location)["splits"] if "dataset_dict.json" in paths else [None]
        for name in names:
            folder = f"{name}/" if name else ""
            location = f"{tree.root}{folder}state.json"
            for file in storage.read_json(location)["_data_files"]:
                found[folder + file["filename"]] = name or splits.TRAIN
    except (OSError, ValueError, KeyError, TypeError):
        raise DatakitError(f"{location}: missing or damaged. Save the dataset again, or name its files.") from None
    if missing := sorted(set(found) - set(data)):
        raise DatakitError(f"{tree.root}{missing[0]}: missing from its saved dataset. Save or copy the dataset again.")
    return found


def text_splits(paths: list[str]) -> dict[str, str] | None:
    """The splits of a corpus of plain text, such as train.txt and test.txt. In code, "test" is no split."""
    found = {}
    for path in paths:
        if not is_housekeeping(path):
            split = splits.named_in(path)
            if split is None or languages.key_of(without_compression(path)) not in (".txt", ".text", ".raw", ".tokens"):
                return None
            found[path] = split
    return found if splits.TRAIN in found.values() else None


def _warn(tree: Tree, paths: list[str], what: str) -> None:
    more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
    log.warning("%s: %s: %s%s. Name them as sources to read them.", tree.root, what, ", ".join(paths[:3]), more)
