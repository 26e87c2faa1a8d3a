"""Damage to an unfinished output is mended, and damage to a finished one is named."""

import json
import shutil
from pathlib import Path

import pytest

from datakit import DatakitError
from datakit.errors import InputChanged
from datakit.runtime.tasks import Task
from tests.outputs import edit_manifest, flip_a_bit
from tests.runtime.running import (
    Workload,
    differences,
    documents,
    receipts,
    run_all_but_the_manifest,
    run_stages,
    snapshot,
)

RELEASED = Path(__file__).parents[1] / "fixtures/v1"


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-3])


def garble(path):
    path.write_bytes(b"\xff" * path.stat().st_size)


DAMAGES = [Path.unlink, cut_short, flip_a_bit, garble]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return Workload(tmp_path_factory.mktemp("work"), 40, task_bytes=60_000)


def one_file_of_each_kind(folder):
    kinds = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.name != "run.json":
            name = str(path.relative_to(folder))
            kind = path.parent if "receipts" in name else name.translate(dict.fromkeys(b"0123456789"))
            kinds.setdefault(kind, name)
    return list(kinds.values())


@pytest.mark.slow
@pytest.mark.parametrize("command", ["infill --pack", "pack", "clean", "repositories"])
def test_each_damaged_file_of_an_unfinished_run_is_made_again(work, out, tmp_path, command):
    settings = {}
    if command == "repositories":
        command = "infill"
        settings = {"source": tmp_path / "in.jsonl", "repo_level": True}
        records = [{"content": t, "path": f"C{i}.java", "repository": f"r{i % 5}"} for i, t in enumerate(documents(30))]
        settings["source"].write_text("".join(json.dumps(record) + "\n" for record in records))
    unfinished = tmp_path / "unfinished"
    work.run(command, tmp_path / "whole", **settings)
    run_all_but_the_manifest(work, command, unfinished, **settings)
    names = one_file_of_each_kind(unfinished)
    assert any(name.startswith(".datakit") and "receipts" not in name for name in names)
    for number, name in enumerate(names):
        for damage in (flip_a_bit, DAMAGES[number % 2]):
            shutil.copytree(unfinished, out)
            for receipt in receipts(out):
                if name.startswith(".datakit") and "receipts" not in name and name not in receipt.read_text():
                    receipt.unlink()  # So that the tasks that read the scratch file run again.
            damage(out / name)
            work.run(command, out, **settings)
            assert not differences(snapshot(out), snapshot(tmp_path / "whole")), (name, damage)
            shutil.rmtree(out)


def test_a_changed_digit_in_a_receipt_is_not_believed(out):
    def stages(run):
        results = run.stage("test", [Task(abs, (-12345,), 1)])
        if not attempts:
            attempts.append(results)
            raise KeyboardInterrupt
        return results

    attempts = []
    with pytest.raises(KeyboardInterrupt):
        run_stages(out, stages)
    [receipt] = receipts(out)
    receipt.write_text(receipt.read_text().replace("12345", "12346"))
    assert run_stages(out, stages) == [12345]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("clean", "dropped.parquet"),
        ("pack", "run.json"),
        ("pack", "dropped.parquet"),
        ("pack", "tokenizer/tokenizer.json"),
        ("pack", "tokenizer/tokenizer_config.json"),
        ("pack", "train/state.json"),
        ("pack", "train/dataset_info.json"),
        ("pack", "dataset_dict.json"),
    ],
)
def test_a_damaged_side_file_is_named_and_overwrite_mends_it(work, out, command, name):
    for damage in DAMAGES:
        shutil.copytree(work.reference(command), out, dirs_exist_ok=True)
        damage(out / name)
        named = "" if (name, damage) == ("run.json", flip_a_bit) else name  # That may read as another setting.
        with pytest.raises(DatakitError, match=f"{named}.*--overwrite"):
            work.run(command, out)
    work.run(command, out, overwrite=True)
    assert not differences(snapshot(out), work.expected(command))


def test_a_damaged_identity_of_an_unfinished_run_is_named(work, out):
    run_all_but_the_manifest(work, "pack", out)
    garble(out / "run.json")
    with pytest.raises(DatakitError, match=r"run.json is lost or damaged. Add --overwrite"):
        work.run("pack", out)


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest.update(seq_len=0),
        lambda manifest: manifest.update(shards=[]),
        lambda manifest: manifest["shards"].pop(),
        lambda manifest: manifest["shards"][0].update(rows=-1),
        lambda manifest: manifest["shards"][0].update(file="train/../../other.arrow"),
        lambda manifest: manifest["shards"][0].update(file="/other.arrow"),
        lambda manifest: manifest["tokenizer"].update(eos_id=10**6),
    ],
)
def test_an_absurd_manifest_is_called_damaged(work, out, change):
    shutil.copytree(work.reference("pack"), out)
    edit_manifest(out, change)
    with pytest.raises(DatakitError, match=r"manifest\.json: damaged"):
        work.run("pack", out)


@pytest.mark.parametrize(("stamp", "expected"), [("old", ["first attempt", "rerun"]), ("new", ["rerun", "rerun"])])
def test_after_an_input_has_changed_the_same_command_resumes_or_starts_afresh(out, stamp, expected):
    def changed():
        raise InputChanged("a: changed during the run.")

    first = [Task(str, ("first attempt",), 1), Task(changed, (), 1)]
    with pytest.raises(DatakitError, match=r"^a: changed during the run\. Once the inputs are at rest"):
        run_stages(out, lambda run: run.stage("test", first), {"a": "old"}, workers=1)
    assert not (out / "manifest.json").exists()
    second = [Task(str, ("rerun",), 1)] * 2
    assert run_stages(out, lambda run: run.stage("test", second), {"a": stamp}, workers=1) == expected
