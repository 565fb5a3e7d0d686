"""The modules, optimizers and the like inside a container, which get names of their own."""

from collections import deque
from collections.abc import Container, Iterator
from typing import Any

import torch

from runmgr.state import objects, plain, sifting
from runmgr.state.kinds.base import Part
from runmgr.state.records import SCALARS, children, everything_in

_DEEPEST = 8


def find(name: str, root: Any, tracked: Container[int]) -> Iterator[Part]:
    """`tracked` has the ids of objects that have a name already. They do not get another."""
    seen = {id(root)}

    def search(holder: Part, is_in_object: bool) -> Iterator[Part]:
        if len(holder.keys) >= _DEEPEST or isinstance(holder.value, deque):
            return
        is_in_object = is_in_object or (
            objects.kind_of(holder.value) is None and not isinstance(holder.value, tuple)
        )
        for key, key_name, item in sifting.notable(holder.value):
            if type(item) in SCALARS:
                continue
            kind = objects.kind_of(item)
            is_part = kind not in (None, objects.CONTAINER)
            if is_in_object or not is_part:
                is_own = isinstance(item, torch.Tensor) or plain.is_supplied(type(item))
                if is_own or id(item) in tracked or id(item) in seen:
                    continue
                seen.add(id(item))
            if key_name is not key and is_in_object:
                continue
            path = f"{holder.path}/{key_name}"
            part = Part(f"{holder.name}.{key}", path, (*holder.keys, key), item)
            if not is_part:
                yield from search(part, is_in_object)
            elif not isinstance(item, torch.Tensor) or (item.requires_grad and item.is_leaf):
                yield part

    return search(Part(name, name, (), root), False)


def is_replaced(part: Part, root: Any, siblings: Container[int]) -> bool:
    """Whether another of its kind has taken its place, and it is nowhere else in the container."""
    value = root
    for key in part.keys:
        value = dict(children(value)).get(key)
    if id(value) in siblings or objects.kind_of(value) != objects.kind_of(part.value):
        return False
    return not any(each is part.value for each in everything_in(root))
