"""The special tokens that give the data's examples their structure. LoRA trains their embeddings."""

from datakit import storage
from datakit.infilling.formats import Format
from datakit.shards.names import TOKENIZER
from datakit.shards.output import TokenOutput
from datakit.trainers.core.vocabulary import data_tokenizer


def sentinel_ids(data: TokenOutput) -> tuple[int, ...]:
    """Those of the infill formats or the chat template, and the end-of-text token with them. Plain text has none.

    Tokens that the model's vocabulary already had count too: a base model often has them, and never saw them.
    """
    manifest = data.manifest
    tokenizer = data_tokenizer(data)
    texts = set(manifest.tokenizer.added)
    for values in manifest.formats:
        texts.update(Format(**values).sentinels)
    if manifest.labels and not manifest.formats:
        template = str(storage.read_json(data.path(TOKENIZER, "tokenizer_config.json")).get("chat_template", ""))
        added_tokens = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        texts.update(text for text in added_tokens if text.strip() and text in template)
    ids = {number for text, number in tokenizer.get_vocab().items() if text in texts}
    if ids:
        ids.add(manifest.tokenizer.eos_id)
    return tuple(sorted(ids))
