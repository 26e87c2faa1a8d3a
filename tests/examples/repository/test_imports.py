import pytest

from tests.examples.repository.support import files_of, infill, shown, table


def order(tmp_path, files):
    (example,) = shown(infill(tmp_path, table(r=files), rate=0))
    return [path for path, _ in files_of(example)[1]]


def test_java_files_follow_their_imports(tmp_path):
    files = {
        "app/A.java": "package app;\nimport lib.B.Inner;\nimport java.util.List;\nclass A {}",
        "app/Z.java": "package app;\n/*\n * import app.A;\n */\nclass Z {}",
        "src/lib/B.java": "/** In this package there is B. */ package lib; import static lib.C.f;\nclass B {}",
        "src/lib/C.java": "package lib;\n  import util.*;\nimport app.Z;\nclass C {}",
        "util/D.java": "package util;\nimport util.E;\nimport util.*;\nclass D {}",
        "util/E.java": "package util;\nclass E {}",
    }
    assert [path[-6] for path in order(tmp_path, files)] == list("EDZCBA")


def test_python_files_follow_their_imports(tmp_path):
    files = {
        "a.py": "import os, pkg.b as b  # import z\n",
        "src/pkg/__init__.py": "from .json import x\n",
        "src/pkg/b.py": "from . import (\n    c,  # a comment\n    d as e,\n)\n",
        "src/pkg/c.py": "def f():\n    from pkg.sub.e import g\n",
        "src/pkg/d.py": "try: from pkg import VERSION\nexcept ImportError: pass\n",
        "src/pkg/json.py": "x = 1\n",
        "src/pkg/sub/e.py": "import json\nfrom ..sub import \\\n    f\n",
        "src/pkg/sub/f.py": "important = 1\n",
        "z.py": "import a\n",
    }
    stems = [path.rpartition("/")[2][:-3] for path in order(tmp_path, files)]
    assert stems == ["f", "e", "c", "json", "__init__", "d", "b", "a", "z"]


def test_of_two_modules_with_one_name_the_nearer_is_meant(tmp_path):
    files = {"one/a.py": "import util", "one/util.py": "x", "two/a.py": "import util", "two/util.py": "y"}
    assert order(tmp_path, files) == ["one/util.py", "one/a.py", "two/util.py", "two/a.py"]


@pytest.mark.timeout(120)
def test_cycles_and_long_chains(tmp_path):
    files = {f"m{n:04}.py": f"import m{(n + 1) % 1500:04}" for n in range(1500)} | {"a.py": "import m0000"}
    (example,) = shown(infill(tmp_path, table(r=files), rate=0, seq_len=1 << 16))
    assert [path for path, _ in files_of(example)[1]] == sorted(files, reverse=True)
