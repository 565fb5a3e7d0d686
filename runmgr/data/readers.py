"""The batches of one pass, from where it stands."""

from typing import Any

from runmgr.data.passes import Pass
from runmgr.data.prepared import hand_over


class Reader:
    """The reader for a loop without data, and the base of the others.

    Checkpoints are taken between `has_step` and `take`.
    """

    def __init__(self, current: Pass) -> None:
        self.bar: Any = None  # A progress bar to advance.
        self.prepared: Any = None  # Accelerate's loader, if the batches come from one.
        self.is_ahead = False  # Whether it has fetched a batch that a resume could not fetch alike.
        self.is_over = False  # Whether its consumer has all that it wants.
        self._pass = current

    def has_step(self, size: int) -> bool:
        return True

    def look_ahead(self, size: int) -> bool:
        """The same, asked during a step."""
        return self.has_step(size)

    def take(self, size: int) -> list[Any]:
        """Up to `size` batches, which count as used from now on. There may be none after all."""
        batches = self._batches_of_step(size)
        self._pass.batches += len(batches)
        if self.bar is not None:
            self.bar.update(len(batches))
        return batches if self.prepared is None else hand_over(self.prepared, batches)

    def _batches_of_step(self, size: int) -> list[Any]:
        return [None]

    def note(self, waits: bool) -> None:
        """Write its place into the plan. With `waits`, it may wait for the next batch."""

    def first_order(self) -> int | None:
        """A hash of the indices that have been drawn, if it has any."""
        return None
