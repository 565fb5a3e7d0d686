"""What kind of data `run.steps` was given, and so how a resume finds its place in it."""

import inspect
import itertools
import math
import operator
import sys
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from runmgr.data.libraries import is_bar, is_prepared, only_passes_on
from runmgr.objects import authors, iterators, openings, parts
from runmgr.objects.loaders import components, draws, orders, taps
from runmgr.tracked.kinds.stateful import has_state

END: Any = object()
_PASSING = enumerate, zip, itertools.islice
_SEQUENCES: tuple[Any, ...] = range(0), [], ()
_INERT = (
    *map(type, _SEQUENCES),
    *(type(iter(each)) for each in _SEQUENCES),
    itertools.count,
    itertools.repeat,
)


def without_bar(data: Any) -> Any:
    return without_bar(data.iterable) if is_bar(data) else data


def unwrapped(data: Any) -> Any:
    """The data itself, if it is inside a progress bar, or a loader that Accelerate has wrapped."""
    data = without_bar(data)
    is_wrapped = only_passes_on(data) and is_indexed(data.base_dataloader)
    return data.base_dataloader if is_wrapped else data


def is_indexed(data: Any) -> bool:
    """Whether it is torch's own loader, and lists of indices decide its batches."""
    if not issubclass(type(data), DataLoader) or isinstance(data.dataset, IterableDataset):
        return False
    is_watched = data._iterator is None or taps.tap_of(data._iterator) is not None
    is_torchs = type(data).__iter__ is DataLoader.__iter__ and taps.is_plain(data)
    return is_torchs and is_watched and not has_state(data)


def is_inert(data: Any) -> bool:
    """Whether iterating over it runs none of the user's code."""
    return type(data) in _INERT


def _leaves(data: Any) -> list[Any]:
    """What is read, beneath the wrappers that only pass batches on."""
    data = without_bar(data)
    if type(data) in _PASSING and (recipe := iterators.recipe(data)):
        return [
            leaf for each in recipe[1] if components.is_iterator(each) for leaf in _leaves(each)
        ]
    if inspect.isgenerator(data) and inspect.getgeneratorstate(data) == inspect.GEN_CREATED:
        owner = inspect.getgeneratorlocals(data).get("self")
        if data.__name__ == "__iter__" and (is_bar(owner) or is_prepared(owner)):
            return _leaves(owner)
    return [data]


def members(data: Any) -> list[Any]:
    """The loaders, and iterators over loaders, if all that is read can skip ahead."""
    found = [unwrapped(each) for each in _leaves(data) if not is_inert(each)]
    can_skip = (is_indexed(m) or bool((tap := taps.tap_of(m)) and tap.is_indexed) for m in found)
    has_one_pace = len(found) == 1 or prepared_in(data) is None
    return found if has_one_pace and all(can_skip) else []


def is_skippable(data: Any) -> bool:
    return bool(members(data))


def prepared_in(data: Any) -> Any:
    return next(filter(is_prepared, _leaves(data)), None)


def loaders_of(data: Any) -> list[Any]:
    """The loaders whose batches it passes on."""
    found = (tap.loader if (tap := taps.tap_of(e)) else unwrapped(e) for e in _leaves(data))
    return [each for each in found if isinstance(each, DataLoader)]


def to_store(data: Any) -> Any:
    """What a checkpoint holds of it. An iterator is opened anew, so its loaders stand for it."""
    data = without_bar(data)
    return loaders_of(data) if components.is_iterator(data) and is_skippable(data) else data


def with_stored(data: Any, stored: Any) -> Any:
    """The data, made to read what a resume has put back in place of `to_store(data)`."""
    bare = without_bar(data)
    if components.is_iterator(bare):
        for member, loader in zip(
            members(bare), stored if type(stored) is list else (), strict=False
        ):
            if tap := taps.tap_of(member):
                tap.bind(loader)
    elif bare is not data:
        data.iterable = stored
    return stored if bare is data and not components.is_iterator(bare) else data


def loaders_in(data: Any) -> list[Any]:
    """All that it holds."""
    return [each for each in components.parts(data) if issubclass(type(each), DataLoader)]


def most_batches(data: Any) -> float:
    """How many more a wrapper will give at most, if its loaders last."""
    data = without_bar(data)
    if is_inert(data):
        return operator.length_hint(data, sys.maxsize)
    if type(data) not in _PASSING or not (recipe := iterators.recipe(data)):
        return math.inf
    inner = [each for each in recipe[1] if components.is_iterator(each)]
    limits = list(map(most_batches, inner))
    if len(inner) > 1:
        with suppress(TypeError):
            limits += [len(each) - each._num_yielded for each in inner if taps.tap_of(each)]
    if type(data) is itertools.islice and len(recipe[1]) == 4 and recipe[1][2] is not None:
        limits.append(len(range(*recipe[1][1:])))
    return min(limits, default=0)


def place_keepers(data: Any) -> list[Any]:
    """torchdata's samplers, whose state is only a place in the pass. Skipping replaces it."""
    return [each for each in order_sources(data) if orders.is_torchs(each) and has_state(each)]


def order_sources(data: Any) -> list[Any]:
    """The samplers and what they hold."""
    loaders = loaders_of(data) if is_skippable(data) else []
    return [each for loader in loaders for each in orders.order_sources(loader)]


def readers(data: Any) -> list[Any]:
    """The objects that reading a pass may change, and that decide what it gives."""
    if is_skippable(data):
        return [each for loader in loaders_of(data) for each in orders.opening_sources(loader)]
    data = unwrapped(data)
    if (holder := state_holder(data)) is not None or is_inert(data):
        found = [each for loader in loaders_of(data) for each in orders.order_sources(loader)]
        return found + _with_globals(components.parts(own_stream(holder)))
    found = _with_globals(components.parts(data))
    opened = [tap.loader for tap in map(taps.tap_of, found) if tap and tap.loader is not None]
    found += [g for each in opened for g in orders.held_generators(each).values()]
    known = set(map(id, found))
    return found + [each for each in read_at_opening(data) if id(each) not in known]


def read_at_opening(data: Any) -> list[Any]:
    loaders = loaders_of(data) if is_skippable(data) else loaders_in(data)
    return [each for loader in loaders for each in orders.read_at_opening(loader)]


def _with_globals(found: list[Any]) -> list[Any]:
    """Of the globals only generators and containers, as the rest is on `trial`."""
    more = components.with_globals(found)[len(found) :]
    return found + [e for e in more if draws.has_state(e) or type(e) in parts.CONTENT_TYPES]


def trial(data: Any) -> openings.Trial:
    """For a stream that a resume may have to read again."""
    if is_skippable(data) or is_inert(data):
        return openings.Trial()
    holder = state_holder(data := unwrapped(data))
    found = components.with_globals(
        components.parts(data if holder is None else own_stream(holder))
    )
    return openings.Trial(found, components.arrays(found) if holder is None else ())


def own_generators(data: Any) -> dict[str, Any]:
    """Those of its loaders, and those that reading may draw from, as the steps may too."""
    found = {f"loader {index}": each.generator for index, each in enumerate(loaders_in(data))}
    return orders.with_others(found, () if state_holder(data) is not None else readers(data))


def state_holder(data: Any) -> Any:
    """The object whose `state_dict` holds the position in the data, or None."""
    if is_skippable(data):
        return None
    # Accelerate's loader has the methods even where it keeps no state.
    if has_state(data) and getattr(data, "use_stateful_dataloader", True):
        return data
    in_process = isinstance(data, DataLoader) and not data.num_workers
    return data.dataset if in_process and has_state(data.dataset) else None


def own_stream(holder: Any) -> Any:
    """The user's own object whose `state_dict` holds the position, if there is one."""
    found = holder.dataset if issubclass(type(holder), DataLoader) else holder
    return found if has_state(found) and authors.is_users(type(found)) else None


def workers_of(data: Any) -> int:
    return sum(each.num_workers for each in loaders_of(data))


def batch_size_of(data: Any) -> int | None:
    """The batch size, or None unless torch's code makes the batches, so that we can rebatch."""
    is_loader = issubclass(type(data), DataLoader)
    is_torchs = is_loader and type(data).__iter__.__module__.startswith(("torch.", "torchdata."))
    return orders.batch_size_of(data) if is_torchs else None


def length(data: Any) -> int | None:
    """The length in batches, or None if it is not known."""
    inner = unwrapped(data)
    if type(inner) is enumerate and len(found := members(inner)) == 1 == len(_leaves(inner)):
        inner = found[0] if most_batches(inner) == math.inf else inner
    # len() of a loader over an IterableDataset makes torch check it, and warn.
    if not (isinstance(inner, DataLoader) and isinstance(inner.dataset, IterableDataset)):
        with suppress(TypeError):
            return len(inner)
    return data.total if is_bar(data) and type(data.total) is int else None


def describe(data: Any) -> str:
    """For a message, such as "the DataLoader over Shards"."""
    over = f" over {type(data.dataset).__name__}" if isinstance(data, DataLoader) else ""
    kind = f"generator {data.__name__}" if inspect.isgenerator(data) else type(data).__name__
    return f"the {kind}{over}"
