"""The batches of one pass, from where it stands."""

from typing import Any

from runmgr.data.digests import Digest
from runmgr.data.passes import Pass
from runmgr.data.prepared import Prepared


class Reader:
    """The reader for a loop without data, and the base of the others.

    Checkpoints are taken between `has_step` and `take`.
    """

    def __init__(self, current: Pass) -> None:
        self.bar: Any = None  # A progress bar to advance.
        self.prepared: Prepared | None = None
        self._pass = current

    def has_step(self, size: int) -> bool:
        return True

    def take(self, size: int) -> list[Any]:
        """Up to `size` batches, which count as used from now on."""
        batches = self._batches_of_step(size)
        self._pass.batches += len(batches)
        if self.bar is not None:
            self.bar.update(len(batches))
        if self.prepared is not None:
            return self.prepared.hand_over(batches, lambda: self.has_step(size))
        return batches

    def _batches_of_step(self, size: int) -> list[Any]:
        return [None]

    def upcoming(self) -> Digest | None:
        """The digest of the next batch, if it has been fetched but not yet used."""
        return None
