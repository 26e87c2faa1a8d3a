"""The dataset card of a Parquet export.

It is meant to be published, so it names no file, folder or repository of the user's. That includes the tokenizer,
whose name may be a local folder or a private repository on the hub.
"""

import json
import re
from typing import Any

from datakit.errors import printable
from datakit.shards.manifest import Manifest, TokenManifest
from datakit.wording import counted

_TITLES = {"documents": "Cleaned documents", "examples": "Tokenized examples", "packed": "Packed rows of tokens"}
_MEANINGS = {
    "documents": {
        "source": "the input that the document was read from",
        "content": "its text",
        "messages": "its chat, as JSON",
        "path": "its path within its repository, if known",
        "repository": "that repository, if known",
        "language": "its programming language, if known",
        "commit": "the commit that it was read at, if known",
        "license": "its license, if known",
    },
    "examples": {
        "input_ids": "one example",
        "source": "the document that it is from",
        "piece": "its number within that document, from 0",
    },
    "packed": {
        "input_ids": "examples end to end, without padding",
        "seq_lengths": "each example's length",
        "sources": "the document that each example is from",
        "pieces": "each example's number within its document, from 0",
    },
}
_LABELS = {"labels": "the id where it is trained on, else -100; not shifted"}
_OTHER_COLUMN = "as it was in the input"
# The settings whose values name no file.
_SHOWN_SETTINGS = (
    *("lang", "filters", "dedup", "ngram", "permutations", "threshold", "redact"),
    *("rate", "spans", "spm_rate", "overflow", "strategy", "valid_fraction", "seed"),
)


def dataset_card(manifest: Manifest, split_rows: dict[str, int], columns: list[str]) -> str:
    lines = _front_matter(list(split_rows))
    lines += ["", f"# {_TITLES[manifest.kind]}", "", "| split | rows |", "|---|--:|"]
    lines += [f"| `{name}` | {rows:,} |" for name, rows in split_rows.items()]
    lines += ["", "## Columns", "", *_columns(manifest, columns)]
    lines += ["", "## How it was made", "", "With datakit:", ""]
    for name, value in _facts(manifest).items():
        # Indented as a block of code, so that no value is read as Markdown.
        lines.append(f"    {name}: {printable(json.dumps(value, ensure_ascii=False))}")
    return "\n".join(lines) + "\n"


def _front_matter(splits: list[str]) -> list[str]:
    """The YAML from which the hub, and `datasets.load_dataset`, learn each split's files."""
    lines = ["---", "configs:", "- config_name: default", "  data_files:"]
    for name in splits:
        lines += [f"  - split: {json.dumps(name)}", f"    path: {json.dumps(f'data/{name}-*')}"]
    return [*lines, "task_categories:", "- text-generation", "tags:", "- datakit", "---"]


def _columns(manifest: Manifest, columns: list[str]) -> list[str]:
    meanings = _MEANINGS[manifest.kind]
    remarks = []
    if isinstance(manifest, TokenManifest):
        meanings = meanings | _LABELS
        remarks = ["", f"A row has at most {manifest.seq_len:,} ids. The tokenizer is in `tokenizer/`."]
    if manifest.kind == "packed":
        remarks += ["When you train, use `seq_lengths` to keep the examples of a row from attending to each other."]
    rows = [f"| {_as_code(name)} | {meanings.get(name, _OTHER_COLUMN)} |" for name in columns]
    return ["| column | meaning |", "|---|---|", *rows, *remarks]


def _as_code(name: str) -> str:
    """A column's name for a table's cell. An unusual one is written as HTML entities, so that none of it is markup."""
    if re.fullmatch(r"[\w.-]+", name):
        return f"`{name}`"
    return "<code>" + "".join(f"&#{ord(character)};" for character in printable(name)) + "</code>"


def shown_settings(manifest: Manifest) -> dict[str, Any]:
    settings = _all_settings(manifest)
    return {name: settings[name] for name in _SHOWN_SETTINGS if settings.get(name) not in (None, [])}


def _all_settings(manifest: Manifest) -> dict[str, Any]:
    if len(manifest.inputs) == 1:  # After `pack`, this adds the settings of the examples.
        return manifest.settings_of(manifest.inputs[0]) | manifest.settings
    return manifest.settings


def _facts(manifest: Manifest) -> dict[str, Any]:
    settings = _all_settings(manifest)
    facts = shown_settings(manifest)
    if manifest.draws > 1:
        facts["draws"] = manifest.draws
    if settings.get("decontaminate"):
        facts["decontaminated_against"] = counted(len(settings["decontaminate"]), "benchmark")
    if isinstance(manifest, TokenManifest):
        facts["vocab_size"] = manifest.tokenizer.vocab_size
        if manifest.formats:
            facts["formats"] = [format["name"] for format in manifest.formats]
    return facts | manifest.counts
