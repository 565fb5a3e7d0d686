"""One file from which any one of several others can be rebuilt: the XOR of their bytes."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash

from runmgr.store import files
from runmgr.store.files import Digest
from runmgr.tensors.tensorfile import allocate


def xor(paths: Sequence[Path]) -> Iterator[memoryview]:
    """As long as the longest file. The others count as padded with zeros."""
    for pieces in itertools.zip_longest(*map(files.read_pieces, paths), fillvalue=b""):
        total = np.zeros(max(map(len, pieces)), np.uint8)
        for piece in pieces:
            total[: len(piece)] ^= np.frombuffer(piece, np.uint8)
        yield total.data


def rebuilt(others: Sequence[Path], digest: Digest) -> memoryview | None:
    """A lost file's content, from the rest and their parity. None if one of those is bad too."""
    if not all(path.is_file() for path in others):
        return None
    content, done = memoryview(allocate(digest.size)), 0
    for piece in xor(others):
        count = min(len(piece), digest.size - done)
        content[done : done + count] = piece[:count]
        done += count
    return content if xxhash.xxh3_128_hexdigest(content) == digest.xxh3 else None
