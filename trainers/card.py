"""A trained model's history, stage by stage, and the card that is written from it.

Both lie beside the weights and are published with them. So they name no folder, repository or file of the user's, and
of the sources only those on the hub.
"""

import json
import os
import re
from collections.abc import Sequence
from typing import Any

from datakit.errors import DatakitError, printable
from datakit.exporting.card import shown_settings
from datakit.shards import document_list
from datakit.shards.output import Output, TokenOutput, open_output
from datakit.trainers import checkpoint
from datakit.trainers.data import TrainingData
from datakit.trainers.plan import read_json_of
from datakit.trainers.settings import TrainSettings

Facts = dict[str, Any]

STAGES_FILE = "training_stages.json"  # Holds `base_model`, and `stages` from the first to the last.
_UNRECORDED_STAGE: Facts = {"note": "An earlier release of datakit trained this stage, and did not record its data."}
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_TOTALS = ("language", "license")


class TrainingHistory:
    """`origin` is the model or checkpoint that the run starts from. `resumed` is its own checkpoint, if it has one."""

    def __init__(self, data: TrainingData, settings: TrainSettings, origin: str | None, resumed: str | None) -> None:
        self._data = data
        self._settings = settings
        own = read_json_of(resumed, STAGES_FILE) if resumed else {}
        earlier = read_json_of(origin, STAGES_FILE) if origin and not own else {}
        if own:
            self._base = own["base_model"]
            self._earlier_stages = own["stages"][:-1]
        elif earlier:
            self._base = earlier["base_model"]
            self._earlier_stages = earlier["stages"]
        else:
            from_checkpoint = origin is not None and checkpoint.is_checkpoint(origin)
            base = checkpoint.read_state(origin).base if origin and from_checkpoint else origin
            self._base = base if base and _is_on_hub(base) else None
            self._earlier_stages = [_UNRECORDED_STAGE] if from_checkpoint else []
        self._sources = [_describe_data(output, settings.split) for output in data.outputs]

    def at(self, step: int, tokens: int) -> Facts:
        """What `STAGES_FILE` holds after so many steps and tokens of this stage."""
        data = self._data
        sources = []
        for number, epochs in enumerate(data.epochs_by_source(step).values()):
            use = {
                "share of the rows": round(data.row_shares[number], 4),
                "share of the tokens": round(data.loader.token_shares[number], 4),
                "epochs": round(epochs, 4),
            }
            sources.append(use | self._sources[number])
        stage = {
            "steps": step,
            "trained on tokens": tokens,
            "global_batch_size": self._settings.global_batch_size,
            "seq_len": data.loader.seq_len,
            "lr": self._settings.lr,
            "precision": self._settings.precision,
            "data": sources,
        }
        return {"base_model": self._base, "stages": [*self._earlier_stages, stage]}


def _describe_data(output: TokenOutput, split: str) -> Facts:
    """The totals are those of the split that is trained on."""
    manifest = output.manifest
    inputs = []
    cleanings = []
    for entry in manifest.inputs:
        cleaned = [each for each in map(_open_cleaned, entry.sources) if each]
        if len(cleaned) < len(entry.sources):
            inputs.append(entry)
            continue
        for each in cleaned:  # It was `clean` that read the user's files and applied the filters.
            inputs += each.manifest.inputs
            cleanings.append(shown_settings(each.manifest))
    sources = [source if _is_on_hub(source) else "(not named)" for entry in inputs for source in entry.sources]
    facts: Facts = {"sources": list(dict.fromkeys(sources)), "files": sum(entry.files for entry in inputs)}
    if cleanings:
        facts["cleaned with"] = cleanings
    facts["tokenized with"] = shown_settings(manifest)

    shards = [shard for shard in output.shards(split) if shard.draw == 0]
    facts["examples"] = sum(shard.examples for shard in shards)
    facts["tokens"] = sum(shard.tokens for shard in shards)
    facts["fingerprint"] = output.fingerprint(split)
    for column in _TOTALS:
        facts[column] = _totals(output, column, split, facts["tokens"])
    if document_list.files(output.folder):
        facts["documents"] = sum(total.get("documents", 0) for total in facts["language"].values())
    return facts


def _open_cleaned(source: str) -> Output | None:
    if not os.path.isdir(source):
        return None
    try:
        return open_output(source, ["documents"])
    except DatakitError:
        return None


def _totals(output: TokenOutput, column: str, split: str, tokens: int) -> dict[str, dict[str, int]]:
    """Documents and tokens for each language or license, the largest first."""
    totals: dict[str, dict[str, int]] = {}
    for value, total in document_list.totals(output.folder, column, split).items():
        name = value or "unknown"
        if "Ref-" in name:  # SPDX's prefix for a license that its owner has named.
            name = "other"
        sums = totals.setdefault(name, {"documents": 0, "tokens": 0})
        sums["documents"] += total.documents
        sums["tokens"] += total.tokens
    unlisted = tokens - sum(sums["tokens"] for sums in totals.values())
    if unlisted > 0:  # Older outputs have no list of documents.
        totals["not recorded"] = {"tokens": unlisted}
    return dict(sorted(totals.items(), key=lambda item: -item[1]["tokens"]))


def _is_on_hub(name: str) -> bool:
    return _HUB_NAME.fullmatch(name) is not None and not os.path.lexists(name)


def model_card(history: Facts, prompting: Sequence[Facts], library: str) -> str:
    """`prompting` has the facts of each infill format, and then the stop tokens."""
    lines = ["---", f"library_name: {library}", "pipeline_tag: text-generation"]
    if history["base_model"]:
        lines.append(f"base_model: {json.dumps(history['base_model'])}")
    lines += ["tags:", "- datakit", "---", "", "# A model trained with datakit", ""]
    lines += [
        "The values below are JSON. For an infill format, `datakit.infill_prompt` gives a prompt's exact ids.",
        "",
    ]
    lines += ["## Prompting", ""]
    for facts in prompting:
        lines += _block(facts)
    for number, stage in enumerate(history["stages"], 1):
        lines += [f"## Stage {number} of training", "", *_block(stage, without=["data"])]
        for place, data in enumerate(stage.get("data", []), 1):
            lines += [f"### Data set {place}", "", *_block(data, without=_TOTALS)]
            for column in _TOTALS:
                lines += [f"By {column}:", "", *_block(data[column])]
    return "\n".join(lines)


def _block(facts: Facts, without: Sequence[str] = ()) -> list[str]:
    """Indented as a block of code, in which Markdown obeys nothing."""
    lines = [f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in facts.items() if name not in without]
    return [*("    " + printable(line).replace("\n", " ") for line in lines), ""]
