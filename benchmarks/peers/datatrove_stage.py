"""datatrove's tokenizer stage, without its shuffle. `tokenizers` spreads each batch over all cores."""

import os
import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import ParquetReader
from datatrove.pipeline.tokens import DocumentTokenizer


def main(corpus: str, tokenizer: str, out: str) -> None:
    folder, name = os.path.split(corpus)
    pipeline = [
        ParquetReader(folder, glob_pattern=name, text_key="content", read_metadata=False, recursive=False),
        DocumentTokenizer(
            out,
            tokenizer_name_or_path=f"{tokenizer}/tokenizer.json",
            eos_token="<|endoftext|>",
            shuffle_documents=False,
            batch_size=1000,  # Its default of 10,000 takes 10 GB on this corpus.
        ),
    ]
    LocalPipelineExecutor(pipeline, logging_dir=f"{out}/logs").run()


if __name__ == "__main__":
    main(*sys.argv[1:])
