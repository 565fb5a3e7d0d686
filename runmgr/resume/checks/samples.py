"""Hashes of a tensor, an array or a list of numbers, at a cost that does not grow with its size."""

import array
import functools
from typing import Any

import numpy as np
import torch
import xxhash

from runmgr.state import sharded
from runmgr.state.sampling import taken

_WHOLE_BYTES = 1 << 18
_WHOLE_ITEMS = 1 << 13
_NUMBERS = {int, float, bool}


def hashed(data: Any) -> int:
    return xxhash.xxh3_64_intdigest(data.encode(errors="replace") if type(data) is str else data)


@functools.lru_cache(64)
def _places(count: int) -> np.ndarray[Any, Any]:
    """The indices to sample: both ends, where buffers fill, and a spread between them.

    The spread uses the golden ratio, so that it lines up with no row length.
    """
    spread = (np.arange(512) * 0.6180339887 % 1 * count).astype(np.int64)
    return np.concatenate([np.arange(256), np.sort(spread), np.arange(count - 256, count)])


def of_tensor(tensor: torch.Tensor) -> int:
    tensor = sharded.local(tensor)
    with torch._C.DisableTorchFunction():  # A subclass's own code must not run.
        outline = f"{tuple(tensor.shape)} {tensor.dtype}"
        is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        is_there = tensor.device.type not in ("meta", "xla", "lazy") and tensor.numel()
        if not (is_plain and is_there) or tensor.layout is not torch.strided or tensor.is_quantized:
            return hashed(outline)
        if not tensor.untyped_storage().nbytes():  # FSDP frees it between steps.
            return hashed(outline)
        values = tensor.detach()
        if values.numel() * values.element_size() > _WHOLE_BYTES:
            values = taken(values, torch.from_numpy(_places(values.numel())))
        values = values.resolve_conj().resolve_neg().cpu().reshape(-1)
        values = (
            values.clone(memory_format=torch.contiguous_format) if values.stride(0) != 1 else values
        )
        return hashed(outline) ^ hashed(values.view(torch.uint8).numpy())


def of_array(values: np.ndarray[Any, Any]) -> int:
    is_on_disk, values = issubclass(type(values), np.memmap), np.asarray(values)
    outline = hashed(f"{values.shape} {values.dtype}")
    if is_on_disk or values.dtype.hasobject:
        return outline
    if values.nbytes > _WHOLE_BYTES and values.size > 1024:
        values = values.flat[_places(values.size)]
    return outline ^ (hashed(values.tobytes()) if values.nbytes <= _WHOLE_BYTES else 0)


def of_numbers(items: list[Any] | tuple[Any, ...]) -> int | None:
    """A hash of the items, or None unless they are all plain numbers."""
    some = items[:: len(items) // _WHOLE_ITEMS + 1]
    return hashed(array.array("d", some)) if set(map(type, some)) <= _NUMBERS else None
