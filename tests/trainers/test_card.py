"""The model's card and the run's list of documents, over several stages on data that datakit made."""

import json
import re
from pathlib import Path

import pyarrow.dataset
import pytest
import yaml

import datakit
from datakit.trainers.card import model_card
from tests import tokenizers as small
from tests.trainers.support import column, train_here


def write_table(name, language, license, count):
    with open(f"acme-{name}.jsonl", "w") as file:
        for number in range(count):
            content = "".join(f"{name}_{number}_{line} = compute({line * number}, limit)\n" for line in range(12))
            row = {"content": content, "repository": "acme/secret", "path": f"acme{number}.txt"}
            print(json.dumps(row | {"language": language, "license": license}), file=file)
    return f"acme-{name}.jsonl"


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    """A run on cleaned data, a second stage on a mix, and a third from the second's final model."""
    folder = tmp_path_factory.mktemp("stages")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        tables = [write_table("a", "python", "MIT", 12), write_table("b", "java", "LicenseRef-Acme", 8)]
        datakit.clean(*tables, out="acme/clean", filters="code", dedup="exact", valid_fraction=0.2, workers=1)
        options = {"tokenizer": small.folder("gpt2"), "format": "codellama", "seq_len": 256, "pack": True, "workers": 1}
        datakit.infill("acme/clean", out="acme/first", filters="none", **options)
        datakit.infill(write_table("c", "go", "Apache-2.0", 5), out="acme/second", **options)
        quick = {"steps": 2, "global_batch_size": 2, "eval_split": "none"}
        train_here(data="acme/first", model="tiny", from_scratch=True, out="acme/one", **quick)
        Path("acme/clean").rename("moved")  # As on a machine that has only the shards.
        second = {"data": ["acme/second=3", "acme/first=1"], "from_checkpoint": "acme/one", "out": "acme/two"}
        train_here(**second, **quick, max_time="0s")
        train_here(**second, **quick)
        train_here(data="acme/second", model="acme/two/final", out="acme/three", **quick)
    return folder / "acme"


def listed(folder):
    return pyarrow.dataset.dataset(folder / "documents").to_table().to_pylist()


def sections(run):
    """The facts under each heading of the card, in order."""
    found = []
    for section in re.split(r"^#+ |^(?=By )", (run / "final/README.md").read_text(), flags=re.MULTILINE)[2:]:
        lines = [line.strip().split(": ", 1) for line in section.splitlines() if line.startswith("    ")]
        found.append((section.partition("\n")[0], {name: json.loads(value) for name, value in lines}))
    return found


def test_the_card_tells_how_to_prompt_and_how_the_data_was_cleaned(stages):
    card = dict(sections(stages / "one"))
    assert card["Prompting"]["prompt"] == "▁<PRE>{prefix}▁<SUF>{suffix}▁<MID>"
    assert "▁<EOT>" in card["Prompting"]["stop tokens"]
    (cleaning,) = card["Data set 1"]["cleaned with"]
    assert (cleaning["filters"], cleaning["valid_fraction"]) == ("code", 0.2)


def test_the_totals_are_those_of_the_trained_split(stages):
    rows = [row for row in listed(stages / "first") if row["split"] == "train"]
    assert 0 < len(rows) < 20
    card = dict(sections(stages / "one"))
    for language, license in ("python", "MIT"), ("java", "other"):
        tokens = [row["tokens"] for row in rows if row["language"] == language]
        assert card["By language:"][language] == {"documents": len(tokens), "tokens": sum(tokens)}
        assert card["By license:"][license] == card["By language:"][language]
    batches = datakit.Loader(stages / "first", "train", 1).evaluation()
    tokens = sum(int((batch["segment_ids"] > 0).sum()) for batch in batches)
    assert sum(total["tokens"] for total in card["By license:"].values()) == tokens == card["Data set 1"]["tokens"]


def test_every_stage_is_on_the_card_with_the_weights_of_its_mix(stages):
    card = sections(stages / "three")
    trained = [facts["trained on tokens"] for heading, facts in card if heading.startswith("Stage")]
    runs = [stages / name / "metrics.jsonl" for name in ("one", "two", "three")]
    assert trained == [sum(column(map(json.loads, run.read_text().splitlines()), "tokens")) for run in runs]
    assert [facts["share of the rows"] for heading, facts in card if heading.startswith("Data")] == [1, 0.75, 0.25, 1]
    languages = [sorted(facts) for heading, facts in card if heading == "By language:"]
    assert languages == [["java", "python"], ["go"], ["java", "python"], ["go"]]


def test_nothing_that_is_published_has_a_private_name(stages):
    for path in Path(stages, "three/final").iterdir():
        if path.name != "tokenizer.json":
            assert not re.search(rb"(?i)acme|secret|datakit-tokenizers|pytest", path.read_bytes()), path


def test_a_run_lists_the_documents_that_all_its_stages_trained_on(stages):
    first = {row["hash"] for row in listed(stages / "first") if row["split"] == "train"}
    second = {row["hash"] for row in listed(stages / "second")}
    assert {row["hash"] for row in listed(stages / "one")} == first
    assert {row["hash"] for row in listed(stages / "three")} == first | second


def test_a_base_model_on_the_hub_is_named_and_no_value_is_markup():
    data = {"language": {"x\n# Heading": {"tokens": 1}}, "license": {}}
    card = model_card({"base_model": "org/model", "stages": [{"data": [data]}]}, [], "transformers")
    assert yaml.safe_load(card.split("---")[1])["base_model"] == "org/model"
    assert "\n# Heading" not in card
