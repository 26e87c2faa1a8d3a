"""Keeps credentials out of documents.

`scrubbing` works on batches, and `files` knows the files that exist to hold credentials. `search` finds credentials in
a text, with the rules of `private_keys`, `tokens`, `passwords`, `assignments`, `layouts` and `emails`. `values` tells a
secret from honest code.
"""

from datakit.credentials.scrubbing import scrub

__all__ = ["scrub"]
