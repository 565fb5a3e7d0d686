"""One pass over the user's data, in an order that a resume can pick up exactly."""

import copy
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from runmgr.loop.position import Pass
from runmgr.messages import notice, warn
from runmgr.state import rng
from runmgr.state.objects import has_state

END: Any = object()
_DRAWN_AT_ONCE = 64

_persistent: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def _samplers(loader: Any) -> list[Any]:
    found: list[Any] = []
    pending = [loader.batch_sampler, loader.sampler]
    while pending:
        if (sampler := pending.pop()) is not None and not any(sampler is s for s in found):
            found.append(sampler)
            pending += [getattr(sampler, name, None) for name in ("sampler", "batch_sampler")]
    return found


def is_indexed(data: Any) -> bool:
    """Whether its batches are fully told by lists of indices."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return False
    if type(data).__iter__ is DataLoader.__iter__:
        return not has_state(data)
    # Where a StatefulDataLoader's state is only its place, indices do better: its own state
    # restores neither the workers' random numbers nor onto another number of them.
    return (
        type(data).__iter__.__module__.startswith("torchdata.")
        and not has_state(data.dataset)
        and all(type(s).__module__.startswith(("torch.", "torchdata.")) for s in _samplers(data))
    )


def state_holder(data: Any) -> Any:
    """What knows its own place in the data, if anything does."""
    if is_indexed(data):
        return None
    if has_state(data):
        return data
    in_process = isinstance(data, DataLoader) and not data.num_workers
    return data.dataset if in_process and has_state(data.dataset) else None


def workers_of(data: Any) -> int:
    return data.num_workers if isinstance(data, DataLoader) else 0


def is_unsharded(data: Any) -> bool:
    """Whether every rank would draw the same indices from it."""
    kinds = (torch.utils.data.RandomSampler, torch.utils.data.SequentialSampler)
    return is_indexed(data) and data.batch_size is not None and type(data.sampler) in kinds


def length(data: Any) -> int | None:
    # len() of a loader over an IterableDataset makes torch check it, and warn.
    with suppress(TypeError):
        return len(data) if is_indexed(data) or not isinstance(data, DataLoader) else None
    return None


class Reader:
    """Batches from where a pass stands. `Pass` counts those that steps have used."""

    holder: Any = None

    def next(self) -> tuple[Any, int]:
        """A batch and its number of samples (0 where unknown), or END."""
        raise NotImplementedError


def open_reader(data: Any, current: Pass, rank: int, state: Any = END) -> Reader:
    """`state`: what the data's holder last saved, if it is to be loaded."""
    if is_indexed(data):
        return _Indexed(data, current, rank)
    return _Iterated(data, current, rank, state)


class _Fetcher:
    """A dataset whose items are whole batches, each made under a seed of its own."""

    def __init__(self, loader: Any) -> None:
        self.dataset = loader.dataset
        self._collate = loader.collate_fn
        self._batched = loader.batch_sampler is not None

    def __getitem__(self, order: tuple[int, Any]) -> Any:
        seed, indices = order
        with rng.Apart(seed):
            if not self._batched:
                return self._collate(self.dataset[indices])
            if getattr(self.dataset, "__getitems__", None):
                return self._collate(self.dataset.__getitems__(indices))
            return self._collate([self.dataset[index] for index in indices])


class _Orders:
    """The sampler of our own loader. Persistent workers keep it, so its content is swapped."""

    orders: Iterator[tuple[int, Any]]

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return self.orders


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
        sampler=_Orders(),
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


def _begin_order(loader: Any, current: Pass) -> None:
    for index, sampler in enumerate(_samplers(loader)):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(current.number)
        for name, value in getattr(sampler, "__dict__", {}).items():
            if isinstance(value, rng.GENERATOR_TYPES) and value is not torch.default_generator:
                rng.reseed(value, rng.derive(current.seed, current.number, "sampler", index, name))


def _drawn(sampler: Any, seed: int, number: int) -> Iterator[Any]:
    """The sampler's output. Drawn a piece at a time, since it may have no end."""
    with rng.Apart(rng.derive(seed, number, "order")):
        draws = iter(sampler)
    for piece in itertools.count():
        with rng.Apart(rng.derive(seed, number, "order", piece)):
            # Copied: some samplers refill one list.
            drawn = [copy.copy(indices) for indices in itertools.islice(draws, _DRAWN_AT_ONCE)]
        yield from drawn
        if len(drawn) < _DRAWN_AT_ONCE:
            return


def _orders(loader: Any, start: Pass, rank: int, sizes: deque[int]) -> Iterator[tuple[int, Any]]:
    batched = loader.batch_sampler is not None
    sampler = loader.batch_sampler if batched else loader.sampler
    to_skip = start.samples
    for number, indices in enumerate(_drawn(sampler, start.seed, start.number)):
        size = max(1, len(indices)) if batched and isinstance(indices, Sized) else 1
        # By samples, so that the place holds under another batch size.
        if (to_skip := to_skip - size) < 0:
            sizes.append(size)
            yield rng.derive(start.seed, start.number, rank, number), indices


class _Indexed(Reader):
    def __init__(self, loader: Any, current: Pass, rank: int) -> None:
        with rng.Apart(rng.derive(current.seed, current.number, "begin")):
            _begin_order(loader, current)
        self._sizes: deque[int] = deque()
        orders = _orders(loader, copy.copy(current), rank, self._sizes)
        self._batches: Iterator[Any]
        if loader.num_workers or loader.pin_memory:
            stand_in = _stand_in(loader)
            stand_in.sampler.orders = orders
            stand_in.generator.manual_seed(rng.derive(current.seed, current.number, rank))
            self._batches = iter(stand_in)
        else:
            fetcher = _Fetcher(loader)
            # Not `map`, under which a StopIteration from the dataset would end the pass.
            self._batches = (fetcher[order] for order in orders)

    def next(self) -> tuple[Any, int]:
        batch = next(self._batches, END)
        rng.drop_spare_normal()
        return (END, 0) if batch is END else (batch, self._sizes.popleft())


@contextmanager
def _with_workers(data: Any, workers: int, fresh: bool) -> Iterator[None]:
    """A stream's order depends on its workers, so a pass ends with as many as it began with."""
    if not isinstance(data, DataLoader) or (data.num_workers == workers and not fresh):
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
        self.holder = state_holder(data)
        self._seed = current.seed, current.number, rank
        self._count = current.batches
        is_restored = self.holder is not None and state is not END
        # Persistent workers would carry random state from pass to pass, which nothing can store.
        with _with_workers(data, current.workers, fresh=self.holder is None):
            if isinstance(data, DataLoader) and data.generator is not None:
                data.generator.manual_seed(rng.derive(*self._seed, "loader"))
            with rng.Apart(rng.derive(*self._seed, "begin")):
                if self.holder is None and isinstance(data, DataLoader):
                    _begin_order(data, current)
                if self.holder is not None and is_restored:
                    self.holder.load_state_dict(state)
                self._batches = iter(data)
        if current.batches and not is_restored:
            notice(f"replaying {current.batches:,} batches, as this data cannot skip ahead")
            self._count = 0
            if any(self.next()[0] is END for _ in range(current.batches)):
                warn(f"The data ended before the {current.batches:,} batches already trained on.")

    def next(self) -> tuple[Any, int]:
        with rng.Apart(rng.derive(*self._seed, self._count)):
            self._count += 1
            return next(self._batches, END), 0
