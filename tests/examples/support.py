"""Reading examples as text, with the reference tokenizer and none of datakit's readers."""

import functools
import itertools
import json
import random
import string
from pathlib import Path

import datakit
from tests import tokenizers as small
from tests.outputs import examples, jsonl

GITHUB_TOKEN = "ghp_" + "".join(random.Random(0).choices(string.ascii_letters + string.digits, k=36))


def run(folder, records, tokenizer="gpt2", **settings):
    """Infill a table of these records. Returns the output."""
    folder.mkdir(exist_ok=True, parents=True)
    defaults = {"filters": "none", "workers": 1, "rate": 1, "overwrite": True, "out": folder / "out"}
    datakit.infill(jsonl(folder / "table.jsonl", records), tokenizer=small.folder(tokenizer), **defaults | settings)
    return Path(settings.get("out", folder / "out"))


def counts(out):
    return json.loads((out / "manifest.json").read_text())["counts"]


class Speller:
    """For the tokenizer of an output."""

    def __init__(self, out):
        self.tokenizer = small.reference(out / "tokenizer")
        self.sentinels = {i: t.content for i, t in self.tokenizer.get_added_tokens_decoder().items() if t.special}
        self._anchor = self.tokenizer.token_to_id("x")

    def text(self, ids):
        """With every space, an implicit one too."""
        return self.tokenizer.decode([self._anchor, *ids])[1:]

    def split(self, ids):
        """The sentinels, and the ids before, between and after them."""
        marks, gaps = [], [[]]
        for i in ids:
            if i in self.sentinels:
                marks.append(self.sentinels[i])
                gaps.append([])
            else:
                gaps[-1].append(i)
        return marks, gaps

    def show(self, ids):
        """As text, with each sentinel in «»."""
        marks, gaps = self.split(ids)
        return "".join(
            self.text(gap) + (f"«{mark}»" if mark else "") for gap, mark in itertools.zip_longest(gaps, marks)
        )

    @functools.cached_property
    def _quiet(self):
        spec = json.loads(self.tokenizer.to_str())
        if "Prepend" in json.dumps(spec["normalizer"]):
            spec["normalizer"] = spec["normalizer"]["normalizers"][1]
        elif spec["pre_tokenizer"]["type"] == "Metaspace":
            spec["pre_tokenizer"]["prepend_scheme"] = "never"
        quiet = type(self.tokenizer).from_str(json.dumps(spec))
        quiet.encode_special_tokens = True
        return quiet

    def ids(self, text):
        """Of text that does not start a document."""
        return self._quiet.encode(text, add_special_tokens=False).ids


def middles(out):
    """For examples in the codegen format, from a tokenizer without BOS: each document's text, and its middles.

    A middle is its start and end in the document's bytes, and the start and end of its piece.
    """
    speller, found = Speller(out), {}
    for example in examples(out):
        text, spans = found.get(example["source"], (b"", []))
        marks, gaps = speller.split(example["input_ids"])
        gaps, count, start, own = [speller.text(gap).encode() for gap in gaps], marks.count("<eom>"), len(text), []
        for n in range(count):
            text += gaps[n]
            own.append((len(text), len(text := text + gaps[count + 3 + 2 * n])))
        text += gaps[count]
        found[example["source"]] = text, spans + [(*span, start, len(text)) for span in own]
    return list(found.values())
