"""When to save and when to stop: reasons gather here, and are answered at the next place."""

import os
import time
from collections.abc import Callable

from runmgr.attempt.keeper import Keeper
from runmgr.attempt.signals import Signals
from runmgr.errors import Stopped
from runmgr.messages import notice
from runmgr.store.claim import Claim

# What the ranks vote on.
SAVE, WAIT, SIGNAL, INTERRUPT, REQUEST, FINISH, EXHAUSTED, FAILED = (1 << bit for bit in range(8))
STOP = SIGNAL | INTERRUPT | REQUEST
# Where they do.
BEFORE_FETCH, BEFORE_STEP, EPOCH_END, LOOP_END, OUTSIDE, EXIT = range(6)

_TICK_SECONDS = 0.2


class Pacer:
    def __init__(self, keeper: Keeper, claim: Claim | None, signals: Signals) -> None:
        self.due = 0
        self.is_dirty = False  # Whether there has been training since the last checkpoint.
        self.stop_reason: str | None = None
        self.on_tick: Callable[[], None] = lambda: None
        self._keeper = keeper
        self._claim = claim
        self._signals = signals
        self._last_save = time.monotonic()
        self._next_tick = 0.0

    def _own_flags(self) -> int:
        keeper, signals = self._keeper, self._signals
        if self._claim:
            now, period = time.monotonic(), keeper.settings.save_every.seconds
            is_time = period and self.is_dirty and now - self._last_save >= period
            if is_time and not keeper.saver.is_busy:
                self.due |= SAVE
            if now >= self._next_tick:
                self._next_tick = now + _TICK_SECONDS
                self.due |= REQUEST if self._is_asked_to_stop(self._claim) else 0
                self.on_tick()
        return (
            self.due
            | (SAVE if keeper.saver.must_retake else 0)
            | (SIGNAL if signals.received else 0)
            | (INTERRUPT if signals.interrupted else 0)
            | (FAILED if keeper.saver.error or keeper.logbook.error else 0)
        )

    @staticmethod
    def _is_asked_to_stop(claim: Claim) -> bool:
        # The request names its addressee, so one left behind cannot stop a later attempt.
        return os.path.exists(claim.folder.stop_request(claim.lease.token))

    def vote(self, place: int, flags: int = 0) -> int:
        keeper = self._keeper
        flags = keeper.ranks.agree(keeper.position.step * 8 + place, flags | self._own_flags())
        if flags & FAILED:
            keeper.saver.wait()
            keeper.ranks.first(keeper.logbook.flush)
        if flags & FINISH and not keeper.position.finished:
            keeper.position.finished = self.is_dirty = True
        self.due = flags & (SAVE | WAIT | STOP)
        return flags

    def answer(self, flags: int, metrics: bool = True) -> None:
        """One checkpoint serves every reason that is due."""
        if flags & STOP:
            self._keeper.saver.wait()
            flags |= SAVE if self.is_dirty or self._keeper.saver.must_retake else 0
        if flags & SAVE:
            self._keeper.save(metrics, wait=bool(flags & (WAIT | STOP)))
            self.due &= STOP
            self.is_dirty = False
            self._last_save = time.monotonic()
        if flags & STOP:
            raise self._stop(flags)

    def _stop(self, flags: int) -> BaseException:
        received = self._signals.received
        self.stop_reason = (
            "Ctrl-C"
            if flags & INTERRUPT
            else "runmgr stop"
            if flags & REQUEST
            else f"signal {received.name if received else 'to another rank'}"
        )
        if self._claim:
            step = self._keeper.position.step
            notice(f"stopped at step {step} ({self.stop_reason}); the same command carries on")
        return KeyboardInterrupt() if flags & INTERRUPT else Stopped()
