"""Views of a finished output: terminal, JSON and HTML."""
