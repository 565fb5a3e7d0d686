"""A checkpoint of another project in our terms, and the helpers that the formats share."""

import random
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runmgr.errors import CheckpointError
from runmgr.interchange.unpickle import Name, StandIn, fields_of, resolved
from runmgr.interchange.weights import as_weights, is_module, without_prefix
from runmgr.messages import listed
from runmgr.objects import rng
from runmgr.store.paths import TRAINER_STATE
from runmgr.tracked.kinds import table

_MOST_VALUES = 2_000_000
_DEEPEST = 30
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,99}")
_GENERATORS: dict[str, Any] = {
    "python": random.Random,
    "numpy": np.random.RandomState,
    "torch": torch.Generator,
}


@dataclass
class Foreign:
    """What a checkpoint holds that a run can use, and the names of what it cannot."""

    format: str
    weights: dict[str, torch.Tensor]  # Empty if no module is the main one.
    step: int | None = None
    epochs_done: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    hparams: dict[Any, Any] = field(default_factory=dict)
    states: dict[str, tuple[str, Any]] = field(default_factory=dict)  # By name: kind and state.
    log: dict[int, dict[str, float]] = field(default_factory=dict)
    is_mid_epoch: bool = False
    rng: dict[str, Any] = field(default_factory=dict)  # As `rng.capture` has it.
    trained: dict[str, list[str]] = field(default_factory=dict)  # By optimizer: its weights' keys.
    published: dict[str, str | None] = field(default_factory=dict)  # As `published.describe`.
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # What the user should know before training on.

    def keep(self, name: str, kind: str, state: Any) -> None:
        """Keep a state, if its name is free and valid both as a file name and as a keyword."""
        is_taken = name in (*self.states, TRAINER_STATE) or (name == "model" and self.weights)
        if is_taken or not _NAME.fullmatch(name):
            self.left_out.append(name)
        else:
            self.states[name] = kind, state

    def add(self, name: str, kind: str, state: Any) -> None:
        if not _is_empty(state := as_data(state)):
            self.keep(name, kind, state)

    def add_rest(self, fields: dict[Any, Any], *taken: Any, prefix: str = "") -> None:
        """Keep each other field whose shape we recognise, and report the rest as left out."""
        for key, value in fields.items():
            if key in taken:
                continue
            name, inner = _own_name(key), fields_of(value)
            if weights := as_weights(value):
                self.keep(name, table.MODULE, without_prefix(weights))
            elif "param_groups" in inner:
                self.add_optimizer(name, value)
            elif "last_epoch" in inner:
                self.add_scheduler(name, value)
            elif inner.keys() >= {"scale", "growth_factor"}:
                self.add(name, table.STATEFUL, value)
            else:
                self.leave_out({key: value}, prefix=prefix)

    def leave_out(self, fields: dict[Any, Any], *taken: Any, prefix: str = "") -> None:
        rest = [key for key, value in fields.items() if key not in taken and not _is_empty(value)]
        self.left_out += [f"{prefix}{key}" for key in rest]

    def add_random_state(self, name: str, state: Any) -> bool:
        """Keep the state of a global generator if it is valid, and return whether it was."""
        generator = _GENERATORS[name]()
        try:
            (generator.setstate if name == "python" else generator.set_state)(as_data(state))
        except (RuntimeError, TypeError, ValueError, LookupError, OverflowError):
            return False
        self.rng[name] = rng.generator_state(generator)
        return True

    def add_optimizer(self, name: str, saved: Any) -> None:
        """From a state dict or a whole optimizer, bare or inside a wrapper."""
        fields = fields_of(saved)
        if "param_groups" not in fields and "optimizer" in fields:
            rest = {
                key: value for key, value in fields.items() if key not in ("optimizer", "scheduler")
            }
            self.add(f"{name}_wrapper", table.CONTAINER, rest)
            self.add_scheduler("scheduler", fields.get("scheduler"))
            fields = fields_of(fields["optimizer"])
        if "param_groups" not in fields:
            self.leave_out({name: saved})
            return
        public = {key: value for key, value in fields.items() if not str(key).startswith("_")}
        self.leave_out(public, "state", "param_groups", "defaults", prefix=f"{name}.")
        # State may be keyed by number, by address or by tensor; the position carries over.
        positions: dict[Any, int] = {}
        groups = [
            group
            | {
                "params": [
                    positions.setdefault(_identity(p), len(positions)) for p in group["params"]
                ]
            }
            for group in map(fields_of, fields["param_groups"])
        ]
        found = (
            (positions.get(_identity(key)), state)
            for key, state in fields_of(fields.get("state")).items()
        )
        state = {position: values for position, values in found if position is not None}
        self.add(name, table.OPTIMIZER, {"state": state, "param_groups": groups})
        if positions and all(isinstance(key, str) for key in positions):  # As DCP and FSDP have it.
            self.trained[name] = list(without_prefix(positions))

    def add_scheduler(self, name: str, saved: Any) -> None:
        # What could not be rebuilt, such as a function, stays as the new scheduler has it.
        state = {k: v for k, v in fields_of(saved).items() if not isinstance(v, StandIn | Name)}
        self.add(name, table.SCHEDULER, state)
        if not state:
            self.leave_out({name: saved})

    def optimizer_steps(self) -> int | None:
        _, optimizer = self.states.get("optimizer", (None, {"state": {}}))
        counts = [count(fields_of(state).get("step")) for state in optimizer["state"].values()]
        return max((each for each in counts if each is not None), default=None)


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, dict | list | tuple | str) and not value)


def _own_name(key: Any) -> str:
    name = re.sub(r"^state_dict_|_state_dict$", "", str(key))
    return "ema" if name in ("model_ema", "ema_model") else name


def _identity(key: Any) -> Any:
    return id(key) if isinstance(key, torch.Tensor) else key


def require(fields: dict[Any, Any], path: Path, format: str, *keys: str) -> None:
    if missing := [key for key in keys if fields.get(key) is None]:
        raise CheckpointError(
            f"{path} looks like a checkpoint of {format}, but lacks {listed(missing)}. "
            f"It has: {listed(fields, 12)}."
        )


def number(value: Any) -> float | None:
    value = resolved(value)
    if isinstance(value, torch.Tensor | np.ndarray) and tuple(value.shape) in ((), (1,)):
        value = value.item()
    return value if type(value) is float or (type(value) is int and abs(value) < 2**63) else None


def count(value: Any) -> int | None:
    found = number(value)
    return int(found) if found is not None and 0 <= found < 2**63 else None


def numbers(fields: dict[Any, Any], *keys: str) -> dict[str, float]:
    found = {key: number(fields.get(key)) for key in keys or fields if isinstance(key, str)}
    return {key: value for key, value in found.items() if value is not None and key != "step"}


def as_data(value: Any, for_yaml: bool = False) -> Any:
    """A copy without stand-ins: one with fields becomes a dict, any other its class's name."""
    budget = _MOST_VALUES

    def convert(item: Any, depth: int) -> Any:
        nonlocal budget
        if (budget := budget - 1) < 0 or depth > _DEEPEST:
            raise CheckpointError("The file's state contains itself, or is far too large.")
        item = _without_omegaconf(resolved(item))
        if for_yaml and (chosen := _enum_value(item)) is not None:
            return chosen
        if isinstance(item, Name):
            return f"<{item.name}>"
        if isinstance(item, StandIn) and (is_module(item) or not item.fields or depth > 4):
            return repr(item)
        if isinstance(item, dict | StandIn):
            pairs = fields_of(item).items()
            found = {_name(key, for_yaml): convert(each, depth + 1) for key, each in pairs}
            return Counter(found) if isinstance(item, Counter) else found
        if isinstance(item, list | tuple | set | frozenset):
            items = [convert(each, depth + 1) for each in item]
            return tuple(items) if isinstance(item, tuple) else items
        if for_yaml and isinstance(item, torch.Tensor | np.ndarray | bytes | bytearray):
            is_small = isinstance(item, torch.Tensor | np.ndarray) and np.prod(item.shape) <= 100
            return item.tolist() if is_small else f"<{type(item).__name__}>"  # type: ignore[union-attr]
        return item

    return convert(value, 0)


def _without_omegaconf(item: Any) -> Any:
    """An OmegaConf node's content, without the link to its parent, which would form a cycle."""
    fields = item.fields if isinstance(item, StandIn) else {}
    if {"_metadata", "_parent"} <= fields.keys():
        return fields.get("_content", fields.get("_val"))
    return item


def _enum_value(item: Any) -> str | None:
    is_call = isinstance(item, StandIn) and not item.fields and type(item.arguments) is tuple
    if is_call and len(item.arguments) == 1 and type(item.arguments[0]) is str:
        return item.arguments[0]
    return None


def _name(key: Any, for_yaml: bool) -> Any:
    is_plain = type(key) in (str, int, float, bool) or (type(key) is bytes and not for_yaml)
    return key if is_plain else str(key)


def as_hparams(value: Any) -> dict[Any, Any]:
    return as_data(fields_of(_without_omegaconf(value)), for_yaml=True)
