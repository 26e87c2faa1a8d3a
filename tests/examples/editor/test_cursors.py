"""Where editor spans start and end."""

import ast
import collections
import json.decoder
from pathlib import Path

import numpy as np

from datakit.arrays.ragged import from_texts
from datakit.examples.editor.cursors import choose_cursors

JAVA = """class A {
    int f(int a,
          int b) {
        if (a > b) {
            a -= b;
        }
        return a;
    }
}
"""


def spans(text, copies=300):
    texts = from_texts([text] * copies)
    cursors = choose_cursors(texts, np.arange(copies, dtype=np.uint64), np.ones(copies, bool))
    firsts = texts.offsets[cursors.documents]
    return list(zip((cursors.starts - firsts).tolist(), (cursors.stops - firsts).tolist(), strict=True))


def middles_from(text, marker):
    return {text[start:stop] for start, stop in spans(text, 3000) if start == text.index(marker)}


def test_a_middle_ends_with_the_line_the_statement_or_the_block():
    method = JAVA[JAVA.index("int f") : -len("\n}\n")]
    assert middles_from(JAVA, "int f") == {"", "int f(int a,", "int f(int a,\n          int b) {", method}
    assert middles_from(JAVA, "if (") == {"", "if (a > b) {", "if (a > b) {\n            a -= b;\n        }"}
    assert middles_from(JAVA, "return") == {"", "return a;"}


def test_line_endings_stay_out_of_a_middle():
    text = JAVA.replace("\n", "\r\n")
    assert middles_from(text, "if (") == {"", "if (a > b) {", "if (a > b) {\r\n            a -= b;\r\n        }"}


def test_the_blocks_of_python_end_where_its_own_parser_says():
    text = Path(json.decoder.__file__).read_text()
    loops = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.If) and not node.orelse]
    found = {text[start:stop] for start, stop in spans(text, 5000)}
    short = [segment for node in loops if len(segment := ast.get_source_segment(text, node)) < 300]
    assert len(short) > 5 and set(short) <= found


def test_cursors_prefer_the_places_where_people_stop():
    text = "total = compute(first, second)\n"
    counts = collections.Counter(start for start, _ in spans(text, 3000))
    assert counts[text.index("first")] > 3 * counts[text.index("irst")] > 0
    assert text.index("\n") not in counts
    assert 0.01 < np.mean([start == stop for start, stop in spans(text, 3000)]) < 0.06


def test_comments_get_few_spans():
    comment = "// The licence says many things, at length.\n" * 20
    code = "int value = compute(first, second, a, b, c);\n" * 20
    assert np.mean([start < len(comment) for start, _ in spans(comment + code)]) < 0.1


def test_no_middle_is_longer_than_the_limit_or_starts_inside_a_character():
    text = ("{\n" + "    größe += 字;\n" * 200 + "x" * 5000 + "\n}\n").encode()
    for start, stop in spans(text):
        assert stop - start <= 700
        text[:start].decode()
