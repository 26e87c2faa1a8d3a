"""Reading and writing files that are named by a local path or an fsspec URL."""

from datakit.storage.checksums import checksum
from datakit.storage.failures import StorageError, explain, is_failure
from datakit.storage.paths import absolute, is_url, join, normalize
from datakit.storage.publishing import TEMPORARY, Unpublished, discard, make_folder, publish, remove, sync
from datakit.storage.reading import exists, list_names, open_read, read_bytes, read_json, read_range, size, sizes
from datakit.storage.stores import filesystem
from datakit.storage.writing import NewFile, create, deferred_publishing, write_bytes, write_json

__all__ = [
    "TEMPORARY",
    "NewFile",
    "StorageError",
    "Unpublished",
    "absolute",
    "checksum",
    "create",
    "deferred_publishing",
    "discard",
    "exists",
    "explain",
    "filesystem",
    "is_failure",
    "is_url",
    "join",
    "list_names",
    "make_folder",
    "normalize",
    "open_read",
    "publish",
    "read_bytes",
    "read_json",
    "read_range",
    "remove",
    "size",
    "sizes",
    "sync",
    "write_bytes",
    "write_json",
]
