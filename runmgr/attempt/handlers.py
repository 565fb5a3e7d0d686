"""What the script's own signal handlers set. It belongs to this attempt, and not to training.

A stored `should_stop` would end every resume at once.
"""

import functools
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from runmgr import patching
from runmgr.objects import authors, changes


class Handlers:
    """Notes the effects of each handler that the user installs while the run is entered."""

    def __init__(self, held: Callable[[], dict[str, Any]]) -> None:
        """`held` gives a framework's objects, which a handler may change too."""
        self._more: dict[str, Any] = {}
        self._held = lambda: held() | self._more
        self._effects: list[changes.Edit] = []

    def also_watch(self, value: Any) -> None:
        self._more[f"Trainer:{len(self._more)}"] = value

    @contextmanager
    def watched(self) -> Iterator[None]:
        def install(original: Callable[..., Any], number: int, handler: Any) -> Any:
            is_users = callable(handler) and authors.is_users(_function_of(handler))
            previous = original(number, self._watching(handler) if is_users else handler)
            return getattr(previous, "users_handler", previous)

        if threading.current_thread() is not threading.main_thread():
            yield
            return
        with patching.wrapped(signal, "signal", install):
            yield

    def _watching(self, handler: Callable[..., Any]) -> Callable[..., Any]:
        def watching(*arguments: Any) -> Any:
            with changes.noting_edits({"handler": handler, **self._held()}, self._effects):
                return handler(*arguments)

        vars(watching)["users_handler"] = handler
        return watching

    def undone(self) -> AbstractContextManager[None]:
        """Within this block, the program is as if no handler had run."""
        return changes.undone(self._effects)


def _function_of(handler: Any) -> Any:
    if isinstance(handler, functools.partial):
        return _function_of(handler.func)
    function = getattr(handler, "__func__", handler)
    return function if hasattr(function, "__code__") else type(handler)
