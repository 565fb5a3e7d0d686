"""The variables of a running function: which can still be read, and reading and setting them."""

import ctypes
import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

GO_NO_FURTHER = frozenset(
    "RETURN_VALUE RETURN_CONST RAISE_VARARGS RERAISE "  # noqa: SIM905
    "JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT".split()
)
JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_IDLE = {"POP_TOP", "LOAD_CONST None"}
_BY_NAME = frozenset(dis.opmap[name] for name in ("LOAD_NAME", "STORE_NAME", "DELETE_NAME"))
_READ_ALL = frozenset({"locals", "globals", "vars", "eval", "exec"})


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code of all functions and classes that are defined in this code."""
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from nested(each)


@functools.lru_cache(4096)
def globals_of(code: CodeType) -> tuple[str, ...]:
    """The global names that this code, or code defined in it, reads or assigns."""
    steps = (step for each in (code, *nested(code)) for step in dis.get_instructions(each))
    names = (step.argval for step in steps if "GLOBAL" in step.opname or step.opcode in _BY_NAME)
    return tuple(dict.fromkeys(name for name in names if not name.startswith("__")))


@functools.lru_cache(4096)
def globals_assigned_by(code: CodeType) -> tuple[str, ...]:
    steps = dis.get_instructions(code)
    return tuple(dict.fromkeys(step.argval for step in steps if step.opname == "STORE_GLOBAL"))


@functools.cache
def assigned_in_class(kind: type) -> set[str]:
    """The attributes that its methods assign. It reads the file, as a decorator may hide one."""
    read = getattr(getattr(sys.modules.get(kind.__module__), "__loader__", None), "get_code", None)
    codes = nested(whole) if read and (whole := read(kind.__module__)) else ()
    own = (each for each in codes if each.co_qualname.startswith(f"{kind.__qualname__}."))
    steps = (step for each in own for step in dis.get_instructions(each))
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


def accesses(step: dis.Instruction) -> tuple[set[str], set[str]]:
    """The variables that an instruction reads, and those that it assigns."""
    if not (step.opcode in _BY_NAME or any(w in step.opname for w in ("FAST", "DEREF", "GLOBAL"))):
        return set(), set()
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    if step.opname == "STORE_FAST_LOAD_FAST":
        return {names[1]} - {names[0]}, {names[0]}
    return (set(), set(names)) if step.opname.startswith("STORE") else (set(names), set())


@functools.lru_cache(256)
def _liveness(code: CodeType) -> dict[int, frozenset[str]]:
    """By offset: the variables that may be read from there on, before they are assigned."""
    steps = list(dis.get_instructions(code))
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    flow = []
    for index, step in enumerate(steps):
        after = [] if step.opname in GO_NO_FURTHER else [s.offset for s in steps[index + 1 :][:1]]
        after += [step.argval] if step.opcode in JUMPS else []
        on_error = [each.target for each in handlers if each.start <= step.offset < each.end]
        flow.append((step.offset, after, on_error, *accesses(step)))
    live = {step.offset: frozenset[str]() for step in steps}
    is_settled = False
    while not is_settled:
        is_settled = True
        for offset, after, on_error, read, assigned in reversed(flow):
            names = frozenset[str]().union(*map(live.__getitem__, after)) - assigned
            names = names.union(read, *map(live.__getitem__, on_error))
            if names != live[offset]:
                live[offset], is_settled = names, False
    return live


@functools.lru_cache(1024)
def step_at(code: CodeType, offset: int) -> dis.Instruction:
    """While a call is running, a frame may stand on one of the instruction's cache entries."""
    return [step for step in dis.get_instructions(code) if step.offset <= max(offset, 0)][-1]


@functools.lru_cache(1024)
def readable(code: CodeType, offset: int) -> frozenset[str] | None:
    """The variables that may be read after this instruction. None stands for all of them."""
    if not _READ_ALL.isdisjoint(globals_of(code)):
        return None
    names = _liveness(code)[step_at(code, offset).offset]
    shared = (name for each in nested(code) for name in globals_of(each))
    return names.union(code.co_cellvars, code.co_freevars, shared)


def loops_around(code: CodeType, offset: int) -> list[list[dis.Instruction]]:
    """The instructions of each loop that this offset lies in."""
    steps = list(dis.get_instructions(code))
    back = [s for s in steps if s.opcode in JUMPS and s.argval <= offset <= s.offset]
    steps = [each for each in steps if each.opname != "EXTENDED_ARG"]
    return [[each for each in steps if s.argval <= each.offset <= s.offset] for s in back]


@functools.lru_cache(1024)
def loop_starts(code: CodeType, offset: int) -> list[int]:
    return sorted({loop[0].offset for loop in loops_around(code, offset)})


def _assigning(code: CodeType, offset: int) -> list[dis.Instruction]:
    """The instructions that assign the items of the `for` at this offset."""
    body = (
        s for s in dis.get_instructions(code) if s.offset > offset and s.opname != "EXTENDED_ARG"
    )
    return list(itertools.takewhile(lambda s: s.opname.startswith(("STORE", "UNPACK")), body))


@functools.lru_cache(1024)
def for_targets(code: CodeType, offset: int) -> set[str]:
    return {name for step in _assigning(code, offset) for name in accesses(step)[1]}


@functools.lru_cache(1024)
def for_loops(code: CodeType, offset: int) -> dict[int, set[str]]:
    """Those around this offset, by their own: the variables that only their headers assign."""
    found: dict[int, set[str]] = {}
    for first, *body in loops_around(code, offset):
        if first.opname == "FOR_ITER":
            rest = body[len(_assigning(code, first.offset)) :]
            own = for_targets(code, first.offset).difference(*(accesses(s)[1] for s in rest))
            found.setdefault(first.offset, set()).update(own if first.offset != offset else ())
    return dict(sorted(found.items()))


@functools.lru_cache(1024)
def what_follows(code: CodeType, offset: int) -> str:
    """Equal for two calls after which the code does the same, as at the ends of two branches."""
    steps = {step.offset: step for step in dis.get_instructions(code)}
    after, found = dict(itertools.pairwise(steps)), list[str]()
    at = step_at(code, offset).offset
    at = after[after[at] if steps[at].opname == "PRECALL" else at]
    for _ in steps:
        if (step := steps[at]).opname.startswith("RETURN") and set(found) <= _IDLE:
            return ""
        if step.opcode in JUMPS and step.opname in GO_NO_FURTHER:
            at = step.argval
        elif step.opcode in JUMPS or step.opname in GO_NO_FURTHER:
            return ascii([code.co_qualname, *found, step.opcode in JUMPS and at])
        else:
            text = f"{step.opname} {step.argrepr.partition(' at 0x')[0]}".strip()
            found += [] if step.opname in ("NOP", "EXTENDED_ARG") else [text]
            at = after[at]
    return "no end"


def is_in_for(frame: FrameType) -> bool:
    """Whether a `for` of this frame is waiting for its next item."""
    return step_at(frame.f_code, frame.f_lasti).opname == "FOR_ITER"


def is_dunder(name: str) -> bool:
    """Those are Python's or a library's. A name like `__C` is the user's."""
    return name[:2] == name[-2:] == "__"


def own_variables(frame: FrameType, also: str = "") -> dict[str, Any]:
    code = frame.f_code
    # Through `locals()`, the program may have added keys that only `exec` takes for variables.
    has_any = not code.co_flags & inspect.CO_OPTIMIZED or "exec" in globals_of(code)
    with _locals_of(frame) as found:
        return {
            k: v
            for k, v in found.items()
            if type(k) is str and (k == also or (k.isidentifier() and not is_dunder(k)))
            if has_any or is_local(code, k)
        }


@contextmanager
def _locals_of(frame: FrameType) -> Iterator[Any]:
    """Before Python 3.13, `f_locals` overwrites the dict that `locals()` has given the program.

    The frame also keeps that dict, and with it all its values. So we leave it as we found it.
    """
    if sys.version_info >= (3, 13) or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        yield frame.f_locals
        return
    # The frame object points to the interpreter's frame, where the dict follows the builtins.
    _, inner = (ctypes.c_size_t * 2).from_address(id(frame) + object.__basicsize__)
    words = list((ctypes.c_size_t * 6).from_address(inner))
    address = words[words.index(id(frame.f_builtins)) + 1]
    before = dict(ctypes.cast(address, ctypes.py_object).value) if address else {}
    try:
        yield (found := frame.f_locals)
    finally:
        found.clear()
        found.update(before)


def variables(frame: FrameType) -> dict[str, Any]:
    """Its own variables, and the globals that its code names."""
    named = (name for name in globals_of(frame.f_code) if name in frame.f_globals)
    return {name: frame.f_globals[name] for name in named} | own_variables(frame)


def is_local(code: CodeType, name: str) -> bool:
    return name in code.co_varnames or name in code.co_cellvars or name in code.co_freevars


def assign(frame: FrameType, values: Mapping[str, Any]) -> None:
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    with _locals_of(frame) as found:
        for name, value in values.items():
            is_global = is_function and not is_local(frame.f_code, name)
            (frame.f_globals if is_global else found)[name] = value
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
