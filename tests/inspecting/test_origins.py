"""`inspect --by`, against sums that are made from the shards and the source table."""

import shutil
from collections import Counter
from pathlib import Path

import pytest

import datakit
from datakit.shards import document_list
from tests.inspecting.support import MARKUP, command, inspected
from tests.outputs import examples, jsonl

RELEASED = Path(__file__).parents[1] / "fixtures/released/0550619/outputs"
SETTINGS = {"tokenizer": RELEASED / "examples/tokenizer", "seq_len": 128, "task_bytes": 3000, "workers": 1}
FILES = [
    {
        "repository": f"team/r{i % 30}",
        "path": f"f{i}.{['py', 'java'][i % 2]}",
        "license": ["MIT", MARKUP, None][i % 3],
        "language": ["python", "java"][i % 2],
        "content": f"x{i} = y;\n" * (3 + i),
    }
    for i in range(40)
]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("origins")
    datakit.infill(jsonl(folder / "code.jsonl", FILES), valid_fraction=0.2, pack=True, out=folder / "out", **SETTINGS)
    return folder / "out"


def tokens_by(out, by, splits=("train", "validation")):
    sums = Counter()
    for example in (example for split in splits for example in examples(out, split)):
        file = FILES[int(example["source"].partition(":")[2]) - 1]
        sums[f"{file['repository']}/{file['path']}" if by == "file" else file[by]] += len(example["input_ids"])
    return sums


def groups(breakdown):
    return {group["name"]: group["tokens"] for group in breakdown["groups"]}


@pytest.mark.parametrize("by", ["repository", "language", "license", "file"])
def test_the_sums_are_those_of_the_shards(out, by):
    found = inspected(out, "--by", by)
    assert groups(found) == tokens_by(out, by)
    assert list(groups(found).values()) == sorted(groups(found).values(), reverse=True)
    assert found["total"]["documents"] == sum(group["documents"] for group in found["groups"]) == len(FILES)
    assert found["total"]["bytes"] == sum(len(file["content"]) for file in FILES)
    assert groups(inspected(out, "--by", by, "--split", "validation")) == tokens_by(out, by, ["validation"])


@pytest.mark.parametrize("by", ["repository", "file"])
def test_the_terminal_shows_the_largest_and_sums_up_the_rest(out, by):
    expected = tokens_by(out, by)
    lines = command("inspect", out, "--by", by).splitlines()[3:]
    sizes = [int(line.split()[0].replace(",", "")) for line in lines]
    assert sizes[:-1] == [tokens for _, tokens in expected.most_common(25)]
    assert sum(sizes) == expected.total() and lines[-1].endswith("(all others)")
    assert len(command("inspect", out, "--by", by, "--full").splitlines()[3:]) == len(expected)


def test_the_page_has_bars_of_the_right_widths(out, tmp_path):
    command("inspect", out, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    (_, largest), (name, second) = tokens_by(out, "language").most_common()
    section = page[page.index('id="by-language"') : page.index('id="by-license"')]
    assert f"{second:,}" in section and f"width: {100 * second / largest:.1f}%" in section.partition(name)[2]
    assert "(unknown)" in page and "<script>" not in page


def test_tokens_of_older_inputs_are_shown_as_not_listed(out, tmp_path):
    manifest = datakit.pack(RELEASED / "examples", out, out=tmp_path / "mix", workers=1)
    found = inspected(tmp_path / "mix", "--by", "language")
    assert groups(found) == tokens_by(out, "language")
    assert found["unlisted_tokens"] == sum(len(example["input_ids"]) for example in examples(RELEASED / "examples"))
    shown = command("inspect", tmp_path / "mix", "--by", "language")
    assert f"{manifest['counts']['tokens']['out']:,} tokens by language" in shown and "with no list" in shown


def test_documents_from_clean_are_shown_in_bytes(out, tmp_path):
    datakit.clean(out.parent / "code.jsonl", dedup="none", out=tmp_path / "clean", workers=1)
    shown = command("inspect", tmp_path / "clean", "--by", "file")
    assert f"{sum(len(file['content']) for file in FILES):,} bytes in the largest files" in shown
    assert shown.splitlines()[3].endswith("team/r9/f39.java")


def test_a_trainers_folder_shows_what_it_was_trained_on(out, tmp_path):
    run = shutil.copytree(RELEASED.parents[2] / "v1/run", tmp_path / "run")
    assert "did not list the documents" in command("inspect", run, status=1)
    document_list.copy(str(out), str(run), "data", split="train")
    assert groups(inspected(run)["license"]) == tokens_by(out, "license", ["train"])
    assert "tokens by repository" in command("inspect", run)
    command("inspect", run, "--html", tmp_path / "page.html")
    assert 'id="by-file"' in (tmp_path / "page.html").read_text()
    assert "trainer got as --data" in command("inspect", run, "--row", 0, status=1)
    assert "Name one in it: out" in command("inspect", out.parent, status=1)
