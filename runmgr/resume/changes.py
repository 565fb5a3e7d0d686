"""Deciding, as objects are restored, which of their settings the user has changed."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from runmgr.config.hparams import Change, same
from runmgr.messages import warn
from runmgr.state import optimizers, retune
from runmgr.state.objects import OPTIMIZER, SCHEDULER
from runmgr.state.retune import Groups
from runmgr.state.tracker import Stored, Tracked


class Retuner:
    """What replaces stored settings, where the code now builds an object differently."""

    def __init__(self, changes: Sequence[Change]) -> None:
        """`changes`: how the hyperparameters differ from the checkpoint's."""
        self._changes = changes
        self._states: dict[str, Any] = {}  # What replaces the stored state, by name.
        self._groups: dict[int, Groups] = {}  # What replaces stored settings, by id of optimizer,
        self._scheduled: dict[int, Groups] = {}  # and what a recomputed schedule made of them.
        self._ratios: dict[int, list[float]] = {}
        self._siblings: dict[int, dict[str, Stored]] = {}  # Schedulers that wait to be compared.
        self._loaded: set[int] = set()  # The objects of earlier calls.

    def retuned(self, name: str, value: Any, state: Any) -> Any:
        if name in self._states:
            return copy.deepcopy(self._states[name])
        for settings in (self._groups.get(id(value)), self._scheduled.get(id(value))):
            if settings and optimizers.is_standard(value, state):
                for group, new in zip(state["param_groups"], settings, strict=False):
                    group.update(new)
        return state

    def compare(self, tracked: Mapping[str, Tracked], ready: Mapping[str, Stored]) -> None:
        comparisons = {OPTIMIZER: self._optimizer, SCHEDULER: self._scheduler}
        for name, stored in ready.items():
            live = tracked[name]
            self._states.pop(name, None)
            if stored.replaced_in != live.replaced_in:
                # The code that built the stored object has not run again; this one stands in.
                live.first, live.replaced_in = stored.first, stored.replaced_in
            else:
                comparisons.get(stored.kind, self._other)(name, live, stored)
        while self._siblings:
            key, siblings = self._siblings.popitem()
            self._schedules(key, tracked, siblings)
        self._loaded |= {id(tracked[name].value) for name in ready}

    @property
    def _is_trusted(self) -> bool:
        """What is built after something was loaded may differ for that reason alone."""
        return bool(self._changes) or not self._loaded

    def _other(self, name: str, live: Tracked, stored: Stored) -> None:
        if stored.first is not None and self._changes:
            self._adopt(name, stored.first, live.first, stored.state, self._changes)

    def _scheduler(self, name: str, live: Tracked, stored: Stored) -> None:
        if stored.first is None:
            return
        if self._is_trusted:
            self._siblings.setdefault(id(getattr(live.value, "optimizer", None)), {})[name] = stored
            return
        if not same(stored.first["leaves"], live.first["leaves"]):
            _report_kept(name)
        live.first = stored.first

    def _optimizer(self, name: str, live: Tracked, stored: Stored) -> None:
        if not optimizers.is_standard(live.value, stored.state):
            return
        groups = optimizers.settings(stored.state["param_groups"])
        first = stored.first or retune.imported_groups(name, live.first, groups, self._changes)
        if not self._is_trusted:
            if retune.settings_differ(first, live.first):
                _report_kept(name)
            live.first = first
        elif ratios := retune.retune_groups(name, first, live.first, groups):
            self._groups[id(live.value)], self._ratios[id(live.value)] = groups, ratios

    def _adopt(self, name: str, first: Any, now: Any, state: Any, changes: Any) -> None:
        if (adopted := retune.adopt(name, first, now, state, changes)) is not None:
            self._states[name] = adopted

    def _schedules(
        self, key: int, tracked: Mapping[str, Tracked], stored: Mapping[str, Stored]
    ) -> None:
        """The schedulers of one optimizer: each moves the same rate, so all are redone or none."""
        live = {name: tracked[name].value for name in stored}
        leaves = {
            name: (stored[name].first["leaves"], tracked[name].first["leaves"]) for name in live
        }
        ratios = self._ratios.get(key, [])
        if not (
            key in self._scheduled
            or any(ratio != 1 for ratio in ratios)
            or any(not same(first, now) for first, now in leaves.values())
            or (self._changes and any(retune.follows_function(now) for _, now in leaves.values()))
        ):
            return
        if not all(map(retune.can_replay, live.values())):
            for name, (first, now) in leaves.items():
                self._adopt(name, first, now, stored[name].state, None)
            return

        groups = next(iter(live.values())).optimizer.param_groups
        if key in self._loaded:
            # It was built on an optimizer that already held the checkpoint's rate.
            rates = list(stored.values())[-1].first["rates"]
            for index, (group, rate) in enumerate(zip(groups, rates, strict=False)):
                optimizers.set_setting(group, "lr", rate * (ratios[index] if ratios else 1))
            for name in live:
                tracked[name].first["rates"] = [float(group["lr"]) for group in groups]
        before = optimizers.settings(groups)
        nested = {id(each) for one in live.values() for each in getattr(one, "_schedulers", ())}
        for name, scheduler in live.items():
            if id(scheduler) not in nested:
                retune.replay(name, scheduler, stored[name].state)
        for name in live:
            self._states[name] = copy.deepcopy(tracked[name].state())
        self._scheduled[key] = optimizers.settings(groups)
        if key not in self._loaded:
            # What the schedule does not touch may have been changed in training, and stays so.
            for was, now in zip(before, self._scheduled[key], strict=True):
                for name in was.keys() - {"lr"}:
                    if not retune.settings_differ([{name: was[name]}], [now]):
                        del now[name]


def _report_kept(name: str) -> None:
    warn(
        f"{name} is built with other settings than before, and keeps the stored ones. "
        "To change them, change a hyperparameter."
    )
