"""Chats: read from any layout, rendered with a model's template, and labelled."""
