"""Noticing a step that does not end, and ending the attempt after `hang_timeout`."""

import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Self

from runmgr import pulse
from runmgr.errors import RunError
from runmgr.logs.output import Output
from runmgr.messages import duration, notice
from runmgr.ranks.lead import Role
from runmgr.store.record import Cause

SHORTEST_STALL = 30.0  # Seconds.
_TIMES_LONGER = 10  # A step is stalled once it takes this many times the longest one so far.
_TICK = 1.0
_LAST_WORDS = 10.0  # Seconds for recording a hang, on a disk that may be its cause.


class _Fuse:
    """faulthandler's timer, which fires even if the GIL is held.

    It writes every thread's stack and exits with 1. A process has only one, so runs share it.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._deadlines: dict[object, tuple[float, int]] = {}
        # A child that inherited a running timer would wait for it for ever as it exits.
        os.register_at_fork(
            before=self._pause, after_in_parent=self._go_on, after_in_child=self._forget
        )

    def set(self, owner: object, deadline: float, descriptor: int) -> None:
        with self._lock:
            self._deadlines[owner] = deadline, descriptor
            self._light()

    def remove(self, owner: object) -> None:
        with self._lock:
            if self._deadlines.pop(owner, None):
                faulthandler.cancel_dump_traceback_later()
                self._light()

    def _light(self) -> None:
        if self._deadlines:
            deadline, descriptor = min(self._deadlines.values())
            seconds = max(deadline - time.monotonic(), _TICK)
            faulthandler.dump_traceback_later(seconds, file=descriptor, exit=True)

    def _pause(self) -> None:
        self._lock.acquire()
        if self._deadlines:
            faulthandler.cancel_dump_traceback_later()

    def _go_on(self) -> None:
        try:
            self._light()
        finally:
            self._lock.release()

    def _forget(self) -> None:
        self._lock, self._deadlines = threading.RLock(), {}


_fuse = _Fuse()


class Watchdog:
    """The thread that watches the time since the last step."""

    def __init__(self, timeout: float | None, role: Role, rank: int, output: Output) -> None:
        self.step: Callable[[], int | None] = lambda: None  # None outside the loops.
        self._timeout = timeout
        # The other ranks wait longer, as a launcher kills rank 0 once another rank has exited.
        self._delay = 3 * _TICK if rank else 0.0
        self._role = role
        self._output = output
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="runmgr-watchdog", daemon=True)

    def __enter__(self) -> Self:
        self._first = pulse.beat()
        self._set_fuse(self._first)
        self._thread.start()
        return self

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()
        _fuse.remove(self)

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _set_fuse(self, latest: float) -> None:
        if self._timeout:
            deadline = latest + self._timeout + self._delay + 2.5 * _TICK
            _fuse.set(self, deadline, self._output.fileno())

    def _run(self) -> None:
        seen, longest, is_stalled = self._first, 0.0, False
        while not self._closing.wait(min(_TICK, (self._timeout or SHORTEST_STALL) / 4)):
            if (latest := pulse.latest) != seen:
                if seen != self._first:  # The set-up says nothing about the steps.
                    longest = max(longest, latest - seen - _TICK)
                self._set_fuse(seen := latest)
                if is_stalled:
                    is_stalled = False
                    self._output.record("runmgr: training is making progress again\n")
                    self._record(stalled_since=None)
            pause, step = time.monotonic() - latest, self.step()
            if self._timeout and pause > self._timeout + self._delay:
                self._end(pause, step)
            is_long = pause > max(SHORTEST_STALL, _TIMES_LONGER * longest)
            if is_long and step is not None and not is_stalled:
                is_stalled = True
                self._write_stacks(f"step {step} has taken {duration(pause)} so far")
                since = datetime.now(UTC) - timedelta(seconds=pause)
                self._record(stalled_since=since.isoformat(timespec="seconds"))

    def _record(self, **values: object) -> None:
        with suppress(RunError):  # The training thread will meet the same error by itself.
            self._role.record(**values)

    def _write_stacks(self, why: str) -> None:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        stacks = [
            f"Thread {names.get(number, number)}:\n{''.join(traceback.format_stack(frame))}"
            for number, frame in reversed(sys._current_frames().items())
            if number != threading.get_ident()
        ]
        self._output.record(f"runmgr: {why}. The threads are here:\n{''.join(stacks)}")

    def _end(self, pause: float, step: int | None) -> None:
        """Exit without saving: no exception reaches a hung thread, and the step is half done."""
        try:
            _fuse.set(self, time.monotonic() + _LAST_WORDS, self._output.fileno())
            reason = f"hung: no step has ended for {duration(pause)}"
            self._write_stacks(reason)
            self._record(ending="failed", cause=Cause.HANG, reason=reason, last_step=step)
            notice(f"{reason} (runmgr.hang_timeout). The stacks are in {self._output}.")
        finally:
            os._exit(1)
