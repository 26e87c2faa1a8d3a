"""SOURCE arguments turned into a list of input files."""

import os
from collections.abc import Sequence

from datakit import storage
from datakit.errors import DatakitError
from datakit.languages import Selection
from datakit.sources import walking
from datakit.sources.inputs import FILE, Input, format_of, reader_of, valid_name
from datakit.sources.settings import SourceSettings


def discover(sources: Sequence[str], settings: SourceSettings, out: str) -> list[Input]:
    inputs = []
    selection = Selection(settings.lang)
    for source in sources:
        source = os.path.abspath(storage.normalize(source))
        if not os.path.exists(source):
            raise DatakitError(f"{source}: no such file or folder. Check the path.")
        is_folder = os.path.isdir(source)
        tree = walking.Tree(source if is_folder else os.path.dirname(source))
        prefix = tree.name + "/" if len(sources) > 1 and is_folder else ""
        paths = walking.walk(tree, os.path.realpath(out) if out else "")[0] if is_folder else [os.path.basename(source)]
        data = [path for path in paths if format_of(path) in ("parquet", "json") and not path.endswith(".json")]
        for path in data or filter(selection.wants, paths):
            name, kind = valid_name(path), format_of(path) if data else FILE
            inputs.append(Input(prefix + name, "train", *tree.stat(path), tree.root + path, kind, name, tree.name))
    if not inputs:
        raise DatakitError(f"{', '.join(sources)}: no matching file. Check the path and --lang.")
    if inputs[0].format != FILE:
        reader_of(inputs[0]).check(inputs[0], settings)
    return inputs
