"""The objects that data is made of, and what iterating changes in them. No user code is run."""

import dis
import functools
import gc
import io
import itertools
import math
import sys
import types
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from queue import Queue
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from runmgr.objects import frames, rng
from runmgr.objects.authors import is_users
from runmgr.objects.iterators import is_iterator
from runmgr.objects.parts import globals_named_by, is_plain
from runmgr.usercode import is_users_file

_MOST_PARTS = 200
MOST_ITEMS = 32  # Looked at in each container.
_ARRAYS = torch.Tensor, np.ndarray
_VALUES = (int, float, str, bytes, type(None), range, *_ARRAYS, np.generic)
_NO_PARTS = (*_VALUES, type, types.ModuleType, types.CodeType, torch.nn.Module, Optimizer)


def attributes(value: Any) -> dict[str, Any]:
    with suppress(Exception):
        if type(found := object.__getattribute__(value, "__dict__")) is dict:
            return found
    return {}


def _held_by(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind in (list, tuple):
        return value[:MOST_ITEMS]
    if kind is dict:
        return list(itertools.islice(value.values(), MOST_ITEMS))
    if kind is types.FunctionType:
        return gc.get_referents(*value.__closure__ or ())
    if kind is types.BuiltinMethodType:
        return [value.__self__]
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    if kind.__module__.startswith("runmgr.") or issubclass(kind, rng.GENERATOR_TYPES):
        return ()
    if kind.__module__.startswith(("torch.", "torchdata.")) and is_iterator(value):
        return [attributes(value).get("_dataset")]  # A loader's iterator; the rest is plumbing.
    if issubclass(kind, Queue):  # Rewinding its content behind a thread's back makes that hang.
        return [value.mutex]
    if kind is itertools.cycle:  # Its list makes sense only with its place, which nobody rewinds.
        return [each for each in gc.get_referents(value) if type(each) is not list]
    if kind in (types.MethodType, types.CellType) or (is_iterator(value) and not attributes(value)):
        return gc.get_referents(value)[:MOST_ITEMS]  # Only the collector sees into a zip.
    return list(itertools.islice(attributes(value).values(), 2 * MOST_ITEMS))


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


def called_on(value: Any) -> list[Any]:
    """What a function of the user's finds by name, or what the user's object has from its class."""
    if type(value) is not types.FunctionType:
        members = (e for kind in type(value).__mro__ if is_users(kind) for e in vars(kind).items())
        return [_function_of(each) for name, each in members if name != "__init__"]
    if not is_users(value):
        return []
    code, found = value.__code__, list(globals_named_by(value).values())
    names = [name for each in (code, *frames.nested(code)) for name in each.co_names]
    owners = (each for each in found if issubclass(type(each), type | types.ModuleType))
    spaces = [vars(each) for each in owners if is_users(each)]
    return found + [_function_of(each[name]) for each in spaces for name in names if name in each]


def _function_of(member: Any) -> Any:
    return member.__func__ if type(member) in (staticmethod, classmethod) else member


def with_globals(found: list[Any], without: Sequence[Any] = ()) -> list[Any]:
    """These parts, and after them all that their code finds in global variables."""
    new = found
    while new and len(found) < 2 * _MOST_PARTS:
        new = parts(*(e for part in new for e in called_on(part)), without=[*found, *without])
        found = found + new
    return found


def arrays(found: Sequence[Any]) -> list[Any]:
    """The further arrays and tensors that these parts hold, or find by name."""
    held = (each for part in found for each in (*_held_by(part), *called_on(part)))
    every = {id(each): each for each in held if type(each) in (np.ndarray, torch.Tensor)}
    known = set(map(id, found))
    return [each for key, each in every.items() if key not in known]


def size(found: Iterable[Any], without: Iterable[Any]) -> int:
    """In bytes: these parts, and the values that they hold."""
    values = {id(each): each for part in found for each in (part, *_held_by(part))}
    for each in without:
        values.pop(id(each), None)
    return sum(
        math.prod(e.shape) * e.itemsize if issubclass(type(e), _ARRAYS) else sys.getsizeof(e)
        for e in values.values()
    )


def named(values: Iterable[Any]) -> dict[str, Any]:
    """The values by class name and number, which are the same in the next attempt."""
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
    """The iterators in the roots, or read by them, whose position cannot be rewound."""
    found: dict[int, Any] = {}
    pending = deque(roots)
    for _ in range(_MOST_PARTS):
        if not pending:
            break
        if type(value := pending.popleft()) in (tuple, types.CellType):
            pending.extend(_held_by(value))
        elif is_iterator(value) and id(value) not in found and not is_rewound(value):
            # Files are assumed to be read by seeking, and persistent workers restart each pass.
            is_reset = issubclass(type(value), io.IOBase) or is_persistent(value)
            if not is_reset and not hasattr(type(value), "load_state_dict"):
                found[id(value)] = value
                pending.extend(_held_by(value))
    return list(found.values())


def is_own(iterator: Any) -> bool:
    return is_plain(type(iterator)) and is_users(type(iterator))


def is_rewound(iterator: Any) -> bool:
    """Whether its place is in its attributes, like that of any other stream of the user's."""
    has_state = hasattr(type(iterator), "load_state_dict")
    return is_own(iterator) and not (has_state or any(map(is_iterator, _held_by(iterator))))


def is_persistent(iterator: Any) -> bool:
    return bool(attributes(iterator).get("_persistent_workers"))


def code_of(function: types.FunctionType) -> types.CodeType:
    """The function's own code, beneath its decorators."""
    inner = vars(function).get("__wrapped__")
    return code_of(inner) if type(inner) is types.FunctionType else function.__code__


def outlives_the_loop(value: Any) -> bool:
    """Whether a variable of the user's holds it that is assigned only outside the running loop."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame and not is_users_file(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return False
    names = {name for name, held in frames.own_variables(frame).items() if held is value}
    steps = list(dis.get_instructions(frame.f_code)) if names else []
    # At an epoch's end the frame stands at the `for` itself, whose jump target gives the extent of
    # the loop.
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
