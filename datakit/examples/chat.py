"""Stands in until kinds/chat.py is moved here."""

# ruff: noqa
# type: ignore
from datakit.examples.reading import ExampleReader
from datakit.kinds import chat

ExampleReader.note = ExampleReader.record


class ChatReader(chat.ChatUndoer):
    record = chat.ChatUndoer.note
    spell = lambda self, ids: self.encoder.spell(ids)


class ChatKind(chat.ChatKind):
    reader = ChatReader
    from_settings = classmethod(chat.ChatKind.settle.__func__)
