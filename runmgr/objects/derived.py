"""Numbers that the set-up computes from loaded state, as in `best = evaluate(model)`.

After `run.restore`, a resume would compute them from the checkpoint. So they get their first values
back, before training's changes do. We find them in the statements of the running functions.
"""

import dis
import itertools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from runmgr.objects import authors, frames, parts
from runmgr.objects.variables import Variables, for_name, variable_name

_CONTAINERS = list, tuple, set, dict
_DEEPEST = 16  # A list may hold itself.


class Target(NamedTuple):
    """What an assignment writes to: a variable, or an attribute such as `self.best`."""

    name: str  # As variables are named.
    value: Any
    owner: Any = None

    def put(self, first: Any, is_named: Callable[[Any], bool]) -> dict[str, Any]:
        """Returns the variable that is still to be assigned, if it is one."""
        if self.owner is not None:
            facet = parts.shape_of(type(self.owner)).attributes
            assert facet and facet.write
            facet.write(self.owner, self.name.rpartition(".")[2], first)
            return {}
        return {self.name: _filled(self.value, first, is_named)}


def _filled(live: Any, first: Any, is_named: Callable[[Any], bool]) -> Any:
    """In place, as others may hold the same containers. Those in a named object are loaded."""
    if type(live) is not type(first) or type(first) not in (list, set, dict):
        return first
    if type(first) is dict:
        first = {key: _filled(live.get(key), item, is_named) for key, item in first.items()}
    elif type(first) is list:
        first = [*map(_filled, live, first, itertools.repeat(is_named)), *first[len(live) :]]
    if not is_named(live):
        parts.set_items(live, first)
    return live


class Sources(NamedTuple):
    is_loaded: Callable[[Any], bool]
    leads_to_loaded: Callable[[Any], bool]


def are_numbers(value: Any, depth: int = 0) -> bool:
    """Texts are left out: they are mostly names of folders and devices, or may be secrets."""
    if type(value) not in _CONTAINERS:
        return issubclass(type(value), int | float | np.number)
    if depth == _DEEPEST or (type(value) is dict and not parts.are_constants(value)):
        return False
    inner = value.values() if type(value) is dict else value
    return all(are_numbers(each, depth + 1) for each in inner)


def _assignments(
    variables: Variables, scope: str, frame: FrameType, sources: Sources, read: list[Target]
) -> Iterator[tuple[int, list[Target], list[Target]]]:
    """For each one up to here: its offset, what it writes, and what it has read.

    The last is the running statement, which writes nothing yet.
    """
    values, has_loaded, inlined_until = frames.variables(frame), False, 0
    receiver: list[Target] | None = None  # What the statement begins with: `history.append(...)`.
    steps = [each for each in dis.get_instructions(frame.f_code) if each.opname != "EXTENDED_ARG"]
    for step, second, third in zip(steps, steps[1:], steps[2:], strict=False):
        if step.offset > frame.f_lasti:
            break
        loads, stores = (
            [Target(variable_name(scope, frame, n), values[n]) for n in names if n in values]
            for names in _accesses(step)
        )
        is_attribute = has_loaded and step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
        if step.offset in variables.for_loops(frame):  # It counts as assigned its iterator.
            yield step.offset, [Target(for_name(scope, step.offset), 0)], read
        elif step.opname in ("POP_TOP", "STORE_SUBSCR"):
            changed = (receiver or []) if step.opname == "POP_TOP" else read
            stores = [each for each in changed if type(each.value) in _CONTAINERS][-1:]
        elif is_attribute and (inner := _attributes(read[-1], sources).get(step.argval)):
            read.pop()
            (stores if step.opname == "STORE_ATTR" else loads).append(inner)
        if stores:
            yield step.offset, stores, read
        receiver = loads if receiver is None and step.opname.startswith("LOAD") else receiver
        has_more = second.opname.startswith(("STORE", "UNPACK")) or third.opname == "STORE_ATTR"
        if step.opname == "LOAD_FAST_AND_CLEAR":  # A comprehension, from Python 3.12 on.
            loop = next(s for s in steps if s.opname == "FOR_ITER" and s.offset > step.offset)
            inlined_until = max(inlined_until, loop.argval + 2 * (sys.version_info >= (3, 13)))
        has_more |= step.offset <= inlined_until
        if step.opname.startswith(("STORE", "POP_TOP")) and not has_more:  # As `a, b = ...` has.
            read, receiver = [], None
        receiver = None if "JUMP" in step.opname else receiver
        read = read + loads
        has_loaded = bool(loads)
    yield frame.f_lasti, [], read


def _accesses(step: dis.Instruction) -> tuple[Collection[str], Collection[str]]:
    """A comprehension or a `lambda` reads for the statement that it stands in."""
    if type(step.argval) is CodeType:
        return (*step.argval.co_freevars, *frames.globals_of(step.argval)), ()
    return frames.accesses(step)


def _attributes(holder: Target, sources: Sources) -> dict[str, Target]:
    """Empty for a loaded object, since all that is in one is loaded."""
    own = {} if sources.is_loaded(holder.value) else parts.own_attributes(holder.value)
    return {k: Target(f"{holder.name}.{k}", v, holder.value) for k, v in own.items()}


def _numbers_in(written: Target, sources: Sources) -> list[Target]:
    """Itself, or the attributes of an object such as `Stopper(best=evaluate(model))`."""
    found, kind = [written], type(written.value)
    if (
        parts.is_plain(kind)
        and authors.is_users(kind)
        and not sources.leads_to_loaded(written.value)
    ):
        found = list(_attributes(written, sources).values())
    return [each for each in found if are_numbers(each.value) and _can_be_put(each)]


def _can_be_put(target: Target) -> bool:
    is_filled = target.owner is None and type(target.value) is not tuple
    return is_filled or parts.is_constant(target.value)


def find(
    variables: Variables, begun: Mapping[CodeType, int], sources: Sources
) -> dict[str, Target]:
    """`begun`: where each frame stood at the first `restore`."""
    found, read = dict[str, Target](), list[Target]()
    for scope, frame in variables.frames().items():
        # A parameter is one if the caller has passed one. Python shares its small whole numbers.
        passed = {id(e.value) for e in found.values() if not isinstance(e.value, int)}
        for name, value in frames.own_variables(frame).items() if passed else ():
            if id(value) in passed:
                key = variable_name(scope, frame, name)
                found[key] = Target(key, value)
        # A comprehension in a frame of its own is a part of its caller's statement.
        given = read if frame.f_code.co_varnames[:1] == (".0",) else []
        for offset, written, read in _assignments(variables, scope, frame, sources, given):
            is_late = offset > begun.get(frame.f_code, -1)
            due = [e for each in written if is_late for e in _numbers_in(each, sources)]
            if due and any(e.name in found or sources.leads_to_loaded(e.value) for e in read):
                found |= {each.name: each for each in due}
    return found
