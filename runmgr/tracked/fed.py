"""Iterators and pipes that a thread or another process feeds. No checkpoint can look in there."""

import io
import weakref
from collections.abc import Container, Iterator
from multiprocessing import pool, queues
from multiprocessing.connection import Connection
from queue import Queue, SimpleQueue
from threading import Thread
from types import GeneratorType
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from runmgr.objects import generators
from runmgr.objects.baseline import label
from runmgr.objects.graph import Graph
from runmgr.objects.loaders import components
from runmgr.objects.search import Search
from runmgr.tracked.telling import shown

_QUEUES = Queue, SimpleQueue, queues.Queue, queues.SimpleQueue


def _is_fed(value: Any) -> bool:
    if type(value) is Connection:  # As to the environments of a vector environment.
        return value.readable and not value.closed
    if not components.is_iterator(value) or issubclass(type(value), _BaseDataLoaderIter):
        return False
    if issubclass(type(value), io.IOBase):  # A pipe.
        is_open = type(value).__module__ == "_io" and not value.closed
        return is_open and value.readable() and not value.seekable()
    is_generator = type(value) is GeneratorType
    own = generators.variables_of(value) if is_generator else components.attributes(value)
    found = [value, *own.values()]
    threads = [each for each in found if issubclass(type(each), Thread)]
    fed: list[Any] = [e for e in found if issubclass(type(e), (*_QUEUES, pool.IMapIterator))]
    is_over = threads and not any(each.is_alive() for each in threads)
    return any(not (is_over and hasattr(each, "empty") and each.empty()) for each in fed)


class Fed:
    def __init__(self) -> None:
        self._first: list[tuple[int, weakref.ref[Any]]] | None = None  # Those of the baseline.

    def find(self, search: Search, graph: Graph, apart: Container[int]) -> dict[str, str]:
        """The class of each that code can still read, by its label."""
        baseline = search.baseline
        if self._first is None:
            first = baseline.of_kind((Iterator, Connection))
            self._first = [(number, weakref.ref(each)) for number, each in first]
        old = ((n, each()) for n, each in self._first if search.is_seen[n])
        found = [(label(baseline.path(n)), each) for n, each in old if _is_fed(each)]
        found += [(shown(path), each) for path, each, _ in graph.new if _is_fed(each)]
        return {where: type(each).__name__ for where, each in found if id(each) not in apart}
