"""Keeping the state of data that has its own, within a pass and from one pass to the next."""

import copy
from typing import TYPE_CHECKING, Any

from runmgr.data import sources
from runmgr.messages import warn

if TYPE_CHECKING:
    from runmgr.resume.position import Position


class Streams:
    """Each `steps` loop of an epoch has a slot; an outermost one has slot 0."""

    def __init__(self) -> None:
        self.holders: dict[int, Any] = {}
        self._workers: dict[int, int] = {}
        self._rebuilt: set[int] = set()  # Slots given another object in every epoch.
        self._remembered: dict[int, Any] = {}
        self._iterator: Any = None

    def clear(self, position: "Position") -> None:
        self.holders, self._remembered, self._rebuilt, position.streams = {}, {}, set(), {}

    def attach(self, slot: int, data: Any, position: "Position") -> Any:
        """Returns the saved state that the data must be given first, or END."""
        if hasattr(data, "__next__") and sources.state_holder(data) is None:
            if data is self._iterator:
                warn(
                    "run.steps was given the same iterator again. A resume cannot find its place "
                    "in that: pass the DataLoader itself, or a new iterator for each loop."
                )
            self._iterator = data
        saved = position.streams.pop(slot, None)
        if (holder := sources.state_holder(data)) is None:
            self.holders.pop(slot, None)
            return sources.END
        if self.holders.setdefault(slot, holder) is not holder:
            self.holders[slot] = holder
            self._rebuilt.add(slot)
        self._workers[slot] = sources.workers_of(data)
        if saved is None:
            return sources.END
        is_mid_pass = position.current is not None and slot == position.inner
        carries_over = not saved["rebuilt"] and saved["workers"] == self._workers[slot]
        return saved["state"] if is_mid_pass or carries_over else sources.END

    def began_pass(self, slot: int, workers: int) -> None:
        self._workers[slot] = workers

    def remember(self, slot: int) -> None:
        """Called before a fetch: a checkpoint that follows it must not count that batch."""
        self._remembered[slot] = copy.deepcopy(self.holders[slot].state_dict())

    def forget(self, slot: int) -> None:
        self._remembered.pop(slot, None)

    def states(self, position: "Position") -> dict[int, dict[str, Any]]:
        return position.streams | {
            slot: {
                "state": self._remembered[slot]
                if slot in self._remembered
                else holder.state_dict(),
                "workers": self._workers[slot],
                "rebuilt": slot in self._rebuilt,
            }
            for slot, holder in self.holders.items()
        }
