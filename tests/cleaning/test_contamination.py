import csv
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import datakit
from datakit import DatakitError
from datakit.cleaning.contamination import read_strings
from tests.cleaning.support import code, contents, dropped
from tests.outputs import jsonl

DESCRIPTION = "Count the rungs of a ladder that are wider than the limit.\n    >>> rungs([1, 5], 2)\n    1"
# With the keys of HumanEval.
TASKS = [
    {
        "task_id": "Ladder/0",
        "prompt": f'from typing import List\n\n\ndef rungs(widths: List[int], limit):\n    """{DESCRIPTION}\n    """\n',
        "entry_point": "rungs",
        "canonical_solution": "    wide = [w for w in widths if w > limit]\n    return len(wide)\n",
        "test": "def check(candidate):\n    assert candidate([], 0) == 0\n",
    },
    {
        "task_id": "Ladder/1",
        "prompt": 'def climb(x, y):\n    """Give the height after a climb of y from x."""\n',
        "entry_point": "climb",
        "canonical_solution": "    return x + y\n",
        "test": "",
    },
]
LONG = 'Which is the "longest" river,\nand where does it end?'


def test_prompts_and_solutions_are_found_whatever_their_white_space(tmp_path):
    benchmark = tmp_path / "Ladder.jsonl.gz"
    benchmark.write_bytes(gzip.compress("".join(json.dumps(task) + "\n" for task in TASKS).encode()))
    solution = TASKS[0]["canonical_solution"]
    tainted = [
        TASKS[1]["prompt"],
        code(0) + solution.replace("    ", "\t").replace("\n", "\r\n").replace(" > ", ">") + code(1),
        f"def other_name(a, b):\n  '''\n  {DESCRIPTION}'''\n",
    ]
    honest = ["def add(x, y):\n    return x + y\n", solution.replace(">", "<"), TASKS[0]["test"], code(2)]
    source, out = jsonl(tmp_path / "a.jsonl", [*tainted, *honest]), tmp_path / "out"
    manifest = datakit.clean(source, decontaminate=benchmark, out=out, workers=1)
    assert contents(out) == honest
    assert manifest["counts"]["documents"]["dropped"] == {"contaminated": 3}
    places = ["prompt of Ladder/1", "canonical_solution of Ladder/0", "prompt of Ladder/0"]
    assert [row["detail"] for row in dropped(out).values()] == [f"Ladder.jsonl.gz: {place}" for place in places]

    benchmark.write_bytes(gzip.compress(json.dumps(TASKS[0]).encode()))
    with pytest.raises(DatakitError, match="--decontaminate names has changed"):
        datakit.clean(source, decontaminate=benchmark, out=out)
    datakit.clean(source, decontaminate=benchmark, decontaminate_column="test", out=out, overwrite=True, workers=1)
    assert [row["source"] for row in dropped(out).values()] == ["a.jsonl:6"]


@pytest.mark.parametrize("name", ["b.jsonl", "b.json", "b.parquet", "b.arrow", "b.csv", "b.tsv", "b.txt"])
def test_any_text_column_in_any_format(tmp_path, name):
    path, rows = tmp_path / name, [{"id": 1, "riddle": LONG}, {"id": 2, "riddle": "Why?"}]
    if name == "b.jsonl":
        jsonl(path, rows)
    elif name == "b.json":
        path.write_text(json.dumps(rows, indent=1), "utf-8-sig")
    elif name == "b.parquet":
        pq.write_table(pa.table({"riddle": [[LONG, "Why?"], None]}), path)
    elif name == "b.arrow":
        with pa.ipc.new_stream(path, pa.Table.from_pylist(rows).schema) as writer:
            writer.write_table(pa.Table.from_pylist(rows))
    elif name == "b.txt":
        path.write_text(" ".join(LONG.split()) + "\r\nWhy?\r\n", "utf-16")
    else:
        with open(path, "w", newline="") as file:
            csv.writer(file, delimiter="," if name == "b.csv" else "\t").writerows([rows[0], *map(dict.values, rows)])
    assert list(read_strings([str(path)], [])) == ["".join(LONG.split())]


@pytest.mark.parametrize(
    ("data", "columns", "message"),
    [
        (None, [], "No such file"),
        (b"", [], "no text of 30 characters"),
        (b'{"prompt": "short", "notes": "x"}', [], r"in prompt \(columns: prompt, notes\)"),
        (b'{"prompt": "a"}\n{"prompt": ', [], "2: not valid JSON"),
        (b'{"prompt": "a"}', ["promt"], r'no column "promt" \(found: prompt\)'),
        (gzip.compress(b"{}" * 99)[:-9], [], "truncated or damaged"),
        (b"PAR1\xff", [], "not UTF-8"),
    ],
    ids=range(7),
)
def test_a_useless_benchmark_is_refused_before_anything_is_written(tmp_path, data, columns, message):
    source, benchmark = jsonl(tmp_path / "a.jsonl", [code(0)]), tmp_path / "b.jsonl"
    if data is not None:
        benchmark.write_bytes(data)
    with pytest.raises(DatakitError, match=f"b.jsonl:.*{message}"):
        datakit.clean(source, decontaminate=benchmark, decontaminate_column=columns, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
