"""The columns of a pack, back to the items of its container."""

import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from runmgr.errors import CheckpointError, Misfit
from runmgr.objects import instances
from runmgr.objects.records import Composed, Instance, Packed
from runmgr.tensors import bulk, layouts
from runmgr.tensors.bulk import Numbers
from runmgr.tensors.tensorfile import as_bytes

Column = dict[str, Any]
# Makes this many objects like an empty record. They have no attributes yet.
Blanks = Callable[[Instance, int], list[Any]]

_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict}


class Unpacker:
    """The packs of one load. Each is unpacked once, and they share what they shared at the save."""

    def __init__(self) -> None:
        self._done: dict[int, tuple[Packed, list[list[Any]]]] = {}
        self._shared: dict[int, dict[int, Any]] = {}  # By id of a file's `shared`, then by number.

    def columns(
        self, packed: Packed, finish: Callable[[Any, list[str] | None], Any], blanks: Blanks
    ) -> list[list[Any]]:
        """A mapping's keys if it is one, and then the items.

        `finish` completes a stored value that has a node of its own. It is also given the keys
        that lead to the value, if that node is one of this pack's.
        """
        if id(packed) not in self._done:
            shared = self._shared.setdefault(id(packed.shared), {})
            self._done[id(packed)] = packed, (columns := [])
            try:
                with bulk.no_collection():
                    reading = _Unpacking(packed, finish, blanks, shared)
                    columns += [reading.column(each, packed.length) for each in packed.columns]
            except Misfit:
                del self._done[id(packed)]
                raise
        return self._done[id(packed)][1]

    def records(self, packed: Packed) -> list[list[Any]]:
        """As the decoder would have given them, had each item had a node of its own."""
        return self.columns(packed, lambda value, keys: value, _blank_records)


def _blank_records(like: Instance, count: int) -> list[Any]:
    return [Instance(like.class_name, like.tag, kind=like.kind) for _ in range(count)]


def item_of(items: Any, place: int) -> Any:
    """`items` is still a record if the state is read without the program."""
    if not isinstance(items, np.ndarray):
        return Composed("item", [items, place])
    if place >= len(items):
        raise Misfit("it holds an item of a container that is shorter here")
    return items[place]


def _cut(values: Any, lengths: Numbers) -> Iterator[Any]:
    ends = np.cumsum(lengths, dtype=np.int64).tolist()
    return map(values.__getitem__, map(slice, [0, *ends], ends))


class _Unpacking:
    """One pack while it is unpacked."""

    def __init__(
        self,
        packed: Packed,
        finish: Callable[[Any, list[str] | None], Any],
        blanks: Blanks,
        shared: dict[int, Any],
    ) -> None:
        self._packed = packed
        self._finish = finish
        self._blanks = blanks
        self._shared = shared
        self._things: list[Any] = []
        self._loose = [finish(*each) for each in zip(packed, packed.places, strict=True)]
        self._links = [self._numbers(block).astype(np.int64) for block in packed.links]

    def _numbers(self, block: int) -> Numbers:
        tensor, dtype = self._packed.blocks[block]
        return np.frombuffer(as_bytes(tensor), dtype)

    def column(self, column: Column, count: int) -> list[Any]:
        try:
            values = self._values(column, count)
            if len(values) != count:
                raise ValueError(column["of"])
        except (LookupError, TypeError, ValueError, AttributeError) as e:
            raise CheckpointError(f"The stored state cannot be understood ({e!r}).") from None
        return values

    def _values(self, column: Column, count: int) -> list[Any]:
        match of := column["of"]:
            case "none":
                return [None] * count
            case "numbers":
                return self._numbers(column["values"]).tolist()
            case "numpy":
                return list(self._numbers(column["values"]))
            case "hex":
                return list(map(int, self.column(column["items"], count), itertools.repeat(16)))
            case "str" | "bytes":
                return self._texts(column)
            case "mixed":
                return self._mixed(column)
            case "loose":
                return bulk.taken(self._loose, self._numbers(column["numbers"]))
            case "kept":
                holders, places = self.column(column["holders"], count), column["places"]
                return list(map(item_of, holders, self._numbers(places).tolist()))
            case "same":
                return bulk.taken(self._things, self._numbers(column["numbers"]))
            case "arrays":
                return self._numbered(self._laid_out(column, self._arrays(column, count)))
            case "tensors":
                return self._numbered(self._laid_out(column, self._tensors(column, count)))
            case "tuple":
                kind = self._packed.classes[column["class"]] if "class" in column else tuple
                return list(map(tuple.__new__, itertools.repeat(kind), self._rows(column, count)))
        return self._holders(of, column, count)

    def _holders(self, of: str, column: Column, count: int) -> list[Any]:
        """They are numbered while they are empty, as their items may lead back to them."""
        if of in ("list", "deque"):
            empty: list[Any] = [
                [] if of == "list" else deque(maxlen=column["maxlen"]) for _ in range(count)
            ]
            things = self._numbered(empty)
            bulk.exhaust(map(type(empty[0]).extend, empty, self._rows(column, count)))
            return things
        if of in _MAPPINGS:
            holders: list[Any] = [_MAPPINGS[of]() for _ in range(count)]
        else:
            record = self.column(column["kind"], 1)[0] if "kind" in column else None
            kind = record and record.pieces[0]
            like = Instance(column["class"], {"dataclass": of, "object": of}[of], kind=kind)
            holders = self._blanks(like, count)
        things, rows = self._numbered(holders), self._named_rows(column, count)
        if type(holders[0]) is Instance:
            holders = [each.fields for each in holders]
        if isinstance(holders[0], dict):
            bulk.exhaust(map(type(holders[0]).update, holders, rows))
        else:
            instances.set_attributes_of_each(holders, rows)
        return things

    def _numbered(self, things: list[Any]) -> list[Any]:
        """Number them. One that is also stored outside this pack is taken from there."""
        first, stored = len(self._things), self._packed.shared
        if self._links:
            own, numbers = self._links
            start, end = np.searchsorted(own, [first, first + len(things)])
            things = list(things)
            positions = (own[start:end] - first).tolist()
            for at, number in zip(positions, numbers[start:end].tolist(), strict=True):
                if number in stored:
                    things[at] = self._finish(stored[number], None)
                else:
                    things[at] = self._shared.setdefault(number, things[at])
        self._things += things
        return things

    def _mixed(self, column: Column) -> list[Any]:
        which = self._numbers(column["which"])
        counts = np.bincount(which).tolist()
        pieces = [iter(self.column(*each)) for each in zip(column["parts"], counts, strict=True)]
        return list(map(next, bulk.taken(pieces, which)))

    def _texts(self, column: Column) -> list[Any]:
        data = self._numbers(column["values"]).tobytes()
        whole = data.decode(errors="surrogatepass") if column["of"] == "str" else data
        distinct = list(_cut(whole, self._numbers(column["lengths"])))
        return (
            bulk.taken(distinct, self._numbers(column["which"])) if "which" in column else distinct
        )

    def _pieces(self, column: Column, count: int, flat: Any) -> Iterable[Any]:
        """Views into `flat`, of an array or a tensor each."""
        shapes = column["shapes"]
        if "which" not in column and shapes[0]:
            return flat.reshape(count, *shapes[0])
        which = self._which(column, count)
        sizes = np.array(list(map(math.prod, shapes)))[which]
        return map(type(flat).reshape, _cut(flat, sizes), bulk.taken(shapes, which))

    def _which(self, column: Column, count: int) -> Numbers:
        return self._numbers(column["which"]) if "which" in column else np.zeros(count, np.int64)

    def _laid_out(self, column: Column, values: list[Any]) -> list[Any]:
        if "strides" not in column:
            return values
        strides = bulk.taken(column["strides"], self._which(column, len(values)))
        return list(map(layouts.laid_out, values, strides))

    # Each gets memory of its own, or one item that a buffer still holds would keep the whole block.

    def _arrays(self, column: Column, count: int) -> list[Any]:
        flat = self._numbers(column["values"])
        return list(map(np.ndarray.copy, self._pieces(column, count, flat)))

    def _tensors(self, column: Column, count: int) -> list[Any]:
        flat, place = self._packed.blocks[column["values"]][0], self._packed.place
        if place and column["device"] != "cpu":
            flat = place(flat, column["device"])
        if "which" in column:
            return list(map(torch.Tensor.clone, self._pieces(column, count, flat)))
        unbind: Any = torch.unbind_copy  # Its stub says that it returns nothing.
        return list(unbind(flat.reshape(count, *column["shapes"][0])))

    def _rows(self, column: Column, count: int, key: str = "items") -> Iterator[Iterable[Any]]:
        if "columns" in column:
            return zip(*[self.column(each, count) for each in column["columns"]], strict=True)
        lengths = self._numbers(column["lengths"])
        return _cut(self.column(column[key], int(lengths.sum())), lengths)

    def _named_rows(self, column: Column, count: int) -> Iterator[Iterable[tuple[Any, Any]]]:
        is_table = "names" in column
        names = itertools.repeat(column["names"]) if is_table else self._rows(column, count, "keys")
        return map(zip, names, self._rows(column, count))
