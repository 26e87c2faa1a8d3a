"""Shards rewritten for other training stacks."""
