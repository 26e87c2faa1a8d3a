"""Private keys: PEM, OpenSSH and PGP in any escaping, and the same keys without their first and last lines."""

import base64
from collections.abc import Iterator

from datakit.credentials.rules import PRIVATE_KEY, Found, Rule, Syntax, regex

_SPACE = r"(?:[ +]|%20)"  # A key may be part of a URL.
_LABEL = rf"{_SPACE}(?:[A-Z0-9]{{1,12}}{_SPACE}){{0,3}}PRIVATE{_SPACE}KEY(?:{_SPACE}BLOCK)? ?-{{4,5}}"
_BEGIN = rf"-{{4,5}} ?BEGIN{_LABEL}"
_END = rf"-{{4,5}} ?END{_LABEL}"
_ENCODED = r"[A-Za-z0-9+/=\\%]{16,}"
_ONLY_ENCODED = r"[A-Za-z0-9+/=\\\s]+"
_LONG_RUN = 40

# Lines of base64, with the quotes, escapes, comment marks or `echo` between them, and the short line that ends them.
_BETWEEN_LINES = r"(?:>> ?\S++\s++echo |[^A-Za-z0-9\\]|\\+[nr]){0,80}+"
_LAST_LINE = r"(?:(?:\r?\n|\\n)[A-Za-z0-9+/]*+=*+(?![^\r\n\"'\\]))?"
_LINES = rf"(?:{_BETWEEN_LINES}[A-Za-z0-9+/=]{{32,}}+)++{_LAST_LINE}"
_HEADERS = r"(?:\s*+(?:Proc-Type|DEK-Info|Version|Comment):[^\r\n\\]*+)*+"

# How the base64 of each kind of key starts.
_BARE_STARTS = "|".join(
    (
        "IBADANBgkqhkiG9w0BAQEFAAS",  # RSA in PKCS #8
        "IBAAK[BC]",  # RSA in PKCS #1
        "MHcCAQEEI|MHQCAQEEI|MIGkAgEBBD",  # Elliptic curves in SEC 1
        "AgEAMBMGByqGSM49|AgEAMBAGByqGSM49",  # Elliptic curves in PKCS #8
        "MC4CAQAwBQYDK2V[uw]BCIEI",  # Ed25519 and X25519
        "b3BlbnNzaC1rZXktdjE",  # OpenSSH
    )
)
_BARE_KEY = rf"(?<![A-Za-z0-9+/])(?:MI[A-Za-z0-9+/]{{2,4}})?(?:{_BARE_STARTS})[A-Za-z0-9+/=]{{24,}}+(?:{_LINES})?"
_ENCODED_BEGIN = "LS0tLS1CRUdJTi"  # A whole PEM file in base64 once more, as Kubernetes stores it.
_ENCODED_LABEL_LENGTH = 56

# The private numbers of a JSON Web Key, of .NET's XML and of PuTTY's file.
_PRIVATE_NUMBERS = (
    r"""["'](?:d|p|q|dp|dq|qi|k)["']\s*:\s*["']([\w-]{22,})["']"""
    r"|<(?:D|P|Q|DP|DQ|InverseQ)>([A-Za-z0-9+/=]{40,})<"
    rf"|Private-Lines: \d+\s+(?=[A-Za-z0-9+/])({_LINES})"
)


def _find_pem(text: str, syntax: Syntax) -> Iterator[Found]:
    """Code that only parses keys has both markers too, but no base64 between them."""
    for begin in regex(_BEGIN).finditer(text):
        body_end = max(text.find("----", begin.end()), begin.end())
        end = regex(_END).match(text, body_end)
        if not end or not _is_key(text[begin.end() : body_end]):
            end = regex(_HEADERS + _LINES).match(text, begin.end())
        if end:
            yield Found(begin.start(), end.end(), PRIVATE_KEY)


def _is_key(body: str) -> bool:
    """A key is base64 alone, or at least half base64 with one long run, as in the string literals of a program."""
    runs = [len(run) for run in regex(_ENCODED).findall(body)]
    if not runs:
        return False
    if regex(_ONLY_ENCODED).fullmatch(body):
        return True
    visible = len("".join(body.split()))
    return max(runs) >= _LONG_RUN and 2 * sum(runs) >= visible


def _find_bare(text: str, syntax: Syntax) -> Iterator[Found]:
    return (Found(*match.span(), PRIVATE_KEY) for match in regex(_BARE_KEY).finditer(text))


def _find_encoded_pem(text: str, syntax: Syntax) -> Iterator[Found]:
    for match in regex(rf"{_ENCODED_BEGIN}[A-Za-z0-9+/]{{50,}}+=*+(?:\s++[A-Za-z0-9+/]{{60,}}+=*+)*+").finditer(text):
        if b"PRIVATE KEY" in base64.b64decode(match[0][:_ENCODED_LABEL_LENGTH]):
            yield Found(*match.span(), PRIVATE_KEY)


def _find_numbers(text: str, syntax: Syntax) -> Iterator[Found]:
    return (Found(*match.span(match.lastindex or 0), PRIVATE_KEY) for match in regex(_PRIVATE_NUMBERS).finditer(text))


RULES = (
    Rule([rf"PRIVATE{_SPACE}KEY"], _find_pem, reads_whole_document=True),
    Rule([_BARE_STARTS], _find_bare, reads_whole_document=True),
    Rule([_ENCODED_BEGIN], _find_encoded_pem, reads_whole_document=True),
    Rule([r"""["']kty\\*["']|<RSAKeyValue>|Private-Lines:"""], _find_numbers, reads_whole_document=True),
)
