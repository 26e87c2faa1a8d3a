"""The one marker, lock and commit that exports, trainers and `adapt` share."""

import itertools
import json
import os
from pathlib import Path

import msgspec
import pytest

from datakit import DatakitError, storage
from datakit.runtime.folders import Folder


class Record(msgspec.Struct):
    version: int


def visible(path):
    files = (file.relative_to(path) for file in Path(path).rglob("*") if file.is_file())
    return {str(file): Path(path, file).read_text() for file in files if not str(file).startswith(".")}


def commit(folder, name, files, version=1):
    with folder.locked():
        folder.clear_staging()
        for file, text in files.items():
            storage.write_bytes(f"{folder.staging}/{file}", text.encode())
        folder.commit(name, last=["index"], record=Record(version))


@pytest.fixture
def folder(tmp_path):
    return Folder(str(tmp_path / "out"), ".marker", Record)


def test_a_commit_replaces_our_files_and_no_others(folder):
    commit(folder, "final", {"index": "1", "old/part": "1"})
    commit(folder, "finally", {"index": "kept"})
    Path(folder.path, "final/mine").write_text("mine")
    commit(folder, "final", {"index": "2", "new/part": "2"})
    expected = {"final/index": "2", "final/new/part": "2", "final/mine": "mine", "finally/index": "kept"}
    assert visible(folder.path) == expected
    assert folder.is_whole("final")
    folder.remove()
    assert visible(folder.path) == {"final/mine": "mine"}
    assert sorted(os.listdir(folder.path)) == [".marker", "final"]


@pytest.mark.parametrize("with_a_file_of_the_user", [False, True])
def test_a_commit_that_stops_anywhere_shows_no_mixture_and_can_be_made_again(
    tmp_path, monkeypatch, with_a_file_of_the_user
):
    old, new = {"index": "old", "a": "old"}, {"index": "new", "b": "new"}
    mine = {"mine": "mine"} if with_a_file_of_the_user else {}
    for stop_at in itertools.count():
        folder = Folder(str(tmp_path / str(stop_at)), ".marker", Record)
        commit(folder, "final", old)
        for name, text in mine.items():
            Path(folder.path, "final", name).write_text(text)
        changes = itertools.count()

        def stopping(change, changes=changes, stop_at=stop_at):
            def call(path, *arguments, **keywords):
                if "lock" not in str(path) and next(changes) == stop_at:
                    raise KeyboardInterrupt
                return change(path, *arguments, **keywords)

            return call

        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink"):
                patch.setattr(os, name, stopping(getattr(os, name)))
            try:
                commit(folder, "final", new, version=2)
                break
            except KeyboardInterrupt:
                pass
        seen = visible(f"{folder.path}/final")
        assert "index" not in seen or seen in (old | mine, new | mine)
        assert not folder.is_whole("final") or seen == (old, new)[folder.record().version - 1] | mine
        commit(folder, "final", new, version=2)
        assert visible(f"{folder.path}/final") == new | mine
    assert stop_at > 5


def test_a_folder_may_be_shared_only_where_no_name_collides(folder):
    storage.write_bytes(f"{folder.path}/slurm.out", b"")
    assert folder.check(writes=["final"]) is None
    for writes in (None, ["slurm.out"]):
        with pytest.raises(DatakitError, match=r"did not write for this command \(slurm.out\)"):
            folder.check(writes)


def test_an_edited_marker_removes_nothing_outside_the_folder(folder, tmp_path):
    (tmp_path / "precious").write_text("mine")
    files = {"../precious": 4, str(tmp_path / "precious"): 4}
    storage.write_bytes(f"{folder.path}/.marker", json.dumps({"version": 1, "files": files}).encode())
    folder.remove()
    assert (tmp_path / "precious").read_text() == "mine"


def test_only_another_kind_of_command_may_run_under_our_lock(folder):
    with folder.locked() as owner_file:
        with Folder(folder.path, "run.json", Record).locked() as inner:
            assert inner == owner_file
        assert os.path.exists(owner_file)
        with pytest.raises(DatakitError, match="another datakit run is writing here"), folder.locked():
            pass
    assert not os.path.exists(folder.path)
