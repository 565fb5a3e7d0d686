"""Whose memory a tensor or an array has. Writing into one also writes into all that share it."""

import bisect
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from runmgr.objects.baseline import Baseline
from runmgr.objects.records import Composed, Window
from runmgr.tensors import layouts, sharded


def address_of(tensor: torch.Tensor) -> int:
    if type(tensor) in layouts.PLAIN and tensor.is_cpu and layouts.is_strided(tensor):
        return tensor.data_ptr() or id(tensor)
    has_none = torch.nn.parameter.is_lazy(tensor) or not layouts.is_strided(tensor)
    has_none = has_none or tensor.device.type == "xla"
    return id(tensor) if has_none else sharded.local(tensor).data_ptr() or id(tensor)


def _span(value: Any) -> tuple[int, int]:
    """The addresses of all the memory that it is a view of."""
    while isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray | torch.Tensor):
        value = value.base
    if isinstance(value, np.ndarray):
        return value.ctypes.data, value.ctypes.data + value.nbytes
    has_memory = type(value) in layouts.PLAIN and layouts.is_strided(value)
    if not has_memory or value.device.type in ("meta", "xla", "lazy"):
        return 0, 0
    return (start := value.untyped_storage().data_ptr()), start + value.untyped_storage().nbytes()


class Memory:
    """The memory of the baseline's arrays, and that of the arrays which one load has filled."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        self._claimed: dict[int, Any] = {}

    @functools.cached_property
    def _spans(self) -> np.ndarray[Any, Any]:
        arrays = self._baseline.of_kind((torch.Tensor, np.ndarray))
        return np.array([_span(each) for _, each in arrays], np.uint64).reshape(-1, 2)

    def claim(self, value: Any) -> bool:
        """Whether it may be written into, as its memory is all its own. Only once is it so."""
        if not isinstance(value, torch.Tensor | np.ndarray):
            return True
        start, end = _span(value)
        if start in self._claimed or end - start != value.nbytes:
            return False
        self._claimed[start] = value
        return not ((self._spans[:, 0] < end) & (start < self._spans[:, 1])).any()


def _start(value: Any) -> int:
    return value.ctypes.data if isinstance(value, np.ndarray) else value.data_ptr()


def _type_name(value: Any) -> str:
    return str(value.dtype).removeprefix("torch.")


def _has_plain_memory(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf" and value.size > 0 and min(value.strides, default=0) >= 0
    return (
        _span(value) != (0, 0) and value.numel() > 0 and not (value.is_complex() or value.is_neg())
    )


def placements(weights: Mapping[int, Any], others: Iterable[Any]) -> Iterator[Composed]:
    """The weights, given by address, that lie in one of these, as after `vector_to_parameters`."""
    for base in (each for each in others if type(each) is torch.Tensor):
        start, end = _span(base)
        is_whole = end - start == base.nbytes > 0 if start in weights else False
        for each in weights.values() if is_whole and base.is_contiguous() else ():
            is_part = type(each) in layouts.PLAIN and each.shape != base.shape
            if is_part and _span(each) == (start, end) and each.dtype == base.dtype:
                window = Window(base, each.storage_offset(), [*each.shape], [*each.stride()])
                yield Composed("placed", [each, window])


def place(tensor: torch.Tensor, memory: torch.Tensor) -> None:
    if address_of(tensor) != address_of(memory):
        tensor.data = memory


class Owners:
    """Tensors and arrays by address, to find that another lies in the memory of one of them.

    `detach`, `numpy`, `from_numpy` and `.data` make such twins, and leave no other trace.
    """

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._owners: dict[int, Any] = {}

    def add(self, values: Iterable[Any]) -> None:
        for value in filter(_has_plain_memory, values):
            known = self._owners.get(start := _start(value))
            if (
                layouts.is_dense(value)
                and getattr(value, "is_leaf", True)
                and (known is None or known.nbytes < value.nbytes)
            ):
                self._starts += [start] * (known is None)
                self._owners[start] = value
        self._starts.sort()

    def window(self, value: Any) -> Window | None:
        """Onto the owner of its memory, if that is another."""
        if not (self._starts and _has_plain_memory(value)) or getattr(
            value, "requires_grad", False
        ):
            return None
        start, size, is_array = _start(value), value.itemsize, isinstance(value, np.ndarray)
        owner = self._owners[first := self._starts[bisect.bisect(self._starts, start) - 1]]
        strides = [each // size for each in value.strides] if is_array else list(value.stride())
        last = start + size * sum((n - 1) * by for n, by in zip(value.shape, strides, strict=True))
        is_inside = first <= start and last < first + owner.nbytes
        if owner is value or not is_inside or _type_name(owner) != _type_name(value):
            return None
        is_alike = isinstance(owner, np.ndarray) == is_array
        base = owner if is_alike else Composed("array" if is_array else "tensor", [owner])
        return Window(base, (start - first) // size, list(value.shape), strides)
