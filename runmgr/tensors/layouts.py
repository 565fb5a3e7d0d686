"""How the elements of a tensor or an array lie in memory.

A kernel chooses its order of summing by that, so equal values in another layout give other bits.
A *layout* is a list of strides in elements, or None for the usual ones. It keeps the order of the
sides, their directions, and which of them repeat an element or skip some. How many they skip is
left out: a column of a large matrix comes back with room for two columns.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

Layout = Sequence[int] | None
PLAIN = torch.Tensor, torch.nn.Parameter
_USUAL = (), (1,)  # Whatever the shape.


def of(value: Any) -> Layout:
    if type(value) not in PLAIN and isinstance(value, np.ndarray):
        return from_strides(value.shape, value.strides, value.itemsize)
    if not (type(value) in PLAIN or has_own_memory(value)) or not is_strided(value):
        return None
    return None if (strides := value.stride()) in _USUAL else from_strides(value.shape, strides)


def is_usual(tensor: torch.Tensor) -> bool:
    """Whether a plain tensor is strided, and has no layout. A save asks this of every one."""
    return (
        tensor.layout is torch.strided
        and not tensor.is_nested
        and ((strides := tensor.stride()) in _USUAL or not from_strides(tensor.shape, strides))
    )


def is_strided(tensor: torch.Tensor) -> bool:
    """Whether it has one shape, and one piece of memory."""
    return tensor.layout is torch.strided and not tensor.is_nested


def has_own_memory(value: Any) -> bool:
    """Whether it is a tensor, and neither a lazy one nor a wrapper of others."""
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    return type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


@functools.lru_cache(4096)
def from_strides(shape: Sequence[int], strides: Sequence[int], itemsize: int = 0) -> Layout:
    """With an `itemsize` they are NumPy's, which count bytes."""
    if 0 in shape:
        return None
    usual = [int(np.prod(shape[side + 1 :])) for side in range(len(shape))]
    # torch tells channels-last by the strides of sides of length 1 too. NumPy ignores those.
    found = [
        (each if itemsize else by) if length == 1 else 0
        for length, by, each in zip(shape, strides, usual, strict=True)
    ]
    old, new = itemsize or 1, 1  # The stride that would leave no gap.
    for side in sorted(range(len(shape)), key=lambda side: abs(strides[side])):
        if shape[side] > 1 and (by := abs(strides[side])):
            new += by != old
            found[side] = new if strides[side] > 0 else -new
            old, new = by * shape[side], new * shape[side]
    return None if found == usual else tuple(found)


def _extent(shape: Sequence[int], layout: Sequence[int]) -> int:
    return 1 + sum((length - 1) * abs(by) for length, by in zip(shape, layout, strict=True))


def is_dense(value: Any) -> bool:
    """Whether its elements fill their memory, each once and none backwards."""
    if (layout := of(value)) is None:
        return True
    sides = [(length, by) for length, by in zip(value.shape, layout, strict=True) if length > 1]
    is_forward = all(by > 0 for _, by in sides)
    return is_forward and _extent(value.shape, layout) == np.prod(value.shape)


def empty(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, layout: Layout) -> Any:
    if layout is None:
        return torch.empty(shape, dtype=dtype, device=like.device)
    return torch.empty_strided(shape, layout, dtype=dtype, device=like.device)


def copy(target: torch.Tensor, values: torch.Tensor) -> None:
    """Where the target is expanded, all its elements along that side are one."""
    if 0 in (strides := target.stride()):
        once = tuple(slice(None if by else 1) for by in strides)
        target, values = target[once], values[once]
    target.copy_(values)


def laid_out(values: Any, layout: Layout) -> Any:
    """A copy with that layout. For None, the values themselves."""
    if layout is None:
        return values
    if isinstance(values, torch.Tensor):
        copy(result := empty(values, values.shape, values.dtype, layout), values)
        return result
    strides = [by * values.itemsize for by in layout]
    start = sum((1 - n) * by for n, by in zip(values.shape, strides, strict=True) if by < 0)
    memory = bytearray(_extent(values.shape, layout) * values.itemsize)
    (array := np.ndarray(values.shape, values.dtype, memory, start, strides))[...] = values
    return array
