"""When to save and when to stop: reasons gather here, and are answered at the next place."""

import enum
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from runmgr import pulse
from runmgr.attempt.keeper import Keeper
from runmgr.attempt.pacing import Pacer
from runmgr.attempt.saver import Saver
from runmgr.attempt.signals import Signals
from runmgr.config.settings import Interval
from runmgr.errors import Stopped
from runmgr.logs.logbook import Logbook
from runmgr.ranks.group import Ranks
from runmgr.ranks.lead import Role
from runmgr.resume.checks import Checks
from runmgr.resume.replay import Replay
from runmgr.store.manifest import Occasion
from runmgr.store.record import Cause, Ending
from runmgr.tensors import cuda_graphs
from runmgr.tracked.capture import Capture

_TICK_SECONDS = 0.2
_PATIENCE = 10.0  # Seconds that a save waits for an update. Slurm kills a job 30 after its signal.
_SPOILT = (
    " from the last checkpoint. This step is not saved, since the signal has also ended a program "
    "that it was waiting for"
)


class Due(enum.IntFlag):
    """What the ranks vote on."""

    ASKED = enum.auto()  # A save, by the code.
    COUNTED = enum.auto()  # A save, by the number of steps.
    TIMED = enum.auto()  # A save, by the clock, or again after one was dropped.
    WAIT = enum.auto()
    SIGNAL = enum.auto()
    INTERRUPT = enum.auto()
    REQUEST = enum.auto()
    FINISH = enum.auto()
    EXHAUSTED = enum.auto()  # A rank's data has run out.
    AHEAD = enum.auto()  # A rank has fetched a batch that no checkpoint can go back before.
    FAILED = enum.auto()  # A rank's background thread has an error to raise.
    FINDING = enum.auto()  # A rank has found that the resume is not exact.
    DOUBT = enum.auto()  # A rank holds something that only its epoch's code could make again.
    NOW = enum.auto()  # A rank sees no use in waiting for an update.
    SPOILT = enum.auto()  # The signal has ended a program that a rank's step was waiting for.
    SAVE = ASKED | COUNTED | TIMED
    STOP = SIGNAL | INTERRUPT | REQUEST


NOTHING = Due(0)


class Place(enum.IntEnum):
    """Where they vote."""

    BEFORE_FETCH = 0
    BEFORE_STEP = 1
    EPOCH_END = 2
    LOOP_END = 3
    OUTSIDE = 4
    EXIT = 5


class _Open(threading.local):
    """The boundaries of the runs that this thread is inside, the outermost first."""

    def __init__(self) -> None:
        self.boundaries: list[Boundary] = []


_open = _Open()


class Boundary:
    """The decision, at each place between steps, to save, to stop or to go on."""

    def __init__(
        self,
        every: Interval | None,
        ranks: Ranks,
        role: Role,
        signals: Signals,
        replay: Replay,
        keeper: Keeper,
        saver: Saver,
        logbook: Logbook,
        checks: Checks,
    ) -> None:
        self.is_dirty = False  # Whether there has been training since the last checkpoint.
        self.stop: Ending | None = None  # Set once a stop has been raised.
        self.own_reason: str | None = None  # If the code has asked for a stop.
        self.is_in_loop: Callable[[], bool] = lambda: False
        self.on_tick: Callable[[], None] = lambda: None
        self._every = every or Interval()
        self._pacer = None if every else Pacer(time.monotonic())
        self._ranks = ranks
        self._role = role
        self._signals = signals
        self._replay = replay
        self._keeper = keeper
        self._saver = saver
        self._logbook = logbook
        self._checks = checks
        self._due = NOTHING
        self._occasion = Occasion.CODE  # Of the last save.
        self._has_saved_for_stop = False
        self._last_save = time.monotonic()
        self._next_tick = 0.0
        self._deaths: set[int] = set()  # The signals that have ended helpers, since the last vote.
        self._deadline = math.inf  # While a save waits for an update.

    @contextmanager
    def opened(self) -> Iterator[None]:
        boundaries = _open.boundaries
        boundaries.append(self)
        try:
            yield
        finally:
            boundaries.remove(self)

    def ask(self, due: Due) -> None:
        self._due |= due

    def is_asked(self, due: Due) -> bool:
        return bool(self._due & due)

    def on_death(self, number: int) -> None:
        if self.is_in_loop():
            self._deaths.add(number)

    def step_begins(self) -> None:
        self.is_dirty = True
        if self._pacer:
            self._pacer.step()
        if self._every.steps and self._replay.position.step % self._every.steps == 0:
            self._due |= Due.COUNTED

    def _own_vote(self) -> Due:
        now, saver, signals = pulse.beat(), self._saver, self._signals
        if now >= self._next_tick:
            self._next_tick = now + _TICK_SECONDS
            self.on_tick()
            if self.is_dirty:
                self._role.mark_progress(self._replay.position.step)
            if self._role.is_asked_to_stop():
                self._due |= Due.REQUEST
        due = self._due
        # Only rank 0 looks at the clock, as only its writer knows when a save is complete.
        is_time = self._every.seconds and now - self._last_save >= self._every.seconds
        if self._pacer:
            until = max(saver.busy_until, self._role.uploading_until())
            is_time = self._pacer.is_due(now, until == math.inf, until)
        if saver.must_retake or (
            is_time and self.is_dirty and not (self._ranks.rank or saver.is_busy)
        ):
            due |= Due.TIMED
        if signals.received:
            due |= Due.SIGNAL
        if signals.interrupted:
            due |= Due.INTERRUPT
        if self._deaths:
            deaths, self._deaths = self._deaths, set()
            if signals.received in deaths or (signals.interrupted and signal.SIGINT in deaths):
                due |= Due.SPOILT
        if saver.error or self._logbook.error:
            due |= Due.FAILED
        if self._checks.has_findings():
            due |= Due.FINDING
        if due and (now >= self._deadline or not self._keeper.awaits_update):
            due |= Due.NOW
        return due

    def vote(self, place: Place, own: Due = NOTHING) -> Due:
        """What any rank has due. All ranks must come to the same place."""
        cuda_graphs.end_capture()
        position, due = self._replay.position, self._own_vote()
        if place is Place.EPOCH_END:
            self._role.mark_progress(position.step, position.epoch)
            due |= Due.DOUBT if self._keeper.has_doubts else NOTHING
        votes = self._ranks.agree(position.step * 8 + place, due | own if own else due)
        if not votes:
            return NOTHING
        due = Due(votes)
        if due & Due.FAILED:
            self._saver.wait()
            self._ranks.first(self._logbook.flush)
        if due & Due.FINDING:
            self._checks.findings.share()
        if due & Due.DOUBT:
            self._keeper.settle_doubts()
        if due & Due.FINISH and not position.is_finished:
            self._replay.finish()
            self.is_dirty = True
        self._due = due & (Due.SAVE | Due.WAIT | Due.STOP)
        for other in _open.boundaries:  # A stop is meant for the process.
            other.ask(due & Due.STOP)
        if due & Due.SPOILT:
            self._stop(_SPOILT)
        return due

    def save_if(self, due: Due, metrics: bool = True, ready: Capture | None = None) -> None:
        """One checkpoint serves every reason that is due."""
        is_stopping = bool(due & Due.STOP) and not self._has_saved_for_stop
        if is_stopping:
            self._saver.wait()
            self._has_saved_for_stop = True
        if due & Due.SAVE or (is_stopping and (self.is_dirty or self._saver.must_retake)):
            if not self._saver.must_retake or due & (Due.ASKED | Due.COUNTED):
                counted = Occasion.COUNT if due & Due.COUNTED else Occasion.CHANCE
                self._occasion = Occasion.CODE if due & Due.ASKED else counted
            pacer, now = self._pacer, time.monotonic()
            is_timed = self._occasion is Occasion.CHANCE and not due & Due.STOP
            self._saver.is_interim = bool(pacer and is_timed and pacer.is_interim(now))
            if pacer:
                pacer.begin(now, self._saver.is_interim)
            self._role.mark_progress(self._replay.position.step, is_final=True)
            self._keeper.save(metrics, bool(due & (Due.WAIT | Due.STOP)), self._occasion, ready)
            if pacer:
                pacer.go_on(time.monotonic())
            self._due &= Due.STOP
            self.is_dirty = False
            self._last_save, self._deadline = time.monotonic(), math.inf

    def answer_between_steps(self, due: Due) -> None:
        """No checkpoint can hold a graph that spans steps. So wait for the update that uses it."""
        if due & (Due.ASKED | Due.NOW) or not (self.is_dirty and due & (Due.SAVE | Due.STOP)):
            self.answer(due)
        elif self._deadline == math.inf:
            if capture := self._keeper.capture_without_graph():
                self.answer(due, capture)
            else:
                self._deadline = time.monotonic() + _PATIENCE

    def answer(self, due: Due, ready: Capture | None = None) -> None:
        """Save if that is due, and then stop if that is."""
        self.save_if(due, ready=ready)
        if due & Due.STOP and self.may_stop():
            self._stop()

    def _stop(self, more: str = "") -> None:
        self.stop, step = self.why_stopping(), self._replay.position.step
        self._role.say(
            f"stopped at step {step} ({self.stop.reason}); the same command carries on{more}"
        )
        self.raise_if_stopped()

    def may_stop(self) -> bool:
        """False while another open run is in mid-step. That one saves first, then stops both."""
        return not any(
            other.is_in_loop() and other.is_dirty and not other._has_saved_for_stop
            for other in _open.boundaries
            if other is not self
        )

    def why_stopping(self) -> Ending:
        if self._due & Due.INTERRUPT:
            return Ending("stopped", Cause.INTERRUPT, "Ctrl-C")
        if self._due & Due.REQUEST:
            return Ending("stopped", Cause.REQUEST, "runmgr stop")
        if self.own_reason and not self._signals.received:
            return Ending("stopped", Cause.SIGNAL, self.own_reason)
        name = self._signals.received.name if self._signals.received else "to another rank"
        return Ending("stopped", Cause.SIGNAL, f"signal {name}")

    def raise_if_stopped(self) -> None:
        if self.stop:
            raise stop_for(self.stop)


def stop_for(ending: Ending) -> BaseException:
    return KeyboardInterrupt() if ending.cause is Cause.INTERRUPT else Stopped()
