"""The names of the files and folders in an output."""

MANIFEST = "manifest.json"
DROPPED = "dropped.parquet"
DOCUMENTS = "documents"  # The folder of the list of kept documents.
TOKENIZER = "tokenizer"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")  # What that folder always holds.
SAVED_TOKENIZER_FILES = (*TOKENIZER_FILES, "tokenizer.model")  # All that it may hold.
WORK = ".datakit"  # Holds an unfinished run's receipts and scratch files.
EXPORT_RECORD = ".datakit-export"  # Marks an export's folder, and lists its files.
RESERVED = (MANIFEST, DROPPED, DOCUMENTS, TOKENIZER, "run.json", "dataset_dict.json")  # No split can be named so.
