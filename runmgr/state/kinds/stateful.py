"""Tracked objects that have `state_dict` and `load_state_dict`."""

from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from runmgr.state import retune, sharded
from runmgr.state.kinds.base import SCHEDULER, STATEFUL, Others, Stored, Tracked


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

    def load(self, stored: Stored, others: Others) -> None:
        if isinstance(self.value, torch.amp.GradScaler) and not stored.state:
            return  # It was switched off.
        like = self.value.state_dict() if sharded.may_exist() else None
        self.value.load_state_dict(sharded.fit_tree(stored.state, like))


class TrackedScheduler(TrackedStateful):
    """The place of one of torch's schedulers in its schedule."""

    kind = SCHEDULER
    turn = 2
    is_data = False

    @staticmethod
    def accepts(value: Any) -> bool:
        return isinstance(value, LRScheduler)

    def state(self) -> Any:
        # A schedule's function is code, which the next attempt supplies again.
        return {key: item for key, item in self.value.state_dict().items() if not callable(item)}

    def begin(self, state: Any) -> None:
        self.first = retune.schedule_settings(self.value, state)

    def stored(self, others: Others) -> Stored:
        stored = super().stored(others)
        if self.replaced_in:
            stored.extras["class"] = type(self.value).__name__
        return stored
