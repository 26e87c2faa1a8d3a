"""This process's memory: how much it holds, and what the C allocator does with freed blocks."""

import ctypes
import resource
import sys

_LIBC = ctypes.CDLL(None)
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def resident() -> int:
    """Bytes, without mapped files. Outside Linux only the peak is known."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/statm", "rb", buffering=0) as file:
        _, pages, mapped = file.read(200).split()[:3]
    return (int(pages) - int(mapped)) * resource.getpagesize()


def keep_freed() -> None:
    """Have glibc reuse large blocks. Otherwise each batch's arrays are new pages, which the system must clear."""
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_TRIM_THRESHOLD, 128 << 20)
        _LIBC.mallopt(_MMAP_THRESHOLD, 32 << 20)


def release_freed() -> None:
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
