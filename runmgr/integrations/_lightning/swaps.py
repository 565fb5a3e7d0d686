"""Temporarily replacing a method of one of Lightning's objects."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from runmgr.patching import replaced


class _StandIn:
    """A function that is left out when its owner is pickled, as for a spawned worker."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._function(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def swapped(owner: Any, name: str, function: Callable[..., Any]) -> AbstractContextManager[None]:
    return replaced(owner, name, _StandIn(function))
