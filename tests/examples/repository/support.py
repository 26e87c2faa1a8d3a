"""Tables of repositories, and their examples as text."""

import random
import re

from tests import tokenizers as small
from tests.examples.support import Speller, run
from tests.outputs import examples

BRIEF = {"«<|?repo_name|?>»": "«R»", "«<|?file_sep|?>»": "«F»", "«<|?fim_(.)[a-z]+|?>»": r"«\1»"}


def table(**repositories):
    return [
        {"repo_name": name, "path": path, "content": text}
        for name, files in repositories.items()
        for path, text in files.items()
    ]


def infill(folder, records, tokenizer="gpt2", **settings):
    return run(folder, records, tokenizer, repo_level=True, **settings)


def shown(out, split="train"):
    speller = Speller(out)
    return [speller.show(example["input_ids"]) for example in examples(out, split)]


def files_of(example):
    """The repository of an example, and the path and text of each file in it, with the infill undone."""
    qwen = "«<|repo_name|>»" in example
    for pattern, brief in BRIEF.items():
        example = re.sub(pattern.replace("|", r"\|"), brief, example)
    example = re.sub(r"«(<s>|</s>|<\|endoftext\|>|<\|begin_of_text\|>)»", "", example)
    example = re.sub(r"«p»(.*)«s»(.*)«m»(.*)", r"\1\3\2", example, flags=re.DOTALL)
    name, *files = example.removeprefix("«R»").split("\n«F»" if qwen else "«F»")
    return name, [tuple(file.split("\n", 1)) for file in files]


def corpus(count=12, files=5):
    """Rows of many repositories, shuffled."""
    draws = random.Random(0)
    own = {
        f"r{n}": {f"d/f{m}.py": f"import f{m + 1}\n{n}" + small.CODE[: draws.randrange(1200)] for m in range(files)}
        for n in range(count)
    }
    return draws.sample(table(**own), count * files)


TWO = table(r={"a.py": "one\n", "b.py": "two\n"})
