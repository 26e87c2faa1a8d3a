"""`infill`: source code in, fill-in-the-middle examples out."""

import dataclasses
from typing import Any

from datakit.commands.pipeline import make_examples
from datakit.errors import UsageError
from datakit.examples.settings import InfillCommand, with_implied
from datakit.settings import build, resolve
from datakit.sources.corpus import Paths
from datakit.tokenization.cache import with_tokenizer_name


def infill(*sources: Paths, **settings: Any) -> dict[str, Any]:
    """Turn source code into infill examples, and return the output's manifest.

    The keywords are the flags of `datakit infill`: `datakit.infill("src", lang="java", seq_len=4096)`.
    """
    given = resolve([InfillCommand], with_tokenizer_name(settings))
    command = build(InfillCommand, with_implied(given))
    if command.source.chat:
        raise UsageError("Chats are not infilled. Use `datakit tokenize --chat`.")
    command = dataclasses.replace(command, filters=command.filters.with_preset("code"))
    return make_examples(infill, sources, command).to_dict()
