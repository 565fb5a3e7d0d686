"""Tracked modules."""

from collections.abc import Callable
from typing import Any

from torch import nn

from runmgr.state import modules, retune
from runmgr.state.kinds.base import MODULE, Others, Stored, Tracked


class TrackedModule(Tracked):
    """A module's weights, which get a file of their own, and its modes and gradients."""

    kind = MODULE
    has_own_file = True
    keeps_loaded_tensors = False

    @staticmethod
    def accepts(value: Any) -> bool:
        return isinstance(value, nn.Module)

    def state(self) -> Any:
        return modules.View(self.value).state()

    def extras(self) -> dict[str, Any]:
        return modules.extras(modules.View(self.value))

    def begin(self, state: Any) -> None:
        buffers = modules.View(self.value).tensors("_buffers")
        self.first = {}
        for key, item in state.items():
            if key in buffers or getattr(item, "ndim", 0) == 0:
                self.first |= retune.leaves(item, (key,))

    def parameters(self) -> dict[str, Any]:
        found = modules.View(self.value).tensors("_parameters")
        return {f"{self.name}/{key}": parameter for key, parameter in found.items()}

    def stored(self, others: Others) -> Stored:
        view = modules.View(self.value)
        state, extras = view.state(), modules.extras(view)
        if others.rank and not self.per_rank:
            # Each rank has running statistics of its own, and gradients unless DDP joined them.
            buffers = view.tensors("_buffers")
            extras["buffers"] = {key: state[key] for key in buffers if key in state}
            if modules.grads_are_shared(view):
                del extras["grads"]
        return Stored(self.kind, state, extras, self.first, self.replaced_in)

    @staticmethod
    def extras_for_rank(own: dict[str, Any], shared: Callable[[], Any], same_ranks: bool) -> Any:
        if not own or (same_ranks and "grads" in own):
            return own
        return {"grads": shared()["grads"]} | own if same_ranks else shared()

    def check_fit(self, stored: Stored, source: str) -> None:
        modules.check_fit(self.name, self.value, stored.state, source)

    def load(self, stored: Stored, others: Others) -> None:
        view = modules.View(self.value)
        view.load(stored.state)
        if "buffers" in stored.extras:
            view.load(stored.extras["buffers"])
        if stored.extras:
            modules.load_extras(view, stored.extras)
