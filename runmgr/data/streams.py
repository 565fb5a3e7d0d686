"""Data that can only be iterated: opening it under the seeds of a pass, as often as need be."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.utils.data import DataLoader

from runmgr.data.digests import Digest, digest
from runmgr.data.passes import Pass, Plan
from runmgr.data.seeding import Seeding
from runmgr.data.sources import END, batch_size_of
from runmgr.objects import rng


@contextmanager
def _changed(loader: Any, settings: dict[str, Any]) -> Iterator[None]:
    held = vars(loader) if settings else {}
    before = {name: held[name] for name in settings}
    held.update(settings)
    try:
        yield
    finally:
        held.update(before)


class Stream:
    """The iterator over the data in one pass. Each batch is fetched under a seed of its own."""

    def __init__(
        self, data: Any, current: Pass, plan: Plan, seeding: Seeding, rank: int, has_state: bool
    ) -> None:
        self.data = data
        self.has_workers = current.workers > 0
        self.count = 0  # The number of the next batch.
        self.has_drawn = False  # Whether it was seen to draw from the global generators.
        # After a change of batch size it yields uncollated lists of samples, in the old size.
        size = batch_size_of(data)
        self.is_raw = bool(size and plan.batch_size and (size != plan.batch_size or plan.place))
        self.fetching: Callable[[int], AbstractContextManager[Any]] = nullcontext
        self._pass = current
        self._plan = plan
        self._seeding = seeding
        self._seed = current.seed, current.number, rank
        self._has_state = has_state
        self._batches: Iterator[Any] = iter(())

    def _settings(self) -> dict[str, Any]:
        data, workers, settings = self.data, self._pass.workers, dict[str, Any]()
        # By type, as a wrapper may only pose as a DataLoader.
        if not issubclass(type(data), DataLoader):
            return settings
        # A stream's order depends on the number of workers, so that stays fixed within a pass.
        # Persistent workers would carry random state between passes, which we cannot store.
        if data.num_workers != workers or not self._has_state or self.is_raw:
            settings["num_workers"], settings["persistent_workers"] = workers, False
            settings["prefetch_factor"] = (data.prefetch_factor or 2) if workers else None
        if self.is_raw:
            settings["batch_sampler"], settings["collate_fn"] = copy.copy(data.batch_sampler), list
            settings["batch_sampler"].batch_size = self._plan.batch_size
        return settings

    def apart(self, *parts: int | str) -> rng.Apart:
        return rng.Apart(rng.derive(*self._seed, *parts))

    def open(self, count: int = 0, load: Callable[[], object] = lambda: None) -> None:
        """`load` puts the data at the batch with the number `count`."""
        data = self.data
        self._batches, self.count = iter(()), count
        with _changed(data, self._settings()):
            if isinstance(data, DataLoader) and data.generator is not None:
                data.generator.manual_seed(rng.derive(*self._seed, "loader"))
            with self.apart("begin"):
                self._seeding.set_users_epochs(self._plan)
                if not self._has_state and isinstance(data, DataLoader):
                    self._seeding.seed_samplers(self._pass, self._plan)
                load()
                # A loader always draws a seed for its workers.
                with self._noting_draws(not isinstance(data, DataLoader)):
                    self._batches = iter(data)

    @contextmanager
    def _noting_draws(self, is_wanted: bool) -> Iterator[None]:
        before = is_wanted and rng.capture(torch.device("cpu"), alone=False)
        yield
        if before and not rng.is_same(before, rng.capture(torch.device("cpu"), alone=False)):
            self.has_drawn = True

    def next(self) -> Any:
        with self.apart(self.count), self.fetching(self.count):
            self.count += 1
            return next(self._batches, END)

    def next_with_digest(self) -> tuple[Any, Digest | None]:
        with self.apart(self.count), self.fetching(self.count), self._noting_draws(True):
            self.count += 1
            if (batch := next(self._batches, END)) is END:
                return END, None
            whole = self.data.collate_fn(copy.deepcopy(batch)) if self.is_raw else batch
            return batch, digest(whole)

    def digests(self, most: int) -> list[Digest]:
        found: list[Digest] = []
        while len(found) < most and (each := self.next_with_digest()[1]) is not None:
            found.append(each)
        return found
