"""Tracked tensors."""

from collections.abc import Mapping
from typing import Any

import torch

from runmgr.errors import CheckpointError
from runmgr.state import modules, sharded
from runmgr.state.kinds.base import TENSOR, Others, Stored, Tracked


class TrackedTensor(Tracked):
    """A tensor's values and gradient, which are loaded in place."""

    kind = TENSOR
    is_data = True
    keeps_loaded_tensors = False

    @staticmethod
    def accepts(value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def state(self) -> Any:
        return self.value

    def extras(self) -> dict[str, Any]:
        value = self.value
        return {"requires_grad": value.requires_grad, "grad": value.grad} if value.is_leaf else {}

    def begin(self, state: Any) -> None:
        super().begin(state)
        self._built = self._layout()

    def _layout(self) -> list[Any]:
        is_lazy = torch.nn.parameter.is_lazy(self.value)
        return [] if is_lazy else [list(self.value.shape), str(self.value.dtype)]

    def stored(self, others: Others) -> Stored:
        stored = super().stored(others)
        if stored.extras and self._layout() != self._built:
            stored.extras["built"] = self._built  # Training has resized or converted it in place.
        return stored

    @staticmethod
    def format_of(extras: Mapping[str, Any]) -> int:
        return 2 if "built" in extras else 1

    def parameters(self, others: Others) -> dict[str, Any]:
        return {self.name: self.value}

    def check_fit(self, stored: Stored, source: str, others: Others) -> None:
        name = self.name
        if stored.extras.get("built") == self._built:
            return
        if shapes := modules.other_shapes({name: self.value}, {name: stored.state}):
            raise CheckpointError(
                f"{shapes[name]} does not fit {source}. If training replaces it with a tensor of "
                "another shape, keep it in a dict, and pass that to run.restore."
            )

    def load(self, stored: Stored, others: Others) -> None:
        if stored.extras.get("built") == self._built:
            modules.follow(self.value, stored.state.shape, stored.state.dtype)
        self.value.detach().copy_(sharded.fit(stored.state, self.value))
        if stored.extras:
            self.value.requires_grad = stored.extras["requires_grad"]
            modules.set_grad(self.value, stored.extras["grad"])
