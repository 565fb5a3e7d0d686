"""The place and the parts of an iterator that is written in C."""

import ast
import csv
import ctypes
import functools
import gc
import itertools
import operator
import sys
import warnings
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from runmgr.errors import Misfit
from runmgr.objects import stacks

# A resume fills a deque anew, which ends these.
_DEQUE: tuple[type, ...] = type(iter(deque())), type(reversed(deque()))
_READER = type(csv.reader(()))
_DIALECT = "delimiter quotechar escapechar doublequote skipinitialspace quoting strict".split()  # noqa: SIM905
_TEE_BLOCK = vars(itertools)["_tee_dataobject"]  # Some of the items that a `tee` has read ahead.
MAKERS: dict[str, Any] = {
    each.__name__: each
    for each in (iter, reversed, enumerate, zip, map, filter, *_DEQUE, *vars(itertools).values())
    if each in (iter, _TEE_BLOCK) or (isinstance(each, type) and hasattr(each, "__next__"))
}
PAIRING = (zip, itertools.zip_longest, map)
ENDED = iter(())
# Python has no way to set these counts. They are the words at these places after the header.
_COUNTERS: dict[type, tuple[int, ...]] = {
    enumerate: (0,),
    itertools.count: (0,),
    itertools.islice: (1, 4),
    _READER: ((_READER.__basicsize__ - object.__basicsize__) // stacks.WORD - 1,),
}


def is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__")


def is_builtin(kind: type) -> bool:
    """Whether it is one of Python's own iterators, or a part of one."""
    is_own = kind.__module__.lstrip("_") in ("builtins", "itertools", "collections", "csv")
    return kind is _TEE_BLOCK or (is_own and hasattr(kind, "__next__"))


def _counters(iterator: Any) -> list[ctypes.c_ssize_t]:
    return [stacks.word_of(iterator, place) for place in _COUNTERS.get(type(iterator), ())]


def limit(sliced: Any) -> ctypes.c_ssize_t:
    """The `stop` of an `islice`, if its counts are known."""
    return stacks.word_of(sliced, 2)


def fields(holder: Any) -> dict[int, Any]:
    """The parts of an iterator or a tuple, by their words. A part may be absent for a time."""
    held = {id(each): each for each in gc.get_referents(holder)}
    count = (object.__sizeof__(holder) - object.__basicsize__) // stacks.WORD
    words = {place: stacks.word_of(holder, place).value for place in range(count)}
    return {place: held[word] for place, word in words.items() if word in held}


def set_field(holder: Any, place: int, value: Any) -> None:
    stacks.write(stacks.word_of(holder, place), fields(holder)[place], value)


def paired(wrapper: Any) -> tuple[Any, dict[int, Any]]:
    """The tuple of what a `zip` or the like reads, and its fields. `ENDED` fills the gaps.

    Never index that tuple: `zip_longest` leaves a null pointer for an iterator that has ended.
    """
    row = next(each for each in gc.get_referents(wrapper) if type(each) is tuple)
    first, found = (tuple.__basicsize__ - object.__basicsize__) // stacks.WORD, fields(row)
    return row, {place: found.get(place, ENDED) for place in range(first, first + len(row))}


@functools.cache
def _are_counters_known() -> bool:
    next(sliced := itertools.islice(itertools.repeat(0), 4, 99, 7))
    deque(reader := csv.reader("abc"))
    probes: Any = enumerate((), 23), itertools.count(29), sliced, reader
    words = [*(each for probe in probes for each in _counters(probe)), limit(sliced)]
    return [each.value for each in words] == [23, 29, 11, 5, 3, 99]


def counts(iterator: Any) -> list[int]:
    """How far an `enumerate`, a `count`, an `islice` or a `csv.reader` has counted."""
    return [each.value for each in _counters(iterator)] if _are_counters_known() else []


def set_counts(iterator: Any, values: Sequence[int]) -> None:
    if len(values) != len(counters := _counters(iterator)) or not _are_counters_known():
        raise Misfit(f"this Python hides the count of {type(iterator).__name__}")
    for counter, value in zip(counters, values, strict=True):
        counter.value = value


def recipe(iterator: Any) -> list[Any]:
    """The name of what makes such an iterator, its arguments and its state. Empty if unknown."""
    if type(iterator) is _READER:
        lines = next(filter(is_iterator, gc.get_referents(iterator)))
        dialect = tuple(getattr(iterator.dialect, name) for name in _DIALECT)
        return ["csv", (lines, *dialect), counts(iterator)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # From itertools, in Python 3.12.
        try:
            maker, arguments, *state = iterator.__reduce__()
        except TypeError:
            return _recipe_by_looking(iterator)
    name = getattr(maker, "__name__", "")
    is_known = MAKERS.get(name) is maker
    if maker is _TEE_BLOCK:  # Far down a chain of blocks, a list would be filled too late.
        arguments = arguments[0], tuple(arguments[1]), arguments[2]
    return [name, arguments, [each for each in state if each is not None]] if is_known else []


def _recipe_by_looking(iterator: Any) -> list[Any]:
    """From Python 3.14 on, itertools has no `__reduce__`."""
    if type(iterator) is itertools.count:
        with suppress(ValueError, SyntaxError):  # It may count in fractions.
            return ["count", ast.literal_eval(f"{repr(iterator)[5:-1]},)"), []]
    if type(iterator) is itertools.repeat:
        times = operator.length_hint(iterator, -1)
        return ["repeat", (gc.get_referents(iterator)[-1], *[times] * (times >= 0)), []]
    return []


class _Opened:
    """For a wrapper that calls `iter` on its argument, which may have that one start over."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def __iter__(self) -> Any:
        return self._iterator


def made(name: str, arguments: tuple[Any, ...], state: list[Any]) -> Any:
    if name == _TEE_BLOCK.__name__:
        return _TEE_BLOCK(arguments[0], list(arguments[1]), arguments[2])
    if name not in ("iter", "reversed", "repeat"):
        arguments = tuple(
            _Opened(e) if is_iterator(e) and not callable(e) else e for e in arguments
        )
    if name == "csv":
        iterator = csv.reader(arguments[0], **dict(zip(_DIALECT, arguments[1:], strict=True)))
    else:
        iterator = MAKERS[name](*arguments)
    _set_state(iterator, state)
    return iterator


def _set_state(iterator: Any, state: list[Any]) -> None:
    if type(iterator) is _READER:
        set_counts(iterator, state)
        return
    for each in state:
        is_tee = type(each) is tuple and type(each[0]) is _TEE_BLOCK
        if is_tee and each[1] > len(recipe(each[0])[1][1]):  # Python would crash.
            raise Misfit("it is a `tee`, and the items that it had read ahead were not stored")
        iterator.__setstate__(each)


def move_to(live: Any, wanted: Any) -> bool:
    """Bring `live` to the place of `wanted`, if both read the same things. Returns if they do."""
    if type(live) is not type(wanted) or type(live) in _DEQUE or not (now := recipe(live)):
        return False
    _, arguments, state = recipe(wanted)
    if type(live) is type(iter(range(0))):
        ahead = operator.length_hint(live) - operator.length_hint(wanted)
        if ahead < 0 or _rest(*now[1:])[ahead:] != _rest(arguments, state):
            return False
        next(itertools.islice(live, ahead, ahead), None)
        return True
    if [sys.maxsize] in (counts(live), counts(wanted)):
        # It has a step, or counts in fractions, and so keeps an object in place of a counter.
        is_alike = type(live) is itertools.count and counts(live) == counts(wanted)
        if is_alike := is_alike and now[1][1:] == arguments[1:]:
            set_field(live, min(fields(live)), arguments[0])
        return is_alike
    sources = [[a for a in each if type(a) is not int] for each in (now[1], arguments)]
    if len(sources[0]) != len(sources[1]) or not all(map(operator.is_, *sources)):
        return False
    if type(live) in _COUNTERS and now[1][2:] == arguments[2:]:  # An `islice` has more numbers.
        set_counts(live, counts(wanted))
        return True
    if [a for a in now[1] if type(a) is int] != [a for a in arguments if type(a) is int]:
        return False
    _set_state(live, state)
    return True


def _rest(arguments: tuple[range], state: list[int]) -> range:
    return arguments[0][sum(state) :]
