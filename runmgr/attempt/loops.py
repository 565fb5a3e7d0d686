"""`run.epochs`, `run.steps` and `run.save`: the only places where a checkpoint is taken."""

import math
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

from runmgr.attempt import pacer as paces
from runmgr.attempt.keeper import Keeper
from runmgr.attempt.pacer import EXHAUSTED, FINISH, SAVE, STOP, WAIT, Pacer
from runmgr.data import sources
from runmgr.data.passes import Pass
from runmgr.data.readers import Reader, open_reader
from runmgr.data.sources import END
from runmgr.errors import CheckpointError, ConfigError, RunError


class Loops:
    def __init__(self, keeper: Keeper, pacer: Pacer) -> None:
        self._keeper = keeper
        self._pacer = pacer
        # Counted in this attempt, to compare with the checkpoint's position while replaying.
        self.begun = 0
        self._inner = 0
        self._saves = 0
        self._epochs_until: int | None = None  # Set while `epochs` runs.
        self._in_steps = False
        self._inner_ended = False
        self._steps_taken = 0
        self._generators: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self._stepping: Callable[[], Generator[Any, None, None] | None] = lambda: None
        self.total_steps: int | None = None
        # For rehearsals: the most steps in a pass, and a look at each batch before its step.
        self.longest_pass = math.inf
        self.on_step: Callable[[Any], None] | None = None

    @property
    def is_inside(self) -> bool:
        return self._in_steps or self._epochs_until is not None

    def _started(self, generator: Generator[Any, None, None]) -> Generator[Any, None, None]:
        self._generators.add(generator)
        return generator

    def close(self) -> None:
        """End loops that were left by `break` but are still referred to, the inner one first."""
        for generator in [self._stepping(), *self._generators]:
            if generator is not None:
                generator.close()

    def _begin_outer(self, limit: int | None, done: str) -> bool:
        """Whether this loop is to run. `done` is the count in the position that `limit` bounds."""
        keeper = self._keeper
        keeper.begin()
        position = keeper.position
        if position.finished and self.begun >= position.loop:
            return False
        self.begun, self._saves = self.begun + 1, 0
        keeper.tracker.note_added_groups()
        if keeper.is_replaying and self.begun == position.loop:
            is_longer = limit is not None and (
                limit > (position.limit or 0) or bool(keeper.changes)
            )
            if not position.closed or (is_longer and not position.finished):
                position.closed, position.limit, position.saves = False, limit, 0
                return True
            if not position.saves:
                keeper.reenter()
                return False
        if keeper.is_replaying and self.begun <= position.loop:
            if (
                self.begun < position.loop
                and limit is not None
                and limit > getattr(position, done)
                and keeper.changes
            ):
                keeper.warn_once(
                    f"Loop {self.begun} is over and stays so, although its limit is now {limit}."
                )
            keeper.rewind(f"loop {self.begun}")
            return False

        keeper.start_training()
        if position.inner:  # The loop before was left in the middle of an epoch.
            position.end_epoch()
        if position.loop and limit is not None and 0 < limit <= getattr(position, done):
            keeper.warn_once(
                f"This loop has nothing to do: its limit of {limit} counts from the start of the "
                f"run, which is at {done} {getattr(position, done)}."
            )
        position.loop, position.limit, position.closed, position.saves = self.begun, limit, False, 0
        position.current = None
        keeper.streams.clear(position)
        return True

    def _end_outer(self, flags: int) -> None:
        self._keeper.reenter()
        self._keeper.position.closed = True
        self._keeper.mark(f"loop {self.begun}")
        self._pacer.answer(flags | (SAVE if self._pacer.is_dirty else 0))

    def epochs(self, n: int) -> Iterator[int]:
        return self._started(self._epochs(n))

    def _epochs(self, n: int) -> Generator[int, None, None]:
        keeper, pacer = self._keeper, self._pacer
        if self.is_inside:
            raise RunError("run.epochs cannot be inside run.epochs or run.steps.")
        if not self._begin_outer(n, "epoch"):
            return
        position = keeper.position
        self._epochs_until = n
        try:
            if not position.inner:
                keeper.reenter()
            flags = 0 if position.epoch < n else pacer.vote(paces.LOOP_END)
            while position.epoch < n and not position.finished:
                (keeper.rewind if keeper.is_replaying else keeper.mark)("epoch")
                self._inner, self._inner_ended = 0, False
                try:
                    yield position.epoch
                except GeneratorExit:
                    if self._inner_ended and not keeper.is_replaying:
                        position.end_epoch()
                        pacer.is_dirty = True
                    raise
                if stepping := self._stepping():
                    stepping.close()
                if keeper.is_replaying:
                    raise self.missed_place()
                position.end_epoch()
                pacer.is_dirty = True
                flags = pacer.vote(paces.EPOCH_END)
                if position.epoch < n and not position.finished:
                    pacer.answer(flags)
            self._end_outer(flags)
        finally:
            self._epochs_until = None

    def missed_place(self) -> CheckpointError:
        position = self._keeper.position
        where = f"loop {position.loop}" + (
            f", run.steps number {position.inner} of its epoch" if position.inner else ""
        )
        return CheckpointError(
            f"{self._keeper.folder} was saved in {where}, which the code did not come to. "
            "It must run the same loops as before; to end them early, use run.finish()."
        )

    def steps(self, data: Any, until: int | None, accumulate: int | None) -> Iterator[Any]:
        if data is None and accumulate is not None:
            raise ConfigError("run.steps: accumulate groups batches, so it needs data.")
        generator = self._started(self._steps(data, until, accumulate))
        if not self._in_steps:
            self._stepping = weakref.ref(generator)
        return generator

    def _steps(
        self, data: Any, until: int | None, accumulate: int | None
    ) -> Generator[Any, None, None]:
        keeper = self._keeper
        if self._in_steps:
            raise RunError("run.steps cannot be nested. Iterate over validation data directly.")
        is_outer = self._epochs_until is None
        runs = self._begin_outer(until, "step") if is_outer else self._begin_inner()
        position, slot = keeper.position, 0 if is_outer else self._inner
        state = self._attach(slot, data) if self.begun == position.loop else END
        if not runs:
            if state is not END:
                keeper.streams.holders[slot].load_state_dict(state)
            return
        self._in_steps, self._inner_ended = True, False
        try:
            while not position.finished and (until is None or position.step < until):
                current = keeper.open_pass(data)
                self._estimate_total(data, current, until, accumulate or 1)
                keeper.streams.began_pass(slot, current.workers)
                reader = open_reader(data, current, keeper.ranks.rank, state)
                state = END
                if not (yield from self._pass(data, reader, current, slot, until, accumulate)):
                    break
                if until is not None and not current.batches:
                    raise RunError(
                        f"The data is empty at step {position.step}, so step {until} cannot be "
                        "reached. An iterator runs out after one pass; give run.steps its source."
                    )
                position.current = None
                position.epoch += is_outer
                if until is None:
                    break
            if state is not END:
                keeper.streams.holders[slot].load_state_dict(state)
            keeper.reenter()
            if is_outer:
                self._end_outer(self._pacer.vote(paces.LOOP_END))
            else:
                keeper.mark(f"inner {slot}")
                self._inner_ended = True
        finally:
            self._in_steps = False

    def _begin_inner(self) -> bool:
        keeper, position = self._keeper, self._keeper.position
        self._inner += 1
        if not keeper.is_replaying:
            position.inner, position.current = self._inner, None
        elif self._inner < position.inner:
            keeper.rewind(f"inner {self._inner}")
            return False
        return True

    def _attach(self, slot: int, data: Any) -> Any:
        keeper = self._keeper
        for name in keeper.tracker.names_of(sources.place_keepers(data)):
            keeper.tracker.forget(name)
        if keeper.ranks.size > 1 and sources.is_unsharded(data):
            keeper.warn_once(
                "Every rank draws the same indices from this DataLoader. Unless each has a "
                "dataset of its own, give it a DistributedSampler."
            )
        return keeper.streams.attach(slot, data, keeper.position)

    def _estimate_total(self, data: Any, current: Pass, until: int | None, accumulate: int) -> None:
        self.total_steps = until
        if until is None and (batches := sources.length(data)):
            position = self._keeper.position
            passes = 1 if self._epochs_until is None else self._epochs_until - position.epoch
            per_pass = -(-batches // accumulate)
            self.total_steps = position.step + passes * per_pass - current.batches // accumulate

    def _pass(
        self,
        data: Any,
        reader: Reader,
        current: Pass,
        slot: int,
        until: int | None,
        accumulate: int | None,
    ) -> Generator[Any, None, bool]:
        """Returns whether the data ran out."""
        keeper, pacer, position = self._keeper, self._pacer, self._keeper.position
        every, size = keeper.settings.save_every.steps, accumulate or 1
        has_state = reader.holder is not None
        while until is None or position.step < until:
            # A stream must fetch to see whether a step follows, and then its state has moved on.
            can_save = not has_state or bool(
                pacer.vote(paces.BEFORE_FETCH) & (SAVE | STOP | FINISH)
            )
            if has_state and can_save:
                keeper.streams.remember(slot)
            is_cut = data is not None and current.batches >= self.longest_pass * size
            has_step = not is_cut and reader.has_step(size)
            flags = pacer.vote(paces.BEFORE_STEP, 0 if has_step else EXHAUSTED)
            if flags & EXHAUSTED:
                keeper.streams.forget(slot)
                if has_step:
                    keeper.warn_once("Another rank ran out of data first; the pass ends for all.")
                return True
            if position.finished:
                return False
            keeper.reenter()
            if flags and can_save:
                pacer.answer(flags)
            if self._steps_taken == 1:
                keeper.saver.prepare(keeper.capture)
            if has_state:
                keeper.streams.forget(slot)

            batches = reader.take(size)
            keeper.before_step()
            batch = position.step + 1 if data is None else batches if accumulate else batches[0]
            if self.on_step:
                self.on_step(batch)
            self._steps_taken += 1
            position.step, position.last_epoch = position.step + 1, position.epoch
            pacer.is_dirty = True
            if every and position.step % every == 0:
                pacer.due |= SAVE
            del batches
            yield batch
            del batch
        return False

    def finish(self) -> None:
        if not self._keeper.is_replaying:
            self._pacer.due |= FINISH

    def save(self, metrics: dict[str, Any], wait: bool) -> None:
        keeper, pacer = self._keeper, self._pacer
        flags = SAVE | (WAIT if wait else 0)
        if self.is_inside:
            keeper.logbook.log(keeper.position.step, metrics)
            if not keeper.is_replaying:
                pacer.due |= flags
                keeper.awaits_metrics_save |= bool(metrics)
            return

        keeper.begin()
        position = keeper.position
        self._saves += 1
        if keeper.is_replaying:
            if self.begun or self._saves <= position.opening_saves:
                if position.closed and (self.begun, self._saves) == (position.loop, position.saves):
                    keeper.reenter()
                return
            # A save that the checkpoint's code never made, as from a notebook.
            keeper.open_logs(keep_additions=True)
        elif self.begun:
            position.closed, position.saves = True, self._saves
        else:
            if self._saves == 1 and keeper.repeats_opening_save(metrics):
                return
            position.opening_saves = self._saves
            keeper.open_logs()
        keeper.logbook.log(position.step, metrics)
        pacer.answer(pacer.vote(paces.OUTSIDE, flags))
