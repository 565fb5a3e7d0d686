"""Tracked tensors."""

from typing import Any

import torch

from runmgr.errors import CheckpointError
from runmgr.objects import leaves
from runmgr.tensors import layouts, sharded
from runmgr.tracked import modules
from runmgr.tracked.kinds.base import TENSOR, Lookup, Stored, Tracked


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
        self._built = self._form()

    def _form(self) -> list[Any]:
        if torch.nn.parameter.is_lazy(value := self.value):
            return []
        return [list(value.shape), str(value.dtype), *(layouts.of(value) or ())]

    def stored(self, lookup: Lookup) -> Stored:
        stored = super().stored(lookup)
        if stored.extras and self._form() != self._built:
            stored.extras["built"] = self._built  # Training has resized or converted it in place.
        return stored

    def stored_whole(self) -> list[Any]:
        return []

    def stored_contents(self, lookup: Lookup) -> list[Any]:
        return [self.value]

    def parameters(self, lookup: Lookup) -> dict[str, Any]:
        return {self.name: self.value}

    def check_fit(self, stored: Stored, source: str, lookup: Lookup) -> None:
        name = self.name
        if stored.extras.get("built") == self._built:
            return
        if shapes := modules.other_shapes({name: self.value}, {name: stored.state}):
            raise CheckpointError(
                f"{shapes[name]} does not fit {source}. If training replaces it with a tensor of "
                "another shape, keep it in a dict, and pass that to run.restore."
            )

    def load(self, stored: Stored, lookup: Lookup) -> None:
        if stored.extras.get("built") == self._built:
            state = stored.state
            leaves.follow(self.value, state.shape, state.dtype, layouts.of(state))
        layouts.copy(self.value.detach(), sharded.fit(stored.state, self.value))
        if stored.extras:
            self.value.requires_grad = stored.extras["requires_grad"]
            leaves.set_grad(self.value, stored.extras["grad"])
