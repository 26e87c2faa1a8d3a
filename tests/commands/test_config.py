"""--config on the command line."""

import pytest

from tests.outputs import command, jsonl


@pytest.mark.slow
def test_a_config_that_can_be_read_only_once_names_the_folder_of_the_summary(tmp_path):
    source = jsonl(tmp_path / "in.jsonl", ["some text"])
    done = command("clean", source, "--config", "/dev/stdin", cwd=tmp_path, stdin='out = "chosen"')
    assert done.returncode == 0, done.stderr
    assert "chosen" in done.stdout
