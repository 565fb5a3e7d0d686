"""The baseline: all that the user's code can reach at one moment, and a path to each object.

A resume builds the same baseline by running the set-up again, so a path names one object in every
attempt. Objects are numbered, and those that are met together are kept in columns, so that a
million of them cost no Python code for each.

A baseline keeps only constants alive. Of anything else it knows the address, and has a weak
reference if Python allows one. A list or a dict has none, and a new one may take a dead one's
address. So the search takes one for the baseline's only while its holder still holds it.
"""

import bisect
import itertools
import operator
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from runmgr.objects import parts, versions
from runmgr.objects.instances import ABSENT
from runmgr.objects.names import class_name
from runmgr.objects.parts import Facet, Shape, Treatment
from runmgr.objects.weak import Unseen
from runmgr.tensors import bulk
from runmgr.tensors.bulk import Numbers

Path = list[str]  # A root's name, then `.attribute` or `[key]` for each step.
Objects = np.ndarray[Any, Any]
_chain = itertools.chain.from_iterable
_DICT = parts.shape_of(dict)
_MANY = 1000
LONG = 50_000


def objects_of(values: Iterable[Any], count: int = -1) -> Objects:
    return np.fromiter(values, object, count)


def addresses(objects: Objects) -> Numbers:
    return np.frombuffer(objects.tobytes(), np.int64)


def read(facet: Facet, objects: Objects) -> tuple[Numbers, list[Objects]]:
    """How many parts each has; then all their keys, if they have keys, and all their values."""
    rows = objects if facet.read is None else objects_of(map(facet.read, objects), len(objects))
    while True:
        lengths = bulk.numbers(map(len, rows), len(rows))
        filled = rows if np.count_nonzero(lengths) == len(rows) else rows[lengths > 0]
        columns = [objects_of(_chain(filled))]
        columns += [objects_of(_chain(map(facet.values, filled)))] if facet.values else []
        if len(columns[0]) == len(columns[-1]) == lengths.sum():  # Unless a thread came between.
            return lengths, columns


def _places_of_objects(values: Objects, kinds: set[type]) -> Numbers:
    """Where the values, which are of these kinds, are no constants."""
    kinds = {kind for kind in kinds if parts.shape_of(kind).role is not Treatment.CONSTANT}
    if not kinds:
        return np.zeros(0, np.int64)
    is_object = np.fromiter(map(kinds.__contains__, map(type, values)), bool, len(values))
    if tuples := {kind for kind in kinds if issubclass(kind, tuple)}:
        at = np.flatnonzero(np.fromiter(map(tuples.__contains__, map(type, values)), bool))
        are_all = parts.are_constants(values[at])
        is_object[at] = not are_all and ~np.fromiter(map(parts.is_constant, values[at]), bool)
    return np.flatnonzero(is_object)


class Column:
    """The keys or the values of one facet, for all objects of a group."""

    def __init__(self, table: "Table", values: Objects) -> None:
        self.table = table
        self.values = values  # After `Baseline.let_go`, None for all but the constants.
        self.addresses = addresses(values).copy()  # 0 where a part counts as changed for good.
        self.at = _places_of_objects(values, kinds := set(map(type, values)))
        self.open_kinds = set(filter(parts.is_open_constant, kinds))
        self.numbers = np.full(len(self.at), -1)  # Of the objects at those places.

    def holds(self, rows: Numbers, numbers: Numbers) -> Numbers:
        """For each pair: whether that row held that object."""
        own = self.table.rows_of(self.at)
        return np.isin(rows << 32 | numbers, own << 32 | self.numbers)


class Table:
    """One facet of the objects of a group. Each object is a row."""

    def __init__(self, group: "Group", facet: Facet, is_attributes: bool) -> None:
        self.group, self.facet, self.is_attributes = group, facet, is_attributes
        has_versions = group.shape == _DICT and len(group.objects) >= _MANY and versions.exist()
        self._versions = versions.of_dicts(group.addresses) if has_versions else None
        self.stamps: Any = facet.stamps and facet.stamps(group.addresses)
        self.lengths, columns = read(facet, group.objects)
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.columns = [Column(self, each) for each in columns]
        self.is_marked = np.zeros(len(self.lengths), bool)  # Changed for good.
        if self._versions is not None:  # The search must read these, for the objects in them.
            at = np.concatenate([column.at for column in self.columns])
            self._versions[self.rows_of(at)] = -1

    def to_read(self, rows: Numbers, objects: Objects) -> tuple[Numbers, Objects]:
        """Without the dicts of constants that have not been written to."""
        if self._versions is None or not len(rows):
            return rows, objects
        is_due = versions.of_dicts(addresses(objects)) != self._versions[rows]
        return (rows, objects) if is_due.all() else (rows[is_due], objects[is_due])

    def rows_of(self, places: Numbers | int) -> Any:
        return np.searchsorted(self.starts, places, "right") - 1

    def span(self, row: int) -> slice:
        return slice(start := int(self.starts[row]), start + int(self.lengths[row]))

    def step(self, column: Column, place: int) -> tuple[int, str]:
        """The row that a part belongs to, and the step from there to that part."""
        row = int(self.rows_of(place))
        index, keys = place - int(self.starts[row]), self.columns[0]
        if len(self.columns) == 1:
            return row, f"[{index}]"
        if column is keys:
            return row, f"[key {index}]"
        key = keys.values[place]
        if self.is_attributes:
            return row, f".{key}"
        if self.group.is_roots:
            return row, key
        # An address or a hook's running number differs from process to process.
        is_address = type(key) is int and (key >= 1 << 32 or self.group.kinds[row] is OrderedDict)
        is_object = bulk.search(keys.at, np.array([place]))[0][0]
        return row, f"[#{index}]" if is_object or is_address else f"[{key!r}]"


@dataclass(eq=False)
class Group:
    """Objects of one shape, at the same distance from their roots."""

    shape: Shape
    first: int  # The number of the first.
    objects: Objects  # Empty after `Baseline.let_go`.
    sources: Numbers  # For each: the column in which it was met,
    places: Numbers  # its place in that column,
    roots: Numbers  # and the root that it was reached from.
    deaths: list[Any]  # Gets each weak reference whose object dies.
    is_roots: bool = False
    tables: list[Table] = field(default_factory=list)
    digests: dict[int, int | None] = field(default_factory=dict)  # By row. None if unreadable.
    copies: dict[int, Any] = field(default_factory=dict)  # Of data that is no array.

    def __post_init__(self) -> None:
        self.addresses = addresses(self.objects)
        self.kinds = objects_of(map(type, self.objects), len(self.objects))
        weak = self.objects if self.kinds[0].__weakrefoffset__ else ()
        self.references = list(map(Unseen, weak, itertools.repeat(self.deaths.append)))
        facets = (self.shape.attributes, True), (self.shape.items, False)
        self.tables = [
            Table(self, facet, is_attributes) for facet, is_attributes in facets if facet
        ]


class Baseline:
    """It holds on to what it is given until `let_go`, and only so long can find it by its path."""

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self.roots: list[str] = []
        self.is_gone = np.zeros(0, bool)  # By number: dead, replaced by another, or given up.
        self.holds_on = self._has_given_up = False
        self.is_weak = np.zeros(0, bool)  # By number: whether it has a weak reference.
        self._firsts: list[int] = []
        self.columns: list[Column] = []
        self._root_places: dict[str, tuple[Column, int]] = {}
        self._addresses = self._numbers = np.zeros(0, np.int64)  # Ordered by address.
        self._steps: dict[int, dict[str, Any]] = {}
        self._deaths: list[Any] = []

    # Building it.

    def add(
        self, roots: Mapping[str, Any], apart: Collection[int] = (), kept: Collection[int] = ()
    ) -> list[Group]:
        """Note what these lead to, apart from what is known and the objects with these ids.

        A root that it has already is noted anew, but for the objects that are `kept`.
        """
        if not roots:
            return []
        staying = self.numbers_at(bulk.numbers(kept, len(kept)))
        self.forget(roots)
        self.is_gone[staying[staying >= 0]] = False
        self.holds_on, self._steps = True, {}
        nowhere = np.full(1, -1)
        count, known = len(self.groups), len(self.roots)
        top = self._group(
            _DICT, objects_of([dict(roots)]), nowhere, nowhere, nowhere, is_roots=True
        )
        self.roots += roots
        for name in roots:
            self.mark_root(name)
        self._root_places |= {name: (top.tables[0].columns[1], i) for i, name in enumerate(roots)}
        level = [top]
        with bulk.no_collection():
            while level:
                level = self._below(level, known, apart)
        for group in self.groups[count:]:
            # An iterator's parts are other objects at each look, so it is always stored.
            if group.is_roots or group.shape.role is Treatment.ITERATOR:
                self.is_gone[group.first : group.first + len(group.addresses)] = True
        self._number_columns()
        return self.groups[count + 1 :]

    def _group(self, shape: Shape, objects: Objects, *origin: Any, is_roots: bool = False) -> Group:
        sources, places, roots = origin
        first = len(self.is_gone)
        group = Group(shape, first, objects, sources, places, roots, self._deaths, is_roots)
        self.groups.append(group)
        self._firsts.append(group.first)
        self.is_gone = np.concatenate([self.is_gone, np.zeros(len(objects), bool)])
        self.is_weak = np.concatenate([self.is_weak, np.full(len(objects), bool(group.references))])
        return group

    def _below(self, level: list[Group], first_root: int, apart: Collection[int]) -> list[Group]:
        met = []
        for group in level:
            for table in group.tables:
                for column in table.columns:
                    self.columns.append(column)
                    if len(at := column.at) and table.facet.has_places:
                        rows = table.rows_of(at)
                        roots = first_root + at if group.is_roots else group.roots[rows]
                        source = np.full(len(at), len(self.columns) - 1)
                        met.append((column.values[at], source, at, roots))
        if not met:
            return []
        objects, *origin = map(np.concatenate, zip(*met, strict=True))
        distinct, firsts = np.unique(addresses(objects), return_index=True)
        is_new = (self.numbers_at(distinct) < 0) & ~bulk.among(distinct, apart)
        new = np.sort(firsts[is_new])
        groups = [
            self._group(shape, objects[new[at]], *(each[new[at]] for each in origin))
            for shape, at in _by_shape(objects[new])
        ]
        found = [(each.addresses, each.first + np.arange(len(each.addresses))) for each in groups]
        is_kept = ~bulk.search(distinct[is_new], self._addresses)[0]
        found.append((self._addresses[is_kept], self._numbers[is_kept]))
        all_addresses, numbers = map(np.concatenate, zip(*found, strict=True))
        order = np.argsort(all_addresses, kind="stable")
        self._addresses, self._numbers = all_addresses[order], numbers[order]
        return groups

    def _number_columns(self) -> None:
        for column in self.columns:
            if len(column.at):
                column.numbers = self.numbers_at(column.addresses[column.at])
                column.addresses[column.at[column.numbers < 0]] = 0

    def forget(self, names: Iterable[str]) -> None:
        names = set(names) & self._root_places.keys()
        if roots := [index for index, name in enumerate(self.roots) if name in names]:
            for group in self.groups:
                self.is_gone[group.first + np.flatnonzero(np.isin(group.roots, roots))] = True

    def give_up(self, numbers: Numbers | int) -> None:
        """These count as new objects from now on, and whatever holds one as changed."""
        self.is_gone[numbers], self._has_given_up = True, True

    def settle(self) -> None:
        """Call this before a comparison. It is put off until then, as it takes a while."""
        for column in self.columns if self._has_given_up else ():
            column.addresses[column.at[self.is_gone[column.numbers]]] = 0
        self._has_given_up = False

    def drop_the_dead(self) -> None:
        if not self._deaths:
            return
        self._deaths.clear()
        dead = [
            group.first + np.flatnonzero(now != group.addresses)
            for group in self.groups
            if group.references
            for now in [addresses(objects_of(map(operator.call, group.references)))]
        ]
        if dead and not self.is_gone[numbers := np.concatenate(dead)].all():
            self.give_up(numbers)

    def let_go(self) -> None:
        self.holds_on, self._steps = False, {}
        for group in self.groups:
            group.objects, group.copies = group.objects[:0].copy(), {}
        for column in self.columns:
            column.values[column.at] = None

    # From objects to numbers and paths.

    def numbers_at(self, wanted: Numbers) -> Numbers:
        """-1 for an address at which the baseline has nothing."""
        is_found, at = bulk.search(self._addresses, wanted)
        if not np.count_nonzero(is_found):
            return np.full(len(wanted), -1)
        numbers = self._numbers[at]
        return np.where(is_found & ~self.is_gone[numbers], numbers, -1)

    def number_of(self, value: Any) -> int | None:
        at = int(self._addresses.searchsorted(address := id(value)))
        if at == len(self._addresses) or self._addresses[at] != address:
            return None
        group, row = self.locate(number := int(self._numbers[at]))
        is_same = (
            group.references[row]() is value
            if group.references
            else group.kinds[row] is type(value)
        )
        return number if is_same and not self.is_gone[number] else None

    def object_at(self, address: int) -> Any:
        """The object whose `id` this is, if the baseline can tell; else ABSENT."""
        if not 0 < address < 1 << 63 or (number := self.numbers_at(np.array([address]))[0]) < 0:
            return ABSENT
        group, row = self.locate(number)
        found = group.references[row]() if group.references else None
        return ABSENT if found is None else found

    def locate(self, number: int) -> tuple[Group, int]:
        group = self.groups[bisect.bisect(self._firsts, number) - 1]
        return group, int(number) - group.first

    def by_group(self, numbers: Numbers) -> Iterator[tuple[Group, slice]]:
        """For ordered numbers: each group that has some, and where those are."""
        bounds = numbers.searchsorted([*self._firsts, len(self.is_gone)])
        for index in (bounds[1:] > bounds[:-1]).nonzero()[0].tolist():
            yield self.groups[index], slice(bounds[index], bounds[index + 1])

    def path(self, number: int) -> Path:
        steps: Path = []
        group, row = self.locate(number)
        while not group.is_roots:
            column = self.columns[group.sources[row]]
            row, step = column.table.step(column, int(group.places[row]))
            group = column.table.group
            steps.append(step)
        return steps[::-1]

    def addresses_outside(self, names: Collection[str]) -> Numbers:
        """Ordered: of the objects that some root leads to other than by way of these."""
        roots = [index for index, name in enumerate(self.roots) if name in names]
        found = [np.zeros(0, np.int64)]
        for column in (each for each in self.columns if len(each.at)):
            table = column.table
            rows = table.rows_of(column.at)
            found.append(column.addresses[column.at[~np.isin(table.group.roots[rows], roots)]])
        return np.unique(np.concatenate(found))

    def holders(self, numbers: Numbers) -> tuple[Numbers, Numbers]:
        """For each: the object among whose items it was met, or -1; and its place among them."""
        holders, places = np.full(len(numbers), -1), np.zeros(len(numbers), np.int64)
        order = np.argsort(numbers)
        for group, span in self.by_group(numbers[order]):
            rows = numbers[order[span]] - group.first
            for source in np.unique(group.sources[rows]).tolist():
                table = (column := self.columns[source]).table
                if (
                    not (table.is_attributes or table.group.is_roots)
                    and column is table.columns[-1]
                ):
                    is_here = group.sources[rows] == source
                    at = group.places[rows[is_here]]
                    holding = table.rows_of(at)
                    holders[order[span][is_here]] = table.group.first + holding
                    places[order[span][is_here]] = at - table.starts[holding]
        return holders, places

    def attributes_of_constants(self) -> dict[str, Any]:
        """As roots, by class. No walk looks into a constant, but the baseline keeps it alive."""
        found: dict[str, dict[Any, Any]] = {}
        for column in (each for each in self.columns if each.open_kinds):
            for value in np.delete(column.values, column.at):
                if (kind := type(value)) in column.open_kinds:
                    found.setdefault(class_name(kind), {})[id(value)] = value
        return {name: parts.own_dicts_of([*each.values()]) for name, each in found.items()}

    def attribute_names(self, number: int) -> set[str]:
        group, row = self.locate(number)
        tables = (table for table in group.tables if table.is_attributes)
        return {name for table in tables for name in table.columns[0].values[table.span(row)]}

    def is_root(self, name: str, value: Any) -> bool:
        """Whether this root still is that value."""
        column, place = self._root_places.get(name, (None, 0))
        if column is None or column.addresses[place] != id(value):
            return False
        return column.values[place] is value or self.number_of(value) is not None

    def mark_root(self, name: str) -> None:
        if name in self._root_places:
            column, place = self._root_places[name]
            column.addresses[place] = 0

    # From paths to objects, while it holds on to them.

    def root(self, name: str) -> Any:
        column, place = self._root_places.get(name, (None, 0))
        return ABSENT if column is None or not self.holds_on else column.values[place]

    def row_of(self, value: Any) -> tuple[Group, int] | None:
        """Also of an object that has been given up, since paths still lead through it."""
        is_found, at = bulk.search(self._addresses, np.array([id(value)]))
        group, row = self.locate(self._numbers[at[0]]) if is_found[0] else (None, 0)
        return (group, row) if group and len(group.objects) else None

    def find(self, path: Path) -> Any:
        """ABSENT if the path leads nowhere."""
        value = self.root(path[0])
        for step in path[1:]:
            value = self.steps_from(value).get(step, ABSENT)
        return value

    def steps_from(self, value: Any) -> dict[str, Any]:
        if id(value) not in self._steps and (found := self.row_of(value)):
            (group, row), steps = found, self._steps.setdefault(id(value), {})
            for table in group.tables:
                span = table.span(row)
                for column in table.columns:
                    at = column.at[slice(*np.searchsorted(column.at, [span.start, span.stop]))]
                    steps |= {table.step(column, i)[1]: column.values[i] for i in at.tolist()}
        return self._steps.get(id(value), {})

    def first_kind(self, value: Any) -> type:
        found = self.row_of(value)
        return found[0].kinds[found[1]] if found else type(value)

    def first_items(self, value: Any) -> Objects | None:
        """The values among its items, as they were."""
        if not (found := self.row_of(value)) or not found[0].shape.items:
            return None
        table = found[0].tables[-1]
        return table.columns[-1].values[table.span(found[1])]

    def of_kind(self, kinds: Any) -> Iterator[tuple[int, Any]]:
        """The number of each live object of these classes, and the object."""
        for group in self.groups:
            wanted = {kind for kind in set(group.kinds) if issubclass(kind, kinds)}
            for row, reference in enumerate(group.references) if wanted else ():
                if type(value := reference()) in wanted and not self.is_gone[group.first + row]:
                    yield group.first + row, value


def _by_shape(objects: Objects) -> list[tuple[Shape, Numbers]]:
    """A long container is a group of its own, which is quick to compare whatever its like do."""
    found: dict[tuple[Shape, Any], list[Numbers]] = {}
    for kind, at, alike in bulk.grouped(objects.tolist(), type) if len(objects) else ():
        shape = parts.shape_of(kind)
        if kind in (list, tuple, dict):
            is_long = bulk.numbers(map(len, alike), len(alike)) >= LONG
            found |= {(shape, -1 - int(each)): [np.array([each])] for each in at[is_long]}
            at = at[~is_long]
        if len(at):
            found.setdefault((shape, bool(kind.__weakrefoffset__)), []).append(at)
    return [(shape, np.sort(np.concatenate(places))) for (shape, _), places in found.items()]


def label(path: Path) -> str:
    """A path as the user would write it."""
    return path[0].rpartition(":")[2] + "".join(path[1:]).replace(".cell_contents", "")
