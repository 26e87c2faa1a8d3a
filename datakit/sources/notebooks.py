"""A Jupyter notebook as a script: its code cells in order, its text cells as comments, and none of its outputs."""

import json
import re
from typing import Any

from datakit import languages
from datakit.sources.inputs import BadDocument
from datakit.sources.streams import encode

_COMMENT_MARKS = {
    "//": "c cpp csharp dart fsharp go groovy java javascript kotlin php rust scala swift typescript zig",
    "--": "elm haskell lean lua sql",
    "%": "erlang matlab",
    ";": "clojure emacs-lisp lisp racket scheme",
    "!": "fortran",
}
_COMMENT_MARK = {language: mark for mark, listed in _COMMENT_MARKS.items() for language in listed.split()}

# Such as `%%bash`, which in Colab may follow comments. The cells of the listed magics hold Python.
_FOREIGN_CELL = re.compile(r"(?:\s|#.*)*+%%(?!(?:time|timeit|capture|prun|debug|python3?)\b)")
# A statement that only IPython understands: `%time f()`, `!ls`, `?f`, `f?`, `files = !ls` or `pip install x`.
_MAGIC = re.compile(
    r"[ \t]*+(?:[%!?]|[\w.*]++\?\??[ \t]*$|(?:[\w., ()]|\[[^][#\n]*+\])++=[ \t]*+[%!]|(?:pip|conda) install\b)"
    r"(?:\\\r?\n|.)*+\n?",
    re.MULTILINE,
)
_OPENS_BLOCK = re.compile(r"\s*(?:if|elif|else|for|while|try|except|finally|with|def|class|async|case)\b")
# What decides where a Python statement ends: strings, comments, escaped line ends, brackets and line ends.
_PYTHON_TOKEN = re.compile(
    r'''("""|\'\'\')(?:\\.|(?!\1).)*+\1|(["'])(?:\\\r?.|(?!\2)[^\n])*+\2|#[^\n]*|\\\r?\n|[][(){}\n]''', re.DOTALL
)


def is_notebook(content: bytes) -> bool:
    """Some corpora hold notebooks that are scripts already."""
    return re.match(rb'(?:\xef\xbb\xbf)?\s*\{\s*"', content) is not None


def to_script(content: bytes) -> tuple[bytes, str | None]:
    """The script and its language. Raises BadDocument."""
    if not is_notebook(content):
        return content, languages.JUPYTER
    try:
        notebook = json.loads(content, strict=False)
        language = _language(notebook.get("metadata") or {})
        line_end = "\n" if notebook.get("nbformat") == 2 else ""  # In later versions, each line has its own.
        sheets = notebook.get("worksheets") or [notebook]  # Before version 4.
        texts = [_cell(cell, language, line_end) for sheet in sheets for cell in sheet["cells"]]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BadDocument(f"Not a notebook that can be read ({error}). Save it again.", "broken_notebook") from None
    return encode("\n".join(text + "\n" for text in texts if text))[0], language


def _language(metadata: dict[str, Any]) -> str | None:
    kernel = metadata.get("kernelspec") or {}
    spelled = kernel.get("language") or (metadata.get("language_info") or {}).get("name") or metadata.get("language")
    if not spelled:
        return languages.named(kernel.get("name") or "") or "python"
    return languages.named(spelled) or languages.named(spelled.rstrip("0123456789"))  # "C++17".


def _cell(cell: dict[str, Any], language: str | None, line_end: str) -> str:
    source = cell.get("source") or cell.get("input") or ""
    text = (source if isinstance(source, str) else line_end.join(source)).rstrip().lstrip("\r\n")
    if cell["cell_type"] != "code" or (language == "python" and _FOREIGN_CELL.match(text)):
        mark = _COMMENT_MARK.get(language or "", "#")
        return "\n".join(f"{mark} {line}".rstrip() for line in text.splitlines())
    return _without_magics(text) if language == "python" else text


def _without_magics(code: str) -> str:
    """The code with IPython's statements as comments. Inside a statement or a string, `%` and `!` are left alone.

    A block that holds nothing else gets a `pass`, so that the script is still Python.
    """
    statements: list[str] = []
    opener = ""  # The last statement, if it may open a block.
    first_magic = None  # The index of a magic that is all of its block so far.
    position = 0
    while position < len(code):
        magic = _MAGIC.match(code, position)
        end = magic.end() if magic else _statement_end(code, position)
        statement = code[position:end]
        position = end
        if magic:
            statement = re.sub(r"(?m)^[ \t]*+(?=.)", r"\g<0># ", statement)
            if opener and first_magic is None and _indent(statement) > _indent(opener):
                first_magic = len(statements)
                statement = statement.replace("#", "pass  #", 1)
        elif statement.strip()[:1] not in ("", "#"):
            if first_magic is not None and _indent(statement) > _indent(opener):
                statements[first_magic] = statements[first_magic].replace("pass  #", "#", 1)
            first_magic = None
            opener = statement if _OPENS_BLOCK.match(statement) else ""
        statements.append(statement)
    return "".join(statements)


def _indent(statement: str) -> int:
    return len(statement) - len(statement.lstrip())


def _statement_end(code: str, start: int) -> int:
    depth = 0
    for token in _PYTHON_TOKEN.finditer(code, start):
        if token[0] in "([{":
            depth += 1
        elif token[0] in ")]}":
            depth -= 1
        elif token[0] == "\n" and depth <= 0:
            return token.end()
    return len(code)
