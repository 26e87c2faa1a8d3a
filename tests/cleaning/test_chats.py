"""`clean --chat`."""

import json

import pytest

import datakit
from tests import tokenizers as small
from tests.cleaning.support import code, dropped, duplicates, edited, kept
from tests.outputs import command, examples, jsonl

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def chat(question, answer, system=None, **columns):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    if system:
        messages.insert(0, {"role": "system", "content": system})
    return {"messages": messages, **columns}


def calling(**arguments):
    record = chat("Go on.", "")
    function = {"name": "run", "arguments": json.dumps(arguments)}
    record["messages"][1]["tool_calls"] = [{"id": "1", "type": "function", "function": function}]
    return record


@pytest.fixture
def clean(tmp_path):
    def run(records, **settings):
        source = jsonl(tmp_path / "a.jsonl", records)
        datakit.clean(source, chat=True, out=tmp_path / "out", overwrite=True, workers=1, **settings)
        return tmp_path / "out"

    return run


def test_duplicates_are_found_in_any_layout_and_in_tool_calls(clean):
    records = [
        chat("Write it.", code(0)),
        {"prompt": "Write  it.", "completion": code(0).replace("\n", "\r\n")},
        chat("Write it.", edited(code(0), 0)),
        calling(program=code(1)),
        calling(program=edited(code(1), 0)),
        calling(program=code(2)),
    ]
    assert duplicates(clean(records)) == {1: 0, 2: 0, 4: 3}
    assert duplicates(clean(records, dedup="exact")) == {1: 0}


def test_a_shared_system_prompt_makes_no_duplicates(clean):
    records = [chat(f"Question {number}?", code(number, 2), system=code("system")) for number in range(5)]
    assert len(kept(clean(records))) == 5


def test_filters_measure_what_is_said_and_are_off_by_default(clean):
    records = [chat("Tell me.", "f(x); " * 200), chat("Write it.", code(0))]
    assert len(kept(clean(records))) == 2
    assert {source: row["reason"] for source, row in dropped(clean(records, filters="code")).items()} == {
        "a.jsonl:1": "long_line"
    }


def test_a_benchmark_is_found_in_messages_and_in_tool_calls(clean, tmp_path):
    solution = 'names = ["a", "b"]\nreturn sorted(names, reverse=True)\n'
    benchmark = jsonl(tmp_path / "b.jsonl", [{"solution": solution}])
    out = clean([chat("How?", solution), calling(program=solution), chat("Hi", "Hello")], decontaminate=benchmark)
    assert [row["reason"] for row in dropped(out).values()] == ["contaminated"] * 2


def test_redacted_chats_tokenize_like_those_that_never_held_a_secret(clean, tmp_path):
    def records(address, password, key):
        url = f'connect("postgres://app:{password}@db/shop")\n{address}'
        return [chat(f'Write to\n"{address}".', "Done.", licence="MIT"), calling(program=url, secret_access_key=key)]

    out = clean(records("ann@example.com", "s3cretpw", "a1B2" * 10), redact=True)
    assert [row["licence"] for row in kept(out)] == ["MIT", None]
    expected = jsonl(tmp_path / "expected.jsonl", records("<EMAIL>", "<PASSWORD>", "<TOKEN>"))
    ids = []
    for number, source in enumerate((out, expected)):
        tokens = tmp_path / f"tokens-{number}"
        datakit.tokenize(source, chat=True, chat_template=TEMPLATE, tokenizer=small.folder("gpt2"), out=tokens)
        ids.append([(list(example["input_ids"]), list(example["labels"])) for example in examples(tokens)])
    assert len(ids[0]) == 2
    assert ids[0] == ids[1]


def test_a_column_beside_the_chosen_one_does_not_become_the_chat(clean):
    record = {"chosen_turns": chat("Hi", "Hello")["messages"], "messages": chat("Hi", "Go away")["messages"]}
    [row] = kept(clean([record], column="chosen_turns"))
    assert json.loads(row["messages"]) == chat("Hi", "Hello")
    assert row["input_messages"] == record["messages"]


def test_the_flag(tmp_path):
    jsonl(tmp_path / "a.jsonl", [chat("Hi", "Hello")] * 2)
    done = command("clean", "a.jsonl", "--chat", cwd=tmp_path)
    assert "2 read = 1 kept + 1 dropped" in done.stdout, done.stderr
