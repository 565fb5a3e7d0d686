"""What the first lines of the running `for` statements have made, and autocast's mode.

A resume runs those lines again, but on other state: the set-up's or the checkpoint's. So it may get
other items from `sorted(tasks, key=loss)` or `rng.permutation(n)`. No variable holds them, so they
are found on the stack, and put back there. What cannot be stored, such as the place in a folder's
listing, stays as the resume has made it.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Container, Iterator
from types import FrameType, GeneratorType
from typing import Any, NamedTuple

import torch

from runmgr.credentials import is_certain, is_withheld
from runmgr.errors import Misfit
from runmgr.objects import authors, frames, instances, iterators, parts, services, stacks
from runmgr.objects.iterators import is_iterator
from runmgr.objects.variables import Variables, for_name
from runmgr.usercode import is_our_file, is_users_file

_RANGE = type(iter(range(0)))
_COUNTS, _AUTOCAST = " counts", "torch:autocast"
OTHER_ITEMS = "its first line has made other items, which runmgr cannot replace"
Put = Callable[[Any], None]


class Slot(NamedTuple):
    value: Any
    replace: Put | None  # Without one, the value must be the same.

    def put(self, value: Any) -> None:
        if value is self.value or _have_same_rest(self.value, value):
            return
        if self.replace and _fits(self.value, value):
            self.replace(value)
        elif not _is_same(self.value, value):
            raise Misfit(OTHER_ITEMS)


class _For(NamedTuple):
    name: str
    calls: tuple[int, ...]  # Where each frame above stands.
    frame: FrameType
    offset: int


class Headers:
    """Those of all running loops.

    The outermost `for` around the first loop is the set-up's, so it stays as today's code has it.
    Of that one we store only the user's own iterator, what has changed, and items that come from
    loaded state.
    """

    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        self._set_up: tuple[str, tuple[int, ...]] | None = None
        self._first: dict[str, Any] = {}  # The constants among its parts.
        self._is_derived = False

    def _loops(self) -> Iterator[_For]:
        """The outermost first, without those that repeat whole runs."""
        calls: tuple[int, ...] = ()
        for scope, frame in self._variables.frames().items():
            for offset in self._variables.for_loops(frame):
                yield _For(for_name(scope, offset), calls, frame, offset)
            calls += (frame.f_lasti,)

    def note_set_up(self, derived: Container[str]) -> None:
        first, outermost = next(self._loops(), None), next(self._variables.plain_loops(), None)
        if first and outermost == (first.frame, first.offset):  # A `while` would begin it anew.
            self._set_up, self._is_derived = first[:2], first.name in derived
            own = {name: each.value for name, each in _slots_of(first).items()}
            self._first = {name: each for name, each in own.items() if parts.is_constant(each)}

    def left_to_the_code(self) -> list[str]:
        """The loops whose variables a resume does not put back."""
        return [e.name for e in self._loops() if e[:2] == self._set_up and not self._due(e)]

    def _due(self, loop: _For, apart: Container[int] = ()) -> dict[str, Any]:
        found = {name: each.value for name, each in _slots_of(loop, apart).items()}
        return {
            k: v for k, v in found.items() if loop[:2] != self._set_up or self._may_differ(k, v)
        }

    def _may_differ(self, name: str, value: Any) -> bool:
        if is_iterator(value) and not _is_builtin(value):
            return True
        if type(value) is _RANGE or name.endswith(_COUNTS):  # The replay moves them on.
            return False
        is_given = is_iterator(value) or callable(value)
        return self._is_derived or not (
            is_given or _is_same(self._first.get(name, instances.ABSENT), value)
        )

    def to_store(self, apart: Container[int]) -> dict[str, Any]:
        """`apart`: the ids of the iterators that are put back in another way."""
        found = {k: v for each in self._loops() for k, v in self._due(each, apart).items()}
        return found | {_AUTOCAST: _autocast()}

    def withheld(self) -> list[str]:
        """The variables for whose name alone a loop's items are not stored."""
        found = (pair for each in self._loops() for pair in _credentials(each).items())
        return [name for name, value in found if not is_certain(value)]

    def slots(self, apart: Container[int]) -> dict[str, dict[str, Slot]]:
        """By the name of their loop, with which their own names begin."""
        found = {each.name: _slots_of(each, apart) for each in self._loops()}
        return found | {_AUTOCAST: {_AUTOCAST: Slot(_autocast(), _set_autocast)}}


def _slots_of(loop: _For, apart: Container[int] = ()) -> dict[str, Slot]:
    index = stacks.heights(loop.frame.f_code)[loop.offset] - 1
    if not (above := stacks.values(loop.frame)[index:]) or _credentials(loop):
        return {}
    is_running = frames.is_in_for(loop.frame) and len(above) == 1
    replace = functools.partial(stacks.replace, loop.frame, index)
    return dict(_slots(loop.name, above[0], None if is_running else replace, apart))


def _slots(
    name: str, value: Any, replace: Put | None, apart: Container[int]
) -> Iterator[tuple[str, Slot]]:
    """A wrapper such as `zip` or `tqdm` may be running, so only what it holds is replaced."""
    if id(value) in apart and is_iterator(value):
        return
    if type(value) is GeneratorType and not value.gi_running and (frame := value.gi_frame):
        file = frame.f_code.co_filename
        if services.is_listed(frame.f_globals.get("__name__", "")) and not is_our_file(file):
            # It adds nothing to the name, as a bar may be there only on a terminal.
            held = (e for e in enumerate(stacks.values(frame, value)) if is_iterator(e[1]))
            for index, inner in itertools.islice(held, 1):
                put = functools.partial(stacks.replace, frame, index)
                yield from _slots(name, inner, put, apart)
        elif replace and is_users_file(file):
            yield name, Slot(value, replace)
    elif _is_builtin(value) and (own := _held_by(value)):
        name = f"{name} {type(value).__name__}"
        if counts := iterators.counts(value):
            counts += [iterators.limit(value).value] if type(value) is itertools.islice else []
            yield name + _COUNTS, Slot(tuple(counts), functools.partial(_set_counts, value))
        for key, each in own.items():
            yield from _slots(name + key, *each, apart) if each.replace else [(name + key, each)]
    elif replace and (not is_iterator(value) or _can_be_stored(value)):
        yield name, Slot(value, replace)


def _credentials(loop: _For) -> dict[str, str]:
    names = frames.for_targets(loop.frame.f_code, loop.offset)
    values = frames.variables(loop.frame) if names else {}
    return {name: values[name] for name in names if is_withheld(name, values.get(name))}


def _fits(live: Any, value: Any) -> bool:
    """Python would crash on anything else."""
    if type(live) in (list, tuple):
        return type(value) is type(live) and len(value) == len(live)
    return is_iterator(value) or not is_iterator(live)


def _is_builtin(iterator: Any) -> bool:
    return parts.shape_of(type(iterator)).role is parts.Treatment.ITERATOR


def _can_be_stored(iterator: Any) -> bool:
    if _is_builtin(iterator):
        return bool(iterators.recipe(iterator))
    return parts.is_plain(type(iterator)) and authors.is_users(type(iterator))


def _field(holder: Any, place: int, value: Any, is_fixed: bool) -> Slot:
    return Slot(value, None if is_fixed else functools.partial(iterators.set_field, holder, place))


def partners(wrapper: Any) -> list[Slot]:
    """The iterators that a `zip` or the like reads."""
    row, found = iterators.paired(wrapper) if type(wrapper) in iterators.PAIRING else ((), {})
    return [_field(row, place, each, each is iterators.ENDED) for place, each in found.items()]


def _held_by(wrapper: Any) -> dict[str, Slot]:
    """Its parts. Empty if it can be stored whole, and wraps nothing."""
    own = {} if hasattr(wrapper, "__length_hint__") else iterators.fields(wrapper)
    if type(wrapper) in (*iterators.PAIRING, enumerate):  # They keep their last result in a tuple.
        own = {place: each for place, each in own.items() if type(each) is not tuple}
    found = {f"[{index}]": each for index, each in enumerate(partners(wrapper))}
    is_wrapper = bool(found) or any(map(is_iterator, own.values()))
    if not is_wrapper and iterators.recipe(wrapper):
        return {}
    for place, each in own.items():  # A `product` and the like have indices into their tuples.
        found[f".{place}"] = _field(wrapper, place, each, not is_wrapper and type(each) is tuple)
    return found


def _set_counts(wrapper: Any, counts: tuple[int, ...]) -> None:
    if type(wrapper) is itertools.islice:
        counts, iterators.limit(wrapper).value = counts[:-1], counts[-1]
    iterators.set_counts(wrapper, counts)


def _have_same_rest(live: Any, built: Any) -> bool:
    """A dict's iterator is built as one over a list, which would miss later changes of values."""
    if type(live) is type(built) or not is_iterator(live):
        return False
    rests = [iterators.recipe(each)[1:2] for each in (live, built) if _is_builtin(each)]
    return len(rests) == 2 and bool(rests[0]) and _is_same(*rests)


def _is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if a is iterators.ENDED:
        return not operator.length_hint(b)
    if type(a) in (list, tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return parts.is_constant(a) and bool(a == b)


def _autocast() -> tuple[tuple[str, bool, torch.dtype], ...]:
    devices = "cpu", "cuda"
    return tuple((e, torch.is_autocast_enabled(e), torch.get_autocast_dtype(e)) for e in devices)


def _set_autocast(modes: tuple[tuple[str, bool, torch.dtype], ...]) -> None:
    for device, is_enabled, dtype in modes:
        torch.set_autocast_enabled(device, is_enabled)
        torch.set_autocast_dtype(device, dtype)
