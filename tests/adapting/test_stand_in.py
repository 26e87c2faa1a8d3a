"""The quality benchmark's stand-in is trained on trees of requests, which must equal the requests themselves."""

import random

import pytest
import torch
import transformers

from benchmarks.quality.stand_in import Lessons, Sizes, Target
from tests import tokenizers as small

MODEL = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(scope="module")
def lessons():
    return Lessons(MODEL, [small.CODE])


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL)


@pytest.mark.parametrize("seed", range(3))
def test_each_middle_sees_its_own_request_and_stands_where_the_original_does(lessons, tokenizer, seed):
    tree = lessons.draw(random.Random(seed), Sizes(snippet=0, prefix=80, suffix=30, tree=300), skip_share=0)
    mask = tree.attention_mask()[0, 0]
    middles = [target for target in tree.targets if target.part == "middle"]
    assert len(middles) > 10
    for target in middles:
        seen = mask[target.node].nonzero().flatten().tolist()
        assert [tree.positions[node] for node in seen] == list(range(len(seen)))
        ids = [tree.ids[node] for node in seen]
        start, cut, end = (ids.index(sentinel) for sentinel in lessons.sentinels)
        prefix, suffix, middle = map(tokenizer.decode, (ids[start + 1 : cut], ids[cut + 1 : end], ids[end + 1 :]))
        assert ids[: end + 1] == lessons.prompter.editor_prompt(prefix, suffix, [])
        assert prefix + middle in small.CODE
        assert tokenizer.decode(tree.original_ids[start + 1 : target.original + 1]) + target.typed == prefix + middle


def test_a_middle_goes_on_from_what_is_typed_and_stops_at_the_end_of_its_line(lessons, tokenizer):
    def predicted(chances, typed):
        logits = torch.full([len(tokenizer)], -1e4)
        for text, chance in chances.items():
            logits[tokenizer.encode(text)] = torch.tensor(chance).log()
        wanted = lessons.prediction(logits, Target(0, "middle", 0, typed, 1.0))
        return {tokenizer.decode(number): float(wanted[number]) for number in wanted.nonzero().flatten().tolist()}

    chances = {" return": 0.3, " result": 0.1, " if": 0.2, "\n": 0.1, "\n   ": 0.3}
    assert predicted(chances, " re") == pytest.approx({"turn": 0.75, tokenizer.tokenize("sult")[0]: 0.25})
    assert predicted(chances, "") == pytest.approx({" return": 0.3, " result": 0.1, " if": 0.2, "<|endoftext|>": 0.4})
