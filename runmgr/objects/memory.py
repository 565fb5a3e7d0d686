"""Whose memory a tensor or an array has. Writing into one also writes into all that share it."""

import functools
from typing import Any

import numpy as np
import torch

from runmgr.objects.baseline import Baseline
from runmgr.tensors import sharded


def address_of(tensor: torch.Tensor) -> int:
    if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided:
        return tensor.data_ptr() or id(tensor)
    has_none = tensor.is_sparse or tensor.device.type == "xla" or torch.nn.parameter.is_lazy(tensor)
    return id(tensor) if has_none else sharded.local(tensor).data_ptr() or id(tensor)


def _span(value: Any) -> tuple[int, int]:
    """The addresses of all the memory that it is a view of."""
    while isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray | torch.Tensor):
        value = value.base
    if isinstance(value, np.ndarray):
        return value.ctypes.data, value.ctypes.data + value.nbytes
    has_memory = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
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
