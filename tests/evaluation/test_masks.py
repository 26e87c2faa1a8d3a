"""Which documents and spans `datakit eval` masks. No model is needed."""

import ast
import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import datakit
from datakit.evaluation.documents import SourceFile, sample_documents
from datakit.evaluation.masks import Lengths, SpanDrawer, draw_masks, spans_in_turn
from datakit.evaluation.prompts import InfillPrompting
from datakit.evaluation.settings import EvalCommand
from datakit.examples.prompts import Prompter
from datakit.settings import parse
from tests.inspecting.support import python_files, write_files, write_tokenizer

FILES = python_files()
JAVA = """/*
 * Licence
 */
class Größe {
    // Twice.
    int twice(int x) {

        return x * 2;
    }
}"""


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"), FILES.values())


@pytest.fixture(scope="module")
def prompter(tokenizer):
    return Prompter(str(tokenizer), "starcoder")


def masks(prompter, texts, task, language=None, count=999, room=999):
    drawers = [SpanDrawer(SourceFile(i, str(i), None, language, text.encode())) for i, text in enumerate(texts)]
    lengths = Lengths(prompt=room, answer=999)
    drawn, _ = draw_masks(task, spans_in_turn(drawers, task), count, [InfillPrompting(prompter, False)], lengths)
    return [mask for (mask,) in drawn]


def sample(sources, count, **keywords):
    return sample_documents(sources, parse(EvalCommand, {"samples": count, "filters": "none", **keywords}))[0]


def test_comments_blank_lines_and_lone_braces_are_not_masked(prompter):
    assert sorted(mask.line for mask in masks(prompter, [JAVA], "line", "java")) == [4, 6, 8]
    assert sorted(mask.line for mask in masks(prompter, [JAVA], "line")) == [2, 4, 5, 6, 8]
    middles = {mask.middle for mask in masks(prompter, [JAVA], "syntax", "java")}
    assert {"x * 2", "return x * 2;", "int x"} <= middles and not {"x", "// Twice."} & middles


def test_syntax_masks_are_nodes_for_pythons_own_parser(prompter):
    text = "größe = f(a + 1, b[2].c)\nif größe and d:\n    e = [größe, -3]\n"
    nodes = {ast.get_source_segment(text, node) for node in ast.walk(ast.parse(text))}
    middles = {mask.middle for mask in masks(prompter, [text], "syntax", "python")}
    assert len(middles) >= 9 and middles - nodes == {"(a + 1, b[2].c)"}  # `ast` has no node for arguments.


@given(
    st.lists(st.text("ab é字{\t\r", max_size=12), min_size=1, max_size=60).map("\n".join),
    st.sampled_from(["line", "lines"]),
    st.integers(3, 200),
)
def test_a_mask_is_whole_lines_in_their_place_and_fits(prompter, text, task, room):
    found = masks(prompter, [text], task, count=5, room=room)
    assert len({mask.line for mask in found}) == len(found)
    lines = [line + "\n" for line in text.split("\n")]
    for mask in found:
        count = mask.middle.removesuffix("\n").count("\n") + 1
        assert count == 1 if task == "line" else 2 <= count <= 8
        before, after = "".join(lines[: mask.line - 1]), "".join(lines[mask.line - 1 + count :])[:-1]
        assert before + mask.middle + after == text
        assert ("\n" + before).endswith("\n" + mask.prefix) and after.startswith(mask.suffix)
        assert mask.prompt.ids == prompter.prompt(mask.prefix, mask.suffix) and len(mask.prompt.ids) <= room
        if (mask.prefix, mask.suffix) != (before, after):
            assert len(mask.prompt.ids) > room - 40  # One more line would not fit.


def test_each_document_gives_a_mask_in_turn_whatever_the_room(prompter):
    texts = [text for text in FILES.values() if text.count("\n") > 3][:10]
    found = masks(prompter, texts, "line", "python", count=25)
    assert [int(mask.document.source) for mask in found] == [*range(10), *range(10), *range(5)]
    assert [mask.line for mask in masks(prompter, texts, "line", "python", 25, room=30)] == [m.line for m in found]


def test_the_sample_follows_content_and_seed_alone(tmp_path):
    folder = write_files(tmp_path / "folder", FILES)
    table = tmp_path / "table.jsonl"
    table.write_text("\n".join(json.dumps({"content": text}) for text in [*reversed(FILES.values()), *FILES.values()]))
    texts = [document.text for document in sample([folder], 7)]
    assert len(set(texts)) == 7 and texts == [document.text for document in sample([table], 7, task_bytes=2000)]
    assert texts != [document.text for document in sample([folder], 7, seed=1)]


@pytest.mark.slow
def test_only_held_out_documents_are_masked(tmp_path, tokenizer):
    folder = write_files(tmp_path / "folder", FILES)
    datakit.infill(folder, valid_fraction=0.3, tokenizer=tokenizer, out=tmp_path / "out", workers=1)
    held_out = pa.ipc.open_stream(tmp_path / "out/validation/data-00000.arrow").read_all()["source"].to_pylist()
    assert {document.source for document in sample([folder], 99, valid_fraction=0.3)} == set(held_out)

    splits = write_files(tmp_path / "splits", {f"{s}.jsonl": json.dumps({"content": s}) for s in ("train", "test")})
    assert [document.text for document in sample([splits], 9)] == [b"test"]
    assert [document.text for document in sample([splits], 9, split=("train",))] == [b"train"]


def test_a_cursor_mask_is_the_rest_of_a_line_of_code(prompter):
    text = JAVA.replace("\n", "\r\n")
    found = masks(prompter, [text], "cursor", "java")
    assert {mask.line for mask in found} == {4, 6, 8}
    assert {"return x * 2;", "int x) {"} <= {mask.middle for mask in found}
    for mask in found:
        assert mask.prefix + mask.middle + mask.suffix == text and mask.suffix.startswith("\r\n")


def test_prose_is_masked_only_if_it_is_asked_for_or_there_is_no_code(tmp_path):
    prose = {"README.md": "# A tool\n", "LICENSE": "Permission is granted.\n"}
    mixed = write_files(tmp_path / "mixed", prose | {"a.py": "a = 1\n"})
    assert [document.source for document in sample([mixed], 9)] == ["a.py"]
    assert {document.source for document in sample([mixed], 9, lang="python,md")} == {"a.py", "README.md"}
    assert {document.source for document in sample([write_files(tmp_path / "prose", prose)], 9)} == set(prose)
