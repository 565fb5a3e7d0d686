"""The place of an iterator: one that is written in C, a generator, or a DataLoader's."""

import copy
import ctypes
import functools
import gc
import itertools
import operator
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import GeneratorType
from typing import Any

import torch
import xxhash
from torch.utils.data import IterableDataset

from runmgr import pulse
from runmgr.errors import Misfit
from runmgr.objects import frames, rng

_MOST_TURNS = 10_000  # Of a generator, on the way to the `yield` at which it stood.
_CPU = torch.device("cpu")

# Iterators that are written in C.

MAKERS: dict[str, Any] = {
    each.__name__: each
    for each in (iter, reversed, enumerate, zip, map, filter, *vars(itertools).values())
    if each is iter or (isinstance(each, type) and hasattr(each, "__next__"))
}
# Python has no way to set these counts. They are the words at these places after the header.
_COUNTERS: dict[type, tuple[int, ...]] = {
    enumerate: (0,),
    itertools.count: (0,),
    itertools.islice: (1, 4),
}


def _counters(iterator: Any) -> list[ctypes.c_ssize_t]:
    start, size = id(iterator) + object.__basicsize__, ctypes.sizeof(ctypes.c_ssize_t)
    places = _COUNTERS.get(type(iterator), ())
    return [ctypes.c_ssize_t.from_address(start + place * size) for place in places]


@functools.cache
def _are_counters_known() -> bool:
    next(sliced := itertools.islice(itertools.repeat(0), 4, 99, 7))
    probes: Any = enumerate((), 23), itertools.count(29), sliced
    return [each.value for probe in probes for each in _counters(probe)] == [23, 29, 11, 5]


def counts(iterator: Any) -> list[int]:
    """How far an `enumerate`, a `count` or an `islice` has counted."""
    return [each.value for each in _counters(iterator)] if _are_counters_known() else []


def set_counts(iterator: Any, values: list[int]) -> None:
    if len(values) != len(counters := _counters(iterator)) or not _are_counters_known():
        raise Misfit(f"this Python hides the count of {type(iterator).__name__}")
    for counter, value in zip(counters, values, strict=True):
        counter.value = value


def recipe(iterator: Any) -> list[Any]:
    """The name of what makes such an iterator, its arguments and its state. Empty if unknown."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # From itertools, in Python 3.12.
        try:
            maker, arguments, *state = iterator.__reduce__()
        except TypeError:
            return []
    name = getattr(maker, "__name__", "")
    is_known = MAKERS.get(name) is maker
    return [name, arguments, [each for each in state if each is not None]] if is_known else []


def made(name: str, arguments: tuple[Any, ...], state: list[Any]) -> Any:
    iterator = MAKERS[name](*arguments)
    for each in state:
        iterator.__setstate__(each)
    return iterator


def move_to(live: Any, wanted: Any) -> bool:
    """Bring `live` to the place of `wanted`, if both read the same things. Returns if they do."""
    if type(live) is not type(wanted) or not (now := recipe(live)):
        return False
    _, arguments, state = recipe(wanted)
    if type(live) is type(iter(range(0))):
        ahead = operator.length_hint(live) - operator.length_hint(wanted)
        if ahead < 0 or now[1][0][-1:] != arguments[0][-1:]:
            return False
        next(itertools.islice(live, ahead, ahead), None)
        return True
    sources = [[a for a in each if type(a) is not int] for each in (now[1], arguments)]
    if len(sources[0]) != len(sources[1]) or not all(map(operator.is_, *sources)):
        return False
    if type(live) in _COUNTERS:
        set_counts(live, counts(wanted))
    else:
        for each in state:
            live.__setstate__(each)
    return True


# Generators.


def variables_of(generator: GeneratorType) -> dict[str, Any]:
    """Those that it can still read. One that is running is among the program's frames instead."""
    if generator.gi_running or (frame := generator.gi_frame) is None:
        return {}
    live = frames.readable(frame.f_code, frame.f_lasti)
    return {k: v for k, v in frames.own_variables(frame).items() if live is None or k in live}


def assign(generator: GeneratorType, name: str, value: Any) -> None:
    if generator.gi_frame is not None:
        frames.assign(generator.gi_frame, {name: value})


def loops_of(generator: GeneratorType) -> list[Any]:
    """The iterators that its `for` loops are reading."""
    if generator.gi_running or generator.gi_frame is None:
        return []
    named = set(map(id, frames.own_variables(generator.gi_frame).values()))
    held = gc.get_referents(generator)
    return [each for each in held if hasattr(type(each), "__next__") and id(each) not in named]


def require_loops(generator: GeneratorType, loops: list[Any]) -> None:
    if list(map(id, loops_of(generator))) != list(map(id, loops)):
        raise Misfit("it is a generator, in a loop that cannot be brought to its place")


def offset_of(generator: GeneratorType) -> int | str:
    if generator.gi_running:
        return "running"
    return "ended" if generator.gi_frame is None else generator.gi_frame.f_lasti


def advance(generator: GeneratorType, offset: int | str) -> None:
    """Run it to the same `yield`. Its variables and loops are put back after that."""
    if offset == "ended":
        generator.close()
    for _ in range(_MOST_TURNS):
        if offset_of(generator) in (offset, "ended", "running"):
            break
        next(generator, None)
    if offset_of(generator) != offset:
        raise Misfit("it is a generator that does not come to the same `yield` again")


# An iterator over a DataLoader.

_OPENING = "runmgr_opening"


class _Opening:
    """How a pass over a DataLoader began. It stands between the iterator and its sampler."""

    def __init__(self, iterator: Any, loader: Any, before: Any) -> None:
        self._loader = loader
        if loader is not None and loader.persistent_workers:  # The loader holds its iterator.
            self._loader = weakref.ref(loader)
        self.before = before  # The random state as the pass was opened,
        self.first: Any = None  # and as it first asked its sampler, which may draw only then.
        self.order = xxhash.xxh3_64()
        self._indices = iterator._sampler_iter
        iterator._sampler_iter = vars(iterator)[_OPENING] = self

    @property
    def loader(self) -> Any:
        return self._loader() if isinstance(self._loader, weakref.ref) else self._loader

    def __next__(self) -> Any:
        self.first = self.first or _random_state(self.loader)
        indices = next(self._indices)
        self.order.update(repr(indices).encode())
        return indices


def _generators(loader: Any) -> list[Any]:
    owners = loader, getattr(loader, "sampler", None)
    return [each for owner in owners if (each := getattr(owner, "generator", None)) is not None]


def generators_of(iterator: Any) -> list[Any]:
    """Those of the DataLoader that it reads, if it is such an iterator."""
    opening = getattr(iterator, "__dict__", {}).get(_OPENING)
    return _generators(opening.loader) if opening else []


def _random_state(loader: Any) -> list[Any]:
    return [rng.capture(_CPU, alone=False), *map(rng.generator_state, _generators(loader))]


def _set_random_state(loader: Any, state: list[Any]) -> None:
    rng.apply(state[0], _CPU, alone=False)
    for generator, own in zip(_generators(loader), state[1:], strict=False):
        rng.set_generator_state(generator, own)


def noting_openings(open_pass: Callable[[Any], Any]) -> Callable[[Any], Iterator[Any]]:
    """Wraps `DataLoader.__iter__`, so that a resume can open the same pass again."""

    @functools.wraps(open_pass)
    def noted(loader: Any) -> Iterator[Any]:
        before = _random_state(loader)
        if hasattr(iterator := open_pass(loader), "_sampler_iter"):
            _Opening(iterator, loader, before)
        return iterator

    return noted


def _opening(iterator: Any) -> _Opening:
    """One that was opened before the run was entered is watched from now on."""
    return vars(iterator).get(_OPENING) or _Opening(iterator, None, None)


def loader_of(iterator: Any) -> list[Any]:
    return [_opening(iterator).loader] if vars(iterator) else []


def place_in_pass(iterator: Any) -> dict[str, Any]:
    opening, start = _opening(iterator), vars(iterator).get("runmgr_start")
    return {
        "taken": iterator._num_yielded,
        "workers": iterator._num_workers,
        "order": opening.order.intdigest(),
        "random": copy.deepcopy([opening.before, opening.first]),
        "has_random_workers": bool(start and start.has_drawn.value),
    }


def wind(iterator: Any, loader: Any, place: dict[str, Any]) -> None:
    """Bring it to that place. It may be blank, or in another pass."""
    (before, first), taken = place["random"], place["taken"]
    if place["has_random_workers"]:
        raise Misfit("its persistent workers draw random numbers; set persistent_workers=False")
    is_on_the_way = (
        vars(iterator)
        and _opening(iterator).loader is loader
        and rng.is_same(_opening(iterator).before, before)
        and rng.is_same(_opening(iterator).first or first, first)
        and iterator._num_yielded <= taken
    )
    if not is_on_the_way:
        _reopen(iterator, loader, before)
    if first and not _opening(iterator).first:
        _set_random_state(loader, first)
    must_load = iterator._num_workers or isinstance(iterator._dataset, IterableDataset)
    while iterator._num_yielded < taken:
        pulse.beat()
        if next(iterator if must_load else iterator._sampler_iter, iterator) is iterator:
            break
        iterator._num_yielded += not must_load
    now = place_in_pass(iterator)
    if any(now[key] != place[key] for key in ("taken", "workers", "order")):
        raise Misfit("its DataLoader gives other batches, or has other workers, than before")


def _reopen(iterator: Any, loader: Any, before: Any) -> None:
    if loader is None:
        raise Misfit("it was opened before the run was entered")
    _set_random_state(loader, before)
    if (fresh := iter(loader)) is iterator:
        return
    if type(fresh) is not type(iterator):
        raise Misfit("its DataLoader has other workers than before")
    iterator.__dict__, fresh.__dict__ = vars(fresh), vars(iterator) or {"_shutdown": True}
    if loader._iterator is fresh:
        loader._iterator = iterator
