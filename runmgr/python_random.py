"""Whether the script has seeded Python's global generator, which keeps no note of that."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_MOST_ROUNDS = 100  # Of 624 numbers each. A script that has drawn more is left alone too.
_unseeded: Any = None


def note_unseeded() -> None:
    global _unseeded
    _unseeded = random.getstate()


@contextmanager
def untouched() -> Iterator[None]:
    """For our own imports, some of which draw a number."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


def _leads_here(state: Any) -> bool:
    key, other = random.getstate()[1][:-1], random.Random()
    other.setstate(state)
    for _ in range(_MOST_ROUNDS):
        if other.getstate()[1][:-1] == key:
            return True
        other.getrandbits(624 * 32)
    return False


def is_seeded(likely: int | None) -> bool:
    """Since runmgr was imported, or before that with the `likely` seed."""
    is_likely = likely is not None and _leads_here(random.Random(likely).getstate())
    return is_likely or not _leads_here(_unseeded)


note_unseeded()
os.register_at_fork(after_in_child=note_unseeded)  # After `random` has reseeded itself.
