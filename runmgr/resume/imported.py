"""Fitting the state that `import` stored to the live objects, which the importer never saw."""

from collections.abc import Container, Mapping

from runmgr.tracked import keys
from runmgr.tracked.kinds.base import (
    CONTAINER,
    MODULE,
    OPTIMIZER,
    SCHEDULER,
    STATEFUL,
    Stored,
    Tracked,
)
from runmgr.tracked.modules import View

# An imported file does not say which of these kinds a dict came from.
_ALIKE = (SCHEDULER, STATEFUL, CONTAINER)


def is_imported(stored: Stored) -> bool:
    """Whether the state is as imported: no live object has been loaded from it and saved."""
    return stored.first is None and stored.extras.keys() <= {"names"}


def wanted(carried: Mapping[str, Stored], names: Container[str]) -> dict[str, Stored]:
    """The stored objects that the code is expected to restore, given all stored `names`.

    This leaves out extras that came along with an import, such as an EMA.
    """

    def is_vital(name: str, kind: str) -> bool:
        return kind == OPTIMIZER or (kind == MODULE and (name == "model" or "model" not in names))

    return {n: e for n, e in carried.items() if not is_imported(e) or is_vital(n, e.kind)}


def fitted(tracked: Tracked, stored: Stored) -> Stored:
    if not is_imported(stored):
        return stored
    if tracked.kind in _ALIKE and stored.kind in (*_ALIKE, MODULE):
        return stored._replace(kind=tracked.kind)
    if not tracked.kind == stored.kind == MODULE:
        return stored
    live = (view := View(tracked.value)).state()
    weights, _, excused = keys.match(view, live, stored.state)
    # Safetensors holds a tied weight under one of its names only.
    known = {id(live[key]): value for key, value in weights.items() if key in live}
    kept = {key: live[key] for key in excused if key in live}
    kept = {key: getattr(value, "data", value) for key, value in kept.items()}
    tied = {k: known[id(v)] for k, v in live.items() if id(v) in known and hasattr(v, "shape")}
    return stored._replace(state=kept | tied | weights)
