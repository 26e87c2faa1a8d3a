"""Literal passwords and keys that are known by the name beside them, in code, configuration and prose.

One pattern reads a name, a separator and a value. Adding a syntax is adding a separator. `values` then judges the pair.
"""

import re
from collections.abc import Iterator

from datakit.credentials.rules import TOKEN, Found, Rule, Syntax, regex
from datakit.credentials.values import KEYWORDS, Role, is_secret, is_words, role_of

_LONGEST_NAME = 60
_LINE_START = 200  # How far back from a name its line is read.

_QUOTE = "[\"'`]"
_NAME_END = r"""["'`\]*]{0,3}+"""
_TYPE_AFTER_COLON = r"[ \t]*+:[ \t]*+[&\w][\w.\[\]?|' ]{0,30}?"
_TYPE = rf"(?:{_TYPE_AFTER_COLON}|[ \t]++(?:string|As String|text|\w*(?i:char)\w*\(\d+\))|\[\d*\])"
_VALUE_FIELD = r"(?i:value|default|defaultValue|string)"
_SEPARATORS = {
    # password: str = x, "password" => x, PASSWORD ?= x, **Password:** x, ${PASSWORD:-x}, password == x
    "assigned": rf"{_NAME_END}(?:{_TYPE}??[ \t]*+(?::=|=>|<-|[?|]{{0,2}}=|[=!]==?)(?!=)|[ \t]*+:(?!:)-?(?:\*\*)?)"
    rf"[ \t]*+(?:[|>][-+]?\r?\n?[ \t]++|\r?\n?[ \t]*+(?={_QUOTE}))?",
    # name: PASSWORD / value: x, <add key="Password" value="x">, variable "password" { default = x }
    "field": rf"{_QUOTE}?(?:</\w+>)?[\s,{{<]{{1,80}}+(?:(?:type|description|sensitive)\s*=.*\s+){{0,3}}"
    rf"{_QUOTE}?{_VALUE_FIELD}{_QUOTE}?[ \t]*+[:=>][ \t]*+",
    # <password>x</password>, <entry key="password">x</entry>
    "element": rf"{_QUOTE}?(?: \w+=\"[^\"<>]*\"){{0,3}}>\s*+(?:<!\[CDATA\[)?(?=[^<\s]++(?:\s*</))",
    # setPassword(x), password.equals(x)
    "argument": rf"\((?=@?{_QUOTE})",
    # getenv("PASSWORD", x)
    "next_argument": rf"{_QUOTE}\s*+,\s*+(?:default\s*=\s*)?(?=@?{_QUOTE})",
    # env.PASSWORD || x
    "fallback": rf"{_NAME_END}\)?[ \t]*+(?:\|\||\?\?|\?:|or)[ \t]*+(?={_QUOTE})",
    # The password is x.
    "sentence": r" is:? ++",
    # ENV PASSWORD x, #define PASSWORD x, requirepass x
    "word": r"[ \t]++",
}
# A string may have a prefix or be wrapped, as in b"x", []byte("x") and SecretStr("x").
_BEFORE_STRING = r"(?:(?:\[\]byte|(?:new )?\w*(?:Str|String|Secret)|String::from|Some|Buffer\.from)\()?[bruLN@]?"
_STRING = rf"""{_BEFORE_STRING}(?P<quote>\"\"\"|'''|{_QUOTE})(?P<quoted>(?:\\.|(?!(?P=quote))[^\\\r\n])*+)(?P=quote)"""
# Without quotes, a value ends at white space, or where the next field of a URL or a connection string starts.
_BARE = r"""(?P<bare>(?:[^\s"'`<>\\;&,]|[;&,](?![\w .-]{1,30}=|[\s"'`]|\Z))++)"""
_SEPARATOR = "|".join(f"(?P<{name}>{pattern})" for name, pattern in _SEPARATORS.items())
_PAIR = rf"(?P<name>(?i:{KEYWORDS})(?:\w|[.-](?=\w)){{0,40}}+)(?:{_SEPARATOR})(?:(?={_STRING})|{_BARE})"

_VARIABLE = r"[-!*&@:]{0,2}[A-Za-z_$][\w$]*+(?:(?:\.|-|::|\?\.)[A-Za-z_$][\w$]*+)*+"
_NEXT_JSON_STRING = r'"[,:\]}]\s*["{\[]'  # An apostrophe in JSON is no quote that a later one closes.
_COMMENT_MARK = r"#|//|/\*|^\s*(?:\*|--)"


def _find(text: str, syntax: Syntax) -> Iterator[Found]:
    for pair in _pairs(text):
        before = text[max(pair.start() - _LINE_START, 0) : pair.start()].rpartition("\n")[2]
        front = regex(r"[\w.-]*").match(before[: -_LONGEST_NAME - 1 : -1])[0][::-1]  # type: ignore[index]
        before = before.removesuffix(front)
        name = front + pair["name"]
        role = role_of(name.removesuffix(".equals").removesuffix(".Equals"))
        if role is None or before.rstrip("\"'").endswith("? "):  # `a ? "password" : "text"`
            continue
        role_here = _role_here(role, name, before, pair)
        group = "bare" if pair["bare"] else "quoted"
        value = pair["quoted"] if group == "quoted" else _bare_literal(name, before, pair, syntax)
        if value and role_here and is_secret(value, role_here) and not regex(_NEXT_JSON_STRING).search(value):
            yield Found(pair.start(group), pair.start(group) + len(value), role.kind)


def _pairs(text: str) -> Iterator[re.Match[str]]:
    """A value can hold the next name, as in `password=${PASSWORD:-x}`. A long one is passed over, to stay linear."""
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
    is_argument = pair["next_argument"] and regex(r"[\w>]\(\s*@?[\"']$").search(before)
    if is_argument or pair["sentence"] or (pair["word"] and pair["quoted"] and role is Role.PASSWORD):
        return Role.MAYBE_PASSWORD if role is Role.PASSWORD else role
    return Role.TOKEN if role in (Role.PASSWORD, Role.SECRET, Role.API_KEY) else None


def _is_directive(name: str, before: str) -> bool:
    """Whether a space alone gives this name its value."""
    before = before.rpartition("\r")[2]
    if name in ("requirepass", "masterauth"):
        return not before.strip()
    return bool(regex(r"(?:^ENV|^\s*#\s*define|\blogin \S+|\bset -\w+|\bsetenv)\s+$").search(before))


def _bare_literal(name: str, before: str, pair: re.Match[str], syntax: Syntax) -> str | None:
    """The value that has no quotes, unless it is a variable or an expression."""
    value = pair["bare"].removesuffix("]]") if pair["element"] else pair["bare"].rstrip(".:)]}")
    if pair["element"]:
        return value
    if syntax is Syntax.CODE and not _is_in_string_or_comment(before):
        return None
    is_setting = syntax in (Syntax.CONFIGURATION, Syntax.SHELL) or (name.isupper() and pair["assigned"] == "=")
    if regex(r"[\d.eE+_-]+|0x\w+").fullmatch(value):
        return value if is_setting and value.isdigit() else None
    variable = regex(_VARIABLE).match(value)
    if not variable:
        return value
    rest = value[variable.end() :]
    if is_words(variable[0]) and (rest.startswith(("(", "[", ",", ";")) or value[0] in "-!*&@:"):
        return None
    if is_setting:
        is_followed_by_words = regex(r"[ \t]+[A-Za-z]+\b(?!=)").match(pair.string, pair.end())
        return None if value.isalpha() and is_words(value) and is_followed_by_words else value
    is_variable = not rest and is_words(value) and not regex(r"[A-Za-z]+\d+").fullmatch(value)
    return None if is_variable or regex(r"[a-z_]\w{0,5}[.(\[][\w.()\[\],]*").fullmatch(value) else value


def _is_in_string_or_comment(before: str) -> bool:
    """A carriage return stands for a `\\n` in a string. See `search`."""
    has_open_quote = any(before.count(quote) % 2 for quote in "\"'`")
    return has_open_quote or "\r" in before or bool(regex(_COMMENT_MARK).search(before))


def _find_kubernetes_secrets(text: str, syntax: Syntax) -> Iterator[Found]:
    """Every value in a Secret is one, whatever its name."""
    for manifest in regex(r"(?m)(?:^(?!---).*\n?)+").finditer(text):
        if not regex(r"(?m)^kind: [\"']?Secret\b").search(manifest[0]):
            continue
        for data in regex(r"(?m)^(?:data|stringData):\s*\n(?:[ \t].*\n?)+").finditer(text, *manifest.span()):
            for entry in regex(r"(?m)^[ \t]+[\w.-]+: +[\"']?([^\s\"']+)[\"']?\r?$").finditer(text, *data.span()):
                if is_secret(entry[1], Role.SECRET):
                    yield Found(*entry.span(1), TOKEN)


# Honest code is full of keys and tokens, so after those words the hints ask for the start of a long value too.
# Each hint starts with plain words. With a pattern there, Hyperscan takes twice as long.
_CLOSE = r"""["'`\]*\\]*"""
_GAP = r"(?:\s|\\+[nrt])*"
_OPEN = r"""\\*["'`]"""
_PASSWORD_NAME = rf"(?i:passw|passphrase|pwd|secret|api_?key)[\w.-]*{_CLOSE}\)?[ \t]*"
_ANY_NAME = rf"(?i:{KEYWORDS})[\w-]*{_CLOSE}"
_OPERATOR = r"(?:(?:: *[&\w.\[\]?]+|string|String|\[\d*\]) *)?(?:[:=(,|?<][=>|?-]*|\)? ?or)"
_LONG_VALUE = r"[\w+/=~-][\w+/=.~-]{2}[\w+/=~-]{7}"
_HINTS = (
    rf"{_PASSWORD_NAME}(?:[:>]|\\u003d|[?!|]*=[=>]*{_GAP}(?:[^\s;(),]{{6}}|{_OPEN})|is |As |string|\[\d*\] *=)",
    rf"{_PASSWORD_NAME}(?:[(,|?:]+|or|<-)?\s*(?:default *= *|@)?{_OPEN}[^\s\"']{{6}}",
    rf"(?i:pass|_pw|psk){_CLOSE}(?:=|:| +=>?){_GAP}[^\s;]{{6}}",
    rf"{_ANY_NAME}[ \t]*(?:{_OPERATOR}{_GAP}(?:[\w\[\]:.]+\(|[bruLN@])?|[ \t]){_OPEN}+{_LONG_VALUE}",
    rf"{_ANY_NAME}(?:=|:\** +|:-|>){_LONG_VALUE}",
    rf"{_ANY_NAME}(?:[ \t]*[:?]?=| is:?)?[ \t]+[\w+/-]*(?:[A-Za-z]\d[A-Za-z]|\d[A-Za-wyz]\d|[A-Za-z]\d\d[A-Za-z])",
    rf"{_ANY_NAME}(?:</\w+>)?(?:[\s,{{<\"'\\]|\\n)+(?:{_VALUE_FIELD}\\*\"? *[:=>]|(?:type|description) +=)",
    r"(?:requirepass|masterauth|PASSWORD|login \S+ password) ",
)
RULES = (
    Rule(_HINTS, _find),
    Rule([r"kind: [\"']?Secret"], _find_kubernetes_secrets, reads_whole_document=True),
)
