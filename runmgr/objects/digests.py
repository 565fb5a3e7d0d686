"""A number for the whole content of a tensor, an array or an object that is written in C."""

import mmap
import pickle
import warnings
from typing import Any

import numpy as np
import torch
import xxhash

from runmgr.tensors import layouts, sharded
from runmgr.tensors.checksum import checksums


def of_tensor(tensor: torch.Tensor) -> int | None:
    """Of its values and its gradient. None if they cannot be read."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return 0
    if tensor.is_nested:
        return of_pickle([of_tensor(each) for each in tensor.detach().unbind()])
    grad = tensor.grad if tensor.is_leaf else None
    with torch._C.DisableTorchFunctionSubclass():
        outline = f"{tensor.shape} {tensor.dtype} {tensor.requires_grad} {layouts.of(tensor)}"
    try:
        pieces = _dense(tensor) + ([] if grad is None else _dense(grad))
        return xxhash.xxh3_64_intdigest(b"".join([outline.encode(), *checksums(pieces)]))
    except (RuntimeError, TypeError):
        return None


def _dense(tensor: Any) -> list[torch.Tensor]:
    tensor = sharded.local(tensor)
    if hasattr(tensor, "__tensor_flatten__"):
        names, _ = tensor.__tensor_flatten__()
        return [piece for name in names for piece in _dense(getattr(tensor, name))]
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.layout is not torch.strided:
        tensor = tensor.to_sparse_coo()
        return [tensor._indices(), tensor._values()]
    if tensor.is_cpu and tensor.numel() and not tensor.untyped_storage().data_ptr():
        raise RuntimeError("It has no memory.")
    return [tensor.detach().as_subclass(torch.Tensor)]


def of_array(array: np.ndarray[Any, Any]) -> int | None:
    outline = f"{array.shape} {array.dtype}".encode()
    if _is_read_only_file(array):
        return xxhash.xxh3_64_intdigest(outline)
    if array.dtype.hasobject:
        return of_pickle(array)
    hasher = xxhash.xxh3_64(outline)
    hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return hasher.intdigest()


def _is_read_only_file(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap) and memoryview(array).readonly


class _Hasher:
    def __init__(self) -> None:
        self.state = xxhash.xxh3_64()

    def write(self, data: Any) -> None:
        self.state.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


def of_pickle(value: Any) -> int | None:
    """Of what it gives to pickle, which is never kept. None if it gives nothing."""
    pickler = pickle.Pickler(hasher := _Hasher(), 5, buffer_callback=hasher.write)
    pickler.fast = True  # Without a memo, equal content gives equal bytes.
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            pickler.dump(value)
    except Exception:  # A class may raise anything to refuse.
        return None
    return hasher.state.intdigest()
