"""An iterator over a DataLoader that the program holds, as a part of its state."""

import functools
import io
from collections.abc import Callable
from contextlib import suppress
from types import FrameType, GeneratorType
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from runmgr import pulse
from runmgr.errors import Misfit
from runmgr.objects import digests, files, generators, openings, parts, services
from runmgr.objects.loaders import batches, components, draws, followers, orders, places, taps
from runmgr.objects.loaders.followers import Follower
from runmgr.objects.parts import Treatment
from runmgr.usercode import is_users_file

_MOST_STORED = 1 << 20  # Bytes that only a stream's iterator holds.


def loader_of(iterator: Any) -> list[Any]:
    if not vars(iterator):
        return []
    return [tap.loader if (tap := taps.tap_of(iterator)) else followers.of(iterator).loader()]


def stream_of(iterator: Any) -> list[places.Stream]:
    """Its dataset's iterator, if that is to be stored. Any other is read again."""
    tap, fetcher = taps.tap_of(iterator), vars(iterator).get("_dataset_fetcher")
    if not (tap and tap.is_followed and fetcher and iterator._num_yielded):
        return []
    data = components.with_globals(components.parts(fetcher.dataset))
    own = components.parts(fetcher.dataset_iter, without=data)
    is_stored = components.size(own, without=data + components.arrays(data)) <= _MOST_STORED
    # The dataset is stored either way. But only its `__iter__` may open a connection, say.
    own += [e for e in data if components.is_iterator(e) or parts.is_service(e)]
    is_stored = is_stored and all(map(_can_be_made, own))
    return [(fetcher.dataset_iter, fetcher.ended)] if is_stored else []


def _can_be_made(part: Any) -> bool:
    """Whether a resume surely can, if training has made it."""
    kind, role = type(part), parts.shape_of(type(part)).role
    if kind is GeneratorType:
        return is_users_file(part.gi_code.co_filename) and generators.can_be_set_down(part)
    if issubclass(kind, io.IOBase):
        return part.closed or files.can_be_opened_again(part)
    if role is Treatment.ITERATOR:
        return bool(parts.items(part))
    is_made = role is not Treatment.FOREIGN and role is not Treatment.SERVICE
    return (is_made and not services.has_finalizer(kind)) or kind is FrameType


def mark_of(iterator: Any) -> Any:
    """What differs once it has moved."""
    if (tap := taps.tap_of(iterator)) is None:
        return iterator._num_yielded, (follower := followers.of(iterator)).opening, follower.count
    return iterator._num_yielded, tap.order and tap.order.opening


def place_of(iterator: Any) -> places.Place:
    if (tap := taps.tap_of(iterator)) and tap.order:
        sources = openings.differing(tap.order.noted, tap.order.edits.kept)
        return places.place_of(iterator) | {"sources": sources}
    return followers.of(iterator).place(iterator)


def _refuse(text: str) -> None:
    raise Misfit(f"its DataLoader {text}".rstrip("."))


def wind(
    iterator: Any, loader: Any, place: places.Place, stream: places.Stream | None = None
) -> None:
    """Bring it to that place. It may be blank, or in another pass."""
    if not vars(iterator):  # Its own class may have a `__del__`, which fails on a blank one.
        iterator.__class__ = _BaseDataLoaderIter
    is_followed = "count" in place
    mark = place["taken"], place["opening"], *[place.get("count")] * is_followed
    if loader is None and not (is_followed and vars(iterator)):
        raise Misfit("nothing holds its DataLoader, or it was opened before the run was entered")
    is_placed = loader is not None and loader in taps.watch.placed and not stream
    if is_placed and loader_of(iterator) == [loader] and mark_of(iterator) == mark:
        return
    earlier = [openings.Earlier(*each) for each in place["sources"]]
    rewind = functools.partial(openings.rewind, earlier)
    sources = followers.sources_of(iterator) if loader is None else orders.opening_sources(loader)
    now = openings.note(sources)  # The steps may have changed them too.
    try:
        if is_followed:
            edits = _read_again(iterator, loader, place, rewind).edits
        else:
            places.become(iterator, places.open_at(loader, place, rewind, _refuse, stream=stream))
            edits = iterator._index_sampler.order.edits
        edits.keep(each.value for each in earlier if each.content is not None)
    finally:
        openings.rewind(now)


def _read_again(
    iterator: Any, loader: Any, place: places.Place, rewind: Callable[[], None]
) -> Follower:
    if place["first"] + place["count"] != place["taken"]:
        _refuse("keeps its workers from pass to pass. Set persistent_workers=False")
    rewind()
    if loader is not None:
        places.become(iterator, _opened_again(loader, place))
        if loader._iterator is not None:
            loader._iterator = iterator
        taps.watch.placed.add(loader)
    follower = followers.of(iterator)
    if follower.first != place["first"] or not (place["given"] or loader is not None):
        _refuse("was opened before the run was entered, and stands elsewhere now")
    if follower.count < place["count"]:
        follower.take_up(place)
    if (step := followers.step_of(iterator)) == "_next_data":
        taps.watch.listeners[-1].on_loading(max(place["count"] - follower.count, 0))
    with suppress(StopIteration):
        while follower.count < place["count"]:
            pulse.beat()
            getattr(iterator, step)()
            iterator._num_yielded += 1
    if follower.count != place["count"] or not batches.is_same(follower.given, place["given"]):
        _refuse(places.OTHER_BATCH)
    if not follower.draws.is_whole:
        taps.watch.listeners[-1].on_doubt()
    return follower


def _opened_again(loader: Any, place: places.Place) -> Any:
    draws.put(place["opening"], orders.generators_of(loader))
    settings = {"next_iter_state": place["state"]} if "next_iter_state" in vars(loader) else {}
    with taps.changed(loader, settings):
        return loader._get_iterator()


_LOADER = parts.Facet(
    lambda iterator: loader_of(iterator) + [each[0] for each in stream_of(iterator)],
    lambda iterator, loader: None,
)
_PLACE = parts.Facet(
    lambda iterator: (*loader_of(iterator), *stream_of(iterator), place_of(iterator)),
    lambda iterator, data: wind(iterator, data[0], data[-1], *data[1:-1]),
    digest=lambda iterator: digests.of_pickle(mark_of(iterator)),
)
parts.SHAPES.append(
    (_BaseDataLoaderIter, parts.Shape(parts.Treatment.OBJECT, None, _LOADER, _PLACE))
)
