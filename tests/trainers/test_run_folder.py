"""A trainer replaces no model but its own earlier one, and removes only the files that it wrote."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from datakit import DatakitError
from datakit.trainers.run_folder import RunFolder
from tests.trainers.support import saved_steps, train_here


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    train_here(**tiny, out=out, steps=2, lora_rank=2)
    return out


@pytest.fixture
def run(tiny, finished, tmp_path):
    return tiny | {"out": shutil.copytree(finished, tmp_path / "run"), "lora_rank": 2}


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("gone", [["checkpoints"], ["checkpoints", "final"], ["checkpoints", "adapter"]])
def test_a_model_is_not_replaced_once_its_checkpoints_are_gone(run, gone):
    for name in gone:
        shutil.rmtree(run["out"] / name)
    before = files(run["out"])
    with pytest.raises(DatakitError, match="holds a trained model"):
        train_here(**run, steps=1, seed=5)
    assert files(run["out"]) == before


def test_repeating_a_finished_run_keeps_the_users_edits_and_restores_what_is_missing(run):
    final = run["out"] / "final"
    (final / "README.md").write_text("mine")
    before = files(final)
    train_here(**run, steps=2)
    assert files(final) == before
    (final / "model.safetensors").unlink()
    train_here(**run, steps=2)
    assert (final / "model.safetensors").read_bytes() == before["model.safetensors"]


@pytest.mark.parametrize("lists_its_files", [True, False])
def test_going_on_and_removing_leave_the_files_of_the_user(run, lists_its_files):
    out = run["out"]
    if not lists_its_files:  # As the marker of datakit 0.1.
        marker = json.loads((out / "run.json").read_text())
        (out / "run.json").write_text(json.dumps({"datakit_run": marker["datakit_run"]}))
        for path in out.rglob("training_stages.json"):
            path.unlink()
    mine = ["final/q4.gguf", "final/notes.json", "adapter/notes.txt", "checkpoints/step-00000002/q4.gguf", "notes.txt"]
    for name in mine:
        (out / name).write_text("mine")
    weights = (out / "final/model.safetensors").read_bytes()
    train_here(**run, steps=3, keep_last=1)
    assert (out / "final/model.safetensors").read_bytes() != weights
    assert saved_steps(out) == [3]
    RunFolder(str(out)).remove()
    RunFolder(str(out)).remove_marker()
    assert files(out) == dict.fromkeys(mine, b"mine")


def test_a_folder_in_use_or_of_another_program_is_left_alone(tiny, tmp_path):
    with RunFolder(str(tmp_path / "busy")).locked(), ThreadPoolExecutor(1) as pool:
        assert "is writing here" in str(pool.submit(train_here, **tiny, out=tmp_path / "busy").exception())
    (tmp_path / "theirs/final").mkdir(parents=True)
    with pytest.raises(DatakitError, match=r"did not write.*final"):
        train_here(**tiny, out=tmp_path / "theirs")
    assert os.listdir(tmp_path / "theirs") == ["final"]
