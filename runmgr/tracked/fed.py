"""Queues, pipes and the like, of which something else has the other end.

How far that side has got lies in a thread, a process or a database, where no checkpoint looks. So
they are left as the code makes them. That loses state only if the steps take from them.
"""

import gc
import io
import socket
import sqlite3
import subprocess
import threading
import weakref
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import pool, queues
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from queue import LifoQueue, PriorityQueue, Queue
from typing import Any

from runmgr import patching
from runmgr.objects import instances
from runmgr.objects.baseline import Baseline, label
from runmgr.objects.graph import Graph
from runmgr.objects.search import Search
from runmgr.tracked.telling import shown

_QUEUES = Queue, LifoQueue, PriorityQueue
# Even a `get` or a `recv` that was bound before the run began calls these.
_TAKING = *((each, "_get") for each in _QUEUES), (Connection, "_recv_bytes")
_WORKERS = threading.Thread, BaseProcess
_HOLDERS = *_WORKERS, queues.Queue, queues.SimpleQueue  # No walk enters these.
_CHANNELS = Queue, Connection, socket.socket, subprocess.Popen, sqlite3.Cursor, pool.IMapIterator
_KINDS = *_CHANNELS, *_HOLDERS, io.IOBase


def is_waited_for(queue: Any) -> bool:
    """Whether a thread waits for room in it, and has not been woken."""
    return bool(queue.not_full._waiters)


def _is_open_pipe(value: Any) -> bool:
    is_open = type(value) in (io.TextIOWrapper, io.BufferedReader, io.FileIO) and not value.closed
    return is_open and value.readable() and not value.seekable()


def _owes_a_result(task: Any) -> bool:
    """Of what training has started. A daemon is no task, as nothing waits for its end."""
    if issubclass(type(task), subprocess.Popen):
        return _is_open_pipe(vars(task).get("stdout"))
    with suppress(ValueError):  # It is a process that has been closed.
        return issubclass(type(task), _WORKERS) and not task.daemon and task.is_alive()
    return False


class Fed:
    def __init__(self) -> None:
        self._first: list[tuple[int, weakref.ref[Any]]] | None = None  # Those of the baseline.
        self._taken = weakref.WeakValueDictionary[int, Any]()  # From, by the thread that trains.
        # By a queue's `not_full`, which is hashable: itself, and the last other thread to use it.
        self._users = weakref.WeakKeyDictionary[Any, tuple[weakref.ref[Any], threading.Thread]]()
        self._drained = weakref.WeakSet[Any]()  # The same key, if another thread takes from it.
        self._listing: list[list[Any]] = []  # See `taking_from_threads`.

    @contextmanager
    def watched(self) -> Iterator[None]:
        own = threading.get_ident()

        def use(original: Callable[..., Any], channel: Any, *arguments: Any, **more: Any) -> Any:
            if threading.get_ident() != own and issubclass(type(channel), Queue):
                self._users[channel.not_full] = weakref.ref(channel), threading.current_thread()
            return original(channel, *arguments, **more)

        def take(original: Callable[..., Any], channel: Any, *arguments: Any, **more: Any) -> Any:
            is_taking = not issubclass(type(channel), subprocess.Popen) or arguments == ("stdout",)
            if is_taking and threading.get_ident() == own:
                self._taken[id(channel)] = channel
                for each in self._listing:
                    each.append(channel)
            elif issubclass(type(channel), Queue):
                self._drained.add(channel.not_full)
            return use(original, channel, *arguments, **more)

        others = (socket.socket, "recv"), (subprocess.Popen, "__getattribute__")
        with ExitStack() as stack:
            for kind, name in (*_TAKING, *others):
                stack.enter_context(patching.wrapped(kind, name, take))
            for kind in _QUEUES:
                stack.enter_context(patching.wrapped(kind, "_put", use))
            yield

    @contextmanager
    def taking_from_threads(self) -> Iterator[list[Any]]:
        """After the block, which reads a stream: the queues of threads from which it has taken."""
        found: list[Any] = []
        self._listing.append(found)
        try:
            yield found
        finally:
            self._listing.pop()
        found[:] = [each for each in found if self._feeder(each)]

    def _feeder(self, queue: Any) -> threading.Thread | None:
        """Not torch's own, which only pins memory."""
        if not (issubclass(type(queue), Queue) and (used := self._users.get(queue.not_full))):
            return None
        home = getattr(vars(used[1]).get("_target"), "__module__", "")
        return None if str(home).startswith("torch.") else used[1]

    def is_being_filled(self, queue: Any) -> bool:
        feeder = self._feeder(queue)
        return bool(feeder and feeder.is_alive() and not is_waited_for(queue))

    def _of_baseline(self, baseline: Baseline) -> list[tuple[int, Any]]:
        if self._first is None:
            self._first = [(n, weakref.ref(each)) for n, each in baseline.of_kind(_KINDS)]
        return [(number, each()) for number, each in self._first]

    def _is_busy(self, queue: Any) -> bool:
        """Whether another thread uses it, waits for it, or has left the steps' data in it."""
        used = self._users.get(queue.not_full)
        if used and (used[1].is_alive() or (id(queue) in self._taken and queue.qsize())):
            return True
        return bool(queue.not_empty._waiters) or is_waited_for(queue)

    def busy_queues(self, baseline: Baseline) -> list[Any]:
        """Each is a service for now. Its content alone would make a `get` or a `join` hang."""
        first = [each for _, each in self._of_baseline(baseline)]
        keys = filter(None, [each() for each in self._users.keyrefs()])  # A copy, made at once.
        used = [self._users[key][0]() for key in keys]
        return [e for e in first + used if issubclass(type(e), Queue) and self._is_busy(e)]

    def _is_fed(self, value: Any) -> bool:
        kind, is_taken = type(value), id(value) in self._taken
        if issubclass(kind, _HOLDERS):
            held = instances.own_dict(value).values()
            return any(self._is_fed(e) for e in held if not issubclass(type(e), _WORKERS))
        if issubclass(kind, Queue):
            is_for_us = is_taken or (value.not_full not in self._drained and value.qsize() > 0)
            return is_for_us and self._is_busy(value)
        if issubclass(kind, sqlite3.Cursor):  # It lets go of its statement after the last row.
            names = (type(each).__name__ for each in gc.get_referents(value))
            return value.description is not None and "Statement" in names
        if is_taken and issubclass(kind, subprocess.Popen):
            return _is_open_pipe(vars(value)["stdout"])
        if is_taken:
            return not value.closed if issubclass(kind, Connection) else bool(value.fileno() >= 0)
        return issubclass(kind, pool.IMapIterator) or _is_open_pipe(value)

    def find(self, search: Search, graph: Graph, apart: Container[int]) -> dict[str, str]:
        """By label, the class of each from which the steps may yet take something."""
        baseline = search.baseline
        old = (each for each in self._of_baseline(baseline) if search.is_seen[each[0]])
        found = [(label(baseline.path(n)), each) for n, each in old if self._is_fed(each)]
        new = ((path, each) for path, each, _ in graph.new if issubclass(type(each), _KINDS))
        found += [(shown(path), e) for path, e in new if self._is_fed(e) or _owes_a_result(e)]
        return {where: type(each).__name__ for where, each in found if id(each) not in apart}
