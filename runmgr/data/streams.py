"""Data that can only be iterated: opening it as its pass began, as often as need be."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from types import GeneratorType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from runmgr.data import sources
from runmgr.data.older import Seeds
from runmgr.data.pass_epochs import PassEpochs
from runmgr.data.passes import Pass, Plan
from runmgr.data.read_ahead import ReadAhead
from runmgr.data.sources import END, batch_size_of
from runmgr.objects import generators, iterators, parts
from runmgr.objects.loaders import components, draws, taps
from runmgr.objects.loaders.batches import Digest, digest
from runmgr.objects.loaders.draws import Draws
from runmgr.tracked.fed import Fed
from runmgr.usercode import is_users_file


def _is_data(value: Any) -> bool:
    return parts.is_constant(value) or type(value) in (list, tuple, np.ndarray, torch.Tensor)


class Stream:
    """The iterator over the data in one pass. A batch that is read again gets the same numbers."""

    def __init__(
        self,
        data: Any,
        current: Pass,
        plan: Plan,
        epochs: PassEpochs,
        seeds: Seeds | None,
        fed: Fed,
    ) -> None:
        """`seeds`: for a pass that an earlier release began."""
        self.data = data
        self.workers = current.workers
        self.count = 0  # The number of the next batch.
        # After a change of batch size it yields uncollated lists of samples, in the old size.
        size = batch_size_of(data)
        self.is_raw = bool(size and plan.batch_size and (size != plan.batch_size or plan.place))
        self.is_inert = sources.is_inert(data)
        self.fetching: Callable[[int], AbstractContextManager[Any]] = nullcontext
        self.draws = seeds or Draws(sources.own_generators(data), plan.draws)
        self.repeats_draws = not plan.has_thread  # Those noted may be the thread's.
        self._ahead = ReadAhead(fed)
        self._seeds = seeds
        self._pass = current
        self._plan = plan
        self._epochs = epochs
        self._batches: Iterator[Any] = iter(())
        self._is_untouched = plan.draws is None and not seeds

    def _settings(self) -> dict[str, Any]:
        data, workers, settings = self.data, self._pass.workers, dict[str, Any]()
        # By type, as a wrapper may only pose as a DataLoader.
        if not issubclass(type(data), DataLoader):
            return settings
        # A stream's order depends on the number of workers, so that stays fixed within a pass.
        if data.num_workers != workers or self.is_raw or self._seeds:
            settings["num_workers"], settings["persistent_workers"] = workers, False
            settings["prefetch_factor"] = (data.prefetch_factor or 2) if workers else None
        if self.is_raw:
            settings["batch_sampler"], settings["collate_fn"] = copy.copy(data.batch_sampler), list
            settings["batch_sampler"].batch_size = self._plan.batch_size
        return settings

    def take_over(self, iterator: Iterator[Any]) -> None:
        self._batches, self._is_untouched = iterator, False

    def open(self, count: int = 0, load: Callable[[], object] = lambda: None) -> None:
        """`load` puts the data at the batch with the number `count`."""
        data, plan, seeds = self.data, self._plan, self._seeds
        self._batches, self.count = iter(()), count
        if not self._is_untouched:
            for loader, memory in zip(sources.loaders_in(data), plan.memories, strict=False):
                if taps.is_plain(loader):
                    taps.start_from(loader, memory)
                taps.watch.placed.add(loader)
            self.draws = seeds or Draws(self.draws.own, self._draws_to_repeat())
            draws.put(plan.random, self.draws.own)

        def begin() -> None:
            self._epochs.give(self._pass, plan)
            if seeds and isinstance(data, DataLoader) and sources.state_holder(data) is None:
                seeds.seed_samplers(self._epochs.settable)
            load()
            with taps.inside_a_stream():
                self._batches = iter(data)

        with taps.changed(data, self._settings()):
            self.draws.call(0, begin)
        self._is_untouched = False
        if count:  # The batches before it are not read, so nothing else moves the generators.
            draws.put(plan.before_upcoming, self.draws.own)

    def _draws_to_repeat(self) -> dict[str, Any] | None:
        """A thread draws its seeds between the first two calls, so those never count."""
        if not (record := self._plan.draws) or not self._plan.has_thread:
            return record
        log = record["log"].items() if self.repeats_draws else ()
        return record | {"log": {number: states for number, states in log if number > 1}}

    def next(self) -> Any:
        self.count += 1
        if self.is_inert:
            return next(self._batches, END)
        with self.fetching(self.count - 1), self._ahead.fetching():
            return self.draws.call(self.count, self._fetch)

    def _fetch(self) -> Any:
        return next(self._batches, END)

    def await_thread(self) -> None:
        """If it has one. Call this before the random state is read or set."""
        self._plan.has_thread |= self._ahead.has_thread
        self._plan.is_restless |= not self._ahead.wait(self.draws.own)

    def next_with_digest(self) -> tuple[Any, Digest | None]:
        if (batch := self.next()) is END:
            return END, None
        return batch, digest(self.data.collate_fn(copy.deepcopy(batch)) if self.is_raw else batch)

    def inside(self) -> dict[str, Digest]:
        """Of the data in the user's generators, on which later batches may depend."""
        fetcher = components.attributes(self._batches).get("_dataset_fetcher")
        running = components.iterators(self._batches, getattr(fetcher, "dataset_iter", None))
        found: dict[str, Digest] = {}
        for each in running:
            if type(each) is GeneratorType and is_users_file(each.gi_code.co_filename):
                held = generators.variables_of(each).items()
                own = {f"`{name}`": value for name, value in held if _is_data(value)}
                loops = [e for e in generators.loops_of(each) if hasattr(e, "__length_hint__")]
                own |= {"a loop's items": list(map(iterators.recipe, loops))}
                found |= {f"{k} in {each.gi_code.co_qualname}": digest(v) for k, v in own.items()}
        return found

    def in_workers(self) -> tuple[int, int]:
        return taps.in_workers(sources.loaders_in(self.data))

    def digests(self, most: int) -> list[Digest]:
        found: list[Digest] = []
        while len(found) < most and (each := self.next_with_digest()[1]) is not None:
            found.append(each)
        return found
