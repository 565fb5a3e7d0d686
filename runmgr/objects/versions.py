"""Telling that a dict has not changed without reading it, which takes most of a search's time.

CPython 3.11 and 3.12 give a dict a number that no other has had whenever it changes (PEP 509).
Later ones do not keep that up for an object's `__dict__`, or have none.
"""

import ctypes
import functools
import sys
from types import SimpleNamespace

import numpy as np

from runmgr.tensors.bulk import Numbers

_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)  # After the length.


def of_dicts(addresses: Numbers) -> Numbers:
    """The caller must hold all of them."""
    first = int(addresses.min())
    places = (addresses - first) >> 3
    memory = {"data": (first + _OFFSET, True), "shape": (int(places.max()) + 1,), "typestr": "=i8"}
    return np.asarray(SimpleNamespace(__array_interface__=memory | {"version": 3}))[places]


@functools.cache
def exist() -> bool:
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 13):
        return False
    trial = {"key": 0}
    before, again = (of_dicts(np.array([id(trial)]))[0] for _ in range(2))
    trial["key"] = 1
    return bool(before == again < of_dicts(np.array([id(trial)]))[0])
