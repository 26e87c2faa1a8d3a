"""Literal passwords and keys that are known by the name beside them, in code, configuration and prose.

One pattern reads a name, a separator and a value. `values` then decides whether the value is a secret.
"""

import re
import string
from collections.abc import Iterator

from datakit.credentials.rules import Found, Rule, Syntax, regex
from datakit.credentials.values import KEYWORDS, Role, is_secret, is_words, role_of

_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.-"
_LINE_START = 200  # How far back from a name its line is read.

_QUOTE = "[\"'`]"
_NAME_END = r"""["'`\]*]{0,3}+"""
_TYPE_AFTER_COLON = r"[ \t]*+:[ \t]*+(?:&'static )?[&\w.\[\]?]{1,30}+(?: ?\| ?\w{1,20}+)?"
_PROPERTY = r" \{ get;[\w; ]{0,20}\}"
_TYPE = rf"(?:{_TYPE_AFTER_COLON}|{_PROPERTY}|[ \t]++(?:string|As String|text|\w*(?i:char)\w*\(\d+\))|\[\d*\])"
_METHOD = r"\.(?:unwrap_or|orElse|getOrElse|send_?[kK]eys|fill|type)\("
_VALUE_FIELD = r"(?i:value|default|defaultValue|string)"
_SEPARATORS = {
    # name: PASSWORD / value: x, <add key="Password" value="x">, "password": {"default": x}
    "field": rf"{_QUOTE}?(?:</\w+>|[:>])?[\s,{{<]{{1,80}}+"
    rf"(?:{_QUOTE}|\w++:)?{_VALUE_FIELD}{_QUOTE}?[ \t]*+[:=>][ \t]*+",
    # password: str = x, "password" => x, PASSWORD ?= x, **Password:** x, ${PASSWORD:-x}, password == x
    "assigned": rf"{_NAME_END}(?:{_TYPE}??[ \t]*+(?::=|=>|<-|[?|]{{0,2}}=|[=!]==?)(?!=)|[ \t]*+:(?!:)-?(?:\*\*)?)"
    rf"[ \t]*+(?:&\w++ )?(?:[|>][-+]?\r?\n?[ \t]++|(?:\\?(?:\r\n?|\n))?[ \t]*+(?={_QUOTE}))?",
    # password: with x alone on the next line
    "next_line": r":[\r\n]++[ \t]++(?:- )?(?=[^\s:]++(?:[\r\n]|\Z))",
    # <password>x</password>, <entry key="password">x</entry>
    "element": rf"(?:{_QUOTE}|(?=[^<]{{0,300}}+(?:<!.{{0,300}}?)?</[\w.:-]{{0,60}}?(?P=name)>))"
    r"(?: [\w:]+=\"[^\"<>]*\"){0,3}>\s*+(?:<!\[CDATA\[)?(?=[^<\s]++\s*</)",
    # setPassword(x), password.equals(x)
    "argument": rf"[({{](?=@?{_QUOTE})",
    # getenv("PASSWORD", x)
    "next_argument": rf"{_QUOTE}\s*+,\s*+(?:default\s*=\s*)?(?=@?{_QUOTE})",
    # env.PASSWORD || x, var("PASSWORD").unwrap_or(x), find("password").send_keys(x)
    "fallback": rf"{_NAME_END}\)?[ \t]*+(?:\|\||\?\?|\?:|or|(?<=\) )\{{|{_METHOD})[ \t]*+(?={_QUOTE})",
    # The password is x.
    "sentence": r" is:? ++",
    # ENV PASSWORD x, #define PASSWORD x, requirepass x, --password x, | password | x |
    "word": r"[ \t]++(?:[|-] ++)?",
}
# A string may have a prefix or be wrapped, as in b"x", []byte("x") and SecretStr("x").
_WRAPPER = r"(?:\[\]byte|(?:new )?[\w.]{0,20}(?:Str|String|Secret)|String::from|Some|Buffer\.from|useState|bcrypt)?\("
_BEFORE_STRING = rf"(?:{_WRAPPER}\s*+|Field\(default=|[{{\[](?={_QUOTE}[^\s:,]{{1,200}}[}}\]]))?(?:r#|[bfruLN@])?"
_STRING = rf"""{_BEFORE_STRING}(?P<quote>\"\"\"|'''|{_QUOTE})(?P<quoted>(?:\\.|(?!(?P=quote))[^\\\r\n])*+)(?P=quote)"""
# Without quotes, a value ends at white space, or where the next field of a URL or a connection string starts.
_BARE = r"""(?P<bare>(?:[^\s"'`<>\\;&,]|[;&,](?![\w .-]{1,30}=|[\s"'`]|\Z))++)"""
_SEPARATOR = "|".join(f"(?P<{name}>{pattern})" for name, pattern in _SEPARATORS.items())
_PAIR = rf"(?P<name>(?i:{KEYWORDS})(?:\w|[.-](?=\w)){{0,40}}+)(?:{_SEPARATOR})(?:(?={_STRING})|{_BARE})"

_VARIABLE = r"[-!*&@:]{0,2}[A-Za-z_$][\w$]*+(?:(?:\.|-|::|\?\.)[A-Za-z_$][\w$]*+)*+"
_NEXT_JSON_STRING = r'"[,:\]}]\s*["{\[]'  # An apostrophe in JSON is no quote that a later one closes.
_NO_NAME_AFTER = r"""\? ["']?$|[\d*}]:$"""  # As in `a ? "password" : "text"` and `arn:aws:1:secret:name`.
_COMMENT_MARK = r"#|//|/\*|^\s*(?:\*|--)"


def _find(text: str, syntax: Syntax) -> Iterator[Found]:
    for pair in _pairs(text):
        before = text[max(pair.start() - _LINE_START, 0) : pair.start()].rpartition("\n")[2]
        front = before[len(before.rstrip(_NAME_CHARACTERS)) :]
        before = before.removesuffix(front)
        name = front + pair["name"]
        role = role_of(name.removesuffix(".equals").removesuffix(".Equals"))
        if role is None or name.startswith("REDACTED_") or regex(_NO_NAME_AFTER).search(before[-3:]):
            continue
        role_here = _role_here(role, name, before, pair)
        group = "bare" if pair["bare"] else "quoted"
        value = pair["quoted"] if group == "quoted" else _bare_literal(name, before, pair, syntax)
        if value and role_here and is_secret(value, role_here) and not regex(_NEXT_JSON_STRING).search(value):
            yield Found(pair.start(group), pair.start(group) + len(value), role.kind)


def _pairs(text: str) -> Iterator[re.Match[str]]:
    """Overlapping matches, as in `password=${PASSWORD:-x}`. Long values are skipped, so the time stays linear."""
    position = 0
    while pair := regex(_PAIR).search(text, position):
        yield pair
        position = pair.end("name") if len(pair[0]) < _LINE_START else pair.end()


def _role_here(role: Role, name: str, before: str, pair: re.Match[str]) -> Role | None:
    """The name's role, made weaker where the syntax leaves it open whether the value belongs to the name."""
    if pair["assigned"] or pair["field"] or pair["element"] or pair["fallback"] or _is_directive(name, before):
        return role
    if pair["argument"] and regex(r"(?i)(?:^|\.)(?:set|with|equals|password$|token$)").search(name):
        return role
    is_flag = name.startswith("-") and (pair["word"] or pair["next_argument"])
    if pair["next_argument"] and not is_flag and not regex(r"[(\[{]\s*@?[\"']#?$").search(before):
        return None  # Two items of a list.
    is_argument = pair["next_argument"] and regex(r"[\w>]\(\s*@?[\"']#?$").search(before)
    if is_argument or is_flag or pair["sentence"] or (pair["word"] and pair["quoted"] and role is Role.PASSWORD):
        return Role.MAYBE_PASSWORD if role is Role.PASSWORD else role
    return Role.TOKEN if role in (Role.PASSWORD, Role.SECRET, Role.API_KEY) else None


def _is_directive(name: str, before: str) -> bool:
    """Whether a space alone gives this name its value."""
    before = before.rpartition("\r")[2]
    if name in ("requirepass", "masterauth", "bindpw", "rootpw"):
        return not before.strip()
    return bool(regex(r"(?:^ENV|^\s*#\s*define|\blogin \S+|\bset -\w+|\bsetenv)\s+$").search(before))


def _bare_literal(name: str, before: str, pair: re.Match[str], syntax: Syntax) -> str | None:
    """The value that has no quotes, unless it is a variable or an expression."""
    if pair["element"]:
        return pair["bare"].removesuffix("]]")
    whole_line = _rest_of_own_line(before, pair)
    value = whole_line or pair["bare"].rstrip(".:)]}")
    if syntax is Syntax.CODE and not _is_in_string_or_comment(before):
        # Only in a string of several lines can a line look like this.
        is_encoded = whole_line and regex(r"(?!0x)(?=.*\d)[A-Za-z0-9+/=]{12,}").fullmatch(value)
        return value if is_encoded and not is_words(value) else None
    is_setting = syntax in (Syntax.CONFIGURATION, Syntax.SHELL) or (name.isupper() and pair["assigned"] == "=")
    if regex(r"[\d.eE+_-]+|0x\w+").fullmatch(value):
        return value if is_setting and value.isdigit() else None
    if _is_reference(value):
        return None
    if is_setting:
        is_followed_by_words = regex(r"[ \t]+[A-Za-z]+\b(?!=)").match(pair.string, pair.end())
        return None if value.isalpha() and is_words(value) and is_followed_by_words else value
    is_statement = pair["assigned"] and pair["assigned"].endswith("= ") and pair.string.startswith(";", pair.end())
    return None if is_statement or _may_be_code(value) else value


def _rest_of_own_line(before: str, pair: re.Match[str]) -> str | None:
    """The value of a setting that has its line to itself. There it may hold any symbol."""
    if not regex(r"\s*(?:- |export |ENV |set )?").fullmatch(before.rpartition("\r")[2]):
        return None
    rest = regex(r"""[^\s"'\\]++(?<![,;])(?=[ \t]*+(?:[\r\n#]|\Z))""").match(pair.string, pair.start("bare"))
    if not rest or regex(r"[;&][A-Za-z][a-z_]{2}\w*=|</").search(rest[0]):  # Further fields follow.
        return None
    return rest[0]


def _is_reference(value: str) -> bool:
    """A call, an alias or a template, which is no literal even in a configuration file."""
    if regex(r"[{\[(](?:[a-z_]{2}|[A-Z_]{4})").match(value):
        return True
    variable = regex(_VARIABLE).match(value)
    if not variable or len(variable[0]) <= 3 or not is_words(variable[0]):
        return False
    return value.startswith(tuple("-!*&@:")) or value.startswith(tuple("([,;"), variable.end())


def _may_be_code(value: str) -> bool:
    """For a document in an unknown language. `hunter2` is more often a password than a variable."""
    if regex(_VARIABLE).fullmatch(value) and is_words(value):
        return not regex(r"[A-Za-z]+\d+").fullmatch(value)
    return bool(regex(r"(?:[a-z_]\w{0,5}\.|[\w.]*[(\[]|!\d,)[\w.()\[\],/]*(?:[:;].*)?").fullmatch(value))


def _is_in_string_or_comment(before: str) -> bool:
    """A carriage return stands for a `\\n` in a string. See `search`."""
    has_open_quote = any(before.count(quote) % 2 for quote in "\"'`")
    return has_open_quote or "\r" in before or bool(regex(_COMMENT_MARK).search(before))


# Honest code is full of keys and tokens, so after those words the hints ask for a sign of a random value too.
# Each hint starts with plain words. With a pattern there, Hyperscan takes twice as long.
_CLOSE = r"""["'`\]*\\]*"""
_OPEN = r"""\\*["'`]"""
_GAP = r"(?:\s|\\+[nrt\r\n])*"
_PASSWORD_NAME = rf"(?i:passw|passphrase|pwd|secret|api_?key)[\w.-]*{_CLOSE}\)?[ \t]*"
_REST_OF_NAME = rf"[\w-]*{_CLOSE}"
_OPERATOR = r"(?:(?:: *[&\w.\[\]?]+|string|String|\[\d*\]) *)?(?:[:=(,|?<][=>|?-]*|\)? ?or)"
_ASSIGNED = rf"[?!|]*=(?:[^\s=]{{6}}|[=>]*{_GAP}(?:[^\s;(),.]{{6}}|\S*[\d!#$%&*@^]|Field|\(?{_GAP}{_OPEN}))"
_BEFORE_VALUE = rf"[ \t]*(?:{_OPERATOR}{_GAP}(?:[\w\[\]:.]*\({_GAP}|[bruLN@{{\[]|r#)?|[ \t]){_OPEN}+"
_RANDOM = r"(?:\d[A-Za-z]|[A-Za-z]\d|[a-z][A-Z]{2}|[a-z][A-Z][a-z][A-Z]|[a-z]{16})"
_VERY_RANDOM = r"(?:\d[A-Za-wyz]+\d|[a-z][A-Z]{2}[a-z]+[A-Z\d]|[A-Z][a-z][A-Z][a-z]{0,2}[A-Z\d]|[a-z]\d[A-Z]{2})"
# These make one hint, since Hyperscan follows up each "key" in a text once for every hint that starts with it.
_AFTER_KEYWORD = (
    rf"{_REST_OF_NAME}{_BEFORE_VALUE}[\w+/=.~:|-]*{_RANDOM}",
    rf"{_REST_OF_NAME}(?:=|:\**\s+(?:- )?|:-|>)[\w+/=.~-]{{10}}",
    rf"{_REST_OF_NAME}(?:[ \t]*[:?]?=| is:?| [|-])?[ \t]+[\w+/-]*{_VERY_RANDOM}",
    rf"{_REST_OF_NAME}(?:</\w+>|[:>])?(?:[\s,{{<\"'\\]|\\n|android:)+{_VALUE_FIELD}\\*\"? *[:=>]",
    r"\w*[ =:]*&(?:quot|#39);",
)
_HINTS = (
    rf"{_PASSWORD_NAME}(?:[:>]|\\u003d|{_ASSIGNED}|is:? \S*[\d!\"'`A-Z]|As |string =|\{{ get|\[\d*\] *=)",
    rf"{_PASSWORD_NAME}(?:[({{|?:]+|or|<-|{_METHOD})?\s*@?{_OPEN}[^\s\"']{{6}}",
    rf"{_PASSWORD_NAME},\s*(?:default *= *|@)?{_OPEN}[^\s\"']+{_OPEN}[,)\]]",
    rf"(?i:pass|_pw|psk){_CLOSE}(?:=|:| +=>?){_GAP}[^\s;]{{6}}",
    rf"(?i:{KEYWORDS})(?:{'|'.join(_AFTER_KEYWORD)})",
    r"(?:requirepass|masterauth|bindpw|rootpw|PASSWORD|login \S+ password|-storepass|-keypass) [^-=<]",
    r"--[a-z-]*(?:pass|password|token|secret|key) ",
)
RULES = (Rule(_HINTS, _find),)
