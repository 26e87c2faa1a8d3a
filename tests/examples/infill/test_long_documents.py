"""Very long documents."""

import subprocess
import sys

import pytest

from datakit.examples.infill import making
from tests import tokenizers as small
from tests.examples.support import counts, run
from tests.outputs import shard_bytes

PEAK_MEMORY = """
import sys, datakit
datakit.infill(sys.argv[1], tokenizer=sys.argv[2], out=sys.argv[3], engine="tokenizers", filters="none", workers=1)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.parametrize("repo_level", [False, True])
def test_making_examples_in_groups_changes_nothing(tmp_path, monkeypatch, repo_level):
    records = [{"path": "a.py", "content": small.CODE}, {"path": "b.py", "content": "x = 1"}]
    settings = {"seq_len": 100, "rate": 0.5, "spans": "char,syntax", "repo_level": repo_level}
    whole = run(tmp_path / "whole", records, **settings)
    monkeypatch.setattr(making, "GROUP_TOKENS", 500)
    grouped = run(tmp_path / "grouped", records, **settings)
    assert shard_bytes(grouped) == shard_bytes(whole)
    assert counts(grouped) == counts(whole)


@pytest.mark.slow
def test_a_long_document_needs_little_memory_on_the_reference_engine(tmp_path):
    """In one call, the engine alone would take over 1 GB for it."""
    (tmp_path / "code").mkdir()
    (tmp_path / "code/long.py").write_text(small.CODE * (8_000_000 // len(small.CODE)))
    arguments = [tmp_path / "code", small.folder("gpt2"), tmp_path / "out"]
    kilobytes = int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, *arguments]))
    assert kilobytes < 800_000
