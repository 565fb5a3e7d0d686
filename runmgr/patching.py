"""Changing a library for a while. Changes may end in any order, as two open runs do."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_INHERITED = object()
# By the owner's id and the name: what each change in force has replaced, the earliest first.
_replaced: dict[tuple[int, str], dict[object, Any]] = {}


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

    try:
        with replaced(owner, name, wrapper):
            yield
    finally:
        has_ended = True
