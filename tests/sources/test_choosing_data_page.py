"""The commands of docs/choosing-data.md are run as they stand, and must choose what the page says."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.sources.reading import committed, git, write
from tests.test_docs import ROOT, invoke, shown


def java(name):
    methods = "".join(
        f"    int {name}Times{n}(int {name}) {{\n        return {name} * {n};\n    }}\n" for n in range(9)
    )
    return f"class {name.title()} {{\n{methods}}}\n"


def repositories(folder, split):
    """Each listed document's repository, by its path."""
    listed = pq.read_table(folder / "documents").to_pylist()
    return {row["path"]: row["repository"] for row in listed if row["split"] == split}


@pytest.mark.slow
def test_from_a_table_to_a_training_set(tmp_path, monkeypatch):
    rows = [
        {
            "repo_path": f"owner/project{project}",
            "github_metadata": {"stars": project % 13, "is_fork": project % 7 == 0},
            "files": [
                {
                    "content": java(f"value{number}"),
                    "file_path": f"{['src', 'src', 'src', 'test', 'vendor'][number % 5]}/File{number}.java",
                    "language": "Java" if number % 11 else "Groovy",
                    "license_type": "permissive" if number % 3 else "no_license",
                }
                for number in range(5 * project, 5 * project + 5)
            ],
        }
        for project in range(40)
    ]
    (tmp_path / "stack").mkdir()
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "stack/part-0.parquet")
    repo = committed(tmp_path / "my-repo", {"Old.java": java("old")})
    git(repo, "tag", "v1")
    write(repo, {"New.java": java("fresh")})

    monkeypatch.chdir(tmp_path)
    for words in shown(ROOT / "docs/choosing-data.md"):
        invoke(words[1:])

    wanted = {
        file["file_path"]: row["repo_path"]
        for row in rows
        if row["github_metadata"]["stars"] >= 5 and not row["github_metadata"]["is_fork"]
        for file in row["files"]
        if (file["license_type"], file["language"], file["file_path"][:4]) == ("permissive", "Java", "src/")
    }
    train = repositories(tmp_path / "stack-examples", "train")
    held_out = repositories(tmp_path / "stack-examples", "validation")
    assert train | held_out == wanted and train and held_out
    assert set(train.values()).isdisjoint(held_out.values())
    manifest = json.loads((tmp_path / "training-set/manifest.json").read_text())
    assert manifest["counts"]["documents"]["kept"] == len(wanted) + 2
    assert repositories(tmp_path / "update", "train") == {"New.java": "my-repo"}
