"""Calling `set_epoch` for users who do not, without overriding the calls of those who do.

A call leaves no trace if its value is the default, and it comes before `run.steps` has seen the
data. So for the length of an attempt, every class's `set_epoch` takes a note of its calls.
"""

import functools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from runmgr import patching
from runmgr.objects import names
from runmgr.objects.loaders.components import attributes, parts


@dataclass
class Calls:
    """What has been done with one object's `set_epoch`."""

    is_users: bool = False
    first: int | None = None  # The user's values, where they are whole numbers.
    latest: int | None = None
    given: int | None = None  # The last value from anyone.
    is_running: bool = False
    is_live: bool = False  # Whether it was made or called by code that is not being replayed.


class _Patched:
    """The methods that have been replaced, and the calls that they have seen."""

    def __init__(self) -> None:
        self.attempts = 0
        self.patches, self.patched = ExitStack(), set[tuple[type, str]]()
        self.calls: dict[int, Calls] = {}
        self.is_live: Callable[[], bool] = lambda: True
        self.modules = 0  # The size of `sys.modules` at the last search through all classes.
        self.giving: Any = None  # The object whose `set_epoch` we are calling.


_watch = _Patched()


def has_set_epoch(value: Any) -> bool:
    return hasattr(type(value), "set_epoch")


def calls_of(value: Any) -> Calls:
    if (calls := _watch.calls.get(id(value))) is None:
        calls = Calls()
        with suppress(TypeError):
            weakref.finalize(value, _watch.calls.pop, id(value), None)
            _watch.calls[id(value)] = calls
    return calls


def _is_from_the_data() -> bool:
    """Whether the call comes from the data's own iteration, as in Accelerate's loaders."""
    frame: types.FrameType | None = sys._getframe(2)
    while frame:
        if frame.f_globals.get("__package__") == __package__:
            if frame.f_globals["__name__"] != __name__:
                return True
        elif frame.f_code.co_name == "__iter__":
            owner = frame.f_locals.get("self")
            if has_set_epoch(owner) or issubclass(type(owner), DataLoader):
                return True
        frame = frame.f_back
    return False


def _is_allowed(owner: Any, arguments: list[Any]) -> bool:
    calls, value = calls_of(owner), None
    with suppress(TypeError, ValueError):
        (value,) = map(operator.index, arguments)
    if _watch.giving is not None:
        if calls.is_users and owner is not _watch.giving:
            return False  # A wrapper is passing our value on.
    elif not _is_from_the_data():
        calls.first = value if calls.first is None else calls.first
        calls.is_users, calls.latest, calls.is_live = True, value, _watch.is_live()
    calls.given = value
    return True


def _noting(set_epoch: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(set_epoch)
    def noted(self: Any, *arguments: Any, **keywords: Any) -> Any:
        calls = calls_of(self)
        is_nested = calls.is_running  # By way of `super()`.
        if not (is_nested or _is_allowed(self, [*arguments, *keywords.values()])):
            return None
        calls.is_running = True
        try:
            return set_epoch(self, *arguments, **keywords)
        finally:
            calls.is_running = is_nested

    return noted


def _meeting(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def met(self: Any, *arguments: Any, **keywords: Any) -> None:
        init(self, *arguments, **keywords)
        _watch_all()
        held = attributes(self)
        if not has_set_epoch(self):
            calls_of(self).is_live = _watch.is_live()
        for value in (self, held.get("dataset"), held.get("sampler"), held.get("batch_sampler")):
            if has_set_epoch(value) and id(value) not in _watch.calls:
                watch(parts(value))  # Its class may have been defined during the attempt.
                if not _is_set(value):
                    calls_of(value).is_live = _watch.is_live()

    return met


def _replace(kind: type, name: str, wrap: Callable[[Any], Any]) -> None:
    original = vars(kind).get(name)
    if type(original) is types.FunctionType and (kind, name) not in _watch.patched:
        with suppress(TypeError, AttributeError):
            _watch.patches.enter_context(patching.replaced(kind, name, wrap(original)))
            _watch.patched.add((kind, name))


def watch(values: Iterable[Any]) -> None:
    for kind in {type(value) for value in values if _watch.attempts and has_set_epoch(value)}:
        for base in kind.__mro__:
            _replace(base, "set_epoch", _noting)


def kinds_with_set_epoch() -> list[type]:
    return [kind for kind in names.descendants(object) if "set_epoch" in vars(kind)]


def _watch_all() -> None:
    """Watch every class's `set_epoch`. Repeated after imports, which may bring new classes."""
    if _watch.attempts and _watch.modules != len(sys.modules):
        _watch.modules = len(sys.modules)
        for kind in kinds_with_set_epoch():
            _replace(kind, "set_epoch", _noting)


@contextmanager
def watching() -> Iterator[None]:
    if not _watch.attempts:
        for calls in list(_watch.calls.values()):
            calls.is_live = False
    _watch.attempts += 1
    try:
        _replace(DataLoader, "__init__", _meeting)
        _watch.modules = 0
        _watch_all()
        yield
    finally:
        _watch.attempts -= 1
        if not _watch.attempts:
            _watch.patches.close()
            _watch.patched, _watch.is_live = set(), lambda: True


def expect_replay(is_live: Callable[[], bool]) -> None:
    _watch.is_live = is_live


def _is_set(value: Any) -> bool:
    epoch = attributes(value).get("epoch")
    return type(epoch) is int and epoch > 0 and epoch != calls_of(value).given


def note_earlier_call(value: Any) -> None:
    """Detect a call from before the attempt, by the `epoch` attribute that it left."""
    calls = calls_of(value)
    if calls.given is None and _is_set(value):
        calls.is_users = True
        calls.first = calls.latest = calls.given = attributes(value)["epoch"]


def make_up_for(value: Any, first: int | None, latest: int | None) -> None:
    """Take over the user's calls from before the checkpoint, which a replay may not repeat."""
    calls = calls_of(value)
    if not calls.is_live and (not calls.is_users or calls.latest == first):
        calls.is_users, calls.latest = True, latest
    calls.first = first


def give(value: Any, epoch: int) -> None:
    before, _watch.giving = _watch.giving, value
    try:
        value.set_epoch(epoch)
    finally:
        _watch.giving = before
    calls_of(value).given = epoch
