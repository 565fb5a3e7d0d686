"""Stop signals. The handler only records them; the loop acts when it can next save."""

import os
import select
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from runmgr.messages import printable
from runmgr.usercode import is_users_file

PATIENCE = 3.0  # Seconds after a signal until we print what the stop is waiting for.

_listening: list["Signals"] = []  # One for each entered run, outermost first.


class Signals:
    """The stop signals that have arrived while a run was entered."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self.interrupted = False
        self.forced = False  # By a second Ctrl-C.
        self.has_unsaved_work: Callable[[], bool] = lambda: False
        self.awaited: Callable[[], str | None] = lambda: None  # What must happen before a stop.
        self._previous: dict[signal.Signals, Any] = {}
        self._watch: _SignalThread | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self
        if _listening:
            self.received, self.interrupted = _listening[-1].received, _listening[-1].interrupted
        self._watch = _listening[0]._watch if _listening else _SignalThread()
        _listening.append(self)
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            self.catch(number)
        if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # Under nohup it is ignored.
            self.catch(signal.SIGHUP)
        return self

    def catch(self, number: signal.Signals) -> None:
        if self in _listening and number not in self._previous:
            self._previous[number] = signal.signal(number, _handle)

    def is_taken_by_another(self) -> bool:
        """Whether a signal has come while the user's own handler for SIGTERM is installed."""
        return bool(self.received) and signal.getsignal(signal.SIGTERM) is not _handle

    def catch_up(self) -> None:
        """Learn of a SIGTERM that somebody else's handler has just taken."""
        if self._watch:
            self._watch.read()

    def __exit__(self, *exception: object) -> None:
        if self not in _listening:
            return
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _listening.remove(self)
        if self._watch and not _listening:
            self._watch.close()


def _note(number: int) -> None:
    for each in _listening:
        each.received = each.received or signal.Signals(number)


def _handle(number: int, frame: object) -> None:
    if not _listening:  # A library has put this handler back after the run was over.
        signal.signal(
            number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        )
        signal.raise_signal(number)
        return
    if number != signal.SIGINT:
        _note(number)
        if watch := _listening[0]._watch:
            watch.wake()  # After the note, or the thread could wake, find nothing, and sleep again.
        return
    for each in _listening:
        each.forced, each.interrupted = each.interrupted, True
    if _listening[-1].forced or not any(each.has_unsaved_work() for each in _listening):
        raise KeyboardInterrupt
    _say("\nrunmgr: saving after this step. Press Ctrl-C again to quit at once.\n")


class _SignalThread:
    """A thread that hears of a signal even if the main thread is busy, or its handler replaced."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._reading, self._writing = os.pipe()
        for descriptor in (self._reading, self._writing):
            os.set_blocking(descriptor, False)
        # Python writes each signal's number to this pipe. If an event loop has already set its own,
        # that one is put back.
        self._others = signal.set_wakeup_fd(self._writing, warn_on_full_buffer=False)
        if self._others != -1:
            signal.set_wakeup_fd(self._others)
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="runmgr-signals", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        with suppress(OSError):
            os.write(self._writing, b"\0")

    def read(self) -> None:
        with self._lock, suppress(BlockingIOError):
            if signal.SIGTERM in os.read(self._reading, 1 << 16):
                _note(signal.SIGTERM)

    def _run(self) -> None:
        poll = select.poll()
        poll.register(self._reading, select.POLLIN)
        is_due = True
        while not self._closing.is_set():
            poll.poll()
            self.read()
            if is_due and any(each.received for each in list(_listening)):
                is_due = False
                if not self._closing.wait(PATIENCE):
                    _say_what_is_awaited()

    def close(self) -> None:
        if self._others == -1 and (current := signal.set_wakeup_fd(-1)) != self._writing:
            signal.set_wakeup_fd(current)
        if os.getpid() == self._pid:
            self._closing.set()
            self.wake()
            self._thread.join()
        os.close(self._reading)
        os.close(self._writing)


def _say_what_is_awaited() -> None:
    for each in list(_listening):
        if each.received and (awaited := each.awaited()):
            text = f"runmgr: got {each.received.name}; waiting for {awaited}{_current_line()}"
            _say(printable(text) + "\n")
            return


def _current_line() -> str:
    top = sys._current_frames()[threading.main_thread().ident or 0]
    for frame, line in traceback.walk_stack(top):
        if is_users_file(frame.f_code.co_filename):
            return f" (now at {frame.f_code.co_filename}:{line})"
    return ""


def _say(text: str) -> None:
    # Not print: the signal may have arrived inside one.
    with suppress(OSError):
        os.write(2, text.encode())


_forking = threading.local()


def _before_fork() -> None:
    # Until the child has closed the shared pipe, a signal to it would look like one to us.
    caught = {number for each in _listening for number in each._previous}
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, caught)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    """A forked child, such as a pool's worker, must still die when it is told to."""
    for each in reversed(list(_listening)):
        each.__exit__()
    _after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
