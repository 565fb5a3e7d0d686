"""Optimizers, loaded so that their state is exactly what an unbroken run would hold."""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from runmgr import compat, patching
from runmgr.objects import instances, parts, rebuilding
from runmgr.objects.memory import address_of
from runmgr.objects.packing import LARGE
from runmgr.objects.parts import SCALARS
from runmgr.objects.records import children
from runmgr.tensors import bulk, cuda_graphs, sharded
from runmgr.tracked import own_code
from runmgr.tracked.in_place import InPlace

_NOT_SETTINGS = ("params", "param_names")
_chain = itertools.chain.from_iterable
_hook_keys = itertools.count(-1, -1)


def is_torchs_own(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def can_copy_late(optimizer: Optimizer) -> bool:
    """Whether only `step` changes its state, so that our hook on `step` can wait for the copy.

    A subclass or another hook may change it at any time. A graph replays a step without hooks.
    """
    return (
        is_torchs_own(optimizer)
        and not own_code.saves(optimizer)
        and not any(group.get("capturable") for group in optimizer.param_groups)
    )


def has_hooks(optimizer: Optimizer) -> bool:
    """Wrappers often inherit from Optimizer without calling its constructor."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def hook(register: Callable[..., Any], function: Callable[..., Any], **options: Any) -> Any:
    """Ours take no running number, so the user's have the same keys in every attempt."""
    with patching.replaced(RemovableHandle, "next_id", next(_hook_keys)):
        return register(function, **options)


def settings(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {key: copy.deepcopy(value) for key, value in group.items() if key not in _NOT_SETTINGS}
        for group in groups
    ]


def set_setting(group: dict[str, Any], key: str, value: Any) -> None:
    # A compiled or captured step holds on to the very tensors that are there.
    live = group.get(key)
    is_number = isinstance(value, float) or (isinstance(value, torch.Tensor) and value.numel() == 1)
    if isinstance(live, torch.Tensor) and is_number:
        live.fill_(float(value))
    else:
        value = copy.deepcopy(value)
        group[key] = InPlace(value).put(live, value)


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
        # A fused step leaves version counters as they are, so only a hook can tell us of it.
        self.has_stepped = not has_hooks(optimizer)
        self._held = self._values()  # So that no other value can be given one of their ids.
        self._seen = self._look()

    def _values(self) -> list[Any]:
        states = getattr(self.optimizer, "state", {}).values()
        return [value for state in states if isinstance(state, dict) for value in state.values()]

    def _look(self) -> list[Any]:
        # State is given its parameter's type and device as it is loaded.
        kinds = [
            (id(p), p.dtype, p.device) for g in self.optimizer.param_groups for p in g["params"]
        ]
        return [*kinds, *((id(v), getattr(v, "_version", None)) for v in self._values())]

    def has_changed(self) -> bool:
        return self.has_stepped or self._look() != self._seen


def sizes(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def parameters(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def regroup(optimizer: Optimizer, wanted: list[Any], groups: list[dict[str, Any]]) -> None:
    start = 0
    for group, size in zip(optimizer.param_groups, sizes(groups), strict=True):
        group["params"][:] = wanted[start : start + size]
        start += size


def lacks_groups(optimizer: Optimizer, saved: Any) -> bool:
    """Whether the code has yet to call `add_param_group`, as it had before the checkpoint."""
    if not is_standard(optimizer, saved):
        return False
    live, stored = sizes(optimizer.param_groups), sizes(saved["param_groups"])
    return len(live) < len(stored) and stored[: len(live)] == live


def misfit(optimizer: Optimizer, saved: Any) -> str | None:
    if is_torchs_own(optimizer) and is_standard(optimizer, saved):
        live, stored = sizes(optimizer.param_groups), sizes(saved["param_groups"])
        if live != stored:
            return (
                f"its groups have {live} parameters here, and {stored} there. Build it over the "
                "same parameters."
            )
    return None


class _Bare(Optimizer):
    """Another optimizer's state and groups, which torch's code alone saves and loads."""

    def __init__(self, optimizer: Optimizer) -> None:
        own = {"state": optimizer.state, "param_groups": optimizer.param_groups}
        self.__setstate__(own | {"defaults": {}})


def gives_itself(optimizer: Optimizer) -> bool:
    """Whether its own `state_dict` has the very values that torch's would have."""
    given = optimizer.state_dict()
    with suppress(AttributeError, KeyError):
        plain = _Bare(optimizer).state_dict()
        if is_standard(optimizer, given) and given["state"].keys() == plain["state"].keys():
            pairs = [(given["state"][key], each) for key, each in plain["state"].items()]
            pairs += zip(given["param_groups"], plain["param_groups"], strict=False)
            return all(a is b or _is_copy(a, b) for a, b in pairs)
    return False


def _is_copy(given: Any, plain: Any) -> bool:
    if not (isinstance(given, dict) and isinstance(plain, dict) and given.keys() == plain.keys()):
        return False
    return all(given[key] is each for key, each in plain.items() if key != "params")


def is_tree(optimizer: Optimizer) -> bool:
    """Whether a copy of its state and settings is as good: nothing in them has an identity."""
    held, state = parameters(optimizer), getattr(optimizer, "state", {})
    own = set(map(id, held))
    keys = [key for key in state if id(key) not in own]
    level = [v for group in optimizer.param_groups for k, v in group.items() if k != "params"]
    level += state.values()
    things: list[Any] = []
    tensors: list[Any] = []
    while level:
        groups, level = bulk.grouped(level, type), []
        for kind, _, alike in groups:
            if issubclass(kind, torch.Tensor):
                tensors += alike
            elif kind in (dict, list, deque):
                things += alike
                keys += _chain(alike) if kind is dict else ()
                level += _chain(map(dict.values, alike) if kind is dict else alike)
            elif issubclass(kind, tuple):
                level += _chain(alike)
            elif parts.shape_of(kind).role is not parts.Treatment.CONSTANT:
                return False
        if len(set(map(id, things))) < len(things):
            return False
    if not all(type(key) is str or (type(key) is int and key < LARGE) for key in set(keys)):
        return False
    if is_torchs_own(optimizer):
        return own.isdisjoint(map(id, tensors))
    others = [*held, *(p.grad for p in held if p.is_leaf and p.grad is not None)]
    is_apart = set(map(address_of, others)).isdisjoint(map(address_of, tensors))
    return is_apart and all(each._base is None for each in tensors)


class _Sealed:
    """A value that torch's `load_state_dict` would cast, or take apart and put together wrongly."""

    def __init__(self, value: Any) -> None:
        self.value = value


@torch.inference_mode(False)
def load(
    optimizer: Optimizer,
    saved: Any,
    owners: list[Any],
    dtypes: list[str],
    on_host: list[str],
    revive: Callable[[Any, Any], Any],
    foreign: Callable[[], Iterable[torch.Tensor]],
    is_plain: bool,
) -> None:
    """Copy `saved` into the optimizer's tensors. Where it has none, it takes over those of `saved`.

    `owners` are its parameters in the stored order, and `dtypes` what those had at the save.
    `revive` completes stored plain objects, given what lies in their place.
    `foreign` gives the tensors of other tracked objects, with which its state may share memory.
    `is_plain`: no code of its class runs. Even Adam's turns a subclass's count into a tensor.
    """

    def protected() -> Iterator[torch.Tensor]:
        yield from foreign()
        for parameter in parameters(optimizer):
            has_grad = parameter.is_leaf and parameter.grad is not None
            yield from (parameter, parameter.grad) if has_grad else (parameter,)

    place = InPlace(saved, protected)

    def complete(live: Any, value: Any) -> Any:
        return place.put(live, revive(live, value))

    if not is_standard(optimizer, saved) or sizes(optimizer.param_groups) != sizes(
        saved["param_groups"]
    ):
        optimizer.load_state_dict(complete(optimizer.state_dict(), saved))
        return
    held = parameters(optimizer)
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    by_key, key_here = (
        dict(zip(keys, owners, strict=True)),
        dict(zip(map(id, held), keys, strict=True)),
    )
    is_reordered = any(a is not b for a, b in zip(held, owners, strict=True))
    states = {
        key: _fitted(values, by_key.get(key), optimizer, complete, place)
        for key, values in saved["state"].items()
    }
    seals = is_plain or not own_code.loads(optimizer)
    loader = _Bare(optimizer) if is_plain else optimizer
    given = {
        key_here[id(by_key[key])] if is_reordered and key in by_key else key: (
            _sealed(values) if seals and key in by_key else values
        )
        for key, values in states.items()
    }

    groups, old_groups = [], [dict(group) for group in optimizer.param_groups]
    for group, live in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        numbers = group["params"]
        span = range(numbers[0], numbers[-1] + 1) if numbers else range(0)
        # torch searches this list for every tensor that it loads; a range answers at once.
        quick = is_torchs_own(optimizer) and len(span) == len(numbers) and list(span) == numbers
        left_out = _NOT_SETTINGS if is_reordered else ("params",)
        group = revive(live, {key: value for key, value in group.items() if key not in left_out})
        groups.append(live | group | {"params": span if quick else numbers})
    rest = {key: value for key, value in saved.items() if key not in ("state", "param_groups")}
    rest = complete(optimizer.state_dict(), rest) if rest else rest
    # Its own loader may make copies of what it is given, which a captured graph would not use.
    is_captured = not seals and optimizer.state and cuda_graphs.exist()
    captured = {p: copy.copy(state) for p, state in optimizer.state.items()} if is_captured else {}
    with compat.casting_optimizer_state(), _keeping_containers(loader):
        loader.load_state_dict(rest | {"state": given, "param_groups": groups})

    for group, old in zip(optimizer.param_groups, old_groups, strict=True):
        for key in group.keys() & old.keys() - {"lr", *_NOT_SETTINGS}:
            group[key] = place.put(old[key], group[key])
        if isinstance(rate := old.get("lr"), torch.Tensor):
            group["lr"] = rate.fill_(float(group["lr"]))
    stored_dtypes = dict(zip(keys, dtypes, strict=False))
    for key, values in states.items():
        if (owner := by_key.get(key)) is not None and isinstance(values, dict):
            # Where the parameter has been converted since, its state follows, as in torch.
            keeps_dtype = stored_dtypes.get(key) == str(owner.dtype)
            _undo_casts(optimizer, owner, values, on_host, keeps_dtype)
    back = InPlace(None, protected)
    for parameter, state in captured.items():
        back.put(state, optimizer.state.get(parameter))


@contextmanager
def _keeping_containers(optimizer: Optimizer) -> Iterator[None]:
    """torch loads into new groups, but a wrapper or a variable may hold those that are there."""
    if not hasattr(optimizer, "_optimizer_load_state_dict_post_hooks"):
        yield
        return
    state: Any = optimizer.state
    groups = optimizer.param_groups

    def take_back(loaded: Any) -> None:
        """A wrapper may have passed this hook on to the optimizer inside it."""
        for old, new in zip([state, *groups], [loaded.state, *loaded.param_groups], strict=False):
            if old is not new:
                old.clear()
                old.update(new)
        vars(loaded).update(state=state, param_groups=groups)

    with hook(optimizer.register_load_state_dict_post_hook, take_back, prepend=True):
        yield


def _fitted(
    values: Any,
    parameter: Any,
    optimizer: Optimizer,
    complete: Callable[[Any, Any], Any],
    place: InPlace,
) -> Any:
    live = optimizer.state.get(parameter)
    if not isinstance(values, dict):
        return complete(None, values)
    fitted = {}
    for key, value in values.items():
        old = live.get(key) if isinstance(live, dict) else None
        if not isinstance(value, torch.Tensor | sharded.Shards):
            fitted[key] = complete(old, value)
        # A counter has a scalar parameter's shape, but is never sharded.
        elif (shard := value if key == "step" else sharded.fit(value, parameter)) is value:
            fitted[key] = place.put(old, value)
        else:  # Not `put`, which would keep every new shard alive until the end.
            fitted[key] = old if place.take(old, shard) else shard
    return fitted


def _sealed(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return {
        key: value if type(value) in SCALARS or isinstance(value, torch.Tensor) else _Sealed(value)
        for key, value in values.items()
    }


def _undo_casts(
    optimizer: Optimizer, owner: Any, saved: dict[Any, Any], on_host: list[str], keeps_dtype: bool
) -> None:
    """torch gives all state its parameter's type and device, counters and text included."""
    live = optimizer.state.get(owner, {})
    for key, value in saved.items():
        loaded = live.get(key)
        if loaded is value or key not in live:
            continue
        if isinstance(value, torch.Tensor):
            if isinstance(loaded, torch.Tensor) and key != "step":
                follows = is_torchs_own(optimizer) and value.shape == owner.shape
                is_cast = loaded.dtype != value.dtype
                if (keeps_dtype or not follows) and (is_cast or key in on_host):
                    live[key] = value.to("cpu" if key in on_host else loaded.device)
        elif isinstance(loaded, _Sealed) or type(loaded) is type(value):
            dtype = owner.dtype if is_torchs_own(optimizer) and not keeps_dtype else None
            live[key] = _moved(value, owner.device, dtype, set())


def _moved(value: Any, device: torch.device, dtype: torch.dtype | None, seen: set[int]) -> Any:
    if isinstance(value, torch.Tensor):
        is_cast = dtype is not None and dtype.is_floating_point and value.is_floating_point()
        return value.to(device, dtype if is_cast else None)
    if isinstance(value, tuple) and not isinstance(value, torch.Size):
        return rebuilding.tuple_like(value, [_moved(item, device, dtype, seen) for item in value])
    if id(value) not in seen and not isinstance(value, torch.nn.Module | Optimizer):
        seen.add(id(value))
        for key, item in list(children(value)):
            if (moved := _moved(item, device, dtype, seen)) is item:
                continue
            if parts.content_type(type(value)):
                value[key] = moved
            else:
                instances.set_attribute(value, key, moved)
    return value
