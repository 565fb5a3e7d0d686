"""Reading an iterator that outlasts its pass. No replay can go back to where that pass began.

So it is unnamed state, as it would be if the steps called `next` on it.
"""

import inspect
from queue import Queue
from threading import Thread
from typing import Any

from runmgr.data.passes import Pass
from runmgr.data.readers import Reader
from runmgr.data.sources import END
from runmgr.objects import parts
from runmgr.objects.loaders import components
from runmgr.objects.parts import Treatment
from runmgr.tracked.unnamed import Unnamed


def in_globals(data: Any) -> list[Any]:
    """The iterators that its code finds by name."""
    found = components.parts(data)
    return components.iterators(*components.with_globals(found)[len(found) :])


def is_possible(data: Any, iterators: list[Any]) -> bool:
    """Opening it must run no code, and a checkpoint must be able to hold what it reads from."""
    opens = getattr(type(data), "__iter__", None)
    is_lazy = components.is_iterator(data) or inspect.isgeneratorfunction(opens)
    is_fed = any(issubclass(type(e), Thread | Queue) for e in components.parts(data))
    return is_lazy and not is_fed and all(map(_can_be_stored, iterators))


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
