"""Whose memory a tensor or an array has. Writing into one also writes into all that share it."""

import bisect
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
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


def _has_plain_memory(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.size > 0 and not value.dtype.hasobject
    is_other = _span(value) == (0, 0) or value.is_conj() or value.is_neg() or value.is_quantized
    return not is_other and value.numel() > 0


def _can_own(value: Any) -> bool:
    return _has_plain_memory(value) and layouts.is_dense(value) and getattr(value, "is_leaf", True)


def window(owner: Any, value: Any) -> Window | None:
    """For a value that lies wholly in the memory of a dense owner. Else None."""
    if not (_has_plain_memory(owner) and _has_plain_memory(value) and layouts.is_dense(owner)):
        return None
    is_array, size = isinstance(value, np.ndarray), value.itemsize
    strides = list(value.strides) if is_array else [size * each for each in value.stride()]
    offset = _start(value) - _start(owner)
    reaches = [(length - 1) * by for length, by in zip(value.shape, strides, strict=True)]
    first, last = (offset + sum(pick(each, 0) for each in reaches) for pick in (min, max))
    if first < 0 or last + size > owner.nbytes or getattr(value, "requires_grad", False):
        return None
    is_alike = isinstance(owner, np.ndarray) == is_array and owner.dtype == value.dtype
    if is_alike and not any(each % size for each in (offset, *strides)):
        return Window(owner, offset // size, list(value.shape), [by // size for by in strides])
    is_possible = is_array or not offset % size
    return Window(owner, offset, list(value.shape), strides, value.dtype) if is_possible else None


def placements(named: Mapping[int, Any], others: Sequence[Any]) -> Iterator[Composed]:
    """The weights that lie in one of the `others`, as after `vector_to_parameters`.

    The `named` are given by address. Any parameter among the others is a weight too.
    """
    unnamed = {address_of(each): each for each in others if type(each) is torch.nn.Parameter}
    weights = {**unnamed, **named} if unnamed else named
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
        self.too_late: list[Any] = []  # Each holds the memory of one that was taken for an owner.

    def add(self, values: Iterable[Any]) -> None:
        for value in filter(_can_own, values):
            known = self._owners.get(start := _start(value))
            if known is None or known.nbytes < value.nbytes:
                self._starts += [start] * (known is None)
                self._owners[start] = value
        self._starts.sort()

    def add_new(self, value: Any) -> None:
        """One that is about to be stored with its values."""
        if self._starts and _can_own(value):
            span = _start(value), _start(value) + value.nbytes
            inside = self._starts[slice(*(bisect.bisect_left(self._starts, e) for e in span))]
            others = (self._owners[each] for each in inside)
            if any(each is not value and window(value, each) for each in others):
                self.too_late.append(value)
        self.add([value])

    def window(self, value: Any) -> Window | None:
        """Onto the owner of its memory, if that is another."""
        if not (self._starts and _has_plain_memory(value)):
            return None
        owner = self._owners[self._starts[bisect.bisect(self._starts, _start(value)) - 1]]
        return None if owner is value else window(owner, value)
