import ast
import subprocess
import sys
from pathlib import Path

import datakit

ROOT = Path(__file__).parent.parent
STAGES = {"sources", "filters", "tokenization", "infilling", "packing", "cleaning"}
COMPOSERS = {"jobs", "loading", "inspecting", "exporting"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def height(part):
    return {"cli": 4, "trainers": 3}.get(part, 2 if part in COMPOSERS else 1 if part in STAGES else 0)


def test_imports_point_one_way():
    wrong = []
    for top in ("datakit", "trainers", "cli"):
        for path in set((ROOT / top).rglob("*.py")) - {ROOT / "datakit/__init__.py"}:
            own = path.relative_to(ROOT).parts[top == "datakit"]
            for package, part, *_ in (f"{name}.".split(".") for name in imports(path)):
                upwards = height(part) > height(own) or (own in STAGES and part in STAGES - {own})
                if (package == "datakit" and upwards) or (top == "datakit" and package in ("torch", "jax")):
                    wrong.append(f"{path.relative_to(ROOT)} imports {package}.{part}")
    assert wrong == []


def loaded_by(code):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", code], capture_output=True, text=True, check=True
    )
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_help_imports_no_heavy_library():
    loaded = loaded_by("import sys; sys.argv[1:] = ['--help']; from datakit.cli.main import main; main()")
    assert "typer" in loaded
    assert not loaded & {"numpy", "numba", "pyarrow", "polars", "tokenizers", "torch", "huggingface_hub", "fsspec"}


def test_the_public_names_are_these_and_none_imports_a_training_stack():
    names = ["DatakitError", "Loader", "clean", "export", "infill", "infill_prompt", "pack", "tokenize", "verify"]
    assert datakit.__all__ == names
    loaded = loaded_by("import datakit; assert all(callable(getattr(datakit, name)) for name in datakit.__all__)")
    assert "numba" in loaded
    assert not loaded & {"torch", "jax", "transformers", "datasets"}
