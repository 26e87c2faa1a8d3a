"""Moved."""

# ruff: noqa
from datakit.chats.values import chat_text, leaves, map_strings, rewrite
