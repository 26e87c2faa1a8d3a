"""`pack` on rows that are packed already."""

import json
import shutil
from pathlib import Path

import pytest

import datakit
from tests import tokenizers as small
from tests.outputs import examples, jsonl, rows

TEMPLATE = "{% for message in messages %}{{ message.role + ': ' + message.content + eos_token }}{% endfor %}"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(command, out, name="code", count=25, **flags):
    texts = [f"{name} {i} {small.CODE[: 20 + 70 * i]}" for i in range(count)]
    Path(name).mkdir(exist_ok=True)
    source = jsonl(f"{name}/data.jsonl", ["", *texts])
    return command(source, out=out, tokenizer=small.folder("gpt2"), seq_len=128, workers=1, **flags)


def make_chats(out, **flags):
    chats = [{"prompt": f"Count to {i}.", "completion": " ".join(map(str, range(i)))} for i in range(1, 20)]
    settings = {"tokenizer": small.folder("gpt2"), "seq_len": 128, "chat_template": TEMPLATE, "workers": 1}
    return datakit.tokenize(jsonl("chats.jsonl", chats), chat=True, out=out, **settings, **flags)


def pack(*folders, **flags):
    return datakit.pack(*folders, workers=1, **flags)


@pytest.mark.parametrize("flags", [{}, {"repo_level": True}, {"valid_fraction": 0.3, "task_bytes": 5000}], ids=str)
def test_longer_rows_hold_the_same_examples(flags):
    Path("repository").mkdir()
    for i in range(12):
        Path(f"repository/{i}.py").write_text(f"# {i}\n{small.CODE[: 200 * i]}")
    settings = {"tokenizer": small.folder("gpt2"), "seq_len": 128, "workers": 1}
    before = datakit.infill("repository", pack=True, out="short", **settings, **flags)
    after = pack("short", seq_len=512, out="long")
    for split in ("train", "validation"):
        assert examples("long", split) == examples("short", split)
    assert after["counts"]["rows"]["total"] < before["counts"]["rows"]["total"] / 3
    assert after["counts"] | {"rows": None} == before["counts"] | {"rows": None}
    assert datakit.verify("long", source=True)["documents"] == 12


@pytest.mark.parametrize("chats", [False, True])
def test_examples_that_concat_cut_are_whole_again(chats):
    documents = (make_chats("examples") if chats else make(datakit.infill, "examples"))["counts"]["documents"]["kept"]
    assert pack("examples", strategy="concat", seq_len=17, out="cut")["counts"]["examples"]["cut"] > 10
    longest = max(len(example["input_ids"]) for example in examples("examples"))
    with pytest.raises(datakit.DatakitError, match=f"Give --seq-len {longest} or more"):
        pack("cut", out="whole")

    assert pack("cut", seq_len=longest, out="whole")["counts"]["examples"]["cut"] == 0
    assert examples("whole") == examples("examples")
    again = pack("cut", strategy="concat", seq_len=50, out="again")
    direct = pack("examples", strategy="concat", seq_len=50, out="direct")
    assert (rows("again"), again["counts"]) == (rows("direct"), direct["counts"])
    for out in ("whole", "again"):
        assert datakit.verify(out, source=True)["documents"] == documents


def test_shorter_rows_need_to_hold_only_the_longest_example():
    make(datakit.tokenize, "examples")
    pack("examples", seq_len=1000, out="long")
    pack("long", seq_len=128, out="short")
    assert examples("short") == examples("examples")


def test_mixes_of_mixes_keep_their_sources_apart():
    make(datakit.infill, "a", name="first", pack=True)
    make(datakit.tokenize, "b", name="second")
    make(datakit.tokenize, "c", name="third", pack=True, suffix="\n# The end.")
    pack("a", "b", out="ab")
    manifest = pack("c", "ab", seq_len=256, out="all")
    assert [entry["prefix"] for entry in manifest["inputs"]] == ["1:", "2:1:", "2:2:"]
    assert len({example["source"] for example in examples("all")}) == 75
    assert manifest["counts"]["documents"]["dropped"] == {"empty": 3}
    assert datakit.verify("all", source=True)["documents"] == 75


@pytest.mark.parametrize("command", [datakit.tokenize, datakit.infill])
@pytest.mark.parametrize("order", [["chats", "code-rows"], ["code-rows", "chats"]], ids=" ".join)
def test_a_mix_with_chats_keeps_their_template(command, order):
    make(command, "code-rows", pack=True)
    make_chats("chats", pack=True)
    pack(*order, out="mix")
    assert json.loads(Path("mix/tokenizer/tokenizer_config.json").read_text())["chat_template"] == TEMPLATE
    assert datakit.verify("mix", source=True)["documents"] == 25 + 19


def test_a_mix_of_two_templates_is_refused():
    make_chats("first")
    settings = {"tokenizer": small.folder("gpt2"), "chat_template": "# " + TEMPLATE, "workers": 1}
    datakit.tokenize("chats.jsonl", chat=True, out="second", **settings)
    with pytest.raises(datakit.DatakitError, match="second: its chats have another template"):
        pack("first", "second", out="mix")
    assert not Path("mix").exists()


def test_sentinels_that_only_one_input_made_special_stay_so():
    source = jsonl("code.jsonl", [small.CODE])
    datakit.tokenize(source, tokenizer=small.folder("qwen2"), out="text", workers=1)
    datakit.infill(source, tokenizer=small.folder("qwen2"), rate=1, out="infilled", workers=1)
    pack("text", "infilled", out="mix")
    assert datakit.verify("mix", source=True)["documents"] == 2


def test_without_a_folder_it_takes_what_the_pack_flag_wrote():
    make(datakit.infill, None, pack=True)
    with pytest.raises(datakit.DatakitError, match="Choose another --out"):
        pack(seq_len=256, overwrite=True)
    pack(seq_len=256, out="long")
    assert examples("long") == examples("datakit-out/packed")


def test_released_rows_can_be_packed_again():
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v1", ".", dirs_exist_ok=True)
    pack("packed", seq_len=64, out="long")
    assert examples("long") == examples("packed")
    assert datakit.verify("long", source=True)["documents"] == 5
