import pytest
import tree_sitter

from datakit.examples.infill import parsing, syntax
from datakit.examples.infill.parsing import GRAMMARS
from tests.examples.infill.samples import sample

pytestmark = pytest.mark.timeout(120)


@pytest.mark.parametrize(
    ("language", "part"),
    [
        ("java", "a <\n"),
        ("java", "- } => "),
        ("rust", "("),
        ("typescript", "`${"),
        ("c", ") a = "),
        ("cpp", "/* "),
        ("python", "  # comment\n"),
    ],
)
def test_the_parser_is_stopped_early_in_pathological_text(monkeypatch, language, part):
    """Left alone, tree-sitter takes minutes or hours for most of these."""
    rounds, pauses = [], parsing._Budget.end_round
    monkeypatch.setattr(parsing._Budget, "end_round", lambda *given: rounds.append(0) or pauses(*given))
    opening = "def f():\n  x\n" if language == "python" else ""
    assert syntax.parse((opening + part * (600_000 // len(part)) + "  y").encode(), language) is None
    assert len(rounds) < 200 * len(GRAMMARS[language])


def test_pausing_the_parser_does_not_change_a_large_files_tree():
    text = sample("A.java", 2500).encode()
    tree = syntax.parse(text, "java")
    assert str(tree.root_node) == str(tree_sitter.Parser(tree.language).parse(text).root_node)


def test_indentation_that_crashes_pythons_grammar_is_kept_from_it():
    text = "".join(" " * n + "if a:\n" for n in range(700)) + " " * 700 + 'f"{a}"\n'
    assert syntax.parse(text.encode(), "python") is None


def test_here_documents_that_crash_rubys_grammar_are_kept_from_it():
    assert syntax.parse(b"x = <<" + b"A" * 1019 + b"\na\n", "ruby") is None
    assert not syntax.parse(b"x = <<~TEXT\n  #{a}\nTEXT\n" * 500, "ruby").root_node.has_error


@pytest.mark.timeout(120, method="thread")  # A signal does not reach a loop in C.
@pytest.mark.parametrize("ending", ["@", "@a(", "@" + "a" * 100_000 + "\n"], ids=len)
def test_kotlins_scanner_ends_on_an_unfinished_annotation(monkeypatch, ending):
    monkeypatch.setattr(parsing, "_SPARE_CHUNKS", 50)
    monkeypatch.setattr(parsing, "_READS_PER_CHUNK", 0.5)  # The budget runs out inside the long one.
    tree = syntax.parse(("val a = 1\n" * 3 + ending).encode(), "kotlin")
    assert (tree is None) == (len(ending) > 100)
