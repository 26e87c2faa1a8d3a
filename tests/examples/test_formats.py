"""Each format against its order as its source gives it, and formats of the user's own."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import datakit
from datakit.errors import UsageError
from datakit.examples.formats import FORMATS, default_format, named_format
from tests import tokenizers as small
from tests.examples.support import Speller, counts, run
from tests.outputs import examples

# examples/formats.py names the sources. $ is the end-of-text token.
PIPED = "«<|fim_prefix|>»P«<|fim_suffix|>»S«<|fim_middle|>»M$", "«<|fim_prefix|>»«<|fim_suffix|>»S«<|fim_middle|>»PM$"
ORDERS = {
    "starcoder": ("«<fim_prefix>»P«<fim_suffix>»S«<fim_middle>»M$", "«<fim_prefix>»«<fim_suffix>»S«<fim_middle>»PM$"),
    "qwen": PIPED,
    "codegemma": PIPED,
    "deepseek": ("«<\uff5cfim\u2581begin\uff5c>»P«<\uff5cfim\u2581hole\uff5c>»S«<\uff5cfim\u2581end\uff5c>»M$",),
    "codellama": ("«▁<PRE>»P«▁<SUF>»S«▁<MID>»M«▁<EOT>»$", "«▁<PRE>»«▁<SUF>»S«▁<MID>»PM«▁<EOT>»$"),
    "codestral": ("«[SUFFIX]»S«[PREFIX]»PM$",),
    "codegen": ("P«<mask_1>»S«<|endoftext|>»«<sep>»«<mask_1>»M«<eom>»$",),
    "incoder": ("P«<|mask:0|>»S«<|mask:0|>»M«<|endofmask|>»$",),
    "seed-coder": ("«<[fim-suffix]>»S«<[fim-prefix]>»P«<[fim-middle]>»M$",),
    "mellum": ("«<fim_suffix>»S«<fim_prefix>»P«<fim_middle>»M$",),
    "qwen-suffix-first": ("«<|fim_suffix|>»S«<|fim_prefix|>»P«<|fim_middle|>»M$",),
}
TWO_SPANS = {
    "codegen": "P«<mask_1>»B«<mask_2>»S«<|endoftext|>»«<sep>»«<mask_1>»M«<eom>»«<mask_2>»N«<eom>»$",
    "incoder": "P«<|mask:0|>»B«<|mask:1|>»S«<|mask:0|>»M«<|endofmask|>»«<|mask:1|>»N«<|endofmask|>»$",
}
TEXTS = [f"def f{n}(a):\n    return é + a  # <fim_middle>[PREFIX]</s>" for n in range(24)]


def written_out(order, speller, parts, tokenizer):
    """The ids of an order. Each part is tokenized on its own, and only the prefix gets an implicit space."""
    ids = [speller.tokenizer.token_to_id("<s>")] if tokenizer == "llama2" else []
    for sentinel, letter in re.findall(r"«(.+?)»|(.)", order):
        if letter == "P":
            ids += speller.tokenizer.encode(parts["P"], add_special_tokens=False).ids
        elif letter in parts:
            ids += speller.ids(parts[letter])
        else:
            ids.append(
                speller.tokenizer.token_to_id(sentinel or ("</s>" if tokenizer == "llama2" else "<|endoftext|>"))
            )
    return ids


def ways_to_read(order, shown, text):
    """The parts that would give this text. Where no sentinel divides prefix and middle, there are several."""
    pattern = re.sub(r"«.+?»|PM|.", lambda m: _pattern(m[0]), order)
    if not (match := re.fullmatch(f"(?:«<s>»)?{pattern}", shown)):
        return []
    parts = match.groupdict()
    joined = "PM" in parts
    if (first := parts.get("PM" if joined else "P")).startswith(" "):
        first = parts["PM" if joined else "P"] = first[1:]
    ways = [parts | {"P": first[:n], "M": first[n:]} for n in range(len(first))] if joined else [parts]
    return [way for way in ways if "".join(way.get(letter, "") for letter in "PMBNS") == text]


def _pattern(item):
    return "«[^»]+»" if item == "$" else re.escape(item) if item[0] == "«" else f"(?P<{item}>[^«]*)"


def test_every_format_is_covered():
    assert ORDERS.keys() == FORMATS.keys()


@pytest.mark.parametrize("tokenizer", ["gpt2", "llama2"])
@pytest.mark.parametrize("format", ORDERS)
def test_examples_have_the_order_of_the_source(tmp_path, format, tokenizer):
    out = run(tmp_path, TEXTS, tokenizer, format=format, seq_len=256)
    speller, orders, seen = Speller(out), [*ORDERS[format], *[TWO_SPANS.get(format)] * (format in TWO_SPANS)], set()
    for text, example in zip(TEXTS, examples(out), strict=True):
        ids = example["input_ids"]
        shown = speller.show(ids)
        fitting = [
            order
            for order in orders
            if any(written_out(order, speller, way, tokenizer) == ids for way in ways_to_read(order, shown, text))
        ]
        assert fitting or "«<mask_3>»" in shown or "«<|mask:2|>»" in shown, shown
        seen.update(fitting)
    assert seen == set(orders)


@pytest.mark.parametrize("format", ORDERS)
@settings(max_examples=5)
@given(
    texts=st.lists(small.texts.filter(bool), min_size=1, max_size=6),
    tokenizer=st.sampled_from(["llama3", "mistral"]),
    seq_len=st.integers(20, 120),
    seed=st.integers(0, 1000),
)
def test_the_round_trip_is_lossless_in_every_span_mode(tmp_path_factory, format, texts, tokenizer, seq_len, seed):
    records = [{"path": "a.py", "content": text} for text in [*texts, small.CODE[seed : seed + 500], small.CODE]]
    spans = "char,token,line,syntax"
    folder = tmp_path_factory.mktemp("trip")
    out = run(folder, records, tokenizer, format=format, seq_len=seq_len, seed=seed, spans=spans, rate=0.8)
    assert datakit.verify(out, source=True)["documents"] == len(records)
    assert counts(out)["examples"]["infilled"] > 20


def test_the_default_is_the_format_whose_sentinels_the_tokenizer_has():
    assert default_format({"<fim_prefix>", "<fim_suffix>", "<fim_middle>"}, {}).name == "starcoder"
    assert default_format({"[SUFFIX]", "[PREFIX]"}, {}).name == "codestral"
    assert default_format({"<fim_prefix>"}, {}).name == "codegen"


def test_a_format_from_toml(tmp_path):
    (own := tmp_path / "own.toml").write_text(
        'name = "mine"\n'
        'psm = ["<a>", "{prefix}", "<b>", "{suffix}", "<c>", "{middle}", "<d>"]\n'
        'spm = ["<b>", "{suffix}", "<a>", "{prefix}", "<c>", "{middle}"]\n'
    )
    out = run(tmp_path, TEXTS, format=own)
    speller, orders = Speller(out), ["«<a>»P«<b>»S«<c>»M«<d>»$", "«<b>»S«<a>»P«<c>»M$"]
    shown = [speller.show(example["input_ids"]) for example in examples(out)]
    fitting = [[o for o in orders if ways_to_read(o, each, text)] for each, text in zip(shown, TEXTS, strict=True)]
    assert all(fitting)
    assert {found[0] for found in fitting} == set(orders)
    own.unlink()  # The output holds the format itself.
    assert datakit.verify(out, source=True)["documents"] == len(TEXTS)
    assert speller.show(datakit.infill_prompt("p", "s", tokenizer=out, order="spm")) == "«<b>»s«<a>»p«<c>»"


def test_a_format_from_toml_with_several_spans(tmp_path):
    (own := tmp_path / "own.toml").write_text(
        'max_spans = 2\nfirst_number = 7\npsm = [["{prefix}", "<gap{n}>"], "{suffix}", ["<fill{n}>", "{middle}"]]'
    )
    out = run(tmp_path, TEXTS, format=own)
    speller = Speller(out)
    assert {" ".join(speller.split(example["input_ids"])[0]) for example in examples(out)} == {
        "<gap7> <fill7> <|endoftext|>",
        "<gap7> <gap8> <fill7> <fill8> <|endoftext|>",
    }
    assert datakit.verify(out, source=True)["documents"] == len(TEXTS)


@pytest.mark.parametrize(
    ("toml", "problem"),
    [
        ("", "no psm order"),
        ("psm = [", "not valid TOML"),
        ('psm = "<a>"', "must be of type list"),
        ('pms = ["<a>"]', 'unknown key "pms"'),
        ('psm = ["<a>", 1]', "holds texts"),
        ('psm = ["<a>", "{prefix}", "<b>", "{middle}"]', "once each"),
        ('psm = ["<a>", "{prefix}", "{suffix}", "<b>", "{middle}"]', "need a sentinel between"),
        ('max_spans = 2\npsm = ["{prefix}", "<a>", "{suffix}", "<b>", "{middle}"]', "in lists"),
        ('max_spans = 17\npsm = ["{prefix}", "<a>", "{suffix}", "<b>", "{middle}"]', "from 1 to 16"),
        (
            'psm = ["{prefix}", "<a>", "{suffix}", "<b>", "{middle}"]\n'
            'spm = ["{suffix}", "<a>", "{prefix}", "<b>", "{middle}"]',
            "told apart",
        ),
    ],
)
def test_a_format_that_cannot_be_undone_is_refused(tmp_path, toml, problem):
    (own := tmp_path / "own.toml").write_text(toml)
    with pytest.raises(UsageError, match=f"own.toml.*{problem}"):
        named_format(str(own))


def test_a_sentinel_that_is_a_piece_of_ordinary_text_is_refused(tmp_path):
    (own := tmp_path / "own.toml").write_text('psm = ["<a>", "{prefix}", "e", "{suffix}", "<c>", "{middle}"]')
    with pytest.raises(UsageError, match='"e" is an ordinary token'):
        run(tmp_path, TEXTS, format=own)


def test_an_unknown_format_gets_a_suggestion():
    with pytest.raises(UsageError, match="starcoder"):
        named_format("starcode")
