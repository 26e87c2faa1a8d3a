"""Passwords in URLs: `scheme://user:password@host`, `?password=...`, and Go's `user:password@tcp(host)`."""

import re

from datakit.credentials.spans import Spans

HINT = r"://[^\s/:]*:[^\s@]+@|[?&;](?i:password|passwd|pwd)=|@(?:tcp|unix)\("

_NOT_IN_URL = r"\s\"'`<>\\"
# A password may hold an @ itself, so it runs to the last one before the host.
_PASSWORD = rf"[^{_NOT_IN_URL}@]{{1,128}}+(?:@[^{_NOT_IN_URL}@/?#,;]{{0,64}}+(?=@))*+"
_IN_AUTHORITY = re.compile(rf"://[^{_NOT_IN_URL}/:?#\[]{{0,128}}+:({_PASSWORD})@(?=[\w\[$%{{/])")
_IN_GO_ADDRESS = re.compile(rf"(?<=[\"'`=])[\w.-]{{1,64}}+:(?!//)({_PASSWORD})@(?:tcp|unix)\(")
_IN_QUERY = re.compile(rf"[?&;](?:password|passwd|pwd)=([^{_NOT_IN_URL}&;#),]{{1,128}}+)", re.IGNORECASE)
_URL_SO_FAR = re.compile(rf"(?:://|jdbc:)[^{_NOT_IN_URL}]*\Z")
_LONGEST_URL = 500

# In `http://host:8080/users/@me`, what follows the colon is a port and a path.
_PORT_AND_PATH = re.compile(r"(?:\d*|port)[/?#,;]", re.IGNORECASE)
_VARIABLE = re.compile(
    r".*\{.*\}.*|\[.*\]|\$\(.*|\$(?:[A-Z_][A-Z0-9_]*|[a-z_][A-Za-z_]*|\d)|%(?:[sv]|\(\w+.*|\w+%)|.*[{(]"
)
_EXAMPLE = re.compile(r"(?:(?:your|my|db)[_-]?)?(?:password|passwd|pass|pwd|pw)|x+|\*+|\.+", re.IGNORECASE)


def find(text: str) -> Spans:
    matches = [match for match in _IN_AUTHORITY.finditer(text) if not _PORT_AND_PATH.match(match[1])]
    if "@tcp(" in text or "@unix(" in text:
        matches += _IN_GO_ADDRESS.finditer(text)
    matches += [match for match in _IN_QUERY.finditer(text) if _is_in_url(text, match.start())]
    yield from sorted(match.span(1) for match in matches if not _is_placeholder(match[1]))


def _is_in_url(text: str, position: int) -> bool:
    return bool(_URL_SO_FAR.search(text[max(position - _LONGEST_URL, 0) : position]))


def _is_placeholder(password: str) -> bool:
    return bool(_VARIABLE.fullmatch(password) or _EXAMPLE.fullmatch(password))
