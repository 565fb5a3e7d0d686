"""Loading weights into a module that may differ from their source, as in a warm start."""

import copy
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn

from runmgr.errors import CheckpointError
from runmgr.messages import listed, warn
from runmgr.objects.compare import difference
from runmgr.objects.parts import SCALARS
from runmgr.objects.records import Placeholder
from runmgr.tensors import sharded
from runmgr.tracked import keys as key_names
from runmgr.tracked import modules, own_code

_META = torch.device("meta")


class LoadReport(NamedTuple):
    """The keys that were loaded, and those that were not."""

    loaded: list[str]
    ignored: list[str]  # Matched by `ignore_layers`, or known to be of no use to the module.
    missing: list[str]  # In the module only.
    unexpected: list[str]  # In the source only, or offered to the module and not taken.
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
    """Load the weights that fit, and report on the rest. If it raises, the module is unchanged."""
    view = modules.View(module)
    live = view.state()
    weights, dropped, excused = key_names.match(view, live, weights)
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
    filled = {id(live[key]) for key in (*loaded, *excused) if key in live}
    report = LoadReport(
        loaded=list(loaded),
        ignored=[key for key in keys if key in ignored] + dropped,
        missing=[
            k for k in live if k not in offered and k not in ignored and id(live[k]) not in filled
        ],
        unexpected=[key for key in offered if key not in live],
        mismatched=list(shapes),
    )
    if shapes and not skip_mismatched:
        raise CheckpointError(
            f"{source} has other shapes than the module: {listed(shapes.values())}.\n"
            "To leave them out, name them in ignore_layers, or set skip_mismatched."
        )
    if not loaded:
        raise CheckpointError(
            f"Nothing in {source} matches the module.\n"
            f"  stored: {listed(weights)}\n  here:   {listed(live)}"
        )
    if empty := [key for key in loaded if getattr(live[key], "device", None) == _META]:
        raise CheckpointError(
            f"The module has no memory for {listed(empty)} of {source}: they are on the meta "
            "device. Build it on a real device, or call its to_empty(device=...) first."
        )
    if not (strict and (report.missing or report.unexpected)):
        doubtful = _doubtful(view, live, loaded)
        before = {key: _copy(live[key]) for key in loaded} if strict and doubtful else {}
        view.load(loaded)
        now = view.state() if doubtful else live
        for key in doubtful:
            if not _holds(now.get(key), loaded[key]):
                report.loaded.remove(key)
                report.unexpected.append(key)
        if not (strict and report.unexpected):
            return report
        view.load(before)
    raise CheckpointError(f"{source} does not fit the module; it would have {report}")


def _doubtful(view: modules.View, live: Mapping[str, Any], loaded: Mapping[str, Any]) -> list[str]:
    """The keys to verify after loading: custom code may skip them, or a tie overwrite them."""
    own = [*view.tensors("_parameters").values(), *view.tensors("_buffers").values()]
    copied_by_torch = set(map(id, own))
    picky = tuple(prefix for prefix, part in view.parts.items() if own_code.loads(part))
    last = {id(live[key]): value for key, value in loaded.items()}

    def is_sure(key: str) -> bool:
        owner, _, name = key.rpartition(".")
        if name == "_extra_state" and (part := view.parts.get(owner and f"{owner}.")) is not None:
            return type(part).set_extra_state is not nn.Module.set_extra_state
        is_plain = id(live[key]) in copied_by_torch and not key.startswith(picky)
        return is_plain and last[id(live[key])] is loaded[key]

    return [key for key in loaded if not is_sure(key)]


def _copy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return copy.deepcopy(value)
    if torch.nn.parameter.is_lazy(value):
        return Placeholder.LAZY
    return value.detach().clone() if sharded.is_sharded(value) else value.detach().cpu().clone()


def _holds(live: Any, offered: Any) -> bool:
    """Whether the value was loaded. Shards and quantized tensors cannot be compared, and pass."""
    if type(offered) in SCALARS:
        return repr(live) == repr(offered)  # Also for NaN.
    if type(offered) is not torch.Tensor or offered.layout is not torch.strided:
        return True
    if type(live) not in (torch.Tensor, nn.Parameter):
        return live is not None
    return difference(live.detach().cpu(), offered.to(live.dtype)) is None
