"""Reading many runs on several cores."""

import os
from collections.abc import Callable, Collection
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")
_MOST_PROCESSES = 8
may_fork = False  # The command line sets it. Another program can have threads, or a GPU.


def mapped(function: Callable[[A], B], items: Collection[A], seconds: float) -> list[B]:
    """`seconds`: roughly how long one process would take for them all."""
    workers = min(int(seconds / 0.1), len(items), os.cpu_count() or 1, _MOST_PROCESSES)
    if not may_fork or workers < 2:
        return list(map(function, items))
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(function, items, chunksize=1 + len(items) // (8 * workers)))
