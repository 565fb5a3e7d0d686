"""Driving a script's own loops as `run.epochs` and `run.steps`."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset

from runmgr.adopting.rewriting import Site
from runmgr.attempt.attempt import Attempt
from runmgr.attempt.boundary import NOTHING, Due, Place
from runmgr.attempt.loops import ENDLESS
from runmgr.data import sources


def _as_sequence(data: Any) -> Any:
    """Its items by number, if a resume may leave the earlier ones out. Else None."""
    if type(data) is itertools.count and type(start := next(data)) is int:
        return range(start, start + ENDLESS * (step := next(data) - start), step)
    if type(data) in (type({}.keys()), type({}.values()), type({}.items()), dict):
        return list(data)
    return data if type(data) in (range, list, tuple) else None


class Driver:
    """The outermost loop that trains gives epochs, if a loop inside it gives steps."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._position = attempt.position
        self._epochs_at: str | None = None
        self._is_in_steps = self._has_told = False
        stored = attempt.start.records.get("script", {})
        # Of the latest outermost loop: its number, the count at which it began, and its range.
        self.outer: tuple[int, int, tuple[int, int, int] | None] | None = stored.get("outer")
        # A stored run must go on counting the loops that it has counted.
        self.drives_all: bool = stored.get("drives_all", bool(stored))
        self._epoch_updates = False
        attempt.loops.is_adopted = True
        attempt.feeds.sets_epochs = False

    @property
    def is_in_step(self) -> bool:
        return self._is_in_steps

    @property
    def is_in_loop(self) -> bool:
        return self._is_in_steps or self._epochs_at is not None

    def items(self, site: Site, data: Any, has_optimizer: bool) -> Iterator[tuple[int, Any]] | None:
        """Each item with its number, or None to leave the loop alone. A `while` has no `data`."""
        if self._is_within_an_update(site, has_optimizer) and not self.drives_all:
            return None
        if self._epochs_at:
            return self._steps(site, data)
        bare = sources.without_bar(data)
        is_counting = type(bare) in (range, itertools.count) and "." not in repr(bare)
        values = _as_sequence(bare) if site.has_steps or is_counting else None
        bar = None if bare is data else data
        if values is not None or (data is None and site.has_steps):
            return self._counted(site, range(ENDLESS) if data is None else values, bar)
        if site.has_steps and self._repeats_trainings(bare, has_optimizer):
            return self._one_by_one(site, bare, bar)
        return self._steps(site, data)

    def _is_within_an_update(self, site: Site, has_optimizer: bool) -> bool:
        """Such a loop gives a result that a resume could not skip, or a graph that none stores."""
        if self._epochs_at:
            return site.only_gathers and self._epoch_updates
        return site.builds_graph and bool(has_optimizer or self._attempt.replay.loops)

    def _repeats_trainings(self, data: Any, has_optimizer: bool) -> bool:
        """As a loop over folds does. One over batches begins after its optimizer has been made."""
        if (number := self._attempt.replay.loops + 1) == self._position.loop:
            return bool(self.outer and self.outer[0] == number)  # As the checkpoint has it.
        return not (has_optimizer or isinstance(data, DataLoader | Dataset))

    def _one_by_one(self, site: Site, data: Any, bar: Any) -> Iterator[tuple[int, Any]]:
        """Epochs over an iterator. That and its latest item are state, as if in variables."""
        attempt, held = self._attempt, [iter(data)]
        attempt.unnamed.hold({"the outer loop": held})
        for number, _ in self._counted(site, range(ENDLESS), bar):
            if not attempt.replay.is_replaying:
                held[1:] = itertools.islice(held[0], 1)
            if not held[1:]:  # Any loop is saved at its end.
                boundary = attempt.boundary
                due = Due.ASKED if boundary.is_dirty else NOTHING
                boundary.answer(boundary.vote(Place.EPOCH_END, due))
                break
            yield number, held[1]

    def _steps(self, site: Site, data: Any) -> Iterator[tuple[int, Any]]:
        position, self._is_in_steps = self._position, True
        try:
            for item in self._attempt.steps(data, None, None):
                if not self._has_told:
                    self._tell(site.where)
                yield position.current.batches - 1, item  # type: ignore[union-attr]
        finally:
            self._is_in_steps = False

    def _counted(self, site: Site, values: Any, bar: Any) -> Iterator[tuple[int, Any]]:
        attempt, where, is_epochs = self._attempt, site.where, site.has_steps
        base, values = self._place_in_run(values, is_epochs)
        limit = base + len(values) if values else 0
        loop: Iterable[Any] = (
            attempt.epochs(limit) if is_epochs else attempt.steps(None, limit, None)
        )
        self._epochs_at, self._is_in_steps = where if is_epochs else None, not is_epochs
        self._epoch_updates = not site.only_gathers
        try:
            for count in loop:
                number = count - base - (not is_epochs)
                if not (is_epochs or self._has_told):
                    self._tell(where)
                if bar is not None:
                    bar.update(number - bar.n)
                yield number, values[number]
                if is_epochs and not self._position.inner:  # The inner loop is on another path.
                    self._count_as_step(where)
            if bar is not None:
                bar.update(len(values) - bar.n)
        finally:
            self._epochs_at, self._is_in_steps = None, False
            if bar is not None:
                bar.close()

    def _count_as_step(self, where: str) -> None:
        self._attempt.loops.count_step()
        if not self._has_told:
            self._tell(where)

    def _place_in_run(self, values: Any, is_epochs: bool) -> tuple[int, Any]:
        """The run's count as the loop first began, and the values that it had to go through."""
        attempt, position = self._attempt, self._position
        number = attempt.replay.loops + 1
        if number < position.loop:
            return 0, ()  # It has ended in an earlier attempt.
        if not (self.outer and self.outer[0] == number):
            base = position.epoch + bool(position.inner) if is_epochs else position.step
            span = (values.start, values.stop, values.step) if type(values) is range else None
            self.outer = number, base, span
            return base, values
        _, base, span = self.outer
        if span and type(values) is range and values.start != span[0]:
            # The script has taken its start from a checkpoint of its own.
            values = range(span[0], values.stop if attempt.start.changes else span[1], values.step)
        return base, values

    def turn(self, is_taken: bool = True) -> bool:
        """For a `while`: whether to test its condition; or that the condition has ended it."""
        if not is_taken and self._is_in_steps:
            self._attempt.replay.take_back_step()
        # The state is that of the middle of the epoch, at whose start the condition held.
        return not self._attempt.replay.is_replaying

    def _tell(self, steps_at: str) -> None:
        self._has_told, attempt = True, self._attempt
        epochs = f"epochs at {self._epochs_at}, " if self._epochs_at else ""
        names = list(attempt.tracker.objects)
        kept = f"{', '.join(names[:4])} and " if names else ""
        attempt.role.say(
            f"{attempt.role.folder}: {epochs}steps at {steps_at}; keeping {kept}all that changes"
        )
