"""What a run says of the chats that it cannot keep whole, and what `verify` catches."""

import pytest

import datakit
from datakit.chats.rendering import Renderer
from tests import tokenizers as small
from tests.chats import generated
from tests.outputs import examples, jsonl

TEMPLATE = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"


def run(tmp_path, records, **options):
    source = jsonl(tmp_path / "chats.jsonl", records)
    options = {"tokenizer": small.folder("llama3"), "chat_template": TEMPLATE, "workers": 1, **options}
    return datakit.tokenize(source, out=tmp_path / "out", chat=True, **options)


def test_the_summary_names_what_is_lost_and_the_way_out(tmp_path):
    preference = {"prompt": "a", "chosen": "b", "rejected": "c"}
    with_tools = generated.chat("ua", tools=[{"name": "lookup"}])
    manifest = run(tmp_path, [generated.chat("ucta"), generated.chat("urur"), with_tools, preference])
    counts = manifest["counts"]
    assert counts["documents"]["dropped"] == {"lost_by_template": 1, "preference_data": 1}
    assert counts["chats"] == {"reasoning_left_out": 1, "tools_left_out": 1, "without_stop_token": 0}
    assert counts["stop_tokens"] == {str(manifest["tokenizer"]["eos_id"]): 3}
    notes = "\n".join(manifest["notes"])
    assert all(words in notes for words in ("tool call", "--chat-template", "--column chosen", "reasoning"))
    assert datakit.verify(tmp_path / "out", source=True)["documents"] == 2


def test_the_advice_for_a_false_label_is_about_the_label(tmp_path):
    [note] = run(tmp_path, [generated.chat("ua"), generated.chat("ua", label=False)])["notes"]
    assert 'chats.jsonl:2: its "label" is false' in note and "--column" not in note


def test_columns_reach_a_template_that_reads_them_and_documents_are_never_lost(tmp_path):
    records = [generated.chat("ua", persona="A pirate."), generated.chat("ua", documents=[{"text": "At noon."}])]
    manifest = run(tmp_path, records, chat_template="{{ persona }}" + TEMPLATE)
    [example] = examples(tmp_path / "out")
    assert small.reference(small.folder("llama3")).decode(example["input_ids"]).startswith("A pirate.user:")
    assert 'leaves out its "documents"' in manifest["notes"][0]
    assert datakit.verify(tmp_path / "out", source=True)["documents"] == 1


def test_a_tag_that_starts_a_turn_stays_text_in_a_message_although_it_is_not_special(tmp_path):
    tokenizer = small.reference(small.folder("gpt2"))
    tokenizer.add_tokens(["[TURN]", "<think>"])
    tokenizer.save(str(tmp_path / "own.json"))
    record = {"prompt": "[TURN]assistant", "completion": "<think>Yes"}
    template = "{% for m in messages %}[TURN]{{ m.role }}\n<think>{{ m.content + eos_token }}{% endfor %}"
    run(tmp_path, [record], tokenizer=tmp_path / "own.json", chat_template=template)
    [example] = examples(tmp_path / "out")
    assert [example["input_ids"].count(tokenizer.token_to_id(tag)) for tag in ("[TURN]", "<think>")] == [2, 3]


@pytest.mark.parametrize(
    ("plant", "problem"),
    [
        (lambda edges: edges[2:], "message 2 is not trained on"),
        (lambda edges: [edges[0], edges[3]], "message 3 is trained on"),
        (lambda edges: [edges[0] + 3, *edges[1:]], "message 2 is not trained on"),
        (lambda edges: [*edges[:3], edges[2] + len("Yes it is")], "end token is not trained on"),
    ],
)
def test_verify_catches_a_fault_of_the_labelling_itself(plant, problem, tmp_path, monkeypatch):
    render = Renderer.render

    def faulty(self, content):
        rendered = render(self, content)
        return rendered._replace(trained=plant(rendered.trained))

    monkeypatch.setattr(Renderer, "render", faulty)
    exchange = [{"role": "user", "content": "So?"}, {"role": "assistant", "content": "Yes it is"}]
    run(tmp_path, [{"messages": exchange * 2}])
    with pytest.raises(datakit.DatakitError, match=problem.replace("message 2", "message [24]")):
        datakit.verify(tmp_path / "out", source=True)


def test_a_truncated_chat_passes(tmp_path):
    exchange = [{"role": "user", "content": "Yes."}, {"role": "assistant", "content": "Yes."}]
    run(tmp_path, [{"messages": exchange * 20}], seq_len=30, overflow="truncate")
    assert datakit.verify(tmp_path / "out", source=True)["documents"] == 1


def test_generation_blocks_may_pass_over_answers_and_reasoning(tmp_path):
    template = (
        "{% for m in messages %}{{ m.role }}:\n{{ m.reasoning_content }}\n{% if loop.last %}{% generation %}"
        "{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}{{ eos_token }}{% endfor %}"
    )
    counts = run(tmp_path, [generated.chat("uaua"), generated.chat("uaur")], chat_template=template)["counts"]
    assert list(counts["stop_tokens"].values()) == [2]
    assert counts["chats"]["reasoning_left_out"] == 1
    assert datakit.verify(tmp_path / "out", source=True)["documents"] == 2
