"""Changing a library for a while. Changes may end in any order, as two open runs do."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

_INHERITED = object()
# By the owner's id and the name: what each change in force has replaced, the earliest first.
_replaced: dict[tuple[int, str], dict[object, Any]] = {}
_wrappers: list[Any] = []  # Those in force, the earliest first.


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    getattr(owner, name)  # If the library has renamed it, fail rather than do nothing.
    before, key, own = vars(owner).get(name, _INHERITED), (id(owner), name), object()
    setattr(owner, name, value)
    (changes := _replaced.setdefault(key, {}))[own] = before
    try:
        yield
    finally:
        later = list(changes)[list(changes).index(own) + 1 :]
        before = changes.pop(own)
        if not changes:
            del _replaced[key]
        if later:
            changes[later[0]] = before
        elif before is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """A block in which `around` is called instead, with the original as its first argument."""
    original, has_ended = getattr(owner, name), False

    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        if has_ended:  # A later wrapper still calls this one.
            return original(*arguments, **options)
        return around(original, *arguments, **options)

    _wrappers.append(wrapper)
    try:
        with replaced(owner, name, wrapper):
            yield
    finally:
        has_ended = True
        _wrappers.remove(wrapper)


def is_wrapper(value: Any) -> bool:
    """Also one whose block has ended."""
    return type(value) is FunctionType and value.__globals__ is globals()


def with_wrappers(function: Any) -> Any:
    """What a program that asks its library for this function gets by now."""
    for wrapper in _wrappers:
        function = wrapper if wrapper.__wrapped__ is function else function
    return function
