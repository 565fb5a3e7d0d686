"""The state of a DataLoader's workers. Each writes its own into shared memory after every batch.

A worker runs a few batches ahead, so it has a ring of slots. The training process reads a slot
only for a checkpoint. On a resume, new workers take those states as they start.
"""

import io
import itertools
import multiprocessing
import pickle
import struct
import time
from contextlib import suppress
from types import FunctionType
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data.dataloader import _DatasetKind

from runmgr.objects import authors, openings, parts, services
from runmgr.objects.loaders import components, draws
from runmgr.objects.loaders.components import MOST_ITEMS

# A worker's state, or None for that of a new one; and the batches that it loads after that.
Worker = tuple[dict[str, Any] | None, list[Any]]

_SLOT = 1 << 16  # Bytes.
_HEADER = struct.Struct("qq")  # Which state it is, and its length.
_DRIFT = "drift"  # In a state that lacks something: the seconds that a batch takes to load.
LOST: dict[str, Any] = {"is_lost": True}


def _owners(dataset: Any, collate: Any) -> dict[str, Any]:
    found = components.with_globals(components.parts(dataset, collate))
    return components.named(each for each in found if not services.is_service(type(each)))


def _numbers(owners: dict[str, Any]) -> dict[tuple[str, str], Any]:
    return {
        (owner, name): value
        for owner, each in owners.items()
        for name, value in openings.variables_of(each).items()
        if type(value) in (int, float)
    }


def _moved(before: draws.States, after: draws.States) -> int:
    return sum((before[name] != after[name]) << bit for bit, name in enumerate(draws.GLOBAL))


def _moving(owners: dict[str, Any]) -> set[int]:
    """The iterators and generators among their attributes."""
    held = (value for each in owners.values() for value in openings.variables_of(each).values())
    return {
        id(value)
        for value in held
        if draws.has_state(value)
        or (components.is_iterator(value) and not issubclass(type(value), io.IOBase))
    }


def _mark(value: Any) -> Any:
    return value if type(value) in parts.SCALARS else id(value)


class _Drift:
    """Notices that loading changes a worker in a way that its state does not hold.

    That may be a cache, or state on which only a later batch depends.
    """

    def __init__(self, owners: dict[str, Any], keeps_numbers: bool) -> None:
        self.is_seen = False
        self._owners, self._moving = owners, _moving(owners)
        self._users = {
            name: each
            for name, each in owners.items()
            if authors.is_users(each if type(each) is FunctionType else type(each))
        }
        self._containers = [each for each in owners.values() if type(each) in parts.CONTENT_TYPES]
        self._arrays = components.arrays(list(owners.values()))[:MOST_ITEMS]
        self._numbers = None if keeps_numbers else _numbers(self._users)
        self._marks: list[Any] | None = None  # After the first batch, which may open files.

    def has_new_iterators(self) -> bool:
        return bool(_moving(self._owners) - self._moving)

    def look(self) -> None:
        if self.is_seen:
            return
        held = (
            each for owner in self._users.values() for each in openings.variables_of(owner).values()
        )
        marks: list[Any] = [_mark(each) for each in held if type(each) not in (int, float)]
        for each in self._containers:
            first = itertools.islice(each.values() if isinstance(each, dict) else each, MOST_ITEMS)
            marks.append((len(each), *map(_mark, first)))
        marks += map(openings.stamp, self._arrays)
        self._marks = marks if self._marks is None else self._marks
        self.is_seen = marks != self._marks or self.has_new_iterators()
        if self._numbers is not None:
            self._numbers = (now := _numbers(self._users)) | self._numbers
            self.is_seen |= self._numbers != self._numbers | now


def seconds_to_load(workers: list[Worker], count: int) -> float | None:
    """For that many batches. None if the workers' states hold all that loading has changed."""
    rates = [state[_DRIFT] for state, _ in workers if state and _DRIFT in state]
    return max(rates) * count / len(workers) if rates else None


class Pool:
    """The `worker_init_fn` of one set of workers, and the memory that they share with us."""

    def __init__(
        self, loader: Any, first: list[Worker] | None, counts_batches: bool, is_idle: bool
    ) -> None:
        """Without `counts_batches`, a worker's state is known only at the end of its stream.

        With `is_idle`, the workers start with no pass to work on.
        """
        self._is_idle = is_idle
        self.size = size = loader.num_workers
        self.first = first or [(None, [])] * size
        self.counts_batches = counts_batches
        self.is_persistent = loader.persistent_workers
        self.depth = loader.prefetch_factor + 2 if counts_batches else 1
        self.memory: Any = multiprocessing.RawArray("B", size * self.depth * _SLOT)
        self.varies: Any = multiprocessing.RawArray("b", size)  # Whether loading changes a worker.
        # For each worker, a bit for each global generator: whether loading has drawn from it, and
        # whether the data's own state set it before that.
        self.drawn: Any = multiprocessing.RawArray("b", size)
        self.given: Any = multiprocessing.RawArray("b", size)
        self._init = loader.worker_init_fn

    def slot(self, worker: int, number: int) -> memoryview:
        start = (worker * self.depth + number % self.depth) * _SLOT
        return memoryview(self.memory).cast("B")[start : start + _SLOT]

    def read(self, worker: int, number: int, loader: Any) -> dict[str, Any] | None:
        """The worker's state after that many batches or streams, if it has got so far."""
        found, length = _HEADER.unpack_from(slot := self.slot(worker, number))
        if found != number:
            return None
        state: dict[str, Any] = pickle.loads(slot[_HEADER.size :][:length])  # From our own worker.
        if "numbers" in state:  # A new worker copies the others from this process.
            ours = _numbers(_owners(loader.dataset, loader.collate_fn))
            state["numbers"] = {k: v for k, v in state["numbers"].items() if ours.get(k, v) != v}
        return state

    def __call__(self, worker: int) -> None:
        if self._init:
            self._init(worker)
        info: Any = get_worker_info()
        create, recorder = _DatasetKind.create_fetcher, _Recorder(self, worker)
        passes = itertools.count(1 - self._is_idle)

        def create_fetcher(kind: int, dataset: Any, is_batched: bool, *rest: Any) -> Any:
            if dataset is not info.dataset:  # It is that of a loader inside it.
                return create(kind, dataset, is_batched, *rest)
            if not (number := next(passes)):
                return None
            if number == 1:
                recorder.begin(dataset, collate=rest[0])
            return recorder.follow(create(kind, dataset, is_batched, *rest), number)

        _DatasetKind.create_fetcher = staticmethod(create_fetcher)  # type: ignore[method-assign]


class _Recorder:
    """A worker's side of the pool."""

    def __init__(self, pool: Pool, worker: int) -> None:
        self._pool = pool
        self._worker = worker
        self._batches, self._seconds = 0, 0.0
        self._born = draws.snapshot({})

    def begin(self, dataset: Any, collate: Any) -> None:
        state, self._to_load = self._pool.first[self._worker]
        self._owners = owners = _owners(dataset, collate)
        self._generators = {name: each for name, each in owners.items() if draws.has_state(each)}
        self._drift = _Drift(owners, self._pool.is_persistent)
        # A copy touches every item, and so every page that the worker shares with its parent.
        has_lists = self._pool.is_persistent and isinstance(dataset, IterableDataset)
        self._lists = {k: v[:] for k, v in owners.items() if has_lists and type(v) is list}
        self._start = self._state(draws.snapshot(self._generators))
        draws.put((state := state or {}).get("random", {}), self._generators)
        if state:
            self._born = draws.snapshot({})
        for (owner, name), value in state.get("numbers", {}).items():
            openings.assign(owners.get(owner), {name: value})
        for name in state.get("lists", {}).keys() & self._lists.keys():
            owners[name][:] = state["lists"][name]

    def follow(self, fetcher: Any, passes: int) -> Any:
        fetch, pool, worker = fetcher.fetch, self._pool, self._worker
        first: draws.States = {}  # The generators, before the first batch.
        while self._to_load:
            with suppress(Exception):  # Nobody was given these batches, or their errors.
                fetch(self._to_load.pop(0))

        def recorded(indices: Any) -> Any:
            if is_first := not first:
                first.update(draws.snapshot(self._generators))
                pool.given[worker] = _moved(self._born, first)
            began = time.perf_counter()
            try:
                return fetch(indices)
            except StopIteration:
                if not pool.counts_batches:
                    self._write(passes, draws.snapshot(self._generators))
                raise
            finally:
                self._batches += 1
                now = draws.snapshot(self._generators)
                pool.drawn[worker] |= _moved(first, now)
                if pool.counts_batches:
                    self._seconds += time.perf_counter() - began
                    self._drift.look()
                    self._write(self._batches, now)
                elif now != first or (is_first and self._state(now) != self._start):
                    pool.varies[worker] = 1

        fetcher.fetch = recorded
        return fetcher

    def _state(self, random: draws.States) -> dict[str, Any]:
        state: dict[str, Any] = {"random": random}
        if self._drift.is_seen:
            state[_DRIFT] = self._seconds / self._batches
        if not self._pool.is_persistent:  # If it lacks something, its batches can be loaded again.
            return state
        lists = {
            name: now[:]
            for name, then in self._lists.items()
            if list(map(id, now := self._owners[name])) != list(map(id, then))
        }
        if self._drift.has_new_iterators() or not all(map(parts.are_constants, lists.values())):
            return LOST
        return state | {"numbers": _numbers(self._owners), "lists": lists}

    def _write(self, number: int, random: draws.States) -> None:
        data = pickle.dumps(self._state(random))
        data = data if len(data) <= _SLOT - _HEADER.size else pickle.dumps(LOST)
        slot = self._pool.slot(self._worker, number)
        slot[_HEADER.size :][: len(data)] = data
        _HEADER.pack_into(slot, 0, number, len(data))
