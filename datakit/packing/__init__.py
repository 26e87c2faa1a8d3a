"""Packing examples into rows: `plan` decides from their lengths, `rows` moves the tokens, and `rounds` runs both."""
