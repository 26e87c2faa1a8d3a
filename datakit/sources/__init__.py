"""Files, tables and hub datasets in; batches of documents out."""
