"""PEM, OpenSSH and PGP private keys, also inside string literals or without their last line."""

import re

from datakit.credentials.spans import Spans

HINT = "PRIVATE KEY"

_KEY_START = r"-{4,5} ?BEGIN [A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)? ?-{4,5}"
_KEY = re.compile(_KEY_START)
_KEY_END = re.compile(r"-{4,5} ?END [A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)? ?-{4,5}")
_ENCODED = re.compile(r"[A-Za-z0-9+/=\\]{16,}")
_LONG_RUN = 40
_BARE_BODY = re.compile(r"[A-Za-z0-9+/=\\\s]+")
# Lines of base64, with the quotes, escapes and comment marks between them, and the short line that ends them.
_OPEN_BODY = re.compile(
    r"(?:(?:[^A-Za-z0-9\\]|\\[nr]){0,80}+[A-Za-z0-9+/=]{32,}+)++(?:(?:\r?\n|\\n)[A-Za-z0-9+/]*+=*+(?![^\r\n\"'\\]))?"
)


def find(text: str) -> Spans:
    """Code that only parses keys has both markers too, but no base64 between them."""
    for start in _KEY.finditer(text):
        body_end = max(text.find("----", start.end()), start.end())
        end = _KEY_END.match(text, body_end)
        if not end or not _is_key(text[start.end() : body_end]):
            end = _OPEN_BODY.match(text, start.end())
        if end:
            yield start.start(), end.end()


def _is_key(body: str) -> bool:
    """A key is base64 alone, or at least half base64 with one long run, as in the string literals of a program."""
    runs = [len(run) for run in _ENCODED.findall(body)]
    if not runs:
        return False
    if _BARE_BODY.fullmatch(body):
        return True
    visible = len("".join(body.split()))
    return max(runs) >= _LONG_RUN and 2 * sum(runs) >= visible
