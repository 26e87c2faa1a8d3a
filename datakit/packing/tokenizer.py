"""One saved tokenizer for a mix of outputs. Their ids agree, but each run may have saved more of its own."""

import dataclasses
import logging

from datakit.shards.output import TOKENIZER, TokenOutput, widest_tokenizer
from datakit.tokenization.tokenizer import Tokenizer


def joined_tokenizer(outputs: list[TokenOutput]) -> Tokenizer:
    """The widest tokenizer, with every token special that is so in any, and with the template of the chats."""
    saved = {output.folder: Tokenizer.load(output.path(TOKENIZER)) for output in outputs}
    widest = saved[widest_tokenizer(outputs).folder]
    special_ids = {id for tokenizer in saved.values() for id in tokenizer.special_ids}
    added_tokens = [
        {**token, "special": token["special"] or token["id"] in special_ids} for token in widest.spec["added_tokens"]
    ]

    config = dict(widest.config)
    templates = {
        output.folder: saved[output.folder].config["chat_template"] for output in outputs if _has_chats(output)
    }
    if templates:
        first = next(iter(templates))
        config["chat_template"] = templates[first]
        if any(template != templates[first] for template in templates.values()):
            logging.getLogger("datakit").warning(
                "These chats were made with different templates, and a tokenizer holds only one: that of %s is saved. "
                "`datakit verify --source` can check the others only in their own folders.",
                first,
            )
    return dataclasses.replace(widest, spec={**widest.spec, "added_tokens": added_tokens}, config=config)


def _has_chats(output: TokenOutput) -> bool:
    return any(output.manifest.settings_of(entry).get("chat") for entry in output.manifest.inputs)
