"""Tracked tensors."""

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

    def parameters(self) -> dict[str, Any]:
        return {self.name: self.value}

    def check_fit(self, stored: Stored, source: str) -> None:
        name = self.name
        if shapes := modules.other_shapes({name: self.value}, {name: stored.state}):
            raise CheckpointError(
                f"{shapes[name]} does not fit {source}. A tensor that grows belongs in a dict."
            )

    def load(self, stored: Stored, others: Others) -> None:
        self.value.detach().copy_(sharded.fit(stored.state, self.value))
        if stored.extras:
            self.value.requires_grad = stored.extras["requires_grad"]
            modules.set_grad(self.value, stored.extras["grad"])
