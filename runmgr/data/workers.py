"""DataLoader workers that outlive a signal to the whole process group.

Slurm and terminals signal every process. A worker that dies makes torch raise in the training
thread, in the middle of the last save. That goes for a validation loader too, so for the length of
an attempt every DataLoader's workers catch the stop signals and do nothing. They neither block nor
ignore them, which the dataset's own child processes would inherit.
"""

import functools
import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any, Self

from torch.utils.data import DataLoader

from runmgr import patching
from runmgr.data import epochs
from runmgr.objects.loaders import taps

_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP}


def _do_nothing(number: int, frame: object) -> None:
    pass


def _catch_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, _do_nothing)
        signal.siginterrupt(number, False)
    forking = threading.local()

    def before_fork() -> None:
        # Until the child has the default handlers again, a signal to it would be lost.
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)

    def after_fork() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def in_child() -> None:
        for number in _SIGNALS:
            if signal.getsignal(number) is _do_nothing:
                is_interrupt = number == signal.SIGINT
                signal.signal(
                    number, signal.default_int_handler if is_interrupt else signal.SIG_DFL
                )
        after_fork()

    os.register_at_fork(before=before_fork, after_in_parent=after_fork, after_in_child=in_child)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


def _obey_parent(parent: int, dismissal: Connection) -> None:
    while not dismissal.poll(1.0):
        # torch misses a parent that died while the worker started, and SIGTERM would not end it.
        try:
            os.kill(parent, 0)
        except OSError:
            os._exit(1)
    os._exit(0)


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
        arguments = self._parent, self._dismissal
        threading.Thread(target=_obey_parent, args=arguments, daemon=True).start()
        _catch_signals()
        if self._init:
            self._init(worker)


def _shielded(start: Callable[[Any], Any]) -> Callable[[Any], Any]:
    if hasattr(start, "is_shielded"):  # By a run that this one lies in.
        return start

    def shielded_start(loader: Any) -> Any:
        if not loader.num_workers:
            return start(loader)
        if (loader.multiprocessing_context or multiprocessing).get_start_method() != "fork":
            # Starting the resource tracker unblocks signals, so start it before they are blocked.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
            multiprocessing.resource_tracker.ensure_running()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        listening, dismissal = multiprocessing.Pipe(duplex=False)
        # Workers inherit the mask, which covers them until they have their handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            with taps.changed(loader, {"worker_init_fn": _WorkerInit(loader, listening)}):
                iterator = start(loader)
        except BaseException:
            _dismiss(dismissal)
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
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
    """The changes to torch's data classes that last for one attempt."""

    def __init__(self, listener: taps.Listener) -> None:
        self._listener = listener
        self._covered: set[type] = set()
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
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
