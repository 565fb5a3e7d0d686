"""The part of the set-up that comes after `run.restore`. On a resume it sees the loaded state."""

import copy
from collections.abc import Callable, Container, Iterable, Mapping
from types import CodeType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from runmgr.objects import changes, derived
from runmgr.objects.baseline import label
from runmgr.objects.changes import Untracked
from runmgr.objects.search import Exempt, Search
from runmgr.objects.variables import Variables, is_manager
from runmgr.tracked.tracker import Tracker


class AfterRestore:
    def __init__(self, tracker: Tracker, variables: Variables, untracked: Untracked) -> None:
        self.assigned: set[str] = set()  # The variables that it has assigned.
        self.first_values: dict[str, Any] = {}  # Of what it computes from loaded state.
        self._tracker, self._variables, self._untracked = tracker, variables, untracked
        self._before: dict[str, int] | None = None  # The `id` of each variable's value.
        self._offsets: dict[CodeType, int] = {}

    def begin(self, read: Callable[[], Mapping[str, Any]]) -> None:
        if self._before is None:
            self._before = {name: id(value) for name, value in read().items()}
            self._offsets = {f.f_code: f.f_lasti for f in self._variables.frames().values()}

    def _search(self, values: Iterable[Any]) -> Search:
        (search := Search(self._tracker.set_up.baseline, Exempt(), sees_data=False)).reach(values)
        return search

    def end(self, variables: Mapping[str, Any]) -> Container[str]:
        """The baseline has been noted. Returns the names of what comes from loaded state."""
        if (before := self._before) is None:
            return ()
        set_up = self._tracker.set_up
        self.assigned = {k for k, v in variables.items() if before.get(k) != id(v)}
        given = [each.value for each in self._tracker.objects.values() if not each.is_found]
        loaded = [p for e in given for p in (e.modules() if isinstance(e, nn.Module) else [e])]
        loaded += [group for e in given if isinstance(e, Optimizer) for group in e.param_groups]
        ids = {*map(id, loaded), *map(id, set_up.loaded)}

        def is_loaded(value: Any) -> bool:
            return id(value) in ids

        def leads_to_loaded(value: Any) -> bool:
            return any(map(self._search([value]).has_seen, loaded))

        found = derived.find(
            self._variables, self._offsets, derived.Sources(is_loaded, leads_to_loaded)
        )
        # A manager that has noted the loaded state is stored whole.
        late = [k for k in self.assigned if is_manager(k) and leads_to_loaded(variables[k])]
        set_up.baseline.forget(late)
        targets = [e for e in found.values() if e.owner is not None or e.name in variables]
        inside = self._search(given if targets else ()).has_seen
        self._take_first_values(targets, lambda value: is_loaded(value) or inside(value))
        return found

    def _take_first_values(
        self, targets: list[derived.Target], is_named: Callable[[Any], bool]
    ) -> None:
        first, set_up = self.first_values, self._tracker.set_up
        own = [e for e in targets if not (self._untracked(label([e.name])) or is_named(e.value))]
        self.first_values = copy.deepcopy({e.name: first.get(e.name, e.value) for e in own})
        if not (due := [each for each in own if first.get(each.name, each.value) != each.value]):
            return
        roots = {k: v for each in due for k, v in each.put(first[each.name], is_named).items()}
        self._variables.assign(roots)
        with set_up.noting(roots):
            search = self._search(map(set_up.baseline.root, set_up.baseline.roots))
            for changed in search.changed.values():  # Such as a closure over one of them.
                changes.accept(changed)
