"""Optimizers, loaded so that their state is exactly what an unbroken run would hold."""

import copy
from typing import Any

import torch
from torch.optim import Optimizer

from runmgr import compat
from runmgr.errors import CheckpointError
from runmgr.state import sharded

_NOT_SETTINGS = ("params", "param_names")


def is_torchs_own(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def has_hooks(optimizer: Optimizer) -> bool:
    """Wrappers often inherit from Optimizer without calling its constructor."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def settings(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {key: copy.deepcopy(value) for key, value in group.items() if key not in _NOT_SETTINGS}
        for group in groups
    ]


def set_setting(group: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(group.get(key), torch.Tensor) and isinstance(value, torch.Tensor | float):
        # A compiled or captured step holds on to this very tensor.
        group[key].fill_(float(value))
    else:
        group[key] = copy.deepcopy(value)


def load_settings(optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    for live, saved in zip(optimizer.param_groups, settings(groups), strict=True):
        for key, value in saved.items():
            set_setting(live, key, value)


def is_standard(optimizer: Optimizer, saved: Any) -> bool:
    return isinstance(saved, dict) and {"state", "param_groups"} <= saved.keys()


def extras(optimizer: Optimizer) -> dict[str, Any]:
    """The counters that this optimizer keeps on the host although its parameters are not."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, torch.Tensor) and not parameter.is_cpu and state:
            return {"on_host": [key for key, v in state.items() if getattr(v, "is_cpu", False)]}
    return {"on_host": []}


class Watch:
    """Notices whether a loaded optimizer's state is still as it was loaded."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        # A fused step counts no versions: without hooks, assume that there has been one.
        self.has_stepped = not has_hooks(optimizer)
        self._held = self._values()  # So that no other value can be given one of their ids.
        self._seen = self._look()

    def _values(self) -> list[Any]:
        states = getattr(self.optimizer, "state", {}).values()
        return [value for state in states if isinstance(state, dict) for value in state.values()]

    def _look(self) -> list[Any]:
        # State is given its parameter's type and device as it is loaded.
        kinds = [(p.dtype, p.device) for g in self.optimizer.param_groups for p in g["params"]]
        return [*kinds, *((id(v), getattr(v, "_version", None)) for v in self._values())]

    def has_changed(self) -> bool:
        return self.has_stepped or self._look() != self._seen


def _sizes(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def lacks_groups(optimizer: Optimizer, saved: Any) -> bool:
    """Whether the code has yet to call `add_param_group`, as it had before the checkpoint."""
    if not is_standard(optimizer, saved):
        return False
    live, stored = _sizes(optimizer.param_groups), _sizes(saved["param_groups"])
    return len(live) < len(stored) and stored[: len(live)] == live


def check_fit(name: str, optimizer: Optimizer, saved: Any, source: str) -> None:
    if is_torchs_own(optimizer) and is_standard(optimizer, saved):
        live, stored = _sizes(optimizer.param_groups), _sizes(saved["param_groups"])
        if live != stored:
            raise CheckpointError(
                f"{name} does not fit {source}: its groups have {live} parameters here, and "
                f"{stored} there. Build it over the same parameters, in the same order."
            )


@torch.inference_mode(False)
def load(optimizer: Optimizer, saved: Any, on_host: list[str]) -> None:
    """The optimizer takes over the tensors in `saved`."""
    if not is_standard(optimizer, saved) or _sizes(optimizer.param_groups) != _sizes(
        saved["param_groups"]
    ):
        optimizer.load_state_dict(sharded.fit_tree(saved, optimizer.state_dict()))
        return
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    owners = dict(zip(keys, parameters, strict=True))
    state = {key: _fitted(value, owners.get(key)) for key, value in saved["state"].items()}

    groups, rates = [], [group.get("lr") for group in optimizer.param_groups]
    for group, live in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        numbers = group["params"]
        span = range(numbers[0], numbers[-1] + 1) if numbers else range(0)
        # torch searches this list for every tensor that it loads; a range answers at once.
        quick = is_torchs_own(optimizer) and len(span) == len(numbers) and list(span) == numbers
        groups.append(live | group | {"params": span if quick else numbers})
    with compat.casting_optimizer_state():
        optimizer.load_state_dict(saved | {"state": state, "param_groups": groups})

    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        if isinstance(rate, torch.Tensor):
            group["lr"] = rate.fill_(float(group["lr"]))
    for key, values in state.items():
        if key in owners and isinstance(values, dict) and owners[key] in optimizer.state:
            _undo_casts(optimizer, owners[key], values, on_host)


def _fitted(values: Any, parameter: Any) -> Any:
    if not isinstance(values, dict):
        return values
    # A counter has a scalar parameter's shape, but is never sharded.
    return {
        key: value if key == "step" else sharded.fit(value, parameter)
        for key, value in values.items()
    }


def _undo_casts(
    optimizer: Optimizer, owner: Any, saved: dict[Any, Any], on_host: list[str]
) -> None:
    """torch gives all state its parameter's type and device, counters and text included."""
    live = optimizer.state[owner]
    for key, value in saved.items():
        loaded = live.get(key)
        if loaded is value:
            continue
        if isinstance(value, str):
            live[key] = value
        elif isinstance(value, torch.Tensor) and isinstance(loaded, torch.Tensor) and key != "step":
            follows = is_torchs_own(optimizer) and value.shape == owner.shape
            device = "cpu" if key in on_host else loaded.device
            if not follows and (loaded.dtype != value.dtype or key in on_host):
                live[key] = value.to(device)
