"""Reading data whose batches lists of indices decide, so that a resume loads no earlier batch."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from runmgr.data import sources
from runmgr.data.opening import Opening
from runmgr.data.passes import Pass, Plan
from runmgr.data.readers import Reader
from runmgr.data.sources import END
from runmgr.objects.loaders import batches, draws, places, taps


class Skipping(Reader):
    """A map-style loader, as it is or inside wrappers that only pass its batches on.

    A checkpoint lies before a batch is loaded, so the state of a dataset is stored as any other.
    """

    def __init__(self, data: Any, current: Pass, plan: Plan, report: Callable[[str], None]) -> None:
        super().__init__(current)
        self._data = data
        self._plan = plan
        self._report = report
        self._members = sources.members(data)
        self.prepared = sources.prepared_in(data)
        self._bound = sources.most_batches(data)
        self._batches: Any = None
        # Those that the wrappers open only when they are first asked have a None until then.
        self._iterators = [None if sources.is_indexed(m) else m for m in self._members]
        self._firsts = [0 if each is None else each._num_yielded for each in self._iterators]
        self._openers: dict[int, list[Callable[[Any], Any]]] = {}
        self._fetched: list[Any] = []
        self._has_ended = False

    def begin(self, opening: Opening) -> "Skipping":
        if opening.iterator is not None:
            self._batches = self._iterators[0] = opening.iterator
            return self
        for index, member in enumerate(self._members):
            if self._iterators[index] is None:
                self._await(index, member, taps.open_anew)
        self._batches = self._opening(iter, self._data)
        return self

    def has_drawn(self) -> bool:
        """Whether a loader that is open, but unread, has sent indices to its workers."""
        opened = [each for each in self._iterators if each is not None]
        return any(each._num_workers and not each._num_yielded for each in opened)

    def begin_again(self, rewind: Callable[[], None]) -> "Skipping":
        """Open those loaders again, without a change to training's random numbers."""
        numbers = draws.snapshot({})
        self.resume(rewind, None)
        draws.put(numbers, {})
        return self

    def resume(self, rewind: Callable[[], None], sampler: Iterable[Any] | None) -> "Skipping":
        """`rewind` puts the samplers as they were. `sampler` stands in for the loader's own."""
        noted = self._plan.places
        if len(noted) != len(self._members):
            self._report("is made of other loaders than before the stop.")
            noted = [None] * len(self._members)
        for index, (member, place) in enumerate(zip(self._members, noted, strict=True)):
            undo = rewind if not index else lambda: None
            open_at = functools.partial(self._open_at, place, undo, sampler)
            if (iterator := self._iterators[index]) is None:
                self._await(index, member, open_at if place else taps.open_anew)
            elif place:
                places.become(iterator, open_at(taps.tap_of(iterator).loader, has_blanks=False))  # type: ignore[union-attr]
                places.give_blanks(iterator, place["in_pass"])
                self._firsts[index] = iterator._num_yielded
        self._batches = self._opening(iter, self._data)
        if self._batches is not self._iterators[0]:
            for _ in range(self._pass.batches):
                self._next()
        if self._plan.held and not batches.is_same(self._plan.held, self._held()):
            self._report(places.OTHER_BATCH)
        return self

    def _open_at(
        self,
        place: Any,
        rewind: Callable[[], None],
        sampler: Iterable[Any] | None,
        loader: Any,
        has_blanks: bool = True,
    ) -> Any:
        iterator = places.open_at(loader, place, rewind, self._report, sampler)
        if has_blanks and loader is not self._data:
            places.give_blanks(iterator, place["in_pass"])
        return iterator

    def _await(self, index: int, loader: Any, open_pass: Callable[[Any], Any]) -> None:
        iterators, reads_ahead = self._iterators, self.prepared is not None

        def opened(loader: Any) -> Any:
            iterators[index] = iterator = open_pass(loader)
            if reads_ahead and not (loader.num_workers or iterator._index_sampler.last):
                iterator._index_sampler.note_each_load()
            return iterator

        self._openers.setdefault(id(loader), []).append(opened)

    def _opening(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """A call in which the wrappers may open their loaders."""
        taps.watch.awaited = self._openers
        try:
            return function(*arguments)
        finally:
            taps.watch.awaited = {}
            self._openers = {key: each for key, each in self._openers.items() if each}

    def _next(self) -> Any:
        if self._has_ended:
            return END
        batch = (
            self._opening(next, self._batches, END) if self._openers else next(self._batches, END)
        )
        self._has_ended = batch is END
        return batch

    def _expects_batch(self) -> bool:
        if self._has_ended or self._pass.batches >= self._bound:
            return False
        if self.prepared is not None:
            return not (self._pass.batches and self.prepared.end_of_dataloader)
        # An index that is drawn early would come before another loader's loading, or before the
        # sampler has its state back.
        if len(self._iterators) > 1 or taps.watch.listeners[-1].is_replaying():
            return True
        return self._iterators[0] is None or places.has_more(self._iterators[0])

    def has_step(self, size: int) -> bool:
        if self._fetched or self._expects_batch():
            return True
        # The data must see its own end. Should a batch come after all, no checkpoint fits here.
        self._fetched = [] if (batch := self._next()) is END else [batch]
        self.is_ahead = bool(self._fetched)
        return self.is_ahead

    def _batches_of_step(self, size: int) -> list[Any]:
        found, self._fetched, self.is_ahead = self._fetched, [], False
        while len(found) < size and not (found and self._is_at_prepared_end()):
            if (batch := self._next()) is END:
                break
            found.append(batch)
        return found

    def _is_at_prepared_end(self) -> bool:
        """Asked once more, Accelerate's loader would end the pass before its last step."""
        return self.prepared is not None and self.prepared.end_of_dataloader

    def _held(self) -> batches.Digest | None:
        """The digest of the batch that Accelerate's loader has loaded ahead."""
        frame = getattr(self._batches, "gi_frame", None)
        is_holding = self.prepared is not None and frame and not self._is_at_prepared_end()
        held = is_holding and frame.f_locals.get("next_batch")  # type: ignore[union-attr]
        return batches.digest(held) if is_holding and self._pass.batches else None

    def note(self, waits: bool) -> None:
        held = int(self.prepared is not None and not self._is_at_prepared_end())
        self._plan.places = [
            None if each is None else places.place_of(each, held, waits) for each in self._iterators
        ]
        for place, first in zip(self._plan.places, self._firsts, strict=True):
            if place:
                place["in_pass"] = place["taken"] - first
        self._plan.held = self._held()

    def first_order(self) -> int | None:
        order = None if (first := self._iterators[0]) is None else first._index_sampler.order
        return order.after(order.count).order if order and order.count else None
