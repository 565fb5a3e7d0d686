"""The context managers whose `with` blocks a function is running in.

One may hold what it will put back as it ends, and yet be in no variable. It lies on the frame's
stack of values, which Python shows to nobody. So we read the frame's memory, once a trial has
shown where the stack begins.
"""

import contextlib
import ctypes
import dis
import functools
import gc
import itertools
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FrameType, GeneratorType, MethodType
from typing import Any

from torch.utils.hooks import RemovableHandle

from runmgr.usercode import is_users_file

PREFIX = "with "
_WORD = ctypes.sizeof(ctypes.c_size_t)
_TAG = 3  # From Python 3.14 on, the lowest bits of a word are no part of the address.
_HANDLER = ["PUSH_EXC_INFO", "WITH_EXCEPT_START"]


@functools.lru_cache(1024)
def _slots(code: CodeType, offset: int) -> list[int]:
    """Where the frame keeps the exit of each block around this offset, the outermost first."""
    steps = list(dis.get_instructions(code))
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    variables = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    found, seen = [], set()
    while (entry := next((e for e in entries if e.start <= offset < e.end), None)) not in seen:
        seen.add(entry)
        if entry:
            offset = entry.target  # A handler lies in the next block around its own.
            is_with = [each.opname for each in steps if each.offset >= offset][:2] == _HANDLER
            found += [variables + entry.depth - 1] * is_with
    return found[::-1]


def _word(frame: FrameType, index: int) -> int:
    start = ctypes.c_size_t.from_address(id(frame) + object.__basicsize__ + _WORD).value
    return ctypes.c_size_t.from_address(start + index * _WORD).value & ~_TAG


class _Trial(contextlib.nullcontext[None]):
    __exit__: Any = staticmethod(lambda *_: None)


@functools.cache
def _header() -> int | None:
    """The words of a frame before its first variable. None if it is not built as we know it."""
    with (trial := _Trial()):
        if sys.implementation.name != "cpython" or sys.version_info >= (3, 15):
            return None
        own = sys._getframe().f_code.co_varnames.index("trial")
        words = list(map(functools.partial(_word, sys._getframe()), range(24)))
        [slot] = _slots(sys._getframe().f_code, sys._getframe().f_lasti)
    header = words.index(id(trial)) - own if id(trial) in words else 0
    is_found = id(_Trial.__exit__) in words[header + slot - 1 : header + slot + 1]
    return header if header and is_found else None


def _is_in_finalizer() -> bool:
    """If so, an exception may be clearing a frame's stack, which then holds dead addresses."""
    error, seen = sys.exception(), set()
    while error and type(error) is not GeneratorExit and id(error) not in seen:
        seen.add(id(error))
        error = error.__context__
    running = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return type(error) is GeneratorExit or any(
        code.co_name == "__del__" or code.co_filename == weakref.__file__ for code in running
    )


def around(frame: FrameType) -> dict[str, Any]:
    """Of a function that is running."""
    header = None if _is_in_finalizer() else _header()
    slots = [header + each for each in _slots(frame.f_code, frame.f_lasti)] if header else []
    addresses = filter(None, (_word(frame, slot) for slot in slots))
    return _named(ctypes.cast(each, ctypes.py_object).value for each in addresses)


def inside(generator: GeneratorType, variables: Collection[int]) -> dict[str, Any]:
    """Of one that waits at a `yield`. It leaves out the objects with these ids."""
    if not ((frame := generator.gi_frame) and _slots(frame.f_code, frame.f_lasti)):
        return {}
    held = (each for each in gc.get_referents(generator) if id(each) not in variables)
    found = _named(e for e in held if type(e) is MethodType or hasattr(type(e), "__exit__"))
    return {name: each for name, each in found.items() if id(each) not in variables}


def _named(exits: Iterable[Any]) -> dict[str, Any]:
    """The user's own, and the handles of hooks, under names such as `with frozen`."""
    found, counts = {}, Counter[str]()
    for each in itertools.chain.from_iterable(map(_opened, exits)):
        is_generator = type(each) is GeneratorType
        function = getattr(type(each), "__exit__", None)
        code = each.gi_code if is_generator else getattr(function, "__code__", None)
        if type(each) is RemovableHandle or (code and is_users_file(code.co_filename)):
            name = (each if is_generator else type(each)).__name__
            found[f"{PREFIX}{name} {counts[name] or ''}".rstrip()] = each
            counts[name] += 1
    return found


def _opened(found: Any) -> Iterator[Any]:
    """For a `@contextmanager` its generator, and for an `ExitStack` what has entered that."""
    manager: Any = found.__self__ if type(found) is MethodType else found
    if contextlib.ExitStack in type(manager).__mro__:
        for _, callback in list(manager._exit_callbacks):
            yield from _opened(callback)
    elif type(manager) is contextlib._GeneratorContextManager:
        yield manager.gen
    else:
        yield manager
