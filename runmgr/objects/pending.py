"""The state on a function's stack, under names, so that it can be stored as variables are.

That is the manager of each `with` block, which may have noted what it will put back, and each
operand that waits for a call: the `total` of `total += train()`, or a comprehension's list. The
iterator of a `for` is left to `headers.py`.
"""

import contextlib
import dis
import functools
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import xxhash
from torch.utils.hooks import RemovableHandle

from runmgr.credentials import is_withheld
from runmgr.errors import Misfit
from runmgr.objects import frames, services, stacks
from runmgr.objects.iterators import is_iterator
from runmgr.usercode import is_users_file

MANAGER, OPERAND = "with ", "operand "
_LEFT = (type(None), type, ModuleType, FunctionType, type(str.join))
_TEXT = (str, bytes, PurePath)


def read(frame: FrameType, generator: Any = None) -> dict[str, Any]:
    found, counts, values = {}, Counter[str](), stacks.values(frame, generator)
    for index, value in enumerate(values):
        owner = value.__self__ if type(value) in (MethodType, BuiltinFunctionType) else value
        # Python 3.14 keeps the function and the manager side by side.
        function = value.__func__ if type(value) is MethodType else values[index - 1]
        if function is not None and function is getattr(type(owner), "__exit__", None):
            for name, manager in _managers(owner):
                found[f"{MANAGER}{name} {counts[name] or ''}".rstrip()] = manager
                counts[name] += 1
        elif _is_state(owner, frame):
            statement = _statement(frame.f_code, frame.f_lasti)
            found[f"{OPERAND}{len(values) - index} {statement}"] = value
    return found


def _is_state(value: Any, frame: FrameType) -> bool:
    kind: Any = type(value)
    if issubclass(kind, _TEXT):  # It may be a secret, unless it is being added to.
        line = _line(frame.f_code, frame.f_lasti)
        assigned, own = {n for s in line for n in frames.accesses(s)[1]}, frames.variables(frame)
        return any(own.get(n) is value and not is_withheld(n, value) for n in assigned)
    return not (issubclass(kind, _LEFT) or is_iterator(value) or services.is_service(kind))


def _managers(manager: Any) -> Iterator[tuple[str, Any]]:
    """The user's own, and the handles of hooks. For a `@contextmanager`, its generator."""
    kind: Any = type(manager)
    if issubclass(kind, contextlib.ExitStack):
        for _, callback in list(manager._exit_callbacks):
            yield from _managers(callback.__self__) if type(callback) is MethodType else ()
    elif kind is contextlib._GeneratorContextManager:
        if is_users_file(manager.gen.gi_code.co_filename):
            yield manager.gen.__name__, manager.gen
    else:
        code = getattr(getattr(kind, "__exit__", None), "__code__", None)
        if kind is RemovableHandle or (code and is_users_file(code.co_filename)):
            yield kind.__name__, manager


@functools.lru_cache(1024)
def _line(code: CodeType, offset: int) -> list[dis.Instruction]:
    own = frames.step_at(code, offset).positions
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    return [step for step in steps if own and step.positions and step.positions[0] == own.lineno]


@functools.lru_cache(1024)
def _statement(code: CodeType, offset: int) -> str:
    """Tells this call from others, and from an edited one, wherever its line has moved."""
    own = frames.step_at(code, offset).positions
    words = [
        (step.argval if type(step.argval) is str else step.opname, step.positions == own)
        for step in _line(code, offset)
    ]
    return xxhash.xxh32_hexdigest(ascii(words).encode())


def assign(frame: FrameType, name: str, value: Any) -> None:
    if name.startswith(MANAGER):
        raise Misfit("its `with` block has another manager here")
    if name.split()[2] == _statement(frame.f_code, frame.f_lasti):
        stacks.replace(frame, -int(name.split()[1]), value)
