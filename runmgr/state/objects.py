"""The kinds of object that can be tracked, and how each gives up its state and takes it back."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from runmgr.errors import CheckpointError
from runmgr.state import containers, modules, optimizers, rng, sharded

MODULE = "module"
OPTIMIZER = "optimizer"
SCHEDULER = "scheduler"
STATEFUL = "stateful"
GENERATOR = "generator"
TENSOR = "tensor"
CONTAINER = "container"
DATA_KINDS = (STATEFUL, TENSOR, CONTAINER)  # Generators aside, what data may depend on.

_DEEPEST_PART = 8


def has_state(value: Any) -> bool:
    return all(
        callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict")
    )


def kind_of(value: Any) -> str | None:
    for kind, types in (
        (MODULE, torch.nn.Module),
        (OPTIMIZER, torch.optim.Optimizer),
        (SCHEDULER, LRScheduler),
        (GENERATOR, rng.GENERATOR_TYPES),
        (TENSOR, torch.Tensor),
    ):
        if isinstance(value, types):
            return kind
    if has_state(value):
        return STATEFUL
    return CONTAINER if containers.is_container(value) else None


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
    if kind == MODULE:
        return modules.View(value).state()
    if kind == SCHEDULER:
        # A schedule's function is code, which the next attempt supplies again.
        return {key: item for key, item in value.state_dict().items() if not callable(item)}
    if kind == GENERATOR:
        return rng.generator_state(value)
    return value.state_dict() if kind in (OPTIMIZER, STATEFUL) else value


def extras_of(kind: str, value: Any) -> dict[str, Any]:
    """What belongs to an object but not to its state dict."""
    if kind == OPTIMIZER:
        return optimizers.extras(value)
    if kind == TENSOR and value.is_leaf:
        return {"requires_grad": value.requires_grad, "grad": value.grad}
    return modules.extras(modules.View(value)) if kind == MODULE else {}


def check_fit(name: str, kind: str, value: Any, state: Any, source: str) -> None:
    if kind == MODULE:
        modules.check_fit(name, value, state, source)
    elif kind == OPTIMIZER:
        optimizers.check_fit(name, value, state, source)
    elif kind == TENSOR and (shapes := modules.other_shapes({name: value}, {name: state})):
        raise CheckpointError(
            f"{shapes[name]} does not fit {source}. A tensor that grows belongs in a dict."
        )


def load(kind: str, value: Any, state: Any, extras: dict[str, Any], weights: set[int]) -> None:
    if kind == MODULE:
        view = modules.View(value)
        view.load(state)
        if "buffers" in extras:
            view.load(extras["buffers"])
        if extras:
            modules.load_extras(view, extras)
    elif kind == OPTIMIZER:
        optimizers.load(value, state, extras.get("on_host", []))
    elif kind == GENERATOR:
        rng.set_generator_state(value, state)
    elif kind == TENSOR:
        value.detach().copy_(sharded.fit(state, value))
        if extras:
            value.requires_grad = extras["requires_grad"]
            modules.set_grad(value, extras["grad"])
    elif kind == CONTAINER:
        if containers.Updater(weights).update(value, state) is not value:
            raise ValueError(
                f"a {type(value).__name__} cannot take the stored {type(state).__name__}"
            )
    else:
        value.load_state_dict(
            sharded.fit_tree(state, value.state_dict() if sharded.may_exist() else None)
        )
