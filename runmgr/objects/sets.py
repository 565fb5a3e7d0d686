"""Where a set's items lie in its hash table, which decides their order and what `pop` gives.

That depends on all that was ever added and removed, and Python has no way to ask for it or set it.
So we read and write CPython's memory. A set gets its table back only if it then finds every item,
which it does not if their hashes differ from process to process.
"""

import base64
import ctypes
import functools
import operator
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from runmgr.objects import versions
from runmgr.tensors.bulk import Numbers

Slots = Mapping[str, Any]  # As they stand in a set's node.

# The words after the object's header. A table of eight slots lies in the set itself.
_FILL, _USED, _MASK, _TABLE, _HASH, _FINGER, _SMALL_TABLE = range(7)
_FEWEST, _WORD = 8, 8
_MOST_UNSEEN = 1 << 24  # Slots that a checkpoint may ask for without listing them.
_SLOT = np.dtype([("key", np.int64), ("hash", np.int64)])  # A removed item's has the hash -1.
_SIZE, _ADDRESS = ctypes.c_ssize_t, ctypes.c_void_p
_copy = ctypes.PYFUNCTYPE(ctypes.py_object, _ADDRESS, _SIZE)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_allocate = ctypes.PYFUNCTYPE(_ADDRESS, _SIZE)(("PyMem_Malloc", ctypes.pythonapi))
_free = ctypes.PYFUNCTYPE(None, _ADDRESS)(("PyMem_Free", ctypes.pythonapi))


def _at(address: int, word: int) -> int:
    return address + object.__basicsize__ + word * _WORD


def _body(address: int) -> Numbers:
    words = ctypes.c_int64 * (_SMALL_TABLE + 2 * _FEWEST)
    return np.frombuffer(memoryview(words.from_address(_at(address, 0))), np.int64)


def _table(address: int) -> Numbers:
    """A copy. No Python code runs while it is taken, or another thread might free the table."""
    mask = map(operator.attrgetter("value"), [_SIZE.from_address(_at(address, _MASK))])
    size = map(_SLOT.itemsize.__mul__, map((1).__add__, mask))
    (copy,) = map(_copy, [_ADDRESS.from_address(_at(address, _TABLE))], size)
    return np.frombuffer(copy, _SLOT)


@functools.cache
def _removed() -> int:
    """The key that stands for a removed item. 0 if sets are not built as we know them."""
    if sys.implementation.name != "cpython":
        return 0
    trial = {2, 5}
    trial.pop()
    known = [2, 1, _FEWEST - 1, _at(id(trial), _SMALL_TABLE), -1, 3]
    if _body(id(trial))[:_SMALL_TABLE].tolist() != known:
        return 0
    table = _table(id(trial)).tolist()
    return int(table[2][0]) if (table[2][1], table[5]) == (-1, (id(5), 5)) else 0


def stamps(addresses: Numbers) -> Numbers:
    """Of sets that the caller holds. With the same items, another stamp means other slots."""
    if not (len(addresses) and _removed()):
        return np.zeros(len(addresses), np.int64)
    fill, used, mask, finger = versions.words(addresses, [_FILL, _USED, _MASK, _FINGER]).T
    found: Numbers = mask + (finger << 32)
    for at in (fill != used).nonzero()[0].tolist():
        found[at] ^= xxhash.xxh3_64_intdigest(_table(int(addresses[at])).data) >> 1
    return found


def slots_of(value: Any) -> Slots:
    """Two bits for each slot: whether it is taken, and whether its item has been removed."""
    if not _removed():
        return {"size": set.__basicsize__}
    table, finger = _table(id(value)), int(_body(id(value))[_FINGER])
    found = {"size": set.__basicsize__ + table.nbytes * (len(table) > _FEWEST)}
    if not (finger or np.count_nonzero(table["key"])):
        return found
    bits = np.packbits([table["key"] != 0, table["hash"] == -1])
    return found | {"slots": base64.b64encode(bits.data).decode(), "finger": finger}


def slots_in(node: Mapping[str, Any]) -> Slots:
    return {key: node[key] for key in ("size", "slots", "finger") if key in node}


def fill(live: set[Any], items: list[Any], stored: Slots) -> None:
    set.clear(live)
    if _removed():  # If the slots do not fit, a table of that size comes nearest to the order.
        _set_table(live, np.zeros(min(_count(stored), _MOST_UNSEEN), _SLOT), 0)
    set.update(live, items)
    _arrange(live, items, stored)


def made(kind: Any, items: list[Any], stored: Slots) -> Any:
    _arrange(value := kind(items), items, stored)
    return value


def copy_of(value: Any) -> set[Any]:
    """`set(value)` may have another order."""
    fill(copy := set[Any](), list(set.__iter__(value)), slots_of(value))
    return copy


def _count(stored: Slots) -> int:
    count = max((stored.get("size", 0) - set.__basicsize__) // _SLOT.itemsize, _FEWEST)
    return 1 << (int(count).bit_length() - 1)


def _arrange(value: Any, items: list[Any], stored: Slots) -> None:
    """`value` must hold these very objects, and no others."""
    kind: Any = set if isinstance(value, set) else frozenset
    if not ("slots" in stored and _removed() and kind.__len__(value) == len(items)):
        return
    bits = np.unpackbits(np.frombuffer(base64.b64decode(stored["slots"]), np.uint8))
    is_taken, is_removed = bits.view(bool).reshape(2, -1)
    is_item = is_taken & ~is_removed
    if len(is_taken) != _count(stored) or is_item.sum() != len(items) or is_taken.all():
        return
    table = np.zeros(len(is_taken), _SLOT)
    table[is_taken] = _removed(), -1
    table["key"][is_item], table["hash"][is_item] = list(map(id, items)), list(map(hash, items))
    before = _table(id(value))
    _set_table(value, table, stored["finger"])
    if not all(map(kind.__contains__.__get__(value), items)):
        _set_table(value, before, 0)


def _set_table(value: Any, table: Numbers, finger: int) -> None:
    """It must have the keys of the present one, whose references it takes over."""
    body, small = _body(id(value)), _at(id(value), _SMALL_TABLE)
    new, old = body.copy(), int(body[_TABLE])
    new[[_FILL, _MASK, _FINGER]] = np.count_nonzero(table["key"]), len(table) - 1, finger
    if len(table) == _FEWEST:
        new[_TABLE], new[_SMALL_TABLE:] = small, table.view(np.int64)
    elif address := _allocate(table.nbytes):
        new[_TABLE] = ctypes.memmove(address, table.ctypes.data, table.nbytes)
    else:
        raise MemoryError
    body[:] = new  # At once, since the collector may look at any time.
    if old != small:
        _free(old)
