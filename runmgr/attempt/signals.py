"""Signals only leave a note. The loop answers it at its next place for a checkpoint."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self


class Signals:
    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self.interrupted = False
        self.forced = False  # By a second Ctrl-C.
        self.has_unsaved_work: Callable[[], bool] = lambda: False
        self._pid = os.getpid()
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            self.catch(number)
        if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # Under nohup it is ignored.
            self.catch(signal.SIGHUP)
        return self

    def catch(self, number: signal.Signals) -> None:
        if threading.current_thread() is threading.main_thread() and number not in self._previous:
            self._previous[number] = signal.signal(number, self._handle)

    def _handle(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid:
            # A forked child, such as a pool's worker, must still die when it is told to.
            self.__exit__()
            signal.raise_signal(number)
        elif number != signal.SIGINT:
            self.received = self.received or signal.Signals(number)
        else:
            self.forced, self.interrupted = self.interrupted, True
            if self.forced or not self.has_unsaved_work():
                raise KeyboardInterrupt
            _say(b"\nrunmgr: saving after this step. Ctrl-C again leaves at once.\n")

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _say(text: bytes) -> None:
    # Not print: the signal may have arrived inside one.
    with suppress(OSError):
        os.write(2, text)
