"""Finding the few items of a large live container that are more than data of its own."""

import enum
import itertools
import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from runmgr.state import bulk, plain
from runmgr.state.bulk import Numbers
from runmgr.state.records import SCALARS, children, key_name

_FEWEST = 4097  # Values in a column. Smaller containers are looked at item by item.
_DEEPEST = 8
_ATOMS = SCALARS | {bytes, complex}
_BASE = operator.attrgetter("base")


def is_large(container: Any) -> bool:
    return type(container) in (list, tuple, dict, OrderedDict) and bulk.has_many(container, _FEWEST)


def notable(container: Any, counts_held: bool = False) -> Iterable[tuple[Any, Any, Any]]:
    """The key, the name in a path, and the value of each child, except those that are only data.

    Only a large container has any left out. With `counts_held`, data is not left out if any of it
    may also be reached from outside the container, through a variable or through its memory.
    """
    pairs: Iterable[tuple[int, tuple[Any, Any]]] = enumerate(children(container))
    if is_large(container):
        with bulk.no_collection():
            found = _Sieve(container, counts_held).is_notable.tolist()
        pairs = itertools.compress(pairs, found)
    return ((key, key_name(key, index), item) for index, (key, item) in pairs)


class _Sieve:
    """One pass over all that a container leads to, a level at a time."""

    def __init__(self, container: Any, counts_held: bool) -> None:
        self._counts_held = counts_held
        self.is_notable = np.zeros(len(container), bool)
        self._met = bulk.ids_of([container])  # Ordered.
        self._uses: list[Numbers] = []  # An id for each reference that was followed.
        self._things: list[Any] = []
        self._owners: list[Numbers] = []  # For each thing, the first item that leads to it.
        self._views: list[tuple[Numbers, Numbers]] = []  # The id of each one's base, and its item.
        self._foreign: list[Numbers] = []  # Ids of arrays whose memory is not NumPy's own.
        self._descend(list(container.values() if isinstance(container, dict) else container))
        if counts_held and self._things:
            self._mark_held()

    def _descend(self, values: list[Any]) -> None:
        owners = np.arange(len(values))
        for _ in range(_DEEPEST):
            below: list[Any] = []
            their_owners = [owners[:0]]
            for kind, at, alike in bulk.grouped(values, type):
                if kind not in _ATOMS and not issubclass(kind, np.number | np.bool_ | enum.Enum):
                    things, own = self._new(alike, owners[at])
                    rows = self._rows(kind, things, own) if things else []
                    their_owners += [np.repeat(own, list(map(len, rows)))] if rows else []
                    below += itertools.chain.from_iterable(rows)
            values, owners = below, np.concatenate(their_owners)
        self.is_notable[owners] = True

    def _new(self, values: list[Any], owners: Numbers) -> tuple[list[Any], Numbers]:
        self._uses.append(ids := bulk.ids_of(values))
        distinct, first = np.unique(ids, return_index=True)
        is_new = ~bulk.search(self._met, distinct)[0]
        self._met = np.sort(np.concatenate([self._met, distinct[is_new]]), kind="stable")
        things = bulk.taken(values, at := np.sort(first[is_new]))
        self._things += things
        self._owners.append(owners[at])
        return things, owners[at]

    def _rows(self, kind: type, things: list[Any], owners: Numbers) -> list[Any]:
        """What each of these things holds."""
        if kind is np.ndarray:
            if self._counts_held:
                self._note_views(things, owners)
            return []
        if kind is torch.Tensor:
            # Nothing shows whether another tensor or an array shares a tensor's memory.
            is_trained = np.fromiter(map(operator.attrgetter("requires_grad"), things), bool)
            self.is_notable[owners[is_trained | self._counts_held]] = True
            return []
        if kind in (list, tuple, deque):
            return things
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return list(map(tuple, map(tuple.__iter__, things)))
        if kind in (dict, OrderedDict):
            return list(map(kind.values, things))
        is_special = plain.content_type(kind) or issubclass(kind, Mapping)
        if plain.is_plain(kind) and not (is_special or hasattr(kind, "state_dict")):
            return list(map(dict.values, plain.attributes_of_each(things)))
        self.is_notable[owners] = True
        return []

    def _note_views(self, arrays: list[Any], owners: Numbers) -> None:
        """Whoever holds the array that owns their memory can reach all of them."""
        for kind, at, bases in bulk.grouped(list(map(_BASE, arrays)), type):
            if kind is np.ndarray:
                self._views.append((bulk.ids_of(bases), owners[at]))
                owning, own = self._new(bases, owners[at])
                self._note_views(owning, own)
            elif kind not in (type(None), bytes):
                self._foreign.append(bulk.ids_of(arrays)[at])
                self.is_notable[owners[at]] = True

    def _mark_held(self) -> None:
        """A thing with more references than the container accounts for has a holder outside it."""
        uses, ids = np.sort(np.concatenate(self._uses)), bulk.ids_of(self._things)
        inside = np.searchsorted(uses, ids, side="right") - np.searchsorted(uses, ids)
        self._things.append(object())  # Its count is that of a thing which only this list holds.
        counts = bulk.numbers(map(sys.getrefcount, self._things), len(self._things))
        is_held = counts[:-1] - counts[-1] > inside
        self.is_notable[np.concatenate(self._owners)[is_held]] = True
        reachable = np.sort(np.concatenate([ids[is_held], *self._foreign]))
        for bases, owners in self._views:
            self.is_notable[owners[bulk.search(reachable, bases)[0]]] = True
