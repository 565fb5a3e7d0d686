"""Deciding, as objects are restored, which of their settings the user has changed."""

from collections.abc import Mapping, Sequence
from typing import Any

from runmgr.config.hparams import Change, same
from runmgr.messages import listed, notice, number, warn
from runmgr.objects import parts
from runmgr.objects.encoder import copied
from runmgr.objects.graph import Scope
from runmgr.objects.records import RECORDS, everything_in
from runmgr.tracked import optimizers, retune
from runmgr.tracked.kinds.accelerator import unwrapped
from runmgr.tracked.kinds.base import CONTAINER, OPTIMIZER, SCHEDULER, STATEFUL
from runmgr.tracked.lookup import Lookup
from runmgr.tracked.retune import Groups
from runmgr.tracked.tracker import Stored, Tracked

_AS_STORED = Scope(keeps_sharing=True)


class Retuner:
    """Replaces stored settings with new ones where the code now builds an object differently."""

    def __init__(self, changes: Sequence[Change], has_trained: bool, step: int, epoch: int) -> None:
        """`changes`: how the hyperparameters differ from those of the checkpoint at this step."""
        self._place = step, epoch
        self._changes = changes
        self._has_trained = has_trained
        self._states: dict[str, Any] = {}  # What replaces the stored state, by name.
        # New settings. This and the next three go by optimizer id.
        self._groups: dict[int, Groups] = {}
        self._scheduled: dict[int, Groups] = {}  # The settings from a recomputed schedule.
        self._rates: dict[int, list[float]] = {}  # The stored learning rates.
        self._ratios: dict[int, list[float]] = {}  # The factors by which a change scaled them.
        self._siblings: dict[int, dict[str, Stored]] = {}  # Schedulers that wait to be compared.
        self._is_pristine = False  # Whether the one that is being compared is as it was built.
        self._loaded: set[int] = set()  # The ids of the objects that earlier calls have loaded.

    @property
    def has_applied_any(self) -> bool:
        return bool(self._states or self._groups or self._scheduled)

    def retuned(self, name: str, value: Any, state: Any) -> Any:
        if name in self._states:
            return copied(self._states[name], name, _AS_STORED)
        for settings in (self._groups.get(id(value)), self._scheduled.get(id(value))):
            if settings and optimizers.is_standard(value, state):
                for group, new in zip(state["param_groups"], settings, strict=False):
                    group.update(new)
        return state

    def compare(
        self, tracked: Mapping[str, Tracked], ready: Mapping[str, Stored], lookup: Lookup
    ) -> None:
        comparisons = {OPTIMIZER: self._optimizer, SCHEDULER: self._scheduler}
        # Optimizers first, as a recomputed schedule depends on its optimizer's rates.
        for name, stored in sorted(ready.items(), key=lambda item: item[1].kind != OPTIMIZER):
            live = tracked[name]
            self._states.pop(name, None)
            # Code between two loops may build one from what the loop before it had trained.
            is_late = live.is_found and lookup.baseline.number_of(live.value) is None
            self._is_pristine = live.is_found and stored.kind == OPTIMIZER
            if stored.replaced_in != live.replaced_in or (
                is_late and (live.is_rebuilt or not self._changes)
            ):
                # The code that built the stored object has not run again, so a difference in this
                # one is not a change by the user.
                live.first, live.replaced_in = stored.first, stored.replaced_in
            else:
                comparisons.get(stored.kind, self._other)(name, live, stored)
        while self._siblings:
            key, siblings = self._siblings.popitem()
            self._schedules(key, tracked, siblings, lookup)
        self._loaded |= {id(tracked[name].value) for name in ready}

    @property
    def _is_trusted(self) -> bool:
        """Whether a difference in how an object is built can be taken as the user's change.

        An object that is built after another was loaded may differ for that reason alone.
        """
        return bool(self._changes) or not self._loaded or self._is_pristine

    def _other(self, name: str, live: Tracked, stored: Stored) -> None:
        if stored.first is None:
            return
        if not self._changes:
            if (
                self._has_trained
                and stored.kind == CONTAINER
                and not parts.content_type(type(live.value))
            ):
                numbers = {
                    k: v
                    for k, v in live.first.items()
                    if len(k) == 1 and type(v) in (int, float, bool)
                }
                self._adopt(name, stored.first, numbers, stored.state, None, is_quiet=True)
            return
        if stored.kind == STATEFUL and retune.is_schedule(live.value):
            self._stretch(name, live, stored)
        else:
            self._adopt(name, stored.first, live.first, stored.state, self._changes)

    def _stretch(self, name: str, live: Tracked, stored: Stored) -> None:
        """Retune a scheduler from outside torch. All of its arguments count as settings."""
        old, key = copied(stored.state, name, _AS_STORED), id(unwrapped(live.value.optimizer))
        self._adopt(name, stored.first, live.first, stored.state, None)
        if name not in self._states or key not in self._rates:
            return
        # One that holds objects, as timm's for plateaus does, depends on more than the count.
        if any(isinstance(each, RECORDS) for each in everything_in(old)):
            return
        new = self._states[name]
        rates = retune.stretched_rates(live.value, old, new, self._rates[key], *self._place)
        if rates is None:
            notice(f"{name} has its new settings, which change the learning rate at its next step")
            return
        self._scheduled[key] = [{"lr": rate} for rate in rates]
        if key in self._loaded:
            optimizers.load_settings(live.value.optimizer, self._scheduled[key])
        notice(f"{name} is recomputed with the new settings: lr is {listed(map(number, rates))}")

    def _scheduler(self, name: str, live: Tracked, stored: Stored) -> None:
        if stored.first is None:
            return
        optimizer = unwrapped(getattr(live.value, "optimizer", None))
        if self._is_trusted or (live.is_found and id(optimizer) not in self._loaded):
            self._siblings.setdefault(id(optimizer), {})[name] = stored
            return
        if not same(stored.first["leaves"], live.first["leaves"]):
            _report_kept(name)
        live.first = stored.first

    def _optimizer(self, name: str, live: Tracked, stored: Stored) -> None:
        if not optimizers.is_standard(live.value, stored.state):
            return
        groups = optimizers.settings(stored.state["param_groups"])
        self._rates[id(live.value)] = [float(group.get("lr") or 0) for group in groups]
        first = stored.first or retune.imported_groups(name, live.first, groups, self._changes)
        if not self._is_trusted:
            if retune.settings_differ(first, live.first):
                _report_kept(name)
            live.first = first
        elif ratios := retune.retune_groups(name, first, live.first, groups):
            self._groups[id(live.value)], self._ratios[id(live.value)] = groups, ratios

    def _adopt(
        self, name: str, first: Any, now: Any, state: Any, changes: Any, is_quiet: bool = False
    ) -> None:
        if (adopted := retune.adopt(name, first, now, state, changes, is_quiet)) is not None:
            self._states[name] = adopted

    def _schedules(
        self, key: int, tracked: Mapping[str, Tracked], stored: Mapping[str, Stored], lookup: Lookup
    ) -> None:
        """Recompute all of one optimizer's schedulers or none, as they all move the same rate."""
        live = {name: tracked[name].value for name in stored}
        leaves = {
            name: (stored[name].first["leaves"], tracked[name].first["leaves"]) for name in live
        }
        ratios = self._ratios.get(key, [])
        if not (
            key in self._scheduled
            or any(ratio != 1 for ratio in ratios)
            or any(not same(first, now) for first, now in leaves.values())
            or (
                self._changes
                and any(retune.has_new_function(live[n], stored[n].state) for n in live)
            )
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
            rates = [rate * (ratios[index] if ratios else 1) for index, rate in enumerate(rates)]
            for name in live:
                tracked[name].first["rates"] = rates
        # Unnamed state too may have given it the checkpoint's rate by now.
        for group, rate in zip(groups, tracked[[*live][-1]].first["rates"], strict=False):
            optimizers.set_setting(group, "lr", rate)
        before = optimizers.settings(groups)
        nested = {id(each) for one in live.values() for each in retune.inner_schedulers(one)}
        rates = self._rates.get(key)
        last = {name: [float(r) for r in stored[name].state.get("_last_lr", ())] for name in live}
        outer = [name for name in live if id(live[name]) not in nested]
        # Replay last the scheduler that set the stored rate, so that it sets the new one.
        for name in sorted(outer, key=lambda name: last[name] == rates):
            retune.replay(name, live[name], stored[name].state)
        if rates and len(outer) == 1:
            # Keep any factor that the user's code applied after the scheduler's last step.
            for group, rate, scheduled in zip(groups, rates, last[outer[0]], strict=False):
                if scheduled and rate != scheduled:
                    optimizers.set_setting(group, "lr", float(group["lr"]) * rate / scheduled)
        for name in live:
            self._states[name] = copied(tracked[name].state(), name, tracked[name].scope(lookup))
        self._scheduled[key] = optimizers.settings(groups)
        if key not in self._loaded:
            # A setting that the schedule does not touch keeps its stored value, as training may
            # have changed it.
            for was, now in zip(before, self._scheduled[key], strict=True):
                for name in was.keys() - {"lr"}:
                    if not retune.settings_differ([{name: was[name]}], [now]):
                        del now[name]


def _report_kept(name: str) -> None:
    warn(
        f"{name} is built with other settings than before, but keeps the stored ones from the "
        "checkpoint. To apply the new settings, resume with a changed hyperparameter."
    )
