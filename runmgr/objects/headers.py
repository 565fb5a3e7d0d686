"""What the first lines of the running `for` statements have made, and autocast's mode.

A resume runs those lines again, but on other state: the set-up's or the checkpoint's. So it may get
other items from `sorted(tasks, key=loss)` or `rng.permutation(n)`. No variable holds them, so they
are found on the stack, and put back there. What cannot be stored, such as the place in a folder's
listing, stays as the resume has made it.
"""

import functools
import gc
import itertools
from collections.abc import Callable, Container, Iterator
from types import FrameType, GeneratorType
from typing import Any, NamedTuple

import torch

from runmgr.credentials import is_credential
from runmgr.objects import frames, iterators, parts, services, stacks
from runmgr.objects.variables import Variables, for_name
from runmgr.usercode import is_users_file

_RANGE = type(iter(range(0)))
Put = Callable[[Any], None]


class Slot(NamedTuple):
    value: Any
    replace: Put

    def put(self, value: Any) -> None:
        fits = _family(value) == _family(self.value)  # Python would crash on anything else.
        if fits and value is not self.value and not _have_same_rest(self.value, value):
            self.replace(value)


class _For(NamedTuple):
    name: str
    calls: tuple[int, ...]  # Where each frame above stands.
    frame: FrameType
    offset: int


class Headers:
    """Those of all running loops.

    The outermost `for` around the first loop is the set-up's, so it stays as today's code has it.
    Of that one we store only the user's own iterator, and items that come from loaded state.
    """

    def __init__(self, variables: Variables) -> None:
        self.are_due = False  # Whether the code and its hyperparameters are the checkpoint's.
        self._variables = variables
        self._set_up: tuple[str, tuple[int, ...]] | None = None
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

    def left_to_the_code(self) -> list[str] | None:
        """The loops whose variables a resume does not put back. None stands for all."""
        if not self.are_due:
            return None
        return [e.name for e in self._loops() if e[:2] == self._set_up and not self._slots_of(e)]

    def _slots_of(self, loop: _For) -> dict[str, Slot]:
        index = stacks.heights(loop.frame.f_code)[loop.offset] - 1
        if not (above := stacks.values(loop.frame)[index:]) or _gives_credentials(loop):
            return {}
        is_running = frames.is_in_for(loop.frame) and len(above) == 1
        replace = functools.partial(stacks.replace, loop.frame, index)
        found = _slots(loop.name, above[0], None if is_running else replace)
        return {k: v for k, v in found if loop[:2] != self._set_up or self._may_differ(v.value)}

    def _may_differ(self, value: Any) -> bool:
        is_lazy = _is_iterator(value) and not _is_builtin(value)
        return is_lazy or (self._is_derived and type(value) not in (_RANGE, tuple))

    def slots(self) -> dict[str, Slot]:
        found = {k: v for each in self._loops() for k, v in self._slots_of(each).items()}
        return found | {"torch:autocast": Slot(_autocast(), _set_autocast)}


def _slots(name: str, value: Any, replace: Put | None) -> Iterator[tuple[str, Slot]]:
    """A wrapper such as `zip` or `tqdm` may be running, so only what it holds is replaced."""
    if type(value) is GeneratorType and not value.gi_running and (frame := value.gi_frame):
        if services.is_listed(frame.f_globals.get("__name__", "")) and not _is_ours(frame):
            for index, inner in enumerate(stacks.values(frame, value)):
                if _is_iterator(inner):
                    put = functools.partial(stacks.replace, frame, index)
                    yield from _slots(f"{name} {index}", inner, put)
        elif replace and is_users_file(frame.f_code.co_filename):
            yield name, Slot(value, replace)
    elif _is_builtin(value) and (held := _held_by(value)):
        if counts := iterators.counts(value):
            counts += [iterators.limit(value).value] if type(value) is itertools.islice else []
            yield name, Slot(tuple(counts), functools.partial(_set_counts, value))
        for index, (holder, inner) in enumerate(held):
            put = functools.partial(iterators.swap, holder, inner)
            yield from _slots(f"{name} {index}", inner, put)
    elif replace and (not _is_iterator(value) or _can_be_stored(value)):
        yield name, Slot(value, replace)


def _gives_credentials(loop: _For) -> bool:
    names = frames.for_loops(loop.frame.f_code, loop.frame.f_lasti)[loop.offset]
    values = frames.variables(loop.frame) if names else {}
    return any(is_credential(name, values.get(name)) for name in names)


def _is_ours(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("runmgr.")


def _is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__")


def _family(value: Any) -> Any:
    return "iterator" if _is_iterator(value) else "function" if callable(value) else type(value)


def _is_builtin(iterator: Any) -> bool:
    return parts.shape_of(type(iterator)).role is parts.Treatment.ITERATOR


def _can_be_stored(iterator: Any) -> bool:
    if _is_builtin(iterator):
        return bool(iterators.recipe(iterator))
    return parts.is_plain(type(iterator)) and parts.is_users(type(iterator))


def _held_by(wrapper: Any) -> list[tuple[Any, Any]]:
    """Its parts, each after what holds it. Empty if it can be stored whole, and wraps nothing."""
    own = [] if hasattr(wrapper, "__length_hint__") else gc.get_referents(wrapper)
    found = [
        (wrapper, each) for each in own if type(each) is not tuple and each is not type(wrapper)
    ]
    found += [(row, e) for row in own if type(row) is tuple for e in row if _is_iterator(e)]
    is_wrapper = any(_is_iterator(each) for _, each in found)
    return found if is_wrapper or (found and not iterators.recipe(wrapper)) else []


def _set_counts(wrapper: Any, counts: tuple[int, ...]) -> None:
    if type(wrapper) is itertools.islice:
        counts, iterators.limit(wrapper).value = counts[:-1], counts[-1]
    iterators.set_counts(wrapper, list(counts))


def _have_same_rest(live: Any, built: Any) -> bool:
    """A dict's iterator is built as one over a list, which would miss later changes of values."""
    if type(live) is type(built) or not _is_iterator(live):
        return False
    return _is_same(iterators.recipe(live)[1], iterators.recipe(built)[1])


def _is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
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
