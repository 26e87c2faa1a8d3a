"""What a run does to a folder that already holds something."""

import dataclasses
import errno
import fcntl
import logging
import os
import shutil
import subprocess

import pytest

import datakit
from datakit import DatakitError, storage
from datakit.runtime import lock
from datakit.runtime.run import temporary_run
from datakit.runtime.tasks import Task
from tests.runtime.running import (
    Workload,
    differences,
    receipts,
    run_all_but_the_manifest,
    run_stages,
    snapshot,
    stamps,
)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return Workload(tmp_path_factory.mktemp("work"), 40, task_bytes=50_000)


@pytest.fixture(params=["finished", "unfinished"])
def earlier(request, work, out):
    """An `infill` run of a copy of the sources, which is returned."""
    sources = shutil.copytree(work.sources, out.parent / "sources")
    if request.param == "finished":
        work.run("infill", out, sources)
    else:
        run_all_but_the_manifest(work, "infill", out, sources)
    return sources


def job(out, tasks, **settings):
    """The results of a run of one stage."""
    return run_stages(out, lambda run: run.stage("test", tasks), **settings)


def refuse(message):
    raise DatakitError(message)


@pytest.mark.parametrize("command", ["infill", "tokenize --pack", "pack", "clean"])
def test_the_same_command_again_touches_nothing(work, command):
    out = work.reference(command)
    before, modified = stamps(out), out.stat().st_mtime_ns
    assert work.run(command, out, workers=2) == storage.read_json(str(out / "manifest.json"))
    assert (stamps(out), out.stat().st_mtime_ns) == (before, modified)


def test_changes_are_refused_by_name_and_cost_nothing(work, out, earlier):
    before = stamps(out)

    def assert_refused(message, command="infill", **settings):
        with pytest.raises(DatakitError, match=f"{message}.* Add --overwrite"):
            work.run(command, out, earlier, **settings)
        assert stamps(out) == before

    assert_refused("--seq-len 512, not 256", seq_len=256)
    assert_refused("--seed 0, not 1", seed=1)
    assert_refused("--task-bytes 50000, not 999", task_bytes=999)
    assert_refused("--pack false, not true", "infill --pack")
    assert_refused("written by `datakit infill`", "tokenize")
    shutil.copy(earlier / "a.parquet", earlier / "c.parquet")
    assert_refused("the input c.parquet is new")
    (earlier / "c.parquet").unlink()
    (earlier / "b.jsonl.gz").rename(out.parent / "b")
    assert_refused("the input b.jsonl.gz is gone")
    (earlier / "b.jsonl.gz").write_bytes(b'{"content": "class A {}"}')
    assert_refused("the input b.jsonl.gz has changed")
    (out.parent / "b").replace(earlier / "b.jsonl.gz")
    work.run("infill", out, earlier, workers=2, on_error="skip")


def test_a_tokenizer_that_changed_under_its_name_is_refused(work, out, tmp_path):
    tokenizer = tmp_path / "tokenizer.json"
    shutil.copy(work.tokenizer, tokenizer)
    work.run("tokenize", out, tokenizer=tokenizer)
    tokenizer.write_text(tokenizer.read_text().replace("<|endoftext|>", "</s>"))
    with pytest.raises(DatakitError, match="what --tokenizer names has changed"):
        work.run("tokenize", out, tokenizer=tokenizer)


@pytest.mark.parametrize("lost", [None, "run.json"])
def test_overwrite_removes_all_of_the_old_run_and_nothing_else(work, out, earlier, lost):
    theirs = ["README.md", "train/notes.txt", "tokenizer/vocab.txt", "mine/data-00000.arrow"]
    for name in theirs:
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text(name)
    if lost:
        (out / lost).unlink()
    work.run("pack", out, overwrite=True)
    assert differences(snapshot(out), work.expected("pack")) == sorted([*theirs, "mine"])
    assert all((out / name).read_text() == name for name in theirs)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "run.json", "train/data-00000.arrow"])
def test_a_foreign_folder_is_untouched(work, out, name, overwrite):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("{}")
    before = snapshot(out)
    with pytest.raises(DatakitError, match="holds files that datakit did not write"):
        work.run("infill", out, overwrite=overwrite)
    assert snapshot(out) == before


def test_an_out_that_cannot_be_a_folder(work, out):
    out.write_text("mine")
    with pytest.raises(DatakitError, match="is a file, not a folder"):
        work.run("infill", out, overwrite=True)
    with pytest.raises(DatakitError, match="Not a directory"):
        work.run("infill", out / "below")
    assert out.read_text() == "mine"


def test_a_fresh_volume_counts_as_empty(work, out):
    (out / "lost+found").mkdir(parents=True)
    work.run("infill", out)
    assert differences(snapshot(out), work.expected("infill")) == ["lost+found"]


def test_a_finished_folder_that_has_lost_a_shard_is_not_up_to_date(work, out):
    shutil.copytree(work.reference("infill"), out)
    (out / "train/data-00001.arrow").unlink()
    with pytest.raises(DatakitError, match=r"data-00001.arrow: is missing.*--overwrite"):
        work.run("infill", out)


def test_an_unfinished_folder_can_be_moved(work, out, earlier):
    for receipt in receipts(out, "infill"):
        receipt.unlink()
    moved = out.rename(out.with_name("moved"))
    work.run("infill", moved, earlier)
    assert differences(snapshot(moved), work.expected("infill")) == ["manifest.json"]  # It names the sources' folder.


def test_a_malformed_record_keeps_finished_tasks_for_a_run_that_skips_it(work, out, tmp_path):
    source = tmp_path / "a.jsonl"
    source.write_text("".join(f'{{"text": "{n} {"word " * 200}"}}\n' for n in range(500)) + "{broken\n")
    with pytest.raises(DatakitError, match="--on-error skip"):
        work.run("tokenize", out, source)
    before = stamps(out / "train")
    assert work.run("tokenize", out, source, on_error="skip")["counts"]["documents"]["dropped"] == {"malformed": 1}
    assert before and before.items() <= stamps(out / "train").items()


@pytest.mark.parametrize("out", ["new/out", None])
def test_a_run_that_fails_at_once_leaves_no_folder(work, tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text('{"text": "fine"}\n{broken\n')
    with pytest.raises(DatakitError, match="--on-error skip"):
        datakit.tokenize(tmp_path / "a.jsonl", tokenizer=work.tokenizer, out=out)
    assert os.listdir(tmp_path) == ["a.jsonl"]


@pytest.mark.parametrize(("size", "kept"), [(1 << 40, 1), (1000, 0)])
def test_a_cheap_stage_outlives_a_failure_only_if_it_was_long(out, size, kept):
    def work(run):
        run.stage("look", [Task(abs, (1,), size), Task(refuse, ("no network",), 1)], cheap_to_redo=True)

    with pytest.raises(DatakitError, match="no network"):
        run_stages(out, work, workers=1)
    assert len(receipts(out, "look")) == kept


def test_receipts_do_not_vouch_for_work_that_is_divided_differently(out):
    first = Task(abs, (-1,), 10)
    with pytest.raises(DatakitError, match="bad"):
        job(out, [first, Task(refuse, ("bad",), 10)], workers=1)
    with pytest.raises(DatakitError, match="divided into other tasks"):
        job(out, [dataclasses.replace(first, size=20)])
    assert job(out, [dataclasses.replace(first, arguments=(-5,)), Task(abs, (-2,), 10)]) == [1, 2]


def test_another_release_does_not_finish_a_run_or_vouch_for_its_defaults(work, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(datakit, "__version__", "0.0.1")
        run_all_but_the_manifest(work, "infill", out)
    with pytest.raises(DatakitError, match=r"begun by another release.*--overwrite"):
        work.run("infill", out)
    work.run("infill", out, overwrite=True)
    identity = storage.read_json(str(out / "run.json"))
    del identity["settings"]["keep_secrets"]
    storage.write_json(str(out / "run.json"), identity)
    with pytest.raises(DatakitError, match=r"written by another release.*--overwrite"):
        work.run("infill", out)


@pytest.mark.parametrize("good_records", [0, 500])
@pytest.mark.parametrize("is_interrupted_first", [False, True])
def test_an_overwrite_that_meets_bad_data_leaves_the_old_output(
    work, out, tmp_path, good_records, is_interrupted_first
):
    shutil.copytree(work.reference("infill"), out)
    (out / "train/mine.txt").write_bytes(b"mine")
    if is_interrupted_first:
        run_all_but_the_manifest(work, "clean", out, overwrite=True)
    source = tmp_path / "a.jsonl"
    source.write_text('{"text": "%s"}\n' % ("word " * 200) * good_records + '{"text": "fine"}\n{broken\n')
    with pytest.raises(DatakitError, match="--on-error skip"):
        work.run("tokenize", out, source, overwrite=True)
    assert not differences(snapshot(out), work.expected("infill") | {"train/mine.txt": b"mine"})


def test_a_task_that_outlives_its_run_publishes_nothing(out):
    def task():
        storage.write_bytes(str(out / "late"), b"stale")
        next(out.glob(".datakit/lock-*")).unlink()  # As the next writer does.

    with pytest.raises(DatakitError, match="another run has taken this folder over"):
        job(out, [Task(task, (), 1)])
    assert list(snapshot(out)) == ["run.json"]


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_workers_warnings_and_faults_reach_the_driver(out, caplog, monkeypatch):
    log = logging.getLogger("datakit")
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    job(out, [Task(log.warning, (word,), 1) for word in ("one", "two")], workers=2)
    assert sorted(caplog.messages) == ["one", "two"]
    with pytest.raises(RuntimeError, match="ValueError: invalid literal"):
        job(out, [Task(int, ("x",), 1)] * 2, workers=2, overwrite=True)
    with pytest.raises(DatakitError, match=r"out of memory.*fewer --workers"):
        job(out, [Task(bytearray, (1 << 60,), 1)] * 2, workers=2, overwrite=True)


@pytest.mark.timeout(120)
def test_a_file_system_without_locks_gets_a_lease(work, out, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 0.05)
    with lock.locked(str(out), "run.json"), pytest.raises(DatakitError, match="another datakit run is writing here"):
        work.run("infill", out)
    work.run("infill", out)
    assert not differences(snapshot(out), work.expected("infill"))


def test_a_temporary_run_works_in_this_process_and_keeps_nothing():
    def task(path):
        storage.write_bytes(path, b"scratch")
        return os.getpid()

    with temporary_run() as run:
        assert run.stage("test", [Task(task, (run.scratch(name),), 1) for name in "ab"]) == [os.getpid()] * 2
        assert storage.read_bytes(run.scratch("b")) == b"scratch"
    assert not os.path.exists(run.out)


@pytest.mark.parametrize(
    ("existing", "out", "is_ignored"), [(".", None, True), ("datakit-out", None, False), (".", "mine/out", False)]
)
def test_git_ignores_the_default_folder_if_datakit_made_it(work, tmp_path, monkeypatch, existing, out, is_ignored):
    monkeypatch.chdir(tmp_path)
    os.makedirs(existing, exist_ok=True)
    subprocess.run(["git", "init", "-q"], check=True)
    work.run("tokenize", out)
    untracked = subprocess.run(["git", "status", "--porcelain"], check=True, capture_output=True).stdout
    assert (not untracked) == is_ignored


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "names",
    [
        [".datakit"],
        [".datakit/config.toml"],
        [".datakit/lockfile.toml"],
        [".datakit/receipts"],
        [".datakit/receipts/2024/march.json", "dropped.parquet"],
        [".datakit/lock", "tokenizer/tokenizer.json"],
        [".datakit/", "run.json", "train/data-00000.arrow"],
        [".datakit/config.toml", "run.json/notes", "manifest.json/notes"],
    ],
)
def test_a_users_own_dot_datakit_does_not_make_a_folder_ours(work, out, names, overwrite):
    for name in names:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("/"):
            (out / name).mkdir()
        else:
            (out / name).write_text("mine")
    before = snapshot(out)
    with pytest.raises(DatakitError, match="holds files that datakit did not write"):
        work.run("pack", out, overwrite=overwrite)
    assert snapshot(out) == before


def test_a_run_that_was_killed_before_it_saved_its_identity_blocks_nothing(work, out):
    (out / ".datakit").mkdir(parents=True)
    (out / ".datakit/lock").touch()
    (out / "run.json.0badcafe.datakit-tmp").write_text("{")
    work.run("pack", out)
    assert not differences(snapshot(out), work.expected("pack"))
