"""Copying stored tensors into the live tensors that are in their place.

A captured CUDA graph goes on using the memory that it was captured with. And a device may have no
room for the old state and the new at once.
"""

from collections import deque
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch

from runmgr.objects.parts import SCALARS
from runmgr.objects.records import everything_in
from runmgr.tensors import sharded


class InPlace:
    """One load. Tensors that are one in the stored state are one afterwards, and no others are."""

    def __init__(self, saved: Any, protected: Callable[[], Iterable[torch.Tensor]] = tuple) -> None:
        """`saved` is all that will be loaded. `protected` gives the tensors of other objects."""
        self._saved = saved
        self._find_protected = protected
        self._results: dict[int, tuple[Any, Any]] = {}  # By id: a stored value, and what it became.
        self._written: set[tuple[torch.device, int]] = set()

    def put(self, live: Any, saved: Any) -> Any:
        """`saved`, with each tensor replaced by the live one that has taken its values, if any."""
        if type(saved) in SCALARS:
            return saved
        if id(saved) not in self._results:
            self._results[id(saved)] = saved, saved
            self._results[id(saved)] = saved, saved if live is saved else self._put(live, saved)
        return self._results[id(saved)][1]

    def _put(self, live: Any, saved: Any) -> Any:
        if isinstance(saved, torch.Tensor):
            return live if self.take(live, saved) else saved
        if isinstance(saved, dict) and isinstance(live, dict):
            for key, item in list(saved.items()):
                saved[key] = self.put(live.get(key), item)
        elif type(saved) in (list, tuple, deque) and type(live) is type(saved):
            items = [self.put(*pair) for pair in zip(live, saved, strict=False)]
            if type(saved) is tuple:
                return (*items, *saved[len(items) :])
            for index, item in enumerate(items):
                saved[index] = item
        return saved

    def take(self, live: Any, saved: Any) -> bool:
        """Copy the values into `live`, if it can stand in for `saved`. Returns whether it can."""
        pairs = _parts(live, saved)
        if pairs is None or not all(self._may_write(*pair) for pair in pairs):
            return False
        for target, source in pairs:
            self._written.add(_address(target))
            if _address(target) != _address(source):
                target.detach().copy_(source)
        return True

    @cached_property
    def _protected(self) -> set[int]:
        tensors = map(sharded.local, self._find_protected())
        return {tensor.untyped_storage().data_ptr() for tensor in tensors if _has_memory(tensor)}

    @cached_property
    def _sources(self) -> set[tuple[torch.device, int]]:
        tensors = (each for each in everything_in(self._saved) if isinstance(each, torch.Tensor))
        return {_address(part) for each in tensors for part, _ in _parts(each, each) or ()}

    def _may_write(self, target: torch.Tensor, source: torch.Tensor) -> bool:
        if target.requires_grad or target.is_inference() or _address(target) in self._written:
            return False
        # An earlier load may have handed over a stored tensor that now goes somewhere else.
        if _address(target) in self._sources and _address(target) != _address(source):
            return False
        # Another object's tensor is not overwritten. As a source, it stays shared with that object.
        return self._protected.isdisjoint(t.untyped_storage().data_ptr() for t in (target, source))


def _address(tensor: torch.Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.data_ptr()


def _has_memory(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not tensor.is_conj()
        and tensor.device.type not in ("meta", "lazy", "xla")
        and tensor.numel() > 0
    )


def _strides(tensor: torch.Tensor) -> list[int]:
    return [stride for side, stride in zip(tensor.shape, tensor.stride(), strict=True) if side > 1]


def _parts(live: Any, saved: Any) -> list[tuple[torch.Tensor, torch.Tensor]] | None:
    """The plain tensors of each, in pairs. None unless the two are built alike."""
    if type(live) is not type(saved) or (live.shape, live.dtype) != (saved.shape, saved.dtype):
        return None
    if sharded.is_sharded(live):
        is_alike = live.placements == saved.placements
        return _parts(sharded.local(live), sharded.local(saved)) if is_alike else None
    if hasattr(live, "__tensor_flatten__"):  # Such as the state of a low-bit optimizer.
        names, context = live.__tensor_flatten__()
        if (names, context) != saved.__tensor_flatten__():
            return None
        inner = [_parts(getattr(live, name), getattr(saved, name)) for name in names]
        return None if None in inner else [pair for pairs in inner for pair in pairs or ()]
    is_alike = _has_memory(live) and _has_memory(saved) and _strides(live) == _strides(saved)
    return [(live, saved)] if is_alike else None
