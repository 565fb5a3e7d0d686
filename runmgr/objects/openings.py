"""The state that decides the order of a pass, as it was when the pass began.

A resume reads the interrupted pass again from its start. By the checkpoint, a sampler or a stream
may have moved its generator on, shuffled its list or counted its batches.
"""

import copy
import itertools
import operator
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from runmgr.objects import authors, frames, instances, parts, records, rng, sets
from runmgr.objects.instances import ABSENT
from runmgr.tensors import layouts

_MOST_COPIED = 32 << 20  # Bytes of arrays.
_MOST_WATCHED = 8  # Arrays, after the first batch.
_MOST_KEYS = 32


class Earlier(NamedTuple):
    """One level of an object. It has no identity of its own, so it is stored as a plain tuple."""

    value: Any
    constants: dict[str, Any]  # Its attributes that are numbers, texts and the like.
    content: Any  # A container's items, a generator's state or an array's values; else None.


def _content(value: Any) -> Any:
    if isinstance(value, rng.GENERATOR_TYPES):
        return rng.generator_state(value)
    if type(value) is torch.Tensor:
        return value.detach().clone()
    if type(value) is set:
        return sets.copy_of(value)
    return copy.copy(value) if type(value) in (*parts.CONTENT_TYPES, np.ndarray) else None


def variables_of(value: Any) -> dict[str, Any]:
    """Its attributes. Of a function, the globals that it assigns; of a small dict, its items."""
    if type(value) is dict:
        return value if len(value) <= _MOST_KEYS and set(map(type, value)) <= {str} else {}
    if type(value) is not FunctionType:
        return parts.attributes(value)
    names = frames.globals_assigned_by(value.__code__) if authors.is_users(value) else ()
    return {name: value.__globals__[name] for name in names if name in value.__globals__}


def assign(value: Any, variables: Mapping[str, Any]) -> None:
    if type(value) in (FunctionType, dict):
        _space_of(value).update(variables)
    elif (facet := parts.shape_of(type(value)).attributes) and facet.write:
        for name, item in variables.items():
            facet.write(value, name, item)


def _constants(value: Any) -> dict[str, Any]:
    found = {} if type(value) is dict else variables_of(value)
    return {name: item for name, item in found.items() if parts.is_constant(item)}


def _is_usable(value: Any) -> bool:
    if type(value) is FunctionType:
        return bool(variables_of(value))
    is_object = parts.shape_of(type(value)).role is parts.Treatment.OBJECT
    return is_object and not (records.is_supplied(type(value)) or rng.is_global(value))


def note(sources: Iterable[Any]) -> list[Earlier]:
    return [Earlier(each, _constants(each), _content(each)) for each in filter(_is_usable, sources)]


def smallest(arrays: Iterable[Any]) -> list[Any]:
    """As many as can be copied for each pass, in their order. A larger one is the dataset."""
    arrays = list(filter(_is_dense, arrays))
    by_size = sorted(arrays, key=lambda each: each.nbytes)
    sums = zip(by_size, itertools.accumulate(each.nbytes for each in by_size), strict=True)
    fitting = {id(each) for each, size in sums if size <= _MOST_COPIED}
    return [each for each in arrays if id(each) in fitting]


def is_private(array: Any) -> bool:
    """Whether a worker has a copy of its own, which later writes here do not reach."""
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    return type(array) is np.ndarray or (type(array) is torch.Tensor and not array.is_shared())


def stamp(array: Any) -> Any:
    """Differs after a write, and is quick. NumPy counts none, so a few of the values must do."""
    if type(array) is np.ndarray:
        return array.flat[:: array.size // 256 | 1].tobytes()
    return None if array.is_inference() else array._version


class Trial:
    """What a stream can reach, but is the stream's only once reading has changed it.

    Otherwise it may be the dataset, a buffer that the steps fill, or their count.
    """

    def __init__(self, holders: Iterable[Any] = (), arrays: Iterable[Any] = ()) -> None:
        self.changed: list[Earlier] = []
        self._arrays = note(smallest(arrays))
        known = {id(each.value) for each in self._arrays}
        self._variables: list[tuple[Any, dict[str, Any]]] = []
        for holder in filter(_is_usable, holders):
            held = {
                name: item
                for name, item in variables_of(holder).items()
                if parts.is_constant(item) or id(item) in known or type(item) is list
            }
            self._variables += [(holder, held)] if held else []
        self._at_opening: list[list[Any]] | None = self._values()  # Opening is part of reading.

    def _values(self) -> list[list[Any]]:
        return [list(map(_space_of(holder).get, held)) for holder, held in self._variables]

    @contextmanager
    def reading(self) -> Iterator[None]:
        is_first = self._at_opening is not None
        before, self._at_opening = self._at_opening or self._values(), None
        stamps = [] if is_first else [stamp(each.value) for each in self._arrays]
        yield
        if is_first:
            moved = [not _is_same(each.value, each.content) for each in self._arrays]
        else:
            moved = [stamp(e.value) != then for e, then in zip(self._arrays, stamps, strict=True)]
        self.changed += itertools.compress(self._arrays, moved)
        self._arrays = list(itertools.compress(self._arrays, map(operator.not_, moved)))
        del self._arrays[_MOST_WATCHED:]
        for (holder, held), then, now in zip(self._variables, before, self._values(), strict=True):
            if not all(map(operator.is_, then, now)):
                names = list(itertools.compress(held, map(operator.is_not, then, now)))
                self.changed.append(Earlier(holder, {name: held.pop(name) for name in names}, None))


def _space_of(value: Any) -> dict[str, Any]:
    if type(value) is FunctionType:
        return value.__globals__
    return value if type(value) is dict else instances.own_dict(value)


def _is_dense(array: Any) -> bool:
    if type(array) is np.ndarray:
        return array.flags.writeable
    return layouts.is_strided(array) and not (array.is_meta or array.requires_grad)


def _is_same(value: Any, content: Any) -> bool:
    if type(value) is np.ndarray and value.dtype.hasobject:
        return value.tobytes() == content.tobytes()  # The addresses.
    if type(value) in (np.ndarray, torch.Tensor):  # By their bytes, since NaN equals nothing.
        return parts.digest(value) == parts.digest(content)
    return content is None or rng.is_same(content, _content(value))


def _has_same_items(container: Any, content: Any) -> bool:
    is_same = len(container) == len(content) and all(map(operator.is_, container, content))
    is_dict = isinstance(container, dict)
    return is_same and (not is_dict or _has_same_items(container.values(), content.values()))


def differing(noted: Iterable[Earlier], kept: Container[int] = ()) -> list[tuple[Any, ...]]:
    """What has changed since. A container is training's, unless it is a list in another order.

    `kept`: the ids of those in which any change counts. See `Edits.keep`.
    """
    found = []
    for value, constants, content in noted:
        now = variables_of(value)
        constants = {k: v for k, v in constants.items() if now.get(k, ABSENT) is not v}
        if type(value) not in parts.CONTENT_TYPES:
            is_same = _is_same(value, content)
        elif id(value) in kept:
            is_same = _has_same_items(value, content)
        else:
            is_same = type(value) is not list or len(value) != len(content)
            is_same = is_same or _has_same_items(value, content)
            is_same = is_same or sorted(map(id, value)) != sorted(map(id, content))
        if constants or not is_same:
            found.append((value, constants, None if is_same else content))
    return found


def rewind(noted: Iterable[Earlier]) -> None:
    for value, constants, content in noted:
        assign(value, constants)
        if content is not None and isinstance(value, rng.GENERATOR_TYPES):
            rng.set_generator_state(value, content)
        elif content is not None and type(value) in parts.CONTENT_TYPES:
            parts.set_items(value, content)
        elif content is not None and not _is_same(value, content):
            (value.detach() if isinstance(value, torch.Tensor) else value)[...] = content


def _end(container: Any) -> tuple[int, int]:
    return len(container), 0 if type(container) is set else id(next(reversed(container), None))


class Edits:
    """What the steps have assigned to a stream between two of its batches, such as a weight."""

    def __init__(self) -> None:
        self.trial = Trial()
        self.log: dict[int, list[tuple[Any, dict[str, Any]]]] = {}  # By the batch that came next.
        self.last: list[dict[str, Any]] = []  # The attributes, as the latest fetch left them.
        self.kept: set[int] = set()

    def keep(self, containers: Iterable[Any]) -> None:
        """A resume needs these as the pass began: they were read then, or a fetch fills them."""
        self.kept.update(map(id, containers))

    @contextmanager
    def fetching(self, number: int, noted: list[Earlier]) -> Iterator[None]:
        """Note the edits before this batch, or repeat them if it is read again."""
        if number in self.log:
            rewind(Earlier(value, edited, None) for value, edited in self.log[number])
            self.last = []
        for (value, _, _), last in zip(noted, self.last, strict=False):
            changed = {
                k: v for k, v in instances.own_dict(value).items() if last.get(k, ABSENT) is not v
            }
            if edited := {k: v for k, v in changed.items() if parts.is_constant(v)}:
                self.log.setdefault(number, []).append((value, edited))
        ends = [(e.value, _end(e.value)) for e in noted if type(e.value) in parts.CONTENT_TYPES]
        with self.trial.reading():
            yield
        self.keep(value for value, end in ends if _end(value) != end)
        self.last = [dict(instances.own_dict(each.value)) for each in noted]
