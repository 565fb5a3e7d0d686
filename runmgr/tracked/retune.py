"""Making changed settings take effect, where loading saved state would undo them.

Each object's settings are kept as they were first constructed. Where the newly constructed ones
differ, the user changed them.
"""

import copy
import inspect
import itertools
import math
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import xxhash
from torch.optim.lr_scheduler import LRScheduler, MultiplicativeLR

from runmgr.config.hparams import Change, dotted, same
from runmgr.messages import listed, notice, number, warn
from runmgr.objects import parts, rebuilding, rng
from runmgr.objects.records import Derived, Instance, Packed, children
from runmgr.tensors.tensorfile import as_bytes
from runmgr.tracked import optimizers

Leaves = dict[tuple[Any, ...], Any]
Groups = list[dict[str, Any]]

_DEEPEST = 12
_NOT_SEARCHED = (torch.nn.Module, torch.optim.Optimizer, deque, Packed, *rng.GENERATOR_TYPES)
_MOST_CHILDREN = 256  # More than this is data, not settings.
_LARGEST_HASHED = 1 << 20
# Cyclic schedules keep these in the optimizer.
_CYCLE_BOUNDS = ("max_lr", "min_lr", "max_momentum", "base_momentum")


def _leaves(
    value: Any, path: tuple[Any, ...] = (), seen: set[int] | None = None
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    value = value.data if type(value) is Derived and type(value.data) in parts.SCALARS else value
    if value is None or isinstance(value, bool | int | float | str):
        yield path, parts.bare(value)
    elif type(value) in (torch.Tensor, torch.nn.Parameter):
        if value.layout is torch.strided and value.numel() <= _LARGEST_HASHED and not value.is_meta:
            yield path, xxhash.xxh3_64_digest(as_bytes(value))
    elif not isinstance(value, _NOT_SEARCHED) and len(path) < _DEEPEST:
        seen = set() if seen is None else seen
        if isinstance(value, Instance | Derived) or parts.is_plain(type(value)):  # Cycles.
            if id(value) in seen:
                return
            seen.add(id(value))
        items = list(itertools.islice(children(value), _MOST_CHILDREN + 1))
        for key, item in items if len(items) <= _MOST_CHILDREN else ():
            if type(key) in (int, str) and key != "_last_lr":
                yield from _leaves(item, (*path, key), seen)


def leaves(value: Any, path: tuple[Any, ...] = ()) -> Leaves:
    """The values in a state that could be settings, by their paths."""
    return dict(_leaves(value, path))


def schedule_settings(scheduler: Any, state: Any) -> dict[str, Any]:
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", [])
    bounds = [{key: group[key] for key in _CYCLE_BOUNDS if key in group} for group in groups]
    found = leaves(state) | leaves(bounds, ("param_groups",))
    return {"leaves": found, "rates": [float(group["lr"]) for group in groups]}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _base_rate(group: Mapping[str, Any]) -> float:
    return float(group.get("initial_lr", group.get("lr")) or 0.0)


def settings_differ(first: Groups, now: Groups) -> bool:
    pairs = zip(first, now, strict=False)
    return any(not same(_plain(a[key]), _plain(b[key])) for a, b in pairs for key in a if key in b)


def retune_groups(name: str, first: Groups, now: Groups, saved: Groups) -> list[float] | None:
    """Put changed settings into `saved`. Returns how each rate was scaled, if anything changed."""
    reports, ratios = [], []
    for was, new, group in zip(first, now, saved, strict=False):
        old_rate, new_rate = _base_rate(was), _base_rate(new)
        ratios.append(new_rate / old_rate if old_rate else 1.0)
        for key in new:
            if (
                key not in ("lr", "initial_lr")
                and key in was
                and not same(_plain(was[key]), _plain(new[key]))
            ):
                reports.append(f"{key} {group.get(key)} -> {new[key]}")
                group[key] = new[key]
        if old_rate != new_rate:
            rate = float(group["lr"])
            for key in {"lr", "initial_lr"} & group.keys():
                untouched = not old_rate or float(group[key]) == old_rate
                group[key] = new_rate if untouched else float(group[key]) * ratios[-1]
            reports.append(f"lr {number(rate)} -> {number(group['lr'])}")
    if not reports:
        return None
    notice(f"{name}: {listed(dict.fromkeys(reports))}")
    return ratios


def imported_groups(name: str, now: Groups, saved: Groups, changes: Sequence[Change]) -> Groups:
    """Guess how an imported optimizer was built. Only a changed hparam counts as a new setting."""
    asked = [change.new for change in changes if isinstance(change.old, int | float | list)]
    first, kept = [], []
    for new, group in zip(now, saved, strict=False):
        first.append(dict(new))
        for key in new.keys() & group.keys():
            ours, theirs = _plain(new[key]), _plain(group[key])
            if key == "lr":
                ours, theirs = _base_rate(new), _base_rate(group)
            if any(same(ours, value) for value in asked):
                first[-1][key] = theirs
            elif key != "initial_lr" and not same(ours, theirs):
                kept.append(f"{key}={theirs}")
    if kept:
        notice(f"{name} keeps its imported {listed(sorted(set(kept)))}")
    return first


def can_replay(scheduler: LRScheduler) -> bool:
    """Whether its rate depends on the number of steps alone, and not on a metric."""
    parameters = inspect.signature(scheduler.step).parameters.values()
    return all(
        p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters
    )


def is_schedule(value: Any) -> bool:
    """Whether it sets an optimizer's rate, be it one of torch's schedulers or not."""
    owner = parts.attributes(value).get("optimizer")
    has_step = isinstance(value, LRScheduler) or hasattr(type(value), "step_update")
    return has_step and isinstance(owner, torch.optim.Optimizer)


def inner_schedulers(scheduler: Any) -> list[Any]:
    held = [*vars(scheduler).values(), *getattr(scheduler, "_schedulers", ())]
    return [each for each in held if isinstance(each, LRScheduler)]


def has_new_function(scheduler: Any, saved: Mapping[str, Any]) -> bool:
    """Whether a LambdaLR's function, which may read any hyperparameter, now gives other rates."""
    inner = zip(getattr(scheduler, "_schedulers", ()), saved.get("_schedulers", ()), strict=False)
    if any(has_new_function(*pair) for pair in inner):
        return True
    steps = saved.get("last_epoch", -1)
    if not hasattr(scheduler, "lr_lambdas") or steps < 0:
        return False
    for index, function in enumerate(scheduler.lr_lambdas):
        function = copy.copy(function)  # If it counts its calls, ours must not add to them.
        if isinstance(scheduler, MultiplicativeLR):
            factor = math.prod(function(step) for step in range(1, steps + 1))
        else:
            factor = function(steps)
        rate, stored = float(saved["base_lrs"][index] * factor), float(saved["_last_lr"][index])
        if not math.isclose(rate, stored, rel_tol=1e-6):
            return True
    return False


def _rates_at(scheduler: Any, method: str, count: int) -> list[float] | None:
    groups = scheduler.optimizer.param_groups
    before = [copy.copy(group["lr"]) for group in groups]
    for group in groups:
        optimizers.set_setting(group, "lr", -1.0)
    # It counts either steps or epochs, and its method for the other does nothing.
    with suppress(TypeError, ValueError, ArithmeticError, AttributeError):
        getattr(scheduler, method)(count)
    rates = [float(group["lr"]) for group in groups]
    for group, rate in zip(groups, before, strict=True):
        optimizers.set_setting(group, "lr", rate)
    return rates if min(rates) >= 0 else None


def stretched_rates(
    scheduler: Any, old: Any, new: Any, rates: list[float], step: int, epoch: int
) -> list[float] | None:
    """Find the step at which the `old` state gave `rates`, and return what `new` gives there.

    This is for schedulers like timm's, which are told the step or epoch and do not store it.
    """
    scheduler.load_state_dict(copy.deepcopy(old))
    for method, count in (("step", epoch), ("step_update", step)):
        if _rates_at(scheduler, method, count) is None:
            continue
        for guess in itertools.chain((count, count - 1, count + 1), range(count - 2, -1, -1)):
            found = _rates_at(scheduler, method, max(guess, 0)) or []
            if len(found) == len(rates) and all(map(_is_close, found, rates)):
                scheduler.load_state_dict(copy.deepcopy(new))
                return _rates_at(scheduler, method, max(guess, 0))
    return None


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-12)


def _steps_taken(state: Mapping[str, Any]) -> int:
    return (
        int(state["last_epoch"]) if "last_epoch" in state else _steps_taken(state["_schedulers"][0])
    )


def replay(name: str, scheduler: LRScheduler, saved: Mapping[str, Any]) -> None:
    """Step a new scheduler to where the saved one was, as if it had been set so from the start."""
    steps = _steps_taken(saved)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About stepping before the optimizer has.
        for _ in range(steps):
            scheduler.step()
    rates = listed(number(float(group["lr"])) for group in scheduler.optimizer.param_groups)
    notice(f"{name} is recomputed with the new settings: after {steps} steps, lr is {rates}")


def adopt(
    name: str,
    first: Leaves,
    now: Leaves,
    saved: Any,
    changes: Sequence[Change] | None,
    is_quiet: bool,
) -> Any:
    """Put changed settings into `saved` and return it. Returns None if there were none to put in.

    A value that training has changed keeps its stored value, with a warning. With `changes`, a
    value is a setting only if it changed as one of those hyperparameters did. A vocabulary or a
    random projection may come out differently too, but the weights depend on the old one.
    """
    changed = [path for path in now if path in first and not same(first[path], now[path])]
    stored = dict(_leaves(saved)) if changed else {}
    kept, adopted = [], None
    for path in changed:
        old, new = first[path], now[path]
        asked = changes is None or any(same(c.old, old) and same(c.new, new) for c in changes)
        if asked and not isinstance(new, bytes) and path in stored and same(stored[path], old):
            saved = adopted = _with_leaf(saved, path, new)
            notice(f"{dotted((name, *path))}: {old} -> {new}")
        else:
            kept.append(dotted((name, *path)))
    if kept and not is_quiet:
        warn(
            f"The code now gives other starting values to {listed(kept)}. That has no effect on "
            "this run, which continues with the values in its checkpoint."
        )
    return adopted


def _with_leaf(holder: Any, path: tuple[Any, ...], value: Any) -> Any:
    if not path:
        return value
    key, rest = path[0], path[1:]
    if isinstance(holder, tuple):
        items = _with_leaf(list(holder), path, value)
        return rebuilding.tuple_like(holder, items)
    if isinstance(holder, Instance):
        _with_leaf(holder.fields if key in holder.fields else holder.content, path, value)
    elif isinstance(holder, Derived) and key in holder.attributes:
        _with_leaf(holder.attributes, path, value)
    elif isinstance(holder, Derived):
        holder.data = _with_leaf(holder.data, path, value)
    elif isinstance(holder, dict | list):
        holder[key] = _with_leaf(holder[key], rest, value)
    else:
        object.__setattr__(holder, key, _with_leaf(getattr(holder, key), rest, value))
    return holder
