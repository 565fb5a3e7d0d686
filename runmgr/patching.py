"""Changing a library for a while."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    getattr(owner, name)  # If the library has renamed it, fail rather than do nothing.
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before[name]) if before else delattr(owner, name)


def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Any:
    """A block in which `around` is called instead, with the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        return around(original, *arguments, **options)

    return replaced(owner, name, wrapper)
