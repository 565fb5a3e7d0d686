"""Tracked objects that have `state_dict` and `load_state_dict`."""

from contextlib import suppress
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from runmgr.errors import CheckpointError
from runmgr.objects import parts
from runmgr.objects.compare import fingerprint
from runmgr.objects.graph import Scope
from runmgr.objects.records import Composed, Instance, Supplied, everything_in
from runmgr.tensors import sharded
from runmgr.tracked import own_code, retune
from runmgr.tracked.kinds.base import SCHEDULER, STATEFUL, Lookup, Stored, Tracked


def has_state(value: Any) -> bool:
    return all(
        callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict")
    )


def _has_own_code(schedule: Any) -> bool:
    return own_code.saves(schedule) or own_code.loads(schedule)


def _in_state(schedule: Any) -> set[str]:
    """The attributes that its `state_dict` holds. Of a list or a tensor, that has only a copy."""
    if _has_own_code(schedule):
        return set()
    own = parts.own_attributes(schedule)
    return {k for k in own.keys() & schedule.state_dict().keys() if parts.is_constant(own[k])}


class TrackedStateful(Tracked):
    """Whatever its own `state_dict` gives."""

    kind = STATEFUL
    is_data = True
    # The attributes that lead to something written in C, of which only its `state_dict` knows what
    # matters. None stands for all of it.
    trusted: set[str] | None = None

    @staticmethod
    def accepts(value: Any) -> bool:
        return has_state(value)

    def scope(self, lookup: Lookup) -> Scope:
        # A schedule's optimizer is tracked on its own, or not at all.
        scope = super().scope(lookup)._replace(keeps_sharing=True)
        return scope._replace(left_out=(Optimizer,)) if retune.is_schedule(self.value) else scope

    def stored_whole(self) -> list[Any]:
        """A `state_dict` may leave something out, so the rest is looked after too."""
        if self.trusted is None:
            return [] if retune.is_schedule(self.value) else [self.value]
        return [each for name, each in parts.attributes(self.value).items() if name in self.trusted]

    def is_looked_after(self) -> bool:
        return super().is_looked_after() or self.trusted == set()

    def stored_attributes(self) -> dict[int, set[str]]:
        own = _in_state(self.value) if retune.is_schedule(self.value) else set()
        return {id(self.value): own} if (own := own | (self.trusted or set())) else {}

    def load(self, stored: Stored, lookup: Lookup) -> None:
        if isinstance(self.value, torch.amp.GradScaler) and not stored.state:
            return  # It was switched off.
        found = everything_in(stored.state)
        needs_live = sharded.may_exist() or any(
            isinstance(e, Instance | Supplied | Composed) for e in found
        )
        like = self.value.state_dict() if needs_live else None
        self.value.load_state_dict(lookup.loader().revived(like, stored.state, self.name))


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

    def scope(self, lookup: Lookup) -> Scope:
        # Unnamed state has the sharing of its lists.
        return super().scope(lookup)._replace(keeps_sharing=False)

    def stored_whole(self) -> list[Any]:
        return []

    def stored_attributes(self) -> dict[int, set[str]]:
        schedulers = self.value, *retune.inner_schedulers(self.value)
        return {id(each): _in_state(each) for each in schedulers}

    def load(self, stored: Stored, lookup: Lookup) -> None:
        """An attribute that has its values already stays, since others may hold it too."""
        before = dict(own := vars(self.value))
        super().load(stored, lookup)
        for name in own.keys() & before.keys():
            with suppress(CheckpointError):  # It cannot be compared.
                old, new = before[name], own[name]
                if old is not new and fingerprint(old) == fingerprint(new):
                    own[name] = old

    def has_own_code(self) -> bool:
        return any(map(_has_own_code, (self.value, *retune.inner_schedulers(self.value))))

    def begin(self, state: Any) -> None:
        self.first = retune.schedule_settings(self.value, state)

    def stored(self, lookup: Lookup) -> Stored:
        stored = super().stored(lookup)
        if self.replaced_in:
            stored.extras["class"] = type(self.value).__name__
        return stored
