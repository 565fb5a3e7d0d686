"""Records: stand-ins for the parts of a stored state that need live objects to be rebuilt."""

import enum
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from runmgr.state import plain

SCALARS = frozenset({int, float, str, bool, type(None)})


class Placeholder(enum.Enum):
    TRACKED = "tracked"  # A container's item that is stored under a name of its own.
    LAZY = "lazy"  # A lazy module's tensor that has no shape yet.
    COLUMNS = "columns"  # The only key of a stored mapping whose items are packed.


@dataclass(eq=False)
class Instance:
    """An object as its attributes."""

    class_name: str
    tag: str = "object"
    fields: dict[str, Any] = field(default_factory=dict)
    content: Any = None  # Its items, if its class extends a builtin container.
    deleted: list[str] = field(default_factory=list)  # Attributes that it had when it was tracked.
    is_own_dict: bool = False  # As after `self.__dict__ = self`.


@dataclass(eq=False)
class Reference:
    """A tracked object, or a tracked module's tensor, in another object's state."""

    name: str
    is_part: bool = False  # A container's item that is named after its place in it.
    is_detached: bool = False  # Another tensor on the same memory.


@dataclass(eq=False)
class Supplied:
    """Code or a resource, which is not stored."""

    description: str
    path: str | None = None  # Where it was when it was tracked.


@dataclass(eq=False)
class Leaf:
    """A tensor that is trained, or a Parameter."""

    data: Any
    is_parameter: bool
    requires_grad: bool
    grad: Any


@dataclass(eq=False)
class Generator:
    """A random generator."""

    family: str
    state: Any


@dataclass(eq=False)
class Link:
    """A weak reference to `target`, or else its bound method."""

    target: Any
    method: str | None


@dataclass(eq=False)
class Window:
    """A view into a tensor or an array that is stored too. Its numbers count elements."""

    base: Any
    offset: int
    shape: list[int]
    strides: list[int]

    def onto(self, base: Any) -> Any:
        if isinstance(base, torch.Tensor):
            offset = int(base.storage_offset()) + self.offset
            source = base.detach() if base.requires_grad else base
            return source.as_strided(self.shape, self.strides, offset)
        strides = [stride * base.itemsize for stride in self.strides]
        return np.ndarray(self.shape, base.dtype, base, self.offset * base.itemsize, strides)


@dataclass(eq=False)
class Packable:
    """Marks a value outside a tracked container as one that may be packed. It is stored bare."""

    value: Any


class Members(set[Any]):
    """A stored set, with the order of its items and the table size that gave that order."""

    order: list[Any]
    size: int


class Packed(list[Any]):
    """All the items of a stored container, by column. It is that container's only item.

    As a list it holds the loose values, so a walk over stored state meets those and no others.
    """

    length: int  # Of the container.
    columns: list[dict[str, Any]]
    places: list[list[str]]  # The keys that lead from the container to each loose value.
    blocks: list[tuple[torch.Tensor, Any]]  # Each with the NumPy dtype of its bytes.
    classes: list[Any]  # Of namedtuples.
    links: list[int]  # Two blocks: the things that are also stored elsewhere, and their ids.
    shared: dict[int, Any]  # By id, what occurs twice in the file and has a node of its own.
    place: Callable[[torch.Tensor, str], torch.Tensor] | None


RECORDS = (Instance, Reference, Supplied, Leaf, Generator, Link, Window, Packed)


def packed_in(container: Any) -> Packed | None:
    """What stands for the items of this stored container, if they are packed."""
    if isinstance(container, Members):
        container = container.order
    elif isinstance(container, dict):
        container = dict.values(container)
    elif isinstance(container, np.ndarray):
        container = container.flat[:1]
    elif not isinstance(container, list | tuple | deque):
        return None
    return first if len(container) == 1 and type(first := next(iter(container))) is Packed else None


def key_name(key: Any, index: int) -> Any:
    """A key as it appears in a path. An object's repr may change, so its position is used."""
    return key if type(key) in SCALARS or isinstance(key, enum.Enum) else f"#{index}"


def children(value: Any) -> Iterable[tuple[Any, Any]]:
    """The items and attributes of a live value, or of a stored one."""
    kind: type = type(value)
    if kind in SCALARS or isinstance(value, torch.Tensor):
        return ()
    if kind is dict:
        return value.items()
    if kind is list or isinstance(value, tuple):
        return enumerate(value)
    if kind is Window:
        return [("base", value.base)]
    if kind is Instance:
        return [*children(value.content), *value.fields.items()]
    if not plain.is_plain(kind) or (
        isinstance(value, MutableMapping) and not isinstance(value, dict)
    ):
        return _items(value)
    return [*_items(value), *plain.attributes(value).items()]


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, MutableMapping) and not plain.is_supplied(type(value)):
        return value.items()
    return enumerate(value) if isinstance(value, list | deque) else ()


def everything_in(value: Any) -> Iterator[Any]:
    pending, seen = [value], set()
    while pending:
        if id(value := pending.pop()) not in seen:
            seen.add(id(value))
            yield value
            pending += [item for _, item in children(value) if type(item) not in SCALARS]
