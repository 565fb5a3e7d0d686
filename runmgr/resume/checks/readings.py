"""What a checkpoint keeps of one value, and how it is written down."""

import math
import struct
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from runmgr.resume.checks.looks import Sort, is_a
from runmgr.resume.checks.samples import hashed
from runmgr.resume.checks.walk import Leaf

_ENTRY = struct.Struct("<QQd??")


class Reading(NamedTuple):
    """One value as it was at the checkpoint. It holds no text."""

    digest: int
    number: float  # NaN unless it was a number.
    has_moved: bool  # Whether it had changed since the attempt's first loop began.
    is_recent: bool  # Whether it could have been a reading of the monotonic clock.


def number_in(leaf: Leaf) -> float:
    value = leaf.value
    is_number = type(value) in (int, float) or is_a(value, np.integer, np.floating)
    is_usable = (
        is_number and leaf.sort is Sort.NUMBER and (type(value) is not int or abs(value) < 1e300)
    )
    return float(value) if is_usable else math.nan


def packed(readings: Mapping[str, Reading]) -> bytes:
    """The readings as bytes.

    An array of changing size would alter the tensors' layout at each save.
    """
    return b"".join([_ENTRY.pack(hashed(key), *reading) for key, reading in readings.items()])


def unpacked(data: bytes) -> dict[int, Reading]:
    """By the hash of each key."""
    return {key: Reading(*rest) for key, *rest in _ENTRY.iter_unpack(data)}
