"""The files that exist to hold credentials, and the syntax of the others."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from datakit import languages
from datakit.arrays.ragged import Ragged
from datakit.credentials.rules import PASSWORD, PRIVATE_KEY, Found, Syntax, regex
from datakit.credentials.values import is_secret, is_strong, role_of
from datakit.paths import PART, PathIndex, extensions, files

# These are dropped unread, since their secrets can have any name and any form.
_CREDENTIAL_FILES = (
    files(
        rf"\.env(?:[._-]{PART}*|rc)?|\.flaskenv|\.dev\.vars|\.secrets?",
        r"[._]netrc|\.authinfo|\.?pgpass(?:\.conf)?|\.git-credentials|\.pypirc|\.?htpasswd|\.htdigest",
        rf"\.aws/credentials|\.gem/credentials|\.cargo/credentials(?:\.toml)?|\.terraform\.d/credentials{PART}*",
        r"\.s3cfg|\.passwd-s3fs|\.boto|\.dockercfg|\.docker/config\.json|\.kube/config|etc/g?shadow-?",
        r"\.vault-token|\.?vault[_-]pass(?:word)?(?:\.txt)?|master\.key|\.?huggingface/(?:stored_)?tokens?",
        r"passwords\.txt|rootkey\.csv|sitemanager\.xml|recentservers\.xml",
        r"id_(?:rsa|dsa|ecdsa|ed25519)(?:_sk)?",
    ),
    extensions("env", "ppk", r"tfstate(?:\.backup)?"),
)
# These show which variables a program needs, or are programs themselves.
_TEMPLATE_WORD = "(?:examples?|samples?|template|tmpl|tpl|dist|defaults|schema)"
_TEMPLATES = (
    rf"[._/-]{_TEMPLATE_WORD}(?:\.env|\.local)?$",
    extensions("[cm]?[jt]s", "py", "rb", "go", "php", "md", "rst", "j2"),
)
# These often hold only settings, so they are dropped only if a credential is found in them.
_LIKELY_FILES = (
    files(
        rf"\.?(?:{PART}*[._-])?(?:secrets?|credentials?|creds|accesskeys)"
        r"(?:\.(?:json|ya?ml|toml|ini|cfg|conf|properties|txt|csv))?",
        rf"client_secret{PART}*\.json|tokens?\.(?:json|txt)|auth\.json|kubeconfig{PART}*",
        r"\.npmrc|\.yarnrc(?:\.yml)?|\.my\.cnf|\.terraformrc|\.databrickscfg|rclone\.conf",
    ),
    extensions("pem", "key", "p8", "kubeconfig"),
)

_VALUE_FILE = r"\.?[\w-]+(?:\.(?:txt|key|token|secret|password))?"
_KEY_FILE_START = r"\s*(?:Bag Attributes|PuTTY-User-Key-File|-{4,5} ?BEGIN )"
_SERVICE_ACCOUNT = r'\s*\{[^{}]{0,200}"type":\s*"(?:service_account|authorized_user)"'

_SYNTAXES = {
    **dict.fromkeys(languages.CODE, Syntax.CODE),
    **dict.fromkeys(("shell", "dockerfile", "makefile", "batchfile"), Syntax.SHELL),
    **dict.fromkeys(("xml", "html"), Syntax.MARKUP),
    "yaml": Syntax.CONFIGURATION,
    "jupyter": Syntax.CODE,
}
_CONFIGURATION_PATH = r"(?i)\.(?:properties|ini|cfg|conf|cnf|service)$|(?:^|[/.])env\b[^/]*$|(?:^|/)\.\w+rc$"
_TEST_CODE = r"(?m)^[ \t]*+(?:def test|@Test\b|func Test|#\[test\]|(?:describe|it|test)\([\"'])"
_HEAD_BYTES = 300


def named_for_credentials(paths: PathIndex) -> dict[int, str]:
    """The rows whose name is enough to drop them, each with its detail."""
    named = paths.matching(*_CREDENTIAL_FILES)
    templates = paths.matching(*_TEMPLATES) if named else {}
    return {
        row: f"Its path has {name}, which marks a file of credentials."
        for row, name in named.items()
        if row not in templates
    }


def is_likely_to_hold_credentials(path: pa.Array) -> bool:
    """`path` is a column of one row."""
    return bool(PathIndex(path).matching(*_LIKELY_FILES))


def holding_one_value(paths: pa.Array, texts: Ragged) -> dict[int, str]:
    """Files such as `api_key.txt` and `secrets/db_password`, whose name says what their whole text is."""
    details = {}
    for row in np.flatnonzero(texts.lengths <= _HEAD_BYTES).tolist():
        name = (paths[row].as_py() or "").rpartition("/")[2]
        role = role_of(name.removesuffix(".txt")) if regex(_VALUE_FILE).fullmatch(name) else None
        if role and is_secret(texts.text(row).strip(), role):
            details[row] = f"Its whole text is a {role.kind.lower()}."
    return details


def is_key_file(data: bytes, found: Sequence[Found]) -> bool:
    """Whether the text is a private key or a Google service account, whatever its file is called."""
    if regex(_SERVICE_ACCOUNT).match(_head(data)):
        return True
    return any(each.kind == PRIVATE_KEY for each in found) and bool(regex(_KEY_FILE_START).match(_head(data)))


def without_test_fixtures(data: bytes, found: list[Found]) -> list[Found]:
    """In test code, keep weak passwords such as `test123`: they are made up, and the tests depend on them."""
    weak = {each for each in found if each.kind == PASSWORD and not is_strong(data[each.start : each.stop].decode())}
    if weak and regex(_TEST_CODE).search(data.decode("latin-1")):
        return [each for each in found if each not in weak]
    return found


def syntax_of(data: bytes | memoryview, path: str | None, language: str | None) -> Syntax:
    if language in _SYNTAXES:
        return _SYNTAXES[language]
    if path and regex(_CONFIGURATION_PATH).search(path):
        return Syntax.CONFIGURATION
    head = _head(data)
    if regex(r"#!.*\b(?:ba|z|k|da)?sh\b").match(head):
        return Syntax.SHELL
    if language is None and regex(r"\s*<(?:\?xml|!|[\w:-]+[\s>])").match(head):
        return Syntax.MARKUP
    return Syntax.UNKNOWN


def _head(data: bytes | memoryview) -> str:
    return bytes(data[:_HEAD_BYTES]).decode("utf-8-sig", errors="ignore")
