"""E-mail addresses in ASCII, told from the code that looks like one.

`x@layer.wk`, `icon@2x.png`, `widget@1.0.0-beta.rc` and `this@Outer.name` are code. So:

1. The domain must have a real ending, and must not be a version.
2. The user of a URL is no address.
3. Many endings are also the names of attributes (`.id`, `.to`, `.name`). With those, a name in an expression is taken
   for a matrix product, unless its line is a string, a comment or about mail.
"""

import re
from collections.abc import Iterator

from datakit.credentials.rules import EMAIL, Found, Rule, Syntax

_SURE_ENDINGS = frozenset(
    """com org net edu gov mil example invalid
    ar at au be br ca ch cn cz de dk es eu fi fr gr hk hu ie il in it jp kr mx nl no nz pl pt ro ru se sg tr tw ua uk us
    vn za""".split()  # noqa: SIM905
)
# Without the countries whose codes are common file extensions: py, sh, md, so and mt.
_OTHER_ENDINGS = frozenset(
    """int info biz name pro app dev xyz tech cloud online site email eus cat space systems software digital club live
    network solutions studio team tools website works test
    ac ad ae af ag ai al am ao aq as aw ax az ba bb bd bf bg bh bi bj bm bn bo bs bt bv bw by bz cc cd cf cg ci ck cl cm
    co cr cu cv cw cx cy dj dm do dz ec ee eg er et fj fk fm fo ga gb gd ge gf gg gh gi gl gm gn gp gq gs gt gu gw gy hm
    hn hr ht id im io iq ir is je jm jo ke kg kh ki km kn kp kw ky kz la lb lc li lk lr ls lt lu lv ly ma mc me mg mh mk
    ml mm mn mo mp mq mr ms mu mv mw my mz na nc ne nf ng ni np nr nu om pa pe pf pg ph pk pm pn pr ps pw qa re rs rw sa
    sb sc sd si sj sk sl sm sn sr ss st su sv sx sy sz tc td tf tg th tj tk tl tm tn to tt tv tz ug uy uz va vc ve vg vi
    vu wf ws ye yt zm zw""".split()  # noqa: SIM905
)
_DOMAIN = re.compile(r"@(?:[A-Za-z0-9-]{1,63}\.){1,8}(?P<ending>[A-Za-z]{2,12})(?![A-Za-z0-9_(]|\.[A-Za-z0-9])")
_NOT_A_DOMAIN = re.compile(r"@(?:self\.|this\.|v?\d+\.\d|\dx\.)")
_LOCAL_BACKWARDS = re.compile(r"\w(?:[\w.%+-]{0,62}\w)?", re.ASCII)
_NOT_LOCAL = ("", "git", "this", "super", "return", "break", "continue")
_LONGEST_CONTEXT = 200

_URL_USER = re.compile(r"://(?:[^\s/:@\"'<>]*:[^\s/@\"'<>]*)?\Z")
# What stands before an operand: an assignment, a keyword or an open call, and then perhaps more of the expression.
_IN_EXPRESSION = re.compile(r"(?:[\w\])] ?[-+*/@]?= ?|\b(?:return|yield|assert) |\w[(\[])(?:.*[-+*/@(\[,:] ?)?\Z")
_IN_WORDS = re.compile(
    r"[\"'`#<]|//|^\s*(?:/?\*|--|;)"
    r"|(?i:mail|author|contact|maintainer|owner|admin|user|sender|recipient|from|reply|addr|^\s*(?:to|b?cc)\b)"
)


def _find(text: str, syntax: Syntax) -> Iterator[Found]:
    for domain in _DOMAIN.finditer(text):
        ending = domain["ending"].lower()
        if (ending not in _SURE_ENDINGS and ending not in _OTHER_ENDINGS) or _NOT_A_DOMAIN.match(domain[0]):
            continue
        line = text[max(domain.start() - _LONGEST_CONTEXT, 0) : domain.start()].rpartition("\n")[2]
        local = _local_part(line)
        before = line.removesuffix(local)
        if local in _NOT_LOCAL or _URL_USER.search(before):
            continue
        if ending in _SURE_ENDINGS or not _IN_EXPRESSION.search(before) or _IN_WORDS.search(before):
            yield Found(domain.start() - len(local), domain.end(), EMAIL)


def _local_part(line: str) -> str:
    """What stands before the @, which follows the line."""
    backwards = _LOCAL_BACKWARDS.match(line[::-1])
    if not backwards:
        return ""
    start = len(line) - backwards.end()
    if start and line[start - 1 : start + 1] in ("\\n", "\\r", "\\t"):
        start += 1  # That letter belongs to an escape.
    return line[start:]


RULES = (Rule([r"\w@[A-Za-z0-9-]+\.[A-Za-z0-9-]"], _find),)
