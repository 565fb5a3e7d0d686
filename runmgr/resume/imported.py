"""Fitting what `import` has stored to the live objects, which it never saw."""

from collections.abc import Container, Mapping

from runmgr.state import keys
from runmgr.state.kinds.base import (
    CONTAINER,
    MODULE,
    OPTIMIZER,
    SCHEDULER,
    STATEFUL,
    Stored,
    Tracked,
)
from runmgr.state.modules import View

# A file does not say which of these its dict was taken from.
_ALIKE = (SCHEDULER, STATEFUL, CONTAINER)


def is_imported(stored: Stored) -> bool:
    """Whether no live object has had this state yet. It stays so while it is only carried."""
    return stored.first is None and stored.extras.keys() <= {"names"}


def wanted(carried: Mapping[str, Stored], names: Container[str]) -> dict[str, Stored]:
    """Without what merely came along with an import, such as an EMA. `names`: all that it has."""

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
