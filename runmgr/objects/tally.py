"""Digests of the constants and arrays in a baseline, to tell if a set-up has built the same again.

Values are summed by *kind of place*: their path without its keys and indices, as in
`data.rows[].text`. So the record stays small, however many values there are. Each kind has three
sums: of the values, of the keys on their paths, and of each value with its path. If only the last
differs, the same values lie in other places, as they do after `list(set(words))`.

Of a library's objects only the arrays count, since they keep many lists whose order means nothing.
"""

import marshal
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
import xxhash

from runmgr.objects import authors, instances, parts
from runmgr.objects.baseline import (
    Baseline,
    Column,
    Group,
    Objects,
    Path,
    Table,
    addresses,
    objects_of,
)
from runmgr.objects.search import ARRAYS
from runmgr.tensors import bulk
from runmgr.tensors.bulk import Numbers

Tally = Numbers  # A row for each kind of place: its digest, and the three sums.
# All are digests, but for the last.
_PLACE = np.dtype([("kind", int), ("keys", int), ("path", int), ("is_librarys", bool)])
# What has become of a value by the end of a resume. Of these, only the last is still the set-up's.
PUT_BACK, UNREAD, USED = range(3)
_AT_ONCE = 50_000  # Constants. A corpus may be a list of a hundred million.


class Values(NamedTuple):
    """Some arrays, or some constants of one column."""

    group: Group  # That of the arrays, or of the constants' holders.
    column: Column | None
    at: Numbers  # The arrays' rows, or the constants' places in the column.
    places: Numbers
    digests: Numbers
    is_sequence: bool = True  # Whether they are arrays, or items of lists or tuples.


class Difference(NamedTuple):
    path: Path
    is_array: bool
    is_reordered: bool
    is_used: bool  # Whether training goes on with it.


def _mixed(a: Numbers, b: Numbers | int) -> Numbers:
    mixed: Numbers = (a * 0x1E3779B97F4A7C15 + b + 1) * 0x3F58476D1CE4E5B9
    return mixed ^ (mixed >> 29)


def _digests(baseline: Baseline, values: Objects) -> Numbers:
    """0 for an object, the `id` of one, and what only the user's code could tell."""
    found = np.zeros(len(values), np.int64)
    for kind, at, alike in bulk.grouped(values.tolist(), type) if len(values) else ():
        if kind is float:
            found[at] = _mixed(np.array(alike).view(np.int64), 1)
        elif kind is int and -(2**63) <= min(alike) <= max(alike) < 2**63:
            numbers = bulk.numbers(alike, len(alike))
            found[at] = np.where(baseline.numbers_at(numbers) < 0, _mixed(numbers, 0), 0)
        elif (plain := _builtin(kind, alike)) is not None:
            packed = map(marshal.dumps, plain, repeat(2))  # Later versions note what is interned.
            with suppress(ValueError):  # A tuple holds something else.
                found[at] = np.fromiter(map(xxhash.xxh3_64_intdigest, packed), np.uint64, len(at))
    return found


def _builtin(kind: type, values: list[Any]) -> Iterable[Any] | None:
    if kind in (*parts.SCALARS, bytes, tuple):
        return values
    if issubclass(kind, Enum):
        return (instances.own_dict(each).get("_name_") for each in values)
    return map(str, values) if parts.are_constants(values) and not authors.is_users(kind) else None


def _inside(holders: Numbers, indices: Numbers | int, names: Numbers | int = 0) -> Numbers:
    places = holders.copy()
    places["kind"], places["path"] = _mixed(places["kind"], names), _mixed(places["path"], indices)
    return places


def _places_in(baseline: Baseline, table: Table, holders: Numbers, at: Numbers) -> Numbers:
    rows = table.rows_of(at)
    if not table.facet.values:
        return _inside(holders[rows], at - table.starts[rows])
    keys = _digests(baseline, table.columns[0].values[at])
    places = _inside(holders[rows], keys, keys * (table.is_attributes or table.group.is_roots))
    places["keys"] += keys
    return places


def _constants(baseline: Baseline, values: Objects, like: Values) -> Iterator[Values]:
    """A baseline takes a tuple of constants for one constant. Here its items have places."""
    kinds = objects_of(map(type, values), len(values))
    named = (kind for kind in set(kinds) if issubclass(kind, tuple) and hasattr(kind, "_fields"))
    is_tuple = bulk.among(addresses(kinds), {id(tuple), *map(id, named)})
    found = _digests(baseline, values[~is_tuple])
    yield like._replace(at=like.at[~is_tuple], places=like.places[~is_tuple], digests=found)
    if len(tuples := values[is_tuple]):
        lengths = bulk.numbers(map(tuple.__len__, tuples), len(tuples))
        at, holders = like.at[is_tuple].repeat(lengths), like.places[is_tuple].repeat(lengths)
        indices = np.arange(len(at)) - (np.cumsum(lengths) - lengths).repeat(lengths)
        inner = like._replace(at=at, places=_inside(holders, indices), is_sequence=True)
        items = objects_of(chain.from_iterable(map(tuple.__iter__, tuples)))
        yield from _constants(baseline, items, inner)


def _places_of(baseline: Baseline, group: Group, known: dict[Group, Numbers]) -> Numbers:
    places = np.zeros(len(group.kinds), _PLACE)
    for source in () if group.is_roots else np.unique(group.sources).tolist():
        table, is_here = baseline.columns[source].table, group.sources == source
        places[is_here] = _places_in(baseline, table, known[table.group], group.places[is_here])
    for kind, at, _ in bulk.grouped(group.kinds.tolist(), lambda kind: kind):
        # A list, a function or a Namespace belongs to whoever holds it.
        if kind.__module__.partition(".")[0] not in sys.stdlib_module_names:
            places["is_librarys"][at] = not authors.is_users(kind)
    return places


def _values(baseline: Baseline) -> Iterator[Values]:
    known: dict[Group, Numbers] = {}
    for group in baseline.groups:
        own = known[group] = _places_of(baseline, group, known)
        is_there = ~baseline.is_gone[group.first : group.first + len(own)] | group.is_roots
        if issubclass(group.kinds[0], ARRAYS):
            rows = np.flatnonzero(is_there)
            found = np.array([group.digests.get(row) or 0 for row in rows.tolist()], np.uint64)
            yield Values(group, None, rows, own[rows], found.view(np.int64))
        for table in (each for each in group.tables if each.facet.has_places):
            column = table.columns[-1]
            is_due = (is_there & ~own["is_librarys"]).repeat(table.lengths)
            is_due[column.at] = False
            is_due &= column.addresses != 0 if group.is_roots else True  # Or it was noted anew.
            for start in range(0, len(is_due), _AT_ONCE):
                if len(at := start + np.flatnonzero(is_due[start : start + _AT_ONCE])):
                    places = _places_in(baseline, table, own, at)
                    like = Values(group, column, at, places, at, not table.facet.values)
                    yield from _constants(baseline, column.values[at], like)


def of(baseline: Baseline) -> Tally:
    """A constant that is alone in its kind of place is left out, unless it is in a list."""
    rows = [np.zeros((0, 5), np.int64)]
    for each in _values(baseline):
        places, weight = each.places, 1 + each.is_sequence
        pairs = _mixed(places["path"], each.digests)
        columns = places["kind"], each.digests, places["keys"], pairs, np.full(len(pairs), weight)
        rows.append(_summed(np.stack(columns, 1)))
    found = _summed(np.concatenate(rows))
    return found[(found[:, 4] > 1) & (found[:, 1] != 0), :4].copy()


def _summed(rows: Numbers) -> Numbers:
    """One row for each value of the first column."""
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    kinds, starts = np.unique(rows[:, 0], return_index=True)
    return np.column_stack([kinds, np.add.reduceat(rows[:, 1:], starts)]) if len(rows) else rows


def differences(
    baseline: Baseline, then: Tally, now: Tally, fates: Callable[[Values], Numbers]
) -> Iterator[Difference]:
    """Other values count only in arrays, lists and tuples: elsewhere they are often a host or the
    time. Nor do they where some have been put back, since those may be all that differs."""
    kinds, *at = np.intersect1d(then[:, 0], now[:, 0], return_indices=True)
    values, keys, pairs = (then[at[0], 1:] != now[at[1], 1:]).T
    other, reordered = kinds[values], kinds[pairs & ~values & ~keys]
    found: dict[int, list[tuple[int, int, Path, bool]]] = defaultdict(list)
    for each in _values(baseline) if len(other) or len(reordered) else ():
        due = np.concatenate([reordered, other]) if each.is_sequence else reordered
        for kind in np.intersect1d(each.places["kind"], due).tolist():
            own = fates(each)[is_here := each.places["kind"] == kind]
            path = _path(baseline, each, each.at[is_here][own.argmax()])
            found[kind].append((own.max(), own.min(), path, not each.column))
    for kind, pieces in found.items():
        if kind in reordered or all(least > PUT_BACK for _, least, *_ in pieces):
            fate, _, path, is_array = max(pieces, key=lambda piece: piece[0])
            yield Difference(path, is_array, kind in reordered, fate == USED)


def _path(baseline: Baseline, values: Values, at: Any) -> Path:
    """Of the array, the container, or the attribute or variable that holds a tuple."""
    if (column := values.column) is None:
        return baseline.path(values.group.first + at)
    row, step = column.table.step(column, int(at))
    is_named = column.table.is_attributes or values.group.is_roots
    return baseline.path(values.group.first + row) + [step] * is_named
