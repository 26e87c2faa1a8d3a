"""Passwords and tokens that are known by their place: in a URL, a header, a command or a call that logs in."""

import base64
import binascii
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from datakit.credentials.rules import PASSWORD, TOKEN, Found, Rule, Syntax, regex
from datakit.credentials.values import Role, is_literal, is_random, is_secret

_NOT_IN_URL = r"\s\"'`<>\\"
# A password may hold an @ itself, so it runs to the last one before the host.
_URL_PASSWORD = rf"([^{_NOT_IN_URL}@]{{1,256}}+(?:@[^{_NOT_IN_URL}@/?#,;]{{0,64}}+(?=@)){{0,8}}+)"
_URL_USER = rf"[^{_NOT_IN_URL}/:?#\[]{{0,128}}+"
_ARGUMENT = r"""["']?((?<=")[^"\s]++(?=")|(?<=')[^'\s]++(?=')|<\w+>|[^\s"'`\\;|)<>]++)"""
_SAME_COMMAND = r"\b(?:[^\r\n|;]|(?<=\\)(?:\r\n?+|\n)){0,300}?\s"
_STRING = r"""["']([^"'\s]++)["']"""
_ANY_ARGUMENT = r"""(?:"[^"\r\n]{0,300}"|'[^'\r\n]{0,300}'|\{[^{}]{0,200}\}|[\w$.&]{1,60})\s*,\s*"""

_BYTES = r"(?:b|[\w.]{0,30}GetBytes\(|\[\]byte\()?"


def _is_url_password(value: str) -> bool:
    """In `http://host:8080/users/@me`, what follows the colon is a port and a path."""
    is_port = regex(r"(?i)(?:\d*|port)[/?#,;]").match(value)
    is_example = regex(r"(?i)(?:(?:your|my|db)[_-]?)?(?:password|passwd|pass|pwd|pw|secret|token)").fullmatch(value)
    return len(value) > 3 and not is_port and not is_example and is_literal(value)


def _is_basic_credential(value: str) -> bool:
    try:
        decoded = base64.b64decode(value + "==").decode("ascii")
    except (binascii.Error, UnicodeDecodeError):
        return False
    return decoded.isprintable() and _is_url_password(decoded.partition(":")[2])


def _is_token(value: str) -> bool:
    return is_literal(value) and is_random(value)


_is_password = functools.partial(is_secret, role=Role.PASSWORD)
_is_unusual = functools.partial(is_secret, role=Role.MAYBE_PASSWORD)


class _Place(NamedTuple):
    hint: str
    pattern: str  # Its one group is the value.
    is_credential: Callable[[str], bool]
    kind: str = PASSWORD

    def find(self, text: str, syntax: Syntax) -> Iterator[Found]:
        for match in regex(self.pattern).finditer(text):
            if self.is_credential(match[1]):
                yield Found(*match.span(1), self.kind)


def _call(names: str, position: int, kind: str = PASSWORD) -> _Place:
    """Functions that take a credential as the argument at this position, counted from 0."""
    pattern = rf"(?:{names})\(\s*(?:{_ANY_ARGUMENT}){{{position}}}{_BYTES}{_STRING}\s*[.,)]"
    before_quote = "[^)]*" if position else "[^),]*"
    is_credential = _is_password if position > 1 else _is_unusual  # After an address and a user, a plain word is one.
    return _Place(rf"(?:{names})\({before_quote}[\"']", pattern, is_credential, kind)


_URL_HINT = r":\\*/\\*/[^\s/]*"
_PLACES = (
    # https://user:x@host, https://x@host, Go's user:x@tcp(host), and Oracle's user/x@host
    _Place(rf"{_URL_HINT}:[^\s@]+@", rf"://{_URL_USER}:{_URL_PASSWORD}@(?=[\w\[$%{{/])", _is_url_password),
    _Place(rf"{_URL_HINT}\w{{8}}(?::[\w-]*)?@", r"https?://([\w-]{16,256}+)(?::[\w-]{0,20})?@", _is_token, TOKEN),
    _Place(r"@(?:tcp|unix)\(", rf"(?<![\w.-])[\w.-]{{1,64}}+:(?!//){_URL_PASSWORD}@(?:tcp|unix)\(", _is_url_password),
    _Place(
        r"jdbc:oracle:|sqlplus |expdp |impdp |[oO]racle(?:db)?\.connect",
        rf"(?:jdbc:oracle:\w+:|(?:sqlplus|expdp|impdp) (?:-\w+ )?|\.connect\([\"'])\w{{1,64}}/\"?{_URL_PASSWORD}\"?@",
        _is_url_password,
    ),
    # A URL's query, where any value is a literal, and the signature that makes a URL a credential.
    _Place(
        r"[?&;](?i:password|passwd|pwd)=",
        rf"(?:://|jdbc:)[^{_NOT_IN_URL}]{{1,500}}?[?&;](?i:password|passwd|pwd)=([^{_NOT_IN_URL}&;#),]++)",
        _is_url_password,
    ),
    _Place(r"(?:[?&;]sig|-Signature)=", r"(?:[?&;]sig|-Signature)=([\w%+/=-]{32,}+)", is_literal, TOKEN),
    _Place(r"[?&](?i:appid|key)=\w", r"[?&](?i:appid|key)=([\w-]++)", _is_token, TOKEN),
    _Place(r"(?:infura\.io|alchemy\.com)/v", r"(?:infura\.io|alchemy\.com)/v\d/([\w-]++)", _is_token, TOKEN),
    # Authorization headers and session cookies.
    _Place(
        r"(?:[Bb]earer|BEARER|Token|token|Bot|SSWS|Api-?[Kk]ey) (?:[\w+/=.~-]*\d|[\w+/=.~-]{24})",
        r"(?:\b(?i:bearer)|(?:[\"'`]|(?i:authorization):? )(?:[Tt]oken|Bot|SSWS|Api-?[Kk]ey)) ([\w+/=.~|-]*[\w=-])",
        _is_token,
        TOKEN,
    ),
    _Place(r"Bearer \\*[\"'] ?[+.] ?\\*[\"']", rf"Bearer [\"'] ?[+.] ?{_STRING}", _is_token, TOKEN),
    _Place(r"[Bb]asic [a-zA-Z0-9+/]+[A-Z0-9]", r"\b[Bb]asic ([A-Za-z0-9+/]{8,}+=*)", _is_basic_credential, TOKEN),
    _Place(r"(?i:sess(?:ion)?_?id)=", r"(?i:sess(?:ion)?_?id)=([\w%.-]++)", _is_token, TOKEN),
    # An XML attribute's value that comes before its name.
    _Place(
        r'" (?:key|name)=\\*"[\w.:]*[Pp]assword', r'value="([^"]++)" (?:key|name)="[\w.:]*[Pp]assword"', _is_password
    ),
    # Commands.
    _Place(
        r"\s(?:-u|--user)[ =]?\\*[\"']?[\w@.$-]+:",
        rf"\bcurl{_SAME_COMMAND}(?:-u|--user)[ =]?[\"']?[\w@.${{}}-]++:([^\s\"'`\\]++)",
        _is_password,
    ),
    _Place(r"(?:mysql|mariadb)[^\n]* -p\S", rf"\b(?:mysql|mariadb)\w*{_SAME_COMMAND}-p{_ARGUMENT}", _is_password),
    _Place(r"sshpass -p", rf"\bsshpass -p ?{_ARGUMENT}", _is_password),
    _Place(r"(?: login|mongo\w*) [^\n]*-p ", rf"(?: login|\bmongo\w*){_SAME_COMMAND}-p {_ARGUMENT}", _is_password),
    _Place(r"redis-cli[^\n]* -a ", rf"\bredis-cli{_SAME_COMMAND}-a {_ARGUMENT}", _is_password),
    _Place(r"sqlcmd[^\n]* -P ", rf"\bsqlcmd{_SAME_COMMAND}-P {_ARGUMENT}", _is_password),
    _Place(r"ldap[^\n]* -w ", rf"\bldap\w+{_SAME_COMMAND}-w {_ARGUMENT}", _is_password),
    _Place(
        r"--password-stdin|sudo -S",
        rf"\becho {_ARGUMENT}[\"']? ?\|.{{0,200}}(?:--password-stdin|sudo -S)",
        _is_password,
    ),
    _Place(r" pass:", r"-pass(?:in|out|word)? pass:([^\s\"'`\\]++)", _is_password),
    _Place(r"\| ?(?:sudo )?chpasswd", r"""\becho ["']?\w+:([^\s"'|]++)["']? ?\| ?(?:sudo )?chpasswd""", _is_password),
    _Place(r"ConvertTo-SecureString", rf"ConvertTo-SecureString (?:-String )?{_STRING}", _is_password),
    # SQL.
    _Place(
        r"(?i:identified (?:with \w+ )?by|password) \\*['\"]",
        rf"(?i:(?:user|grant|role)\b[^;]{{0,200}}?(?:identified (?:with \w+ )?by|password)) {_STRING}",
        _is_password,
    ),
    _Place(r"(?i:user \w+ identified by)", r"(?i:user \w+ identified by) (\w++)", _is_unusual),
    # Calls, and the constant by which Java names an LDAP password.
    _call(r"(?:[jr]edis|client)\.auth|[pP]asswordEncoder\.encode|bcrypt|Hash::make|hashpw|generate_password_hash", 0),
    _call(r"SecretKeySpec|Fernet|SymmetricSecurityKey", 0, TOKEN),
    _call(r"[lL]ogin|[bB]asicAuth|DigestAuth|auth ?[=:] ?|(?:auth|AuthTokens|Credentials)\.basic|WiFi\.begin", 1),
    _call(r"NetworkCredential|PasswordAuthentication(?:Token)?|PasswordCredentials?|(?:ks|[sS]tore)\.load", 1),
    _call(
        r"jwt\.(?:sign|verify|encode|decode)|createHmac|(?:AWS|Static)Credentials(?:Provider)?|OAuthHandler", 1, TOKEN
    ),
    _call(r"getConnection|(?:mysqli?_|MySQLdb\.|pymysql\.|DBI->)connect|new (?:mysqli|PDO|Sequelize)", 2),
    _call(r"PlainAuth|FTP(?:_TLS)?|create_(?:super)?user", 2),
    _call(r"mysqli?_real_connect", 3),
    _Place(r"SECURITY_CREDENTIALS,", rf"SECURITY_CREDENTIALS,\s*{_STRING}", _is_password),
    # The 12 to 24 words from which a cryptocurrency wallet's keys are made.
    _Place(
        r"(?i:mnemonic|seed_?phrase)[\"'\\]* ?[=:] ?[\"'\\]*[a-z]+ [a-z]+ ",
        r"""(?i:mnemonic|seed_?phrase)["']? ?[=:] ?["']?((?:[a-z]{3,8} ){11,23}[a-z]{3,8})(?![\w ])""",
        _is_password,
    ),
)
RULES = tuple(Rule([place.hint], place.find) for place in _PLACES)
