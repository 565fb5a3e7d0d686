"""Tracked dicts, lists, sets, deques, arrays, dataclasses and plain objects."""

from collections.abc import Mapping
from typing import Any

import torch

from runmgr.state import containers, origins
from runmgr.state.graph import Graph, Scope
from runmgr.state.kinds.base import CONTAINER, Others, Stored, Tracked

_WIDEST = 4096  # Of the containers that are searched for parameters.


class TrackedContainer(Tracked):
    """A container's items or an object's attributes, which are loaded in place."""

    kind = CONTAINER
    is_data = True
    has_parts = True

    @staticmethod
    def accepts(value: Any) -> bool:
        return containers.is_container(value)

    def state(self) -> Any:
        return self.value

    def scope(self, others: Others) -> Scope:
        parts = {part.path: (part.name, part.value) for part in self.found_parts}
        scope = super().scope(others)
        return scope._replace(parts=parts, is_container=True, keeps_sharing=True)

    def inner_parameters(self, others: Others) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for path, value in origins.walk({self.name: self.value}, others.names, _WIDEST):
            if isinstance(value, torch.nn.Module):
                found |= {f"{path}/{key}": p for key, p in value.named_parameters()}
            elif isinstance(value, torch.Tensor) and value.is_leaf:
                found[path] = value
        return found

    @staticmethod
    def format_of(extras: Mapping[str, Any]) -> int:
        return 2 if extras.get("has_lost_shared") else 1

    def load(self, stored: Stored, others: Others) -> None:
        found = stored.extras.get("origins")
        if found is not None:
            found = {path: (stretch, first or path) for path, (stretch, first) in found.items()}
            others.origins.expect(found.values(), self.name, self.value, others.names)
        others.updater().update(self.value, stored.state, self.name, found)

    def learned(self, graph: Graph, others: Others) -> dict[str, Any]:
        found = graph.origins
        short = {
            path: [stretch, "" if first == path else first]
            for path, (stretch, first) in found.items()
        }
        has_lost = others.origins.has_lost_shared(set(found.values()), self.name)
        return {"origins": short, "has_lost_shared": has_lost}
