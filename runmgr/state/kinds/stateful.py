"""Tracked objects that have `state_dict` and `load_state_dict`."""

from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from runmgr.state import retune, sharded
from runmgr.state.graph import Scope
from runmgr.state.kinds.base import SCHEDULER, STATEFUL, Others, Stored, Tracked
from runmgr.state.records import Instance, Supplied, everything_in


def has_state(value: Any) -> bool:
    return all(
        callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict")
    )


class TrackedStateful(Tracked):
    """Whatever its own `state_dict` gives."""

    kind = STATEFUL
    is_data = True

    @staticmethod
    def accepts(value: Any) -> bool:
        return has_state(value)

    def scope(self, others: Others) -> Scope:
        # A schedule's optimizer is tracked on its own, or not at all.
        scope = super().scope(others)._replace(keeps_sharing=True)
        return scope._replace(left_out=(Optimizer,)) if retune.is_schedule(self.value) else scope

    def load(self, stored: Stored, others: Others) -> None:
        if isinstance(self.value, torch.amp.GradScaler) and not stored.state:
            return  # It was switched off.
        found = everything_in(stored.state)
        needs_live = sharded.may_exist() or any(isinstance(e, Instance | Supplied) for e in found)
        like = self.value.state_dict() if needs_live else None
        self.value.load_state_dict(others.updater().revived(like, stored.state, self.name))


class TrackedScheduler(TrackedStateful):
    """One of torch's schedulers, with its place in the schedule."""

    kind = SCHEDULER
    turn = 2
    is_data = False

    @staticmethod
    def accepts(value: Any) -> bool:
        return isinstance(value, LRScheduler)

    def state(self) -> Any:
        # A schedule's function is code, which the next attempt supplies again.
        return {key: item for key, item in self.value.state_dict().items() if not callable(item)}

    def scope(self, others: Others) -> Scope:
        # A scheduler replaces its lists and never changes them, so their sharing does not matter.
        return super().scope(others)._replace(keeps_sharing=False)

    def begin(self, state: Any) -> None:
        self.first = retune.schedule_settings(self.value, state)

    def stored(self, others: Others) -> Stored:
        stored = super().stored(others)
        if self.replaced_in:
            stored.extras["class"] = type(self.value).__name__
        return stored
