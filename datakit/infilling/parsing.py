"""Running tree-sitter within a budget that is counted in its own steps, so that no clock decides a file's fate.

Ordinary code takes time in proportion to its length. Three things take longer, and each has its own limit:

- The lexer reads the same text again and again: `/* /* /* ...`. The bytes that it asks for are counted.
- The parser follows many readings at once. Its steps are counted; it reports after each round of a hundred.
- Its stack grows without end, `a<a<a<...`, and each error then walks all of it. No count shows that, only the parser's
  log, and logging is thirty times slower than parsing. So the parser is paused now and then to log one round.
"""

import re
from typing import Any

from tree_sitter import Language, LogType, Node, Parser, Tree

# Why a file has no tree. They are names in the manifest's `counts.documents`.
NO_GRAMMAR, UNPARSED, TOO_HARD = "no_grammar", "unparsed", "too_hard_to_parse"

MOST_BYTES = 2 << 20
_CHUNK = 1024
_READS_PER_CHUNK = 64  # Ordinary code needs 1 to 13.
_LOGGED_READ = 16  # What a read counts for while each of its characters is logged.
_BYTES_PER_ROUND = 12  # Ordinary code advances by 50 or more.
_LOG_EVERY, _LOG_EVERY_IF_TOLERANT = 160, 64  # The grammars that tolerate errors are slower at them.
_ODD_GROWTH = 12  # A round is odd if it meets an error, or leaves the stack deeper by this much.
_ODD_ROUNDS = 12  # In a row.
_DEEP_INDENT = re.compile(rb"\n[ \t]{24,}")


def parse_within_budget(data: bytes, grammar: Language, tolerant: bool) -> Tree | str:
    """The tree, or why there is none. A `tolerant` parse may have errors in up to half of the text."""
    if len(data) > MOST_BYTES:
        return TOO_HARD
    # Python's grammar overruns a buffer, and ends the process, from 384 levels of indentation on.
    if grammar.name == "python" and len(set(_DEEP_INDENT.findall(data))) > 150:
        return TOO_HARD
    parser, watch = Parser(grammar), _Watch(data, tolerant)
    while True:
        try:
            tree = parser.parse(watch.read, progress_callback=watch.pauses)
            break
        except ValueError:  # Paused. The next call goes on from there.
            if watch.verdict or not watch.paused:
                return watch.verdict or UNPARSED
            watch.paused = False
            if watch.logging:
                parser.logger = watch.log
            else:
                del parser.logger
    root = tree.root_node
    if watch.verdict or (root.has_error and not (tolerant and 2 * _error_bytes(root) <= len(data))):
        return watch.verdict or UNPARSED
    return tree


class _Watch:
    def __init__(self, data: bytes, tolerant: bool) -> None:
        self._data, self._tolerant = data, tolerant
        self._period = _LOG_EVERY_IF_TOLERANT if tolerant else _LOG_EVERY
        self._reads = _READS_PER_CHUNK * (len(data) // _CHUNK + 8)
        self._rounds = len(data) // _BYTES_PER_ROUND + 64
        self._end = len(data.rstrip()) - _CHUNK  # From there on it takes many rounds to balance the tree.
        self._unlogged = self._logged_at = self._odd_rounds = self._growth = 0
        self._met_error = self._was_recovering = False
        self.logging = self.paused = False
        self.verdict = ""

    def read(self, offset: int, _point: Any) -> bytes:
        self._reads -= _LOGGED_READ if self.logging else 1
        if self._reads < 0:
            self.verdict = TOO_HARD
            return b""
        return self._data[offset : offset + _CHUNK]

    def log(self, kind: LogType, message: str) -> None:
        if kind is LogType.PARSE:
            if message.startswith("shift "):
                self._growth += 1
            elif message.startswith("reduce "):
                self._growth += 1 - int(message.rpartition(":")[2])
            elif message.startswith(("resume version", "skip_token")):
                self._met_error = True

    def pauses(self, offset: int, recovering: bool) -> bool:
        """Called after each round."""
        self._rounds -= 1
        self._unlogged += 1
        if not (self.logging or recovering or self._unlogged >= self._period or self._rounds < 0 or self.verdict):
            self._was_recovering = False
            return False
        was_logging = self.logging
        if was_logging:
            self.logging = self._met_error or self._growth >= _ODD_GROWTH
            self._odd_rounds, self._unlogged, self._logged_at = (self._odd_rounds + 1) * self.logging, 0, offset
        else:
            self.logging = self._unlogged >= self._period or not self._was_recovering
        stalled = self._unlogged >= self._period and offset < min(
            self._end, self._logged_at + self._period * _BYTES_PER_ROUND
        )
        if stalled or self._rounds < 0 or self._odd_rounds >= _ODD_ROUNDS:
            self.verdict = TOO_HARD
        elif (recovering or self._met_error) and not self._tolerant:
            self.verdict = self.verdict or UNPARSED
        self._growth, self._met_error, self._was_recovering = 0, False, recovering
        self.paused = bool(self.verdict) or self.logging != was_logging
        return self.paused


def _error_bytes(root: Node) -> int:
    total, waiting = 0, [root]
    while waiting:
        node = waiting.pop()
        if node.is_error:
            total += node.end_byte - node.start_byte
        else:
            waiting += [child for child in node.children if child.has_error]
    return total
