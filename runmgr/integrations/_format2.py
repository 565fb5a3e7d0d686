"""A Trainer's own objects, as a checkpoint of format 2 has them."""

import os
from collections.abc import Mapping
from typing import Any

from runmgr.attempt.attempt import Attempt
from runmgr.objects import changes, parts


def _at(roots: Mapping[str, Any], path: str) -> Any:
    root = max((name for name in roots if f"{path}.".startswith(f"{name}.")), key=len, default="")
    value = roots.get(root)
    for name in path[len(root) :].split(".")[1:]:
        value = parts.own_dict(value).get(name)
    return value


def named_parts(attempt: Attempt, roots: Mapping[str, Any], ending: str = "") -> dict[str, Any]:
    """The modules and generators in these objects that such a run has under names of their own."""
    names = attempt.start.restorer.given_names() if attempt.start.restorer else []
    paths = (name.removesuffix(ending) for name in names if "." in name and name.endswith(ending))
    return {path: value for path in paths if (value := _at(roots, path)) is not None}


class Attributes:
    """Those that training had changed. Once they are loaded, they are unnamed state."""

    def __init__(self, attempt: Attempt, roots: Mapping[str, Any]) -> None:
        self._attempt = attempt
        self._roots = roots

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        values = state.get("changed", {}) | dict.fromkeys(state.get("pids", ()), os.getpid())
        for path, value in values.items():
            holder, _, name = path.rpartition(".")
            if (owner := _at(self._roots, holder)) is None:
                continue
            if type(live := parts.own_dict(owner).get(name)) is type(value) is list:
                live[:] = value
            else:
                parts.set_attribute(owner, name, value)
            selections = (
                s for s in self._attempt.unnamed.held.values() if type(s) is parts.Selection
            )
            owner = next((each for each in selections if each.owner is owner), owner)
            changes.keep(self._attempt.tracker.set_up.baseline, owner, name)
