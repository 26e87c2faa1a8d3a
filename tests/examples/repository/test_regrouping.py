import functools
import itertools
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import datakit
from datakit import documents
from datakit.commands.pipeline import ExampleTasks
from datakit.examples.repository import making as repositories
from datakit.examples.repository import regrouping
from tests import tokenizers as small
from tests.examples.repository.support import TWO, corpus, files_of, infill, shown, table
from tests.examples.support import run
from tests.outputs import jsonl, shard_bytes


@pytest.mark.slow
def test_scattered_rows_tasks_and_workers_change_no_example(tmp_path):
    records = corpus()
    whole = infill(tmp_path / "whole", sorted(records, key=lambda record: record["repo_name"]), seq_len=4096)
    one, two = (infill(tmp_path / str(n), records, seq_len=4096, task_bytes=5000, workers=n) for n in (1, 2))
    assert len(shard_bytes(one)) > 5
    assert shard_bytes(one) == shard_bytes(two)
    assert sorted(shown(one)) == sorted(shown(whole))
    assert [[path[3] for path, _ in files_of(example)[1]] for example in shown(one)] == [list("43210")] * 12


def test_one_large_repository_is_spread_over_tasks_in_small_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "BATCH_BYTES", 5000)
    sizes, make = [], repositories.RepositoryMaker.make
    monkeypatch.setattr(
        repositories.RepositoryMaker,
        "make",
        lambda *a: sizes.append(sum(map(len, a[1]["content"].to_pylist()))) or make(*a),
    )
    out = infill(tmp_path, corpus(1, 80), seq_len=300, task_bytes=10_000, rate=0)
    assert max(sizes) <= 5000
    assert len(shard_bytes(out)) > 3
    assert sum(example.endswith("«<|endoftext|>»") for example in shown(out)) == 1
    assert datakit.verify(out, source=True)["documents"] == 80


def test_validation_takes_whole_repositories(tmp_path):
    out = infill(tmp_path, corpus(40, 3), valid_fraction=0.3, task_bytes=20_000, seq_len=256)
    train, held_out = ({files_of(each)[0] for each in shown(out, split)} for split in ("train", "validation"))
    assert len(train) + len(held_out) == len(train | held_out) == 40
    assert 5 < len(held_out) < 20
    with pytest.raises(datakit.DatakitError, match="--valid-fraction"):
        infill(tmp_path, TWO, valid_fraction=1e-9)


@pytest.mark.parametrize(("held_out", "warnings"), [("r", 1), ("other", 0)])
def test_a_repository_in_two_splits_gets_a_warning(tmp_path, caplog, held_out, warnings):
    (tmp_path / "data").mkdir()
    jsonl(tmp_path / "data/train.jsonl", table(r={"a.py": "one"}, s={"a.py": "two"}))
    jsonl(tmp_path / "data/test.jsonl", table(**{held_out: {"b.py": "three"}}))
    settings = {"tokenizer": small.folder("gpt2"), "filters": "none", "workers": 1}
    datakit.infill(tmp_path / "data", repo_level=True, out=tmp_path / "out", **settings)
    assert caplog.text.count("More than one split") == caplog.text.count("repository 'r' (1 in all)") == warnings


def test_folders_are_repositories_and_may_move(tmp_path):
    for path in ("one/.git/HEAD", "one/src/a.py", "one/b.py", "two/.git/HEAD", "two/a.py", "loose.py"):
        (file := tmp_path / "code" / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("x = 1\n")
    datakit.infill(
        tmp_path / "code",
        repo_level=True,
        tokenizer=small.folder("gpt2"),
        filters="none",
        out=tmp_path / "out",
        workers=1,
    )
    found = {name: [path for path, _ in files] for name, files in map(files_of, shown(tmp_path / "out"))}
    assert found == {"code": ["loose.py"], "one": ["b.py", "src/a.py"], "two": ["a.py"]}
    assert datakit.verify(tmp_path / "out", source=shutil.move(tmp_path / "code", tmp_path / "moved"))["documents"] == 4


def test_a_stopped_run_resumes_without_gathering_again(tmp_path, monkeypatch):
    settings = {"task_bytes": 8000, "seq_len": 256, "pack": True}
    expected = shard_bytes(infill(tmp_path, corpus(), **settings))
    settings |= {"tokenizer": small.folder("gpt2"), "filters": "none", "rate": 1, "repo_level": True, "workers": 1}
    process = ExampleTasks.process

    @functools.wraps(process)
    def failing(job, portion, *more):
        return process(job, portion, *more) if portion.number != 2 else 1 / 0

    with monkeypatch.context() as patch:
        patch.setattr(ExampleTasks, "process", failing)
        with pytest.raises(ZeroDivisionError):
            datakit.infill(tmp_path / "table.jsonl", out=tmp_path / "resumed", **settings)
    shutil.copytree(tmp_path / "resumed", tmp_path / "damaged")
    with monkeypatch.context() as patch:
        patch.setattr(regrouping, "_kept_files", None)
        datakit.infill(tmp_path / "table.jsonl", out=tmp_path / "resumed", **settings)
    assert shard_bytes(tmp_path / "resumed") == expected

    (tmp_path / "damaged/.datakit/repositories/texts-1").write_bytes(b"\xff" * 9000)
    datakit.infill(tmp_path / "table.jsonl", out=tmp_path / "damaged", **settings)
    assert shard_bytes(tmp_path / "damaged") == expected


def test_the_output_may_be_a_url(tmp_path):
    local = infill(tmp_path, corpus(), task_bytes=8000)
    url = f"memory://{tmp_path.name}/out"
    infill(tmp_path, corpus(), task_bytes=8000, out=url)
    assert datakit.verify(url, source=True) == datakit.verify(local, source=True)


@pytest.mark.parametrize(
    "flags", [{"repo_level": True}, {"preset": "editor", "context": "related"}], ids=["repository", "editor"]
)
def test_rows_that_hold_repositories_give_the_examples_of_a_flat_table(tmp_path, flags):
    """The layout is that of The Stack v3."""
    records = sorted(corpus(6), key=lambda record: record["repo_name"])
    rows = [
        {
            "repo_path": name,
            "repo_id": number,
            "commit_id": f"{number:040}",
            "files": [{"file_path": file["path"], "content": file["content"], "language": "Python"} for file in files],
        }
        for number, (name, files) in enumerate(itertools.groupby(records, lambda record: record["repo_name"]))
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "stack.parquet", row_group_size=2)
    settings = {"seq_len": 512, "valid_fraction": 0.4, "valid_by": "repository", **flags}
    flat = run(tmp_path / "flat", records, **settings)
    out = tmp_path / "out"
    datakit.infill(
        tmp_path / "stack.parquet", out=out, tokenizer=small.folder("gpt2"), filters="none", rate=1, **settings
    )
    for split in ("train", "validation"):
        assert sorted(shown(out, split)) == sorted(shown(flat, split)) != []
    assert datakit.verify(out, source=True)["documents"] == len(records)
    listed = pq.read_table(out / "documents").to_pylist()
    assert {(row["repository"], row["commit"]) for row in listed} == {
        (row["repo_path"], row["commit_id"]) for row in rows
    }
