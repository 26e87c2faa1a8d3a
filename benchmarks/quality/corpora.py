"""The code of the quality benchmark. No file is in two of its three parts.

- The stand-in learns to infill on the JDK and on Python's standard library.
- The arms are compared on one module of the JDK, which the stand-in does not see.
- `adapt` is tested on three repositories. They were named here before any model was run on them, and no setting may be
  chosen by their results.
"""

import random
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from benchmarks.corpora import Corpora

TUNING_MODULE = "jdk.jfr"
TEST_REPOSITORIES = {
    "axios/axios": "23a25af0688d1db2c396deb09229d2271cc24f6c",
    "encode/django-rest-framework": "751a19fe1b237beca9af7d587fce55d3e09d3741",
    "redis/redis": "4f8cdc2a1ea53e42955af758aabffee67cb455dd",
}

_FILES_OF_EACH_LANGUAGE = 600
_LARGEST_FILE = 64_000  # Larger ones are mostly generated tables.
_LICENSE = re.compile(r"\A(\s*/\*(?!\*).*?\*/)+\s*", re.DOTALL)  # Every file of the JDK starts with one.
_NOT_LIBRARY = {"site-packages", "test", "tests", "idle_test", "encodings", "lib2to3", "pydoc_data"}


def jdk_folder(given: Path | None) -> Path:
    return Corpora(Path("build/bench/corpora").resolve(), given).folder()


def other_code(jdk: Path) -> list[str]:
    """As many random Java files as Python files."""
    stdlib = Path(sysconfig.get_path("stdlib"))
    return [*_sample(jdk, "*.java", {TUNING_MODULE}), *_sample(stdlib, "*.py", _NOT_LIBRARY)]


def _sample(root: Path, pattern: str, left_out: set[str]) -> Iterator[str]:
    paths = [file.relative_to(root) for file in root.rglob(pattern) if file.stat().st_size <= _LARGEST_FILE]
    paths = sorted(path for path in paths if left_out.isdisjoint(path.parts))
    for path in sorted(random.Random(0).sample(paths, min(len(paths), _FILES_OF_EACH_LANGUAGE))):
        yield _LICENSE.sub("", (root / path).read_text(errors="replace"))


def check_out(repository: str, clones: Path) -> Path:
    """Its folder in `clones`, which is fetched from GitHub unless it is there."""
    folder = clones / repository.partition("/")[2]
    commit = TEST_REPOSITORIES[repository]
    if not folder.exists():
        unfinished = folder.with_name(f"{folder.name}.tmp")
        unfinished.mkdir(parents=True, exist_ok=True)
        fetch = ["fetch", "-q", "--depth=1", f"https://github.com/{repository}", commit]
        for words in (["init", "-q"], fetch, ["checkout", "-qf", commit]):
            subprocess.run(["git", *words], cwd=unfinished, check=True)
        unfinished.rename(folder)
    if subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=folder, text=True).strip() != commit:
        sys.exit(f"{folder} is not at the commit {commit}. Check that out.")
    return folder
