"""A generator's variables, its loops and its `yield`: reading them, and bringing one there.

One that the program has is run up to that `yield`, so that it opens its files again, and is set
down there if that is too far. So is a library's `__iter__`, which may tell its services that a pass
begins. Any other is made from its function and set down, which runs none of its code.
"""

import ctypes
import dis
import functools
import gc
import inspect
import io
import operator
import sys
from collections.abc import Container, Iterator, Sequence
from itertools import takewhile
from types import BuiltinFunctionType, CellType, CodeType, FrameType, FunctionType, GeneratorType
from typing import Any, NamedTuple

from runmgr.errors import Misfit
from runmgr.objects import frames, names, pending, services, stacks
from runmgr.objects.iterators import ENDED, is_iterator
from runmgr.usercode import is_users_file

ORIGIN = "(origin)"  # Among the fields of a stored generator.
_SOURCE = ".0"  # The iterator of a generator expression that has not begun.
_MOST_TURNS = 10_000  # On the way to the `yield`.


def _resting(generator: GeneratorType) -> FrameType | None:
    """One that is running is among the program's frames instead."""
    return None if generator.gi_running else generator.gi_frame


def variables_of(generator: GeneratorType) -> dict[str, Any]:
    """Those that it can still read."""
    if (frame := _resting(generator)) is None:
        return {}
    live = frames.readable(frame.f_code, frame.f_lasti)
    found = frames.own_variables(frame, "" if generator.gi_suspended else _SOURCE)
    own = {k: v for k, v in found.items() if live is None or k in live}
    held = set(map(id, own.values()))
    # A manager cannot be replaced, so it is left to a variable that has it.
    rest = pending.read(frame, generator).items()
    return own | {k: v for k, v in rest if not (k.startswith(pending.MANAGER) and id(v) in held)}


def assign(generator: GeneratorType, name: str, value: Any) -> None:
    if (frame := generator.gi_frame) is None:
        return
    if name.isidentifier() or (name == _SOURCE and is_iterator(value)):
        frames.assign(frame, {name: value})
    else:
        pending.assign(frame, name, value)


def _loops(generator: GeneratorType) -> dict[int, Any]:
    stack = stacks.values(frame, generator) if (frame := _resting(generator)) else []
    return {index: each for index, each in enumerate(stack) if is_iterator(each)}


def loops_of(generator: GeneratorType) -> list[Any]:
    """The iterators that its `for` loops are reading."""
    return list(_loops(generator).values())


def set_loops(generator: GeneratorType, loops: list[Any]) -> None:
    if len(now := _loops(generator)) != len(loops) or not all(map(is_iterator, loops)):
        raise Misfit("it is a generator, in a loop that cannot be brought to its place")
    for (index, old), new in zip(now.items(), loops, strict=True):
        if new is not old and generator.gi_frame:
            stacks.replace(generator.gi_frame, index, new)


def offset_of(generator: GeneratorType) -> int | str:
    if generator.gi_running:
        return "running"
    return "ended" if generator.gi_frame is None else generator.gi_frame.f_lasti


def advance(generator: GeneratorType, offset: int | str) -> None:
    """Run it to the same `yield`. Its variables and loops are put back after that."""
    if offset == "ended":
        generator.close()
    for _ in range(_MOST_TURNS):
        if offset_of(generator) in (offset, "ended", "running"):
            break
        next(generator, None)
    if offset_of(generator) == offset:
        return
    loops = _loops_around(generator.gi_code, offset) if isinstance(offset, int) else 0
    is_free = generator.gi_suspended and can_be_set_down(generator)
    if not (is_free and _layout_at(generator.gi_code, offset, loops)):
        raise Misfit("it is a generator that does not come to the same `yield` again")
    _set_down(generator, offset, loops, ())


def _loops_around(code: CodeType, offset: int) -> int:
    """Each `for`, and a `yield from`, keeps an iterator on the stack."""
    steps = (each for each in dis.get_instructions(code) if each.opname in ("FOR_ITER", "SEND"))
    return sum(each.offset < offset < each.argval for each in steps)


# Making one anew.


def origin(generator: GeneratorType) -> tuple[Any, ...]:
    """Its name, the digest of its code, its function or `iterated`, its `with` files, and its own
    cells."""
    if not (frame := _resting(generator)) or not stacks.can_be_read():
        return ()
    code, held = frame.f_code, {id(each): each for each in gc.get_referents(generator)}
    function = next(e for e in held.values() if type(e) is FunctionType and e.__code__ is code)
    cells = [held[stacks.local(frame, slot).value] for slot in _cell_slots(code)]
    exits = [at for at, each in enumerate(stacks.values(frame, generator)) if _closes_file(each)]
    source = iterated(generator) or function
    return code.co_qualname, names.signature(code), source, tuple(exits), *cells


def iterated(generator: Any) -> list[Any]:
    """The object whose `__iter__` has made it, if that is a library's, as of a prepared loader."""
    code, frame = generator.gi_code, _resting(generator)
    if not frame or code.co_argcount != 1 or is_users_file(code.co_filename):
        return []
    owner = frames.own_variables(frame).get(code.co_varnames[0])
    function = _iter_of(owner, code.co_qualname)
    is_own = function and function.__code__ is code and not services.is_service(type(owner))
    return [owner] if is_own else []


def _iter_of(owner: Any, name: str) -> Any:
    found = (vars(base).get("__iter__") for base in type(owner).__mro__)
    return next((e for e in found if type(e) is FunctionType and e.__qualname__ == name), None)


def _closes_file(value: Any) -> bool:
    if type(value) is BuiltinFunctionType:
        return value.__name__ == "__exit__" and isinstance(value.__self__, io.IOBase)
    return value is io.IOBase.__exit__  # From Python 3.14 on, the file lies beside it.


@functools.lru_cache(256)
def _cell_slots(code: CodeType) -> list[int]:
    order = list(dict.fromkeys((*code.co_varnames, *code.co_cellvars)))
    first = takewhile(lambda step: step.opname != "RETURN_GENERATOR", dis.get_instructions(code))
    return [order.index(step.argval) for step in first if step.opname == "MAKE_CELL"]


def is_of(live: Any, origin: tuple[Any, ...]) -> bool:
    return type(live) is GeneratorType and origin[:1] in ((), (live.gi_code.co_qualname,))


def made(origin: tuple[Any, ...], offset: Any, loops: int, variables: Container[str]) -> Any:
    """One that stands at this offset. Its variables and its loops have yet to be put in."""
    if offset == "ended":
        return _looping()
    name, signature, source, exits, *cells = origin or ("", None, None, ())
    function = _iter_of(source[0], name) if type(source) is list else source
    code = function.__code__ if type(function) is FunctionType else None
    if not (code and code.co_flags & inspect.CO_GENERATOR and names.signature(code) == signature):
        raise Misfit("it is a generator whose function has been edited, or is running")
    generator = function(*source) if type(source) is list else _called(function, variables)
    if type(source) is list:
        advance(generator, offset)
    elif offset != offset_of(generator):
        _set_down(generator, offset, loops, exits)
    for slot, cell in zip(_cell_slots(code), cells, strict=True):
        word = stacks.local(generator.gi_frame, slot)
        if type(cell) is CellType:
            stacks.write(word, ctypes.cast(word.value, ctypes.py_object).value, cell)
    return generator


def _called(function: Any, variables: Container[str]) -> Any:
    """These have a value at once, as a `finally` may read one without a check."""
    code = function.__code__
    keywords = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
    generator = function(*[ENDED] * code.co_argcount, **dict.fromkeys(keywords))
    frames.assign(
        generator.gi_frame, {name: ENDED for name in code.co_varnames if name in variables}
    )
    return generator


def can_be_made(generator: Any) -> bool:
    return bool(iterated(generator)) or can_be_set_down(generator)


def can_be_set_down(generator: Any) -> bool:
    """Whether another can, where this one rests."""
    if not generator.gi_suspended:
        return True
    held = len(_loops(generator)) + len((origin(generator) or [()] * 4)[3])
    return bool(_layout_at(generator.gi_code, generator.gi_frame.f_lasti, held))


@functools.lru_cache(256)
def _layout_at(code: CodeType, offset: int, held: int) -> "_Layout | None":
    """None unless that is a `yield`, with only that many loops and files on the stack."""
    held += len(_handled(code, offset))
    before = [step.opname for step in dis.get_instructions(code) if step.offset <= offset]
    before = before[: -1 if sys.version_info >= (3, 13) else None]  # There it stands past it.
    is_simple = before[-1:] == ["YIELD_VALUE"] and len(stacks.slots(code, offset)) == held
    return _layout(_delegating if before[-2:-1] == ["SEND"] else _looping) if is_simple else None


def _handled(code: CodeType, offset: int) -> set[int]:
    """The places on the stack at which each `except` around it keeps the exception before."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    entry = next((each for each in entries if each.start <= offset < each.end), None)
    if entry is None:
        return set()
    is_restored = frames.step_at(code, entry.target).opname == "COPY"
    outer = {place for place in _handled(code, entry.target) if place < entry.depth}
    return outer | ({entry.depth - 1} if is_restored else set())


def _set_down(generator: Any, offset: Any, loops: int, exits: Sequence[int]) -> None:
    code, frame = generator.gi_code, generator.gi_frame
    slots, handled = stacks.slots(code, offset), _handled(code, offset)
    if not (layout := _layout_at(code, offset, loops + len(exits))):
        raise Misfit(
            "it is a generator that training has made, and it stands inside a `with` or an "
            "expression. Make it before the loop, or `yield` outside those."
        )
    held = stacks.values(frame, generator) if generator.gi_suspended else []
    for index in range(len(held)):
        stacks.replace(frame, index, None)  # This lets go of what was there.
    for index, slot in enumerate(slots):
        stacks.local(frame, slot).value = 0
        # A file that is opened again is closed as the generator lets go of it.
        value = io.BytesIO().__exit__ if index in exits else ENDED
        stacks.write(stacks.local(frame, slot), None, None if index in handled else value)
    stacks.word_of(generator, layout.instruction).value += offset - frame.f_lasti
    growth = len(slots) - len(held)
    stacks.word_of(generator, layout.instruction + 1).value += growth * layout.per_value
    ctypes.c_byte.from_address(id(generator) + layout.state_at).value = layout.state


class _Layout(NamedTuple):
    instruction: int  # The word that points to it. The next one tells the height of the stack.
    per_value: int
    state_at: int  # The byte that says whether it has begun.
    state: int


def _looping() -> Iterator[None]:
    for _ in [None]:
        yield


def _delegating() -> Iterator[None]:
    yield from [None]


@functools.cache
def _layout(function: Any) -> _Layout | None:
    """From what changes as one of our own goes to its first `yield`, where it holds one value."""
    if not stacks.can_be_read():
        return None
    frame = (trial := function()).gi_frame
    size, start = ctypes.addressof(stacks.local(frame, 0)) - id(trial), frame.f_lasti
    before = ctypes.string_at(id(trial), size)
    next(trial)
    after, first = ctypes.string_at(id(trial), size), object.__basicsize__
    words = (memoryview(each)[first:].cast("q") for each in (after, before))
    match [(at, gap) for at, gap in enumerate(map(operator.sub, *words)) if gap]:
        case [_, (at, gap), (top, height)] if (gap, top) == (frame.f_lasti - start, at + 1):
            state_at = next(at for at in range(first, size) if before[at] != after[at])
            return _Layout(at, height % 2**32, state_at, after[state_at])
    return None
