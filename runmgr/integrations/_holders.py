"""What training changes on callbacks, datasets and other objects that the user has not tracked.

Only an attribute that differs from how the code built it is stored. So a dataset's samples cost
nothing, and a setting that the user edits between two attempts takes effect.
"""

import ast
import os
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

from runmgr.errors import CheckpointError
from runmgr.messages import warn
from runmgr.resume.checks import derived
from runmgr.resume.checks.looks import is_users_class, way_to_look_at
from runmgr.resume.checks.source import source_of
from runmgr.state import objects, plain
from runmgr.state.codec import Encoder
from runmgr.state.records import SCALARS

_DEEPEST = 4
_MOST_VALUES = 2000  # How many values of one attribute are looked at to detect a change.
# Their objects hold files and tables, and store their own position if they have one.
_DATA_LIBRARIES = ("datasets", "evaluate", "pandas", "PIL", "pyarrow", "webdataset")


class _Attribute(NamedTuple):
    """One attribute of one holder, as it is now."""

    holder: Any
    name: str
    value: Any

    @property
    def is_made_again(self) -> bool:
        """Whether each attempt makes its own: code, a resource, a table or a cache."""
        kind = type(self.value)
        is_data = any(base.__module__.partition(".")[0] in _DATA_LIBRARIES for base in kind.__mro__)
        is_cache = kind is np.memmap or derived.sounds_like_a_cache(self.name)
        return is_data or is_cache or plain.is_supplied(kind)

    @property
    def needs_a_name(self) -> bool:
        value = self.value
        if type(value) in SCALARS or self.is_made_again or isinstance(value, IterableDataset):
            return False
        if isinstance(value, torch.Tensor):
            return value.requires_grad and value.is_leaf
        return objects.kind_of(value) not in (None, objects.CONTAINER)

    @property
    def is_from_the_clock(self) -> bool:
        """Such values are not restored: an old start time would end a time limit at once."""
        value = self.value
        if isinstance(value, datetime) or (type(value) is float and derived.is_wall_clock(value)):
            return True
        files = {file for file, _ in _methods(self.holder)}
        return any(f".{self.name}" in derived.from_the_clock(file) for file in files)

    def glance(self) -> list[Any]:
        """A summary that changes with the value, at a cost that does not grow with its size."""
        found, pending = list[Any](), deque([self.value])
        while pending and len(found) < _MOST_VALUES:
            kind = type(value := pending.popleft())
            seen = None
            if kind not in SCALARS and not plain.is_supplied(kind):
                seen = way_to_look_at(kind)(value, False)
            found.append(seen[1] if seen else repr(value) if kind in SCALARS else kind)
            pending.extend(item for _, item in (seen[2] if seen else ()))
            if isinstance(value, torch.Tensor) and not value.is_inference():
                found.append(value._version)  # A large tensor's digest covers only a sample.
        return found

    def fill(self, value: Any) -> None:
        """Set the value, in place if possible, as the user's code may refer to the same list."""
        live = self.value
        is_alike = type(live) is type(value) and live is not value
        if is_alike and isinstance(live, dict | set):
            live.clear()
            live.update(value)
        elif is_alike and isinstance(live, list | deque):
            live.clear()
            live.extend(value)
        elif is_alike and isinstance(live, torch.Tensor | np.ndarray) and live.shape == value.shape:
            live[...] = value
        else:
            plain.set_attribute(self.holder, self.name, value)


def _is_function(value: Any) -> bool:
    return type(value) is types.FunctionType


def _methods(holder: Any) -> list[tuple[ast.Module, Any]]:
    """The file and the source of each method that the user has written."""
    kinds = filter(is_users_class, type(holder).__mro__)
    functions = [f for kind in kinds for f in vars(kind).values() if _is_function(f)]
    return [found for f in functions if (found := source_of(f.__code__))]


def _set_beside(holder: Any, name: str) -> set[str]:
    """The attributes that are assigned in the same block as this one, outside the constructor."""
    found = set[str]()
    later = [method for _, method in _methods(holder) if getattr(method, "name", "") != "__init__"]
    for node in (node for method in later for node in ast.walk(method)):
        block = node.body if isinstance(node, ast.stmt) and hasattr(node, "body") else []
        targets = [t for each in block if isinstance(each, ast.Assign) for t in each.targets]
        parts = [part for target in targets for part in getattr(target, "elts", [target])]
        names = {part.attr for part in parts if isinstance(part, ast.Attribute)}
        found |= names if name in names else set()
    return found


class Holders:
    """The attributes of some objects and of the plain objects in them. It can be tracked."""

    def __init__(
        self,
        roots: Callable[[], Mapping[str, Any]],
        tracked: Mapping[str, Any],
        left_out: tuple[str, ...] = (),
    ) -> None:
        """`tracked`: what has a name already. `left_out`: paths, as in "root.attribute"."""
        self._roots = roots
        self._left_out = frozenset(left_out)
        self._named: dict[int, Any] = {}
        self._warned: set[str] = set()
        # Paths of values that training made. They are never tracked by name.
        self._loaded: set[str] = set()
        self._built: set[str] | None = None  # The paths of the holders that were there at first.
        self.parts(tracked)
        self._first = {path: (each.value, each.glance()) for path, each in self._values().items()}
        self._built = set(self._holders())

    # Finding them.

    def _is_named(self, value: Any) -> bool:
        if isinstance(value, nn.Module) and id(value) not in self._named:  # It may be a wrapper.
            return any(id(part) in self._named for part in value.children()) and all(
                id(parameter) in self._named for parameter in value.parameters()
            )
        return id(value) in self._named

    def _attributes(self, owner: str, holder: Any) -> Iterator[tuple[str, _Attribute]]:
        for name, value in plain.attributes(holder).items():
            if (path := f"{owner}.{name}") not in self._left_out and not self._is_named(value):
                yield path, _Attribute(holder, name, value)

    def _is_holder(self, path: str, each: _Attribute) -> bool:
        """Whether to look inside the object. One that training made is stored whole instead."""
        kind = type(each.value)
        return (
            plain.is_plain(kind)
            and (self._built is None or path in self._built)
            and path.count(".") < _DEEPEST
            and not (plain.content_type(kind) or each.is_made_again or each.needs_a_name)
        )

    def _holders(self) -> dict[str, Any]:
        found = dict(self._roots())
        pending, seen = deque(found), set(map(id, found.values()))
        while pending:
            for path, each in self._attributes(owner := pending.popleft(), found[owner]):
                if id(each.value) not in seen and self._is_holder(path, each):
                    seen.add(id(each.value))
                    found[path] = each.value
                    pending.append(path)
        return found

    def _values(self) -> dict[str, _Attribute]:
        holders = self._holders()
        inner = set(map(id, holders.values()))
        return {
            path: each
            for owner, holder in holders.items()
            # A resume reads a stream again from the start of its pass, or by its `state_dict`.
            if not isinstance(holder, IterableDataset)
            for path, each in self._attributes(owner, holder)
            if id(each.value) not in inner
        }

    def parts(self, tracked: Mapping[str, Any]) -> dict[str, Any]:
        """`tracked`, with the modules, optimizers and generators that these objects hold."""
        self._named = {}
        found = dict(tracked)
        for value in found.values():
            self._note_named(value)
        for owner, holder in self._holders().items():
            for path, each in self._attributes(owner, holder):
                if each.needs_a_name and path not in self._loaded:
                    self._note_named(each.value)
                    found[path] = each.value
        return found

    def _note_named(self, value: Any) -> None:
        inner = [*value.modules(), *value.parameters()] if isinstance(value, nn.Module) else []
        self._named |= {id(each): each for each in (value, *inner)}

    def code(self) -> list[Any]:
        """The user's classes and functions among them, whose globals training may change."""
        functions = filter(_is_function, (each.value for each in self._values().values()))
        return [*filter(is_users_class, map(type, self._holders().values())), *functions]

    # Storing them.

    def _has_changed(self, path: str, each: _Attribute) -> bool:
        return path not in self._first or self._first[path][1] != each.glance()

    def _can_store(self, path: str, each: _Attribute) -> bool:
        encoder = Encoder()
        try:
            encoder.encode(each.value, path, dict.fromkeys(self._named, ""))
        except CheckpointError as error:
            if path not in self._warned:
                self._warned.add(path)
                warn(f"Training changes {path}, which a resume will not restore. {error}")
            return False
        # Such as a database that is opened on demand. Elsewhere the tracker warns of it.
        return not (encoder.graph.unstored and isinstance(each.holder, Dataset))

    def state_dict(self) -> dict[str, Any]:
        changed, opened, pids = {}, [], []
        for path, each in self._values().items():
            if not self._has_changed(path, each) or each.is_from_the_clock:
                continue
            if "pid" in each.name and type(each.value) is int and each.value == os.getpid():
                pids.append(path)  # As a collator notes which process its generator is for.
            elif not each.is_made_again and self._can_store(path, each):
                changed[path] = each.value
            else:
                opened.append(path)
        return {"changed": changed, "opened": opened, "pids": pids, "roots": list(self._roots())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        holders, values = self._holders(), self._values()
        self._loaded = set(state["changed"])
        stored = state["changed"] | dict.fromkeys(state["pids"], os.getpid())
        # Do not restore a flag that says a file is open, if this attempt has yet to open the file.
        lacking = set[str]()
        for path in state["opened"]:
            owner, _, name = path.rpartition(".")
            if owner in holders and not (path in values and self._has_changed(path, values[path])):
                lacking |= {f"{owner}.{flag}" for flag in _set_beside(holders[owner], name)}
        for path, value in stored.items():
            owner, _, name = path.rpartition(".")
            is_flag = type(value) is bool or path in state["pids"]
            if owner not in holders or (is_flag and path in lacking):
                continue
            if path in values and values[path].value is self._first.get(path, [None])[0]:
                values[path].fill(value)
            else:
                plain.set_attribute(holders[owner], name, value)
        # Undo changes by the replayed code to values that were still as built at the checkpoint.
        for path in values.keys() & self._first.keys() - {*stored, *state["opened"]}:
            each, first = values[path], self._first[path][0]
            is_plain = {type(each.value), type(first)} <= SCALARS and each.value != first
            was_there = path.partition(".")[0] in state["roots"]
            if is_plain and was_there and not each.is_from_the_clock:
                each.fill(first)
