"""Whether a value is a secret, judged by how it looks and by the name that it is given.

The more a name says, the less the value has to. After `password =`, an ordinary word is enough. After `secret =`, the
value needs a digit or a symbol. After `token =` or `key =`, which parsers and caches use too, it must look random.
"""

import enum
import functools
import itertools

from datakit.credentials.rules import PASSWORD, TOKEN, regex

# A name is looked at only if it holds one of these.
KEYWORDS = "pass|pwd|_pw|bindpw|rootpw|psk|secret|token|key|auth|credential"


class Role(enum.Enum):
    """What a name says about its value."""

    PASSWORD = enum.auto()  # db_password
    MAYBE_PASSWORD = enum.auto()  # pass, password_for_staging
    SECRET = enum.auto()  # client_secret
    API_KEY = enum.auto()  # api_key, access_token
    TOKEN = enum.auto()  # token, stripe_key
    KEY = enum.auto()  # key

    @property
    def kind(self) -> str:
        return PASSWORD if self in (Role.PASSWORD, Role.MAYBE_PASSWORD) else TOKEN


# The patterns for names are matched against their words in lower case, joined by underscores.
_QUALIFIERS = (
    r"(?:_(?:\d+|value|val|str|string|text|base|b|hex|bytes|data|plain|raw|default|new|old|confirm|confirmation"
    r"|prod|production|dev|test|live|staging))+$"
)
_NOT_SECRET = (
    r"(?:^|_)(?:public|pub|publishable|site|hashed|encrypted|cache|primary|foreign|partition|sort|row|object|routing"
    r"|idempotency|dedup|page|next|continuation|sync|cursor|csrf|xsrf|gpg|host)_?(?:key|key_token|token)$"
    r"|(?:hashed|encrypted)_?password$|(?:first|second|next|last|render|forward|backward|low|high|shadow)_pass$"
    r"|_(?:ids?|hash|digest|checksum|sha|md|fingerprint|thumbprint|address|name|label|title|hint|prompt|message|msg"
    r"|error|field|param|header|prefix|type|format|pattern|regex|chars|characters|alphabet|charset|policy|url|uri"
    r"|endpoint|path|file|dir|env|var|ref|arn|version|algorithm|factory|oid|uuid|guid)$"
)
_ACCOUNTS = "db|sql|user|admin|root|ssh|smtp|ftp|mail|store|key|require|login|redis|wifi|proxy|bind"
_KEY_USES = (
    "api|access|secret|private|auth|app|client|consumer|master|signing|encryption|account|license|refresh|bot|jwt"
)
_ROLES = (
    (rf"(?:password|passwd|pass_?phrase|(?:^|_)(?:{_ACCOUNTS})_?(?:pass|pwd|pw)|mysql_pwd|masterauth)$", Role.PASSWORD),
    (r"secret(?:_?key)?$", Role.SECRET),
    (rf"(?:{_KEY_USES})_?(?:key|token)s?$", Role.API_KEY),
    (
        r"(?:^|_|^my)(?:pass|pwd|pw|psk|passcode)$|(?:^|_)password_(?:for_)?(?:db|admin|root|user|mysql|smtp|ftp|mail)$",
        Role.MAYBE_PASSWORD,
    ),
    (r"(?:token|_key|(?:^|_)auth|authorization|credentials?)$|(?:^|_)(?:password|secret|token|api_?key)_", Role.TOKEN),
    (r"(?:^|_)keys?$", Role.KEY),
)

_NOT_LITERAL = "|".join(
    (
        # Variables, templates and format strings.
        r".*(?:[$#]\{[\w.]{2,}[ :}(\[]|\{\{[\s.\w]*(?:\}\}|\s|$)|%\(\w+\)|\$\([a-z]+[ )]|<%[= ]|\\\(\w).*|\$[({].*",
        r"(?:.*[\w:/-])?\{(?!noop)(?:\d?|[a-z_.]+\d?|[A-Z_]+)(?:[!:]\w+)?\}[\w{}:/-]*|.*\{[\w.]*[(\[]?",
        r"\$(?:env:|::)?(?:[A-Z_][A-Z0-9_]*|[a-z_][A-Za-z_]*\d{0,2}|\d)(?:[./:$][\w./:$-]*)?|\{[^{}]*\}|\(\(.*\)\)",
        r"%\w+%|@[\w.]+@|__\w+__|<.*>|\[.*\]|%[-\d.]*[sdv](?:\W.*)?|.*[:=]%[sv]",
        # What lies between two strings.
        r"\s*[+.,&%|][\w\s$.,+()\[\]>-]*[+.,&(=:|]\s*|[)\]][;,.)].*",
        # Calls, CSS selectors, validation rules such as required|min:8, and Ethereum addresses.
        r"[%@]?[A-Za-z][a-z][A-Za-z.#-]+(?:\[.*\]|\(.*\))%?|(?:[a-z_]{3,}(?::[\w,]+)?(?:\||$)){2,}|0x[0-9a-fA-F]{40}",
        # Hashes, ciphertext, and the places where secrets are kept.
        r"\$(?:2[abxy]?|[156y]|apr1|argon2\w*|scrypt|pbkdf2[\w-]*|P|H)\$.*|(?:pbkdf2|argon2|bcrypt|sha\d+|md5)\w*[$:-].*",
        r"\{(?!noop)\w+\}[\w$+/=.]+|ENC[(\[].*|(?:vault|arn|urn|env|file|classpath|secret|ssm):.*|\w+://.*",
        r"(?:~|\.{1,2}|[A-Z]:)?[/\\](?:[a-z._-]+[/\\].*|[a-z._-]+)|[\w./-]+\.(?:txt|pem|key|json|ya?ml|html?|php|[jt]s|py|png)",
        # Algorithms, escaped characters, versions and regular expressions.
        r".*(?:SHA-?(?:1|224|256|384|512)|Hmac|\\u[0-9a-fA-F]{4}|\\x[0-9a-f]{2}).*",
        r"[~^<>=v]*\d+\.[\dx]+(?:\.[\dx]+.*)?|.*(?:\(\?[=:!i]|\[\^.*\]|a-z[\]A0]|A-Z[\]a0]|0-9[\]aA]|\\[dws][+*{]|\.[*+]\)).*",
        # Masks, and our own placeholders.
        r".*(?:[xX]{4}|\*{3}|\.{3}|<[A-Z_]{5,}>).*|(.)\1*",
        r"(?i:.*(?:example|placeholder|redacted|change[_-]?(?:me|this)|replace[_-]?(?:me|this|with)|dummy).*)",
        r"(?i:(?:.*[_ -])?(?:your|insert|enter|fake|mock|todo)(?:[_ -].*|(?:api|pass|secret|token|key).*))",
    )
)
# Words that follow `password:` in schemas, forms and manuals.
_NOT_PASSWORDS = (
    r"(?i).*(?:pass|pwd|secret|token|credential|key).*|strings?|boolean|number|integer|object|varchar|binary|unknown"
    r"|required|optional|nullable|undefined|default|hidden|masked|sensitive|encrypted|plain|plaintext|prompt|enabled"
    r"|disabled|invalid|incorrect|missing|expired|changed|correct|unchanged|confirm|current|false|value|input|field"
    r"|empty|blank|write|always|never|ignore|ignored|username|anonymous|whatever|something|anything|testing|foobar"
    r"|wachtwoord|kennwort|contrasena|salasana|adgangskode|parola|lozinka"
)
_SENTENCE_WORDS = r"(?i)\b(?:the|and|for|not|you|your|must|should|are|was|has|have|with|this|that|please|new)\b|pass"

# These are 94% of the pairs of letters in the words of Python's library, and a third of random pairs.
_COMMON_PAIRS = frozenset(
    """
    ab ac ad ag ai ak al am an ap ar as at au av ay ba be bi bj bl bo bu ca cc ce ch ci ck cl co cr ct cu da dd de di
    dl do ds du ea ec ed ee ef eg el em en ep eq er es et ev ew ex ey fa fe ff fi fl fo fr fu ge gh gi gn gr gs gu ha
    he hi ho ia ib ic id ie if ig il im in io ip ir is it iv ix iz ke ki ks la ld le lf li ll lo ls lt lu ly ma mb me
    mi mm mo mp ms mu na nc nd ne nf ng ni nk nl nn no ns nt nu nv oa ob oc od oi ol om on oo op or os ot ou ov ow pa
    pe pi pl po pp pr pt pu py qu ra rc rd re rg ri rm rn ro rr rs rt ru ry sa sc se sh si so sp ss st su sy ta tc te
    th ti tl to tr ts tt tu ty ua ub uc ue ug ui ul um un up ur us ut va ve vi wa we wh wi wo wr xc xe xi xp xt yp ys
    yt ze
    """.split()  # noqa: SIM905
)
_COMMON_SHARE_IN_WORDS = 0.55
_SAMPLE_LENGTH = 200  # The start of a longer value is enough to judge it.
_SHORTEST_PASSWORD = 6
_SHORTEST_STRONG_PASSWORD = 8
_SHORTEST_API_KEY = 10
_SHORTEST_TOKEN = 16


@functools.lru_cache(maxsize=4096)
def role_of(name: str) -> Role | None:
    """The role of a variable, key, column or flag in any spelling: `dbPassword`, `DB_PASSWORD`, `--db-password`."""
    words = "_".join(regex(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+").findall(name)).lower()
    words = regex(_QUALIFIERS).sub("", words)
    if regex(_NOT_SECRET).search(words):
        return None
    return next((role for pattern, role in _ROLES if regex(pattern).search(words)), None)


def is_secret(value: str, role: Role) -> bool:
    value = value[:_SAMPLE_LENGTH]
    if len(value) < _SHORTEST_PASSWORD or not is_literal(value):
        return False
    if regex(r"(?i)[a-z_]*(?:passw|secret|token)[a-z_]*").fullmatch(value):
        return False
    if regex(r"\s").search(value):
        return role in (Role.PASSWORD, Role.SECRET) and _is_passphrase(value)
    if role is Role.PASSWORD:
        return _is_more_than_words(value) or _is_weak_password(value) or _is_passphrase(value)
    if role is Role.MAYBE_PASSWORD:
        return _is_more_than_words(value) and not value.isdigit()
    if role is Role.SECRET:
        return _is_more_than_words(value) and not _is_name_of_resource(value)
    if role is Role.API_KEY:
        return len(value) >= _SHORTEST_API_KEY and value.isascii() and not is_words(value) and not value.isdigit()
    is_hash = role is Role.KEY and regex(r"[0-9a-fA-Fx-]+").fullmatch(value)
    return is_random(value) and not is_hash


def is_literal(value: str) -> bool:
    """Whether it is the thing itself, and no variable, template, hash, path or placeholder."""
    return not regex(_NOT_LITERAL).fullmatch(value[:_SAMPLE_LENGTH])


def is_random(value: str) -> bool:
    """Whether it looks like a generated key: long, in the alphabet of base64 or hex, and not made of words."""
    if len(value) < _SHORTEST_TOKEN or not regex(r"[\w+/=.~:|-]+").fullmatch(value):
        return False
    has_long_run = regex(r"[A-Za-z0-9]{12}").search(value)
    has_letters = regex(r"[A-Za-z].*[A-Za-z]").search(value)
    return bool(has_long_run and has_letters) and not is_words(value) and not _is_counting(value)


def is_strong(password: str) -> bool:
    """Whether it is long, and either random or a mix of three of: lower case, capitals, digits and symbols."""
    classes = sum(bool(regex(pattern).search(password)) for pattern in ("[a-z]", "[A-Z]", r"\d", r"[^A-Za-z\d]"))
    return len(password) >= _SHORTEST_STRONG_PASSWORD and (classes >= 3 or not is_words(password))


def is_words(value: str) -> bool:
    """Whether most neighboring letters and digits are pairs that are common in words.

    In camel case, the pair at the start of a word counts half against it. Capitals in a row count fully.
    """
    score = 0.0
    for run in regex(r"[A-Za-z0-9]+").findall(value[:_SAMPLE_LENGTH]):
        for first, second in itertools.pairwise(run.lower() if run.isupper() else run):
            if first.islower() and second.isupper():
                score -= _COMMON_SHARE_IN_WORDS / 2
            else:
                score += (first.lower() + second in _COMMON_PAIRS) - _COMMON_SHARE_IN_WORDS
    return score >= 0


def _is_counting(value: str) -> bool:
    """As in `abcdefgh` and `0123456789`."""
    steps = sum(ord(second) - ord(first) in (0, 1) for first, second in itertools.pairwise(value))
    return 2 * steps > len(value)


def _is_more_than_words(value: str) -> bool:
    """Whether it has a digit, a symbol or random letters, which the name of a field or a label does not."""
    if regex(r"(?i)[\w.#-]*(?:pass(?:word|wd)?|pwd|secret)[_-]?\d?").fullmatch(value) and is_words(value):
        return False
    if not value.isascii():  # A label in another language, unless it is mostly ASCII and has a digit.
        return bool(regex(r"\d").search(value)) and 2 * sum(map(str.isascii, value)) > len(value)
    if regex(r"[#.:@]?[A-Za-z_][A-Za-z_./:|,-]*[?*]?").fullmatch(value):
        return len(value) >= _SHORTEST_STRONG_PASSWORD and not is_words(value)
    return bool(regex(r"[A-Za-z0-9]").search(value))


def _is_weak_password(value: str) -> bool:
    """Letters alone, unless they read as a label, a type or a constant."""
    is_label = regex(r"[A-Z][a-z]+|[A-Z]+").fullmatch(value) or regex(_NOT_PASSWORDS).fullmatch(value)
    return value.isascii() and value.isalpha() and not is_label


def _is_passphrase(value: str) -> bool:
    is_many_words = regex(r"[a-z]{3,}(?:[ -][a-z]{3,}){3,}").fullmatch(value)
    return bool(is_many_words) and not regex(_SENTENCE_WORDS).search(value)


def _is_name_of_resource(value: str) -> bool:
    """As in `secret: shop-tls-2` and `Oauth2AccessToken`, which say what a secret is called."""
    return bool(regex(r"[a-z]+(?:[/.-][a-z0-9]+)+|[A-Za-z]+\d(?:[A-Z][a-z]+)+").fullmatch(value)) and is_words(value)
