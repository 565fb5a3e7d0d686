"""Changing a library for a while. Changes may end in any order, as two open runs do."""

import functools
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

_INHERITED = object()
# By the owner's id and the name: what each change in force has replaced, the earliest first.
_replaced: dict[tuple[int, str], dict[object, Any]] = {}
_wrappers: dict[int, Any] = {}  # Those in force by id, the earliest first.


@contextmanager
def replaced(owner: Any, name: str, value: Any, may_stay: bool = False) -> Iterator[None]:
    """If it `may_stay`, a patch that others have put over it since is left in place."""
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
        if may_stay and (changes[later[0]] if later else vars(owner).get(name)) is not value:
            pass
        elif later:
            changes[later[0]] = before
        elif before is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


class _Builtin:
    """In place of a function that is written in C. As a class's attribute, it gets no `self`."""

    __wrapped__: Any
    __qualname__: str

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return self._call(*arguments, **options)

    def __eq__(self, other: object) -> bool:
        """The standard library looks for its functions in sets such as `os.supports_dir_fd`."""
        return bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (f"{self.__module__}:{self.__qualname__}",)


@contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """A block in which `around` is called instead, with the original as its first argument."""
    original, has_ended = getattr(owner, name), False

    def call(*arguments: Any, **options: Any) -> Any:
        if has_ended:  # A later wrapper still calls this one.
            return original(*arguments, **options)
        return around(original, *arguments, **options)

    is_in_module = isinstance(owner, ModuleType)
    is_builtin = is_in_module and not isinstance(original, FunctionType)
    wrapper: Any = _Builtin(call) if is_builtin else call
    functools.update_wrapper(wrapper, original, updated=() if is_builtin else ["__dict__"])
    if is_in_module:  # Where pickle finds it.
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    _wrappers[id(wrapper)] = wrapper
    try:
        with replaced(owner, name, wrapper, may_stay=True):
            yield
    finally:
        has_ended = True
        del _wrappers[id(wrapper)]


def is_wrapper(value: Any) -> bool:
    """Also one whose block has ended."""
    kind = type(value)
    return kind is _Builtin or (kind is FunctionType and value.__globals__ is globals())


def without_wrappers(function: Any) -> Any:
    return without_wrappers(function.__wrapped__) if is_wrapper(function) else function


def with_wrappers(function: Any) -> Any:
    """What a program that asks its library for this function gets by now."""
    for wrapper in _wrappers.values():
        function = wrapper if wrapper.__wrapped__ is function else function
    return function
