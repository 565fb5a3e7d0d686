"""An iterator over a DataLoader that the program holds, as a part of its state."""

import array
import functools
from contextlib import suppress
from typing import Any

import xxhash
from torch.utils.data.dataloader import _BaseDataLoaderIter

from runmgr.errors import Misfit
from runmgr.objects import digests, openings, parts
from runmgr.objects.loaders import orders, places, taps
from runmgr.objects.loaders.draws import Draws

_LATE = "runmgr_late"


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


def mark_of(iterator: Any) -> Any:
    """What differs once it has moved."""
    if (tap := taps.tap_of(iterator)) is None or tap.order is None:
        return iterator._num_yielded, _late(iterator).order.intdigest()
    return iterator._num_yielded, tap.order.opening


def place_of(iterator: Any) -> places.Place:
    if (tap := taps.tap_of(iterator)) and tap.order:
        return places.place_of(iterator) | {"sources": openings.differing(tap.order.noted)}
    taken, order = mark_of(iterator)
    return {"taken": taken, "order": order, "draws": _late(iterator).draws.to_record()}


def _refuse(text: str) -> None:
    raise Misfit(f"its DataLoader {text}".rstrip("."))


def wind(iterator: Any, loader: Any, place: places.Place) -> None:
    """Bring it to that place. It may be blank, or in another pass."""
    if loader is None:
        _wind_forward(iterator, place)
    elif not (
        loader in taps.watch.placed
        and loader_of(iterator) == [loader]
        and mark_of(iterator) == (place["taken"], place["opening"])
    ):
        rewind = functools.partial(
            openings.rewind, [openings.Earlier(*e) for e in place["sources"]]
        )
        now = openings.note(orders.opening_sources(loader))  # The steps may have changed them too.
        places.become(iterator, places.open_at(loader, place, rewind, _refuse))
        openings.rewind(openings.Earlier(*each) for each in openings.differing(now))


def _wind_forward(iterator: Any, place: places.Place) -> None:
    if not vars(iterator) or iterator._num_yielded > place["taken"]:
        raise Misfit("it was opened before the run was entered, or is not torch's own")
    _late(iterator).draws = Draws({}, place["draws"])
    places.load(iterator, place["taken"])
    if mark_of(iterator) != (place["taken"], place["order"]):
        _refuse("gives other batches, or has other workers, than before")


_LOADER = parts.Facet(loader_of, lambda iterator, loader: None)
_PLACE = parts.Facet(
    lambda iterator: (*loader_of(iterator), place_of(iterator)),
    lambda iterator, data: wind(iterator, *data),
    digest=lambda iterator: digests.of_pickle(mark_of(iterator)),
)
parts.SHAPES.append(
    (_BaseDataLoaderIter, parts.Shape(parts.Treatment.OBJECT, None, _LOADER, _PLACE))
)
