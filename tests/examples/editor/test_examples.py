"""`--spans editor` and `--preset editor`, read back without datakit's own readers."""

import re
import shutil
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import datakit
from datakit.examples.formats import FORMATS, default_format, servable_format
from tests import tokenizers as small
from tests.examples.editor.support import STDLIB_JSON, requests, shop, write_files
from tests.inspecting.support import command, inspected
from tests.outputs import examples, jsonl, shard_bytes


def infill(source, out, tokenizer="gpt2", **flags):
    tokenizer = small.folder(tokenizer) if isinstance(tokenizer, str) else tokenizer
    return datakit.infill(source, **{"tokenizer": tokenizer, "out": out, "workers": 1, "overwrite": True, **flags})


def with_tokens(name, folder, *tokens):
    shutil.copytree(small.folder(name), folder)
    tokenizer = small.reference(folder)
    tokenizer.add_special_tokens(list(tokens))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    out = tmp_path_factory.mktemp("real") / "out"
    manifest = infill(STDLIB_JSON, out, lang="python", filters="none", preset="editor")
    return out, manifest, requests(out)


def test_each_example_is_an_excerpt_in_whole_lines(real):
    assert real[2]
    for request in real[2]:
        text = (STDLIB_JSON / request.source).read_text()
        assert "\n" + request.prefix + request.middle + request.suffix in "\n" + text
        assert request.suffix.endswith("\n")
        assert request.prefix.count("\n") <= 256 and request.suffix.count("\n") <= 65
        assert len(request.ids) <= 2048


def test_middles_are_short_and_end_with_a_line(real):
    middles = [request.middle for request in real[2]]
    assert max(map(len, middles)) <= 700 and statistics.median(map(len, middles)) < 120
    assert all(request.suffix.startswith("\n") for request in real[2] if request.middle)
    assert 0 < statistics.fmean("\n" in middle for middle in middles) < 0.5
    sources = [request.source for request in real[2]]
    assert len(set(sources)) == 5 and min(map(sources.count, sources)) >= 3


def test_only_the_middle_and_its_stop_token_are_trained_on(real):
    out, manifest, found = real
    tokenizer = small.reference(out / "tokenizer")
    trained = 0
    for request in found:
        answer = [*tokenizer.encode(request.middle).ids, tokenizer.token_to_id("<|endoftext|>")]
        assert request.labels == [-100] * (len(request.ids) - len(answer)) + answer
        trained += len(answer)
    assert manifest["counts"]["tokens"]["trained"] == trained


def test_coverage_is_counted(real):
    out, manifest, found = real
    shown = 0
    for source in {request.source for request in found}:
        text = (STDLIB_JSON / source).read_bytes()
        excerpts = [(each.prefix + each.middle + each.suffix).encode() for each in found if each.source == source]
        shown += len({text.index(excerpt) + i for excerpt in excerpts for i in range(len(excerpt))})
    coverage = manifest["counts"]["coverage"]
    assert coverage["shown"] == shown
    assert coverage["bytes"] == sum(file.stat().st_size for file in STDLIB_JSON.glob("*.py"))
    assert f"{shown / coverage['bytes']:.1%}" in command("inspect", out)


@pytest.mark.parametrize(
    ("name", "extra"),
    [("gpt2", []), ("llama3", ["<reponame>"]), ("qwen2", ["<|repo_name|>", "<|file_sep|>"]), ("mistral", [])],
)
def test_the_ids_are_those_that_llama_cpp_builds(tmp_path, name, extra):
    """Its steps, written out on the pieces that `inspect` shows. A real server is asked in the tests of `export`."""
    files = shop(6)
    out = tmp_path / "out"
    tokenizer = with_tokens(name, tmp_path / "tokenizer", *extra)
    manifest = infill(write_files(tmp_path / "shop", files), out, tokenizer, preset="editor", context="related")
    assert datakit.verify(out, source=True)["documents"] == 6
    reference = small.reference(out / "tokenizer")
    space = " " if name == "mistral" else ""
    if space:
        reference.pre_tokenizer.prepend_scheme = "never"

    def ids(text, space=space):
        return reference.encode(space + text, add_special_tokens=False).ids if text else []

    def token(text):
        return [reference.token_to_id(text)]

    made = {(each["source"], each["piece"]): each["input_ids"] for each in examples(out)}
    for row in inspected(out, "--samples", 99)["samples"]:
        (example,) = row["examples"]
        texts = {part["role"]: part["text"] for part in example["parts"]}
        lines, newline, line = texts.get("prefix", "").removeprefix(space).rpartition("\n")
        line = line.removeprefix(space) if newline else line
        quoted = "".join(part["text"] for part in example["parts"] if part["role"] == "snippet")
        chunks = [(path, chunk) for path, text in files.items() for chunk in re.findall("(?:.*\n){1,10}", text)]
        chunks = sorted((each for each in chunks if each[1] in quoted), key=lambda each: quoted.index(each[1]))

        expected = token(extra[0]) + ids("myproject\n") if extra else []
        for path, chunk in chunks:
            expected += token(extra[1]) + ids(path + "\n") if extra[1:] else ids("\n\n--- snippet ---\n\n")
            expected += ids(chunk)
        expected += token(extra[1]) + ids("filename\n") if extra[1:] else []
        expected += [] if manifest["tokenizer"]["bos_id"] is None else [manifest["tokenizer"]["bos_id"]]
        prefix = token("<|fim_prefix|>") + ids(lines + newline) + ids(line)
        suffix = token("<|fim_suffix|>") + ids(texts["suffix"].removeprefix(space))
        expected += prefix + suffix if name == "qwen2" else suffix + prefix
        expected += token("<|fim_middle|>")
        answer = [*ids(texts.get("middle", ""), space=""), manifest["tokenizer"]["eos_id"]]
        assert made[example["source"], example["piece"]] == expected + answer
        request = (lines + newline + line, texts["suffix"].removeprefix(space))
        if len(dict(chunks)) == len(chunks):
            assert datakit.infill_prompt(*request, tokenizer=out, files=dict(chunks)) == expected
    assert manifest["counts"]["examples"]["with_snippets"] > 0


@pytest.mark.parametrize(
    ("name", "tokens", "format"),
    [
        ("gpt2", [], "qwen-suffix-first"),
        ("qwen2", [], "qwen"),
        ("digits", [], "starcoder"),
        ("gpt2", FORMATS["deepseek"].sentinels, "deepseek"),
        ("gpt2", FORMATS["seed-coder"].sentinels, "seed-coder"),
        ("gpt2", FORMATS["codestral"].sentinels, "qwen-suffix-first"),
        ("digits", FORMATS["codegen"].sentinels, "mellum"),
    ],
)
def test_the_preset_keeps_the_format_of_a_model_that_infills(tmp_path, name, tokens, format):
    tokenizer = with_tokens(name, tmp_path / "tokenizer", *tokens)
    source = jsonl(tmp_path / "in.jsonl", ["x = 1\ny = 2\n"])
    assert infill(source, tmp_path / "out", tokenizer, preset="editor")["formats"][0]["name"] == format
    again = infill(source, tmp_path / "again", tmp_path / "out/tokenizer", preset="editor")
    assert again["formats"][0]["name"] == format


def test_mellum_is_known_by_its_vocabulary_and_not_by_its_path(tmp_path):
    source = jsonl(tmp_path / "in.jsonl", ["x = 1\ny = 2\n"])
    starcoder = with_tokens("digits", tmp_path / "compared-with-Mellum")
    assert infill(source, tmp_path / "out", starcoder, preset="editor")["formats"][0]["name"] == "starcoder"

    vocab = {*FORMATS["starcoder"].sentinels, *map(str, range(98_301))}
    assert default_format(vocab, {}).name == servable_format(vocab, {}).name == "mellum"
    assert default_format(vocab, {"infill_format": "starcoder"}).name == "starcoder"


@pytest.mark.parametrize(("name", "extra"), [("gpt2", []), ("qwen2", ["<|repo_name|>", "<|file_sep|>"])])
def test_train_on_file_leaves_out_just_what_stands_before_the_file(tmp_path, name, extra):
    source = write_files(tmp_path / "shop", shop(6))
    tokenizer = with_tokens(name, tmp_path / "tokenizer", *extra)
    flags = {"preset": "editor", "context": "related", "format": "qwen"}
    infill(source, tmp_path / "middle", tokenizer, **flags, train_on="middle")
    counts = infill(source, tmp_path / "file", tokenizer, **flags, train_on="file")["counts"]
    first_sentinel = small.reference(tmp_path / "file/tokenizer").token_to_id("<|fim_prefix|>")
    trained = 0
    for example, other in zip(examples(tmp_path / "file"), examples(tmp_path / "middle"), strict=True):
        ids = example["input_ids"]
        start = ids.index(first_sentinel)
        assert ids == other["input_ids"]
        assert example["labels"] == [-100] * start + ids[start:]
        trained += len(ids) - start
    assert counts["tokens"]["trained"] == trained < counts["tokens"]["out"]
    assert datakit.verify(tmp_path / "file", source=True)["documents"] == 6


def test_the_preset_has_snippets_only_if_asked(tmp_path):
    source = write_files(tmp_path / "shop", shop(6))
    infill(source, tmp_path / "preset", preset="editor")
    infill(source, tmp_path / "related", preset="editor", context="related")
    assert {bool(request.before) for request in requests(tmp_path / "preset")} == {False}
    assert {bool(request.before) for request in requests(tmp_path / "related")} == {False, True}


def test_a_flag_overrides_the_preset(tmp_path):
    source = write_files(tmp_path / "shop", shop(2))
    manifest = infill(source, tmp_path / "out", preset="editor", train_on="all", format="starcoder")
    assert not manifest["labels"] and manifest["formats"][0]["name"] == "starcoder"
    manifest = infill(source, tmp_path / "out", preset="editor", spans="line")
    assert "coverage" not in manifest["counts"] and manifest["formats"][0]["name"] == "qwen-suffix-first"
    assert manifest["labels"] and datakit.verify(tmp_path / "out", source=True)["documents"] == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"spans": "editor=0.5,char=0.5"}, "cannot be mixed"),
        ({"spans": "editor", "rate": 0.3}, "Leave out --rate"),
        ({"spans": "editor", "repo_level": True}, "add --context related"),
        ({"train_on": "file"}, "is for editor examples"),
        ({"context": "related"}, "Add --spans editor"),
        ({"preset": "editor", "context": "related", "format": "codegen"}, "cannot send the format codegen"),
        ({"preset": "editor", "seq_len": 12}, "Give at least"),
    ],
)
def test_settings_that_do_not_go_together(tmp_path, flags, message):
    with pytest.raises(datakit.DatakitError, match=message):
        infill(jsonl(tmp_path / "in.jsonl", ["x = 1\n"]), tmp_path / "out", **flags)


def test_snippets_are_related_and_never_of_the_own_file_a_copy_or_a_held_out_one(tmp_path):
    files = shop()
    files["copy.py"] = files["part0/f0.py"]
    out = tmp_path / "out"
    source = write_files(tmp_path / "shop", files)
    infill(source, out, preset="editor", context="related", valid_fraction=0.3, seq_len=4096)
    held_out = {request.source for request in requests(out, "validation")}
    assert held_out and not any(request.before for request in requests(out, "validation"))
    related = 0
    for request in requests(out):
        own = int(re.search(r"file(\d+)\.", files[request.source])[1])
        quoted = {int(number) for number in re.findall(r"file(\d+)\.", request.before)}
        assert not {f"part{number % 3}/f{number}.py" for number in quoted} & held_out
        assert own == 0 or own not in quoted
        own_line = request.prefix.rpartition("\n")[2] + (request.middle + request.suffix).partition("\n")[0]
        assert own_line not in request.before
        related += own ^ 1 in quoted
    assert related > 10
    assert datakit.verify(out, source=True)["documents"] == 25


def test_no_snippet_comes_from_another_repository(tmp_path):
    rows = [{"content": text, "path": path, "repo": f"r{i % 2}"} for i, (path, text) in enumerate(shop().items())]
    infill(jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out", preset="editor", context="related", task_bytes=3000)
    quoted = [(each, re.findall(r"file(\d+)\.", each.before)) for each in requests(tmp_path / "out")]
    assert any(numbers for _, numbers in quoted)
    for request, numbers in quoted:
        row = int(request.source.rpartition(":")[2]) - 1
        assert all(int(number) % 2 == row % 2 for number in numbers)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_can_be_verified(tmp_path, format):
    source = write_files(tmp_path / "shop", shop(3))
    infill(source, tmp_path / "out", "llama2", spans="editor", train_on="middle", format=format, pack=True, seq_len=200)
    assert datakit.verify(tmp_path / "out", source=True)["documents"] == 3


@pytest.mark.parametrize("file", ["part0/f0.py", "part1/f1.py"])
def test_verify_notices_a_changed_file(tmp_path, file):
    source = write_files(tmp_path / "shop", shop(2))
    infill(source, tmp_path / "out", preset="editor", context="related")
    (source / file).write_text((source / file).read_text().replace("value", "valve"))
    with pytest.raises(datakit.DatakitError, match=f"{file}: differs"):
        datakit.verify(tmp_path / "out", source=True)


@settings(max_examples=15)
@given(
    st.lists(st.text("ab_1 \t\r\n\n(){}#/é字🙂", max_size=300), min_size=1, max_size=6),
    st.sampled_from(["gpt2", "qwen2", "llama2"]),
    st.sampled_from([32, 200]),
)
def test_any_text_gives_true_excerpts_or_a_reason(tmp_path_factory, texts, name, seq_len):
    folder = tmp_path_factory.mktemp("any")
    rows = [{"content": text, "path": f"{i}.c"} for i, text in enumerate([*texts, "int x;\n"])]
    source = jsonl(folder / "in.jsonl", rows)
    manifest = infill(source, folder / "out", name, preset="editor", context="related", filters="none", seq_len=seq_len)
    assert datakit.verify(folder / "out", source=True)["documents"] == manifest["counts"]["documents"]["kept"] > 0


@pytest.mark.slow
def test_any_number_of_workers_gives_the_same_bytes(tmp_path):
    source = write_files(tmp_path / "shop", shop())
    for workers in (1, 3):
        infill(
            source,
            tmp_path / str(workers),
            preset="editor",
            context="related",
            pack=True,
            task_bytes=4000,
            workers=workers,
        )
    assert shard_bytes(tmp_path / "1") == shard_bytes(tmp_path / "3") != {}
