"""Reading a loader whose batches are determined by lists of indices."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import DataLoader, get_worker_info

from runmgr.data.digests import digest, is_same
from runmgr.data.order import Order, Request
from runmgr.data.passes import Pass, Plan
from runmgr.data.readers import Reader
from runmgr.data.sources import batch_size_of
from runmgr.errors import RunError
from runmgr.messages import batches, notice
from runmgr.objects import rng

persistent: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # Our loader, for the user's.


class _Fetcher:
    """A dataset whose items are whole batches, each made under a seed of its own."""

    def __init__(self, loader: Any) -> None:
        self.dataset = loader.dataset
        self._collate = loader.collate_fn
        self._batched = loader.batch_sampler is not None

    def __getitem__(self, request: Request) -> Any:
        seed, indices = request
        with rng.Apart(seed):
            if not self._batched:
                return self._collate(self.dataset[indices])
            if getattr(self.dataset, "__getitems__", None):
                return self._collate(self.dataset.__getitems__(indices))
            return self._collate([self.dataset[index] for index in indices])


class _Requests:
    """The sampler of our own loader. Persistent workers keep it, so its content is swapped."""

    order: Iterator[Request]

    def __iter__(self) -> Iterator[Request]:
        return self.order


def _weakly(order: weakref.ref[Order]) -> Iterator[Request]:
    """An order refers to the user's loader, which our stand-in for it must not keep alive."""
    while request := next(order() or iter(()), None):
        yield request


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(users_init: Callable[[int], None] | None, worker: int) -> None:
    # The user's code expects to find its own dataset here.
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if users_init:
        users_init(worker)


def _stand_in(loader: Any, workers: int, is_persistent: bool) -> Any:
    """A loader like the user's, that fetches what it is told to."""
    if is_persistent and loader in persistent:
        return persistent[loader]
    dataset: Any = _Fetcher(loader)
    stand_in = DataLoader(
        dataset,
        batch_size=None,
        sampler=_Requests(),
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor if workers else None,
        persistent_workers=is_persistent,
        generator=torch.Generator(),  # Otherwise `iter` would draw from the global generator.
    )
    if is_persistent:
        persistent[loader] = stand_in
    return stand_in


class Indexed(Reader):
    """Skips to the checkpoint's place without loading the batches before it.

    The exception is a dataset that changes inside its workers as it is read. Only loading those
    batches again brings the workers' copies to the same state.
    """

    def __init__(
        self,
        loader: Any,
        current: Pass,
        plan: Plan,
        order: Order,
        rank: int,
        report: Callable[[str], None],
    ) -> None:
        super().__init__(current)
        self._loader = loader
        self._plan = plan
        self._seed = rng.derive(current.seed, current.number, rank)
        self._order = order
        self._report = report
        must_load = self._must_load_skipped()
        if must_load:
            notice(f"replaying {batches(current.batches)}, as the dataset changes in its workers")
        if not order.skip(self._next if must_load else None):
            report(
                "has another order than before the stop, so this pass repeats some samples and "
                "misses others. Either the dataset has changed, or the sampler depends on "
                "something outside the program."
            )

    def _must_load_skipped(self) -> bool:
        """Whether the dataset changes inside its workers as it is read.

        A worker makes the pass's first batch twice. If only the second differs, the dataset does.
        """
        loader, current, first = self._loader, self._pass, self._plan.first
        if first is None or batch_size_of(loader) != self._plan.batch_size:
            return False
        if (request := self._order.first_request()) is None:
            return False
        once, twice = map(digest, self._fetch(iter([request] * 2), 1, is_persistent=False))
        if is_same(once, first) and is_same(twice, first):
            return False
        if not is_same(once, first):
            self._report(
                "gives a different first batch for this pass than before the stop. Either the data "
                "has changed, or it depends on state in its workers, or on state that run.restore "
                "was not given. Have it draw random numbers from the global generators."
            )
        elif loader.num_workers == current.workers:
            return True
        else:
            self._report(
                f"changes inside its workers, and num_workers went from {current.workers} to "
                f"{loader.num_workers}. Keep the old number of workers, or have the dataset draw "
                "random numbers from the global generators."
            )
        return False

    def _fetch(
        self, requests: Iterator[Request], workers: int, is_persistent: bool
    ) -> Iterator[Any]:
        stand_in = _stand_in(self._loader, workers, is_persistent)
        stand_in.sampler.order = requests
        stand_in.generator.manual_seed(self._seed)
        return iter(stand_in)

    @functools.cached_property
    def _batches(self) -> Iterator[Any]:
        loader = self._loader
        if not (loader.num_workers or loader.pin_memory):
            return map(_Fetcher(loader).__getitem__, self._order)
        requests = _weakly(weakref.ref(self._order))
        return self._fetch(requests, loader.num_workers, loader.persistent_workers)

    def _next(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration as error:
            raise RunError("The dataset raised StopIteration in mid-pass.") from error

    def has_step(self, size: int) -> bool:
        return self._order.has_more()

    def _batches_of_step(self, size: int) -> list[Any]:
        batches: list[Any] = []
        while len(batches) < size and self._order.has_more():
            batches.append(self._next())
            self._order.use()
        if not self._pass.batches and batches and self._loader.num_workers:
            self._plan.first = digest(batches[0])
        rng.drop_spare_normal()
        return batches
