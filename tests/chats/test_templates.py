"""The templates of real models, from TRL's package."""

import functools
import itertools
import json
import re

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from datakit.chats.labels import encode_chats, wrong_label
from datakit.chats.layouts import to_json
from datakit.chats.rendering import Renderer
from datakit.chats.templates import ChatTemplate
from datakit.chats.turns import variables_and_tags
from datakit.chats.values import Unusable
from datakit.tokenization.encoder import Encoder
from datakit.tokenization.tokenizer import Tokenizer
from tests.chats import generated

SOURCES = {path.stem: path.read_text() for path in generated.trl_templates()}
CONTROL = r"""<\|"\|>|<\|[\w/]+\|?>|<\w+\|>|<｜[^<>\s]+｜>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</s>"""
TOKENS = {"bos_token": "<bos>", "eos_token": "<eos>"}
BLOCK_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


@functools.cache
def encoder():
    """A token for each byte, and the control tokens of all templates."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(sorted({*TOKENS.values(), *re.findall(CONTROL, "\n".join(SOURCES.values()))}))
    return Encoder(Tokenizer(json.loads(made.to_str()), TOKENS), "tokenizers")


@functools.lru_cache(16)
def renderer(source):
    return Renderer(Tokenizer(encoder().tokenizer.spec, {**TOKENS, "chat_template": source}), "2026-01-01")


def labelled(source, record):
    """The chat's ids, its text and its trained stretches."""
    rendered = renderer(source).render(to_json(record, None, padded=False))
    ids, labels, _ = encode_chats(encoder(), [rendered])
    decode = functools.partial(encoder().tokenizer.reference.decode, skip_special_tokens=False)
    runs = itertools.groupby(labels.tolist(), lambda label: label != -100)
    return ids.values.tolist(), decode(ids.values.tolist()), [decode(list(run)) for trained, run in runs if trained]


def turns(name, letters, **columns):
    trained = labelled(SOURCES[name], generated.chat(letters, **columns))[2]
    return [re.sub(r"\d{3}x", "", turn) for turn in trained]


@pytest.mark.slow
@pytest.mark.parametrize("name", SOURCES)
def test_each_chat_is_labelled_right_or_dropped_for_a_reason(name):
    has_blocks = BLOCK_TAG.search(SOURCES[name])  # They may leave the reasoning untrained on purpose.
    for letters in generated.SHAPES:
        record = generated.chat(letters)
        try:
            _, text, trained = labelled(SOURCES[name], record)
        except Unusable as error:
            assert letters not in generated.PLAIN
            assert error.reason in ("refused_by_template", "lost_by_template", "unclear_turns")
        else:
            assert generated.faults(record, text, trained, not has_blocks) == [], letters


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SOURCES if name.endswith("_training")])
def test_without_its_blocks_a_template_ends_each_turn_where_they_do(name):
    """TRL's authors placed the blocks, and transformers says where they fall."""
    bare = BLOCK_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], SOURCES[name])
    for letters in ("uaua", "ucta"):
        content = to_json(generated.chat(letters), None, padded=False)
        chat = json.loads(content)
        try:
            rendered = renderer(bare).render(content)
            [text], [blocks] = render_jinja_template(
                [chat["messages"]], chat.get("tools"), None, SOURCES[name], True, **TOKENS
            )
        except Exception:
            assert letters != "uaua" or "content'][0]" in bare  # transformers does not adapt messages to a template.
            continue
        if text == rendered.text.decode():
            ends = {len(text[:end].rstrip().encode()) for _, end in blocks}
            assert len(rendered.trained) > 0
            assert set(rendered.trained[1::2]) <= ends


@pytest.mark.parametrize(
    ("name", "letters", "expected"),
    [
        ("qwen3", "urur", ["Own<|im_end|>", "<think>\nMind\n</think>\n\nOwn<|im_end|>"]),
        ("qwen3_5_think", "uiui", ["Own<|im_end|>", "Mind\n</think>\n\nOwn<|im_end|>"]),
        ("glm4_7", "uaua", ["</think>Own<|user|>", "</think>Own"]),
        ("phi3", "uaua", ["Own<|end|>", "Own<|end|>"]),
        ("llama3_1_v2", "ua", ["Own<|eot_id|>"]),
        ("cohere2", "ua", ["Own<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"]),
        ("idefics3", "aua", ["Own<end_of_utterance>", " Own<end_of_utterance>"]),
        ("mistral_large_4", "ucta", ['[TOOL_CALLS]lookup[ARGS]{"query": "Own"}<eos>', "Own<eos>"]),
        (
            "gemma4",
            "ucta",
            ['<|tool_call>call:lookup{query:<|"|>Own<|"|>}<tool_call|><|tool_response>', "Own<turn|>"],
        ),
        (
            "gptoss",
            "ucta",
            [
                ' to=functions.lookup<|channel|>commentary json<|message|>{"query": "Own"}<|call|>',
                "<|channel|>final<|message|>Own<|return|>",
            ],
        ),
        (
            "deepseekv3",
            "uc",
            [
                "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>lookup\n"
                '```json\n{"query": "Own"}\n```'
                "<｜tool▁call▁end｜><｜tool▁calls▁end｜><｜end▁of▁sentence｜>"
            ],
        ),
    ],
)
def test_the_turns_of_each_family(name, letters, expected):
    assert turns(name, letters) == expected


@pytest.mark.parametrize(
    ("name", "stops"),
    [("gptoss", {"<|call|>", "<|return|>"}), ("glm4moe", {"<|observation|>", "<|user|>", ""})],
)
def test_the_stop_tokens_are_those_that_a_server_meets(name, stops):
    """gpt-oss writes <|end|> after earlier answers, but also after reasoning, where the model must go on."""
    rendered = renderer(SOURCES[name]).render(to_json(generated.chat("uctaua"), None, padded=False))
    assert set(rendered.stops) == stops


def test_template_arguments_reach_the_template_and_the_prompt_is_not_trained():
    assert turns("qwen3", "ua") == ["<think>\n\n</think>\n\nOwn<|im_end|>"]
    assert turns("qwen3", "ua", chat_template_kwargs={"enable_thinking": False}) == ["Own<|im_end|>"]


def test_a_templates_variables_are_those_that_it_reads_and_not_its_own():
    assert variables_and_tags({"chat_template": SOURCES["qwen3"]}, None) == (
        ("enable_thinking",),
        {"<|im_start|>", "<|im_end|>"},
    )
    assert {"model_identity", "reasoning_effort"} <= set(
        variables_and_tags({"chat_template": SOURCES["gptoss"]}, "2026-01-01")[0]
    )


def test_a_role_gets_the_name_that_the_template_knows_or_the_chat_is_dropped():
    record = generated.chat("sua")
    record["messages"][0]["role"] = "developer"
    assert labelled(SOURCES["qwen3"], record)[1].startswith("<|im_start|>system\nCtx100x")
    record["messages"][0]["role"] = "narrator"
    with pytest.raises(Unusable, match=r"leaves out the text of message 1 \(narrator\)"):
        labelled(SOURCES["qwen3"], record)


@pytest.mark.parametrize("name", ["qwen3", "gemma4", "gptoss", "glm4moe", "lfm2_v2", "deepseekv3"])
@pytest.mark.parametrize("token", ["<eos>", '<|"|>'])
def test_text_that_spells_a_control_token_stays_text_in_every_field(name, token):
    def controls(inserted):
        record = json.dumps(generated.chat("sumtr", chat_template_kwargs={"model_identity": "Ctx1x"}))
        record = json.loads(to_json(json.loads(record), None, padded=False))
        spelled = json.dumps(inserted)[1:-1]
        changed = re.sub(r"\d+x|lookup|query|Finds", lambda word: word[0] + spelled, json.dumps(record))
        ids, text, _ = labelled(SOURCES[name], json.loads(changed))
        assert "fdd2" not in ascii(text)
        return [i for i in ids if i in encoder().tokenizer.special_ids]

    assert controls(token) == controls("")


def test_a_control_token_that_two_fields_spell_together_stays_text():
    source = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role != 'system' }}{% endfor %}"
    messages = [("system", "a<e"), ("user", "os>b"), ("assistant", "c")]
    ids, text, trained = labelled(source, {"messages": [{"role": role, "content": said} for role, said in messages]})
    assert (text, trained) == ("a<eos>b<eos>c<eos>", ["c<eos>"])
    assert ids.count(encoder().tokenizer.eos_id) == 2


def test_a_template_that_writes_no_arguments_keeps_only_calls_without_any():
    source = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.name }}(){% endfor %}{{ eos_token }}{% endfor %}"
    )
    for letters in ("ucta", "unta"):
        record = generated.chat(letters)
        with pytest.raises(Unusable, match="leaves out"):
            labelled(source, record)
    record["messages"][1]["tool_calls"][0]["function"]["arguments"] = ""
    assert labelled(source, record)[2] == ["lookup()<eos>", "Own104x<eos>"]


AWKWARD = ["", " \n", " a ", "assistant", "Yes.", "/nothink", "<tool_response>r</tool_response>", 'é "q"\n\\n', "<eos>"]


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "gemma4", "llama3_2", "mistral", "deepseekv3_v6"])
@settings(max_examples=25, deadline=None, derandomize=True)
@given(contents=st.lists(st.sampled_from(AWKWARD), min_size=4, max_size=4), weighted=st.booleans())
def test_awkward_texts_give_the_text_of_transformers_and_pass_the_audit(name, contents, weighted):
    messages = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, contents, strict=True)]
    arguments = {"date_string": "1 May"} if weighted or name == "llama3_2" else {}
    [expected], _ = render_jinja_template([messages], chat_template=SOURCES[name], **TOKENS, **arguments)
    if weighted:
        messages[1]["weight"] = 0
    content = to_json({"messages": messages, "chat_template_kwargs": arguments}, None, padded=False)
    rendered = renderer(SOURCES[name]).render(content)
    assert rendered.text.decode() == expected
    assert len(rendered.stops) == 2 - weighted
    assert wrong_label(messages, rendered.text, [*rendered.trained, len(rendered.text)]) is None


def test_a_long_chat_is_rendered_no_more_often_than_a_short_one(monkeypatch):
    lengths = []
    render = ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *given: lengths.append(len(given[1])) or render(*given))
    record = generated.chat("ucta" + "ua" * 500)
    assert len(labelled(SOURCES["qwen3"], record)[2]) == 502
    assert sum(lengths) < 2.2 * len(record["messages"])
