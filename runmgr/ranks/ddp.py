"""Giving DDP the gradient buckets that it had at the checkpoint.

DDP regroups its buckets once in each process, in the order in which the first gradients arrive.
Where a gradient lies decides how three or more ranks sum it, and how a hook compresses it. So a
checkpoint has that order, and a resume lets gradients of zeros arrive in it before it trains.
"""

import gc
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

DOUBT = (
    "DDP regroups its gradients after a resume's first step, so results may now round differently. "
    "With find_unused_parameters=True and no static_graph, it does not"
)
Order = list[int]  # Of the parameters that it reduces, by their positions in the module.


@dataclass
class _Watched:
    wrapper: weakref.ref[DistributedDataParallel]
    first: Order  # As it was met.
    order: Order | None = None  # Once it has regrouped.


class Buckets:
    """A wrapper is known by the name of a tracked module, and its place in that."""

    def __init__(self, ranks: int, stored: Mapping[str, Order] | None) -> None:
        """`stored` is None for a checkpoint whose run has put the last parameter first."""
        self.are_unknown = False  # Whether one regroups in a way that cannot be repeated.
        self._ranks = ranks
        self._stored = stored
        self._seen = weakref.WeakValueDictionary[int, nn.Module]()
        self._watched: dict[str, _Watched] = {}

    def meet(self, tracked: Mapping[str, nn.Module]) -> None:
        """All ranks call this. In a resume, it regroups those that it has not met before."""
        new = {k: v for k, v in tracked.items() if self._ranks > 1 and id(v) not in self._seen}
        if not new:
            return
        self._seen |= {id(each): each for each in new.values()}
        # The user may have tracked the bare module, so its wrapper has to be searched for.
        found = (e for e in gc.get_objects() if issubclass(type(e), DistributedDataParallel))
        wrappers = {id(each.module): each for each in found}
        for name, module in new.items():
            for place, part in module.named_modules():
                if (wrapper := wrappers.pop(id(part), None)) is not None:
                    self._watch(f"{name}/{place}", wrapper)

    def _watch(self, key: str, wrapper: DistributedDataParallel) -> None:
        if wrapper.find_unused_parameters and not wrapper.static_graph:
            return
        if wrapper.static_graph or any(wrapper._build_params_for_reducer()[1]):  # Sparse ones.
            self.are_unknown |= self._ranks > 2
            return
        watched = self._watched[key] = _Watched(weakref.ref(wrapper), first := _order(wrapper))
        older = sorted(first, reverse=True) if self._ranks > 2 else []
        wanted = older if self._stored is None else self._stored.get(key, [])
        if wanted and sorted(wanted) == sorted(first):
            watched.order = list(wanted)
            if not _regroup_if_due(wrapper):
                _let_zeros_arrive(wrapper, wanted)

    def end_replay(self) -> None:
        self._stored = {}

    def note(self) -> None:
        """All ranks call this, before a save."""
        for each in self._watched.values():
            if each.order is None and (wrapper := each.wrapper()) is not None:
                with suppress(RuntimeError):  # An exception has cut a backward pass short.
                    if self._ranks > 2 or wrapper._comm_hooks:
                        # Lightning may regroup them without telling the wrapper.
                        is_done, now = _regroup_if_due(wrapper), _order(wrapper)
                        each.order = now if is_done or now != each.first else None

    def to_record(self) -> dict[str, Order]:
        return {key: each.order for key, each in self._watched.items() if each.order}


def _parameters(wrapper: DistributedDataParallel) -> list[nn.Parameter]:
    buckets = wrapper.reducer._get_zeros_like_grad_buckets()
    return [each for bucket in buckets for each in bucket.parameters()]


def _order(wrapper: DistributedDataParallel) -> Order:
    positions = {id(each): at for at, each in enumerate(wrapper.module.parameters())}
    return [positions.get(id(each), -1) for each in _parameters(wrapper)]


def _regroup_if_due(wrapper: DistributedDataParallel) -> bool:
    """As its next forward pass would. Returns whether it has regrouped by now."""
    if torch.distributed.is_initialized() and wrapper.reducer._rebuild_buckets():
        wrapper._has_rebuilt_buckets = True
    return wrapper._has_rebuilt_buckets


def _let_zeros_arrive(wrapper: DistributedDataParallel, order: Order) -> None:
    """It calls the reducer itself, so that none of the user's hooks on a parameter runs."""
    reducer, numbers = wrapper.reducer, {at: n for n, at in enumerate(sorted(order))}
    grads = [(each, each.grad) for each in _parameters(wrapper)]

    def arrive(_: Any) -> None:
        for at in order:
            reducer._autograd_hook(numbers[at])

    for parameter, _ in grads:
        parameter.grad = None
    with torch.enable_grad():
        reducer.prepare_for_forward()
        reducer.prepare_for_backward([])
        (start := torch.zeros((), device="cpu", requires_grad=True)).register_hook(arrive)
        start.backward()
    _regroup_if_due(wrapper)
    for parameter, grad in grads:
        parameter.grad = grad
