"""The modules, optimizers and the like inside a container, which get names of their own."""

from collections import deque
from collections.abc import Container, Iterator
from typing import Any

import torch

from runmgr.objects import rng
from runmgr.objects.baseline import Baseline
from runmgr.objects.parts import SCALARS
from runmgr.objects.records import children, everything_in, is_supplied, key_name
from runmgr.tracked.kinds import table
from runmgr.tracked.kinds.base import CONTAINER, Member

_DEEPEST = 8
_MANY = 4096


def find(name: str, root: Any, tracked: Container[int]) -> Iterator[Member]:
    """`tracked` has the ids of objects that have a name already. They do not get another."""
    seen = {id(root)}

    def search(holder: Member, is_in_object: bool) -> Iterator[Member]:
        if len(holder.keys) >= _DEEPEST or isinstance(holder.value, deque):
            return
        is_in_object = is_in_object or (
            table.kind_of(holder.value) is None and not isinstance(holder.value, tuple)
        )
        for index, (key, item) in enumerate(
            () if _is_only_data(holder.value) else children(holder.value)
        ):
            if type(item) in SCALARS:
                continue
            kind = table.kind_of(item)
            is_part = kind not in (None, CONTAINER)
            if is_in_object or not is_part:
                is_own = isinstance(item, torch.Tensor) or is_supplied(type(item))
                if is_own or id(item) in tracked or id(item) in seen:
                    continue
                seen.add(id(item))
            if key_name(key, index) is not key and is_in_object:
                continue
            path = f"{holder.path}/{key_name(key, index)}"
            part = Member(f"{holder.name}.{key}", path, (*holder.keys, key), item)
            if not is_part:
                yield from search(part, is_in_object)
            elif not isinstance(item, torch.Tensor) or (item.requires_grad and item.is_leaf):
                yield part

    return search(Member(name, name, (), root), False)


def _is_only_data(container: Any) -> bool:
    """A quick look at a large one, which spares a look at each of its items."""
    if type(container) not in (list, tuple, dict) or len(container) < _MANY:
        return False
    (survey := Baseline()).add({"": container})
    kinds = {kind for group in survey.groups for kind in set(group.kinds)}
    if any(hasattr(kind, "state_dict") or issubclass(kind, rng.GENERATOR_TYPES) for kind in kinds):
        return False
    return not any(tensor.requires_grad for _, tensor in survey.of_kind(torch.Tensor))


def is_replaced(part: Member, root: Any, siblings: Container[int]) -> bool:
    """Whether another of its kind has taken its place, and it is nowhere else in the container."""
    value = root
    for key in part.keys:
        value = dict(children(value)).get(key)
    if id(value) in siblings or table.kind_of(value) != table.kind_of(part.value):
        return False
    return not any(each is part.value for each in everything_in(root))
