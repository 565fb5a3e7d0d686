"""Watching every iterator over a DataLoader, so that a resume can bring another to its place.

The iterator is torch's own, and gives the batches that it always gives. A `Tap` stands between it
and its sampler, and a `Pool` notes the state of its workers.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from runmgr import patching
from runmgr.objects.loaders import batches, components, draws, orders
from runmgr.objects.loaders.followers import Follower
from runmgr.objects.loaders.orders import Order
from runmgr.objects.loaders.pools import LOST, Pool, Worker, seconds_to_load

Memory = dict[str, Any]  # What persistent workers carry from one pass to the next.

MEMORY = "runmgr_workers"  # An attribute of a loader: what its next workers are to start from.
_POOL = "runmgr_pool"  # An attribute of an iterator.
_PLAIN_ITER = DataLoader.__iter__

DRIFTS = (
    "{} changes inside its workers, and the new ones lack those changes. If they are only a cache, "
    "training is as it would have been"
)


class Listener:
    """Whoever resumes. This one does not."""

    def is_replaying(self) -> bool:
        return False

    def on_loss(self, text: str) -> None:
        """The resume is not exact."""

    def on_change(self, text: str) -> None:
        """The user has changed a setting that decides the batches."""

    def on_doubt(self, why: str = "") -> None:
        """Whether the resume is exact cannot be told."""

    def on_loading(self, count: int) -> None:
        """That many batches have to be loaded again."""


class _Tapping:
    def __init__(self) -> None:
        self.listeners = [Listener()]
        self.is_in_stream = False  # Whether a caller notes the draws of the loaders that it opens.
        self.awaited: dict[int, list[Callable[[Any], Any]]] = {}  # How a loader is to be opened.
        self.first: list[Worker] | None = None  # For the pool that is being started.
        self.pools = weakref.WeakKeyDictionary[Any, Pool]()  # Each loader's latest.
        self.persistent = weakref.WeakSet[Any]()
        self.placed = weakref.WeakSet[Any]()  # The loaders whose workers a resume has put in place.


watch = _Tapping()


def is_plain(loader: Any) -> bool:
    """Whether its iterators are torch's own."""
    return getattr(type(loader), "_get_iterator", None) is DataLoader._get_iterator


def is_persistent(loader: Any) -> bool:
    return bool(loader.persistent_workers and loader.num_workers)


class Tap:
    """The sampler, as one iterator sees it. Persistent workers keep both for all passes."""

    def __init__(self, loader: Any) -> None:
        self.sampler = loader._index_sampler
        self.bind(loader)
        self.is_indexed = not isinstance(loader.dataset, IterableDataset)
        self.is_followed = False  # Whether it reads a stream, and no caller keeps its place.
        self.workers: int = loader.num_workers
        self.order: Order | None = None  # None while workers start with no pass to work on.
        self.memory: Memory | None = None  # As this pass began.
        self.seed: bytes | None = None  # The state from which the workers' seed was drawn.
        self.sent = [0] * self.workers  # Batches, in all passes.
        self.passes = 0
        self.on_request: Callable[[], object] | None = None  # If set, no index is given out.
        self.last: tuple[dict[str, Any], draws.States] | None = None  # See `note_each_load`.

    def bind(self, loader: Any) -> None:
        # A loader holds its persistent iterator.
        self._loader = weakref.ref(loader) if is_persistent(loader) else lambda: loader

    @property
    def loader(self) -> Any:
        return self._loader()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("sampler"), name)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> "Tap":
        if self.order:
            self.order.open(self.sampler)
        if self.seed is None:  # torch draws it next.
            self.seed = draws.frozen(self.loader.generator or torch.default_generator)
        return self

    def __next__(self) -> Any:
        if self.on_request or not self.order:
            self.on_request and self.on_request()
            raise StopIteration
        indices = next(self.order)
        if self.workers:
            self.sent[(self.order.count - 1) % self.workers] += 1
        elif self.last:
            if self.order.count == 2:  # The first batch may have made a generator.
                self.note_each_load()
            self.last = self.last[0], draws.snapshot(self.last[0])
        return indices

    def note_each_load(self) -> None:
        """For a reader that loads a batch ahead, which a resume must then load again."""
        found = components.parts(self.loader.dataset, self.loader.collate_fn)
        found = components.with_globals(found)
        self.last = components.named(filter(draws.has_state, found)), {}


def tap_of(iterator: Any) -> Tap | None:
    found = components.attributes(iterator).get("_index_sampler")
    return found if type(found) is Tap else None


@contextmanager
def changed(loader: Any, settings: dict[str, Any]) -> Iterator[None]:
    """A loader refuses to have most of its settings assigned."""
    held = vars(loader) if settings else {}
    before = {name: held.get(name) for name in settings}
    held.update(settings)
    try:
        yield
    finally:
        held.update(before)


def through(loader: Any, tap: Any) -> dict[str, Any]:
    # Any order is one that `in_order=False` might give, but only this one can be resumed.
    return {"sampler" if loader.batch_sampler is None else "batch_sampler": tap, "in_order": True}


# Workers.


def workers_after(iterator: Any, taken: int, goes_on: bool) -> list[Worker]:
    """Each one's state after that many batches. Unless the pass `goes_on`, what a worker was sent
    since is still to be loaded, and thrown away."""
    tap, pool, found = iterator._index_sampler, vars(iterator)[_POOL], []
    for worker in range(pool.size):
        numbers = range(taken, tap.order.count if tap.order else 0)
        since = [tap.order.after(n + 1).indices for n in numbers if n % pool.size == worker]
        done = tap.sent[worker] - len(since)
        state, to_load = (pool.read(worker, done, tap.loader), []) if done else pool.first[worker]
        found.append((state, to_load if goes_on else to_load + since))
    return found


def memory_of(loader: Any) -> Memory | None:
    """What its next pass starts from. None if it has had no persistent workers yet."""
    if (iterator := loader._iterator) is None or not is_persistent(loader):
        return vars(loader).get(MEMORY)
    tap, pool = tap_of(iterator), vars(iterator).get(_POOL)
    if pool is None:  # They were started before the run was entered.
        return {"seed": None, "workers": [(LOST, [])] * loader.num_workers}
    if pool.counts_batches:
        workers = workers_after(iterator, iterator._num_yielded, goes_on=False)
    else:
        ends = (pool.read(each, tap.passes, loader) if tap else None for each in range(pool.size))
        workers = [
            (end or (LOST if varies else first), [])
            for end, varies, (first, _) in zip(ends, pool.varies, pool.first, strict=True)
        ]
    return {"seed": tap and tap.seed, "workers": workers}


def in_workers(loaders: Iterable[Any]) -> tuple[int, int]:
    """As bits: the global generators that their workers drew from, and those that a state set."""
    drawn = given = 0
    for pool in filter(None, map(watch.pools.get, loaders)):
        drawn = functools.reduce(operator.or_, pool.drawn, drawn)
        given = functools.reduce(operator.or_, pool.given, given)
    return drawn, given


def start_from(loader: Any, memory: Memory | None) -> None:
    """Have its next pass start new workers, as persistent ones with this memory would go on."""
    if is_persistent(loader):
        loader._iterator = None
        vars(loader).update({MEMORY: memory}) if memory else vars(loader).pop(MEMORY, None)


def _remembered(loader: Any, memory: Memory) -> list[Worker] | None:
    listener, workers = watch.listeners[-1], memory["workers"]
    if len(workers) != loader.num_workers:
        listener.on_change(other_workers(len(workers), loader.num_workers))
        return None
    is_lost = any(state == LOST for state, _ in workers)
    if is_lost and memory["seed"] is None and listener.is_replaying():
        listener.on_doubt()  # They had no tap, so the pass's next batch is all there is to go by.
    elif is_lost:
        listener.on_loss(
            f"The DataLoader over {type(loader.dataset).__name__} has persistent workers whose "
            "state cannot be restored: they were started before the run was entered, or left "
            "their stream in mid-pass, or keep an iterator. Set persistent_workers=False."
        )
    elif seconds_to_load(workers, 0) is not None:
        listener.on_doubt(DRIFTS.format(type(loader.dataset).__name__))
    return [(state, list(to_load)) for state, to_load in workers]


def other_workers(then: int, now: int) -> str:
    return f"num_workers went from {then} to {now}, so random augmentation differs from here on"


def _start_idle(loader: Any, memory: Memory, first: list[Worker] | None) -> None:
    """Persistent workers get their seed in the first pass, and a later one draws none."""
    generator = torch.Generator()
    if memory["seed"]:
        draws.thaw(generator, memory["seed"])
    (tap := Tap(loader)).seed = draws.frozen(generator)
    remembered = _remembered(loader, memory)
    watch.first = first or remembered
    with changed(loader, through(loader, tap) | {"generator": generator}):
        loader._iterator = loader._get_iterator()


def with_pool(start: Callable[[Any], Any], loader: Any) -> Any:
    """In place of `_get_iterator`, of torch's loader or another kind."""
    first, watch.first = watch.first, None
    is_tapped = type(loader._index_sampler) is Tap
    counts_batches = is_tapped and not isinstance(loader.dataset, IterableDataset)
    pool = None
    with ExitStack() as stack:
        memory = None if is_tapped else vars(loader).get(MEMORY)
        # torchdata makes one iterator only to give it a state, and then the one that it uses.
        if memory or (vars(loader).get("next_iter_state") or {}).get("_iterator_finished"):
            own = orders.held_generators(loader)
            own = {name: each for name, each in own.items() if each is loader.generator}
            stack.callback(draws.put, draws.snapshot(own), own)
            first = memory and _remembered(loader, memory)
        if loader.num_workers:
            is_idle = is_tapped and loader._index_sampler.order is None
            watch.pools[loader] = pool = Pool(loader, first, counts_batches, is_idle)
            stack.enter_context(changed(loader, {"worker_init_fn": pool}))
        is_followed = not (is_tapped or watch.is_in_stream)
        follower = Follower(loader, orders.opening_sources(loader)) if is_followed else None
        iterator = start(loader)
    if follower and isinstance(iterator, _BaseDataLoaderIter):
        follower.attach(iterator)
    vars(iterator)[_POOL] = pool
    if is_persistent(loader):
        watch.persistent.add(loader)
    return iterator


# Opening a pass.


def instead_of_loading(iterator: Any, times: int, action: Callable[[Any], Any]) -> None:
    reference = weakref.ref(iterator)  # A cycle would keep its workers alive.

    def next_data() -> Any:
        nonlocal times
        if not (times := times - 1):
            del vars(reference())["_next_data"]
            if action is not _send_and_load:
                attach(reference())
        return action(reference())

    if times:
        iterator._next_data = next_data


def send(iterator: Any) -> None:
    """Give the workers their first indices, if that has been put off."""
    tap = iterator._index_sampler
    if tap.on_request:
        tap.on_request = None
        vars(iterator).pop("_next_data", None)
        for _ in range(tap.order.count % tap.workers):  # Batch i goes to worker i % n.
            next(iterator._worker_queue_idx_cycle)
        for _ in range(iterator._prefetch_factor * tap.workers):
            iterator._try_put_index()


def _send_and_load(iterator: Any) -> Any:
    send(iterator)
    return iterator._next_data()


def open_with(loader: Any, order: Order, is_held: bool, first: list[Worker] | None = None) -> Any:
    """With `is_held`, workers get no index until a batch is asked for."""
    memory = memory_of(loader)
    if memory and loader._iterator is None and is_persistent(loader):
        _start_idle(loader, vars(loader).pop(MEMORY), first)
    kept = loader._iterator if is_persistent(loader) else None
    if (tap := Tap(loader) if kept is None else tap_of(kept)) is None:
        return _PLAIN_ITER(loader)
    tap.passes += 1
    tap.order, tap.memory, watch.first = order, memory, first if kept is None else None
    tap.on_request = order.draw_early if is_held and tap.workers and tap.is_indexed else None
    tap.is_followed = not (tap.is_indexed or watch.is_in_stream)
    components.attributes(kept).pop("_next_data", None)
    with changed(loader, through(loader, tap)):
        iterator = _PLAIN_ITER(loader)
    attach(iterator)
    return iterator


def attach(iterator: Any) -> None:
    """Put our calls between the iterator and its loading, where it needs any."""
    tap, reference = iterator._index_sampler, weakref.ref(iterator)
    if tap.on_request:
        instead_of_loading(iterator, 1, _send_and_load)
    elif tap.is_followed:
        iterator._next_data = lambda: _load_from_stream(reference())


def _load_from_stream(iterator: Any) -> Any:
    """A resume may have to read it again, and then needs to know if that has worked."""
    order, load = iterator._index_sampler.order, lambda: type(iterator)._next_data(iterator)
    if iterator._num_workers:
        batch = load()
    else:
        with order.edits.fetching(order.count, order.noted):
            batch = order.draws.call(order.count + 2, load)  # Call 1 is the sampler's.
    order.given = batches.digest(batch, may_wait=False)
    return batch


@functools.wraps(_PLAIN_ITER)
def _opened(loader: Any) -> Any:
    if awaited := watch.awaited.get(id(loader)):
        return awaited.pop(0)(loader)
    return open_anew(loader)


def open_anew(loader: Any) -> Any:
    if not is_plain(loader):
        return _PLAIN_ITER(loader)
    # A resume may open a pass only to skip most of it.
    return open_with(loader, Order(loader), is_held=watch.listeners[-1].is_replaying())


@contextmanager
def watching(listener: Listener) -> Iterator[None]:
    watch.listeners.append(listener)
    try:
        with patching.replaced(DataLoader, "__iter__", _opened):
            yield
    finally:
        watch.listeners.remove(listener)


@contextmanager
def inside_a_stream() -> Iterator[None]:
    """The caller notes what the loaders that are opened in this block draw."""
    before, watch.is_in_stream = watch.is_in_stream, True
    try:
        yield
    finally:
        watch.is_in_stream = before
