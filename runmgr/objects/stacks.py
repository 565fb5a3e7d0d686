"""A function's stack of values: what it holds in the middle of a statement, and in no variable.

Python shows that to nobody. So we work out its height from the bytecode, and read the frame's
memory once a trial has shown where the stack begins.
"""

import ctypes
import dis
import functools
import gc
import sys
import traceback
import weakref
from types import CellType, CodeType, FrameType
from typing import Any

from runmgr.objects import frames

WORD = ctypes.sizeof(ctypes.c_size_t)
_BORROWED, _NUMBER = 1, 3  # From Python 3.14 on, a word's lowest bits may say so.


@functools.lru_cache(256)
def heights(code: CodeType) -> dict[int, int]:
    """By offset: how many values lie below those that the instruction may take off."""
    steps = list(dis.get_instructions(code))
    index = {step.offset: at for at, step in enumerate(steps)}
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    pending = [(0, 0), *((index[each.target], each.depth + 1 + each.lasti) for each in handlers)]
    found: dict[int, int] = {}
    while pending:
        at, before = pending.pop()
        if at == len(steps) or (step := steps[at]).offset in found:
            continue
        effect = dis.stack_effect(step.opcode, step.arg, jump=False)
        after = before + (1 if step.opname == "RETURN_GENERATOR" else effect)
        # In Python 3.11 a call has two instructions, and the first may do the work of both.
        below = min(before, after) - 1 - (step.opname == "PRECALL")
        found[step.offset] = before if step.opname == "FOR_ITER" else max(below, 0)
        pending += [(at + 1, after)] * (step.opname not in frames.GO_NO_FURTHER)
        if step.opcode in frames.JUMPS:
            effect = dis.stack_effect(step.opcode, step.arg, jump=True)
            pending.append((index[step.argval], before + effect))
    return found


@functools.lru_cache(1024)
def slots(code: CodeType, offset: int) -> range:
    first = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    return range(first, first + heights(code).get(frames.step_at(code, offset).offset, 0))


def word_of(value: Any, place: int) -> ctypes.c_ssize_t:
    """Counted from the end of the header that every object has."""
    return ctypes.c_ssize_t.from_address(id(value) + object.__basicsize__ + place * WORD)


def _word(frame: FrameType, index: int) -> ctypes.c_ssize_t:
    return ctypes.c_ssize_t.from_address(word_of(frame, 1).value + index * WORD)


def local(frame: FrameType, index: int) -> ctypes.c_ssize_t:
    """The word of a variable. The stack begins after the last of them."""
    return _word(frame, (_header() or 0) + index)


def _trial(marker: object) -> tuple[object, tuple[list[int], range]]:
    def look() -> tuple[list[int], range]:
        frame = sys._getframe(1)
        words = [_word(frame, index).value & ~_NUMBER for index in range(16)]
        return words, slots(frame.f_code, frame.f_lasti)

    return marker, look()


@functools.cache
def _header() -> int | None:
    """The words of a frame before its first variable. None if it is not built as we know it."""
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 15):
        return None
    marker, (words, found) = _trial(object())
    header = words.index(id(marker)) if id(marker) in words else 0
    return header if header and [words[header + at] for at in found] == [id(marker)] else None


def can_be_read() -> bool:
    return _header() is not None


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


def _words(frame: FrameType, is_checked: bool = False) -> list[ctypes.c_ssize_t]:
    found = slots(frame.f_code, frame.f_lasti)
    is_safe = found and can_be_read() and (is_checked or not _is_in_finalizer())
    return [local(frame, slot) for slot in found] if is_safe else []


def values(frame: FrameType, generator: Any = None) -> list[Any]:
    """From the bottom up, with None where there is no object.

    The frame is one that this thread is running, or that of the `generator`. Another thread may
    move that on meanwhile, so its addresses are only looked up among what it is known to hold.
    """
    addresses = list(map(_address, _words(frame, is_checked=generator is not None)))
    if generator is not None and addresses:
        return list(map({id(each): each for each in gc.get_referents(generator)}.get, addresses))
    return list(map(_object_at, addresses))


def cells(frame: FrameType) -> dict[str, CellType]:
    """Those that hold the variables which a running function shares with closures."""
    code = frame.f_code
    names = enumerate([*dict.fromkeys([*code.co_varnames, *code.co_cellvars]), *code.co_freevars])
    shared = {*code.co_cellvars, *code.co_freevars} if can_be_read() else ()
    found = ((k, _object_at(_address(local(frame, at)))) for at, k in names if k in shared)
    return {name: each for name, each in found if type(each) is CellType}


def _address(word: ctypes.c_ssize_t) -> int:
    return 0 if word.value & _NUMBER == _NUMBER else word.value & ~_NUMBER


def _object_at(address: int) -> Any:
    return ctypes.cast(address, ctypes.py_object).value if address else None


def replace(frame: FrameType, index: int, value: Any) -> None:
    write(_words(frame)[index], values(frame)[index], value)


def write(word: ctypes.c_ssize_t, old: Any, new: Any) -> None:
    is_owned = word.value and not word.value & _BORROWED
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(new))
    word.value = id(new)
    if is_owned:
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(old))
