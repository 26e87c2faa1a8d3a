"""Showing a finished output: in the terminal, as JSON and as an HTML page."""
