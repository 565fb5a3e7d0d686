"""The state that decides the order of a pass, as it was when the pass began.

A resume reads the interrupted pass again from its start. By the checkpoint, a sampler or a stream
may have moved its generator on, shuffled its list or counted its batches.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from runmgr.objects import parts, records, rng
from runmgr.objects.parts import ABSENT


class Earlier(NamedTuple):
    """One level of an object. It has no identity of its own, so it is stored as a plain tuple."""

    value: Any
    constants: dict[str, Any]  # Its attributes that are numbers, texts and the like.
    content: Any  # A list's items, a generator's state or an array's values; else None.


def _content(value: Any) -> Any:
    if isinstance(value, rng.GENERATOR_TYPES):
        return rng.generator_state(value)
    if type(value) is torch.Tensor:
        return value.detach().clone()
    return copy.copy(value) if type(value) in (list, np.ndarray) else None


def _constants(value: Any) -> dict[str, Any]:
    return {name: item for name, item in parts.attributes(value).items() if parts.is_constant(item)}


def note(sources: Iterable[Any]) -> list[Earlier]:
    usable = (e for e in sources if parts.shape_of(type(e)).role is parts.Treatment.OBJECT)
    usable = (e for e in usable if not (records.is_supplied(type(e)) or rng.is_global(e)))
    return [Earlier(each, _constants(each), _content(each)) for each in usable]


def differing(noted: Iterable[Earlier]) -> list[tuple[Any, ...]]:
    """What has changed since. A list that has grown or shrunk is training's, and is left out."""
    found = []
    for value, constants, content in noted:
        now = parts.attributes(value)
        constants = {k: v for k, v in constants.items() if now.get(k, ABSENT) is not v}
        if type(value) is list:
            is_same = len(value) != len(content) or all(
                a is b for a, b in zip(value, content, strict=True)
            )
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
        elif content is not None:
            (value.detach() if isinstance(value, torch.Tensor) else value)[:] = content


class Edits:
    """What the steps have assigned to a stream between two of its batches, such as a weight."""

    def __init__(self) -> None:
        self.log: dict[int, list[tuple[Any, dict[str, Any]]]] = {}  # By the batch that came next.
        self.last: list[dict[str, Any]] = []  # The attributes, as the latest fetch left them.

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
        yield
        self.last = [dict(parts.own_dict(each.value)) for each in noted]
