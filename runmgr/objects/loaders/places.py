"""The place of an iterator over a DataLoader: noting it, and bringing another there."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import IterableDataset

from runmgr import pulse
from runmgr.objects.loaders import batches, draws, followers, orders, taps
from runmgr.objects.loaders.orders import Order
from runmgr.objects.loaders.pools import LOST, Worker, seconds_to_load
from runmgr.objects.loaders.taps import Tap

Place = dict[str, Any]
Stream = tuple[Any, bool]  # An IterableDataset's iterator, and whether it has ended.

_FOR_ONE_PASS = {"persistent_workers": False}
_OTHER_ORDER = (
    "has another order than before the stop, so this pass repeats some samples and misses others. "
    "Either the dataset has changed, or the sampler depends on something outside the program."
)
OTHER_BATCH = (
    "gives another batch here than before the stop. Either the data has changed, or it depends on "
    "something that a resume does not restore, such as a file or the clock."
)
_WORTH_LOADING = 60.0  # Seconds, to be sure of a dataset whose next batch looks right anyway.


def has_more(iterator: Any) -> bool:
    """Of a map-style loader. Without workers, this draws the next batch's indices."""
    tap = iterator._index_sampler
    is_drawn_here = tap.on_request or not tap.workers
    return bool(tap.order.has_more() if is_drawn_here else tap.order.count > iterator._num_yielded)


def _upcoming(iterator: Any) -> tuple[int, batches.Digest] | None:
    """The size and digest of the next batch from the workers. It stays where torch will find it."""
    tap = iterator._index_sampler
    taps.send(iterator)
    if iterator._shutdown or (waiting := iterator._task_info).get(iterator._rcvd_idx) is None:
        return None
    while len(waiting[iterator._rcvd_idx]) < 2:
        number, batch = iterator._get_data()
        iterator._tasks_outstanding -= 1
        waiting[number] += (batch,)
    taken = tap.order.count - (iterator._send_idx - iterator._rcvd_idx)
    size = tap.order.after(taken + 1).samples - tap.order.after(taken).samples
    batch = waiting[iterator._rcvd_idx][1]
    return size, [] if isinstance(batch, torch._utils.ExceptionWrapper) else batches.digest(batch)


def place_of(iterator: Any, held: int = 0, waits: bool = True) -> Place:
    """`held`: how many of the batches that it has given are yet unused. With `waits`, it waits for
    the workers' next batch, by which a resume can check itself."""
    tap, taken = iterator._index_sampler, iterator._num_yielded - held
    order, has_pool = tap.order, tap.is_indexed and tap.workers
    drawn = order.after(taken) if tap.is_indexed else orders.Drawn(None, 0, 0)
    return {
        "taken": taken,
        "samples": drawn.samples,
        "order": drawn.order,
        "drawn": order.samples_drawn(),
        "opening": order.opening,
        "draws": order.draws.to_record(),
        "memory": tap.memory,
        "workers": tap.workers,
        "states": taps.workers_after(iterator, taken, goes_on=True) if has_pool else [],
        "upcoming": _upcoming(iterator) if has_pool and waits and not held else None,
        "last": tap.last[1] if held and tap.last else None,
        "given": order.given,
        "size": order.size,
        "edits": dict(order.edits.log),
    }


def place_by_count(taken: int, samples: int, loader: Any) -> Place:
    """A place of which only the counts are known, so that nothing can be compared."""
    unknown = dict.fromkeys(("order", "draws", "memory", "upcoming", "last"))
    known = {"taken": taken, "in_pass": taken, "samples": samples, "workers": loader.num_workers}
    return unknown | known | {"opening": {}, "states": [], "drawn": 0}


def open_at(
    loader: Any,
    place: Place,
    rewind: Callable[[], None],
    report: Callable[[str], None],
    sampler: Iterable[Any] | None = None,
    stream: Stream | None = None,
) -> Any:
    """An iterator that stands at the place, for which no earlier batch is loaded if that works.

    `rewind` puts the samplers as they were when the pass began. `sampler` stands in for the
    loader's own in this pass, and a `stream` that stands at the place for its dataset's.
    """
    listener, has_same_workers = taps.watch.listeners[-1], place["workers"] == loader.num_workers
    if not has_same_workers:
        listener.on_change(taps.other_workers(place["workers"], loader.num_workers))

    def begin(first: list[Worker] | None) -> Any:
        rewind()
        taps.start_from(loader, place["memory"] if has_same_workers else None)
        draws.put(place["opening"], orders.generators_of(loader))
        order = Order(loader, place["draws"])
        order.edits.log = dict(place.get("edits", {}))
        settings = {} if sampler is None else taps.through(loader, sampler) | _FOR_ONE_PASS
        settings |= {"dataset": _Open(stream[0])} if stream else {}
        with taps.changed(loader, settings):
            return taps.open_with(loader, order, True, first)

    def is_right(iterator: Any) -> bool:
        order = iterator._index_sampler.order
        if place.get("given") and has_same_workers and order.size == place["size"]:
            return batches.is_same(order.given, place["given"])
        if not (place["upcoming"] and has_same_workers) or not (found := _upcoming(iterator)):
            return True
        return found[0] != place["upcoming"][0] or batches.is_same(found[1], place["upcoming"][1])

    must_load = isinstance(loader.dataset, IterableDataset)
    must_load |= has_same_workers and any(state == LOST for state, _ in place["states"])
    seconds = seconds_to_load(place["states"], place["taken"]) if has_same_workers else None
    must_load |= seconds is not None and seconds <= _WORTH_LOADING
    if stream:
        return _going_on(begin(None), place, stream)
    if not must_load:
        iterator = begin(place["states"] if has_same_workers else None)
        found = iterator._index_sampler.order.skip(place["samples"], place["taken"])
        if place["order"] not in (None, found):
            report(_OTHER_ORDER)
        else:
            must_load = not is_right(iterator)
    if seconds is not None and not must_load:
        listener.on_doubt(taps.DRIFTS.format(type(loader.dataset).__name__))
    if must_load:  # The dataset changes in its workers, in a way that they have not noted.
        iterator = None
        iterator = begin(None)
        listener.on_loading(place["taken"])
        if not load(iterator, place["taken"]) or not is_right(iterator):
            report(OTHER_BATCH)
    tap = iterator._index_sampler
    if tap.is_indexed:
        _draw_as_far(tap, place)
    if not tap.order.draws.is_whole:
        listener.on_doubt()
    taps.watch.placed.add(loader)
    iterator._num_yielded = place["taken"]
    return iterator


class _Open(IterableDataset[Any]):
    """Stands in for a dataset whose own `__iter__` might have its iterator start over."""

    def __init__(self, samples: Any) -> None:
        self._samples = samples

    def __iter__(self) -> Any:
        return self._samples


def _going_on(iterator: Any, place: Place, stream: Stream) -> Any:
    tap, fetcher = iterator._index_sampler, iterator._dataset_fetcher
    iterator._dataset = fetcher.dataset = tap.loader.dataset
    iterator._num_yielded = tap.order.count = place["taken"]
    fetcher.ended, tap.order.given = stream[1], place["given"]
    tap.order.edits.last = [{} for _ in tap.order.noted]  # Any may have been edited.
    return iterator


def give_blanks(iterator: Any, count: int) -> None:
    """Have it give None that many times, by which whatever wraps it comes to its own place."""
    iterator._num_yielded -= count
    taps.instead_of_loading(iterator, count, lambda iterator: None)


def _draw_as_far(tap: Tap, place: Place) -> None:
    """No further than before the stop, as the sampler's stored state is from there."""
    assert tap.order
    tap.order.draw_up_to(place["drawn"])
    if place["last"] and not tap.workers:  # A batch that was loaded ahead gets the same numbers.
        tap.note_each_load()
        draws.put(place["last"], tap.last[0] if tap.last else {})


def load(iterator: Any, taken: int) -> bool:
    while iterator._num_yielded < taken:
        pulse.beat()
        if next(iterator, iterator) is iterator:
            return False
    return True


def become(iterator: Any, other: Any) -> None:
    """Give an iterator that the program holds all that the other one is."""
    if other is iterator:
        return
    if type(other) is not type(iterator):
        iterator.__class__, other.__class__ = type(other), type(iterator)
    iterator.__dict__, other.__dict__ = vars(other), vars(iterator)
    _register_workers(iterator, other)
    if (tap := taps.tap_of(iterator)) is None:
        followers.of(iterator).attach(iterator)
        return
    if tap.loader._iterator is other:
        tap.loader._iterator = iterator
    taps.attach(iterator)


def _register_workers(*iterators: Any) -> None:
    """torch knows an iterator's workers by its address."""
    signals = torch.utils.data._utils.signal_handling
    for each in iterators:
        with suppress(ValueError):
            signals._remove_worker_pids(id(each))
    for each in iterators:
        if vars(each).get("_worker_pids_set"):
            signals._set_worker_pids(id(each), tuple(worker.pid for worker in each._workers))
