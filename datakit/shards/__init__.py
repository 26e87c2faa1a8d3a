"""The format of an output on disk, which docs/format.md describes."""
