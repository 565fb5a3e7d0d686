"""The changes to torch's data classes, among them workers that outlive a signal to the whole job.

A worker that dies makes torch raise in the training thread, in the middle of the last save. That
goes for a validation loader too. Workers differ from other `children` in that torch gives them a
handler of its own, and raises if one ends by a signal.
"""

import functools
import multiprocessing
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any, Self

from torch.utils.data import DataLoader

from runmgr import children, patching
from runmgr.data import epochs
from runmgr.objects.loaders import taps


def _dismiss(dismissal: Connection) -> None:
    with suppress(OSError):
        dismissal.send_bytes(b"")


class _WorkerInit:
    """A worker's `worker_init_fn`."""

    def __init__(self, loader: Any, dismissal: Connection) -> None:
        self._parent = os.getpid()
        self._dismissal = dismissal
        self._init = loader.worker_init_fn

    def __call__(self, worker: int) -> None:
        children.follow(self._parent, self._dismissal.poll)
        children.catch(children.SIGNALS, lambda number, frame: None)
        for number in children.SIGNALS:
            signal.siginterrupt(number, False)
        if self._init:
            self._init(worker)


def _shielded(start: Callable[[Any], Any]) -> Callable[[Any], Any]:
    if hasattr(start, "is_shielded"):  # By a run that this one lies in.
        return start

    def shielded_start(loader: Any) -> Any:
        if not loader.num_workers:
            return start(loader)
        method = (loader.multiprocessing_context or multiprocessing).get_start_method()
        listening, dismissal = multiprocessing.Pipe(duplex=False)
        settings = {"worker_init_fn": _WorkerInit(loader, listening)}
        try:
            with children.held_back(method), taps.changed(loader, settings):
                iterator = start(loader)
        except BaseException:
            _dismiss(dismissal)
            raise
        # torch, and Python at its exit, end a worker with SIGTERM and wait for it. Ours survive
        # that signal, so they are told through the pipe.
        for worker in getattr(iterator, "_workers", ()):
            worker._popen.terminate = functools.partial(_dismiss, dismissal)
        return iterator

    @functools.wraps(start)
    def watched_start(loader: Any) -> Any:
        return taps.with_pool(shielded_start, loader)

    vars(watched_start)["is_shielded"] = True
    return watched_start


class Shield:
    """The changes to libraries that last for one attempt."""

    def __init__(self, listener: taps.Listener) -> None:
        self._listener = listener
        self._covered: set[type] = set()
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        self._cleanup.enter_context(children.shielded())
        self._cleanup.enter_context(epochs.watching())
        self._cleanup.enter_context(taps.watching(self._listener))
        self.extend()
        return self

    def extend(self) -> None:
        """Cover the kinds of DataLoader that have been imported by now."""
        kinds: list[Any] = [DataLoader, *DataLoader.__subclasses__()]
        for kind in kinds:
            if "_get_iterator" in vars(kind) and kind not in self._covered:
                self._covered.add(kind)
                shielded = _shielded(kind._get_iterator)
                self._cleanup.enter_context(patching.replaced(kind, "_get_iterator", shielded))

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()
