"""Working on many values at once, with no Python code for each: training waits for it."""

import gc
import itertools
import struct
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

Numbers = np.ndarray[Any, Any]
_AT_ONCE = 1024


@contextmanager
def no_collection() -> Iterator[None]:
    """The garbage collector would go over a million new tuples many times, and free none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def exhaust(calls: Iterable[Any]) -> None:
    deque(calls, maxlen=0)


def numbers(values: Iterable[int], count: int) -> Numbers:
    return np.fromiter(values, np.int64, count)


def ids_of(values: Collection[Any]) -> Numbers:
    return numbers(map(id, values), len(values))


def taken(values: Sequence[Any], at: Numbers) -> list[Any]:
    return list(map(values.__getitem__, at.tolist()))


def joined(rows: Iterable[Iterable[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(rows))


def are_equal(a: Numbers, b: Numbers) -> bool:
    """For short arrays, `any`, `all` and `array_equal` take several times as long."""
    return len(a) == len(b) and not np.count_nonzero(a != b)


def search(ordered: Numbers, wanted: Numbers) -> tuple[Numbers, Numbers]:
    """Whether each of `wanted` is in `ordered`, and if so where."""
    if not len(ordered):
        return np.zeros(len(wanted), bool), np.zeros(len(wanted), np.int64)
    at = np.minimum(ordered.searchsorted(wanted), len(ordered) - 1)
    return ordered[at] == wanted, at


def among(wanted: Numbers, known: Collection[int]) -> Numbers:
    if len(wanted) < len(known):
        return np.fromiter(map(known.__contains__, wanted.tolist()), bool, len(wanted))
    return search(np.sort(numbers(known, len(known))), wanted)[0]


def coded(values: Iterable[Any], labels: Iterable[Any], count: int) -> Numbers:
    """For each value, its position in `labels`."""
    return numbers(map(dict(zip(labels, itertools.count())).__getitem__, values), count)


def floats(values: list[Any]) -> Numbers | None:
    """None unless all are Python's floats."""
    found = np.empty(count := len(values))
    for start in range(0, count, _AT_ONCE):  # A few at a time, so that they stay in the cache.
        some, size = values[start : start + _AT_ONCE], min(_AT_ONCE, count - start)
        if len(some) != size or [kind for kind, _ in itertools.groupby(some, type)] != [float]:
            return None
        struct.pack_into(f"{size}d", found.data, 8 * start, *some)
    return found if count else None


def everywhere(values: Collection[Any]) -> Numbers:
    return np.arange(len(values), dtype=np.uint32)


def distinct(values: list[Any], label: Callable[[Any], Any]) -> list[Any]:
    """Their labels, in the order of first use. Seeing that all have one is quicker than hashing."""
    runs = itertools.groupby(values, label)
    first = [found for found, _ in itertools.islice(runs, 2)]
    return first if len(first) < 2 else list(dict.fromkeys(map(label, values)))


def grouped(values: list[Any], label: Callable[[Any], Any]) -> list[tuple[Any, Numbers, list[Any]]]:
    """Each label in the order of its first use, with the positions and the values that have it."""
    if len(codes := distinct(values, label)) == 1:
        return [(codes[0], everywhere(values), values)]
    which = coded(map(label, values), codes, len(values))
    positions = np.split(np.argsort(which, kind="stable"), np.cumsum(np.bincount(which))[:-1])
    return [(each, at, taken(values, at)) for each, at in zip(codes, positions, strict=False)]
