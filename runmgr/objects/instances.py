"""Reading and writing an instance's dict and slots, without calling its class's code."""

import itertools
import types
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from runmgr.objects import services

ABSENT: Any = object()


@services.per_class
def _slots(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(kind.__mro__)
        if "__slots__" in vars(base) or base is defaultdict
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def own_dict(value: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def all_attributes(value: Any) -> dict[str, Any]:
    found = {} if (own := own_dict(value)) is value else dict(own)
    found.pop("__annotate__", None)  # Type hints as code, which `update_wrapper` copies in 3.14.
    for name, slot in _slots(type(value)).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


def given_attributes(value: Any) -> dict[str, Any]:
    """What code has given to a builtin value or a wrapper. `gauss_next` is a generator's data."""
    return {k: v for k, v in own_dict(value).items() if not k.startswith(("__", "gauss_next"))}


def set_attribute(value: Any, name: str, item: Any) -> None:
    """ABSENT deletes it."""
    if name == "__class__":
        object.__setattr__(value, name, item)
    elif slot := _slots(type(value)).get(name):
        slot.__set__(value, item)  # Also before a deletion, which fails if it is empty.
        if item is ABSENT:
            slot.__delete__(value)
    elif item is ABSENT:
        own_dict(value).pop(name, None)
    else:
        own_dict(value)[name] = item


def _own_dicts(values: list[Any]) -> Iterator[dict[str, Any]]:
    return map(object.__getattribute__, values, itertools.repeat("__dict__"))


def attributes_of_each(values: list[Any]) -> list[dict[str, Any]]:
    """For many objects of one class. The results may be their own dicts, so only read them."""
    slots, has_dict = _slots(type(values[0])), type(values[0]).__dictoffset__
    if has_dict and not slots:
        return list(_own_dicts(values))
    if slots and not has_dict:
        with suppress(AttributeError):  # A slot is empty.
            rows = zip(*[list(map(slot.__get__, values)) for slot in slots.values()], strict=True)
            return list(map(dict, map(zip, itertools.repeat(list(slots)), rows)))
    return list(map(all_attributes, values))


def set_attributes_of_each(values: list[Any], rows: Iterable[Iterable[tuple[str, Any]]]) -> None:
    """For many objects of one class."""
    if not (slots := _slots(type(values[0]))) and type(values[0]).__dictoffset__:
        deque(map(dict.update, _own_dicts(values), rows), maxlen=0)
        return
    for value, row in zip(values, rows, strict=True):
        for name, item in row:
            if name in slots:
                slots[name].__set__(value, item)
            else:
                own_dict(value)[name] = item
