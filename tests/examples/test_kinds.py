"""What holds for every kind of infill example: credentials stay out, and each document is listed as it came."""

import pyarrow.parquet as pq
import pytest

import datakit
from tests import tokenizers as small
from tests.examples.editor.support import shop, write_files
from tests.examples.support import GITHUB_TOKEN, Speller, counts, run
from tests.outputs import examples

KINDS = {
    "file": {"rate": 0},
    "repository": {"repo_level": True, "rate": 0},
    "editor": {"preset": "editor", "context": "related"},
}


def listed(out):
    return [row for file in sorted(out.glob("documents/*.parquet")) for row in pq.ParquetFile(file).read().to_pylist()]


@pytest.mark.parametrize("kind", KINDS)
def test_no_credential_reaches_an_example_or_a_snippet(tmp_path, kind):
    files = {path: text.replace("#", f'; key = "{GITHUB_TOKEN}" #') for path, text in shop(4).items()}
    source = write_files(tmp_path / "shop", files | {".env": f"topic0x_TOKEN={GITHUB_TOKEN}\n"})
    for keep_secrets in (False, True):
        out = tmp_path / str(keep_secrets)
        flags = {"filters": "none", "seq_len": 4096, "keep_secrets": keep_secrets, **KINDS[kind]}
        datakit.infill(source, out=out, tokenizer=small.folder("gpt2"), workers=1, **flags)
        speller = Speller(out)
        text = "".join(speller.show(example["input_ids"]) for example in examples(out))
        assert (GITHUB_TOKEN[8:24] in text) == keep_secrets
        assert ("--- snippet ---" in text) == (kind == "editor")
        assert datakit.verify(out, source=True)["documents"] == 4 + keep_secrets
    assert counts(tmp_path / "False")["credentials"] == {"replaced": 100, "documents": 4}
    assert counts(tmp_path / "False")["documents"]["dropped"] == {"credentials": 1}


@pytest.mark.parametrize("kind", KINDS)
def test_each_document_is_listed_with_its_commit_license_and_tokens(tmp_path, kind):
    records = [
        {
            "repo": f"r{n}" if n else None,
            "path": path,
            "commit": f"{n:040}",
            "license": ["MIT", None][n % 2],
            "content": text,
        }
        for n, (path, text) in enumerate(shop(4).items())
    ]
    out = run(tmp_path, records, seq_len=300, **KINDS[kind])
    found = {row["path"]: row for row in listed(out)}
    for record in records:
        row = found[record["path"]]
        assert (row["repository"], row["commit"], row["license"]) == (
            record["repo"],
            record["commit"],
            record["license"],
        )
        own = [example for example in examples(out) if example["source"] == row["source"]]
        assert row["tokens"] == sum(len(example["input_ids"]) for example in own)


def test_the_files_of_one_example_share_its_tokens(tmp_path):
    texts = {"a.py": "x = 1\n", "b.py": "y = 2\n" * 40, "c.py": "z = 3\n"}
    out = run(tmp_path, [{"repo": "r", "path": path, "content": text} for path, text in texts.items()], repo_level=True)
    (example,) = examples(out)
    tokens = {row["path"]: row["tokens"] for row in listed(out)}
    assert sum(tokens.values()) == len(example["input_ids"])
    assert tokens["b.py"] == len(["<file_sep>", *Speller(out).ids("b.py\n" + texts["b.py"])])
