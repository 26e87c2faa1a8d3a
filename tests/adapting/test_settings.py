import pytest

from datakit.adapting.settings import read_flags
from datakit.errors import UsageError


def request(tmp_path, config, **flags):
    (tmp_path / "adapt.toml").write_text(config)
    return read_flags({"model": "owner/name", "out": "out", "config": tmp_path / "adapt.toml", **flags})


def test_flags_win_over_the_file_and_the_file_over_the_defaults(tmp_path):
    config = 'max-time = "10m"\nlang = "go"\n[clean]\nredact = false\n[infill]\nseq-len = 256\n'
    found = request(tmp_path, config, lang="java", seq_len=512)
    assert (found.clean["lang"], found.clean["redact"], found.clean["filters"]) == (("java",), False, "strict")
    assert (found.infill["seq_len"], found.train["time_budget"], found.eval["max_time"]) == (512, "10m", "5m")
    assert request(tmp_path, config).infill["seq_len"] == 256


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("[trian]\nlr = 1", 'Did you mean "train"'),
        ("[train]\nlora_rnak = 1", r'in \[train\]: unknown setting "lora_rnak"'),
        ("lr = 0.1", r"Put it under \[train\]"),
        ("[infill]\ntokenizer = 'other'", 'adapt decides "tokenizer"'),
        ("[eval]\ntasks = 'cursr'", 'no task "cursr"'),
        ("[eval]\nmax_time = 'soon'", r"max_time in \[eval\] cannot be"),
        ("[clean]\nvalid_fraction = 0", "between 0 and 1"),
        ("max_time = '0s'", "above 0"),
    ],
)
def test_a_mistake_in_any_stage_shows_at_once(tmp_path, config, message):
    with pytest.raises(UsageError, match=message):
        request(tmp_path, config)
