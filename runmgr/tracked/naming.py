"""Naming modules, optimizers and schedulers after the variables that hold them.

A name changes how an object is stored, never whether: one without is unnamed state like any other.
"""

import itertools
import re
import weakref
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from runmgr.errors import RunError
from runmgr.objects import parts, services
from runmgr.objects.baseline import label
from runmgr.objects.changes import Untracked
from runmgr.objects.encoder import Encoder
from runmgr.tensors import layouts, sharded
from runmgr.tracked import optimizers, retune
from runmgr.tracked.kinds.accelerator import TrackedAccelerator, unwrapped
from runmgr.tracked.kinds.base import MODULE, OPTIMIZER, SCHEDULER
from runmgr.tracked.lookup import Lookup
from runmgr.tracked.modules import View, has_shape
from runmgr.tracked.tracker import Tracker

_KINDS = (nn.Module, Optimizer, LRScheduler)


def _weights(module: nn.Module) -> dict[int, Any]:
    return {id(each): each for each in View(module).weights().values()}


def _form(module: nn.Module) -> dict[str, Any]:
    """A lazy tensor's is None."""
    return {
        key: (each.shape, each.dtype, layouts.of(each)) if has_shape(key, each) else None
        for key, each in View(module).weights().items()
    }


def _short(where: str) -> str:
    return ".".join(re.findall(r"\w+", where.removeprefix("self.")))[-100:]


class Naming:
    """A module is named once it is trained, or once its weights change in another way."""

    def __init__(self, tracker: Tracker, untracked: Untracked) -> None:
        self.expected: Container[str] = ()  # The names that the checkpoint has.
        self._tracker = tracker
        self._untracked = untracked
        self._seen = weakref.WeakValueDictionary[int, Any]()
        self._idle = weakref.WeakValueDictionary[str, nn.Module]()  # Still as they were built.
        self._forms: dict[str, dict[str, Any]] = {}  # Of those.
        self._replicated: set[int] = set()  # The parameters that DDP keeps equal on all ranks.

    def name_all(self, variables: Mapping[str, Any], earlier: set[str]) -> None:
        """As the first loop begins: also what lies deeper, unless an `earlier` root stores it."""
        baseline, named = self._tracker.set_up.baseline, self._tracker.objects
        deeper = []
        for number, value in baseline.of_kind(_KINDS):
            path = baseline.path(number) if self._is_outermost(value) else None
            root = named.get(path[0]) if path else None
            if path and (
                path[0] not in earlier or (root and root.kind in (OPTIMIZER, SCHEDULER, MODULE))
            ):
                deeper.append((label(path), value))
        self._name([*_held_by(variables), *deeper])

    def _is_outermost(self, value: Any) -> bool:
        if isinstance(value, nn.Module) and id(value) not in self._seen:
            self._seen |= {id(part): part for part in value.modules() if part is not value}
            return True
        return not isinstance(value, nn.Module)

    def name_new(self, variables: Mapping[str, Any]) -> None:
        self._name([each for each in _held_by(variables) if id(each[1]) not in self._seen])

    def _name(self, candidates: list[tuple[str, Any]]) -> None:
        found: dict[int, tuple[str, Any]] = {}
        for where, value in candidates:
            self._seen[id(value)] = value
            if not (self._untracked(where) or self._tracker.names_of([unwrapped(value)])):
                found.setdefault(id(unwrapped(value)), (_short(where), unwrapped(value)))
        if not found:
            return
        everything = [
            *(e.value for e in self._tracker.objects.values()),
            *(v for _, v in found.values()),
        ]
        wrappers = [w for e in everything if isinstance(e, nn.Module) for _, w in View(e).wrappers]
        ddps = [each for each in wrappers if isinstance(each, nn.parallel.DistributedDataParallel)]
        learners = [each for each in everything if isinstance(each, Optimizer)]
        trained = {id(p) for each in learners for p in _parameters(each)}
        for weights in ({*map(id, each.parameters())} for each in ddps):
            if not trained.isdisjoint(weights):  # A copy that is only kept may differ by rank.
                self._replicated |= weights
        inner = {
            id(s)
            for e in everything
            if isinstance(e, LRScheduler)
            for s in retune.inner_schedulers(e)
        }
        baseline = self._tracker.set_up.baseline
        for name, module in _outermost(
            [each for each in found.values() if isinstance(each[1], nn.Module)]
        ):
            if (
                baseline.number_of(module) is None
                or name in self.expected
                or not trained.isdisjoint(_weights(module))
            ):
                self._name_module(name, module)
            else:
                self._idle[name], self._forms[name] = module, _form(module)
        for name, value in found.values():
            if isinstance(value, Optimizer):
                if optimizers.has_hooks(value) and not services.is_service(type(value)):
                    self._adopt(name, value, _parameters(value))
            elif not isinstance(value, nn.Module) and id(value) not in inner:
                self._adopt(name, value, _parameters(getattr(value, "optimizer", None)))

    def name_changed(self, lookup: Lookup) -> bool:
        """Name the modules whose weights the search has found changed. Returns if there are any.

        A named module is taken to be built as it is when it is named. So one whose weights have
        other shapes or types by now stays unnamed.
        """
        changed = {id(e.value) for e in lookup.search.changed.values() if e.has_new_data}
        due = {
            n: m for n, m in self._idle.items() if changed and not changed.isdisjoint(_weights(m))
        }
        for name, module in due.items():
            del self._idle[name]
            then, now = self._forms.pop(name), _form(module)
            if then.keys() == now.keys() and all(then[key] in (None, now[key]) for key in now):
                self._name_module(name, module)
        return bool(due)

    def _name_module(self, name: str, module: nn.Module) -> None:
        named = {key for each in self._tracker.of_kind(MODULE).values() for key in _weights(each)}
        if not _weights(module).keys() <= named:
            self._adopt(name, module, list(module.parameters()))

    def is_replicated(self, parameters: list[Any]) -> bool:
        each_is = (id(p) in self._replicated or sharded.is_sharded(p) for p in parameters)
        return bool(parameters) and all(each_is)

    def _adopt(self, name: str, value: Any, parameters: list[Any]) -> None:
        tracker = self._tracker
        names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        name = next(n for n in names if n not in tracker.objects or self._is_superseded(n, value))
        with suppress(RunError, NotImplementedError):  # It stays unnamed.
            tracked = tracker.adopt(name, value, per_rank=not self.is_replicated(parameters))
            try:
                Encoder().encode(tracked.state(), name, {})
            except RunError:
                tracker.forget(name)

    def _is_superseded(self, name: str, value: Any) -> bool:
        """Whether the variable that gave this name holds the new object now."""
        old = self._tracker.objects[name]
        return old.is_found and self._tracker.set_up.baseline.number_of(value) is None


def _parameters(optimizer: Any) -> list[Any]:
    return optimizers.parameters(optimizer) if hasattr(optimizer, "param_groups") else []


def _held_by(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """One that is called `model` comes first, and so gives its name to what others hold too."""
    found = [(label([name]), value) for name, value in variables.items()]
    for owner in [value for name, value in found if name == "self"]:
        found += [(f"self.{name}", value) for name, value in parts.attributes(owner).items()]
    for where, value in sorted(found, key=lambda each: _short(each[0]) != "model"):
        if issubclass(type(value), _KINDS) or TrackedAccelerator.accepts(value):
            yield where, value


def _outermost(modules: list[tuple[str, nn.Module]]) -> list[tuple[str, nn.Module]]:
    """Without those that are parts of others. A wrapper stands in for the module that it wraps."""
    found: dict[frozenset[int], tuple[str, nn.Module]] = {}
    for name, module in modules:
        first_name, first = found.setdefault(key := frozenset(_weights(module)), (name, module))
        if View(module).parts[""] is View(first).parts[""] and len(View(module).wrappers) > len(
            View(first).wrappers
        ):
            found[key] = first_name, module
    return [each for key, each in found.items() if key and not any(key < other for other in found)]
