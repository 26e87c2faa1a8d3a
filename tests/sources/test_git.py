"""What Git ignores, and which files its commit holds, against Git itself."""

import os
import shutil
import subprocess
import tempfile
import time

import pytest

import datakit
from datakit.errors import DatakitError
from datakit.runtime.run import temporary_run
from datakit.sources import git as git_module
from datakit.sources.corpus import Corpus
from datakit.sources.settings import ReadingSettings, SourceSettings
from tests.sources.reading import column, committed, documents, git, noted, write


@pytest.mark.parametrize("rules", ["info/exclude", "core.excludesFile", "global", "XDG"])
def test_git_s_own_excludes_hide_untracked_files(tmp_path, monkeypatch, rules):
    repo = committed(tmp_path / "repo", {"app.py": "x", "conf/private_tracked.py": "x"})
    write(repo, {"conf/private_notes.py": "x", "new/private_too.py": "x", "new/public.py": "x"})
    write(tmp_path, {"rules": "private_*\n", "config": f"[core]\nexcludesFile = {tmp_path}/rules\n"})
    match rules:
        case "info/exclude":
            write(repo, {".git/info/exclude": "private_*\n"})
        case "core.excludesFile":
            git(repo, "config", rules, str(tmp_path / "rules"))
        case "global":
            monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config"))
        case "XDG":
            monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
            monkeypatch.setenv("XDG_CONFIG_HOME", str(write(tmp_path / "xdg", {"git/ignore": "private_*\n"})))
    assert column("source", repo) == ["app.py", "conf/private_tracked.py", "new/public.py"]
    assert column("source", repo / "new") == ["public.py"]
    assert len(column("source", tmp_path, lang=("python",))) == 3


def test_outputs_of_release_0_1_are_checked_against_the_files_that_it_read(tmp_path):
    repo = committed(tmp_path, {"a.py": "x"})
    write(repo, {".git/info/exclude": "b.py", "b.py": "x", "a.py~": "x"})
    with temporary_run() as run:
        assert list(Corpus([repo], SourceSettings(), ReadingSettings(), run.out, as_in_0_1=True).stamps) == [
            "a.py",
            "a.py~",
            "b.py",
        ]


def test_only_a_file_that_is_as_in_the_commit_claims_it(tmp_path):
    names = ["crlf", "edited", "same", "same_size_and_time", "staged", "staged_and_undone", "touched", "trusted"]
    repo = committed(tmp_path, {f"{name}.py": "a = 1\n" for name in names})
    before = (repo / "same_size_and_time.py").stat()
    git(repo, "update-index", "--assume-unchanged", "trusted.py")
    changed = ["edited", "same_size_and_time", "staged", "staged_and_undone", "trusted", "untracked"]
    write(repo, {f"{name}.py": "a = 2\n" for name in changed})
    os.utime(repo / "same_size_and_time.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    git(repo, "add", "staged.py", "staged_and_undone.py")
    write(repo, {"crlf.py": "a = 1\r\n", "staged_and_undone.py": "a = 1\n", "touched.py": "a = 1\n"})
    head = subprocess.check_output(["git", "-C", repo, "rev-parse", "HEAD"], text=True).strip()
    expected = dict.fromkeys(changed) | dict.fromkeys(["crlf", "same", "staged_and_undone", "touched"], head)
    for sources, options in (([repo], {}), (sorted(repo.glob("*.py")), {}), ([repo], {"text_by": "line"})):
        assert {row["path"][:-3]: row["commit"] for row in documents(*sources, **options)} == expected


def test_an_untouched_file_is_not_hashed(tmp_path, monkeypatch):
    write(tmp_path, {"sub/a.py": "x"})
    time.sleep(0.02)  # Git cannot vouch for a file that is as new as its index.
    committed(tmp_path, {})
    monkeypatch.setattr(git_module, "_blob_names", None)
    assert None not in column("commit", tmp_path) + column("commit", tmp_path / "sub")


def test_each_repository_in_a_folder_has_its_own_commit(tmp_path):
    for name in ("one", "two"):
        committed(tmp_path / name, {"a.py": name})
    loose, first, second = column("commit", write(tmp_path, {"loose.py": "x"}))
    assert loose is None and len(first) == 40 and first != second


def test_a_sparse_checkout_and_an_empty_submodule_are_named(tmp_path):
    repo = committed(tmp_path, {"app/a.py": "x", "docs/b.md": "x", "docs/c.md": "x"})
    git(repo, "sparse-checkout", "set", "app")
    git(repo, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},app/library")
    notes = noted(repo)
    assert "sparse checkout that lacks 2 files" in notes and "submodules are empty: app/library" in notes


@pytest.mark.parametrize(
    "change",
    [
        lambda repo: write(repo, {".gitattributes": "b.py linguist-vendored\n"}),
        lambda repo: write(repo, {"LICENSE": "SPDX-License-Identifier: MIT\n"}),
        lambda repo: git(repo, "commit", "--allow-empty", "-m", "later"),
    ],
    ids=["attributes", "license", "commit"],
)
def test_an_output_is_stale_once_what_is_known_of_its_files_changes(tmp_path, change):
    repo = committed(tmp_path / "repo", {"a.py": "a = 1\n", "b.py": "b = 2\n"})
    options = {"lang": "python", "out": tmp_path / "out", "dedup": "none", "filters": "none", "workers": 1}
    datakit.clean(repo, **options)
    change(repo)
    with pytest.raises(DatakitError, match="--overwrite"):
        datakit.clean(repo, **options)


def test_a_bare_repository_is_refused_or_named(tmp_path):
    git(committed(tmp_path / "repo", {"a.py": "x"}), "clone", "--bare", ".", str(tmp_path / "mirrors/a.git"))
    for source in ("mirrors/a.git", "mirrors", "repo/.git"):
        with pytest.raises(DatakitError, match=r"bare Git repository.*Clone it"):
            documents(tmp_path / source)
    assert column("source", tmp_path) == ["repo/a.py"] and "mirrors/a.git/: a bare" in noted(tmp_path)


@pytest.mark.parametrize("format", ["zip", "gztar"])
def test_a_bare_repository_in_an_archive_is_not_read(tmp_path, format):
    repo = committed(tmp_path / "repo", {"a.py": "x"})
    for name in ("mirrors/deep/a.git", "plain/a"):
        git(repo, "clone", "--bare", ".", str(tmp_path / name))
    for folder in ("mirrors", "mirrors/deep/a.git", "plain"):
        archive = shutil.make_archive(tempfile.mkdtemp(dir=tmp_path) + "/packed", format, tmp_path / folder)
        with pytest.raises(DatakitError, match="bare Git repository"):
            documents(archive)
    write(tmp_path / "mirrors", {"b.py": "y", "clone.git/c.py": "z"})
    archive = shutil.make_archive(str(tmp_path / "mixed"), format, tmp_path / "mirrors")
    assert sorted(column("path", archive)) == ["b.py", "clone.git/c.py"]
    assert "deep/a.git/: a bare" in noted(archive)


def test_changed_since_takes_a_submodule_at_the_commit_that_it_had(tmp_path):
    library = committed(tmp_path / "library", {"old.py": "old"})
    repo = committed(tmp_path / "repo", {"a.py": "a"})
    git(repo, "tag", "before")
    git(repo, "-c", "protocol.file.allow=always", "submodule", "add", str(library), "lib")
    git(committed(repo, {}), "tag", "v1")
    git(repo / "lib", "tag", "own")
    committed(repo / "lib", {"new.py": "new"})
    for revision in ("v1", "HEAD"):
        assert column("source", repo, changed_since=revision) == ["lib/new.py"]
    assert column("source", repo, changed_since="before", lang=("python",)) == ["lib/new.py", "lib/old.py"]
    assert column("source", repo / "lib", changed_since="own") == ["new.py"]
