"""Telling which kind of tracked object a value would be."""

from collections.abc import Iterator
from typing import Any

from runmgr.state import containers
from runmgr.state.kinds.base import (
    CONTAINER,
    GENERATOR,
    MODULE,
    OPTIMIZER,
    SCHEDULER,
    STATEFUL,
    TENSOR,
    Tracked,
)
from runmgr.state.kinds.container import TrackedContainer
from runmgr.state.kinds.generator import TrackedGenerator
from runmgr.state.kinds.module import TrackedModule
from runmgr.state.kinds.optimizer import TrackedOptimizer
from runmgr.state.kinds.stateful import TrackedScheduler, TrackedStateful, has_state
from runmgr.state.kinds.tensor import TrackedTensor

__all__ = [
    "CONTAINER",
    "GENERATOR",
    "KINDS",
    "MODULE",
    "OPTIMIZER",
    "SCHEDULER",
    "STATEFUL",
    "TENSOR",
    "extras_of",
    "has_state",
    "kind_of",
    "parts",
    "state_of",
]

# A value is of the first kind that accepts it.
KINDS: dict[str, type[Tracked]] = {
    MODULE: TrackedModule,
    OPTIMIZER: TrackedOptimizer,
    SCHEDULER: TrackedScheduler,
    GENERATOR: TrackedGenerator,
    TENSOR: TrackedTensor,
    STATEFUL: TrackedStateful,
    CONTAINER: TrackedContainer,
}
_DEEPEST_PART = 8


def kind_of(value: Any) -> str | None:
    return next((name for name, kind in KINDS.items() if kind.accepts(value)), None)


def parts(name: str, container: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The modules, optimizers and the like inside a container, each with a name of its own."""
    for key, item in containers.children(container) if depth < _DEEPEST_PART else ():
        if type(item) in (int, float, str):
            continue
        kind = kind_of(item)
        if kind in (None, CONTAINER):
            yield from parts(f"{name}.{key}", item, depth + 1)
        elif kind != TENSOR or (item.requires_grad and item.is_leaf):
            yield f"{name}.{key}", item


def state_of(kind: str, value: Any) -> Any:
    return KINDS[kind]("", value).state()


def extras_of(kind: str, value: Any) -> dict[str, Any]:
    """What belongs to an object but not to its state dict."""
    return KINDS[kind]("", value).extras()
