"""One broken record costs only itself, or else a note says what was lost."""

import json

import pytest
import zstandard

from tests.sources.reading import column, noted, outcomes, saved

TEXTS = [f"row {number}" for number in range(40)]


def rows(separator, broken, quote=""):
    lines = [f"{number}{separator}{quote}{text}{quote}" for number, text in enumerate(TEXTS)]
    lines[5] = f"5{separator}{broken}"
    return "\n".join([f"id{separator}text", *lines, ""])


@pytest.mark.parametrize(("quote", "after"), [("", []), ('"', TEXTS[7:])])
@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
def test_an_open_quote_costs_the_rows_up_to_the_next_quote(tmp_path, name, separator, quote, after):
    source = saved(tmp_path, name, rows(separator, '"Hello he said', quote))
    assert outcomes(source) == [*TEXTS[:5], "<malformed>", *after]
    assert column("detail", source)[5].startswith(f"{name}:7: ")
    assert "--quoting none" in column("detail", source)[5]
    assert ("lines up to 8 are lost" if after else "The rest of the file is lost") in noted(source)


def test_the_lines_of_a_cut_text_do_not_become_rows(tmp_path):
    source = saved(tmp_path, "a.csv", 'id,text\n1,a\n2,"def f():\n    x = 1\n    g(x, 2)\n    y = 2')
    assert outcomes(source) == ["a", "<malformed>"]
    assert "a.csv:3: a quote here is never closed. The rest of the file is lost" in noted(source)


def test_an_open_quote_before_more_than_a_record_may_hold(tmp_path):
    source = saved(tmp_path, "a.csv", 'id,text\n1,"a\n' + f"2,{'b' * 1000}\n" * 1200)
    assert outcomes(source, max_document_bytes=1000) == ["<malformed>"]
    assert "The rest of the file is lost" in noted(source, max_document_bytes=1000)


@pytest.mark.timeout(120)
def test_a_quote_that_opens_on_every_line_does_not_stall(tmp_path):
    assert set(outcomes(saved(tmp_path, "a.csv", "id,text\n" + 'x","y\n' * 20_000))) == {"<malformed>"}


def test_stray_quotes_are_refused_until_the_user_says_what_they_are(tmp_path):
    source = saved(tmp_path, "a.tsv", 'id\ttext\n1\t"Wait, she began\n2\tsecond\n3\t30"\n4\t"last"\n')
    assert column("detail", source)[0].startswith("a.tsv:2: quotes join 3 lines")
    assert outcomes(source, quoting="double") == ["Wait, she began\n2\tsecond\n3\t30", "last"]
    assert outcomes(source, quoting="none") == ['"Wait, she began', "second", '30"', '"last"']
    assert noted(source, quoting="none") == ""


@pytest.mark.parametrize(
    "broken", ['"row 5', 'row 5"', '"row "5"', '["row 5"', '"row 5"]', '{"row 5"', '"row 5\\"', "five"]
)
@pytest.mark.parametrize(
    "layout",
    [
        json.dumps,
        lambda records: json.dumps(records, separators=(",", ":")),
        lambda records: json.dumps({"data": records}, indent=2),
        lambda records: "[\n" + ",\n".join(map(json.dumps, records)) + "\n]",
        lambda records: "\n".join(json.dumps(record, indent=1) for record in records),
    ],
)
def test_a_broken_record_of_an_array_costs_itself_or_the_loss_is_said(tmp_path, layout, broken):
    records = [{"id": number, "text": text, "tags": [{"text": "inner"}]} for number, text in enumerate(TEXTS)]
    source = saved(tmp_path, "a.json", layout(records).replace('"row 5"', broken))
    found = outcomes(source)
    if broken == "five":  # Its quotes and brackets match.
        assert found == [*TEXTS[:5], "<malformed>", *TEXTS[6:]]
    else:
        assert found[:5] == TEXTS[:5] and set(found[5:]) == {"<malformed>"}
        assert "further records in it are lost" in noted(source)


def test_an_array_that_cannot_be_entered_again_says_so(tmp_path):
    source = saved(tmp_path, "a.json", '["a", b", "c", "d"]')
    assert outcomes(source) == ["a", "<malformed>"]
    assert "further records in it are lost" in noted(source)


def test_zstd_with_a_long_window_or_a_skippable_frame(tmp_path):
    parameters = zstandard.ZstdCompressionParameters(window_log=31)
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    data = packer.compress(b'{"text": "a"}\n') + packer.flush()
    for start in (b"", b"\x50\x2a\x4d\x18\4\0\0\0size"):
        assert outcomes(saved(tmp_path, "a.jsonl.zst", start + data)) == ["a"]
