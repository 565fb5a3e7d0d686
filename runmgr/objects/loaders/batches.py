"""A small digest of a batch, to tell whether a resume meets the same one.

It is bounded in depth, width and size, runs none of the user's code, and holds only hashes.
"""

import itertools
import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import xxhash

from runmgr.objects import recipes, services
from runmgr.objects.loaders.components import attributes

# A hash for each leaf of the batch; None for one that may differ, such as a clock reading.
Digest = list[int | None]

_MOST_LEAVES = 64
_MOST_ITEMS = 16  # Of one container.
_MOST_VALUES = 1024  # Of one tensor, array or text.
_DEEPEST = 6
_ADDRESS_OR_DATE = re.compile(r" at 0x[0-9a-fA-F]+|\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.]*")
_NAMES_A_TIME = re.compile("time|elapsed|duration|latency|seconds|_at$")


def digest(batch: Any, may_wait: bool = True) -> Digest:
    """Unless it `may_wait`, tensors on an accelerator are left out."""
    return list(itertools.islice(_leaves(batch, 0, False, may_wait), _MOST_LEAVES))


def is_same(a: Digest | None, b: Digest | None) -> bool:
    """None stands for no batch at all."""
    if a is None or b is None:
        return a is b
    return len(a) == len(b) and all(x == y or None in (x, y) for x, y in zip(a, b, strict=True))


def hashed(*values: Any) -> int:
    """A hash of values of Python's built-in types."""
    return xxhash.xxh3_64_intdigest(ascii(values).encode()) >> 12


def _spread(size: int, most: int) -> np.ndarray:
    return np.arange(size) if size <= most else np.arange(most) * (size - 1) // (most - 1)


def _leaves(value: Any, depth: int, is_time: bool, may_wait: bool) -> Iterator[int | None]:
    kind = type(value)
    if value is None or kind is bool:
        yield hashed(value)
    elif kind in (int, float) or issubclass(kind, torch.Tensor | np.ndarray | np.generic):
        found = None
        with suppress(Exception):  # Sparse, nested, or without values.
            is_at_hand = may_wait or not issubclass(kind, torch.Tensor) or value.is_cpu
            found = _of_numbers(value, is_time) if is_at_hand else None
        yield found
    elif issubclass(kind, str):
        text = _ADDRESS_OR_DATE.sub("", str.__getitem__(value, slice(_MOST_VALUES)))
        # Each job may have its data in another folder.
        yield hashed(text.rpartition("/")[2] if text.startswith("/") else text)
    elif kind in (bytes, bytearray):
        yield hashed(len(value), value[:: len(value) // _MOST_VALUES + 1])
    elif depth == _DEEPEST:
        yield None
    elif base := next((each for each in (list, tuple, deque) if issubclass(kind, each)), None):
        sequence: Any = base
        size = sequence.__len__(value)
        items = [sequence.__getitem__(value, i) for i in _spread(size, _MOST_VALUES)]
        if {type(item) for item in items} in ({int}, {float}):
            yield _of_numbers(items, is_time)
            return
        yield hashed(size)
        for index in _spread(len(items), _MOST_ITEMS):
            yield from _leaves(items[index], depth + 1, is_time, may_wait)
    elif services.is_whole(kind):  # Its attributes are caches, which using a batch may fill.
        yield from _leaves(recipes.of(value), depth + 1, is_time, may_wait)
    else:
        named = value if issubclass(kind, dict) else attributes(value)
        pairs = list(itertools.islice(dict.items(named), _MOST_LEAVES))
        if all(type(key) is str for key, _ in pairs):
            pairs.sort(key=lambda pair: pair[0])  # Keys that came out of a set have no order.
        yield hashed(kind.__name__)
        for key, item in pairs:
            yield from _leaves(
                item, depth + 1, type(key) is str and bool(_NAMES_A_TIME.search(key)), may_wait
            )


def _of_numbers(value: Any, is_time: bool) -> int | None:
    if issubclass(type(value), torch.Tensor):
        with torch._C.DisableTorchFunctionSubclass():
            if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                return None
            shape, sample = tuple(value.shape), _sample(value.detach())
    else:
        array = np.asarray(value)
        if array.dtype.hasobject:
            return None
        shape, sample = array.shape, array.flat[_spread(array.size, _MOST_VALUES)]
    # Python's own numbers, or a batch of them.
    is_plain = len(shape) <= 1 and sample.size and sample.dtype in (np.float64, np.int64)
    if is_plain and ((is_time and sample.dtype == np.float64) or _is_clock_or_address(sample)):
        return None
    return hashed(shape, xxhash.xxh3_64_intdigest(sample.tobytes()))


def _taken(tensor: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """`tensor.take`, which itself refuses float8, fp4 and the wider unsigned types."""
    if tensor.is_complex():
        return tensor.take(indices)
    as_integers = tensor.detach().resolve_neg().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return as_integers.take(indices).view(tensor.dtype)


def _sample(tensor: torch.Tensor) -> np.ndarray:
    if tensor.numel() > _MOST_VALUES:
        indices = torch.as_tensor(_spread(tensor.numel(), _MOST_VALUES), device=tensor.device)
        tensor = _taken(tensor, indices)
    if tensor.is_floating_point() and tensor.itemsize < 4:  # NumPy lacks most of these.
        tensor = tensor.float()
    return tensor.numpy(force=True).reshape(-1)


def _is_clock_or_address(sample: np.ndarray) -> bool:
    low, high = float(sample.min()), float(sample.max())
    is_whole = not (sample % 1).any() if np.isfinite(sample).all() else False
    if is_whole and low >= 2**40 and high < 2**48 and not (sample % 8).any():
        return True
    readings = [(time.time(), scale) for scale in (1, 1e3, 1e6, 1e9)]
    for now in (time.monotonic(), time.perf_counter()):
        readings += [(now, 1e9 if is_whole else 1)]
    # Allow ten minutes, as workers make batches ahead. `now / 2` keeps small numbers out.
    return any(
        max(now - 600, now / 2) * scale <= low and high <= now * scale for now, scale in readings
    )
