"""Weights from one place into a module that may differ: inference, and warm starts."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from runmgr.errors import CheckpointError
from runmgr.messages import listed, warn
from runmgr.state import modules


class LoadReport(NamedTuple):
    """The keys that were loaded, and those that were not."""

    loaded: list[str]
    ignored: list[str]  # Matched by `ignore_layers`.
    missing: list[str]  # In the module only.
    unexpected: list[str]  # In the source only.
    mismatched: list[str]  # Of another shape.

    def __str__(self) -> str:
        rest = list(self._asdict().items())[1:]
        lines = [f"\n  {kind}: {listed(keys)}" for kind, keys in rest if keys]
        return f"loaded {len(self.loaded)} tensors{''.join(lines)}"


def _matches(key: str, pattern: str) -> bool:
    return fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*")


def load_weights(
    module: nn.Module,
    weights: Mapping[str, Any],
    source: str,
    ignore_layers: Iterable[str] | str = (),
    skip_mismatched: bool = False,
    strict: bool = False,
) -> LoadReport:
    """Changes nothing unless it succeeds."""
    view = modules.View(module)
    live = view.state()
    keys = list({**live, **weights})
    patterns = [ignore_layers] if isinstance(ignore_layers, str) else list(ignore_layers)
    ignored = {key for key in keys if any(_matches(key, pattern) for pattern in patterns)}
    if idle := [p for p in patterns if not any(_matches(key, p) for key in ignored)]:
        warn(f"ignore_layers: {listed(idle)} matches no key. The keys are {listed(keys)}.")
    # A weight that is tied to an ignored one would overwrite it.
    spared = {id(live[key]) for key in ignored if key in live}
    ignored |= {
        key for key, value in live.items() if id(value) in spared and hasattr(value, "shape")
    }

    offered = {key: value for key, value in weights.items() if key not in ignored}
    shapes = view.other_shapes(live, offered)
    loaded = {key: value for key, value in offered.items() if key in live and key not in shapes}
    filled = {id(live[key]) for key in loaded}
    report = LoadReport(
        loaded=list(loaded),
        ignored=[key for key in keys if key in ignored],
        missing=[
            k for k in live if k not in offered and k not in ignored and id(live[k]) not in filled
        ],
        unexpected=[key for key in offered if key not in live],
        mismatched=list(shapes),
    )
    if shapes and not skip_mismatched:
        raise CheckpointError(
            f"{source} has other shapes: {listed(shapes.values())}.\n"
            "To leave them out, name them in ignore_layers, or set skip_mismatched."
        )
    if not loaded:
        raise CheckpointError(
            f"Nothing in {source} matches the module.\n"
            f"  stored: {listed(weights)}\n  here:   {listed(live)}"
        )
    if strict and (report.missing or report.unexpected):
        raise CheckpointError(f"{source} does not fit the module; it would have {report}")
    view.load(loaded)
    return report
