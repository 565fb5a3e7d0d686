"""What a loader that Accelerate has prepared does besides making batches.

Such a loader moves batches to the device, counts its passes for `set_epoch`, and tells
`accelerator.accumulate` which batch is the last. We read ahead of the steps, or past the loader
altogether, so we do these things for it.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex

from runmgr.data import epochs


class _LastBatches(list[Any]):
    """The batches of a pass's last step. It sets `end_of_dataloader` only for the last one."""

    loader: Any

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        batch = super().__getitem__(index)
        if not isinstance(index, slice):
            self.loader.end_of_dataloader = int(index) in (-1, len(self) - 1)
        return batch


class Prepared:
    """The bookkeeping of one prepared loader."""

    def __init__(self, loader: Any, is_bypassed: bool) -> None:
        """`is_bypassed`: the batches come from the plain loader inside it."""
        self.loader = loader
        self._is_bypassed = is_bypassed

    def take_count(self, passes: int) -> None:
        """Restore the count of passes, unless live code has rebuilt the loader or set its epoch."""
        owners = self.loader, self.loader.base_dataloader
        if not any(epochs.calls_of(each).is_live for each in owners):
            self.loader.iteration = passes

    def hand_over(self, batches: list[Any], has_more: Callable[[], bool]) -> list[Any]:
        loader = self.loader
        is_last = not has_more() if self._is_bypassed else loader.end_of_dataloader
        if loader.gradient_state.active_dataloader is not loader:
            remainder = loader.remainder
            loader.begin()
            if not self._is_bypassed:  # Reading ahead has run it to its end.
                loader.remainder = remainder
        if self._is_bypassed and loader.device is not None:
            send = sys.modules["accelerate.utils"].send_to_device
            batches = send(batches, loader.device, non_blocking=loader._non_blocking)
        loader.end_of_dataloader = is_last
        if is_last and len(batches) > 1:
            batches = _LastBatches(batches)
            batches.loader = loader
        return batches

    def end_pass(self, number: int) -> None:
        self.loader.iteration = number + 1
        self.loader.end()
