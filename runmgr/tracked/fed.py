"""Queues, pipes and the like from which the steps take what something else has put in.

How far the other side has got lies in a thread, a process or a database, where no checkpoint looks.
"""

import gc
import io
import socket
import sqlite3
import subprocess
import threading
import weakref
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import pool, queues
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from queue import LifoQueue, PriorityQueue, Queue
from typing import Any

from runmgr import patching
from runmgr.objects import parts
from runmgr.objects.baseline import Baseline, label
from runmgr.objects.graph import Graph
from runmgr.objects.search import Search
from runmgr.tracked.telling import shown

_QUEUES = Queue, LifoQueue, PriorityQueue
# Even a `get` or a `recv` that was bound before the run began calls one of these.
_TAKING = *((each, "_get") for each in _QUEUES), (Connection, "_recv_bytes")
_HOLDERS = threading.Thread, BaseProcess, queues.Queue, queues.SimpleQueue  # No walk enters these.
_CHANNELS = Queue, Connection, socket.socket, subprocess.Popen, sqlite3.Cursor, pool.IMapIterator


class Fed:
    def __init__(self) -> None:
        self._first: list[tuple[int, weakref.ref[Any]]] | None = None  # Those of the baseline.
        self._taken = weakref.WeakValueDictionary[int, Any]()  # From, by the thread that trains.
        # By a queue's `not_full`: the other thread that has last put something in.
        self._feeders = weakref.WeakKeyDictionary[threading.Condition, threading.Thread]()
        self.new_queues: list[str] = []  # Of those last found, the ones that training has made.

    @contextmanager
    def watched(self) -> Iterator[None]:
        own = threading.get_ident()

        def take(original: Callable[..., Any], channel: Any, *arguments: Any, **more: Any) -> Any:
            is_taking = not issubclass(type(channel), subprocess.Popen) or arguments == ("stdout",)
            if is_taking and threading.get_ident() == own:
                self._taken[id(channel)] = channel
            return original(channel, *arguments, **more)

        def put(original: Callable[..., None], channel: Any, item: Any) -> None:
            if threading.get_ident() != own:
                self._feeders[channel.not_full] = threading.current_thread()
            original(channel, item)

        others = (socket.socket, "recv"), (subprocess.Popen, "__getattribute__")
        with ExitStack() as stack:
            for kind, name in (*_TAKING, *others):
                stack.enter_context(patching.wrapped(kind, name, take))
            for kind in _QUEUES:
                stack.enter_context(patching.wrapped(kind, "_put", put))
            yield

    def _is_fed(self, value: Any) -> bool:
        kind, is_taken = type(value), id(value) in self._taken
        if issubclass(kind, _HOLDERS):
            held = parts.own_dict(value).values()
            return any(self._is_fed(e) for e in held if not issubclass(type(e), _HOLDERS[:2]))
        if issubclass(kind, Queue):
            feeder = self._feeders.get(value.not_full) if is_taken else None
            return feeder is not None and (feeder.is_alive() or not value.empty())
        if issubclass(kind, sqlite3.Cursor):  # It lets go of its statement after the last row.
            names = (type(each).__name__ for each in gc.get_referents(value))
            return value.description is not None and "Statement" in names
        if issubclass(kind, io.IOBase):  # A pipe.
            is_open = kind in (io.TextIOWrapper, io.BufferedReader, io.FileIO) and not value.closed
            return is_open and value.readable() and not value.seekable()
        if is_taken and issubclass(kind, subprocess.Popen):
            return self._is_fed(vars(value)["stdout"])
        if is_taken:
            return not value.closed if issubclass(kind, Connection) else bool(value.fileno() >= 0)
        return issubclass(kind, pool.IMapIterator)

    def find(self, search: Search, graph: Graph, apart: Container[int]) -> dict[str, str]:
        """The class of each that code can still read, by its label."""
        baseline, kinds = search.baseline, (*_CHANNELS, *_HOLDERS, io.IOBase)
        if self._first is None:
            self._first = [(n, weakref.ref(each)) for n, each in baseline.of_kind(kinds)]
        old = ((n, each()) for n, each in self._first if search.is_seen[n])
        found = [(label(baseline.path(n)), each) for n, each in old if self._is_fed(each)]
        new = ((path, each) for path, each, _ in graph.new if issubclass(type(each), kinds))
        made = [(shown(path), e) for path, e in new if id(e) not in apart and self._is_fed(e)]
        self.new_queues = [where for where, each in made if issubclass(type(each), Queue)]
        return {where: type(e).__name__ for where, e in found + made if id(e) not in apart}

    def wake(self, baseline: Baseline) -> None:
        """A thread that waits for a queue does not notice that its content has been put back."""
        first = [e for _, each in baseline.of_kind(Queue) for e in (each.not_empty, each.not_full)]
        for condition in filter(None, first + [each() for each in self._feeders.keyrefs()]):
            with condition:
                condition.notify_all()
