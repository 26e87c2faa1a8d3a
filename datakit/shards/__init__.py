"""The on-disk format: schema, writing, manifest and mapped reading."""
