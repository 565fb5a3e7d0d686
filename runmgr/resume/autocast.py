"""Autocast's copies of the weights, which no checkpoint can hold.

torch drops them only as the outermost `with autocast` ends. So inside one, every step computes with
the weights that the first one met, and a resume would compute with newer ones.
"""

from typing import Any

import torch

from runmgr.tracked import modules
from runmgr.tracked.kinds.base import MODULE
from runmgr.tracked.tracker import Tracker

STALE = (
    "The steps run inside one torch.autocast block. Until that ends, torch goes on computing with "
    "its first copy of each weight, which no checkpoint can hold. Put only the forward pass into "
    "the block, or give it cache_enabled=False."
)


class Copies:
    """A weight of our own shows whether torch has dropped them."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._weight: torch.Tensor | None = None
        self._stamps: Any = None

    def before_steps(self) -> None:
        if not torch._C._is_any_autocast_enabled() or self._are_kept():
            return
        weights = self._tracker.lookup().parameters.values()
        cast = (each for each in weights if each.requires_grad and each.dtype is torch.float32)
        if (like := next(cast, None)) is not None:
            self._weight = torch.ones(
                1, 1, device=like.device, dtype=like.dtype, requires_grad=True
            )
            self._stamps = modules.stamps(self._tracker.of_kind(MODULE))
            self._are_kept()
            self._weight.data.zero_()

    def _are_kept(self) -> bool:
        return self._weight is not None and bool(torch.mm(self._weight, self._weight))

    def are_stale(self) -> bool:
        self._weight = self._weight if self._are_kept() else None
        named = self._tracker.of_kind(MODULE)
        return self._weight is not None and modules.stamps(named) != self._stamps
