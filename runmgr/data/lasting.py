"""Reading an iterator that outlasts its pass. No replay can go back to where that pass began.

So it is unnamed state, as it would be if the steps called `next` on it.
"""

import inspect
from queue import Queue
from threading import Thread
from types import GeneratorType
from typing import Any

from torch.utils.data import IterableDataset

from runmgr.data.passes import Pass
from runmgr.data.readers import Reader
from runmgr.data.sources import END
from runmgr.objects import authors, parts, services
from runmgr.objects.baseline import Baseline
from runmgr.objects.loaders import components
from runmgr.objects.parts import Treatment
from runmgr.tracked.unnamed import Unnamed
from runmgr.usercode import is_users_file


def by_name(data: Any) -> list[Any]:
    """The iterators that its code names, as globals or as attributes of the user's objects."""
    found = components.parts(data)
    own = [each for each in found if authors.is_users(type(each))]
    opening = (getattr(type(each), name, None) for each in own for name in ("__iter__", "__next__"))
    functions, named = [each for each in (*found, *opening) if inspect.isfunction(each)], []
    for function in functions:  # It grows.
        named += (called := components.called_on(function))
        functions += [each for each in called if inspect.isfunction(each) and each not in functions]
    names = {name for each in functions for name in each.__code__.co_names}
    named += [v for each in own for k, v in components.attributes(each).items() if k in names]
    known = set(map(id, components.iterators(data)))
    return [each for each in components.iterators(*named) if id(each) not in known]


def may_start_over(data: Any) -> bool:
    """Whether it is an iterator whose `__iter__` does more than return it. A resume can tell."""
    opens: Any = getattr(type(data), "__iter__", None)
    is_own = inspect.isfunction(opens) and authors.is_users(opens)
    return components.is_iterator(data) and is_own and bool(opens.__code__.co_names)


def is_possible(data: Any, iterators: list[Any], baseline: Baseline) -> bool:
    """Whether a checkpoint can hold it, and what it reads from."""
    opens: Any = getattr(type(data), "__iter__", None)
    is_own = inspect.isfunction(opens) and authors.is_users(opens)
    if not (components.is_iterator(data) or inspect.isgeneratorfunction(opens) or is_own):
        return False
    found = components.parts(data)
    # A loader's iterator finds its place by reading its dataset again.
    streams = (e for e in found if e is not data and issubclass(type(e), IterableDataset))
    is_fed = any(issubclass(type(each), Thread | Queue) for each in found)
    is_stored = all(_can_be_stored(each, baseline) for each in iterators)
    return is_stored and not (is_fed or any(map(by_name, streams)))


def _can_be_stored(iterator: Any, baseline: Baseline) -> bool:
    if type(iterator) is GeneratorType and (frame := iterator.gi_frame):
        is_bar = services.is_listed(frame.f_globals.get("__name__", ""))
        is_old = baseline.number_of(iterator) is not None
        return is_bar or is_old or is_users_file(frame.f_code.co_filename)
    is_builtin = parts.shape_of(type(iterator)).role is Treatment.ITERATOR
    return is_builtin or isinstance(iterator, parts.MOVING) or components.is_own(iterator)


class Held(Reader):
    """A resume puts the iterator back as it goes live, so nothing is fetched before a step."""

    def __init__(self, unnamed: Unnamed, current: Pass) -> None:
        super().__init__(current)
        self._unnamed = unnamed

    def look_ahead(self, size: int) -> bool:
        iterator, fetched = stream = self._unnamed.stream
        while len(fetched) < size and iterator is not None:
            if (batch := next(iterator, END)) is END:
                stream[0] = iterator = None  # Some would begin the next pass if asked again.
            else:
                fetched.append(batch)
        return bool(fetched)

    def _batches_of_step(self, size: int) -> list[Any]:
        self.look_ahead(size)
        fetched = self._unnamed.stream[1]
        batches, fetched[:size] = fetched[:size], []
        return batches
