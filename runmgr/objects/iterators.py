"""The place of an iterator: one that is written in C, or a generator."""

import ast
import ctypes
import functools
import gc
import itertools
import operator
import sys
import warnings
from collections import deque
from contextlib import suppress
from types import GeneratorType
from typing import Any

from runmgr.errors import Misfit
from runmgr.objects import frames, pending, stacks

_MOST_TURNS = 10_000  # Of a generator, on the way to the `yield` at which it stood.

# Iterators that are written in C.

# A resume fills a deque anew, which ends these.
_DEQUE: tuple[type, ...] = type(iter(deque())), type(reversed(deque()))
MAKERS: dict[str, Any] = {
    each.__name__: each
    for each in (iter, reversed, enumerate, zip, map, filter, *_DEQUE, *vars(itertools).values())
    if each is iter or (isinstance(each, type) and hasattr(each, "__next__"))
}
# Python has no way to set these counts. They are the words at these places after the header.
_COUNTERS: dict[type, tuple[int, ...]] = {
    enumerate: (0,),
    itertools.count: (0,),
    itertools.islice: (1, 4),
}


def _word(value: Any, place: int) -> ctypes.c_ssize_t:
    return ctypes.c_ssize_t.from_address(id(value) + object.__basicsize__ + place * stacks.WORD)


def _counters(iterator: Any) -> list[ctypes.c_ssize_t]:
    return [_word(iterator, place) for place in _COUNTERS.get(type(iterator), ())]


def limit(sliced: Any) -> ctypes.c_ssize_t:
    """The `stop` of an `islice`, if its counts are known."""
    return _word(sliced, 2)


def swap(holder: Any, old: Any, new: Any) -> None:
    """Replace a part of a tuple, or of an iterator."""
    count = (object.__sizeof__(holder) - object.__basicsize__) // stacks.WORD
    words = (_word(holder, place) for place in range(count))
    stacks.write(next(word for word in words if word.value == id(old)), old, new)


@functools.cache
def _are_counters_known() -> bool:
    next(sliced := itertools.islice(itertools.repeat(0), 4, 99, 7))
    probes: Any = enumerate((), 23), itertools.count(29), sliced
    words = [*(each for probe in probes for each in _counters(probe)), limit(sliced)]
    return [each.value for each in words] == [23, 29, 11, 5, 99]


def counts(iterator: Any) -> list[int]:
    """How far an `enumerate`, a `count` or an `islice` has counted."""
    return [each.value for each in _counters(iterator)] if _are_counters_known() else []


def set_counts(iterator: Any, values: list[int]) -> None:
    if len(values) != len(counters := _counters(iterator)) or not _are_counters_known():
        raise Misfit(f"this Python hides the count of {type(iterator).__name__}")
    for counter, value in zip(counters, values, strict=True):
        counter.value = value


def recipe(iterator: Any) -> list[Any]:
    """The name of what makes such an iterator, its arguments and its state. Empty if unknown."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # From itertools, in Python 3.12.
        try:
            maker, arguments, *state = iterator.__reduce__()
        except TypeError:
            return _recipe_by_looking(iterator)
    name = getattr(maker, "__name__", "")
    is_known = MAKERS.get(name) is maker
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


def made(name: str, arguments: tuple[Any, ...], state: list[Any]) -> Any:
    iterator = MAKERS[name](*arguments)
    for each in state:
        iterator.__setstate__(each)
    return iterator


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
            swap(live, gc.get_referents(live)[-2], arguments[0])
        return is_alike
    sources = [[a for a in each if type(a) is not int] for each in (now[1], arguments)]
    if len(sources[0]) != len(sources[1]) or not all(map(operator.is_, *sources)):
        return False
    if type(live) in _COUNTERS and now[1][2:] == arguments[2:]:  # An `islice` has more numbers.
        set_counts(live, counts(wanted))
        return True
    if [a for a in now[1] if type(a) is int] != [a for a in arguments if type(a) is int]:
        return False
    for each in state:
        live.__setstate__(each)
    return True


def _rest(arguments: tuple[range], state: list[int]) -> range:
    return arguments[0][sum(state) :]


# Generators.


def variables_of(generator: GeneratorType) -> dict[str, Any]:
    """Those that it can still read. One that is running is among the program's frames instead."""
    if generator.gi_running or (frame := generator.gi_frame) is None:
        return {}
    live = frames.readable(frame.f_code, frame.f_lasti)
    own = {k: v for k, v in frames.own_variables(frame).items() if live is None or k in live}
    held = set(map(id, own.values()))
    # A manager cannot be replaced, so it is left to a variable that has it.
    rest = pending.read(frame, generator).items()
    return own | {k: v for k, v in rest if not (k.startswith(pending.MANAGER) and id(v) in held)}


def assign(generator: GeneratorType, name: str, value: Any) -> None:
    if (frame := generator.gi_frame) is not None and name.isidentifier():
        frames.assign(frame, {name: value})
    elif frame is not None:
        pending.assign(frame, name, value)


def loops_of(generator: GeneratorType) -> list[Any]:
    """The iterators that its `for` loops are reading."""
    if generator.gi_running or generator.gi_frame is None:
        return []
    named = set(map(id, frames.own_variables(generator.gi_frame).values()))
    held = gc.get_referents(generator)
    return [each for each in held if hasattr(type(each), "__next__") and id(each) not in named]


def set_loops(generator: GeneratorType, loops: list[Any]) -> None:
    if list(map(id, now := loops_of(generator))) == list(map(id, loops)):
        return
    frame = generator.gi_frame
    stack = list(map(id, stacks.values(frame, generator))) if frame else []
    are_alike = len(now) == len(loops) and all(hasattr(type(each), "__next__") for each in loops)
    if not (frame and are_alike and set(map(id, now)) <= set(stack)):
        raise Misfit("it is a generator, in a loop that cannot be brought to its place")
    for old, new in zip(now, loops, strict=True):
        stacks.replace(frame, stack.index(id(old)), new)


def offset_of(generator: GeneratorType) -> int | str:
    if generator.gi_running:
        return "running"
    return "ended" if generator.gi_frame is None else generator.gi_frame.f_lasti


def advance(generator: GeneratorType, offset: int | str) -> None:
    """Run it to the same `yield`. Its variables and loops are put back after that."""
    if offset == "ended":
        generator.close()
    for _ in range(_MOST_TURNS):
        if offset_of(generator) in (offset, "ended", "running"):
            break
        next(generator, None)
    if offset_of(generator) != offset:
        raise Misfit("it is a generator that does not come to the same `yield` again")
