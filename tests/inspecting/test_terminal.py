import os
import re
import subprocess
import sys

from hypothesis import given
from hypothesis import strategies as st

from datakit.inspecting.report import shortened
from tests.inspecting import support
from tests.inspecting.support import command, inspected

COLOUR = {"FORCE_COLOR": "1"}
STYLE = re.compile("\x1b\\[[0-9;]+m")


def test_sentinels_and_middles_have_their_colours(made):
    (sample,) = inspected(made / "examples", "--samples", 1)["samples"]
    text = command("inspect", made / "examples", "--row", sample["row"], "--full", env=COLOUR)
    parts = sample["examples"][0]["parts"]
    middles = "".join(part["text"] for part in parts if part["role"] == "middle").replace("\n", "")
    assert "".join(re.findall("\x1b\\[30;42m(.*?)\x1b", text)) == middles + "middle"  # The last is the legend's.
    assert "\x1b[1;35m<mask_1>\x1b[0m" in text
    plain = command("inspect", made / "examples", "--row", sample["row"], "--full")
    assert "\x1b" not in plain and plain in STYLE.sub("", text)


def test_trained_tokens_are_green(made):
    green = "".join(re.findall("\x1b\\[32m(.*?)\x1b", command("inspect", made / "chats", env=COLOUR)))
    assert "answer 1" in green and "question" not in green


def test_the_data_stays_text(made):
    shown = command("inspect", made / "odd", "--full", env=COLOUR)
    step = command("inspect", made / "odd", "--step", 1, "--global-batch-size", 1)
    assert "\x1b[31m" not in shown
    for text in STYLE.sub("", shown), step, command("inspect", made / "odd", "--json"):
        assert text.replace("\n", "").isprintable()
        assert "\nname.py" not in text
    assert support.MARKUP in shown and r"\x1b[2J\x1b]0;title\x07\x9b31m\u202e" in shown
    assert "\x1b[1;35m<eom>" not in shown  # It only looks like a sentinel.


def test_the_default_folder_on_an_ascii_terminal(made, tmp_path):
    (tmp_path / "datakit-out").mkdir()
    (tmp_path / "datakit-out/examples").symlink_to(made / "examples")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONIOENCODING": "ascii"}, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "datakit", "inspect"], **options)
    assert done.returncode == 0, done.stderr
    assert r"gr\xf6\xdfe" in done.stdout and "####" in done.stdout
    assert not re.search(r"\| +(pandas|torch|polars)$", done.stderr, re.MULTILINE)  # Each would slow its start.


@given(st.lists(st.integers(0, 900), min_size=1, max_size=30))
def test_shortening_says_how_much_it_leaves_out(widths):
    text = "\n".join("x" * width for width in widths)
    head, remark, tail = shortened(text, full=False)
    assert text.startswith(head) and text.endswith(tail) and len(head + tail) < 1500
    count = int(re.sub(r"\D", "", remark) or 0)
    if "line" in remark:
        assert (head + tail).count("\n") - 1 + count == text.count("\n")
    else:
        assert len(head + tail) + count == len(text)
    assert shortened(text, full=True) == (text, "", "")
