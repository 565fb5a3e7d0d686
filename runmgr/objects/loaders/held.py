"""An iterator over a DataLoader that the program holds, as a part of its state."""

import array
import functools
import io
from contextlib import suppress
from types import FrameType, GeneratorType
from typing import Any

import xxhash
from torch.utils.data.dataloader import _BaseDataLoaderIter

from runmgr.errors import Misfit
from runmgr.objects import digests, files, generators, openings, parts, services
from runmgr.objects.loaders import components, orders, places, taps
from runmgr.objects.loaders.draws import Draws
from runmgr.objects.parts import Treatment
from runmgr.usercode import is_users_file

_LATE = "runmgr_late"
_MOST_STORED = 1 << 20  # Bytes that only a stream's iterator holds.


class _Late:
    """The rest of the indices of an iterator whose opening we have not seen."""

    def __init__(self, iterator: Any) -> None:
        self.draws, self.order, self._count = Draws({}), xxhash.xxh3_64(), 0
        self._indices = iterator._sampler_iter
        iterator._sampler_iter = vars(iterator)[_LATE] = self

    def __next__(self) -> Any:
        self._count += 1
        indices = self.draws.call(self._count, self._indices.__next__)
        with suppress(TypeError):
            self.order.update(array.array("q", indices if type(indices) is list else [indices]))
        return indices


def _late(iterator: Any) -> _Late:
    return vars(iterator).get(_LATE) or _Late(iterator)


def loader_of(iterator: Any) -> list[Any]:
    return [tap.loader if (tap := taps.tap_of(iterator)) else None] if vars(iterator) else []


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
    if (tap := taps.tap_of(iterator)) is None or tap.order is None:
        return iterator._num_yielded, _late(iterator).order.intdigest()
    return iterator._num_yielded, tap.order.opening


def place_of(iterator: Any) -> places.Place:
    if (tap := taps.tap_of(iterator)) and tap.order:
        sources = openings.differing(tap.order.noted, tap.order.edits.buffers)
        return places.place_of(iterator) | {"sources": sources}
    taken, order = mark_of(iterator)
    return {"taken": taken, "order": order, "draws": _late(iterator).draws.to_record()}


def _refuse(text: str) -> None:
    raise Misfit(f"its DataLoader {text}".rstrip("."))


def wind(
    iterator: Any, loader: Any, place: places.Place, stream: places.Stream | None = None
) -> None:
    """Bring it to that place. It may be blank, or in another pass."""
    if loader is None:
        _wind_forward(iterator, place)
    elif stream or not (
        loader in taps.watch.placed
        and loader_of(iterator) == [loader]
        and mark_of(iterator) == (place["taken"], place["opening"])
    ):
        earlier = [openings.Earlier(*each) for each in place["sources"]]
        rewind = functools.partial(openings.rewind, earlier)
        now = openings.note(orders.opening_sources(loader))  # The steps may have changed them too.
        places.become(iterator, places.open_at(loader, place, rewind, _refuse, stream=stream))
        iterator._index_sampler.order.edits.keep_buffers(earlier)
        openings.rewind(now)


def _wind_forward(iterator: Any, place: places.Place) -> None:
    if not vars(iterator) or iterator._num_yielded > place["taken"]:
        raise Misfit("it was opened before the run was entered, or is not torch's own")
    _late(iterator).draws = Draws({}, place["draws"])
    places.load(iterator, place["taken"])
    if mark_of(iterator) != (place["taken"], place["order"]):
        _refuse("gives other batches, or has other workers, than before")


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
