"""--repo-level: the layouts, the order of files, and that nothing is lost."""

import json
import re
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import datakit
from datakit.errors import DatakitError, UsageError
from datakit.examples.repository import making as repositories
from tests import tokenizers as small
from tests.examples.repository.support import TWO, corpus, files_of, infill, shown, table
from tests.examples.support import Speller, counts
from tests.outputs import examples, jsonl


@pytest.mark.parametrize(
    ("format", "settings", "expected"),
    [
        ("starcoder", {"rate": 0}, "«<repo_name>»r«<file_sep>»a.py\none\n«<file_sep>»b.py\ntwo\n"),
        (
            "starcoder",
            {"spm_rate": 0},
            "«<repo_name>»r«<file_sep>»a.py\none\n«<file_sep>»«<fim_prefix>»b.py\n{P}«<fim_suffix>»{S}«<fim_middle>»{M}",
        ),
        (
            "starcoder",
            {"spm_rate": 1},
            "«<repo_name>»r«<file_sep>»a.py\none\n«<file_sep>»«<fim_prefix>»«<fim_suffix>»{S}«<fim_middle>»b.py\n{P}{M}",
        ),
        ("qwen", {"rate": 0}, "«<|repo_name|>»r\n«<|file_sep|>»a.py\none\n\n«<|file_sep|>»b.py\ntwo\n"),
        (
            "qwen",
            {"spm_rate": 0},
            "«<|repo_name|>»r\n«<|file_sep|>»a.py\none\n\n«<|file_sep|>»b.py\n"
            "«<|fim_prefix|>»{P}«<|fim_suffix|>»{S}«<|fim_middle|>»{M}",
        ),
    ],
)
@pytest.mark.parametrize(("tokenizer", "frame"), [("qwen2", "{}«<|endoftext|>»"), ("llama2", "«<s>»{}«</s>»")])
def test_the_layouts_are_those_of_their_sources(tmp_path, format, settings, expected, tokenizer, frame):
    (example,) = shown(infill(tmp_path, TWO, tokenizer, format=format, **settings))
    text = "two\n"
    cuts = [{"P": text[:a], "M": text[a:b], "S": text[b:]} for a in range(4) for b in range(a + 1, 5)]
    assert example in [frame.format(expected.format(**cut)) for cut in cuts]


@pytest.mark.slow
@settings(max_examples=50)
@given(
    texts=st.lists(
        small.texts.filter(bool) | st.integers(1, 600).map(lambda n: small.CODE[n : 2 * n]), min_size=1, max_size=8
    ),
    tokenizer=st.sampled_from(["gpt2", "llama3", "digits", "qwen2", "prefix-space", "llama2", "mistral"]),
    format=st.sampled_from(["starcoder", "qwen"]),
    spans=st.sampled_from(["char", "token", "line", "syntax"]),
    seq_len=st.integers(40, 300),
    attempts=st.sampled_from([8, 8, 0]),
    fill=st.booleans(),
)
def test_the_round_trip_is_lossless(tmp_path_factory, texts, tokenizer, format, spans, seq_len, attempts, fill):
    texts = [unicodedata.normalize("NFC", re.sub("[«»▁]", "x", text)) for text in texts]
    records = [{"repo": f"é{n % 2}", "path": f"d/{n}.py", "content": text} for n, text in enumerate(texts)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(repositories, "ATTEMPTS", attempts)  # At 0, every example takes the last resort.
        folder = tmp_path_factory.mktemp("trip")
        out = infill(folder, records, tokenizer, format=format, spans=spans, seq_len=seq_len, rate=0.7, fill_rows=fill)
    speller, pieces = Speller(out), {}
    for example in examples(out):
        assert len(example["input_ids"]) <= seq_len
        name, files = files_of(speller.show(example["input_ids"]))
        assert files[0][0] == records[int(example["source"].rpartition(":")[2]) - 1]["path"]
        for n, (path, text) in enumerate(files):
            assert pieces.setdefault((name, path), {}).setdefault(0 if n else example["piece"], text) is text
    rebuilt = {key: "".join(own[n] for n in range(len(own))) for key, own in pieces.items()}
    assert rebuilt == {(each["repo"], each["path"]): each["content"] for each in records}
    assert datakit.verify(out, source=True)["documents"] == len(records)


@pytest.mark.parametrize(("tokenizer", "format"), [("gpt2", "starcoder"), ("qwen2", "qwen"), ("mistral", "qwen")])
def test_a_path_and_its_text_have_the_ids_of_one_text(tmp_path, tokenizer, format):
    records = table(r={f"f{n}.py": "\n" * (n % 3) + small.CODE[40 * n : 50 * n + 9] + "\n" for n in range(40)})
    out = infill(tmp_path, records, tokenizer, format=format, seq_len=256, spm_rate=0)
    speller = Speller(out)
    for example in examples(out):
        assert all(gap == speller.ids(speller.text(gap)) for gap in speller.split(example["input_ids"])[1])


def test_only_long_files_are_divided_and_only_the_repository_ends(tmp_path):
    files = {f"f{n:02}.py": small.CODE[: 3000 if n % 7 == 3 else 20 + 9 * n] for n in range(30)}
    found = shown(infill(tmp_path, table(r=files), rate=0, seq_len=400))
    paths = [path for example in found for path, _ in files_of(example)[1]]
    assert {path for path in paths if paths.count(path) > 1} == {path for path in files if len(files[path]) == 3000}
    assert [files_of(each)[1][-1][0] for each in found if each.endswith("«<|endoftext|>»")] == ["f29.py"]


@pytest.mark.timeout(120)
def test_tokens_that_straddle_characters_for_longer_than_a_row(tmp_path):
    vocab = {text: i for i, text in enumerate([*pre_tokenizers.ByteLevel.alphabet(), "©Ã"])}
    tokenizer = Tokenizer(models.BPE(vocab, [("©", "Ã")]))  # It joins the end of one é to the start of the next.
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    source, out = jsonl(tmp_path / "a.jsonl", table(r={"a": "x", "b": "a " + "é" * 200})), tmp_path / "out"
    datakit.infill(source, out=out, tokenizer=tmp_path, seq_len=40, repo_level=True, filters="none", workers=1)
    assert datakit.verify(out, source=True)["documents"] == 2


@pytest.mark.parametrize("tokenizer", small.OPAQUE)
def test_tokenizers_whose_ids_do_not_spell_the_text(tmp_path, tokenizer):
    out = infill(tmp_path, corpus(2), tokenizer, seq_len=100, format="qwen", spans="char,token,line,syntax", rate=0.5)
    assert datakit.verify(out)["rows"] > 10
    assert counts(out)["documents"]["kept"] == 10


def test_every_document_is_accounted_for(tmp_path):
    records = [
        *table(r={"a.py": "one", "empty.py": "", "p" * 300: "x", "z.py": "word " * 200}),
        {"path": "b.py", "content": "no repository"},
        {"content": "neither"},
    ]
    out = infill(tmp_path, records, seq_len=100, max_tokens=100, rate=0)
    assert counts(out)["documents"]["dropped"] == {"empty": 1, "path_too_long": 1, "too_many_tokens": 1, "no_path": 1}
    assert counts(out)["documents"]["without_repository"] == 1
    assert shown(out) == [
        "«<repo_name>»r«<file_sep>»a.py\none«<|endoftext|>»",
        "«<repo_name>»table«<file_sep>»b.py\nno repository«<|endoftext|>»",
    ]
    assert datakit.verify(out, source=True)["documents"] == 2


def test_what_cannot_work_is_refused(tmp_path):
    with pytest.raises(UsageError, match="codegen has no layout for repositories"):
        infill(tmp_path, TWO, format="codegen")
    with pytest.raises(UsageError, match="--seq-len 16"):
        infill(tmp_path, TWO, seq_len=16)
    with pytest.raises(DatakitError, match="needs each file's path or repository"):
        infill(tmp_path, ["just text"])
    assert not (tmp_path / "out").exists()


def test_fill_rows_divides_files_that_would_leave_rows_half_empty(tmp_path):
    records = [{"repo": "r", "path": f"{n}.py", "content": small.CODE[n:][:3000]} for n in range(60)]
    fills = []
    for fill_rows in (False, True):
        out = tmp_path / str(fill_rows)
        flags = {"repo_level": True, "format": "qwen", "filters": "none", "pack": True, "fill_rows": fill_rows}
        data = tmp_path / "data.jsonl"
        data.write_text("".join(json.dumps(record) + "\n" for record in records))
        fills.append(datakit.infill(data, out=out, tokenizer=small.folder("gpt2"), **flags)["counts"]["rows"]["fill"])
        assert datakit.verify(out, source=True)["documents"] == 60
    assert fills[0] < 0.8 and fills[1] > 0.96
    with pytest.raises(UsageError, match="is for --repo-level"):
        datakit.infill(data, out=out, fill_rows=True)
