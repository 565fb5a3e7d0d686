"""Telling which kind of tracked object a value would be."""

from typing import Any

from runmgr.tracked.kinds.accelerator import TrackedAccelerator
from runmgr.tracked.kinds.base import (
    CONTAINER,
    GENERATOR,
    MODULE,
    OPTIMIZER,
    SCHEDULER,
    STATEFUL,
    TENSOR,
    Tracked,
)
from runmgr.tracked.kinds.container import TrackedContainer
from runmgr.tracked.kinds.generator import TrackedGenerator
from runmgr.tracked.kinds.module import TrackedModule
from runmgr.tracked.kinds.optimizer import TrackedOptimizer
from runmgr.tracked.kinds.stateful import TrackedScheduler, TrackedStateful
from runmgr.tracked.kinds.tensor import TrackedTensor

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
