"""Making what a checkpoint describes, with no import and none of the user's constructors."""

import itertools
import random
import sys
from collections import defaultdict, deque
from typing import Any

import numpy as np
import torch

from runmgr.errors import CheckpointError
from runmgr.state import plain, rng
from runmgr.state.records import Generator, Instance

_SET_SLOT_BYTES = 16
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class Misfit(CheckpointError):
    """The state cannot be loaded now, but code that has yet to run may change that."""


def blank(kind: Any, saved: Instance, path: str) -> Any:
    """An instance that has no attributes yet."""
    name = saved.class_name
    if kind is None:
        raise Misfit(
            f"{path} is a {name}, a class that the program has not defined by now. Define or "
            "import it before the loop."
        )
    if not plain.is_plain(kind) or hasattr(kind, "__del__"):
        raise Misfit(
            f"{path} is a {name}, which only its constructor can make. Build one in that "
            "place before the loop."
        )
    base = plain.content_type(kind)
    instance = (base or _builtin_base(kind)).__new__(kind)
    if base is deque:
        deque.__init__(instance, (), saved.content.maxlen)
    elif base is defaultdict:
        instance.default_factory = saved.content.default_factory
    if saved.is_own_dict:
        object.__setattr__(instance, "__dict__", instance)
    return instance


def blanks_like(first: Any, count: int) -> list[Any]:
    """As many as this of what `blank` has made, for a class that extends no container."""
    return list(map(_builtin_base(type(first)).__new__, itertools.repeat(type(first), count)))


def _builtin_base(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base.__module__ in ("builtins", "types"))


def users_code(name: str) -> Any:
    """A function or class by its name, if it is the user's own or one of torch's operations.

    Other libraries are excluded, or a checkpoint could name something like `os.system`.
    """
    module = name.partition(":")[0]
    if module == "torch":
        operation = name.rpartition(".")[2]  # Such as `torch.tanh`.
        is_operation = operation.isalpha() and hasattr(torch.Tensor, operation)
        return vars(torch).get(operation) if is_operation else None
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_users = module == "__main__" or (
        module.partition(".")[0] not in (*sys.stdlib_module_names, "runmgr")
        and "-packages" not in file
    )
    is_layer = module.startswith(("torch.nn.functional", "torch.nn.modules.", "torch._C._nn"))
    found = plain.by_name(name) if is_users or is_layer else None
    is_that = plain.is_named_code(found) and plain.class_name(found) == name
    return found if is_that else None


def generator(target: Any, saved: Generator) -> Any:
    if target is None:
        library, _, device = saved.family.partition(" ")
        if library == "torch":
            target = torch.Generator(device)
        elif library == "python":
            target = random.Random(0)
        elif (algorithm := saved.state["bit_generator"]) in _BIT_GENERATORS:
            kind: Any = np.random.Generator if library == "numpy" else np.random.RandomState
            target = kind(getattr(np.random, algorithm)(0))
        else:
            raise Misfit(f"NumPy has no generator {algorithm}. Build it before the loop.")
    rng.set_generator_state(target, saved.state)
    return target


def fill_in_order(live: set[Any], items: list[Any], size: int) -> None:
    """Fill a set so that it iterates as it did. That depends on its history, so we try several."""
    for item in live - set(items):
        live.discard(item)
    live.update(items)
    if list(live) == items and set.__sizeof__(live) == size:
        return
    live.clear()
    slots = min((size - set.__sizeof__(live)) // _SET_SLOT_BYTES, 1 << 24)
    live.update(items)
    if set.__sizeof__(live) < size:
        # It was larger once. Grow its table with numbers that fall into unused slots.
        live.clear()
        homes, fillers = {hash(item) % max(slots, 1) for item in items}, []
        for number in (slot for slot in range(slots) if slot not in homes):
            if set.__sizeof__(live) >= size:
                break
            live.add(number)
            fillers.append(number)
        for number in fillers:
            live.discard(number)
        live.update(items)
