"""A Trainer's own objects, as a checkpoint of format 2 has them."""

import os
from collections.abc import Mapping
from typing import Any

from runmgr.objects import changes, instances, parts
from runmgr.resume.start import Start
from runmgr.tracked.unnamed import Unnamed


def _at(roots: Mapping[str, Any], path: str) -> Any:
    root = max((name for name in roots if f"{path}.".startswith(f"{name}.")), key=len, default="")
    value = roots.get(root)
    for name in path[len(root) :].split(".")[1:]:
        value = instances.own_dict(value).get(name)
    return value


class Objects:
    """Loads the attributes that training had changed. From then on, they are unnamed state."""

    def __init__(self, start: Start, unnamed: Unnamed, roots: Mapping[str, Any]) -> None:
        self._start = start
        self._unnamed = unnamed
        self._roots = roots

    def named_parts(self, ending: str = "") -> dict[str, Any]:
        """The modules and generators in them that such a run has under names of their own."""
        names = self._start.restorer.given_names() if self._start.restorer else []
        paths = (n.removesuffix(ending) for n in names if "." in n and n.endswith(ending))
        return {path: value for path in paths if (value := _at(self._roots, path)) is not None}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        values = state.get("changed", {}) | dict.fromkeys(state.get("pids", ()), os.getpid())
        for path, value in values.items():
            holder, _, name = path.rpartition(".")
            if (owner := _at(self._roots, holder)) is None:
                continue
            if type(live := instances.own_dict(owner).get(name)) is type(value) is list:
                live[:] = value
            else:
                instances.set_attribute(owner, name, value)
            selections = (s for s in self._unnamed.held.values() if type(s) is parts.Selection)
            owner = next((each for each in selections if each.owner is owner), owner)
            changes.keep(self._unnamed.tracker.set_up.baseline, owner, name)
