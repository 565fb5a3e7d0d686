"""The warning about variables that differ: which, where, how, and what to do."""

import io
import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from runmgr.messages import listed, number
from runmgr.resume.checks.looks import MEMOIZED, is_a
from runmgr.resume.checks.readings import Reading, number_in
from runmgr.resume.checks.survey import Survey
from runmgr.resume.checks.walk import Leaf, Root

_MOST_SHOWN = 12

Pairs = list[tuple[Leaf, Reading]]  # Values as they are, and as they were.


def describe(survey: Survey, found: Mapping[Root, Pairs], were_unset: bool) -> str:
    """The text of the warning, to follow "resumed at step 9, but"."""
    order = {root: index for index, root in enumerate(survey.variables())}
    roots = sorted(found, key=lambda root: order.get(root, len(order)))
    rows = [(r.name, f"({r.place})", _detail(survey, found[r], were_unset)) for r in roots]
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    lines = [f"  {a:{widths[0]}}  {b:{widths[1]}}  {c}" for a, b, c in rows[:_MOST_SHOWN]]
    if rest := rows[_MOST_SHOWN:]:
        lines.append(f"  and {listed(row[0] for row in rest)}")
    return "\n".join(["these variables are not as they were then:", *lines, *_advice(roots)])


def _detail(survey: Survey, found: Pairs, was_unset: bool) -> str:
    for leaf, then in found:
        if not (was_unset or math.isnan(then.number) or math.isnan(now := number_in(leaf))):
            was = int(then.number) if then.number.is_integer() else then.number
            texts = number(was), number(leaf.value)
            texts = (repr(was), repr(now)) if texts[0] == texts[1] else texts
            return f"{survey.shown(leaf)} was {texts[0]} and is {texts[1]}"
    leaf, then = found[0]
    if was_unset or leaf.value is None:
        return f"{survey.shown(leaf)} had a value, and starts again without one"
    if type(leaf.value) is MEMOIZED:
        return f"{survey.shown(leaf)} has lost the random values that it had cached"
    if is_a(leaf.value, io.IOBase):
        return f"{survey.shown(leaf)} is a file that is read from its start again"
    if is_a(leaf.value, nn.Module, Optimizer) and then.digest < 1000:
        return f"{survey.shown(leaf)} had {then.digest} hooks and has {leaf.digest}"
    if hasattr(type(leaf.value), "__next__"):
        return f"{survey.shown(leaf)} is an iterator that starts again"
    return f"other values in {survey.shown(leaf)}" if leaf.path else "other values"


def _advice(roots: Iterable[Root]) -> list[str]:
    names = dict.fromkeys(root.name for root in roots)
    tracked = {root.name for root in roots if root.place == "tracked"}
    objects = [root.name for root in roots if root.name not in tracked and _can_be_named(root)]
    remedy = "keep them in a dict, and pass that to run.restore."
    if objects:
        remedy = f"run.restore(..., {objects[0]}={objects[0]}), or keep them in a tracked dict."
    if len(tracked) == len(names):
        remedy = "add them to the object's state_dict, or keep them in a tracked dict."
    return [
        f"If training depends on them:  {remedy}",
        f"If it does not:               runmgr.untracked: [{', '.join(names)}]",
    ]


def _can_be_named(root: Root) -> bool:
    """Whether `restore` could update it in place. A tensor or an array is usually bound anew."""
    kind: Any = type(root.value)
    is_value = root.value is None or issubclass(kind, int | float | str | tuple | type | MEMOIZED)
    is_opaque = hasattr(kind, "__next__") or kind.__name__ in ("function", "module", "DataLoader")
    return not (is_value or is_opaque or hasattr(kind, "dtype") or root.name == "self")
