"""The variables of the user's running functions and modules, under names that outlast a process."""

import sys
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

import torch

from runmgr.credentials import is_withheld, may_occur_in
from runmgr.objects import frames, masking, parts, pending
from runmgr.usercode import is_our_file, is_users_file

_PASSING_ON = tuple(
    f"runmgr.{name}." for name in ("adopting", "attempt", "resume", "tracked", "objects", "run")
)


def stack() -> Iterator[FrameType]:
    """Innermost first, from whoever called `Run`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and f"{frame.f_globals.get('__name__')}.".startswith((*_PASSING_ON, "contextlib.")):
        frame = frame.f_back
    while frame:
        yield frame
        frame = frame.f_back


def variable_name(scope: str, frame: FrameType, variable: str) -> str:
    """As in `train():loss` for a local variable, and `__main__:best` for a global one."""
    is_local = frames.is_local(frame.f_code, variable)
    return f"{scope if is_local else frame.f_globals.get('__name__')}:{variable}"


def for_name(scope: str, offset: int) -> str:
    return f"{scope}:for {offset}"


def is_manager(name: str) -> bool:
    return f":{pending.MANAGER}" in name


def is_operand(name: str) -> bool:
    return f":{pending.OPERAND}" in name


class Variables:
    """Those of the function that entered the run, and of all that run inside it."""

    def __init__(self) -> None:
        """Call this as the run is entered."""
        self._outer = [frame.f_code for frame in stack()][::-1]
        self._entered_at = {frame.f_code: frame.f_lasti for frame in stack()}
        self._callers: set[CodeType] = set()
        self._at_loop: dict[str, tuple[CodeType, int]] = {}  # As the outermost loop began.
        self.at_break: dict[str, Any] | None = None  # Their frames may be gone by the next save.
        # By a loop's place in the code: the numbers that it left in variables, when it last ran.
        self.after_loops: dict[str, dict[str, Any]] = {}

    def begin_above(self, depth: int) -> None:
        """As if the run had been entered with only that many frames on the stack."""
        self._outer, self._entered_at = self._outer[:depth], {}

    def note_caller(self) -> None:
        """What calls restore, save or a loop is training code, wherever it is installed."""
        self._callers.add(next(stack()).f_code)

    def is_users(self, code: CodeType) -> bool:
        filename = code.co_filename
        return is_users_file(filename) or (code in self._callers and not is_our_file(filename))

    def frames(self) -> dict[str, FrameType]:
        """By the name of their scope, the outermost first."""
        running = list(stack())[::-1]
        pairs = zip(running, self._outer, strict=False)
        common = next((i for i, (f, code) in enumerate(pairs) if f.f_code is not code), None)
        common = min(len(running), len(self._outer)) if common is None else common
        found, counts = {}, Counter[str]()
        for frame in running[max(common - 1, 0) :]:
            if self.is_users(frame.f_code):
                counts[name := frame.f_code.co_qualname] += 1
                found[f"{name}({counts[name] - 1 or ''})"] = frame
        return found

    def read(self, only_live: bool = False) -> dict[str, Any]:
        """`only_live`: leave out those that neither the code ahead nor a resume's replay reads."""
        found = {}
        for scope, frame in self.frames().items():
            code, offset = self._at_loop.get(scope, (None, 0))
            offsets = {frame.f_lasti, offset if code is frame.f_code else frame.f_lasti}
            live = [frames.readable(frame.f_code, each) for each in offsets if only_live] or [None]
            for name, value in frames.variables(frame).items():
                if any(each is None or name in each for each in live):
                    found[variable_name(scope, frame, name)] = value
        return found

    def on_stacks(self) -> dict[str, Any]:
        """As in `train():with frozen`. Do not call this while a loop is being left."""
        found = ((scope, pending.read(frame)) for scope, frame in self.frames().items())
        return {f"{scope}:{name}": value for scope, own in found for name, value in own.items()}

    def assign(self, values: Mapping[str, Any]) -> list[str]:
        """Returns the names that no running code has."""
        left = dict(values)
        for scope, frame in self.frames().items():
            own = {}
            for name in list(left):
                variable = name.rpartition(":")[2]
                is_named = frames.is_local(
                    code := frame.f_code, variable
                ) or variable in frames.globals_of(code)
                if is_operand(name) and name == f"{scope}:{variable}":
                    pending.assign(frame, variable, left.pop(name))
                elif is_named and variable_name(scope, frame, variable) == name:
                    own[variable] = left.pop(name)
            if own:
                frames.assign(frame, own)
        return list(left)

    def entered_at(self, frame: FrameType) -> int:
        """Where this frame stood as the run was entered. A loop around that repeats whole runs."""
        return self._entered_at.get(frame.f_code, -1)

    def for_loops(self, frame: FrameType) -> dict[int, set[str]]:
        outer = frames.for_loops(frame.f_code, self.entered_at(frame))
        around = frames.for_loops(frame.f_code, frame.f_lasti)
        return {offset: names for offset, names in around.items() if offset not in outer}

    def turns(self, among: Container[str] | None = None) -> dict[str, Any]:
        """The numbers that the `for` loops around this place have given their variables."""
        found: dict[str, Any] = {}
        for scope, frame in self.frames().items():
            for offset, names in self.for_loops(frame).items():
                is_due = names and (among is None or for_name(scope, offset) in among)
                values = frames.variables(frame) if is_due else {}
                numbers = (name for name in names if type(values.get(name)) is int)
                found |= {variable_name(scope, frame, name): values[name] for name in numbers}
        return found

    def plain_loops(self, within_epoch: bool = False) -> Iterator[tuple[FrameType, int]]:
        """Where each `for` or `while` around this place begins, within the run or the epoch."""
        for scope, frame in self.frames().items():
            code, offset = self._at_loop.get(scope, (None, 0))
            begun = offset if within_epoch and code is frame.f_code else self.entered_at(frame)
            starts = frames.loop_starts(frame.f_code, frame.f_lasti)
            yield from ((frame, start) for start in starts if start > begun)

    # Around a loop.

    def begin_outermost(self) -> None:
        self.at_break = None
        self._at_loop = {scope: (f.f_code, f.f_lasti) for scope, f in self.frames().items()}

    def place(self) -> str:
        return " ".join(f"{scope}@{frame.f_lasti}" for scope, frame in self.frames().items())

    def before_loop(self) -> Callable[[], None]:
        """Call the result as the loop ends.

        A resume skips loops that have ended, but runs the code after them, which may read their
        totals. That code's effects are undone, so it needs only values on which it does not fail.
        """
        place = self.place()
        before = {
            k: v if parts.is_constant(v) else v == [] if type(v) is list else id(v)
            for k, v in self.read().items()
        }

        def note() -> None:
            found = self.after_loops[place] = {}
            for name, value in self.read(only_live=True).items():
                was = before.get(name, before)
                if type(value) is list and was is True and parts.are_constants(value):
                    found[name] = value[:]
                elif type(value) is torch.Tensor and not value.ndim and was != id(value):
                    found[name] = value.detach()
                elif parts.is_constant(value) and was is not value and not is_withheld(name, value):
                    found[name] = value
            for name, value in list(found.items()):
                if may_occur_in(masking.joined(value if type(value) is list else [value])):
                    del found[name]

        return note

    def skip_loop(self) -> None:
        values = self.after_loops.get(self.place(), {})
        # A constant's class may need more to be made than a copy would give it.
        own = {k: v[:] if type(v) is list else v for k, v in values.items()}
        self.assign({k: v.clone() if type(v) is torch.Tensor else v for k, v in own.items()})
