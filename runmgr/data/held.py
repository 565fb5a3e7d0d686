"""Reading an iterator that outlasts its pass. No replay can go back to where that pass began.

So it is unnamed state, as it would be if the steps called `next` on it.
"""

import inspect
from queue import Queue
from threading import Thread
from typing import Any

from torch.utils.data import IterableDataset

from runmgr.data.passes import Pass
from runmgr.data.readers import Reader
from runmgr.data.sources import END
from runmgr.objects import parts
from runmgr.objects.loaders import components
from runmgr.objects.parts import Treatment
from runmgr.tracked.unnamed import Unnamed


def by_name(data: Any) -> list[Any]:
    """The iterators that its code names, as globals or as attributes of the user's objects."""
    found = components.parts(data)
    own = [each for each in found if parts.is_users(type(each))]
    opening = (getattr(type(each), "__iter__", None) for each in own)
    functions = (each for each in (*found, *opening) if inspect.isfunction(each))
    names = {name for each in functions for name in each.__code__.co_names}
    named = (v for each in own for k, v in components.attributes(each).items() if k in names)
    return components.iterators(*named, *components.with_globals(found)[len(found) :])


def is_possible(data: Any, iterators: list[Any]) -> bool:
    """Whether a checkpoint can hold it, and what it reads from."""
    opens: Any = getattr(type(data), "__iter__", None)
    is_own = inspect.isfunction(opens) and parts.is_users(opens)
    if not (components.is_iterator(data) or inspect.isgeneratorfunction(opens) or is_own):
        return False
    found = components.parts(data)
    # A loader's iterator finds its place by reading its dataset again.
    streams = (e for e in found if e is not data and issubclass(type(e), IterableDataset))
    is_fed = any(issubclass(type(each), Thread | Queue) for each in found)
    return not (is_fed or any(map(by_name, streams))) and all(map(_can_be_stored, iterators))


def _can_be_stored(iterator: Any) -> bool:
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
