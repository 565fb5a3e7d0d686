"""What a loader that Accelerate has prepared does besides making batches.

It counts its passes for `set_epoch`, and tells `accelerator.accumulate` which batch is the last.
"""

from collections.abc import Iterator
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


def take_count(loader: Any, passes: int) -> None:
    """Restore the count of passes, unless live code has rebuilt the loader or set its epoch."""
    if not any(epochs.calls_of(each).is_live for each in (loader, loader.base_dataloader)):
        loader.iteration = passes


def hand_over(loader: Any, batches: list[Any]) -> list[Any]:
    """The batches of a step have all been read before the first is trained on."""
    if not (loader.end_of_dataloader and len(batches) > 1):
        return batches
    last = _LastBatches(batches)
    last.loader = loader
    return last
