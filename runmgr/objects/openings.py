"""The state that decides the order of a pass, as it was when the pass began.

A resume reads the interrupted pass again from its start. By the checkpoint, a sampler or a stream
may have moved its generator on, shuffled its list or counted its batches.
"""

import copy
import operator
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from runmgr.objects import parts, records, rng, sets
from runmgr.objects.parts import ABSENT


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


def _constants(value: Any) -> dict[str, Any]:
    return {name: item for name, item in parts.attributes(value).items() if parts.is_constant(item)}


def note(sources: Iterable[Any]) -> list[Earlier]:
    usable = (e for e in sources if parts.shape_of(type(e)).role is parts.Treatment.OBJECT)
    usable = (e for e in usable if not (records.is_supplied(type(e)) or rng.is_global(e)))
    return [Earlier(each, _constants(each), _content(each)) for each in usable]


def differing(noted: Iterable[Earlier], buffers: Container[int] = ()) -> list[tuple[Any, ...]]:
    """What has changed since. A container is training's, unless it is a list in another order.

    `buffers`: the ids of those that reading has filled or emptied, such as a shuffle buffer.
    """
    found = []
    for value, constants, content in noted:
        now = parts.attributes(value)
        constants = {k: v for k, v in constants.items() if now.get(k, ABSENT) is not v}
        if type(value) in parts.CONTENT_TYPES:
            is_reordered = type(value) is list and len(value) == len(content)
            is_reordered = is_reordered and not all(map(operator.is_, value, content))
            is_same = not (is_reordered or id(value) in buffers)
        else:
            is_same = content is None or rng.is_same(content, _content(value))
        if constants or not is_same:
            found.append((value, constants, None if is_same else content))
    return found


def rewind(noted: Iterable[Earlier]) -> None:
    for value, constants, content in noted:
        facet = parts.shape_of(type(value)).attributes
        for name, item in constants.items() if facet and facet.write else ():
            facet.write(value, name, item)  # type: ignore[misc, union-attr]
        if content is not None and isinstance(value, rng.GENERATOR_TYPES):
            rng.set_generator_state(value, content)
        elif content is not None and type(value) in parts.CONTENT_TYPES:
            parts.set_items(value, content)
        elif content is not None:
            (value.detach() if isinstance(value, torch.Tensor) else value)[:] = content


def _end(container: Any) -> tuple[int, int]:
    return len(container), 0 if type(container) is set else id(next(reversed(container), None))


class Edits:
    """What the steps have assigned to a stream between two of its batches, such as a weight."""

    def __init__(self) -> None:
        self.log: dict[int, list[tuple[Any, dict[str, Any]]]] = {}  # By the batch that came next.
        self.last: list[dict[str, Any]] = []  # The attributes, as the latest fetch left them.
        self.buffers: set[int] = set()  # By id: the containers whose length a fetch has changed.

    @contextmanager
    def fetching(self, number: int, noted: list[Earlier]) -> Iterator[None]:
        """Note the edits before this batch, or repeat them if it is read again."""
        if number in self.log:
            rewind(Earlier(value, edited, None) for value, edited in self.log[number])
            self.last = []
        for (value, _, _), last in zip(noted, self.last, strict=False):
            changed = {
                k: v for k, v in parts.own_dict(value).items() if last.get(k, ABSENT) is not v
            }
            if edited := {k: v for k, v in changed.items() if parts.is_constant(v)}:
                self.log.setdefault(number, []).append((value, edited))
        ends = [(e.value, _end(e.value)) for e in noted if type(e.value) in parts.CONTENT_TYPES]
        yield
        self.buffers |= {id(value) for value, end in ends if _end(value) != end}
        self.last = [dict(parts.own_dict(each.value)) for each in noted]
