"""Giving DDP the same gradient buckets in every attempt.

DDP regroups its buckets after a process's first backward pass. With three ranks or more, where a
gradient lies in its bucket decides the order in which it is summed, so the first step after a
resume would round differently. One backward pass of zeros lets the regrouping happen beforehand.
"""

import gc
from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def settle_buckets(tracked: Iterable[nn.Module]) -> None:
    # The user may have tracked the bare module, so its wrapper has to be searched for.
    wrappers = {
        id(o.module): o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel)
    }
    for module in tracked:
        for part in module.modules():
            if wrapper := wrappers.pop(id(part), None):
                _settle(wrapper)


def _settle(wrapper: DistributedDataParallel) -> None:
    if wrapper._has_rebuilt_buckets or wrapper.find_unused_parameters or wrapper.static_graph:
        return
    parameters, expects_sparse = wrapper._build_params_for_reducer()
    if any(expects_sparse) or any(p._post_accumulate_grad_hooks for p in parameters):
        return
    grads = [None if p.grad is None else p.grad.clone() for p in parameters]
    reducer = wrapper.reducer
    reducer.prepare_for_forward()
    reducer.prepare_for_backward([])
    # Gradients arrive last parameter first, much as they do in a real pass.
    torch.stack([p.sum().real.float().cpu() for p in parameters]).sum().mul(0).backward()
    wrapper._has_rebuilt_buckets = reducer._rebuild_buckets()
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
