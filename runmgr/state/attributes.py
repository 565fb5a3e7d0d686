"""What training changes in a module outside its state dict.

That is a dropout's rate, a counter, a buffer that is not persistent, or the sums of a
torchmetrics metric. Only what differs from the module as it was tracked is stored.
"""

import enum
import operator
import weakref
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from runmgr.state import bulk, rng
from runmgr.state.codec import copied
from runmgr.state.compare import fingerprint
from runmgr.state.containers import Updater
from runmgr.state.modules import View
from runmgr.state.records import SCALARS, Packable

_TORCHS_OWN = frozenset(vars(nn.Module()))
_SMALL = 1 << 16  # A value with up to this many elements is copied, and compared in full.
_MOST_ITEMS = 1000
_LARGEST_CACHE = 1 << 20
_SAMPLES = 1024
_ABSENT: Any = object()

# By the prefix of a submodule: its changed values, by name, and what is known about them.
Changes = dict[str, dict[str, Any]]


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return type(value) in SCALARS or isinstance(value, np.number | np.bool_ | enum.Enum)


def _size(value: Any, depth: int = 0) -> int | None:
    """The number of elements in plain data, or None for anything else."""
    if type(value) is torch.Tensor:
        is_dense = value.layout is torch.strided and not (value.is_meta or value.is_quantized)
        is_trained = value.requires_grad and value.is_leaf
        return value.numel() if is_dense and not is_trained else None
    if type(value) is np.ndarray:
        return value.size if value.dtype.kind in "biufc" else None
    if _is_constant(value):
        return 1
    if depth > 4 or not isinstance(value, list | tuple | dict | set | deque):
        return None
    if type(value).__module__ not in ("builtins", "collections", "torch"):
        return None
    if isinstance(value, list | deque) and len(value) > _MOST_ITEMS:
        return _total_size(list(value), depth + 1)
    total = 0
    for item in (*value, *value.values()) if isinstance(value, dict) else value:
        if (size := _size(item, depth + 1)) is None:
            return None
        total += size
    return total


def _total_size(values: list[Any], depth: int) -> int | None:
    """The sum of `_size` over many values, taken a type at a time."""
    sizes: list[int | None] = []
    for kind, _, alike in bulk.grouped(values, type):
        if kind in SCALARS or issubclass(kind, np.number | np.bool_):
            sizes.append(len(alike))
        elif kind in (list, tuple, dict) and depth <= 4:
            inner = bulk.joined(map(dict.values, alike)) if kind is dict else []
            sizes.append(_total_size(bulk.joined(alike) + inner, depth + 1))
        elif kind is np.ndarray:
            dtypes = set(map(operator.attrgetter("dtype"), alike))
            is_numbers = all(dtype.kind in "biufc" for dtype in dtypes)
            sizes.append(sum(map(operator.attrgetter("size"), alike)) if is_numbers else None)
        else:
            sizes += [_size(value, depth) for value in alike]
    return None if None in sizes else sum(filter(None, sizes))


def _as_data(value: Any) -> Any:
    is_random = isinstance(value, rng.GENERATOR_TYPES) and type(value).__name__ != "SystemRandom"
    return rng.generator_state(value) if is_random else value


class _First:
    """A mutable value as it was tracked."""

    def __init__(self, value: Any) -> None:
        is_tensor = isinstance(value, torch.Tensor)
        self.get = weakref.ref(value) if is_tensor else lambda: value
        data = _as_data(value)
        is_long = isinstance(data, list | dict | set | deque) and len(data) > _MOST_ITEMS
        size = None if is_long else _size(data)
        self.is_data = size is not None
        self.is_small = size is not None and size <= _SMALL
        self.copy = copied(data, "") if self.is_small else None
        self._digest = fingerprint(data) if self.is_small or (is_tensor and size) else None
        self._glance = None if self.is_small else self._glance_at(value)

    def _glance_at(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and self.is_data and _size(value):
            flat = value.detach().view(-1) if value.is_contiguous() else value.new_empty(0)
            version = 0 if value.is_inference() else value._version
            return version, fingerprint(flat[:: max(1, len(flat) // _SAMPLES) | 1])
        if isinstance(value, np.ndarray) and self.is_data:
            return value.flat[:: max(1, value.size // _SAMPLES) | 1].tobytes()
        return len(value) if isinstance(value, list | dict | set | deque) else None

    def differs(self, value: Any) -> bool:
        if not self.is_small and value is self.get() and self._glance_at(value) == self._glance:
            return False
        data = _as_data(value)
        if self._digest is None or (size := _size(data)) is None:
            return True
        return (self.is_small and size > _SMALL) or fingerprint(data) != self._digest


class _Part(NamedTuple):
    """One submodule as it was tracked."""

    kind: type
    counts: tuple[int, int]
    hooks: int
    names: list[str]  # The names of the values that change only by being replaced.
    values: list[Any]
    mutable: dict[str, _First]  # The values that can change in place.


def _counts(part: nn.Module) -> tuple[int, int]:
    own = part.__dict__
    return len(own), len(own.get("_non_persistent_buffers_set", ()))


def _hooks(part: nn.Module) -> int:
    return sum(
        len(hooks)
        for name, hooks in vars(part).items()
        if name in _TORCHS_OWN and "hooks" in name and hooks
    )


def _values(part: nn.Module) -> dict[str, Any]:
    own = vars(part)
    found = {name: value for name, value in own.items() if name not in _TORCHS_OWN}
    hidden = own.get("_non_persistent_buffers_set", ())
    return found | {name: part._buffers[name] for name in sorted(hidden) if name in part._buffers}


def _look(part: nn.Module) -> _Part:
    fixed, mutable = {}, {}
    for name, value in _values(part).items():
        kinds = (torch.Tensor, np.ndarray, list, dict, set, deque, tuple, *rng.GENERATOR_TYPES)
        if (isinstance(value, kinds) and not _is_constant(value)) or name not in vars(part):
            mutable[name] = _First(value)
        else:
            fixed[name] = value
    return _Part(type(part), _counts(part), _hooks(part), [*fixed], [*fixed.values()], mutable)


def _is_pruned(part: nn.Module, name: str) -> bool:
    """Whether this is a pruned weight. It must be stored, as further pruning reads it."""
    return f"{name}_mask" in part._buffers and f"{name}_orig" in part._parameters


def _is_derived(part: nn.Module, name: str, value: Any, first: _First | None) -> bool:
    """Whether it follows from the weights, or from where this attempt has put the module."""
    if isinstance(value, torch.device | torch.dtype):
        return True
    if not isinstance(value, torch.Tensor):
        return False
    if _is_pruned(part, name):
        return False
    # The older weight norms compute `weight` before each forward.
    if any(f"{name}_{ending}" in part._parameters for ending in ("orig", "g")):
        return True
    return value.grad_fn is not None and not (first and first.is_data and first.copy is not None)


class Attributes:
    """The attributes of a module's parts as they were tracked, and how they have changed."""

    def __init__(self, view: View) -> None:
        self._parts = {prefix: _look(part) for prefix, part in view.parts.items()}
        self._at_loop: dict[str, dict[str, Any]] = {}  # The changes when the latest loop began.
        self._hooks_at_loop: dict[str, int] = {}
        self._trained: set[tuple[str, str]] = set()  # Changed inside a loop, at any time.

    def _changed(self, view: View) -> dict[str, dict[str, Any]]:
        found = {}
        for prefix, part in view.parts.items():
            first = self._parts.get(prefix)
            if first is None or (
                not first.mutable
                and _counts(part) == first.counts
                and all(map(operator.is_, map(part.__dict__.get, first.names), first.values))
            ):
                continue
            fixed, changed = dict(zip(first.names, first.values, strict=True)), {}
            for name, value in _values(part).items():
                was, mutable = fixed.get(name, _ABSENT), first.mutable.get(name)
                if _is_same(was, value) or _is_derived(part, name, value, mutable):
                    continue
                if mutable is None or mutable.differs(value):
                    changed[name] = value
            if changed:
                found[prefix] = changed
        return found

    def note_loop(self, view: View) -> None:
        for prefix, part in view.parts.items():
            if prefix not in self._parts or self._parts[prefix].kind is not type(part):
                self._parts[prefix] = _look(part)
        self._at_loop = self._changed(view)
        self._hooks_at_loop = {
            prefix: _hooks(part)
            for prefix, part in view.parts.items()
            if part._forward_hooks or part._forward_pre_hooks or self._parts[prefix].hooks
        }

    def _is_from_before_loop(self, prefix: str, name: str, value: Any) -> bool:
        was = self._at_loop.get(prefix, {}).get(name, _ABSENT)
        return _is_same(was, value) and (prefix, name) not in self._trained

    def changes(self, view: View) -> Changes:
        found: Changes = {}
        for prefix, changed in self._changed(view).items():
            part, first = view.parts[prefix], self._parts[prefix]
            early = {n for n, v in changed.items() if self._is_from_before_loop(prefix, n, v)}
            self._trained |= {(prefix, name) for name in changed.keys() - early}
            sizes = {name: _size(_as_data(value)) for name, value in changed.items()}
            others = {name for name, size in sizes.items() if size is None}
            values = {name: value for name, value in changed.items() if name not in others}
            # If training made an object or a hook that we cannot store, restore none of the part's
            # values: a flag such as `is_set_up` would make the resumed code skip making it again. A
            # torchmetrics metric has no such flags.
            has_new_hooks = _hooks(part) != self._hooks_at_loop.get(prefix, first.hooks)
            is_left = bool(others - early or has_new_hooks) and not hasattr(part, "add_state")
            if is_left:
                values = {name: value for name, value in values.items() if _is_pruned(part, name)}
            if not any(map(_is_constant, values.values())):
                # Large tensors that appear alone are activations, which each step computes anew.
                values = {
                    name: value
                    for name, value in values.items()
                    if name in first.mutable
                    or _is_pruned(part, name)
                    or (sizes[name] or 0) <= _LARGEST_CACHE
                }
            kept = [
                n for n, v in values.items() if n in first.mutable and first.mutable[n].get() is v
            ]
            values = {n: v for n, v in values.items() if _as_data(v) is v or n in kept}
            found[prefix] = {
                "values": {name: Packable(_as_data(value)) for name, value in values.items()},
                "is_left": is_left,
                "kept": kept,  # Those that are still the objects that were tracked.
                "buffers": [name for name in values if name in part._buffers],
                "early": [name for name in values if name in early and _is_constant(values[name])],
            }
        return found

    def load(self, view: View, changes: Changes, updater: Updater, keeps_early: bool) -> None:
        """Put the stored changes back.

        With `keeps_early`, values that the code set before the loop stay as they are, as they may
        follow from a changed hyperparameter.
        """
        changes = {prefix: each for prefix, each in changes.items() if prefix in view.parts}
        # In place first, so that whatever shared one of these is given the live one.
        for is_in_place in (True, False):
            for prefix, each in changes.items():
                part, first = view.parts[prefix], self._parts.get(prefix)
                for name, value in each["values"].items():
                    is_early = name in each["early"]
                    if is_in_place != (name in each["kept"]) or (keeps_early and is_early):
                        continue
                    if not is_early:
                        self._trained.add((prefix, name))
                    live = (
                        first.mutable[name].get()
                        if is_in_place and first and name in first.mutable
                        else None
                    )
                    _put(part, name, _into(live, value, updater), name in each["buffers"])

    def undo(self, view: View, changes: Changes, updater: Updater) -> None:
        """Take back what this loop's replayed code changed, if it was unchanged at the save."""
        for prefix, changed in self._changed(view).items():
            part, first, stored = view.parts[prefix], self._parts[prefix], changes.get(prefix, {})
            if stored.get("is_left"):
                continue
            fixed = dict(zip(first.names, first.values, strict=True))
            for name in changed.keys() - stored.get("values", {}).keys():
                if name in self._at_loop.get(prefix, {}):
                    continue
                if _is_constant(fixed.get(name, _ABSENT)) and _size(changed[name]) is not None:
                    _put(part, name, fixed[name], False)
                elif (mutable := first.mutable.get(name)) and mutable.is_small:
                    value = _into(mutable.get(), copied(mutable.copy, name), updater)
                    if isinstance(value, torch.Tensor) and isinstance(changed[name], torch.Tensor):
                        value = value.to(changed[name].device)
                    _put(part, name, value, name in part._buffers)


def _is_same(was: Any, value: Any) -> bool:
    return was is value or (
        type(was) is type(value) and _is_constant(value) and _is_constant(was) and was == value
    )


def _into(live: Any, saved: Any, updater: Updater) -> Any:
    if isinstance(live, rng.GENERATOR_TYPES):
        rng.set_generator_state(live, saved)
        return live
    if updater.can_update(live, saved):
        updater.update(live, saved, "", {})
        return live
    return updater.revived(None, saved, "")


def _put(part: nn.Module, name: str, value: Any, is_buffer: bool) -> None:
    if is_buffer:
        part._buffers[name] = value
        part._non_persistent_buffers_set.add(name)
    else:
        vars(part)[name] = value
