"""`tokenize`: text or chats in, examples out."""

import dataclasses
from typing import Any

from datakit.commands.pipeline import make_examples
from datakit.examples.settings import TokenizeCommand
from datakit.settings import parse
from datakit.sources.corpus import Paths
from datakit.tokenization.cache import with_tokenizer_name


def tokenize(*sources: Paths, **settings: Any) -> dict[str, Any]:
    """Turn text or chats into examples, and return the output's manifest. The keywords are the command's flags."""
    command = parse(TokenizeCommand, with_tokenizer_name(settings))
    command = dataclasses.replace(command, filters=command.filters.with_preset("none"))
    return make_examples(tokenize, sources, command).to_dict()
