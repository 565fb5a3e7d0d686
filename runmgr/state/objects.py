"""Telling which kind of tracked object a value would be."""

from typing import Any

from runmgr.state.kinds.accelerator import TrackedAccelerator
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
    "class_of",
    "extras_of",
    "has_state",
    "kind_of",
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


def class_of(value: Any) -> type[Tracked] | None:
    """None for a plain object too, although one that is named is tracked as a container."""
    kinds: list[type[Tracked]] = [TrackedAccelerator, *KINDS.values()]
    return next((kind for kind in kinds if kind.accepts(value)), None)


def kind_of(value: Any) -> str | None:
    return found.kind if (found := class_of(value)) else None


def state_of(kind: str, value: Any) -> Any:
    return (class_of(value) or KINDS[kind])("", value).state()


def extras_of(kind: str, value: Any) -> dict[str, Any]:
    """What belongs to an object but not to its state dict."""
    return KINDS[kind]("", value).extras()
