"""Which things inside the tracked containers a resume's own code makes again.

Such a thing has an origin, and is loaded in place, because the code may hold it in other variables
too. Everything else in a checkpoint was put there by a training step, and is made anew. On a
resume, its place may hold something unrelated, such as a constant or a slice of the dataset, which
must not be overwritten.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from runmgr.state import plain, rng, sifting
from runmgr.state.records import SCALARS, children, key_name

# When and where a thing was first seen: the loop that was about to begin, and the thing's path.
Origin = tuple[str, str]
AS_TRACKED = ""  # In place of a loop: it was there in `restore`.

_WIDEST, _MOST = 256, 4096  # Items of each container, and in all, that `note` looks at.
_MUTABLE = (torch.Tensor, np.ndarray, Mapping, list, set, deque, *rng.GENERATOR_TYPES)
WHOLE = (torch.nn.Module, torch.optim.Optimizer)  # Their insides count as one thing.


class _Seen(NamedTuple):
    address: int
    get: Callable[[], Any]
    is_view: bool
    attributes: frozenset[str]


def walk(
    roots: Mapping[str, Any], apart: Container[int], widest: int | None = None
) -> Iterator[tuple[str, Any]]:
    """The path and value of all that the roots hold, breadth first.

    Without `widest`, a large container's items are left out if they are data that nothing else
    holds. No code could tell whether those are loaded in place.
    """
    pending, seen = deque(roots.items()), set(map(id, roots.values()))
    while pending:
        path, value = pending.popleft()
        yield path, value
        if isinstance(value, (deque, *WHOLE, *rng.GENERATOR_TYPES)):
            continue
        if widest is None:
            items = sifting.notable(value, counts_held=True)
        else:
            first = enumerate(itertools.islice(children(value), widest))
            items = ((key, key_name(key, index), item) for index, (key, item) in first)
        for _, name, item in items:
            if type(item) not in SCALARS and id(item) not in seen and id(item) not in apart:
                seen.add(id(item))
                pending.append((f"{path}/{name}", item))


class Origins:
    """The origins of the live things. A thing gets the same origin in every attempt."""

    def __init__(self) -> None:
        self._seen: dict[Origin, _Seen] = {}
        self._origins: dict[int, Origin] = {}
        self._sifted: set[str] = set()  # Tracked since the last look, and with large containers.
        self.supplied: dict[str, Any] = {}  # By path: code and resources, as they were tracked.
        self.supplied_paths: dict[int, str] = {}

    def of(self, value: Any) -> Origin | None:
        origin = self._origins.get(id(value))
        return origin if origin and self._seen[origin].get() is value else None

    def ids(self) -> Collection[int]:
        """Of all the things that have an origin, and of some that have been freed since."""
        return self._origins.keys()

    def find(self, origin: Origin) -> Any:
        return seen.get() if (seen := self._seen.get(origin)) else None

    def first_attributes(self, value: Any) -> frozenset[str]:
        origin = self.of(value)
        return self._seen[origin].attributes if origin else frozenset()

    def give(self, origin: Origin, value: Any) -> None:
        if self.of(value):
            return
        self._forget(origin)
        is_array = isinstance(value, torch.Tensor | np.ndarray)
        has_attributes = origin[0] == AS_TRACKED and plain.is_plain(type(value))
        self._origins[id(value)] = origin
        self._seen[origin] = _Seen(
            id(value),
            weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value,
            is_array and getattr(value, "_base", getattr(value, "base", None)) is not None,
            frozenset(plain.attributes(value) if has_attributes else ()),
        )

    def _forget(self, origin: Origin) -> None:
        if (seen := self._seen.pop(origin, None)) and self._origins.get(seen.address) == origin:
            del self._origins[seen.address]

    def begin(self, name: str, root: Any, apart: Container[int]) -> None:
        for path, value in walk({name: root}, apart):
            if sifting.is_large(value):
                self._sifted.add(name)
            if _is_mutable(value):
                self.give((AS_TRACKED, path), value)
            elif plain.is_supplied(type(value)):
                self.add_supplied(path, value)

    def add_supplied(self, path: str, value: Any) -> None:
        self.supplied_paths.pop(id(self.supplied.get(path)), None)
        self.supplied[path], self.supplied_paths[id(value)] = value, path

    def _look(self, roots: Mapping[str, Any], apart: Container[int]) -> list[tuple[str, Any]]:
        found = itertools.islice(walk(roots, apart, _WIDEST), _MOST)
        return [(path, value) for path, value in found if _is_mutable(value)]

    def note(self, stretch: str, roots: Mapping[str, Any], apart: Container[int]) -> None:
        present = set()
        for path, value in self._look(roots, apart):
            self.give((stretch, path), value)
            present.add(self.of(value))
        for origin in [each for each in self._seen if each[0] != AS_TRACKED]:
            if origin not in present:
                self._forget(origin)
        # Since `begin` left them out, the code may have put some of those items into variables.
        sifted, self._sifted = {name: roots[name] for name in roots if name in self._sifted}, set()
        for path, value in walk(sifted, apart):
            if _is_mutable(value) and self.find((AS_TRACKED, path)) is None:
                self.give((AS_TRACKED, path), value)

    def expect(self, stored: Iterable[Origin], name: str, root: Any, apart: Container[int]) -> None:
        """Give their stored origins to things that the code has made since the last `note`."""
        later = {origin[1]: origin for origin in stored if origin[0] != AS_TRACKED}
        for path, value in self._look({name: root}, apart) if later else ():
            if path in later:
                self.give(later[path], value)

    def has_lost_shared(self, present: Container[Origin], name: str) -> bool:
        """Whether a tensor has left this container, although its memory is still in use."""
        return any(
            origin not in present
            and origin[1].startswith(f"{name}/")
            and (seen.is_view or isinstance(seen.get(), torch.Tensor | np.ndarray))
            for origin, seen in self._seen.items()
        )


def _is_mutable(value: Any) -> bool:
    kind: type = type(value)
    return plain.is_plain(kind) or (isinstance(value, _MUTABLE) and not plain.is_supplied(kind))
