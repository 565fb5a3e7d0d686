"""What one named object may ask about the rest, during one save or load."""

import builtins
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Protocol

import torch
from torch.optim.lr_scheduler import LRScheduler

from runmgr.objects import rng
from runmgr.objects.baseline import Baseline
from runmgr.objects.graph import Scope
from runmgr.objects.loader import Loader, Program
from runmgr.objects.memory import address_of, placements
from runmgr.objects.records import Composed, Reference
from runmgr.objects.search import Exempt, Search
from runmgr.tensors import bulk, sharded
from runmgr.tensors.bulk import Numbers
from runmgr.tracked.modules import View


class Named(Protocol):
    kind: ClassVar[str]
    name: str
    value: Any
    is_found: bool

    def parameters(self, lookup: "Lookup") -> dict[str, Any]: ...
    def inner_parameters(self, lookup: "Lookup") -> dict[str, Any]: ...
    def weights(self, lookup: "Lookup") -> dict[str, Any]: ...
    def stored_whole(self) -> list[Any]: ...
    def is_looked_after(self) -> bool: ...
    def stored_contents(self, lookup: "Lookup") -> list[Any]: ...
    def stored_attributes(self) -> dict[int, set[str]]: ...


class Lookup:
    """The named objects as a whole. Answers are kept, so this lives for one save or load."""

    def __init__(self, objects: Mapping[str, Named], baseline: Baseline, rank: int) -> None:
        self._objects = objects
        self.baseline = baseline
        self.rank = rank
        self.program = Program(baseline)  # Its callbacks are for whoever loads to set.
        self.left_alone: Iterable[Any] = ()  # Further objects that others restore.
        self.busy: list[Any] = []  # Queues that another thread uses.
        self.held_outside: Callable[[str | None], Numbers] = Scope().held_outside
        self.is_last_load = False  # No more code runs before training goes on.
        self.is_plain_load = False  # It follows the objects' own loaders, and corrects them.
        self.is_past_first_loop = False  # Whether the checkpoint is from after the first loop.
        self.has_changes = False  # Whether the hyperparameters have changed since.
        self.has_structure = False  # Whether each module has been given its layers and buffers.
        self._views: dict[int, View] = {}
        self._loader: Loader | None = None

    @functools.cached_property
    def names(self) -> dict[int, str]:
        """By id, the shortest name that the user has given. Ours may change between attempts."""
        given = [name for name, each in self._objects.items() if not each.is_found]
        longest_first = sorted(given, key=lambda name: (name.count("."), name), reverse=True)
        return {id(self._objects[name].value): name for name in longest_first}

    @functools.cached_property
    def exempt(self) -> Exempt:
        named = self._objects.values()
        # Filling the builtins anew would crash, and a module's `globals()` lead to them.
        whole = [*rng.global_generators(), vars(builtins), *self.left_alone]
        whole += [part for each in self.busy for part in (each, vars(each).get("queue", each))]
        whole += [value for each in named for value in each.stored_whole()]
        contents = {id(value) for each in named for value in each.stored_contents(self)}
        attributes = {k: v for each in named for k, v in each.stored_attributes().items()}
        behind = functools.partial(_behind, self._by_address)
        return Exempt(set(map(id, whole)), contents, behind, attributes)

    @functools.cached_property
    def search(self) -> Search:
        search = Search(self.baseline, self.exempt)
        if containers := [e.value for e in self._objects.values() if e.kind == "container"]:
            search.confirm(containers)
        return search

    def view(self, module: torch.nn.Module) -> View:
        if id(module) not in self._views:
            self._views[id(module)] = View(module)
        return self._views[id(module)]

    def look_again(self) -> None:
        """Forget the cached answers, as loading may have replaced tensors."""
        self._views = {}
        for name in ("parameters", "all_parameters", "_weights", "_by_address", "exempt"):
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
    def _by_address(self) -> "_Addresses":
        return _Addresses(self._weights)

    def twins(self) -> dict[str, str]:
        """For each weight that has all of another's memory, as by `.data`: the other."""
        known = self._by_address
        if len(known.weights) == len(known.keys):
            return {}
        pairs = ((key, each, _in_place_of(known, each)) for key, each in self._weights.items())
        found = ((k, b) for k, a, b in pairs if b is not None and b is not a)
        return {key: known.keys[id(b)] for key, b in found if not sharded.is_sharded(b)}

    def placements(self, others: list[Any]) -> Iterator[Composed]:
        return placements(self._by_address.weights, others)

    def tie(self, twins: Mapping[str, str]) -> None:
        """Both have been loaded with the same values."""
        for a, b in (map(self._weights.get, pair) for pair in twins.items()):
            if a is not None and b is not None and address_of(a) != address_of(b):
                a.data = b.data

    def weight_of(self, tensor: torch.Tensor) -> Reference | None:
        """The named module's tensor that this one is, or shares all its memory with."""
        weight = _behind(self._by_address, tensor)
        if weight is None or (tensor.requires_grad and weight is not tensor):
            return None
        return Reference(self._by_address.keys[id(weight)], is_detached=weight is not tensor)

    def gradients(self, are_stored: Callable[[Numbers], Numbers]) -> Iterator[Composed]:
        """For those that something else holds too. A load then fills that very tensor."""
        tensors = (each.value for each in self._objects.values() if each.kind == "tensor")
        leaves = (each for each in (*self._weights.values(), *tensors) if each.is_leaf)
        if pairs := [[each, each.grad] for each in leaves if each.grad is not None]:
            is_held = are_stored(bulk.ids_of([gradient for _, gradient in pairs]))
            yield from (Composed("gradient", each) for each in itertools.compress(pairs, is_held))

    def owner_of(self, tensor: torch.Tensor) -> Reference | None:
        """The same, among the modules that the user has named."""
        found = self.weight_of(tensor)
        owners = (
            each
            for name, each in self._objects.items()
            if found and found.name.startswith(f"{name}/")
        )
        return found if any(not each.is_found for each in owners) else None

    def _find(self, name: str) -> Any:
        return self._objects[name].value if name in self._objects else self._weights.get(name)

    def _is_named(self, value: Any, only_models: bool) -> bool:
        if isinstance(value, torch.Tensor) and address_of(value) in self._by_address.weights:
            return only_models or _behind(self._by_address, value) is not None
        is_model = isinstance(value, torch.nn.Module | torch.optim.Optimizer | LRScheduler)
        if id(value) not in self.names or (only_models and not is_model):
            return False
        # Unnamed state fills one that was named late with all that its own state leaves out.
        is_late = self.has_structure and self.baseline.number_of(value) is None
        return not (is_late and self._objects[self.names[id(value)]].is_looked_after())

    def loader(self) -> Loader:
        if self._loader is None:
            own = [e for e in self._objects.values() if e.kind == "optimizer"]
            keeps = {id(v) for e in own for v in e.stored_whole()}
            self._loader = Loader(
                self.program._replace(find=self._find, is_named=self._is_named, keeps=keeps)
            )
        return self._loader

    def close(self) -> None:
        """Drop the loader, whose cycle with this would keep a checkpoint's tensors alive."""
        self._loader = None


class _Addresses:
    """The weights by their memory. Few saves need this, so it is worked out on demand."""

    def __init__(self, named: Mapping[str, Any]) -> None:
        self._named = named

    @functools.cached_property
    def keys(self) -> dict[int, str]:
        return {id(tensor): key for key, tensor in self._named.items()}

    @functools.cached_property
    def weights(self) -> dict[int, Any]:
        return {address_of(tensor): tensor for tensor in self._named.values()}


def _behind(known: _Addresses, tensor: torch.Tensor) -> Any:
    return tensor if id(tensor) in known.keys else _in_place_of(known, tensor)


def _in_place_of(known: _Addresses, tensor: torch.Tensor) -> Any:
    if (weight := known.weights.get(address_of(tensor))) is None or not tensor.is_leaf:
        return None
    views = [(each.shape, each.stride(), each.dtype) for each in (weight, tensor)]
    return weight if views[0] == views[1] else None
