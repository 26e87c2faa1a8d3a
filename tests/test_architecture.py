"""What importing datakit costs, and offers. `lint-imports` checks the layers."""

import subprocess
import sys

import datakit


def loaded_by(code):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", code], capture_output=True, text=True, check=True
    )
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_the_trainers_are_an_attribute_as_the_manual_spells_it():
    assert "torch" not in loaded_by("import datakit; assert callable(datakit.trainers.train)")


def test_help_imports_no_heavy_library():
    loaded = loaded_by("import sys; sys.argv[1:] = ['--help']; from datakit.cli.main import main; main()")
    assert "typer" in loaded
    assert not loaded & {"numpy", "numba", "pyarrow", "polars", "tokenizers", "torch", "huggingface_hub", "fsspec"}


def test_the_public_names_are_these_and_none_imports_a_training_stack():
    functions = ["adapt", "clean", "collate", "export", "infill", "infill_prompt", "pack", "tokenize", "verify"]
    assert datakit.__all__ == ["DatakitError", "Loader", "PackedDataset", *functions]
    loaded = loaded_by(
        "import datakit; [getattr(datakit, name) for name in datakit.__all__ if name != 'PackedDataset']"
    )
    assert "numba" in loaded
    assert not loaded & {"torch", "jax", "transformers", "datasets"}
