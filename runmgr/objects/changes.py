"""What training has changed in the baseline's objects: writing it down, and putting it back."""

import os
import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from runmgr.errors import Misfit
from runmgr.objects import parts
from runmgr.objects.baseline import Baseline, Group, Table, label
from runmgr.objects.instances import ABSENT
from runmgr.objects.loader import Loader
from runmgr.objects.records import Composed, Delta, Kept, Whole
from runmgr.objects.search import Changed, Exempt, Search

MayUndo = Callable[[Any, Any], bool]  # Of a key, and the value that it had in the baseline.
_WORD = re.compile(r"[\w*?-]+")


class Untracked:
    """The setting `untracked`: names, paths and globs of what is left as the code makes it."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self.is_all = "all" in patterns
        self._patterns = [_WORD.findall(each) for each in patterns if each != "all"]

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def __call__(self, where: str) -> bool:
        """Whether it names this value, or something that holds it."""
        words = _WORD.findall(where) if self._patterns else []
        return any(
            all(map(fnmatchcase, words[start:], pattern))
            for pattern in self._patterns
            for start in range(len(words) - len(pattern) + 1)
        )


def _entries(table: Table, value: Any) -> dict[Any, Any]:
    """The attributes, or the items of a mapping, as they are now."""
    return parts.attributes(value) if table.is_attributes else parts.items(value)


def _label(table: Table, where: str, key: Any) -> str:
    if table.is_attributes:
        return f"{where}.{key}"
    return f"{where}[{key!r}]" if type(key) in (str, int) else where


def _differences(
    table: Table, row: int, now: dict[Any, Any]
) -> tuple[dict[Any, Any], list[Any], Any]:
    """What was assigned, the keys that are gone, and all keys if their order is another."""
    keys, values = table.columns
    span, now = table.span(row), dict(now)  # A copy, as a thread may change it.
    if span.start == span.stop:
        return now, [], None
    # A key that is an object is known by its address.
    is_object = np.isin(np.arange(span.start, span.stop), keys.at)
    known = [
        (int(address),) * 2 if is_own else key
        for key, address, is_own in zip(
            keys.values[span], keys.addresses[span], is_object, strict=True
        )
    ]
    first = dict(zip(known, values.addresses[span].tolist(), strict=True))
    own = [(id(key),) * 2 if (id(key),) * 2 in first else key for key in now]
    assigned = {
        key: item
        for name, (key, item) in zip(own, now.items(), strict=True)
        if first.get(name) != id(item)
    }
    gone = first.keys() - set(own)
    kept = [name for name in first if name not in gone]
    removed = [(key, at) for at, key in enumerate(known) if key in gone and not is_object[at]]
    is_reordered = own[: len(kept)] != kept or len(removed) < len(gone)
    return assigned, removed, list(now) if is_reordered and not table.is_attributes else None


def _process_ids(assigned: dict[str, Any]) -> dict[str, Composed]:
    """An object may note which process has made its parts. If those come back, it is the next."""
    found = [k for k, v in assigned.items() if k.endswith("pid") and type(v) is int]
    roles = {parts.shape_of(type(each)).role for each in assigned.values()} if found else set()
    if roles & {parts.Treatment.SERVICE, parts.Treatment.FOREIGN}:
        return {}
    return {name: Composed("process", []) for name in found if assigned[name] == os.getpid()}


def _delta(search: Search, changed: Changed, is_left: Untracked) -> Delta | None:
    value, row = changed.value, changed.row
    path = search.baseline.path(changed.group.first + row)
    exempt = search.exempt.attributes.get(id(value), ())
    if is_left(where := label(path)):
        return None
    delta = Delta(Kept(path, type(value).__name__), {}, [], None, [], None, [])
    for table in changed.tables:
        is_first = not (table.is_attributes or table.lengths[row])
        is_hooks = parts.has_our_hook(value)
        if not table.facet.values or (
            is_first and parts.content_type(type(value)) and not is_hooks
        ):
            delta.items = Whole(value)
            continue
        assigned, gone, order = _differences(table, row, _entries(table, value))
        for key in [k for k in assigned if is_left(_label(table, where, k))] if is_left else ():
            del assigned[key]
        if table.is_attributes:
            assigned = {name: item for name, item in assigned.items() if name not in exempt}
            delta.attributes = assigned | _process_ids(assigned)
            delta.deleted = [name for name, _ in gone]
        elif (assigned := parts.without_ours(assigned) if is_hooks else assigned) or gone or order:
            delta.items, delta.removed, delta.order = assigned, gone, order
    data = changed.group.shape.data
    if changed.twin_of is not None:
        delta.data = [Composed("detached", [changed.twin_of])]
    # A generator's variables mean something only at its place.
    elif data and data.read and (changed.has_new_data or isinstance(value, types.GeneratorType)):
        delta.data = [data.read(value)]
        changed.group.digests.pop(row, None)  # It stays changed, and needs no more hashing.
    is_empty = delta.items is None and not (delta.attributes or delta.deleted or delta.data)
    return None if is_empty else delta


def deltas(
    search: Search, done: set[int], is_stored: Callable[[Any], bool], is_left: Untracked
) -> Iterator[Delta]:
    """Of all that has changed and is not `done`. Encoding one may lead the search to more."""
    while due := sorted(search.changed.keys() - done):
        done.update(due)
        for changed in map(search.changed.__getitem__, due):
            if not is_stored(changed.value) and (delta := _delta(search, changed, is_left)):
                yield delta


def undo(changed: Changed, where: str, is_left: Untracked, may_undo: MayUndo) -> None:
    """Give an object the attributes and items that it had in the baseline."""
    for table in changed.tables:
        _set_parts(
            table,
            changed.value,
            _as_set_up(table, changed.row, changed.value, may_undo),
            where,
            is_left,
        )


def _as_set_up(table: Table, row: int, value: Any, may_undo: MayUndo) -> Any:
    """Its first parts, but for those that must stay as they are now. A service always does."""
    first = _first(table, row)
    if not table.facet.values:
        return first if may_undo(None, ABSENT) else list(parts.items(value))
    for key, item in _entries(table, value).items():
        was = first.get(key, ABSENT)
        if was is not item and (parts.is_service(item) or not may_undo(key, was)):
            first[key] = item
    return first


def first_parts(changed: Changed) -> list[Any]:
    spans = ((table, table.span(changed.row)) for table in changed.tables)
    return [part for table, span in spans for each in table.columns for part in each.values[span]]


def _first(table: Table, row: int) -> Any:
    columns = [column.values[table.span(row)] for column in table.columns]
    return dict(zip(*columns, strict=True)) if table.facet.values else list(columns[0])


def _set_parts(table: Table, value: Any, wanted: Any, where: str, is_left: Untracked) -> None:
    assert table.facet.write
    if isinstance(value, parts.MOVING):
        return
    if not table.facet.values:
        if [*map(id, parts.items(value))] != [*map(id, wanted)]:
            table.facet.write(value, wanted)
        return
    now = _entries(table, value)
    differing = [k for k in {**wanted, **now} if wanted.get(k, ABSENT) is not now.get(k, ABSENT)]
    for key in differing:
        if is_left(_label(table, where, key)):
            wanted[key] = now.get(key, ABSENT)
        elif table.is_attributes:
            table.facet.write(value, key, wanted.get(key, ABSENT))
    if not table.is_attributes:
        table.facet.write(value, {key: item for key, item in wanted.items() if item is not ABSENT})


def apply(
    delta: Delta,
    target: Any,
    place: tuple[Group, int] | None,
    loader: Loader,
    is_left: Untracked,
    may_undo: MayUndo,
) -> None:
    """Make the object what it was at the checkpoint. All else in it is as the set-up made it."""
    where = label(delta.target.path)
    loader.put_data(target, delta.data, where)
    if place is None:  # A named object's load has put it there, so it has no first parts.
        loader.put_attributes(target, target, delta.attributes, where)
        if not isinstance(target, dict):
            loader.put_items(target, target, delta.items, where)
        return
    group, row = place
    if delta.data:
        group.digests.pop(row, None)
    for table in group.tables:
        if not table.facet.write:
            continue
        wanted = _as_set_up(table, row, target, may_undo)
        if table.is_attributes:
            stored = {k: v for k, v in delta.attributes.items() if not is_left(f"{where}.{k}")}
            loader.put_attributes(target, target, stored, where)
            now = parts.attributes(target)
            wanted |= {name: now.get(name, ABSENT) for name in stored}
            wanted |= dict.fromkeys(delta.deleted, ABSENT)
            _mark(table, row, stored)
        elif table.facet.values and delta.items is not None:
            assigned = dict(
                zip(*loader.entries(parts.items(target), delta.items, where), strict=True)
            )
            removed = _removed(loader.build(None, delta.removed, where), _first(table, row))
            wanted = {key: item for key, item in (wanted | assigned).items() if key not in removed}
            if delta.order is not None:
                order = loader.build(None, delta.order, where)
                gained = {k: v for k, v in wanted.items() if parts.is_constant(k)}
                wanted = {key: wanted[key] for key in order if key in wanted} | gained
            _mark(table, row, assigned)
        elif delta.items is not None:
            loader.put_items(target, target, delta.items, where)
            table.is_marked[row] = True
            continue
        _set_parts(table, target, wanted, where, is_left)


def _removed(stored: list[tuple[Any, int]], first: dict[Any, Any]) -> set[Any]:
    """A hook's key is a running number, which may be another in this process."""
    keys = list(first)
    return {
        keys[at]
        if key not in first and at < len(keys) and type(keys[at]) is type(key) is int
        else key
        for key, at in stored
    }


def _mark(table: Table, row: int, keys: dict[Any, Any]) -> None:
    """These stay changed, even if this attempt's set-up happens to have given them such values."""
    span = table.span(row)
    is_marked = np.fromiter(map(keys.__contains__, table.columns[0].values[span]), bool)
    table.columns[1].addresses[span][is_marked] = 0


def accept(changed: Changed) -> None:
    """Constants that have taken the place of others count as the set-up's."""
    for table in (table for table in changed.tables if table.facet.values):
        (keys, values), span = table.columns, table.span(changed.row)
        now = _entries(table, changed.value)
        for place in set(range(span.start, span.stop)).difference(values.at.tolist()):
            if parts.is_constant(item := now.get(keys.values[place], ABSENT)):
                values.values[place], values.addresses[place] = item, id(item)


def keep(baseline: Baseline, owner: Any, name: str) -> None:
    """An attribute counts as changed from now on, with all that is in it."""
    if (number := baseline.number_of(owner)) is not None:
        group, row = baseline.locate(number)
        _mark(group.tables[0], row, {name: None})
    if (
        number := baseline.number_of((parts.items(owner) or parts.attributes(owner)).get(name))
    ) is not None:
        baseline.give_up(np.array([number]))


def undo_data(changed: Changed) -> None:
    group, facet = changed.group, changed.group.shape.data
    if changed.row not in group.copies or not (facet and facet.write):
        raise Misfit("code that ran again has changed it, and its first values are not stored")
    facet.write(changed.value, group.copies[changed.row])


class Edit(NamedTuple):
    """Changes to one facet of an object, which can be taken back for a while."""

    table: Table
    value: Any
    old: Any  # All of a sequence's items; or by key, those that differ.
    new: Any

    def _set(self, content: Any) -> None:
        kept = dict(_entries(self.table, self.value)) if self.table.facet.values else None
        wanted = content if kept is None else kept | content
        _set_parts(self.table, self.value, wanted, "", Untracked())

    @contextmanager
    def undone(self) -> Iterator[None]:
        """What has been changed again since stays as it is."""
        now = _entries(self.table, self.value)
        if self.table.facet.values:
            new: Any = {k: v for k, v in self.new.items() if now.get(k, ABSENT) is v}
            old: Any = {key: self.old[key] for key in new}
        elif [*map(id, now)] == [*map(id, self.new)]:
            old, new = self.old, self.new
        else:
            old = new = list(now)
        self._set(old)
        try:
            yield
        finally:
            self._set(new)


@contextmanager
def noting_edits(roots: Mapping[str, Any], made: list[Edit]) -> Iterator[None]:
    """Adds to `made` what the block assigns in all that these lead to."""
    (before := Baseline()).add(roots)
    try:
        yield
    finally:
        (search := Search(before, Exempt(), sees_data=False)).reach(roots.values())
        made += _edits(search.changed.values())
        before.let_go()  # It has cycles, so only the collector would free the user's objects.


def _edits(found: Iterable[Changed]) -> Iterator[Edit]:
    for changed in found:
        for table in changed.tables:
            old, new = _first(table, changed.row), _entries(table, changed.value)
            if table.facet.values:
                keys = [k for k in {**old, **new} if old.get(k, ABSENT) is not new.get(k, ABSENT)]
                old, new = ({key: each.get(key, ABSENT) for key in keys} for each in (old, new))
            yield Edit(table, changed.value, old, new if table.facet.values else list(new))


@contextmanager
def undone(made: list[Edit]) -> Iterator[None]:
    with ExitStack() as stack:
        for each in reversed(made):
            stack.enter_context(each.undone())
        yield
