import pytest

import datakit
from datakit.errors import DatakitError
from tests.examples.repository.support import TWO, corpus, infill
from tests.examples.support import run
from tests.outputs import jsonl


@pytest.mark.parametrize("strategy", ["best-fit", "concat"])
def test_packed_rows_verify_beside_other_examples(tmp_path, strategy):
    twice = [*corpus(3), *TWO, *TWO, {"repo_name": "r", "path": "line\nbreak", "content": "x"}]
    folders = [
        infill(tmp_path / "a", twice, seq_len=200),
        run(tmp_path / "b", ["x = 1"], format="starcoder", seq_len=200),
    ]
    datakit.pack(folders, out=tmp_path / "packed", strategy=strategy, workers=1)
    assert datakit.verify(tmp_path / "packed", source=True)["documents"] == len(twice) + 1


@pytest.mark.parametrize("row", [0, 1])
@pytest.mark.parametrize("change", [{"content": "owt\n"}, {"path": "c.py"}, {"repo_name": "s"}, {"content": ""}])
def test_verify_notices_a_change_to_any_file(tmp_path, row, change):
    out = infill(tmp_path, TWO)
    jsonl(tmp_path / "table.jsonl", [record | (change if n == row else {}) for n, record in enumerate(TWO)])
    with pytest.raises(DatakitError, match=f"table.jsonl:{row + 1}"):
        datakit.verify(out, source=True)


def test_verify_notices_a_file_that_is_gone(tmp_path):
    out = infill(tmp_path, TWO)
    jsonl(tmp_path / "table.jsonl", TWO[:1])
    with pytest.raises(DatakitError, match="1 files in its examples are not in the sources"):
        datakit.verify(out, source=True)
