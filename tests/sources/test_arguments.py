import tempfile

import datasets
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import datakit
from datakit.errors import DatakitError, UsageError
from tests.sources.reading import table

DATA = {"text": ["one", "two", "three"], "stars": [1, 2, 3]}
MAKERS = {
    "arrow": pa.table,
    "batch": pa.record_batch,
    "pandas": lambda data: pd.DataFrame(data, index=[7, 8, 9]).assign(odd=[1, "a", None]),
    "polars": pl.DataFrame,
    "dataset": lambda data: datasets.Dataset.from_dict({k: v[::-1] for k, v in data.items()}).select([2, 1, 0]),
    "iterable": lambda data: datasets.Dataset.from_dict(data).to_iterable_dataset(),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_each_kind_of_table(kind):
    rows = table(MAKERS[kind](DATA), other_columns=True)
    expected = [(f"table-1.arrow:{stars}", text, stars) for text, stars in zip(*DATA.values(), strict=True)]
    assert [(row["source"], row["content"], row["stars"]) for row in rows] == expected


def test_splits():
    splits = datasets.DatasetDict({name: datasets.Dataset.from_dict(DATA) for name in ("train", "holdout")})
    assert [row["split"] for row in table(splits)] == ["train"] * 3 + ["holdout"] * 3


def test_a_run_knows_its_data_again_and_leaves_no_copy(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    options = {"out": tmp_path / "out", "where": "stars > 1", "workers": 1}
    first = datakit.tokenize(pl.DataFrame(DATA), **options)
    assert datakit.tokenize(pl.DataFrame(DATA), **options) == first
    assert datakit.verify(tmp_path / "out", source=pl.DataFrame(DATA))["documents"] == 2
    assert list((tmp_path / "tmp").iterdir()) == []
    with pytest.raises(DatakitError, match="Give it again"):
        datakit.verify(tmp_path / "out", source=True)
    with pytest.raises(DatakitError, match="has changed"):
        datakit.tokenize(pl.DataFrame(DATA | {"text": ["one", "two", "other"]}), **options)


@pytest.mark.parametrize("source", [DATA, 7, pd.Series(["a"])])
def test_other_objects_are_refused(source):
    with pytest.raises(UsageError, match="cannot be an input"):
        table(source)
