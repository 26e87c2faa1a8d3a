"""Parsing a file with tree-sitter, within a budget that is counted in the parser's steps and not in seconds.

So the same files are given up on every machine. Ordinary code takes time in proportion to its length, but a few hundred
kilobytes of unusual text can take hours. There are three causes, and each has its own limit:

- The lexer reads the same text again and again: `/* /* /* ...`. The bytes that it asks for are counted.
- The parser follows many alternatives at once. It reports after each *round* of a hundred steps, and those are counted.
- Its stack grows without end, `a<a<a<...`, and each error then walks all of it. No count shows that, only the parser's
  log, and logging is thirty times slower than parsing. So the parser is paused now and then to log one round.

The parser may still spend some seconds on such a file before it is stopped.
"""

import functools
import importlib
import re
from typing import Any, NamedTuple

from tree_sitter import Language, LogType, Node, Parser, Tree

from datakit import languages

# The reasons why a file has no tree. They are names in the manifest's `counts.documents`.
NO_GRAMMAR = "no_grammar"
UNPARSED = "unparsed"
TOO_HARD = "too_hard_to_parse"

_MOST_BYTES = 2 << 20

_CHUNK_BYTES = 1024
_READS_PER_CHUNK = 64  # Ordinary code needs 1 to 13.
_SPARE_CHUNKS = 8
_LOGGED_READ = 16  # What a read counts for while each of its characters is logged.

_BYTES_PER_ROUND = 12  # Ordinary code advances by 50 or more.
_SPARE_ROUNDS = 64
_LOG_EVERY = 160  # Rounds.
_LOG_EVERY_WITH_MACROS = 64  # Those grammars are slower at errors.
_SUSPECT_GROWTH = 12  # A round is suspect if it meets an error, or leaves the stack deeper by this much.
_MOST_SUSPECT_ROUNDS = 12  # In a row.

# After an error, tree-sitter may put much valid code, or all of the file, under one error node. Such a node is larger
# than this, and its valid children are used. A smaller one is only the text around the error.
_SMALL_ERROR_BYTES = 256

# On some text a grammar's scanner overruns its buffer of 1,024 bytes, which ends the process.
# Python's does from 384 levels of indentation on.
_DEEP_INDENT = re.compile(rb"\n[ \t]{24,}")
_MOST_DEEP_INDENTS = 150

# Ruby's may when the names of the open here-documents and the open string literals just fill it.
_HEREDOC = re.compile(rb"""<<[-~]?(?:[\w\x80-\xff]+|'[^'\n]*'|"[^"\n]*"|`[^`\n]*`)""")
_BRACE = re.compile(rb"#?\{|\}")
_BYTES_PER_ENTRY = 5
_MOST_STATE_BYTES = 1000


class Grammar(NamedTuple):
    module: str
    function: str = "language"
    has_macros: bool = False  # No parser sees through them, so most valid files have a few errors.


_CPP = Grammar("tree_sitter_cpp", has_macros=True)
_TSX = Grammar("tree_sitter_typescript", "language_tsx")

# A language's grammars, in the order in which they are tried. They are installed as wheels, never downloaded.
GRAMMARS: dict[str, tuple[Grammar, ...]] = {
    "java": (Grammar("tree_sitter_java"),),
    "python": (Grammar("tree_sitter_python"),),
    "javascript": (Grammar("tree_sitter_javascript"), _TSX),  # The first knows JSX, the second most Flow types.
    "typescript": (Grammar("tree_sitter_typescript", "language_typescript"), _TSX),
    "c": (Grammar("tree_sitter_c", has_macros=True),),
    "cpp": (_CPP,),
    "csharp": (Grammar("tree_sitter_c_sharp"),),
    "go": (Grammar("tree_sitter_go"),),
    "rust": (Grammar("tree_sitter_rust"),),
    "kotlin": (Grammar("tree_sitter_kotlin"),),
    "ruby": (Grammar("tree_sitter_ruby"),),
    "php": (Grammar("tree_sitter_php", "language_php"),),
    "swift": (Grammar("tree_sitter_swift"),),
    "scala": (Grammar("tree_sitter_scala"),),
    "shell": (Grammar("tree_sitter_bash"),),
}
# A header may be C or C++, and the grammar of C++ reads both.
_BY_EXTENSION = {("c", ".h"): (_CPP,), ("typescript", ".tsx"): (_TSX,)}


def parse_file(data: bytes, language: str | None, path: str | None) -> Tree | str:
    """The first tree without errors that a grammar gives, or else that with the fewest; or why there is none."""
    if language not in GRAMMARS:
        return NO_GRAMMAR
    if _may_crash(data, language):
        return TOO_HARD
    if language == "kotlin" and not data.endswith(b"\n"):  # Its scanner never ends on an annotation in the last line.
        data += b"\n"
    extension = languages.key_of(path or "")
    with_errors: list[Tree] = []
    reasons = []
    for grammar in _BY_EXTENSION.get((language, extension), GRAMMARS[language]):
        found = _parse_within_budget(data, _load(grammar), grammar.has_macros)
        if isinstance(found, str):
            reasons.append(found)
        elif found.root_node.has_error:
            with_errors.append(found)
        else:
            return found
    if len(with_errors) > 1:
        return min(with_errors, key=_error_bytes)
    return with_errors[0] if with_errors else reasons[0]


@functools.cache
def _load(grammar: Grammar) -> Language:
    module = importlib.import_module(grammar.module)
    return Language(getattr(module, grammar.function)())


def _parse_within_budget(data: bytes, grammar: Language, has_macros: bool) -> Tree | str:
    """The tree, or why there is none. It may have errors in up to half of the text."""
    if len(data) > _MOST_BYTES:
        return TOO_HARD
    budget = _Budget(data, has_macros)
    tree = _run(Parser(grammar), budget)
    if budget.is_spent:
        return TOO_HARD
    return UNPARSED if tree is None or _error_bytes(tree) > len(data) / 2 else tree


def is_small_error(node: Node) -> bool:
    return node.is_error and node.end_byte - node.start_byte <= _SMALL_ERROR_BYTES


def _run(parser: Parser, budget: "_Budget") -> Tree | None:
    """Parse, and turn the log on or off at each pause."""
    while True:
        try:
            return parser.parse(budget.read, progress_callback=budget.end_round)
        except ValueError:  # Paused. The next call goes on from there.
            if budget.is_spent or not budget.paused:
                return None
        budget.paused = False
        if budget.logging:
            parser.logger = budget.log
        else:
            del parser.logger


class _Budget:
    """The parser's callbacks. Once it `is_spent`, the file is given up."""

    def __init__(self, data: bytes, has_macros: bool) -> None:
        self.is_spent = False
        self.logging = False
        self.paused = False
        self._data = data
        self._log_every = _LOG_EVERY_WITH_MACROS if has_macros else _LOG_EVERY
        self._reads_left = _READS_PER_CHUNK * (len(data) // _CHUNK_BYTES + _SPARE_CHUNKS)
        self._rounds_left = len(data) // _BYTES_PER_ROUND + _SPARE_ROUNDS
        self._near_end = len(data.rstrip()) - _CHUNK_BYTES  # From there on it takes many rounds to balance the tree.
        self._unlogged_rounds = 0
        self._last_logged_offset = 0
        self._suspect_rounds = 0
        self._was_recovering = False
        self._false_end = -1
        # What the log has shown of this round.
        self._stack_growth = 0
        self._met_error = False

    def read(self, offset: int, _point: Any) -> bytes:
        self._reads_left -= _LOGGED_READ if self.logging else 1
        if self._reads_left >= 0:
            return self._data[offset : offset + _CHUNK_BYTES]
        # Only the end of the text stops the lexer. A line feed comes first, since Kotlin's waits for one for ever.
        self.is_spent = True
        if offset == self._false_end or offset >= len(self._data):
            return b""
        self._false_end = offset + 1
        return b"\n"

    def log(self, kind: LogType, message: str) -> None:
        if kind is not LogType.PARSE:
            return
        if message.startswith("shift "):
            self._stack_growth += 1
        elif message.startswith("reduce "):
            children = int(message.rpartition(":")[2])
            self._stack_growth += 1 - children
        elif message.startswith(("resume version", "skip_token")):
            self._met_error = True

    def end_round(self, offset: int, recovering: bool) -> bool:
        """Whether to pause the parser: to give up, or to turn the log on or off.

        The log goes on when it is due, and when the parser starts to recover from an error. It stays on for as long as
        the rounds are suspect.
        """
        self._rounds_left -= 1
        self._unlogged_rounds += 1
        log_is_due = self._unlogged_rounds >= self._log_every
        if not (self.logging or recovering or log_is_due or self._rounds_left < 0 or self.is_spent):
            self._was_recovering = False
            return False

        was_logging = self.logging
        if was_logging:
            self.logging = self._met_error or self._stack_growth >= _SUSPECT_GROWTH
            self._suspect_rounds = self._suspect_rounds + 1 if self.logging else 0
            self._unlogged_rounds = 0
            self._last_logged_offset = offset
        else:
            self.logging = log_is_due or not self._was_recovering
        if self._has_stalled(offset) or self._rounds_left < 0 or self._suspect_rounds >= _MOST_SUSPECT_ROUNDS:
            self.is_spent = True
        self._stack_growth = 0
        self._met_error = False
        self._was_recovering = recovering
        self.paused = self.is_spent or self.logging != was_logging
        return self.paused

    def _has_stalled(self, offset: int) -> bool:
        """Whether the parser has advanced too little from one logged round to the next."""
        if self._unlogged_rounds < self._log_every:
            return False
        expected = self._last_logged_offset + self._log_every * _BYTES_PER_ROUND
        return offset < min(expected, self._near_end)


def _error_bytes(tree: Tree) -> int:
    """The bytes of small error nodes, and of the loose tokens in large ones."""
    total = 0
    waiting = [tree.root_node] if tree.root_node.has_error else []
    while waiting:
        node = waiting.pop()
        if is_small_error(node):
            total += node.end_byte - node.start_byte
            continue
        children = node.children
        waiting += [child for child in children if child.has_error]
        if node.is_error:
            loose = [child for child in children if not (child.child_count or child.is_extra or child.has_error)]
            total += sum(child.end_byte - child.start_byte for child in loose)
    return total


def _may_crash(data: bytes, language: str) -> bool:
    if language == "python":
        return len(set(_DEEP_INDENT.findall(data))) > _MOST_DEEP_INDENTS
    if language == "ruby":
        line_bytes = max((_heredoc_bytes(line) for line in data.split(b"\n") if b"<<" in line), default=0)
        if line_bytes:  # Each level of interpolation may open as many again.
            return (_interpolation_depth(data) + 1) * (line_bytes + _BYTES_PER_ENTRY) > _MOST_STATE_BYTES
    return False


def _heredoc_bytes(line: bytes) -> int:
    return sum(len(opening) + _BYTES_PER_ENTRY for opening in _HEREDOC.findall(line))


def _interpolation_depth(data: bytes) -> int:
    depths = [0]  # Inside each open brace.
    deepest = 0
    for brace in _BRACE.findall(data):
        if brace != b"}":
            depths.append(depths[-1] + (brace == b"#{"))
            deepest = max(deepest, depths[-1])
        elif len(depths) > 1:
            depths.pop()
    return deepest
