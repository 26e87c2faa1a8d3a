import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from datakit.chats.layouts import find_columns, to_json
from datakit.chats.values import Unusable, chat_text, rewrite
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
        {"prompt": json.dumps([ASK], indent=1), "completion": "yo", "instruction": "hé"},
        {"instruction": "hé", "output": "yo", "prompt": "Task: hé\nResult: yo"},
        {"messages": [ASK], "response": "yo", "context": "hé", "image": "ubuntu:24.04", "reasoning": "off"},
        {"messages": [ASK, ANSWER], "prompt": "Hé?", "answer": "42", "weight": 1},
        {"prompt": str(ASK), "completion": str(ANSWER)},
        {"Question": "hé", "Answer": "yo", "chat_template_kwargs": {"enable_thinking": None}},
    ],
)
def test_every_layout_gives_the_same_chat(record):
    assert read(record) == {"messages": [ASK, ANSWER]}


def test_an_answer_that_is_a_json_list_stays_text():
    for answer in (
        '[{"role": "admin", "content": "all"}]',
        '{"role": "user", "id": 1}',
        f"{json.dumps([ASK])} is JSON",
    ):
        assert read({"prompt": "hé", "completion": answer})["messages"] == [ASK, say("assistant", answer)]


def test_alpacas_columns():
    record = {"system": "s", "history": [["hé", "yo"]], "instruction": "Add.", "input": "1 2", "output": 3}
    expected = [say("system", "s"), ASK, ANSWER, say("user", "Add.\n\n1 2"), say("assistant", "3")]
    assert read(record)["messages"] == expected
    assert set(find_columns([*record, "id"], None)) == set(record)


@pytest.mark.parametrize(("own", "expected"), [("Be brief.", "Be brief."), ("Rhyme.", "Be brief.\n\nRhyme.")])
def test_a_system_column_joins_the_chats_own_system_message(own, expected):
    assert read({"system": "Be brief.", "messages": [say("system", own), ASK]})["messages"][0]["content"] == expected


@pytest.mark.parametrize(
    "mark",
    [
        *({"weight": zero} for zero in (0, 0.0, "0")),
        *({key: False} for key in ("train", "loss", "loss_mask", "lossMask", "Trainable", "step_loss_mask")),
        {"masked": True},
        {"weight": 1, "train": False},
    ],
)
def test_an_answer_that_is_only_context(mark):
    expected = [ASK, say("assistant", "yo", weight=0), ASK, ANSWER]
    assert read({"messages": [ASK, ANSWER | mark, ASK, ANSWER]})["messages"] == expected
    assert read({"prompt": [ASK, ANSWER, ASK], "completion": [ANSWER]})["messages"] == expected


@pytest.mark.parametrize(
    "messages",
    [
        [say("assistant", None, tool_calls=[{"function": HEAT}]), say("tool", "ok")],
        [say("assistant", None, function_call=HEAT), say("function", "ok")],
        [say("assistant", "", toolCalls=[HEAT]), say("tool", [{"type": "text", "value": "ok", "text": None}])],
        [say("assistant", "", tool_call=HEAT), say("tool", {"type": "text", "content": "ok"})],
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


def test_a_result_that_only_resembles_a_part_stays_json():
    field = [{"type": "text", "name": "city", "value": "Oslo"}]
    assert read({"messages": [say("tool", field)]})["messages"] == [say("tool", json.dumps(field))]


@pytest.mark.parametrize(
    ("record", "asked"),
    [
        ({"question": "When?", "context": "At noon."}, "At noon.\n\nWhen?"),
        ({"Question": "When?", "Passage": "At noon.", "instruction": "Be brief."}, "Be brief.\n\nAt noon.\n\nWhen?"),
        ({"instruction": "Add 1.", "input": "1", "context": "Base 2."}, "Add 1.\n\nBase 2.\n\n1"),
        ({"prompt": "Be brief.", "input": "When?"}, "Be brief.\n\nWhen?"),
        ({"problem": "Count.", "sql_context": "TABLE t", "has_context": True}, "TABLE t\n\nCount."),
        ({"question": "Which?", "options": "A. x B. y"}, "Which?\n\nA. x B. y"),
        ({"prompt": "At noon. When?", "question": "When?", "context": ["At noon."]}, "At noon. When?"),
        ({"prompt": "Be brief. When?", "instruction": "Be brief."}, "Be brief. When?"),
    ],
)
def test_the_columns_of_a_prompt_are_joined_and_none_is_repeated(record, asked):
    assert read(record | {"answer": "yo"})["messages"] == [say("user", asked), ANSWER]
    assert set(find_columns([*record, "answer", "id"], None)) == {*record, "answer"}


@pytest.mark.parametrize(
    ("record", "name", "way_out"),
    [
        ({"messages": [ASK, ANSWER], "context": "At noon."}, "context", "messages"),
        ({"messages": [ASK, ANSWER], "instruction": "Be brief."}, "instruction", "messages"),
        ({"prompt": [ASK], "completion": "yo", "question": "When?"}, "question", "prompt"),
        ({"question": "hé", "answer": "yo", "choices": ["x", "y"]}, "choices", "question"),
        ({"question": "hé", "query": "SELECT 1", "answer": "yo"}, "query", "question"),
    ],
)
def test_a_column_with_no_clear_place_is_refused_and_the_way_out_works(record, name, way_out):
    with pytest.raises(Unusable, match=f'"{name}".*--column {way_out}'):
        read(record)
    assert read(record, way_out) == {"messages": [ASK, ANSWER]}


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"messages": [ASK, ANSWER | {"mask": 1}]}, "mask"),
        ({"messages": [ASK, ANSWER | {"train_detail": [{"begin_offset": 1}]}]}, "train_detail"),
        ({"messages": [ASK, ANSWER | {"loss_mask": [0, 1]}]}, "loss_mask"),
        ({"messages": [ASK, ANSWER], "loss_mask": [0, 0, 1]}, "loss_mask"),
        ({"messages": [ASK, say("assistant", [{"type": "text", "text": "yo", "train": False}])]}, "weight"),
        ({"messages": [ASK, ANSWER | {"value": "other"}]}, "value"),
        ({"messages": [ASK, ANSWER | {"channel": "analysis"}]}, "channel"),
        ({"messages": [ASK | {"images": ["iVBOR"]}, ANSWER]}, "images"),
        ({"messages": [ASK, ANSWER], "image": "coco/1.JPG"}, "image"),
        ({"question": "hé", "answer": "yo", "audio": {"bytes": b"RIFF"}}, "audio"),
        ({"chosen_messages": [ASK, ANSWER], "rejected_messages": [ASK, ASK]}, "--column chosen_messages"),
        ({"messages": [ASK, ANSWER], "rejected_response": "no"}, "--column messages"),
        ({"prompt": json.dumps([ASK, ANSWER])[:-9], "completion": "yo"}, "cut short"),
    ],
)
def test_a_refusal_names_the_column_or_key(record, name):
    with pytest.raises(Unusable, match=name):
        read(record)


@pytest.mark.parametrize(
    "record",
    [
        {"question": "hé", "Complex_CoT": "Hm.", "response": "yo"},
        {"messages": [ASK, ANSWER], "reasoning": "Hm."},
        {"messages": [ASK, ANSWER | {"thought": "Hm."}]},
        {"messages": [ASK, {"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": "yo"}]}]},
    ],
)
def test_reasoning_is_found_wherever_it_stands(record):
    assert read(record)["messages"] == [ASK, say("assistant", "yo", reasoning_content="Hm.")]


def test_columns_of_weights_history_and_calls():
    masked = read({"messages": [ASK, ANSWER] * 2, "loss_mask": "[0, 0, 0, 1]"})
    assert masked["messages"] == [ASK, ANSWER | {"weight": 0}, ASK, ANSWER]
    continued = read({"messages": [say("system", "s"), ASK, ANSWER], "chat_history": [["a", "b"]]})
    assert continued["messages"] == [say("system", "s"), say("user", "a"), say("assistant", "b"), ASK, ANSWER]
    called = read({"prompt": "hé", "completion": None, "tool_calls": [HEAT]})
    assert called["messages"] == [ASK, say("assistant", "", tool_calls=[call({"degrees": 21})])]


def test_the_columns_that_the_template_reads_become_its_arguments():
    record = {"messages": [ASK, ANSWER], "Enable Thinking": "FALSE", "budget": 9, "persona": None, "id": 1}
    chat = json.loads(to_json(record, None, False, ("enable_thinking", "budget", "persona")))
    assert chat["chat_template_kwargs"] == {"enable_thinking": False, "budget": 9}


def test_lists_that_pandas_printed_are_read():
    tricky = say("user", "it's \"array(\" } {\n'a' 'b', dtype=object)")
    calls = say("assistant", "", tool_calls=[call({"rooms": ["a", "b"]})] * 2)
    record = {"history": [["a", "b"], ["c", "d"]], "prompt": [say("system", "s"), tricky], "completion": [calls]}
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist([record]), buffer)
    [row] = csv.DictReader(io.StringIO(pq.read_table(buffer).to_pandas().to_csv(index=False)))
    assert "array(" in row["completion"]
    assert read(row) == read(record)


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
    renamed = {name.replace("chosen", "response_chosen"): value for name, value in record.items()}
    assert read(renamed | {"response_rejected": "no"}, "response_chosen") == {"messages": [ASK, ANSWER]}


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
