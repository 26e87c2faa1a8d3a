"""Moved."""
# ruff: noqa
from datakit.shards.examples import IGNORED, id_dtype, shard_schema
