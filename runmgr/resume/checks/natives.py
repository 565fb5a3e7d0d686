"""Digests of values that keep their state in native code, where no attribute shows it."""

import array
import ctypes
import decimal
import io
import sys
from collections.abc import Callable
from multiprocessing import sharedctypes
from typing import Any

import numpy as np
import torch

from runmgr.resume.checks import samples
from runmgr.resume.checks.samples import hashed

Way = Callable[[Any], int | None]  # Returns None for a value that is not training state.

_MOST_BLOCKS = 32


def way_to_digest(kind: type) -> Way | None:
    pandas = sys.modules.get("pandas.core.generic")
    ways: list[tuple[Any, Way]] = [
        ((bytearray, array.array, ctypes.Array, ctypes._SimpleCData), _buffer),
        (sharedctypes.SynchronizedBase, lambda value: _buffer(vars(value)["_obj"])),
        (complex, lambda value: hashed(complex.__repr__(value))),
        (decimal.Decimal, lambda value: hashed(decimal.Decimal.__repr__(value))),
        (np.random.SeedSequence, lambda value: value.n_children_spawned),
        (torch.autocast, lambda value: hashed(f"{value._enabled} {value.fast_dtype}")),
        (getattr(pandas, "NDFrame", ()), _table),
    ]
    if kind in (io.BytesIO, io.BufferedReader, io.TextIOWrapper):
        return _place_in_file
    return next((way for kinds, way in ways if issubclass(kind, kinds)), None)


def _buffer(value: Any) -> int:
    return samples.of_array(np.frombuffer(value, np.uint8))


def _table(value: Any) -> int:
    columns = [block.values for block in value._mgr.blocks[:_MOST_BLOCKS]]
    digests = [samples.of_array(each) for each in columns if type(each) is np.ndarray]
    return (value._mgr.shape[-1] + sum(digests)) % 2**64


def _place_in_file(file: Any) -> int | None:
    """The position of a file that is being read. One that is written cannot affect training."""
    file = file.buffer if type(file) is io.TextIOWrapper else file
    if type(file) is io.BytesIO:
        return file.tell() if file.tell() < file.getbuffer().nbytes else None
    return file.tell() if type(file) is io.BufferedReader else None
