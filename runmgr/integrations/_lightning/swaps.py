"""Temporarily replacing a method of one of Lightning's objects."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class _StandIn:
    """A function that is left out when its owner is pickled, as for a spawned worker."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._function(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


@contextmanager
def swapped(owner: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    getattr(owner, name)  # If Lightning has renamed it, fail rather than do nothing.
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = _StandIn(function)
    try:
        yield
    finally:
        del own[name]
        own.update(before)
