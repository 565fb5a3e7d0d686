"""The results that `functools.lru_cache` has kept. Only the collector says what they are."""

import functools
import gc
import inspect
import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from runmgr.credentials import is_credential, is_withheld
from runmgr.objects.stacks import WORD, word_of
from runmgr.tensors import bulk

CachedFunction = type(functools.cache(len))


def _table(cached: Any) -> tuple[list[Any], dict[Any, Any], Any]:
    """With a limit, a key, a result and a class for each entry; then its dict, and its function."""
    _, *held = gc.get_referents(cached)
    at = next(at for at in range(0, len(held), 3) if type(held[at]) is dict)  # No key is one.
    return held[:at], held[at], held[at + 1]


def function_of(cached: Any) -> Any:
    return _table(cached)[2]


def entries(cached: Any) -> dict[Any, Any]:
    """With a limit, the one that would be dropped next comes first."""
    links, table, _ = _table(cached)
    return dict(zip(links[::3], links[1::3], strict=True)) if links else table


def credentials_in(cached: Any) -> dict[Any, tuple[str, str]]:
    """By key: a name, which is the function's or a parameter's, and the credential."""
    function = inspect.unwrap(function_of(cached))
    code = getattr(function, "__code__", None) if inspect.isroutine(function) else None
    names = (code.co_name, *inspect.getargs(code).args) if code else ()
    return {
        key: (name, each)
        for name in names
        if is_credential(name, "0" * 16)
        for key, result in entries(cached).items()
        for each in (result, *_as_tuple(key))
        if is_withheld(name, each)
    }


def without_credentials(cached: Any) -> dict[Any, Any]:
    found, withheld = entries(cached), credentials_in(cached)
    return {key: each for key, each in found.items() if key not in withheld} if withheld else found


def _as_tuple(key: Any) -> tuple[Any, ...]:
    return key if type(key) is tuple else (key,)


def _find_mark() -> Any:
    (cached := functools.cache(lambda keyword: None))(keyword=0)
    return next(iter(entries(cached)))[0]


MARK = _find_mark()  # In a key, it stands before the keywords.


def _arguments(key: Any, is_typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """If it is typed, a key ends with the type of each argument."""
    key = _as_tuple(key)
    at = next((at for at, each in enumerate(key) if each is MARK), None)
    if at is None:
        return key[: len(key) // (1 + is_typed)], {}
    pairs = key[at + 1 :][: 2 * (len(key) - 1 - at - at * is_typed) // (2 + is_typed)]
    return key[:at], dict(zip(pairs[::2], pairs[1::2], strict=True))


def refill(cached: Any, content: dict[Any, Any]) -> None:
    """Only a call adds to one that has a limit, so another function answers those calls."""
    now, parameters = entries(cached), cached.cache_parameters()
    content = {key: now[key] for key in credentials_in(cached)} | content
    cached.cache_clear()
    if parameters["maxsize"] is None:
        entries(cached).update(content)
        return
    function, thread, due = function_of(cached), threading.get_ident(), list[Any]()

    def answer(*arguments: Any, **options: Any) -> Any:
        return due[-1] if threading.get_ident() == thread else function(*arguments, **options)

    with _calling(cached, answer):
        for key, result in content.items():
            arguments, options = _arguments(key, parameters["typed"])
            due.append(result)
            cached(*arguments, **options)


@contextmanager
def _calling(cached: Any, other: Any) -> Iterator[None]:
    count, own = (CachedFunction.__basicsize__ - object.__basicsize__) // WORD, function_of(cached)
    words = map(word_of, itertools.repeat(cached), range(count))
    word = next(each for each in words if each.value == id(own))
    with bulk.no_collection():  # The collector would count a reference that it does not own.
        word.value = id(other)
        try:
            yield
        finally:
            word.value = id(own)
