"""Finding which objects of the baseline have changed, among those that code can still reach."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from runmgr.objects import instances, parts, recipes
from runmgr.objects.baseline import (
    LONG,
    Baseline,
    Group,
    Objects,
    Table,
    addresses,
    objects_of,
    read,
)
from runmgr.objects.parts import Treatment
from runmgr.tensors import bulk
from runmgr.tensors.bulk import Numbers

# If more containers than this change in one group, they are stored whole, which is done by column.
_MOST_ONE_BY_ONE = 1000
ARRAYS = (torch.Tensor, np.ndarray)


class Exempt(NamedTuple):
    """What others store, or nobody. By id."""

    whole: Collection[int] = ()  # Not looked into.
    contents: Collection[int] = ()  # Only their attributes count, and what their items lead to.
    weight_behind: Callable[[Any], Any] = lambda tensor: None  # The one whose memory a tensor has.
    attributes: Mapping[int, Collection[str]] = {}  # Only their other attributes count.

    def content_addresses(self) -> Numbers:
        return bulk.numbers(self.contents, len(self.contents))


@dataclass(eq=False)
class Changed:
    """An object of the baseline that differs."""

    value: Any
    group: Group
    row: int
    tables: list[Table] = field(default_factory=list)
    has_new_data: bool = False
    twin_of: Any = None  # The named module's weight whose memory this tensor has.


def note_data(groups: Iterable[Group], skipped: Numbers, keeps_copies: bool) -> None:
    """Hash the data of these objects, but for those at the `skipped` addresses."""
    skipped = np.sort(skipped)
    for group in groups:
        if (facet := group.shape.data) and facet.read:
            for row in np.flatnonzero(~bulk.search(skipped, group.addresses)[0]).tolist():
                group.digests[row] = found = parts.digest(value := group.objects[row])
                is_small = facet.write and not issubclass(type(value), (*ARRAYS, *parts.MOVING))
                is_small = is_small and not recipes.is_refilled(type(value))
                if keeps_copies and is_small and found is not None:
                    group.copies[row] = facet.read(value)


def _joined(level: list[tuple[Numbers, Objects]]) -> Iterator[Iterable[Any]]:
    """Copying a long column would touch every object in it."""
    yield from (each for each in level if len(each[0]) >= LONG)
    if short := [each for each in level if len(each[0]) < LONG]:
        yield short[0] if len(short) == 1 else map(np.concatenate, zip(*short, strict=True))


class Search:
    """One look at the program. It goes on from whichever objects it is given."""

    def __init__(self, baseline: Baseline, exempt: Exempt, sees_data: bool = True) -> None:
        baseline.drop_the_dead()
        self.baseline = baseline
        self.exempt = exempt
        self.changed: dict[int, Changed] = {}  # By number.
        self.unreadable: dict[int, Any] = {}
        self.arrays: list[Objects] = []  # All the tensors and arrays that it has met.
        self._sees_data = sees_data
        self.is_seen = np.zeros(len(baseline.is_gone), bool)
        self._is_confirmed = self.is_seen.copy()
        self._contents = np.sort(exempt.content_addresses())
        self._stale: list[Numbers] = []
        numbers = baseline.numbers_at(bulk.numbers(exempt.whole, len(exempt.whole)))
        # Not "seen": one that is new may have the address of a dead object of the baseline.
        self._is_exempt = self.is_seen.copy()
        self._is_exempt[numbers[numbers >= 0]] = True

    def confirm(self, containers: Iterable[Any]) -> None:
        """Of containers that are stored whole: find which of their first parts they still hold."""
        inner = _Confirming(self.baseline, Exempt(), sees_data=False)
        inner.reach(containers, are_known=True)
        self._is_confirmed = inner.is_seen

    def _are_known(self, numbers: Any) -> Any:
        """Whether the objects at these addresses are surely the baseline's."""
        baseline = self.baseline
        is_sure = baseline.is_weak[numbers] | self.is_seen[numbers] | self._is_confirmed[numbers]
        return is_sure | baseline.holds_on

    def peek(self, value: Any) -> int | None:
        """Its number, if it is an object of the baseline."""
        if (number := self.baseline.number_of(value)) is None or self._are_known(number):
            return number
        self.baseline.give_up(number)
        return None

    def number_of(self, value: Any) -> int | None:
        """The same, and the search goes on from it."""
        if (number := self.peek(value)) is not None and not self.is_seen[number]:
            self.reach([value])
            return self.baseline.number_of(value)
        return number

    def has_seen(self, value: Any) -> bool:
        return (number := self.baseline.number_of(value)) is not None and self.is_seen[number]

    def numbers_of(self, values: list[Any]) -> Numbers:
        """The same for many. -1 for each that is new."""
        objects = objects_of(values, len(values))
        if (numbers := self.baseline.numbers_at(addresses(objects))).max(initial=-1) < 0:
            return numbers
        self.baseline.give_up(numbers[(numbers >= 0) & ~self._are_known(numbers)])
        self.reach(objects)
        return self.baseline.numbers_at(addresses(objects))

    def reach(self, values: Iterable[Any], are_known: bool = False) -> None:
        """`are_known`: each is still in the variable that held it in the baseline."""
        objects = values if isinstance(values, np.ndarray) else objects_of(values)
        with bulk.no_collection():
            while len(self.is_seen):
                self.baseline.settle()
                before = self.is_seen.copy(), dict(self.changed)
                numbers = self.baseline.numbers_at(addresses(objects))
                level = [(np.where(are_known | self._are_known(numbers), numbers, -1), objects)]
                while level:
                    level = [found for each in _joined(level) for found in self._visit(*each)]
                if not self._stale:
                    return
                # Whatever holds one of those has changed, so look again.
                self.baseline.give_up(np.concatenate(self._stale))
                self._stale, (self.is_seen, self.changed) = [], before

    def _visit(self, numbers: Numbers, objects: Objects) -> list[tuple[Numbers, Objects]]:
        is_due = (numbers >= 0) & ~self.is_seen[numbers] & ~self.baseline.is_gone[numbers]
        if np.count_nonzero(is_due) < len(is_due):
            numbers, objects = numbers[is_due], objects[is_due]
        if not len(numbers):
            return []
        if np.count_nonzero(numbers[1:] <= numbers[:-1]):
            numbers, firsts = np.unique(numbers, return_index=True)
            objects = objects[firsts]
        self.is_seen[numbers] = True
        if np.count_nonzero(is_exempt := self._is_exempt[numbers]):
            numbers, objects = numbers[~is_exempt], objects[~is_exempt]
        below: list[tuple[Numbers, Objects]] = []
        for group, span in self.baseline.by_group(numbers):
            rows, alike = numbers[span] - group.first, objects[span]
            if not group.references:  # Another kind of object may have taken the address.
                kinds = objects_of(map(type, alike), len(alike))
                if np.count_nonzero(is_other := addresses(kinds) != addresses(group.kinds[rows])):
                    self._stale.append(group.first + rows[is_other])
                    rows, alike = rows[~is_other], alike[~is_other]
            for table in group.tables:
                due, read_now = table.to_read(rows, alike)
                if len(due) and len(differing := self._compare(table, due, read_now, below)):
                    self._note(table, due[differing], read_now[differing])
            if group.shape.data and self._sees_data:
                self._compare_data(group, rows, alike)
        return below

    def _compare(self, table: Table, rows: Numbers, objects: Objects, below: list[Any]) -> Numbers:
        """Which of these differ. The objects that they hold now are added to `below`."""
        lengths, columns = read(table.facet, objects)
        differs = table.is_marked[rows]
        if table.facet.stamps:
            differs |= table.facet.stamps(addresses(objects)) != table.stamps[rows]
        if not (is_aligned := bulk.are_equal(lengths, table.lengths)):
            differs |= lengths != table.lengths[rows]
        for column, values in zip(table.columns, columns, strict=True) if len(columns[0]) else ():
            now = addresses(values)
            if is_aligned and bulk.are_equal(now, column.addresses):
                held = values if len(column.at) == len(values) else values[column.at]
                below += [(column.numbers, held)] if len(held) else []
                continue
            if len(column.addresses):
                owners = np.repeat(np.arange(len(rows)), lengths)
                at = (
                    np.arange(len(now))
                    + (table.starts[rows] - np.cumsum(lengths) + lengths)[owners]
                )
                differs[owners[now != column.addresses.take(at, mode="clip")]] = True
            if len(at := np.flatnonzero((numbers := self.baseline.numbers_at(now)) >= 0)):
                holders = rows[np.searchsorted(np.cumsum(lengths), at, "right")]
                at = at[self._are_known(numbers[at]) | column.holds(holders, numbers[at])]
                below.append((numbers[at], values[at]))
        return differs.nonzero()[0]

    def _note(self, table: Table, rows: Numbers, objects: Objects) -> None:
        group = table.group
        if not table.is_attributes:
            is_own = ~bulk.search(self._contents, addresses(objects))[0]
            rows, objects = rows[is_own], objects[is_own]
        is_bulk = len(rows) > _MOST_ONE_BY_ONE and group.shape.role is Treatment.OBJECT
        is_bulk &= not (group.shape.data or self.baseline.holds_on)
        if len(rows) and (table.facet.write is None or is_bulk):
            self._stale.append(group.first + rows)
            return
        for row, value in zip(rows.tolist(), objects, strict=True):
            self._changed(group, row, value).tables.append(table)

    def _changed(self, group: Group, row: int, value: Any) -> Changed:
        return self.changed.setdefault(group.first + row, Changed(value, group, row))

    def _compare_data(self, group: Group, rows: Numbers, objects: Objects) -> None:
        is_own = ~bulk.search(self._contents, addresses(objects))[0]
        self.arrays += [objects] if issubclass(group.kinds[0], ARRAYS) else []
        is_tensor = issubclass(group.kinds[0], torch.Tensor)
        for row, value in zip(rows[is_own].tolist(), objects[is_own], strict=True):
            if is_tensor and (weight := self.exempt.weight_behind(value)) is not None:
                self._changed(group, row, value).twin_of = weight
                continue
            # One without a digest was exempt at first, or is known to have changed.
            then = group.digests.get(row, instances.ABSENT)
            now = None if then is None else 0 if then is instances.ABSENT else parts.digest(value)
            if now is None:
                self.unreadable[group.first + row] = value
            elif now != then and not (group.shape.data and group.shape.data.write):
                self._stale.append(np.array([group.first + row]))
            elif now != then:
                self._changed(group, row, value).has_new_data = True


def give_up_unreached(baseline: Baseline, known: Iterable[Any]) -> None:
    """Call this before it grows: a list that it takes in may have the address of a dead one."""
    if baseline.groups and not baseline.holds_on:
        (search := Search(baseline, Exempt(), sees_data=False)).reach(known, are_known=True)
        # No search passes through an iterator. Code in there could not be given new parts.
        code = baseline.of_kind((FunctionType, type))
        search.reach(each for number, each in code if not search.is_seen[number])
        baseline.give_up(np.flatnonzero(~(search.is_seen | baseline.is_weak)))
        baseline.settle()


class _Confirming(Search):
    """It notes no change, and passes over containers that are long enough to be packed."""

    def _compare(self, table: Table, rows: Numbers, objects: Objects, below: list[Any]) -> Numbers:
        is_short = table.lengths[rows] < _MOST_ONE_BY_ONE
        if is_short.any() and any(len(each.at) for each in table.columns):
            super()._compare(table, rows[is_short], objects[is_short], below)
        return rows[:0]
