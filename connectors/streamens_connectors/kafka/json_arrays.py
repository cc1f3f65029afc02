"""Packing of JSON documents into arrays, which amortizes the client's cost per message."""

import bisect
import itertools
from collections.abc import Iterator


def pack_arrays(documents: list[bytes], max_documents: int, max_bytes: int) -> Iterator[bytes]:
    """Yield JSON arrays of `documents` in order. One over `max_bytes` gets an array of its own."""
    # Each document is followed by one byte: a comma or the closing bracket.
    offsets = list(itertools.accumulate((len(document) + 1 for document in documents), initial=0))
    start = 0
    while start < len(documents):
        max_stop = bisect.bisect_right(offsets, offsets[start] + max_bytes - len(b"[")) - 1
        stop = max(min(max_stop, start + max_documents), start + 1)
        yield b"[%s]" % b",".join(documents[start:stop])
        start = stop
