"""Syntax spans against a walk over the whole tree, and against Python's own parser."""

import ast
import importlib
import random
import subprocess
import sys
import tokenize

import pytest
import tree_sitter

import datakit
from datakit import languages
from datakit.examples.infill import syntax
from tests import tokenizers as small
from tests.examples.infill.samples import SAMPLES, sample
from tests.examples.support import counts, middles, run
from tests.outputs import jsonl, shard_bytes


def sibling_runs(path, text):
    """The ranges of all named nodes, and of all runs of them."""
    module, function, *_ = SAMPLES[path]
    grammar = tree_sitter.Language(getattr(importlib.import_module(f"tree_sitter_{module}"), function)())
    nodes, runs, waiting = set(), set(), [tree_sitter.Parser(grammar).parse(text).root_node]
    while waiting:
        children = waiting.pop().named_children
        waiting += children
        nodes |= {child.byte_range for child in children if not child.has_error}
        runs |= {(a.start_byte, b.end_byte) for i, a in enumerate(children) for b in children[i + 1 :]}
    return nodes, runs - nodes


def records(**texts):
    return [{"path": path.replace("_", "."), "content": text} for path, text in texts.items()]


@pytest.mark.parametrize("path", SAMPLES)
def test_middles_are_nodes_or_runs_of_siblings(tmp_path, path):
    texts = [sample(path, parts) for parts in (39, 40, 41)]
    out = run(tmp_path, [{"path": path, "content": text} for text in texts], spans="syntax", seq_len=200)
    found, kinds = middles(out), set()
    assert [text.decode() for text, _ in found] == texts
    for text, spans in found:
        nodes, runs = sibling_runs(path, text)
        kinds |= {"node" if s[:2] in nodes else "run" if s[:2] in runs else "other" for s in spans if s[3] - s[2] > 30}
        assert len({span[2] for span in spans}) > 3, "the file is in several pieces, none of which parses alone"
    assert kinds == {"node", "run"}
    assert counts(out)["documents"].keys().isdisjoint(["unparsed", "no_grammar", "too_hard_to_parse"])


def test_pythons_own_lexer_agrees(tmp_path):
    text = ast.unparse(ast.parse(small.CODE))
    lines = [0, *(i + 1 for i, char in enumerate(text) if char == "\n"), len(text), len(text)]
    edges, strings = set(), []
    for token in tokenize.generate_tokens(iter(text.splitlines(True)).__next__):
        start, end = (lines[row - 1] + column for row, column in (token.start, token.end))
        edges |= {start, end}
        if token.string.endswith(("'", '"')):  # tree-sitter has nodes inside strings.
            strings.append(range(start, end))
    ((_, spans),) = middles(run(tmp_path, records(a_py=text), spans="syntax", seq_len=400))
    cuts = [cut for span in spans for cut in span[:2] if not any(cut in string for string in strings)]
    assert len(cuts) > 20
    assert edges.issuperset(cuts)


def test_spans_are_short_and_long_and_anywhere():
    text = sample("A.java").encode()
    root, draws = syntax.parse(text, "java").root_node, random.Random(0).random
    spans = [syntax.choose_nodes(root, 100, 2100, draws) for _ in range(600)]
    assert all(100 <= start < end <= 2100 for start, end in spans)
    assert {start // 500 for start, _ in spans} == set(range(5))
    assert {len(str(end - start)) for start, end in spans} == {1, 2, 3, 4}


@pytest.mark.timeout(120)
def test_fallbacks_are_counted_and_lose_nothing(tmp_path):
    texts = records(
        good_java=sample("A.java", 2),
        broken_java="class { ) int = ;; (",
        other_lua="function f(a)\n  a\nend\n",
        odd_py="def f():\n  x\n" + "  # comment\n" * 5000 + "  y",
    )
    out = run(tmp_path, texts, spans="syntax", seq_len=1 << 17)
    found = counts(out)
    assert [found["documents"][key] for key in ("unparsed", "no_grammar", "too_hard_to_parse")] == [1, 1, 1]
    assert (found["examples"]["syntax_fallback"], found["examples"]["infilled"]) == (3, 4)
    assert [text.decode() for text, _ in middles(out)] == [record["content"] for record in texts]


def test_a_piece_inside_one_comment_falls_back(tmp_path):
    out = run(tmp_path, records(A_java="/* " + "word " * 400 + "*/ class A {}"), spans="syntax", seq_len=100)
    examples = counts(out)["examples"]
    assert examples["total"] - 2 <= examples["syntax_fallback"] <= examples["infilled"] == examples["total"]
    assert "unparsed" not in counts(out)["documents"]


def test_c_may_have_errors_around_macros(tmp_path):
    text = sample("a.c", 10) + "EXPORT void API g(void) NOTHROW(1) END\n" + sample("a.c", 10)
    assert syntax.parse(text.encode(), "c").root_node.has_error
    ((_, spans),) = middles(run(tmp_path, records(a_c=text), spans="syntax", seq_len=200))
    assert set.union(*sibling_runs("a.c", text.encode())).issuperset(
        span[:2] for span in spans if span[3] - span[2] > 30
    )
    assert syntax.parse(b"This is @ not C at all, ) but ] prose.", "c") is None


@pytest.mark.parametrize("damage", ["\n) ]\n", "\nif (a {\n"])
@pytest.mark.parametrize("path", SAMPLES)
def test_one_error_costs_only_the_nodes_around_it(path, damage):
    *_, opening, part = SAMPLES[path]
    half = part.replace("#", "1") * 20
    text = (opening + half + damage + half).encode()
    root = syntax.parse(text, languages.of_path(path), path).root_node
    assert root.has_error
    random_number = random.Random(0).random
    for start in (0, len(text) - 300):
        spans = [syntax.choose_nodes(root, start, start + 300, random_number) for _ in range(20)]
        assert all(spans)
        assert set.union(*sibling_runs(path, text)).issuperset(spans)


def test_typescript_that_is_newer_than_its_grammar_keeps_its_spans(tmp_path):
    text = 'export type * from "./a";\ninterface Box<in out T> { value: T }\n' + sample("a.ts")
    assert syntax.parse(text.encode(), "typescript").root_node.has_error
    found = counts(run(tmp_path, records(a_ts=text), spans="syntax", seq_len=200))
    assert "unparsed" not in found["documents"]
    assert found["examples"]["syntax_fallback"] <= 1 < found["examples"]["infilled"]


@pytest.mark.slow
@pytest.mark.timeout(60)
def test_a_long_chain_does_not_stall(tmp_path):
    """Searching from the root for each piece would take minutes."""
    out = run(tmp_path, records(a_py="x = " + "+".join("a" * 500_000)), spans="syntax", format="qwen", seq_len=64)
    assert counts(out)["examples"]["syntax_fallback"] < counts(out)["examples"]["infilled"] / 100


def test_a_table_without_paths_takes_its_language_from_lang(tmp_path):
    out = run(tmp_path, [sample("a.tsx", 2), sample("a.ts", 2)], spans="syntax", lang="typescript")
    assert counts(out)["examples"]["syntax_fallback"] == 0


@pytest.mark.slow
def test_workers_and_neighbours_change_nothing(tmp_path):
    texts = [{"path": path, "content": sample(path, 9)} for path in SAMPLES]
    settings = {"spans": "syntax=0.9,char=0.1", "seq_len": 128, "task_bytes": 2000}
    one, two = run(tmp_path / "1", texts, **settings), run(tmp_path / "2", texts, workers=2, **settings)
    assert len(shard_bytes(one)) > 1
    assert shard_bytes(one) == shard_bytes(two)
    assert middles(run(tmp_path / "3", texts[::-1], **settings)) == middles(one)[::-1]
    assert datakit.verify(two, source=True)["documents"] == len(texts)


@pytest.mark.slow
def test_other_modes_do_not_load_the_parser(tmp_path):
    script = (
        "import sys, datakit; datakit.infill(sys.argv[1], tokenizer=sys.argv[2], out=sys.argv[3], workers=1)\n"
        "print([m for m in sys.modules if 'tree_sitter' in m or m.endswith(('.regrouping', '.repository.making'))])"
    )
    words = [jsonl(tmp_path / "a.jsonl", [small.CODE]), small.folder("gpt2"), tmp_path / "out"]
    assert subprocess.run([sys.executable, "-c", script, *words], capture_output=True, check=True).stdout == b"[]\n"
