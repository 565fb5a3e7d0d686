"""The frames of the user's training code, and their variables."""

import ast
import dis
import functools
import inspect
import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from runmgr.resume.checks.source import spot_of
from runmgr.usercode import is_our_file, is_users_file

_PASSING_ON = ("runmgr.attempt.", "runmgr.resume.", "runmgr.run.", "contextlib.")


def stack() -> Iterator[FrameType]:
    """Innermost first, from whoever called `Run`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and f"{frame.f_globals.get('__name__')}.".startswith(_PASSING_ON):
        frame = frame.f_back
    while frame:
        yield frame
        frame = frame.f_back


def locals_of(frame: FrameType) -> dict[str, Any]:
    found = frame.f_locals
    copy = dict(found)
    # Before Python 3.13 the frame keeps that dict, and with it values that the code lets go of.
    is_cached = type(found) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_cached and sys.getrefcount(found) <= 3:  # Otherwise the code holds it, from `locals()`.
        found.clear()
    return copy


@functools.lru_cache(1024)
def globals_read_by(code: CodeType) -> tuple[str, ...]:
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    names = [each.argval for each in dis.get_instructions(code) if each.opname in loads]
    for inner in code.co_consts:
        # Comprehensions and lambdas; a named function is reached through its name.
        if isinstance(inner, CodeType) and inner.co_name.startswith("<"):
            names += globals_read_by(inner)
    return tuple(dict.fromkeys(names))


def file_name(code: CodeType) -> str:
    return os.path.basename(code.co_filename)


def line_of(frame: FrameType) -> str:
    return f"{file_name(frame.f_code)}:{frame.f_lineno}"


class Frames:
    """Which of the frames on the stack are training code, as against what launched it."""

    def __init__(self) -> None:
        """Call this as the run is entered, so that it can note the frame of the `with`."""
        self._entry = next(stack()).f_code
        self._callers: set[CodeType] = set()

    def note_caller(self) -> None:
        """What calls restore, save or a loop is training code, wherever it is installed."""
        self._callers.add(next(stack()).f_code)

    def is_users(self, code: CodeType) -> bool:
        filename = code.co_filename
        return is_users_file(filename) or (code in self._callers and not is_our_file(filename))

    def current(self, with_entry: bool = False) -> list[FrameType]:
        """The user's frames, innermost first.

        These are the frames inside the `with`, and the frame of the `with` itself if it trains.
        """
        frames = list(stack())
        codes = [frame.f_code for frame in frames]
        if self._entry in codes:
            end = codes.index(self._entry)
            end += with_entry or self._entry in self._callers or _is_looping(frames[end])
        else:
            end = max((i + 1 for i, code in enumerate(codes) if code in self._callers), default=1)
        return [frame for frame in frames[:end] if self.is_users(frame.f_code)]


def _is_looping(frame: FrameType) -> bool:
    """Whether it has a loop of its own inside its `with`."""
    spot = spot_of(frame) if is_users_file(frame.f_code.co_filename) else None
    kinds = [type(statement) for statement in spot.statements] if spot else []
    return ast.With in kinds and bool({ast.For, ast.While} & {*kinds[kinds.index(ast.With) :]})
