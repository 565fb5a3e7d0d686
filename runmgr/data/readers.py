"""The batches of one pass, from where it stands."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import DataLoader, get_worker_info

from runmgr.data.order import Order, Request, seed_samplers
from runmgr.data.passes import Pass
from runmgr.data.sources import END, is_indexed, state_holder
from runmgr.errors import RunError
from runmgr.messages import notice, warn
from runmgr.state import rng

_persistent: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class Reader:
    """A checkpoint's place is between `has_step` and `take`. This one has no data."""

    holder: Any = None

    def __init__(self, current: Pass) -> None:
        self._pass = current

    def has_step(self, size: int) -> bool:
        return True

    def take(self, size: int) -> list[Any]:
        """Up to `size` batches, which count as used from now on."""
        batches = self._batches_of_step(size)
        self._pass.batches += len(batches)
        return batches

    def _batches_of_step(self, size: int) -> list[Any]:
        return [None]


def open_reader(data: Any, current: Pass, rank: int, state: Any) -> Reader:
    """`state`: what the data's holder last saved, or END if nothing is to be loaded."""
    if data is None:
        return Reader(current)
    if is_indexed(data):
        return _Indexed(data, current, rank)
    return _Iterated(data, current, rank, state)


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

    order: Order

    def __iter__(self) -> Iterator[Request]:
        return self.order


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(users_init: Callable[[int], None] | None, worker: int) -> None:
    # The user's code expects to find its own dataset here.
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if users_init:
        users_init(worker)


def _stand_in(loader: Any) -> Any:
    """A loader like the user's, that fetches what it is told to."""
    if loader in _persistent:
        return _persistent[loader]
    dataset: Any = _Fetcher(loader)
    stand_in = DataLoader(
        dataset,
        batch_size=None,
        sampler=_Requests(),
        collate_fn=_unchanged,
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor if loader.num_workers else None,
        persistent_workers=loader.persistent_workers,
        generator=torch.Generator(),  # Or `iter` would draw from training's.
    )
    if loader.persistent_workers:
        _persistent[loader] = stand_in
    return stand_in


class _Indexed(Reader):
    """Loads nothing before the checkpoint's place, so the dataset meets the state of that place."""

    def __init__(self, loader: Any, current: Pass, rank: int) -> None:
        super().__init__(current)
        self._loader = loader
        self._seed = rng.derive(current.seed, current.number, rank)
        self._order = Order(loader, current, rank)

    @functools.cached_property
    def _batches(self) -> Iterator[Any]:
        if not (self._loader.num_workers or self._loader.pin_memory):
            return map(_Fetcher(self._loader).__getitem__, self._order)
        stand_in = _stand_in(self._loader)
        stand_in.sampler.order = self._order
        stand_in.generator.manual_seed(self._seed)
        return iter(stand_in)

    def has_step(self, size: int) -> bool:
        return self._order.has_more()

    def _batches_of_step(self, size: int) -> list[Any]:
        batches: list[Any] = []
        while len(batches) < size and self._order.has_more():
            try:
                batches.append(next(self._batches))
            except StopIteration as error:
                raise RunError("The dataset raised StopIteration in mid-pass.") from error
            self._order.use()
        rng.drop_spare_normal()
        return batches


@contextmanager
def _with_workers(data: Any, workers: int, fresh: bool) -> Iterator[None]:
    """A stream's order depends on its workers, so a pass ends with as many as it began with."""
    # By type, as a wrapper may only pose as a DataLoader.
    if not issubclass(type(data), DataLoader) or (data.num_workers == workers and not fresh):
        yield
        return
    if data.num_workers != workers:
        warn(
            f"num_workers went from {workers} to {data.num_workers}. This pass ends with "
            f"{workers}; later ones match an unbroken run if the order does not depend on it."
        )
    settings = {
        "num_workers": workers,
        "prefetch_factor": (data.prefetch_factor or 2) if workers else None,
        "persistent_workers": False,
    }
    before = {name: vars(data)[name] for name in settings}
    vars(data).update(settings)
    try:
        yield
    finally:
        vars(data).update(before)


class _Iterated(Reader):
    """Anything else: restored through its own state if it has one, else replayed."""

    def __init__(self, data: Any, current: Pass, rank: int, state: Any) -> None:
        super().__init__(current)
        self.holder = state_holder(data)
        self._fetched: list[Any] = []
        self._seed = current.seed, current.number, rank
        self._count = current.batches
        is_restored = self.holder is not None and state is not END
        # Persistent workers would carry random state from pass to pass, which nothing can store.
        with _with_workers(data, current.workers, fresh=self.holder is None):
            if isinstance(data, DataLoader) and data.generator is not None:
                data.generator.manual_seed(rng.derive(*self._seed, "loader"))
            with rng.Apart(rng.derive(*self._seed, "begin")):
                if self.holder is None and isinstance(data, DataLoader):
                    seed_samplers(data, current)
                if self.holder is not None and is_restored:
                    self.holder.load_state_dict(state)
                self._batches = iter(data)
        if current.batches and not is_restored:
            notice(f"replaying {current.batches:,} batches, as this data cannot skip ahead")
            self._count = 0
            if any(self._next() is END for _ in range(current.batches)):
                warn(f"The data ended before the {current.batches:,} batches already trained on.")

    def _next(self) -> Any:
        with rng.Apart(rng.derive(*self._seed, self._count)):
            self._count += 1
            return next(self._batches, END)

    def has_step(self, size: int) -> bool:
        """Only a fetch shows it."""
        while len(self._fetched) < size and (batch := self._next()) is not END:
            self._fetched.append(batch)
        return bool(self._fetched)

    def _batches_of_step(self, size: int) -> list[Any]:
        batches, self._fetched = self._fetched, []
        return batches
