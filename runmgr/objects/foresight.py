"""Telling at a save which of training's new things no resume could make again.

It asks the functions that the loader will ask. The loader also takes what the code has put in a
thing's place, so some kinds do not count if the set-up has made one.
"""

import types
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from runmgr.errors import Misfit
from runmgr.objects import compiling, copies, generators, names, parts, rebuilding, services
from runmgr.objects.baseline import Baseline, Group, Path
from runmgr.objects.graph import Graph
from runmgr.objects.parts import Treatment
from runmgr.objects.records import Composed, Instance, Supplied
from runmgr.objects.search import Search

_VALUES = {list, dict, tuple, torch.Tensor, np.ndarray}


def supplied_by(groups: Iterable[Group]) -> set[str]:
    """What the loader would take for lying in the same place. The groups must still hold it."""
    found = set()
    for group in groups:
        if (role := group.shape.role) is Treatment.CODE:
            found |= set(map(names.description, filter(names.is_named_code, group.objects)))
        kinds = (
            k for k in set(group.kinds) if role is Treatment.SERVICE or services.has_finalizer(k)
        )
        found |= set(map(names.class_name, kinds))
        if copied := set(filter(copies.is_copied, set(group.kinds))):
            found |= {copies.likeness(each) for each in group.objects if type(each) in copied}
    return found - {names.class_name(types.GeneratorType)}


def obstacles(
    graph: Graph, changed: Iterable[Any], known: Container[str], baseline: Baseline
) -> Iterator[tuple[str, str]]:
    """The path and the description of each, but for those that are `known`."""
    holders, objects = set(map(type, changed)), set()
    answers: dict[tuple[str, type], bool] = {}
    alike = Counter(_likeness(record) for *_, record in graph.new)
    for path, value, record in graph.new:
        if type(record) is Instance:
            holders.add(type(value))
            objects.add(path)
        if path in graph.unstored or (description := names.description(value)) in known:
            continue
        if likeness := _likeness(record):
            is_made = likeness in known or alike[likeness] > 1
        elif type(value) is types.GeneratorType:
            is_made = generators.can_be_made(value)
        elif type(record) is Supplied and not record.description.startswith("code "):
            # A service is no loss by itself. But an object or a list of values needs all its parts.
            holder = path.rpartition("/")[0]
            is_needed = holder in objects and description not in services.SPARES
            is_made = not (is_needed or _has_values(graph.sequences.get(holder, ())))
        elif (key := (description, type(value))) in answers:
            is_made = answers[key]
        else:
            is_made = answers[key] = _can_be_made(value, record, holders, baseline)
        if not is_made:
            yield path, description


def still_in_use(graph: Graph, search: Search) -> list[Path]:
    """A new object with a `__del__` is written into the set-up's, but must not be into these."""
    kinds = {type(value) for _, value, record in graph.new if type(record) is Instance}
    wanted = tuple(filter(services.has_finalizer, kinds - set(parts.MOVING)))
    found = search.baseline.of_kind(wanted) if wanted else ()
    return [search.baseline.path(number) for number, _ in found if search.is_seen[number]]


def _likeness(record: Any) -> str | None:
    return record.fields.get(copies.LIKENESS) if type(record) is Instance else None


def _has_values(sequence: Iterable[Any]) -> bool:
    return any(parts.is_constant(each) or type(each) in _VALUES for each in sequence)


def _can_be_made(value: Any, record: Any, holders: set[type], baseline: Baseline) -> bool:
    match record:
        case Instance():
            is_compiled = compiling.OPTIONS in record.fields
            return is_compiled or rebuilding.can_be_blank(type(value), bool(record.data))
        case Supplied():
            name = record.description.removeprefix("code ")
            return bool(rebuilding.code(name, record.content, holders))
        case Composed(how="closure", pieces=[home, signature, *_]):
            functions = (each for _, each in baseline.of_kind(types.FunctionType))
            try:
                rebuilding.closure_code(home, signature, None, functions, holders)
            except Misfit:
                return False
    return True
