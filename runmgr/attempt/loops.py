"""`run.epochs`, `run.steps` and `run.save`: the only places where a checkpoint is taken."""

import math
import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from runmgr import compat
from runmgr.attempt.boundary import NOTHING, Boundary, Due, Place
from runmgr.attempt.iteration import Exit, Loop, SizedLoop, how_it_is_left
from runmgr.attempt.keeper import Keeper
from runmgr.data import read_ahead, sources
from runmgr.data.feeds import Feed
from runmgr.data.opening import Opening
from runmgr.data.passes import Pass
from runmgr.data.readers import Reader
from runmgr.errors import ConfigError, RunError
from runmgr.ranks.lead import Role
from runmgr.resume.checks import Checks
from runmgr.resume.replay import Replay
from runmgr.resume.wrappers import is_plain_for

ENDLESS = 2**40  # A limit for a loop that has none.


@dataclass
class _Call:
    """One call of `run.epochs` or `run.steps`, as the loops know it."""

    items: Callable[[], Generator[Any, None, None] | None] = lambda: None  # A weak reference.
    slot: int = 0  # Its number within the epoch; 0 for an outermost loop.
    paused: Exit | None = None  # Set while no `for` is taking items from it.
    has_paused: bool = False
    is_plain: bool = False  # Whether that `for` has it directly, with no wrapper.
    has_yielded: bool = False


class Loops:
    """The generators behind the user's loops. They drive the replay and the boundary."""

    def __init__(
        self,
        role: Role,
        replay: Replay,
        boundary: Boundary,
        keeper: Keeper,
        checks: Checks,
        on_step: Callable[[Any], None],
        longest_pass: float,
    ) -> None:
        self.exit: Exit | None = None  # Of the last outermost loop that ran.
        self.until: int | None = None  # Its limit, if it was one of steps.
        self.total_steps: int | None = None
        self.longest_pass = longest_pass  # In steps.
        self.is_adopted = False  # Whether they are those of a script that knows nothing of us.
        self._role = role
        self._replay = replay
        self._boundary = boundary
        self._keeper = keeper
        self._wrappers, self._copies = checks.wrappers, checks.copies
        self._on_step = on_step
        self._epochs: _Call | None = None  # The loops that are running.
        self._steps: _Call | None = None
        self._last_epoch = 0
        self._has_inner_ended = False
        self._outer_exception = sys.exception()  # The run may be entered from an `except` block.

    @property
    def is_inside(self) -> bool:
        return bool(self._steps or self._epochs)

    def close(self) -> None:
        """End the loops that were left but are still referred to, the inner one first."""
        _close(self._steps)
        _close(self._epochs)

    def _close_paused(self) -> None:
        if self._epochs and self._epochs.paused:
            self.close()
        elif self._steps and self._steps.paused:
            _close(self._steps)

    def _loop(
        self, call: _Call, items: Generator[Any, None, None], length: int | None
    ) -> Loop[Any]:
        def on_iter() -> None:
            call.is_plain = is_plain_for(self.is_adopted)

        def pause() -> None:
            if call is self._steps or call is self._epochs:
                call.paused = Exit.BREAK if call.slot else how_it_is_left()
                with _unless_the_device_has_failed():
                    self._replay.pause_loop(call.slot)
                    if call.paused is Exit.BREAK and not call.has_paused:
                        self._keeper.note_results(call.slot)
                call.has_paused = True

        call.items, parts = weakref.ref(items), (items, on_iter, pause)
        return Loop(*parts) if length is None else SizedLoop(*parts, length)

    def _before_yield(self, call: _Call, name: str) -> None:
        if not call.has_yielded or call is self._epochs:
            self._wrappers.before_item(name, call.is_plain, not call.has_yielded)
        if not call.has_yielded and call is self._steps:
            self._copies.before_steps()
        self._wrappers.driver = None

    def _after_yield(self, call: _Call) -> None:
        self._wrappers.driver = "steps" if call is self._steps else "epochs"
        is_first, call.has_yielded = not call.has_yielded, True
        if is_first and call is self._steps:
            self._wrappers.asked_again()
        if call.paused:
            call.paused = None
            self._replay.take_up_loop(call.slot)

    @contextmanager
    def _running(self, call: _Call) -> Iterator[None]:
        """Note how a loop ends."""
        how = Exit.EXCEPTION
        self._replay.begin_running(call.slot)
        self._keeper.note_results(call.slot, is_end=False)
        try:
            yield
            how = Exit.END
        except GeneratorExit:
            how = call.paused or (Exit.BREAK if call.slot else how_it_is_left())
            with _unless_the_device_has_failed():
                self._replay.leave_loop(call.slot)
            raise
        finally:
            self._wrappers.driver = None
            self.exit = self.exit if call.slot else how
            if call is self._steps:
                self._steps = None
            else:
                self._epochs = None

    def _end_outermost(self, due: Due) -> None:
        self._wrappers.ended("steps" if self._steps else "epochs", is_outermost=True)
        self._replay.end_loop()
        self._boundary.answer(due | Due.ASKED if self._boundary.is_dirty else due)

    def epochs(self, n: int) -> Loop[int]:
        return self._loop(call := _Call(), self._run_epochs(call, n), n)

    def _run_epochs(self, call: _Call, n: int) -> Generator[int, None, None]:
        replay, boundary, position = self._replay, self._boundary, self._replay.position
        boundary.raise_if_stopped()
        self._close_paused()
        if self.is_inside:
            raise RunError("run.epochs cannot be inside run.epochs or run.steps.")
        n = replay.limit_of(n, "epoch", is_inner=False) or 0
        self._wrappers.driver = "epochs"
        if not replay.enter_loop(n, "epoch"):
            self._wrappers.driver = None
            return
        self._epochs, self._last_epoch, self.until = call, n, None
        with self._running(call):
            due = NOTHING if position.epoch < n else boundary.vote(Place.LOOP_END)
            while position.epoch < n and not position.is_finished:
                replay.begin_epoch()
                self._has_inner_ended = False
                self._before_yield(call, "epochs")
                try:
                    yield position.epoch
                except GeneratorExit:
                    if self._has_inner_ended and not replay.is_replaying:
                        self._end_epoch()
                    raise
                _close(self._steps)
                boundary.raise_if_stopped()
                self._end_epoch()
                self._after_yield(call)
                due = boundary.vote(Place.EPOCH_END)
                if position.epoch < n and not position.is_finished:
                    boundary.answer_between_steps(due)
            self._end_outermost(due)

    def _end_epoch(self) -> None:
        self._replay.end_epoch()
        self._wrappers.ended("steps", is_outermost=False)
        self._boundary.is_dirty = True

    def steps(self, data: Any, until: int | None, accumulate: int | None) -> Loop[Any]:
        if data is None and accumulate is not None:
            raise ConfigError("run.steps: accumulate groups batches, so it needs data.")
        call, length = _Call(), until if until is not None else _steps_per_pass(data, accumulate)
        return self._loop(call, self._run_steps(call, data, until, accumulate), length)

    def _run_steps(
        self, call: _Call, data: Any, until: int | None, accumulate: int | None
    ) -> Generator[Any, None, None]:
        replay, position = self._replay, self._replay.position
        opened, data = (data, data.data) if type(data) is Opening else (None, data)
        self._boundary.raise_if_stopped()
        read_ahead.wait_if_begun(data)
        self._close_paused()
        if self._steps:
            raise RunError("run.steps cannot be nested. Iterate over validation data directly.")
        until = replay.limit_of(until, "step", is_inner=bool(self._epochs))
        runs = replay.enter_inner(data) if self._epochs else replay.enter_loop(until, "step", data)
        call.slot, data = replay.inner, replay.data_as_before(data) if runs else data
        feed = replay.open_feed(call.slot, data)
        if feed is None or not runs:
            if feed:
                feed.settle()
            return
        self._steps, self._has_inner_ended, self._wrappers.driver = call, False, "steps"
        self.until = None if call.slot else until
        accumulate = replay.accumulate_as_before(accumulate)
        with self._running(call):
            while not position.is_finished and (until is None or position.step < until):
                current, opening = replay.open_pass(data, opened)
                opened = None
                self._estimate_total(data, current, until, accumulate)
                if not (yield from self._run_pass(call, feed, current, opening, until, accumulate)):
                    break
                if until is not None and not current.batches:
                    raise RunError(
                        f"The data is empty at step {position.step}, so step {until} cannot be "
                        "reached. An iterator or generator runs out after one pass. Give run.steps "
                        "something that it can iterate again, such as a DataLoader or a list."
                    )
                replay.end_pass(is_epoch=not call.slot)
                if until is None:
                    break
            feed.settle()
            if call.slot:
                replay.end_inner()
                self._has_inner_ended = True
            else:
                self._end_outermost(self._boundary.vote(Place.LOOP_END))

    def _estimate_total(
        self, data: Any, current: Pass, until: int | None, accumulate: int | None
    ) -> None:
        self.total_steps = until if (until or 0) < ENDLESS else None
        if until is None and (per_pass := _steps_per_pass(data, accumulate)):
            position = self._replay.position
            passes = self._last_epoch - position.epoch if self._epochs else 1
            done = current.batches // (accumulate or 1)
            self.total_steps = (
                position.step + passes * per_pass - done if self._last_epoch < ENDLESS else None
            )

    def _run_pass(
        self,
        call: _Call,
        feed: Feed,
        current: Pass,
        opening: Opening | None,
        until: int | None,
        accumulate: int | None,
    ) -> Generator[Any, None, bool]:
        """Returns whether the data ran out."""
        reader, has_run_out = feed.read(current, opening), False
        if opening:
            opening.iterator = None
        try:
            has_run_out = yield from self._run_batches(
                call, feed, reader, current, until, accumulate
            )
            return has_run_out
        finally:
            feed.forget() if has_run_out else feed.leave(reader)

    def _run_batches(
        self,
        call: _Call,
        feed: Feed,
        reader: Reader,
        current: Pass,
        until: int | None,
        accumulate: int | None,
    ) -> Generator[Any, None, bool]:
        replay, boundary, position = self._replay, self._boundary, self._replay.position
        size = accumulate or 1
        most = math.inf if feed.data is None else self.longest_pass * size
        while until is None or position.step < until:
            # To see whether a step follows, we must fetch a batch, which moves a stream's own state
            # past it. So if a save may be due, that state is noted before the fetch.
            can_save = feed.holder is None or boundary.vote(Place.BEFORE_FETCH)
            if feed.holder is not None and can_save:
                feed.remember()
            has_step = current.batches < most and not reader.is_over and reader.has_step(size)
            own = Due.EXHAUSTED if not has_step else Due.AHEAD if reader.is_ahead else NOTHING
            due = boundary.vote(Place.BEFORE_STEP, own)
            if due and due & Due.EXHAUSTED:
                if has_step:
                    self._role.warn_once(
                        "Another rank ran out of data first, so the pass ends here on every rank."
                    )
                return True
            if position.is_finished:
                return False
            replay.reach_step()
            if due and can_save and not due & Due.AHEAD:
                boundary.answer_between_steps(due)
            self._keeper.before_step()
            feed.forget()

            if not (batches := reader.take(size)):
                return True
            if not position.step:
                feed.check_ranks(reader)
            batch = (
                position.step + 1 if feed.data is None else batches if accumulate else batches[0]
            )
            self._on_step(batch)
            self.count_step()
            del batches
            self._before_yield(call, "steps")
            yield batch
            del batch
            self._after_yield(call)
        return False

    def count_step(self) -> None:
        self._replay.begin_step()
        self._boundary.step_begins()

    def finish(self) -> None:
        if not self._replay.is_replaying:
            self._boundary.ask(Due.FINISH)
            if self.exit is Exit.EXCEPTION and not self.is_inside:
                self.exit = Exit.BREAK  # The exception was the user's way out.

    def save(self, metrics: dict[str, Any], wait: bool) -> None:
        replay, boundary = self._replay, self._boundary
        due = Due.ASKED | Due.WAIT if wait else Due.ASKED
        is_unwinding = sys.exception() not in (None, self._outer_exception)
        is_torn = is_unwinding and replay.loops and not boundary.is_asked(Due.FINISH)
        if self.is_inside or is_torn or boundary.stop:
            # The save is put off until the next place between steps. In a `finally` or an
            # `except`, the state may be that of half a step, and there may be no such place.
            self._keeper.log(metrics)
            if not replay.is_replaying:
                boundary.ask(due)
                if metrics:
                    self._keeper.expect_metrics()
        elif replay.reach_save(metrics, ends_loop=self.exit is not Exit.EXCEPTION):
            self._keeper.log(metrics)
            with self._keeper.saving(is_torn=is_unwinding or self.exit is Exit.EXCEPTION):
                boundary.answer(boundary.vote(Place.OUTSIDE, due))


def _unless_the_device_has_failed() -> suppress:
    """After a device-side assert even reading the random state fails, and nothing can be saved."""
    return suppress(compat.device_error())


def _close(call: _Call | None) -> None:
    if call and (items := call.items()):
        items.close()


def _steps_per_pass(data: Any, accumulate: int | None) -> int | None:
    batches = sources.length(data)
    return None if batches is None else -(-batches // (accumulate or 1))
