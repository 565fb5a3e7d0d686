"""Named dicts, lists, sets, deques, arrays, dataclasses and plain objects."""

import itertools
from collections import deque
from collections.abc import MutableMapping
from typing import Any

import numpy as np
import torch

from runmgr.objects import parts
from runmgr.objects.graph import Graph, Scope
from runmgr.objects.parts import SCALARS
from runmgr.objects.records import children, key_name
from runmgr.tracked.kinds.base import CONTAINER, Lookup, Stored, Tracked

# An optimizer's state goes with a parameter by its name, or else by its position.
_MOST_NAMED = 4096


class TrackedContainer(Tracked):
    """A container's items or an object's attributes, which are loaded in place."""

    kind = CONTAINER
    is_data = True
    has_members = True

    @staticmethod
    def accepts(value: Any) -> bool:
        mutable = MutableMapping | list | set | deque | np.ndarray
        return issubclass(type(value), mutable) or parts.is_dataclass_instance(value)

    def state(self) -> Any:
        return self.value

    def scope(self, lookup: Lookup) -> Scope:
        members = {each.path: (each.name, each.value) for each in self.members}
        return (
            super().scope(lookup)._replace(members=members, is_container=True, keeps_sharing=True)
        )

    def inner_parameters(self, lookup: Lookup) -> dict[str, Any]:
        found: dict[str, Any] = {}
        pending, seen = deque([(self.name, self.value)]), {*lookup.names}
        while pending and len(seen) < len(lookup.names) + _MOST_NAMED:
            path, value = pending.popleft()
            if isinstance(value, torch.nn.Module):
                found |= {f"{path}/{key}": p for key, p in value.named_parameters()}
            elif isinstance(value, torch.Tensor) and value.is_leaf:
                found[path] = value
            elif not isinstance(value, deque | torch.optim.Optimizer):
                for index, (key, item) in enumerate(itertools.islice(children(value), _MOST_NAMED)):
                    if type(item) not in SCALARS and id(item) not in seen:
                        seen.add(id(item))
                        pending.append((f"{path}/{key_name(key, index)}", item))
        return found

    def load(self, stored: Stored, lookup: Lookup) -> None:
        origins = stored.extras.get("kept")
        if (older := stored.extras.get("origins")) is not None:  # Format 2.
            origins = {path: first or path for path, (loop, first) in older.items() if not loop}
        lookup.loader().update(self.value, stored.state, self.name, origins)

    def learned(self, graph: Graph, lookup: Lookup) -> dict[str, Any]:
        return {"kept": graph.origins}
