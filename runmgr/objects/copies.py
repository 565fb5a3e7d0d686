"""A parallel model that training has made, as `best = copy.deepcopy(model)` does.

A checkpoint holds what it wraps. But the devices are this machine's, and DDP's constructor waits
for all ranks. So a resume copies one of the program's own that is like it, and fills that.
"""

import copy
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import xxhash
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from runmgr.errors import Misfit
from runmgr.objects import names, parts

LIKENESS = "(likeness)"  # Among the fields of a stored wrapper.
_OPTIONS = (
    *("dim", "broadcast_buffers", "forward_sync_buffers", "find_unused_parameters", "static_graph"),
    *("gradient_as_bucket_view", "bucket_bytes_cap", "mixed_precision"),
)


def is_copied(kind: type) -> bool:
    return issubclass(kind, DataParallel | DistributedDataParallel)


def likeness(wrapper: nn.Module) -> str:
    options = [vars(wrapper).get(name) for name in _OPTIONS]
    facts = [options, [*map(type, wrapper.children())], [[*e.shape] for e in _bound(wrapper)]]
    return xxhash.xxh3_64_hexdigest(ascii(_described(facts)).encode())


def _described(value: Any) -> Any:
    if type(value) in (dict, list, tuple):
        return list(map(_described, value.items() if type(value) is dict else value))
    return value if parts.is_constant(value) else names.description(value)


def _bound(wrapper: nn.Module) -> list[nn.Parameter]:
    """What its reducer would go on using if that were replaced."""
    return [*wrapper.parameters()] if isinstance(wrapper, DistributedDataParallel) else []


def made(kind: type[nn.Module], wanted: str, path: str) -> nn.Module:
    for original in [each for each in gc.get_objects() if type(each) is kind]:
        with suppress(Exception):  # It may hold anything that cannot be copied.
            if likeness(original) == wanted:
                return copy.deepcopy(original)
    raise Misfit(
        f"{path} is a {kind.__name__}, and the program has none like it that could be copied. "
        "Build one before the loop."
    )


@contextmanager
def filled_in_place(wrapper: nn.Module, path: str) -> Iterator[None]:
    before = _bound(wrapper)
    yield
    if [*map(id, before)] != [*map(id, _bound(wrapper))]:
        raise Misfit(
            f"{path} is a {type(wrapper).__name__} around weights that are also held elsewhere. "
            "Build it before the loop."
        )
