"""A document's license is its table's, else that of its SPDX line, else that of the nearest license file."""

import importlib.metadata
import io
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import datakit
from datakit.sources import licenses
from tests.sources.reading import column, documents, jsonl, saved, table, write


def license_of(package):
    """The text of a real license."""
    return next(file for file in importlib.metadata.files(package) if file.name.startswith("LICENSE")).read_text()


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        licenses._identify.cache_clear()
        yield


FILES = {
    ".early/a.py": "x",
    "LICENSE": license_of("pytest"),
    "own/License.java": "class License {}",
    "own/b.py": "#!/bin/python\n# SPDX-License-Identifier: GPL-2.0-or-later\n",
    "secret/LICENSE.txt": "All rights reserved. Nobody may copy this.",
    "secret/deep/c.py": "x",
    "two/LICENSE-APACHE": license_of("huggingface_hub"),
    "two/LICENSE-MIT.md": "Copyright (c) 1999 Someone Else\n" + license_of("pytest"),
    "two/d.py": "x",
}
EXPECTED = {
    ".early/a.py": "MIT",
    "own/License.java": "MIT",
    "own/b.py": "GPL-2.0-or-later",
    "secret/deep/c.py": None,
    "two/d.py": "Apache-2.0 AND MIT",
}


@pytest.mark.parametrize("form", ["folder", "subfolders", "files", "zip", "tar"])
def test_the_nearest_license_file_covers_its_folder(tmp_path, form):
    repo = write(tmp_path / "repo", FILES | {".git/HEAD": ""})
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped, tarfile.open(tmp_path / "a.tar", "w") as tarred:
        for path in FILES:
            zipped.write(repo / path, path)
            tarred.add(repo / path, path)
    sources = {
        "folder": [repo],
        "subfolders": [(repo / path).parent for path in EXPECTED],
        "files": [repo / path for path in EXPECTED],
    }.get(form, [tmp_path / f"a.{form}"])
    assert {row["path"]: row["license"] for row in documents(*sources, lang=("python,java",))} == EXPECTED


def test_a_repository_inside_another_does_not_inherit_its_license(tmp_path):
    write(tmp_path, {"LICENSE": FILES["LICENSE"], "inner/.git": "", "inner/a.py": "x"})
    assert column("license", tmp_path, lang=("python",)) == [None]


def test_a_license_is_identified_once_whoever_holds_it(monkeypatch):
    assert licenses.of_text(FILES["LICENSE"].encode()) == "MIT"
    licenses._identify.cache_clear()
    monkeypatch.setattr("askalono.identify", None)
    assert licenses.of_text(FILES["two/LICENSE-MIT.md"].replace("\n", "\r\n").encode()) == "MIT"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */", "GPL-2.0 WITH Linux-syscall-note"),
        ("// SPDX-License-Identifier: (MIT OR Apache-2.0)\r\n", "MIT OR Apache-2.0"),
        ("<!-- SPDX-License-Identifier: CC-BY-4.0-->", "CC-BY-4.0"),
        ("/*\n * Copyright\n * SPDX-License-Identifier:\tGPL-2.0+\n */", "GPL-2.0+"),
        ("# SPDX-License-Identifier: MIT AND (0BSD OR ISC)", "MIT AND (0BSD OR ISC)"),
        ('header = "SPDX-License-Identifier: MIT"', None),
        ("x = 1\n" * 1000 + "# SPDX-License-Identifier: MIT", None),
        ("# SPDX-License-Identifier:\nimport os", None),
    ],
    ids=range(8),
)
def test_spdx_lines(tmp_path, text, expected):
    assert column("license", saved(tmp_path, "a.jsonl", jsonl({"text": "PD"}, {"text": text}))) == [None, expected]


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_a_table_s_own_license_and_commit_come_first_and_outlast_clean(tmp_path, name):
    declared = "# SPDX-License-Identifier: ISC\n"
    rows = [
        {"text": declared + "a", "licenses": ["MIT", "Zlib"], "commit": "abc1234"},
        {"text": declared + "b", "licenses": [], "commit": "Fix the build"},
        {"text": "c", "licenses": None, "commit": None},
    ]
    pq.write_table(pa.Table.from_pylist(rows), sink := io.BytesIO())
    source = saved(tmp_path, name, jsonl(*rows) if name == "a.jsonl" else sink.getvalue())
    datakit.clean(source, out=tmp_path / "clean", dedup="none", filters="none", workers=1)
    for read in (source, tmp_path / "clean"):
        found = [(row["license"], row["commit"]) for row in documents(read)]
        assert found == [("MIT AND Zlib", "abc1234"), ("ISC", None), (None, None)]
    assert table(tmp_path / "clean", other_columns=True)[1]["input_commit"] == "Fix the build"


def test_several_spdx_lines_all_apply(tmp_path):
    tag = "# SPDX-License-Identifier:"
    write(tmp_path, {"a.py": f"{tag} MIT or 0BSD\n{tag} ISC\n", "b.py": f"{tag} Zlib AND MIT\n" * 2})
    assert column("license", tmp_path) == ["ISC AND (MIT OR 0BSD)", "Zlib AND MIT"]


def test_a_picture_is_no_license_file(tmp_path):
    write(
        tmp_path, {"LICENSE": "SPDX-License-Identifier: ISC", "a/license.png": b"\0", "a/license-badge.svg": "<svg/>"}
    )
    assert set(column("license", tmp_path)) == {"ISC"}


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_a_list_of_licenses_with_a_null_or_a_choice(tmp_path, name):
    lists = [["MIT", None], ["MIT OR ISC", "Zlib"], ["MIT OR ISC"], None]
    rows = [{"text": "a", "licenses": each} for each in lists]
    pq.write_table(pa.Table.from_pylist(rows), sink := io.BytesIO())
    source = saved(tmp_path, name, jsonl(*rows) if name == "a.jsonl" else sink.getvalue())
    assert column("license", source) == ["MIT", "(MIT OR ISC) AND Zlib", "MIT OR ISC", None]
