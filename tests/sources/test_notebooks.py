import json

import pytest

import datakit
from tests.sources.reading import documents, jsonl, noted, outcomes, saved, write

CELLS = [
    {"cell_type": "markdown", "source": ["# Title\n", "\n", "Words"]},
    {"cell_type": "code", "source": ["%matplotlib inline\n", "!pip list\n", "x = (7\n", "  % 2)"], "outputs": ["OUT"]},
    {"cell_type": "code", "source": []},
    {"cell_type": "code", "source": "%%bash\nls"},
]
NOTEBOOK = json.dumps({"cells": CELLS, "metadata": {}, "nbformat": 4}, indent=1)
SCRIPT = "# # Title\n#\n# Words\n\n# %matplotlib inline\n# !pip list\nx = (7\n  % 2)\n\n# %%bash\n# ls\n"


def test_a_file_and_a_row_become_the_same_script(tmp_path):
    rows = jsonl({"content": NOTEBOOK, "path": "a.ipynb"}, {"content": SCRIPT, "path": "b.py"})
    found = documents(saved(tmp_path, "a.ipynb", NOTEBOOK), saved(tmp_path, "a.jsonl", rows))
    assert [(row["content"], row["language"]) for row in found] == [(SCRIPT, "python")] * 3
    compile(SCRIPT, "a.py", "exec")


@pytest.mark.parametrize(
    ("metadata", "language", "mark"),
    [({"kernelspec": {"language": "C++17"}}, "cpp", "//"), ({"language_info": {"name": "R"}}, "r", "#")],
)
def test_the_kernel_s_language_and_the_old_layout(tmp_path, metadata, language, mark):
    cells = [{"cell_type": "heading", "source": "Title"}, {"cell_type": "code", "input": ["!done"]}]
    [row] = documents(saved(tmp_path, "a.ipynb", json.dumps({"worksheets": [{"cells": cells}], "metadata": metadata})))
    assert (row["content"], row["language"]) == (f"{mark} Title\n\n!done\n", language)


def test_a_broken_notebook_is_dropped_and_an_unselected_one_is_named(tmp_path):
    write(tmp_path, {"a.ipynb": NOTEBOOK[:50], "b.ipynb": '{"cells": [1]}', "c.py": "x"})
    assert outcomes(tmp_path) == ["<broken_notebook>", "<broken_notebook>", "x"]
    assert "--lang jupyter" in noted(tmp_path, lang=("python",))


def test_verify_rebuilds_the_script(tmp_path):
    datakit.infill(saved(tmp_path, "a.ipynb", NOTEBOOK), out=tmp_path / "out", workers=1)
    assert datakit.verify(tmp_path / "out", source=True)["documents"] == 1


def script(tmp_path, *cells, **more):
    cells = [{"cell_type": "code", "source": cell} for cell in cells]
    return outcomes(saved(tmp_path, "a.ipynb", json.dumps({"cells": cells} | more)))[0]


@pytest.mark.parametrize(
    "code",
    [
        'label = ("%d crates"\n         %count)',
        "same = (a\n        != b)",
        "rest = total \\\n    %size",
        'text = """\n%matplotlib\n!important "quoted"\n"""',
        "text = '''it's (\n!x'''",
        "opening = '('  # (\nrest = a %b\nis_odd = a != b",
        "ready = done  # Really?",
    ],
)
def test_python_is_never_changed(tmp_path, code):
    compile(code, "cell", "exec")
    assert script(tmp_path, f"!echo 'open (\n{code}\n%time f()") == f"# !echo 'open (\n{code}\n# %time f()\n"


@pytest.mark.parametrize(
    "magic",
    [
        "!pip install a \\\n    b",
        "! ls",
        "!{tool} -v",
        "!!ls",
        "%R x",
        "files = !ls",
        "a, b = %time f()",
        "f?",
        "??os.path",
    ],
)
def test_whatever_only_ipython_understands_is_a_comment(tmp_path, magic):
    lines = script(tmp_path, f"{magic}\ntotal = 1").splitlines()
    assert [line for line in lines if not line.lstrip().startswith("#")] == ["total = 1"]


def test_the_lines_of_version_2_have_no_ends_of_their_own(tmp_path):
    assert (
        script(tmp_path, ["a = 1", "b = 2"], nbformat=2) == script(tmp_path, ["a = 1\n", "b = 2"]) == "a = 1\nb = 2\n"
    )


@pytest.mark.parametrize("language", ["Jupyter Notebook", "Python", "JSON", None])
def test_a_table_s_notebook_is_known_by_its_path_whatever_its_language(tmp_path, language):
    row = {"content": NOTEBOOK, "path": "a.ipynb", "language": language}
    assert outcomes(saved(tmp_path, "a.jsonl", jsonl(row))) == [SCRIPT]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (
            "if colab:\n    !pip install a\n    %cd a\nx = 1",
            "if colab:\n    pass  # !pip install a\n    # %cd a\nx = 1\n",
        ),
        ("for a in b:  # Why.\n\n    # So.\n    !rm {a}", "for a in b:  # Why.\n\n    # So.\n    pass  # !rm {a}\n"),
        ("try:\n    %load_ext a\nexcept E:\n    !b", "try:\n    pass  # %load_ext a\nexcept E:\n    pass  # !b\n"),
        ("if a:\n    !ls\n    x = 1\n    !ls", "if a:\n    # !ls\n    x = 1\n    # !ls\n"),
        ("if a: b()\n!ls", "if a: b()\n# !ls\n"),
        ("found['a'] = !ls\nfound['b'] %= 2", "# found['a'] = !ls\nfound['b'] %= 2\n"),
        ("#@title Setup\n%%bash\nls -l /", "# #@title Setup\n# %%bash\n# ls -l /\n"),
    ],
)
def test_the_script_is_still_python(tmp_path, cell, expected):
    assert script(tmp_path, cell) == expected
    compile(expected, "cell", "exec")
