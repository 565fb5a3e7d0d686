"""Records: stand-ins for the parts of a stored state that need live objects to be rebuilt."""

import enum
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from runmgr.objects import parts
from runmgr.objects.leaves import Leaf
from runmgr.objects.parts import SCALARS, Treatment
from runmgr.tensors import layouts, sharded

FACTORIES = int, float, list, dict, set  # Those that a stored defaultdict knows by name.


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
    data: list[Any] = field(default_factory=list)  # Its data, if its class has any.
    kind: Any = None  # A record of its class, if the name is not enough.


@dataclass(eq=False)
class Derived:
    """A tensor, an array or another builtin value that has attributes, or is of a subclass."""

    class_name: str
    data: Any
    attributes: dict[str, Any]
    kind: Any = None  # As an Instance's.


@dataclass(eq=False)
class Kept:
    """An object of the baseline, which the resumed program has made again."""

    path: list[str]
    kind: str | None  # Its class's name. None stands for the list of its items, as they were.


@dataclass(eq=False)
class Delta:
    """How an object of the baseline has changed."""

    target: Any
    attributes: dict[str, Any]  # Those that were assigned,
    deleted: list[str]  # and those that are gone.
    items: Any  # All of a sequence's, or those of a mapping that were assigned. None if unchanged.
    removed: list[Any]  # A mapping's keys that are gone, each with the position that it had,
    order: list[Any] | None  # and all of its keys, if their order has changed.
    data: list[Any]  # Empty if unchanged.


@dataclass(eq=False)
class Composed:
    """A value that is made from others: a closure, a bound method, an iterator or the like."""

    how: str
    pieces: list[Any]


@dataclass(eq=False)
class Weight:
    """A new tensor of a named module, whose values that module's file holds."""

    shape: list[int]
    dtype: torch.dtype
    is_parameter: bool
    place: torch.Tensor  # Empty, and on the same device.
    layout: layouts.Layout = None


@dataclass(eq=False)
class Whole:
    """Marks an object whose content is stored, although the baseline has it. It is stored bare."""

    value: Any


@dataclass(eq=False)
class Later:
    """Marks values that are known only as those before them are encoded. Stored as a list."""

    values: Iterable[Any]


@dataclass(eq=False)
class Reference:
    """A tracked object, or a tracked module's tensor, in another object's state."""

    name: str
    is_part: bool = False  # A container's item that is named after its place in it.
    is_detached: bool = False  # Another tensor on the same memory.


@dataclass(eq=False)
class Supplied:
    """Code, a service or an object that is written in C. The resumed program must have it."""

    description: str
    path: list[str] | str | None = None  # In the baseline. Format 2 has it as one text.
    content: int | None = None  # The digest of an object that is written in C; -1 if it has none.
    name: str | None = None  # A logger's.


@dataclass(eq=False)
class Generator:
    """A random generator."""

    family: str
    state: Any


@dataclass(eq=False)
class Link:
    """In format 2: a weak reference to `target`, or else its bound method."""

    target: Any
    method: str | None


@dataclass(eq=False)
class Window:
    """A view into a tensor or an array that is stored too. Its numbers count elements."""

    base: Any
    offset: int
    shape: list[int]
    strides: list[int]
    dtype: Any = None  # NumPy's or torch's, if it is not the base's. The numbers then count bytes.

    def onto(self, base: Any) -> Any:
        if self.dtype is not None:
            return self._onto_bytes(_bytes_of(base))
        if isinstance(base, torch.Tensor):
            offset = int(base.storage_offset()) + self.offset
            source = base.detach() if base.requires_grad else base
            return source.as_strided(self.shape, self.strides, offset)
        strides = [stride * base.itemsize for stride in self.strides]
        memory = base if base.flags.c_contiguous else base.ravel("K")
        return np.ndarray(self.shape, base.dtype, memory, self.offset * base.itemsize, strides)

    def _onto_bytes(self, data: Any) -> Any:
        if isinstance(self.dtype, np.dtype):
            return np.ndarray(self.shape, self.dtype, np.asarray(data), self.offset, self.strides)
        data = torch.from_numpy(data) if isinstance(data, np.ndarray) else data
        size, rest = self.dtype.itemsize, data[self.offset :]
        flat = rest[: len(rest) - len(rest) % size].view(self.dtype)
        return flat.as_strided(self.shape, [stride // size for stride in self.strides])


def _bytes_of(dense: Any) -> Any:
    """In its own memory."""
    if isinstance(dense, np.ndarray):
        return np.asarray(dense).ravel("K").view(np.uint8)
    return dense.detach().as_strided([dense.numel()], [1]).view(torch.uint8)


class Members(set[Any]):
    """A stored set, with the order of its items and their slots in its table."""

    order: list[Any]
    slots: Mapping[str, Any]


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


# The tags of those that are stored field by field.
TAGS: dict[type, str] = {
    kind: kind.__name__.lower()
    for kind in (
        *(Reference, Supplied, Leaf, Generator, Link, Window),
        *(Kept, Delta, Composed, Weight, Derived),
    )
}
RECORDS = (Instance, Packed, *TAGS)


def is_supplied(kind: type) -> bool:
    """Whether a named object refers to such a part, instead of storing it with itself."""
    role = parts.shape_of(kind).role
    is_data = role in (Treatment.CONSTANT, Treatment.OBJECT) or issubclass(kind, tuple | frozenset)
    return not is_data or issubclass(kind, (DataLoader, *parts.MOVING))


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
    if kind in (dict, defaultdict):
        return value.items()
    if kind in (list, Packed) or isinstance(value, tuple):
        return enumerate(value)
    if kind is Window:
        return [("base", value.base)]
    if kind is Derived:
        return [*(children(value.data) or [("data", value.data)]), *value.attributes.items()]
    if kind is Instance:
        return [*children(value.content), *value.fields.items()]
    if kind in TAGS or is_supplied(kind):
        return ()
    if issubclass(kind, MutableMapping) and not issubclass(kind, dict):
        return value.items()
    items = parts.items(value) if parts.content_type(kind) not in (None, set) else ()
    keyed = items.items() if isinstance(items, dict) else enumerate(items)
    return [*keyed, *parts.own_attributes(value).items()]


def everything_in(value: Any) -> Iterator[Any]:
    pending, seen = [value], set()
    while pending:
        if id(value := pending.pop()) not in seen:
            seen.add(id(value))
            yield value
            pending += [item for _, item in children(value) if type(item) not in SCALARS]


def fit_tree(saved: Any, like: Any = None, seen: set[int] | None = None) -> Any:
    """`sharded.fit` for each tensor in nested containers, against what `like` has there."""
    seen = set() if seen is None else seen
    likes = dict(children(like)) if isinstance(like, dict | list | tuple) else {}
    if type(saved) is tuple:
        return tuple(fit_tree(item, likes.get(index), seen) for index, item in enumerate(saved))
    if isinstance(saved, Leaf):
        saved.data, saved.grad = sharded.fit(saved.data, like), sharded.fit(saved.grad, like)
    if not isinstance(saved, dict | list | Instance | Derived):
        return sharded.fit(saved, like)
    if id(saved) in seen:
        return saved
    seen.add(id(saved))
    if isinstance(saved, Derived):
        saved.data = fit_tree(saved.data, like, seen)
        fit_tree(saved.attributes, None, seen)
        return saved
    if isinstance(saved, Instance):
        fit_tree(saved.fields, None, seen)
        fit_tree(saved.content, None, seen)
        return saved
    for key, value in children(saved):
        if type(value) not in SCALARS:
            saved[key] = fit_tree(value, likes.get(key), seen)
    return saved
