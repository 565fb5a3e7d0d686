"""Telling that a dict has not changed without reading it, which takes most of a search's time.

CPython 3.11 and 3.12 give a dict a number that no other has had whenever it changes (PEP 509).
Later ones do not keep that up for an object's `__dict__`, or have none.
"""

import functools
import sys
from types import SimpleNamespace

import numpy as np

from runmgr.tensors.bulk import Numbers

_VERSION = 1  # The word after the length.


def words(addresses: Numbers, which: int | list[int]) -> Numbers:
    """Those words after the header of each object. The caller must hold all of them."""
    first = int(addresses.min())
    places = np.add.outer((addresses - first) >> 3, which)
    start, count = first + object.__basicsize__, int(places.max()) + 1
    memory = {"data": (start, True), "shape": (count,), "typestr": "=i8", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=memory))[places]


def of_dicts(addresses: Numbers) -> Numbers:
    return words(addresses, _VERSION)


@functools.cache
def exist() -> bool:
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 13):
        return False
    trial = {"key": 0}
    before, again = (of_dicts(np.array([id(trial)]))[0] for _ in range(2))
    trial["key"] = 1
    return bool(before == again < of_dicts(np.array([id(trial)]))[0])
