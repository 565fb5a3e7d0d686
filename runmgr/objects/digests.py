"""A number for the whole content of a tensor, an array or an object that is written in C."""

import copyreg
import ctypes
import functools
import mmap
import pickle
import warnings
from collections import ChainMap
from typing import Any

import numpy as np
import torch
import xxhash

from runmgr.tensors import layouts, sharded
from runmgr.tensors.checksum import checksums

_SMALL = 1 << 16  # Bytes.


@functools.lru_cache(4096)
def _seed(*outline: Any) -> int:
    return xxhash.xxh3_64_intdigest(str(outline).encode())


def _is_small_and_bare(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and layouts.is_strided(tensor)
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and tensor.grad is None
        and tensor.nbytes <= _SMALL
        and tensor.is_contiguous()
        and tensor.untyped_storage().nbytes() > 0
        and tensor.data_ptr() > 0
    )


def of_tensor(tensor: torch.Tensor) -> int | None:
    """Of its values and its gradient. None if they cannot be read."""
    try:
        if _is_small_and_bare(tensor):  # A dataset may be a million of these.
            data = ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
            return xxhash.xxh3_64_intdigest(
                data, _seed(tensor.shape, tensor.stride(), tensor.dtype)
            )
        return _of_any(tensor)
    except (RuntimeError, TypeError):
        return None


def _of_any(tensor: torch.Tensor) -> int | None:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return 0
    if tensor.is_nested:
        return of_pickle([of_tensor(each) for each in tensor.detach().unbind()])
    grad = tensor.grad if tensor.is_leaf else None
    with torch._C.DisableTorchFunctionSubclass():
        outline = f"{tensor.shape} {tensor.dtype} {tensor.requires_grad} {layouts.of(tensor)}"
    pieces = _dense(tensor) + ([] if grad is None else _dense(grad))
    return xxhash.xxh3_64_intdigest(b"".join([outline.encode(), *checksums(pieces)]))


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
    seed = _seed(array.shape, array.dtype)
    if array.base is not None and _is_read_only_file(array):
        return seed
    if array.dtype.hasobject:
        return of_pickle(array)
    hasher = xxhash.xxh3_64(seed=seed)
    hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return hasher.intdigest()


def _is_read_only_file(value: Any) -> bool:
    while isinstance(value, np.ndarray | memoryview):
        value = value.base if isinstance(value, np.ndarray) else value.obj
    return isinstance(value, mmap.mmap) and memoryview(value).readonly


def of_mapping(memory: mmap.mmap) -> int | None:
    """One that is only read has no state but its position."""
    return 0 if memory.closed else memory.tell() if _is_read_only_file(memory) else None


class _Hasher:
    def __init__(self) -> None:
        self.state = xxhash.xxh3_64()

    def write(self, data: Any) -> None:
        self.state.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """Its own pickle names its memory's address."""
    if (digest := of_tensor(tensor)) is None:
        raise TypeError("It cannot be read.")
    return int, (digest,)


_REDUCERS = ChainMap[Any, Any](dict.fromkeys(layouts.PLAIN, _reduce_tensor), copyreg.dispatch_table)


def of_pickle(value: Any) -> int | None:
    """Of what it gives to pickle, which is never kept. None if it gives nothing."""
    pickler = pickle.Pickler(hasher := _Hasher(), 5, buffer_callback=hasher.write)
    pickler.fast = True  # Without a memo, equal content gives equal bytes.
    pickler.dispatch_table = _REDUCERS
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            pickler.dump(value)
    except Exception:  # A class may raise anything to refuse.
        return None
    return hasher.state.intdigest()
