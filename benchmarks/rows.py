"""The rows of the table that `make bench` prints: what was measured, and the result."""

import re
from collections.abc import Iterator

from benchmarks.measuring import Measured

Rows = Iterator[tuple[str, str]]


def shown(measured: Measured) -> str:
    return f"{measured.seconds:.2f} s, {measured.memory / 1e9:.2f} GB"


def added(ours: Measured, base: Measured, name: str) -> str:
    wall = ours.seconds / base.seconds - 1
    cpu = ours.cpu_seconds / base.cpu_seconds - 1
    return f"{ours.seconds:.2f} s against {base.seconds:.2f} s with {name}: {wall:+.1%}, and {cpu:+.1%} in CPU time"


def printed(measured: Measured, name: str) -> float:
    """The figure that a peer printed under this name."""
    return float(re.findall(rf"^{name} (\S+)$", measured.output, re.MULTILINE)[-1])


def against(ours: Measured, name: str, peer: Measured) -> str:
    peer_time = f"{peer.seconds:.1f} s"
    if "work_seconds" in peer.output:
        peer_time += f", {printed(peer, 'work_seconds'):.1f} s without its start-up"
    return f"{shown(ours)}; {peer.seconds / ours.seconds:.1f} times faster than {name} ({peer_time})"
