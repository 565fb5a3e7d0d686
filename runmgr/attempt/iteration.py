"""The iterator that `run.epochs` and `run.steps` return, and how the user's code lets go of it."""

import dis
import enum
import gc
import inspect
import itertools
import sys
from collections.abc import Callable, Generator, Iterator
from types import FrameType, TracebackType
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Hook = Callable[[], None]

_BREAKS = {dis.opmap[name] for name in ("POP_TOP", "POP_ITER") if name in dis.opmap}


class Exit(enum.Enum):
    """How a loop came to be over."""

    END = enum.auto()
    BREAK = enum.auto()  # Or `return`, or a wrapper that took no more.
    EXCEPTION = enum.auto()


def how_it_is_left() -> Exit:
    """Called while a loop's generator is closed, to which Python does not say why."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (frame.f_code.co_flags & inspect.CO_GENERATOR or _is_ours(frame)):
        frame = frame.f_back
    if frame is None or frame.f_code.co_code[frame.f_lasti] in _BREAKS:
        return Exit.BREAK
    # An exception that is on its way out has a traceback, which points at this very instruction.
    # It has just been made, so it is seldom necessary to search the whole heap.
    is_unwinding = _has_traceback(frame, gc.get_objects(generation=0)) or _has_traceback(
        frame, gc.get_referrers(frame)
    )
    return Exit.EXCEPTION if is_unwinding else Exit.BREAK


def _has_traceback(frame: FrameType, objects: list[Any]) -> bool:
    return any(
        type(each) is TracebackType and each.tb_frame is frame and each.tb_lasti == frame.f_lasti
        for each in objects
    )


def _is_ours(frame: FrameType) -> bool:
    return frame.f_globals.get("__package__") == __package__


class Loop(Generic[T]):
    """One call of `run.epochs` or `run.steps`, as the user holds it."""

    def __init__(self, items: Generator[T, None, None], on_iter: Hook, on_pause: Hook) -> None:
        """`on_pause` is called when a `for` lets go of this before its end."""
        self._on_iter = on_iter
        self._items = items
        self._on_pause = on_pause

    def __next__(self) -> T:
        return next(self._items)

    def __iter__(self) -> Iterator[T]:
        self._on_iter()
        return self._follow()

    def _follow(self) -> Iterator[T]:
        # A generator for each `for`: a `break` drops it at once, even if a variable holds the loop.
        try:
            yield from itertools.chain(self._items)  # Which does not pass `close` on.
        except GeneratorExit:
            self._on_pause()
            raise

    def close(self) -> None:
        self._items.close()


class SizedLoop(Loop[Any]):
    """A loop whose length is known."""

    def __init__(
        self, items: Generator[Any, None, None], on_iter: Hook, on_pause: Hook, length: int
    ) -> None:
        super().__init__(items, on_iter, on_pause)
        self._length = length

    def __len__(self) -> int:
        return self._length
