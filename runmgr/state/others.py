"""What one tracked object may ask about the rest, during one save or load."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from runmgr.state.containers import Updater, address_of
from runmgr.state.modules import View
from runmgr.state.origins import WHOLE, Origins
from runmgr.state.records import Reference

if TYPE_CHECKING:
    from runmgr.state.kinds.base import Tracked


class Others:
    """The tracked objects as a whole. Answers are kept, so this lives for one save or load."""

    def __init__(
        self,
        objects: Mapping[str, "Tracked"],
        names: Mapping[int, str],
        origins: Origins,
        rank: int,
    ) -> None:
        self._objects = objects
        self.names = names  # By id.
        self.origins = origins
        self.rank = rank
        self.is_last_load = False  # No more code runs before training goes on.
        self.is_past_first_loop = False  # Whether the checkpoint is from after the first loop.
        self.has_changes = False  # Whether the hyperparameters have changed since.
        self._views: dict[int, View] = {}
        self._updater: Updater | None = None

    def view(self, module: torch.nn.Module) -> View:
        if id(module) not in self._views:
            self._views[id(module)] = View(module)
        return self._views[id(module)]

    def look_again(self) -> None:
        """Forget the cached answers, as loading may have replaced tensors."""
        self._views = {}
        for name in ("parameters", "all_parameters", "_weights", "_owners"):
            vars(self).pop(name, None)

    @functools.cached_property
    def parameters(self) -> dict[str, Any]:
        """The tensors that an optimizer could train, under keys that every attempt agrees on."""
        return {k: p for each in self._objects.values() for k, p in each.parameters(self).items()}

    @functools.cached_property
    def all_parameters(self) -> dict[str, Any]:
        """`parameters`, plus those that were put into containers later and are slower to find."""
        inner = (each.inner_parameters(self) for each in self._objects.values())
        return {key: p for found in inner for key, p in found.items()} | self.parameters

    def keys_of(self, parameters: list[Any]) -> list[str | None]:
        keys = {id(p): key for key, p in self.parameters.items()}
        if None in (found := list(map(keys.get, map(id, parameters)))):
            keys = {id(p): key for key, p in self.all_parameters.items()}
            found = list(map(keys.get, map(id, parameters)))
        return found

    def with_keys(self, keys: list[str | None]) -> list[Any]:
        is_enough = all(key in self.parameters for key in keys if key)
        known = self.parameters if is_enough else self.all_parameters
        return [known.get(key or "") for key in keys]

    @functools.cached_property
    def _weights(self) -> dict[str, Any]:
        return {k: t for each in self._objects.values() for k, t in each.weights(self).items()}

    @functools.cached_property
    def _owners(self) -> dict[int, str]:
        return {address_of(tensor): key for key, tensor in self._weights.items()}

    def owner_of(self, tensor: torch.Tensor) -> Reference | None:
        """The tracked module's tensor that this one is, or shares all its memory with."""
        if (key := self._owners.get(address_of(tensor))) is None:
            return None
        if (weight := self._weights[key]) is tensor:
            return Reference(key)
        views = [(each.shape, each.stride(), each.dtype) for each in (weight, tensor)]
        is_detached = views[0] == views[1] and not tensor.requires_grad
        return Reference(key, is_detached=True) if is_detached else None

    def _find(self, name: str) -> Any:
        return self._objects[name].value if name in self._objects else self._weights.get(name)

    def _is_tracked(self, value: Any, only_models: bool) -> bool:
        if isinstance(value, torch.Tensor) and address_of(value) in self._owners:
            return True
        return id(value) in self.names and (isinstance(value, WHOLE) or not only_models)

    def updater(self) -> Updater:
        if self._updater is None:
            self._updater = Updater(self.origins, self._find, self._is_tracked)
        return self._updater

    def close(self) -> None:
        """Drop the updater, whose cycle with this would keep a checkpoint's tensors alive."""
        self._updater = None
