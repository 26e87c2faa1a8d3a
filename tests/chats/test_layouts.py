import json

import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from datakit.chats.layouts import find_columns, to_json
from datakit.chats.strings import chat_text, rewrite
from datakit.chats.values import Unusable
from tests.chats import generated


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def read(record, column=None, padded=False):
    return json.loads(to_json(record, column, padded))


def through_arrow(*records):
    return [read(record, padded=True) for record in pa.Table.from_pylist(list(records)).to_pylist()]


def call(arguments, name="heat"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


ASK = say("user", "hé")
ANSWER = say("assistant", "yo")
HEAT = {"name": "heat", "arguments": '{"degrees": 21}'}


@pytest.mark.parametrize(
    "record",
    [
        {"Conversation": [ASK, ANSWER], "id": 1, "label": True, "system": "", "tools": "[]"},
        {"conversations": [{"from": "human", "value": "hé", "weight": 0}, {"From": "GPT", "Value": "yo", "weight": 1}]},
        {"messages": json.dumps([ASK, ANSWER]), "prompt": "other", "completion": "other"},
        {"messages": str([ASK, ANSWER])},
        {"messages": [say("user", [{"type": "text", "text": "h"}, {"type": "text", "text": "é"}]), ANSWER]},
        {"messages": [ASK, say("assistant", "yo", tool_calls=[], name="", reasoning="", function_call=None)]},
        {"messages": [say("system", None), ASK, say("assistant", None, refusal="yo")]},
        {"messages": None, "prompt": "hé", "completion": "yo", "rejected": None},
        {"prompt": [ASK], "completion": json.dumps([ANSWER])},
        {"instruction": "hé", "input": "", "output": "yo", "history": []},
        {"instruction": "hé", "output": "yo", "prompt": "### Instruction: hé ### Response: yo"},
        {"instruction": None, "question": "hé", "response": "yo"},
        {"prompt": json.dumps([ASK], indent=1), "completion": "yo", "instruction": "other"},
        {"Question": "hé", "Answer": "yo", "chat_template_kwargs": {"enable_thinking": None}},
    ],
)
def test_every_layout_gives_the_same_chat(record):
    assert read(record) == {"messages": [ASK, ANSWER]}


def test_an_answer_that_is_a_json_list_stays_text():
    answer = '[{"role": "admin", "content": "all"}]'
    assert read({"prompt": "hé", "completion": answer})["messages"] == [ASK, say("assistant", answer)]


def test_alpacas_columns():
    record = {"system": "s", "history": [["hé", "yo"]], "instruction": "Add.", "input": "1 2", "output": 3}
    expected = [say("system", "s"), ASK, ANSWER, say("user", "Add.\n\n1 2"), say("assistant", "3")]
    assert read(record)["messages"] == expected
    assert set(find_columns([*record, "id"], None)) == set(record)


@pytest.mark.parametrize(("own", "expected"), [("Be brief.", "Be brief."), ("Rhyme.", "Be brief.\n\nRhyme.")])
def test_a_system_column_joins_the_chats_own_system_message(own, expected):
    assert read({"system": "Be brief.", "messages": [say("system", own), ASK]})["messages"][0]["content"] == expected


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"weight": "0"}, {"train": False}, {"loss": False}])
def test_an_answer_that_is_only_context(mark):
    expected = [ASK, say("assistant", "yo", weight=0), ASK, ANSWER]
    assert read({"messages": [ASK, ANSWER | mark, ASK, ANSWER]})["messages"] == expected
    assert read({"prompt": [ASK, ANSWER, ASK], "completion": [ANSWER]})["messages"] == expected


@pytest.mark.parametrize(
    "messages",
    [
        [say("assistant", None, tool_calls=[{"function": HEAT}]), say("tool", "ok")],
        [say("assistant", None, function_call=HEAT), say("function", "ok")],
        [say("assistant", "", tool_calls=json.dumps([HEAT])), say("tool", [{"type": "text", "text": "ok"}])],
        [say("assistant", "", tool_calls=[call(json.dumps(HEAT["arguments"]))]), say("tool", "ok")],
        [{"from": "function_call", "value": json.dumps(HEAT)}, {"from": "observation", "value": "ok"}],
        [say("assistant", ""), say("tool_call", json.dumps(HEAT)), say("tool_response", "ok")],
        [{"type": "function_call", **HEAT}, {"type": "function_call_output", "output": "ok"}],
        [say("assistant", "", tool_calls=[HEAT], tool_responses=[{"response": "ok"}])],
        [
            say("assistant", [{"type": "tool_use", "name": "heat", "input": {"degrees": 21}}]),
            say("user", [{"type": "tool_result", "content": "ok"}]),
        ],
    ],
)
def test_every_way_to_write_a_call_gives_the_same_one(messages):
    assert read({"messages": [ASK, *messages], "functions": '[{"name": "heat"}]'}) == {
        "messages": [ASK, say("assistant", "", tool_calls=[call({"degrees": 21})]), say("tool", "ok")],
        "tools": [{"type": "function", "function": {"name": "heat"}}],
    }


def calling(arguments, **columns):
    return {"messages": [say("assistant", "", tool_calls=[call(arguments)])], **columns}


def test_a_null_argument_stays_unless_it_is_padding():
    assert read(calling({"owner": None})) == calling({"owner": None})
    assert through_arrow(calling('{"owner": null}')) == [calling({"owner": None})]
    assert through_arrow(calling({"a": 1}), calling({"b": "x"})) == [calling({"a": 1}), calling({"b": "x"})]

    parameters = {"properties": {"owner": {"type": "string"}}, "required": ["owner"]}
    tools = [{"type": "function", "function": {"name": "heat", "parameters": parameters}}]
    exported = calling({"owner": None, "other": None}, tools=tools)
    assert [read(exported)] == through_arrow(exported) == [calling({"owner": None}, tools=tools)]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"prompt": "hé", "chosen": "yo", "rejected": "no"}, "preference_data"),
        ({"messages": [ASK, ANSWER], "chosen": [ANSWER], "rejected": [ANSWER]}, "preference_data"),
        ({"prompt": "hé", "completion": "no", "label": False}, "preference_data"),
        ({"prompt": "hé", "completion": "no", "label": "FALSE"}, "preference_data"),
        ({"messages": [ASK, ANSWER], "kto_tag": 0}, "preference_data"),
        ({"messages": [say("user", [{"type": "image_url", "image_url": {"url": "a.png"}}])]}, "not_text"),
        ({"messages": [ASK, ANSWER | {"weight": 0.5}]}, "partial_weight"),
        ({"messages": [ASK, say("function_call", "heat(21)")]}, "invalid_tool_call"),
        ({"prompt": "hé", "completion": None}, "malformed"),
        ({"messages": "[" * 100_000}, "malformed"),
        ({"text": "hé"}, "malformed"),
    ],
)
def test_what_cannot_be_trained_on_has_a_reason(record, reason):
    with pytest.raises(Unusable) as raised:
        read(record)
    assert raised.value.reason == reason


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "hé", "chosen": "yo"},
        {"prompt": "hé", "chosen": [ASK, ANSWER]},
        {"chosen": [ASK, ANSWER]},
        {"conversations": [ASK], "chosen": {"from": "gpt", "value": "yo"}},
    ],
)
def test_the_chosen_answers_are_read_on_request(record):
    assert read(record | {"rejected": "no"}, "chosen") == {"messages": [ASK, ANSWER]}


@given(st.lists(st.tuples(st.sampled_from(["system", "user", "assistant"]), st.text()), min_size=1, max_size=3))
@example([("user", "".join(map(chr, range(256))) + '\u2028\U0001f600", "a": [{')])
def test_a_plain_chat_has_the_same_bytes_in_any_layout(turns):
    """The validation split goes by these bytes."""
    plain = {"messages": [{"content": content, "role": role} for role, content in turns]}
    mended = {"messages": [{"from": role, "value": content} for role, content in turns]}
    assert to_json(plain, None, False) == to_json(mended, None, False)
    assert read(plain) == plain


@pytest.mark.parametrize("letters", generated.SHAPES)
def test_a_chat_reads_back_unchanged(letters):
    content = to_json(generated.chat(letters, chat_template_kwargs={"enable_thinking": False}), None, False)
    assert to_json({"messages": content}, None, padded=True) == rewrite(content, str) == content


def test_the_strings_of_a_chat():
    content = to_json(generated.chat("sumta"), None, False)
    assert chat_text(content, with_system=False).split() == [
        "Ctx101x",
        "Mind102x",
        "lookup",
        "Own103x",
        "Ctx105x",
        "Own106x",
    ]
    changed = rewrite(content, str.upper)
    assert "FINDS THINGS" in changed and "Own" not in changed and "Mind" not in changed and "Ctx" not in changed
    assert all(changed.count(kept) == content.count(kept) for kept in ("lookup", "query", "id0000104", "assistant"))
