"""Which live object lies in a stored thing's place, and whether that can be written into it."""

import array
from collections import deque
from collections.abc import MutableMapping
from typing import Any

import numpy as np
import torch

from runmgr.objects import generators, parts, records, rng, services
from runmgr.objects.leaves import Leaf
from runmgr.objects.memory import address_of
from runmgr.objects.parts import Treatment
from runmgr.objects.records import Generator, Instance, key_name
from runmgr.tensors import layouts, sharded


def identity(value: Any) -> Any:
    """Two tensors that are the same memory, laid out alike, are one thing."""
    is_dense = isinstance(value, torch.Tensor) and layouts.is_strided(value)
    is_dense = is_dense and not torch.nn.parameter.is_lazy(value)
    return (address_of(value), value.shape, value.stride(), value.dtype) if is_dense else id(value)


def is_mapping(value: Any) -> bool:
    """`isinstance` would ask the object for its `__class__`, which not every one tells."""
    return issubclass(type(value), MutableMapping)


class Places:
    """Finds what lies in a live container at the keys of a pack's loose value."""

    def __init__(self, live: Any) -> None:
        self._live = live
        self._items: dict[int, tuple[Any, Any]] = {}  # By id of a holder, which is kept too.

    def at(self, keys: list[str]) -> Any:
        value = self._live
        for key in keys:
            if id(value) not in self._items:
                self._items[id(value)] = value, _by_text(value)
            items = self._items[id(value)][1]
            if isinstance(items, dict):
                value = items.get(key)
            else:
                value = items[int(key)] if key.isdecimal() and int(key) < len(items) else None
        return value


def _by_text(live: Any) -> Any:
    if isinstance(live, list | tuple | deque):
        return list(live) if isinstance(live, deque) else live
    return {str(key): item for key, item in counterparts(live).items()}


def counterparts(live: Any) -> dict[Any, Any]:
    return {key_name(key, index): item for index, (key, item) in enumerate(records.children(live))}


def cannot_be_built(live: Any, saved: Any, is_state_dict: bool) -> bool:
    """Whether to load into the live object in this place, as a blank one would lack something."""
    if isinstance(saved, Instance):
        is_iterator = isinstance(live, parts.MOVING)
        return is_state_dict or (services.has_finalizer(type(live)) and not is_iterator)
    is_custom = is_mapping(live) and type(live) not in parts.CONTENT_TYPES
    return is_custom and not is_state_dict


def can_take(live: Any, saved: Any, is_root: bool = False) -> bool:
    match saved:
        case torch.Tensor() | sharded.Shards() | Leaf():
            if not isinstance(live, torch.Tensor) or torch.nn.parameter.is_lazy(live):
                return False
            data = saved.data if isinstance(saved, Leaf) else saved
            is_strided = getattr(data, "layout", torch.strided) is torch.strided
            if not (is_strided and layouts.is_strided(live)) or live.is_inference():
                return False
            sides = zip(live.shape, live.stride(), strict=True)
            if any(side > 1 and not stride for side, stride in sides):
                return False
            fits = (live.shape, live.dtype) == (data.shape, data.dtype)
            is_trained = isinstance(saved, Leaf)
            return (is_trained or (fits and not live.requires_grad)) and live.is_leaf
        case np.ndarray():
            is_array = isinstance(live, np.ndarray) and live.flags.writeable
            return is_array and (live.shape, live.dtype) == (saved.shape, saved.dtype)
        case array.array():
            return isinstance(live, array.array) and live.typecode == saved.typecode
        case Generator():
            return isinstance(live, rng.GENERATOR_TYPES) and rng.family_of(live) == saved.family
        case Instance() if generators.ORIGIN in saved.fields:
            return generators.is_of(live, saved.fields[generators.ORIGIN])
        case Instance():
            if saved.tag == "dataclass" and is_root and is_mapping(live):
                return True
            # Compare only the bare names, so that a class may move to another module.
            is_same = type(live).__qualname__.split(".")[-1] == _last_word(saved.class_name)
            return parts.shape_of(type(live)).role in (Treatment.OBJECT, Treatment.FOREIGN) and (
                is_same or (is_root and saved.tag == "dataclass")
            )
        case dict():
            return is_mapping(live) and not records.is_supplied(type(live))
        case deque():
            return isinstance(live, deque) and (is_root or live.maxlen == saved.maxlen)
    return any(
        isinstance(saved, kind) and isinstance(live, kind) for kind in (list, set, bytearray)
    )


def _last_word(class_name: str) -> str:
    return class_name.rpartition(":")[2].rpartition(".")[2]
