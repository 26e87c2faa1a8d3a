"""Credentials whose name stands some lines away: in tables, Kubernetes Secrets and Terraform variables."""

from collections.abc import Iterator
from typing import NamedTuple

from datakit.credentials.rules import TOKEN, Found, Rule, Syntax, regex
from datakit.credentials.values import KEYWORDS, Role, is_secret, role_of

_CELL = r"""[ \r\n]*+(?:"([^"]*+)"|'([^']*+)'|`([^`]*+)`|([^,;|\t\r\n]*+)) *+(?:[,;|\t]|\s*+\Z)"""
# A column that is only called `key` or `token` is too often something else.
_COLUMN_ROLES = {Role.PASSWORD: Role.MAYBE_PASSWORD, Role.SECRET: Role.SECRET, Role.API_KEY: Role.API_KEY}


class _TableSyntax(NamedTuple):
    hint: str
    table: str  # Its two groups are the header and the rows.
    row: str = ".+"
    needs_quotes: bool = False  # Whether a cell without them is a variable.

    def find(self, text: str, syntax: Syntax) -> Iterator[Found]:
        for table in regex(self.table).finditer(text):
            roles = [role_of(name) for _, name in _cells(text, *table.span(1))]
            if not _COLUMN_ROLES.keys() & roles:
                continue
            for row in regex(self.row).finditer(text, *table.span(2)):
                for role, (start, value) in zip(roles, _cells(text, *row.span()), strict=False):
                    is_variable = self.needs_quotes and (text[start - 1] != "'" or '"' in value)
                    if role in _COLUMN_ROLES and not is_variable and is_secret(value, _COLUMN_ROLES[role]):
                        yield Found(start, start + len(value), role.kind)


def _cells(text: str, start: int, stop: int) -> Iterator[tuple[int, str]]:
    """Where each cell of a row starts, and its value without quotes."""
    while start < stop and (cell := regex(_CELL).match(text, start, stop)):
        group = cell.lastindex or 0
        yield cell.start(group), cell[group].rstrip(" ")
        start = cell.end()


def _find_kubernetes_secrets(text: str, syntax: Syntax) -> Iterator[Found]:
    """In a Kubernetes Secret, a value is secret whatever its name."""
    for manifest in regex(r"(?m)(?:^(?!---).*\n?)+").finditer(text):
        if not regex(r"(?m)^kind: [\"']?Secret\b").search(manifest[0]):
            continue
        for data in regex(r"(?m)^(?:data|stringData):\s*\n(?:[ \t].*\n?)+").finditer(text, *manifest.span()):
            for entry in regex(r"(?m)^[ \t]+[\w.-]+: +[\"']?([^\s\"']+)[\"']?\r?$").finditer(text, *data.span()):
                if is_secret(entry[1], Role.SECRET):
                    yield Found(*entry.span(1), TOKEN)


def _find_terraform_defaults(text: str, syntax: Syntax) -> Iterator[Found]:
    for variable in regex(r'variable "([\w-]++)" \{[^{}]{0,500}?default\s*=\s*"([^"\n]++)"').finditer(text):
        role = role_of(variable[1])
        if role and is_secret(variable[2], role):
            yield Found(*variable.span(2), role.kind)


_COLUMN = r"(?i:password|secret|access key|api[_ ]key)"
_TABLES = (
    # CSV, Markdown, and SQL's INSERT
    _TableSyntax(
        rf'{_COLUMN}"?(?:[,;\t]\S|\r?\n[\w"][^\n]*[,;\t])',
        r'\A(?:\xef\xbb\xbf)?([\w "-]{0,30}+(?:[,;\t][\w "-]{0,30}+)++)\r?\n((?s:.*))',
    ),
    _TableSyntax(rf"{_COLUMN} *\|[^|]", r"(?m)^(\|.*)\n\|[ :|-]++\r?\n((?:\|.*\n?)*+)"),
    _TableSyntax(
        rf"{_COLUMN}[^()]*\)\s*(?i:values)",
        r"\(([^()]++)\)\s*+(?i:values)([^;]*+)",
        row=r"(?<=\()(?:'[^']*+'|\(\)|[^()'])++",
        needs_quotes=True,
    ),
)
RULES = (
    *(Rule([table.hint], table.find, reads_whole_document=True) for table in _TABLES),
    Rule([r"kind: [\"']?Secret"], _find_kubernetes_secrets, reads_whole_document=True),
    Rule([rf'variable \\*"[\w-]*(?:{KEYWORDS})'], _find_terraform_defaults, reads_whole_document=True),
)
