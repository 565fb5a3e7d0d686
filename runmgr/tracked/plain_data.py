"""Reading a stored object without the user's classes, as plain data and real tensors."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from runmgr.objects import masking, parts, rebuilding
from runmgr.objects.decoder import as_dataclass
from runmgr.objects.parts import SCALARS
from runmgr.objects.records import (
    Composed,
    Derived,
    Generator,
    Instance,
    Kept,
    Leaf,
    Link,
    Packed,
    Placeholder,
    Reference,
    Supplied,
    Window,
    packed_in,
)
from runmgr.objects.unpacking import Unpacker
from runmgr.tensors import sharded
from runmgr.tracked.reader import Saved

MISSING: Any = object()


def read(saved: Saved, name: str, within: tuple[str, ...] = ()) -> Any:
    """A tracked object's state, or that of an item in one, as `state.best`; else MISSING."""
    names = saved.manifest.objects
    if name in names:
        if name in within:
            return None

        def referred(other: str) -> Any:
            return None if (found := read(saved, other, (*within, name))) is MISSING else found

        state = Saved(saved.path, saved.manifest).only(name) if within else saved.only(name)
        return _Flattening(referred).plain(state, name)
    owners = [owner for owner in names if name.startswith((f"{owner}.", f"{owner}/"))]
    if not owners:
        return MISSING
    value, rest = read(saved, owner := max(owners, key=len), within), name[len(owner) + 1 :]
    for key in [rest] if name[len(owner)] == "/" else rest.split("."):
        items = enumerate(value) if isinstance(value, list | tuple) else _fields(value).items()
        value = {str(each): item for each, item in items}.get(key, MISSING)
    return value


def _fields(value: Any) -> Any:
    return value if isinstance(value, dict) else getattr(value, "__dict__", {})


class _Flattening:
    """One object's records, turned into plain data."""

    def __init__(self, referred: Callable[[str], Any]) -> None:
        self._referred = referred
        self._done: dict[int, Any] = {}
        self._lookup: dict[str, Any] = {}
        self._unpacker = Unpacker()

    def _other(self, name: str) -> Any:
        owner, slash, key = name.rpartition("/")
        if slash and owner not in self._lookup:  # Each module is read once for all its tensors.
            self._lookup[owner] = self._referred(owner)
        if slash and key in _fields(self._lookup[owner]):
            return self._lookup[owner][key]
        return self._referred(name)

    def plain(self, value: Any, name: str) -> Any:
        if type(value) in SCALARS:
            return value
        if id(value) not in self._done:
            # The stored value is kept, so that nothing else is given its id.
            self._done[id(value)] = None, value
            self._done[id(value)] = self._plain(value, name), value
        return self._done[id(value)][0]

    def _plain(self, value: Any, name: str) -> Any:
        if (packed := packed_in(value)) is not None:
            return self._unpacked(value, packed, name)
        match value:
            case Placeholder() if value is Placeholder.TRACKED:
                return self._referred(name)
            case Reference():
                return self._other(value.name)
            case Composed(how="graph" | "masked"):
                return self.plain(value.pieces[0], name)
            case Supplied() | Link() | Composed() | Kept():
                return None
            case Window():
                return value.onto(self.plain(value.base, name))
            case Leaf() | Derived():
                return self.plain(value.data, name)
            case Generator():
                return self.plain(value.state, name)
            case Instance():
                return self._instance(value, name)
            case dict():
                items = list(value.items())
                value.clear()
                for index, (key, item) in enumerate(items):
                    key = key.data if type(key) is Derived and parts.is_constant(key.data) else key
                    key = index if isinstance(key, Instance | Reference | Leaf | Derived) else key
                    value[key] = self.plain(item, f"{name}.{key}")
                return value
            case list() | deque():
                items = [self.plain(item, f"{name}.{index}") for index, item in enumerate(value)]
                value.clear()
                value.extend(items)
                return value
            case tuple() if type(value).__module__ != "torch":
                return rebuilding.tuple_like(value, self.plain(list(value), name))
            case set():
                return set(value)
            case np.ndarray() if value.dtype.hasobject:
                return self.plain(value.tolist(), name)
        return sharded.fit(value)

    def _unpacked(self, container: Any, packed: Packed, name: str) -> Any:
        def finish(value: Any, keys: list[str] | None) -> Any:
            return self.plain(value, ".".join([name, *(keys or ())]))

        *keys, items = self._unpacker.columns(packed, finish, _blanks)
        if isinstance(container, np.ndarray):
            return np.fromiter(items, object, len(items)).reshape(container.shape).tolist()
        if isinstance(container, tuple | set):
            return tuple(items) if isinstance(container, tuple) else set(items)
        container.clear()
        if not keys:
            container.extend(items)
        for key, item in zip(keys[0], items, strict=True) if keys else ():
            container[key] = item
        return container

    def _instance(self, value: Instance, name: str) -> Any:
        stored = {
            key: item
            for key, item in value.fields.items()
            if not isinstance(item, Supplied | Composed) or masking.is_masked(item)
        }
        fields, content = self.plain(stored, name), self.plain(value.content, name)
        if value.tag == "dataclass":
            return as_dataclass(value.class_name, fields)
        if {"_parameters", "_buffers", "_modules"} <= fields.keys():
            return _state_dict(fields)
        if content is None:
            return fields
        return (
            content
            if not fields or (isinstance(content, dict) and fields.keys() <= content.keys())
            else fields | {"items": content}
        )


def _blanks(like: Instance, count: int) -> list[Any]:
    first = as_dataclass(like.class_name, {}) if like.tag == "dataclass" else {}
    return rebuilding.blanks_like(first, count)


def _state_dict(fields: dict[str, Any]) -> dict[str, Any]:
    own = fields["_parameters"] | fields["_buffers"]
    hidden = fields.get("_non_persistent_buffers_set", ())
    found = {key: value for key, value in own.items() if value is not None and key not in hidden}
    for name, child in fields["_modules"].items():
        prefix = "" if name == "_orig_mod" else f"{name}."
        found |= {prefix + key: value for key, value in (child or {}).items()}
    return found
