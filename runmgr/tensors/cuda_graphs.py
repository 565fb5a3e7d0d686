"""Keeping our threads away from CUDA while the user's code captures a CUDA graph.

During a capture, CUDA forbids every thread of the process to wait for an event or to pin memory,
and such a call ruins the capture. Our threads call torch only inside `forks.held_off()`. So a
capture holds that same lock, from `capture_begin` to `capture_end`.
"""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from runmgr import compat, forks, patching

_capturing: list[tuple[int, ExitStack]] = []  # For each capture: its thread, and the lock it holds.
_before_capture: list[Callable[[], None]] = []  # One for each run that is entered.
_postponed: list[Callable[[], None]] = []
_patches = ExitStack()


def is_capturing() -> bool:
    return bool(_capturing)


def exist() -> bool:
    """Whether the process has any graph, even one from before the run. This takes a while."""
    kinds = compat.graph_types()
    return torch.cuda.is_initialized() and any(issubclass(type(o), kinds) for o in gc.get_objects())


def outside_capture(call: Callable[[], None]) -> None:
    """Make the call now, or else when the capture that is under way has ended."""
    if _capturing:
        _postponed.append(call)
    else:
        call()


def end_capture() -> None:
    """Let our threads go on. This is needed too if an exception has skipped `capture_end`."""
    if _capturing and _capturing[-1][0] == threading.get_ident():
        _capturing.pop()[1].close()
        while _postponed and not _capturing:
            _postponed.pop()()


@contextmanager
def watched(before_capture: Callable[[], None]) -> Iterator[None]:
    """`before_capture` must wait for any work of our threads that the captured code would need."""
    if not _before_capture:
        for kind in compat.graph_types():
            _patches.enter_context(patching.wrapped(kind, "capture_begin", _begin))
            _patches.enter_context(patching.wrapped(kind, "capture_end", _end))
    _before_capture.append(before_capture)
    try:
        yield
    finally:
        _before_capture.remove(before_capture)
        if not _before_capture:
            _patches.close()


def _begin(begin: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    for wait in _before_capture:
        wait()
    with ExitStack() as lock:
        lock.enter_context(forks.held_off())
        result = begin(*arguments, **options)
        _capturing.append((threading.get_ident(), lock.pop_all()))
    return result


def _end(end: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return end(*arguments)
    finally:
        end_capture()
