"""The items of a large container as columns: one block for each field, and no node for each item.

A column is a JSON object whose "of" names the type of its values. Arrays, tensors, lists, dicts and
objects have an identity, and are called things. Each is stored once in a pack, and numbered in the
order of the columns. A value that fits no column is loose, and is encoded like any other.
"""

import dataclasses
import enum
import functools
import itertools
import math
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from runmgr.objects import instances, names, parts
from runmgr.objects.masking import Masks
from runmgr.objects.parts import SCALARS
from runmgr.objects.records import (
    RECORDS,
    Composed,
    Instance,
    Link,
    Supplied,
    is_supplied,
    key_name,
)
from runmgr.tensors import bulk, layouts
from runmgr.tensors.blocks import Joined
from runmgr.tensors.bulk import Numbers
from runmgr.tensors.tensorfile import DTYPE_NAMES

Column = dict[str, Any]
Twins = defaultdict[Any, dict[int, torch.Tensor]]  # By layout and address: the first tensor.

LARGE = 1 << 32  # A number from here on may be the `id` of an object.
FEWEST = 1000  # Values in a column.
_MOST_UPDATED = 4096  # Up to this many objects in a state dict's list are loaded in place.
_LARGEST_BYTES = 256 << 10  # Above this, a node of its own costs little beside the copy.
_DEEPEST = 24
_WIDEST_ROW = 64  # A tuple, dict or object of more values is a container, and not a row of one.
FEWEST_ROWS = 16
_DEEPEST_SAMPLE = 4
_MOST_GROUPS, _SMALL_GROUP = 32, 8
_NUMBERS = "biufc"
_TUPLE_METHODS = "__len__", "__iter__", "__getitem__"  # A namedtuple may have its own.
_SEQUENCES: dict[type, str] = {list: "list", deque: "deque"}
_chain = itertools.chain.from_iterable
_SHAPE = operator.attrgetter("shape")
_STRIDES = operator.attrgetter("strides")
_MAPPINGS = {dict: "dict", OrderedDict: "ordered"}
_PYTHON_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}


class Setting(NamedTuple):
    """What a pack must know of the state around it. Things are given by their ids."""

    is_apart: Callable[[Numbers], Numbers]  # Things that must be loose.
    is_stored: Callable[[Numbers], Numbers] | None  # A view into such a thing must be loose too.
    owner_of: Callable[[torch.Tensor], Any]
    twins: Twins
    rebuilds_objects: bool  # Else a resume would update them in place, unless they are many.
    loose_classes: set[str]
    are_ids: Callable[[Numbers], Numbers]  # Numbers that must be loose.
    class_of: Callable[[type], Any]  # What to store beside a class's name, or None.
    masks: Masks | None  # A text that they change must be loose.
    # Of many things: which are the baseline's, a record for what holds each, and its place there.
    kept: Callable[[list[Any]], tuple[Numbers, list[Any], Numbers]] | None = None


class Loose(NamedTuple):
    value: Any
    keys: list[str]  # That lead to it from the container.
    is_in_object: bool


class _Spot(NamedTuple):
    """Where the values of a column lie."""

    keys: Callable[[int], list[str]]  # Of the value at each position.
    depth: int = 0
    owner: str | None = None  # The class of the nearest object that holds them.

    def at(self, positions: Numbers) -> "_Spot":
        return self._replace(keys=lambda index: self.keys(int(positions[index])))

    def inside(self, keys: Callable[[int], list[str]]) -> "_Spot":
        return _Spot(keys, self.depth + 1, self.owner)


class _Group(NamedTuple):
    """Values that make one column."""

    at: Numbers
    values: list[Any]
    make: Callable[[list[Any], _Spot], Column]
    ids: Numbers | None = None  # Of things.


class _HoldsCode(Exception):
    """An object of this class holds code or a resource, which only its live counterpart has."""


def pack(values: list[Any], keys: list[Any] | None, setting: Setting) -> "Pack":
    """`keys` are given for a mapping."""
    while True:
        try:
            with bulk.no_collection():
                made = Pack(values, keys, setting)
        except _HoldsCode as found:
            setting.loose_classes.add(found.args[0])
            continue
        if not (setting.is_stored and made.has_views_into_itself()):
            return made
        setting = setting._replace(is_stored=_either(setting.is_stored, made.has))


def has_many(container: Any, least: int) -> bool:
    """Whether a column of it has this many values, to judge by its first and last items."""
    return len(container) >= FEWEST_ROWS and _longest_column(container, 0) >= least


def _longest_column(value: Any, depth: int) -> int:
    kind: type = type(value)
    if kind is Instance:
        value = value.fields if value.content is None else None
    elif depth and parts.is_plain(kind):
        value = None if parts.content_type(kind) else parts.own_attributes(value)
    if isinstance(value, set):
        return len(value)
    if depth > _DEEPEST_SAMPLE or not isinstance(value, list | tuple | deque | dict | np.ndarray):
        return 1
    if (depth and isinstance(value, np.ndarray)) or not len(value):
        return 1
    items: Any = dict.values(value) if isinstance(value, dict) else value
    if depth and isinstance(value, tuple | dict) and len(value) <= _WIDEST_ROW:
        return max(_longest_column(item, depth + 1) for item in items)
    ends = next(iter(items)), next(reversed(items))
    return len(value) * max(_longest_column(item, depth + 1) for item in ends)


def _either(*tests: Callable[[Numbers], Numbers]) -> Callable[[Numbers], Numbers]:
    return lambda ids: np.logical_or.reduce([test(ids) for test in tests])


def are_constants(rows: Collection[Iterable[Any]]) -> bool:
    """Whether their items can be hashed as soon as they are unpacked, as a dict's keys must."""
    kinds = set(map(type, _chain(rows))) - SCALARS - {bytes}
    if not all(issubclass(kind, tuple | np.generic | enum.Enum) for kind in kinds):
        return False
    has_tuples = any(issubclass(kind, tuple) for kind in kinds)
    return not has_tuples or are_constants([v for v in _chain(rows) if isinstance(v, tuple)])


def packed_twin(twins: Twins, tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor in a pack that is the same memory as this one, laid out in the same way."""
    if not twins or type(tensor) is not torch.Tensor or not (form := _form_of(tensor)):
        return None
    by_address = twins.get((form, tensor.shape, tensor.stride()), {})
    return by_address.get(tensor.data_ptr() or id(tensor))


def _form_of(tensor: torch.Tensor) -> tuple[torch.dtype, torch.device] | None:
    fits = (
        (tensor.is_cpu or tensor.is_cuda)
        and layouts.is_strided(tensor)
        and tensor.dtype in DTYPE_NAMES
        and not (tensor.requires_grad and tensor.is_leaf)
        and not (tensor.is_conj() or tensor.is_neg() or vars(tensor))
        and tensor.nbytes <= _LARGEST_BYTES
    )
    return (tensor.dtype, tensor.device) if fits else None


def _is_only_attributes(kind: Any) -> bool:
    is_special = (
        is_supplied(kind)
        or parts.content_type(kind)
        or issubclass(kind, (Mapping, torch.nn.Module, torch.optim.Optimizer))
    )
    return parts.is_plain(kind) and not (is_special or hasattr(kind, "__del__"))


def _class_of(record: Instance) -> tuple[str, str, Any] | None:
    is_bare = record.content is None and not record.deleted
    return (record.class_name, record.tag, record.kind) if is_bare else None


class Pack:
    """The columns of one container, and the things that they hold."""

    def __init__(self, values: list[Any], keys: list[Any] | None, setting: Setting) -> None:
        self._setting = setting
        self.blocks: list[Numbers | Joined] = []
        self.tuples: list[Any] = []  # One of each class of namedtuple.
        self.loose: list[Loose] = []
        self.loose_items = 0  # Of the container's own.
        self._loose_numbers: dict[int, int] = {}
        self._things: list[list[Any]] = []  # Kept alive, or Python could reuse their ids.
        self._tables: list[tuple[type, Numbers, Numbers]] = []  # Ordered ids, and their numbers.
        self._count = 0
        self._bases: list[Numbers] = []
        floats = bulk.floats(values)
        values = values if floats is not None else list(values)  # A thread may add to the user's.
        self.length = len(values if floats is None else floats)
        self.columns = [] if keys is None else [self._column(keys, _Spot(_keys_of_key, 1))]
        name = str if keys is None else lambda index: str(key_name(keys[index], index))
        if floats is None:
            self.columns.append(self._column(values, _Spot(lambda index: [name(index)])))
        else:
            self.columns.append({"of": "numbers", "values": self.block(floats)})
        del self._setting  # It leads back to this pack, which would keep the user's items alive.

    def things(self) -> list[tuple[Numbers, Numbers]]:
        """Ids, each with the number that its thing has here."""
        return [(ids, numbers) for _, ids, numbers in self._tables]

    def has(self, ids: Numbers) -> Numbers:
        found = [bulk.search(ordered, ids)[0] for _, ordered, _ in self._tables]
        return np.logical_or.reduce([np.zeros(len(ids), bool), *found])

    def has_views_into_itself(self) -> bool:
        return any(self.has(bases).any() for bases in self._bases)

    def block(self, data: Numbers | Joined) -> int:
        self.blocks.append(data)
        return len(self.blocks) - 1

    def counts(self, numbers: Numbers) -> int:
        """A block of numbers that are not negative, each in as few bytes as the largest needs."""
        return self.block(numbers.astype(np.min_scalar_type(numbers.max(initial=0))))

    # Sorting values into columns.

    def _column(self, values: list[Any], spot: _Spot) -> Column:
        groups: list[_Group] = []
        for kind, at, alike in bulk.grouped(values, type) if spot.depth < _DEEPEST else ():
            for each in self._groups(kind, alike, spot):
                groups.append(each._replace(at=at if len(each.at) == len(at) else at[each.at]))
        if len(groups) > _MOST_GROUPS:
            groups = [each for each in groups if len(each.at) >= _SMALL_GROUP]
        if sum(len(each.at) for each in groups) < len(values):
            is_left = np.ones(len(values), bool)
            for each in groups:
                is_left[each.at] = False
            at = np.flatnonzero(is_left)
            groups.append(_Group(at, bulk.taken(values, at), self._loose))
            self.loose_items += 0 if spot.depth else len(at)
        groups.sort(key=lambda each: each.at[0])
        pieces = [(each.at, self._group(each, spot.at(each.at))) for each in groups]
        return self._mixed(pieces) if pieces else {"of": "none"}

    def _mixed(self, pieces: list[tuple[Numbers, Column]]) -> Column:
        if len(pieces) == 1:
            return pieces[0][1]
        which = np.empty(sum(len(at) for at, _ in pieces), np.int64)
        for code, (at, _) in enumerate(pieces):
            which[at] = code
        return {"of": "mixed", "which": self.counts(which), "parts": [part for _, part in pieces]}

    def _groups(self, kind: type, values: list[Any], spot: _Spot) -> list[_Group]:
        """The columns for values of one type. A value that is in none of them is loose."""
        everywhere = bulk.everywhere(values)
        if kind in _PYTHON_NUMBERS or (
            issubclass(kind, np.generic) and _is_number(values[0].dtype)
        ):
            return self._number_groups(kind, values)
        if kind is type(None):
            return [_Group(everywhere, values, lambda values, spot: {"of": "none"})]
        if kind is str and (masks := self._setting.masks) and masks.may_be_among(values):
            at = np.flatnonzero([masks.masked(each) == each for each in values])
            return [_Group(at, bulk.taken(values, at), self._texts)] if len(at) else []
        if kind is str or kind is bytes:
            return [_Group(everywhere, values, self._texts)]
        if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
            has_attributes = kind.__dictoffset__ and any(map(vars, values))
            return [] if has_attributes else [_Group(everywhere, values, self._tuples)]
        if not self._setting.kept or not len((kept := self._setting.kept(values))[0]):
            return self._new_things(kind, values, spot)
        at, holders, places = kept
        column = functools.partial(self._kept, places)
        new = np.setdiff1d(everywhere, at)
        rest = self._new_things(kind, bulk.taken(values, new), spot) if len(new) else []
        return [_Group(at, holders, column), *(each._replace(at=new[each.at]) for each in rest)]

    def _new_things(self, kind: type, values: list[Any], spot: _Spot) -> list[_Group]:
        groups = []
        for at, alike, make in self._thing_groups(kind, values, spot):
            ids = bulk.ids_of(alike)
            is_apart = self._setting.is_apart(ids)
            if kind is np.ndarray or kind is torch.Tensor:
                is_apart |= self._needs_own_node(alike)
            if is_apart.any():
                kept = np.flatnonzero(~is_apart)
                at, alike, ids = at[kept], bulk.taken(alike, kept), ids[kept]
            groups += [_Group(at, alike, make, ids)] if alike else []
        return groups

    def _number_groups(self, kind: type, values: list[Any]) -> list[_Group]:
        at, dtype = bulk.everywhere(values), _PYTHON_NUMBERS.get(kind, kind)
        try:
            data: Any = np.fromiter(values, dtype, len(values))
        except OverflowError:
            return [_Group(at, values, self._long_numbers)]
        if kind is int and data.max() >= LARGE:
            at = np.flatnonzero((data < LARGE) | ~self._setting.are_ids(data))
            values, data = bulk.taken(values, at), data[at]
        of = "numbers" if kind in _PYTHON_NUMBERS else "numpy"
        group = _Group(at, values, lambda values, spot: {"of": of, "values": self.block(data)})
        return [group] if values else []

    def _thing_groups(
        self, kind: type, values: list[Any], spot: _Spot
    ) -> list[tuple[Numbers, list[Any], Any]]:
        everywhere = bulk.everywhere(values)
        if kind is np.ndarray:
            found = bulk.grouped(values, operator.attrgetter("dtype"))
            return [(at, alike, self._arrays) for dtype, at, alike in found if _is_number(dtype)]
        if kind is torch.Tensor:
            found = bulk.grouped(values, _form_of)
            return [(at, alike, self._tensors) for form, at, alike in found if form]
        if kind is list:
            return [(everywhere, values, self._sequences)]
        if kind is deque:
            found = bulk.grouped(values, operator.attrgetter("maxlen"))
            return [(at, alike, self._sequences) for _, at, alike in found]
        if kind in _MAPPINGS:
            is_bare = kind is dict or not any(map(vars, values))
            return [(everywhere, values, self._mappings)] * (is_bare and are_constants(values))
        if kind is Instance:
            return [
                (at, alike, functools.partial(self._objects, *label))
                for label, at, alike in bulk.grouped(values, _class_of)
                if label and self._takes(label[0], names.find_class(label[0]), len(alike))
            ]
        is_code = kind in (Supplied, Link, Composed) or (is_supplied(kind) and kind not in RECORDS)
        if is_code and spot.owner:
            raise _HoldsCode(spot.owner)
        if self._takes(name := names.class_name(kind), kind, len(values)):
            make = functools.partial(self._objects, name, None, self._setting.class_of(kind))
            return [(everywhere, values, make)]
        return []

    def _takes(self, name: str, kind: type | None, count: int) -> bool:
        setting = self._setting
        return (
            name not in setting.loose_classes
            and (setting.rebuilds_objects or count > _MOST_UPDATED)
            and (kind is None or _is_only_attributes(kind))
        )

    def _needs_own_node(self, values: list[Any]) -> Numbers:
        """For each array or tensor: whether it is large, a weight, or a view into stored state."""
        setting, count = self._setting, len(values)
        if isinstance(values[0], np.ndarray):
            size, found = operator.attrgetter("nbytes"), np.zeros(count, bool)
            if max(map(size, values)) > _LARGEST_BYTES:
                found = bulk.numbers(map(size, values), count) > _LARGEST_BYTES
            base_of = operator.attrgetter("base")
        else:
            found = np.fromiter(map(bool, map(setting.owner_of, values)), bool, count)
            if setting.kept:  # One that is part of an autograd graph is marked as such.
                found |= np.fromiter(map(operator.attrgetter("requires_grad"), values), bool, count)
            base_of = operator.attrgetter("_base")
        if setting.is_stored and type(values[0]) in map(type, bases := list(map(base_of, values))):
            found |= setting.is_stored(ids := bulk.ids_of(bases))
            self._bases.append(ids[~found])
        return found

    def _group(self, group: _Group, spot: _Spot) -> Column:
        """The things that are new to this pack, and the numbers of those that it has met."""
        values, ids, kind = group.values, group.ids, type(group.values[0])
        if ids is None:
            return group.make(values, spot)
        if kind is torch.Tensor:
            ids = bulk.ids_of(values := self._first_twins(values))
        new, met, numbers = self._number(kind, ids)
        pieces = []
        if len(new):
            self._things.append(values if len(new) == len(values) else bulk.taken(values, new))
            pieces.append((new, group.make(self._things[-1], spot.at(new))))
        if len(met):
            pieces.append((met, {"of": "same", "numbers": self.counts(numbers)}))
        return self._mixed(pieces)

    def _number(self, kind: type, ids: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        """The positions of the new things, those of the others, and the numbers of the others."""
        distinct, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
        numbers = np.full(len(distinct), -1, np.int32)
        for _, ordered, known in (table for table in self._tables if table[0] is kind):
            is_found, at = bulk.search(ordered, distinct)
            numbers[is_found] = known[at[is_found]]
        is_new, is_first = numbers < 0, np.zeros(len(ids), bool)
        is_first[first[is_new]] = True
        new, met = np.flatnonzero(is_first), np.flatnonzero(~is_first)
        numbers[inverse[new]] = self._count + np.arange(len(new))
        self._count += len(new)
        self._tables.append((kind, distinct[is_new], numbers[is_new]))
        return new, met, numbers[inverse[met]]

    def _first_twins(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """`x` and `x.detach()` are two objects, and one thing."""
        form = itertools.repeat(_form_of(tensors[0]))
        keys = zip(form, map(_SHAPE, tensors), map(torch.Tensor.stride, tensors), strict=False)
        tables = map(self._setting.twins.__getitem__, keys)
        addresses = (tensor.data_ptr() or id(tensor) for tensor in tensors)
        return list(map(dict.setdefault, tables, addresses, tensors))

    # One method for each type of column.

    def _loose(self, values: list[Any], spot: _Spot) -> Column:
        ids, known = list(map(id, values)), self._loose_numbers
        _, first = np.unique(ids, return_index=True)
        for index in sorted(first.tolist()):
            if known.setdefault(ids[index], len(self.loose)) == len(self.loose):
                self.loose.append(Loose(values[index], spot.keys(index), spot.owner is not None))
        numbers = bulk.numbers(map(known.__getitem__, ids), len(ids))
        return {"of": "loose", "numbers": self.counts(numbers)}

    def _kept(self, places: Numbers, holders: list[Any], spot: _Spot) -> Column:
        return {"of": "kept", "holders": self._loose(holders, spot), "places": self.counts(places)}

    def _long_numbers(self, values: list[int], spot: _Spot) -> Column:
        return {"of": "hex", "items": self._texts(list(map(hex, values)), spot)}

    def _texts(self, values: list[Any], spot: _Spot) -> Column:
        distinct = list(dict.fromkeys(values))
        column: Column = {"of": type(values[0]).__name__}
        if len(distinct) < len(values):
            column["which"] = self.counts(bulk.coded(values, distinct, len(values)))
        is_text = type(values[0]) is str
        # Not UTF-16, in which two lone surrogates could become one character.
        data = "".join(distinct).encode(errors="surrogatepass") if is_text else b"".join(distinct)
        column["lengths"] = self.counts(bulk.numbers(map(len, distinct), len(distinct)))
        return column | {"values": self.block(np.frombuffer(bytearray(data), np.uint8))}

    def _arrays(self, values: list[Any], spot: _Spot) -> Column:
        return {"of": "arrays"} | self._elements(values, _STRIDES, values[0].itemsize)

    def _tensors(self, values: list[Any], spot: _Spot) -> Column:
        column = {"of": "tensors", "device": str(values[0].device)}
        return column | self._elements(values, torch.Tensor.stride, 0)

    def _elements(self, values: list[Any], strides: Callable[[Any], Any], itemsize: int) -> Column:
        def forms() -> Iterable[Any]:
            return zip(map(_SHAPE, values), map(strides, values), strict=True)

        are_alike = all(len(bulk.distinct(values, each)) == 1 for each in (_SHAPE, strides))
        shapes = dict.fromkeys(itertools.islice(forms(), 1 if are_alike else None))
        column: Column = {"shapes": [list(shape) for shape, _ in shapes]}
        if any(found := [layouts.from_strides(*each, itemsize) for each in shapes]):
            column["strides"] = found
        which = np.zeros(len(values), np.int64)
        if len(shapes) > 1:
            which = bulk.coded(forms(), shapes, len(values))
            column["which"] = self.counts(which)
        sizes = bulk.numbers(map(math.prod, column["shapes"]), len(shapes))[which]
        return column | {"values": self.block(Joined(values, sizes, len(shapes) == 1))}

    def _tuples(self, values: list[Any], spot: _Spot) -> Column:
        column: Column = {"of": "tuple"}
        if (kind := type(values[0])) is not tuple:
            column["class"] = len(self.tuples)
            self.tuples.append(values[0])
            if any(getattr(kind, name) is not getattr(tuple, name) for name in _TUPLE_METHODS):
                values = list(map(tuple, map(tuple.__iter__, values)))
        return column | self._rows(values, spot)

    def _sequences(self, values: list[Any], spot: _Spot) -> Column:
        column = {"of": _SEQUENCES[type(values[0])], "maxlen": getattr(values[0], "maxlen", None)}
        return column | self._rows(values, spot)

    def _mappings(self, values: list[Any], spot: _Spot) -> Column:
        return {"of": _MAPPINGS[type(values[0])]} | self._named_rows(values, spot)

    def _objects(
        self, name: str, tag: str | None, kind: Any, values: list[Any], spot: _Spot
    ) -> Column:
        """`tag` is given for records, which have one already."""
        if tag:
            rows = list(map(operator.attrgetter("fields"), values))
        else:
            rows, tag = instances.attributes_of_each(values), "object"
            if parts.is_dataclass_instance(values[0]):
                declared = {field.name for field in dataclasses.fields(values[0])}
                tag = "dataclass" if declared.issuperset(_chain(rows)) else tag
        column, spot = {"of": tag, "class": name}, spot._replace(owner=name)
        own = {} if kind is None else {"kind": self._loose([Composed("kind", [kind])], spot)}
        return column | own | self._named_rows(rows, spot)

    def _named_rows(self, rows: list[Any], spot: _Spot) -> Column:
        labels = list(rows[0])
        if (
            0 < len(labels) <= _WIDEST_ROW
            and set(map(len, rows)) == {len(labels)}
            and set(map(type, _chain(rows))) == {str}
            and all(map(operator.eq, _chain(rows), itertools.cycle(labels)))
        ):
            return {"names": labels, "columns": self._table(rows, labels, spot)}
        keys, items = bulk.joined(rows), bulk.joined(map(type(rows[0]).values, rows))
        column = {"keys": self._column(keys, spot.inside(_keys_of_key))}
        return column | self._ragged(rows, items, spot, keys)

    def _rows(self, rows: list[Any], spot: _Spot) -> Column:
        width = len(rows[0])
        if 0 < width <= min(_WIDEST_ROW, len(rows)) and set(map(len, rows)) == {width}:
            return {"columns": self._table(rows, range(width), spot)}
        return self._ragged(rows, bulk.joined(rows), spot)

    def _table(self, rows: list[Any], labels: Iterable[Any], spot: _Spot) -> list[Column]:
        def column(name: Any) -> Column:
            values = list(map(operator.itemgetter(name), rows))
            return self._column(values, spot.inside(lambda row: [*spot.keys(row), str(name)]))

        return list(map(column, labels))

    def _ragged(
        self, rows: list[Any], items: list[Any], spot: _Spot, labels: list[Any] | None = None
    ) -> Column:
        """The items of all the rows in one column, and the length of each row."""
        lengths = bulk.numbers(map(len, rows), len(rows))
        ends = np.cumsum(lengths)

        def keys(position: int) -> list[str]:
            row = int(np.searchsorted(ends, position, side="right"))
            index = position - int(ends[row] - lengths[row])
            return [*spot.keys(row), str(key_name(labels[position], index) if labels else index)]

        return {"lengths": self.counts(lengths), "items": self._column(items, spot.inside(keys))}


def _keys_of_key(index: int) -> list[str]:
    return ["keys", str(index)]


def _is_number(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in _NUMBERS and dtype.isnative
