"""The objects that data is made of, and what iterating changes in them. No user code is run."""

import dis
import functools
import gc
import io
import itertools
import sys
import types
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from runmgr.state import rng
from runmgr.usercode import is_users_file

_MOST_PARTS = 200
_MOST_ITEMS = 32  # Of one container.
_VALUES = (int, float, str, bytes, type(None), range, torch.Tensor, np.ndarray, np.generic)
_NO_PARTS = (*_VALUES, type, types.ModuleType, types.CodeType, torch.nn.Module)


def attributes(value: Any) -> dict[str, Any]:
    with suppress(Exception):
        if type(found := object.__getattribute__(value, "__dict__")) is dict:
            return found
    return {}


def is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__")


def _held_by(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind in (list, tuple):
        return value[:_MOST_ITEMS]
    if kind is dict:
        return list(itertools.islice(value.values(), _MOST_ITEMS))
    if kind is types.FunctionType:
        return gc.get_referents(*value.__closure__ or ())
    if kind.__module__.startswith("runmgr.") or issubclass(kind, rng.GENERATOR_TYPES):
        return ()
    if kind.__module__.startswith(("torch.", "torchdata.")) and is_iterator(value):
        return [attributes(value).get("_dataset")]  # A loader's iterator; the rest is plumbing.
    if kind in (types.MethodType, types.CellType) or (is_iterator(value) and not attributes(value)):
        return gc.get_referents(value)[:_MOST_ITEMS]  # Only the collector sees into a zip.
    return list(itertools.islice(attributes(value).values(), 2 * _MOST_ITEMS))


def parts(*roots: Any, without: Iterable[Any] = ()) -> list[Any]:
    """The roots and what they hold, the nearest first."""
    seen, found, pending = set(map(id, without)), list[Any](), deque(roots)
    while pending and len(found) < _MOST_PARTS:
        value = pending.popleft()
        if id(value) not in seen and not issubclass(type(value), _NO_PARTS):
            seen.add(id(value))
            found.append(value)
            pending.extend(_held_by(value))
    return found


def named(values: Iterable[Any]) -> dict[str, Any]:
    """Under names that the same data has in the next attempt too."""
    counts, found = Counter[str](), {}
    for value in values:
        counts[kind := type(value).__name__] += 1
        found[f"{kind} {counts[kind]}"] = value
    return found


def sizes(found: Iterable[Any]) -> list[int]:
    """The whole numbers and the lengths in these parts, which may decide how long a pass is."""
    numbers = []
    for part in found:
        for value in (part, *_held_by(part)):
            if type(value) is int:
                numbers.append(value)
            elif type(value) in (list, tuple, dict, deque, range):
                numbers.append(len(value))
            elif type(value) in (torch.Tensor, np.ndarray):
                numbers += value.shape
    return numbers


def iterators(*roots: Any) -> list[Any]:
    """Those among the roots, and those that they read from, whose place nothing can restore."""
    found: dict[int, Any] = {}
    pending = deque(roots)
    for _ in range(_MOST_PARTS):
        if not pending:
            break
        if type(value := pending.popleft()) in (tuple, types.CellType):
            pending.extend(_held_by(value))
        elif is_iterator(value) and id(value) not in found:
            # A file is read from where it is told to; persistent workers start each pass anew.
            is_reset = issubclass(type(value), io.IOBase) or is_persistent(value)
            if not is_reset and not hasattr(type(value), "load_state_dict"):
                found[id(value)] = value
                pending.extend(_held_by(value))
    return list(found.values())


def is_persistent(iterator: Any) -> bool:
    return bool(attributes(iterator).get("_persistent_workers"))


def code_of(function: types.FunctionType) -> types.CodeType:
    """Beneath its decorators."""
    inner = vars(function).get("__wrapped__")
    return code_of(inner) if type(inner) is types.FunctionType else function.__code__


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    nested = [each for each in code.co_consts if type(each) is types.CodeType]
    return [*dis.get_instructions(code), *itertools.chain(*map(_instructions, nested))]


@functools.lru_cache(256)
def carried_attributes(kind: type) -> dict[str, bool]:
    """Those that the class's own code builds on from pass to pass, and never sets afresh.

    A count that is only kept, or a place that `__iter__` resets, decides nothing in the next pass.
    With each comes whether the code may shuffle it in place.
    """
    used, reset, shuffled = set[str](), set[str](), set[str]()
    for function in (each for base in kind.__mro__ for each in vars(base).values()):
        if type(function) is not types.FunctionType or function.__name__ == "__init__":
            continue
        if function.__name__ in ("state_dict", "load_state_dict", "__repr__"):
            continue
        steps = _instructions(code_of(function))
        read: list[str] = []
        for index, step in enumerate(steps):
            name = step.argval
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                if name in ("seed", "manual_seed") and steps[index - 1].opname == "LOAD_ATTR":
                    reset.add(steps[index - 1].argval)
                read.append(name)
            elif step.opname == "STORE_ATTR" and name not in read:
                reset.add(name)
            elif step.opname == "STORE_ATTR":
                if any(each.opname == "BINARY_OP" for each in steps[max(0, index - 3) : index]):
                    read.remove(name)  # This read only served the sum.
                else:
                    reset.add(name)
        used.update(read)
        if "shuffle" in read:
            shuffled.update(read)
    return {name: name in shuffled for name in used - reset}


def outlives_the_loop(value: Any) -> bool:
    """Whether a variable of the user's holds it that is assigned only outside the running loop."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame and not is_users_file(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return False
    names = {name for name, held in frame.f_locals.items() if held is value}
    steps = list(dis.get_instructions(frame.f_code)) if names else []
    # The checkpoint at an epoch's end is taken from the `for` itself, which knows where it ends.
    loops = [
        range(step.offset, step.argval)
        for step in steps
        if step.opname == "FOR_ITER" and step.offset <= frame.f_lasti < step.argval
    ]
    stores = [
        step.offset
        for step in steps
        if "STORE_" in step.opname
        and names & set(step.argval if type(step.argval) is tuple else [step.argval])
    ]
    return bool(loops) and not any(offset in loop for offset in stores for loop in loops)
