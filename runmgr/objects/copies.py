"""A wrapped model that training has made, as `best = copy.deepcopy(model)` does.

A checkpoint holds what it wraps, but nothing that could start a compiler or a reducer. So a resume
copies one of the program's own that has the same options, and fills that.
"""

import copy
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import xxhash
from torch import jit, nn

from runmgr.errors import Misfit
from runmgr.objects import names, parts, services

LIKENESS = "(likeness)"  # Among the fields of a stored wrapper.
_OPTIONS = (
    *("dim", "broadcast_buffers", "forward_sync_buffers", "find_unused_parameters", "static_graph"),
    *("gradient_as_bucket_view", "bucket_bytes_cap", "mixed_precision", "_comm_hooks"),
)


def is_copied(kind: type) -> bool:
    is_scripted = issubclass(kind, jit.ScriptModule)  # Its code is no option.
    return issubclass(kind, nn.Module) and services.is_wrapper(kind) and not is_scripted


def likeness(wrapper: nn.Module) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(list(_facts(wrapper))).encode())


def _facts(wrapper: nn.Module) -> Iterator[Any]:
    own = vars(wrapper)
    yield _described([own.get(name) for name in _OPTIONS])
    for each in _bound(wrapper):
        yield likeness(each) if is_copied(type(each)) else names.class_name(type(each))
        yield [*each.shape] if type(each) is nn.Parameter else None
    # A compiler is a chain of wrappers. The last has what `torch.compile` was given.
    link, options = getattr(own.get("dynamo_ctx"), "callback", None), dict[str, Any]()
    while link:
        yield names.description(link)
        options = parts.own_dict(link)
        link = options.get("_torchdynamo_orig_backend", options.get("_torchdynamo_orig_callable"))
    yield _described(options)


def _described(value: Any) -> Any:
    if type(value) in (dict, list, tuple):
        return list(map(_described, value.items() if type(value) is dict else value))
    return value if parts.is_constant(value) else names.description(value)


def _bound(wrapper: Any) -> list[Any]:
    """What it has taken hold of as it was built, and would go on using if that were replaced."""
    if isinstance(wrapper, nn.parallel.DistributedDataParallel):
        return [*wrapper.children(), *wrapper.parameters()]
    return [*wrapper.children()]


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
    is_free = type(wrapper) is nn.DataParallel  # It looks at its module in each call.
    if not is_free and [*map(id, before)] != [*map(id, _bound(wrapper))]:
        raise Misfit(
            f"{path} is a {type(wrapper).__name__} around a model that is also held elsewhere. "
            "Build it before the loop."
        )
