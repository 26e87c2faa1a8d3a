"""Where a text holds each kind of secret.

Each module has `find`, which gives the spans in order, and `HINT`: a pattern in RE2's syntax that matches every text in
which `find` finds something.

The patterns are ours, since the scanners on PyPI are too slow for a corpus: detect-secrets reads 1.4 MB a second, and
Microsoft's secret masker 0.9. `python -m benchmarks.redaction` compares.
"""

from collections.abc import Iterator

Spans = Iterator[tuple[int, int]]
