"""Shards and models, rewritten in the formats of other tools."""
