"""The check on variables: what they were at the checkpoint, against what they are on the resume."""

import math
import re
import struct
import time
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
from torch import nn
from torch.utils.data import Dataset

from runmgr.config.hparams import Change
from runmgr.messages import listed, number
from runmgr.origins import is_users_file
from runmgr.resume.checks import derived
from runmgr.resume.checks.samples import hashed
from runmgr.resume.checks.source import is_probed, sets_before_use, source_of
from runmgr.resume.checks.survey import Survey
from runmgr.resume.checks.walk import Leaf, Root, Sort, is_a

_ENTRY = struct.Struct("<QQd??")
_CACHE = re.compile(r"cache|memo(?!r)", re.IGNORECASE)
_MOST_SHOWN = 12


class Then(NamedTuple):
    """What a checkpoint knows of one value."""

    digest: int
    number: float  # NaN unless it was a number.
    has_moved: bool  # Since the attempt's first loop began.
    is_recent: bool  # Whether it could have been a reading of the monotonic clock.


class Differences(NamedTuple):
    """What a comparison has found."""

    text: str | None  # A warning.
    printed: list[str]  # Variables that differ, but are only printed.


def is_exempt(patterns: Sequence[str], *names: str) -> bool:
    """Whether the setting `untracked` covers one of these names, or something that holds it."""
    return "all" in patterns or any(
        fnmatchcase(name, pattern)
        or name == pattern
        or name.startswith((f"{pattern}.", f"{pattern}["))
        for name in names
        for pattern in patterns
    )


def _number(leaf: Leaf) -> float:
    is_number = type(leaf.value) in (int, float) or is_a(leaf.value, np.integer, np.floating)
    return (
        float(leaf.value)
        if leaf.sort is Sort.NUMBER and is_number and abs(leaf.value) < 1e300
        else math.nan
    )


def _words(leaf: Leaf) -> list[str]:
    parts = (part[1:] if isinstance(part, str) else part[0] for part in leaf.path)
    return [leaf.root.name, *(part for part in parts if isinstance(part, str))]


def _as_given(key: str, leaf: Leaf) -> tuple[str, int]:
    """By its last name alone, under which it is usually passed on to other functions."""
    last = leaf.path[-1] if leaf.path else leaf.root.name
    name = last.lstrip(".") if isinstance(last, str) else last[0]
    return name if isinstance(name, str) else key, leaf.digest


class Variables:
    """What this attempt's variables started from, and what the checkpoint's were."""

    def __init__(self, untracked: Sequence[str], changes: Sequence[Change]) -> None:
        self.reported: dict[str, str] = {}  # The class of each variable that differs, by name.
        self._untracked = untracked
        self._changed_keys = frozenset(change.key.rpartition(".")[2] for change in changes)
        self._began = time.monotonic() - 3600  # The program's set-up came before.
        self._given: set[tuple[str, int]] = set()
        self._before_loops: dict[str, int] = {}
        self._then: dict[int, Then] = {}
        self._present: set[str] = set()  # At re-entry.
        self._unset: set[str] = set()  # Keys of what was None at re-entry, and may be a cache.
        self._missing: set[int] = set()  # Hashes of the names that the resume lacks.

    def note_given(self, survey: Survey) -> None:
        """Plain values that are there before `restore`, and stay as they are, are arguments."""
        leaves = survey.leaves.items()
        self._given = {_as_given(key, leaf) for key, leaf in leaves if leaf.sort is not Sort.VALUES}

    def note_first_loop(self, survey: Survey) -> None:
        self._before_loops = {key: leaf.digest for key, leaf in survey.leaves.items()}

    def to_record(self, survey: Survey) -> dict[str, bytes]:
        """Only hashes and numbers. As bytes, so that the layout of the tensors never changes."""
        entries = []
        for key, leaf in survey.leaves.items():
            has_moved = self._before_loops.get(key) != leaf.digest
            # Text that the set-up makes, such as the name of a folder, is often new each time.
            if _as_given(key, leaf) not in self._given and (
                has_moved or leaf.sort is not Sort.TEXT
            ):
                value = _number(leaf)
                facts = leaf.digest, value, has_moved, self._is_recent(leaf.value)
                entries.append(_ENTRY.pack(hashed(key), *facts))
        names = np.array(sorted(_names(survey.leaves.values())), "<u4")
        return {"values": b"".join(entries), "names": names.tobytes()}

    def _is_recent(self, value: Any) -> bool:
        if type(value) is int:
            return value > 1e10 and self._began < value / 1e9 <= time.monotonic()
        is_fine = (
            type(value) is float and value > 10 and round(value, 9) == value != round(value, 4)
        )
        return is_fine and self._began < value <= time.monotonic()

    def compare(self, record: Mapping[str, bytes], survey: Survey, goes_on: bool) -> Differences:
        """At re-entry. `goes_on`: whether a step or an epoch follows, as against the loop's end."""
        self._then = {key: Then(*rest) for key, *rest in _ENTRY.iter_unpack(record["values"])}
        self._present = set(survey.leaves)
        stored = set(np.frombuffer(record["names"], "<u4").tolist())
        self._missing = stored - _names(survey.leaves.values())
        differing = self._differing(survey, survey.leaves)
        roots = {leaf.root for leaf in differing.values()}
        needed = survey.needed(roots, goes_on)
        printed = survey.needed(roots - needed, goes_on, counts_printing=True)
        differing = {key: leaf for key, leaf in differing.items() if leaf.root in needed}
        unset = {key for key, leaf in differing.items() if leaf.value is None}
        # With no step to come, nothing shows what is a cache. A module's attribute usually is.
        self._unset = (
            unset if goes_on else {k for k in unset if is_a(differing[k].owner, nn.Module)}
        )
        certain = {key: leaf for key, leaf in differing.items() if key not in self._unset}
        if certain and goes_on:  # One warning names them all.
            certain |= {key: differing[key] for key in unset if not differing[key].path}
            self._unset -= certain.keys()
        return Differences(self._text(survey, certain), sorted(root.name for root in printed))

    def compare_again(self, survey: Survey) -> str | None:
        """One step later: what was missing is a cache if that step has made it as it was."""
        late = {
            key: leaf
            for key, leaf in survey.leaves.items()
            if key.startswith(tuple(f"{each}\0" for each in self._unset))
            or key in self._unset
            or (key not in self._present and _is_made_on_demand(survey, leaf))
        }
        text = self._text(survey, self._differing(survey, late), was_unset=True)
        self._then, self._present, self._unset = {}, set(), set()
        return text

    def lacks(self, name: str) -> bool:
        """Whether the checkpoint knew a variable or attribute of this name, and re-entry none."""
        return hashed(name) % 2**32 in self._missing

    def _differing(self, survey: Survey, leaves: Mapping[str, Leaf]) -> dict[str, Leaf]:
        found = {
            key: leaf
            for key, leaf in leaves.items()
            if (then := self._then.get(hashed(key))) and then.digest != leaf.digest
        }
        expected: dict[Root, tuple[bool, bool]] = {}
        for key, leaf in list(found.items()):
            then = self._then[hashed(key)]
            if leaf.root not in expected:
                expected[leaf.root] = self._is_expected(survey, leaf.root)
            always, if_unmoved = expected[leaf.root]
            if (
                always
                or (not then.has_moved and (if_unmoved or self._changed_keys))
                or self._changed_keys.intersection(_words(leaf))
                or self._is_clock(survey, leaf, then)
                or _is_cache(leaf)
                or is_exempt(self._untracked, leaf.root.name, survey.shown(leaf))
            ):
                del found[key]
        return found

    def _is_expected(self, survey: Survey, root: Root) -> tuple[bool, bool]:
        """Whether a variable is meant to differ; and whether it is, if the set-up made it."""
        runs = {"run"} | {
            each.name for each in survey.variables() if type(each.value).__module__ == "runmgr.run"
        }
        sources = [source_of(frame.f_code) for frame in survey.holders(root)]
        scopes = [found[1] for found in sources if found] or survey.files()
        always, if_unmoved = set[str](), set[str]()
        for scope in scopes:
            always |= derived.from_the_clock(scope)
            if self._changed_keys:
                always |= derived.from_hyperparameters(scope, self._changed_keys)
            if_unmoved |= derived.from_the_resume(scope, runs)
        return root.name in always and _is_simple(survey, root), root.name in if_unmoved

    def _is_clock(self, survey: Survey, leaf: Leaf, then: Then) -> bool:
        if derived.is_wall_clock(then.number) or (then.is_recent and self._is_recent(leaf.value)):
            return True
        *holders, own = _words(leaf)
        is_whole = then.number.is_integer() and type(leaf.value) is not float
        # A timer's count of calls is no more state than its total.
        if any(map(derived.sounds_like_a_clock, holders)):
            return leaf.sort in (Sort.NUMBER, Sort.HOLDER)
        if derived.sounds_like_a_clock(own) and not is_whole and leaf.sort is Sort.NUMBER:
            return True
        symbols = {f".{word}" for word in _words(leaf)[1:]}
        return any(symbols & derived.from_the_clock(file) for file in _files(survey, leaf))

    def _text(
        self, survey: Survey, leaves: Mapping[str, Leaf], was_unset: bool = False
    ) -> str | None:
        by_root: dict[Root, list[tuple[Leaf, Then]]] = {}
        for key, leaf in leaves.items():
            by_root.setdefault(leaf.root, []).append((leaf, self._then[hashed(key)]))
        if not by_root:
            return None
        order = {root: index for index, root in enumerate(survey.variables())}
        by_root = dict(sorted(by_root.items(), key=lambda item: order.get(item[0], len(order))))
        self.reported |= {root.name: type(root.value).__name__ for root in by_root}
        rows = [
            (root.name, f"({root.place})", _detail(survey, found, was_unset))
            for root, found in by_root.items()
        ]
        widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
        lines = [f"  {a:{widths[0]}}  {b:{widths[1]}}  {c}" for a, b, c in rows[:_MOST_SHOWN]]
        if rest := rows[_MOST_SHOWN:]:
            lines.append(f"  and {listed(row[0] for row in rest)}")
        return "\n".join(["these variables are not as they were then:", *lines, *_advice(by_root)])


def _advice(roots: Iterable[Root]) -> list[str]:
    names = dict.fromkeys(root.name for root in roots)
    tracked = [root.name for root in roots if root.place == "tracked"]
    objects = [
        root.name for root in roots if root.name not in tracked and _can_be_named(root.value)
    ]
    remedy = "keep them in a dict, and pass that to run.restore."
    if objects:
        remedy = f"run.restore(..., {objects[0]}={objects[0]}), or keep them in a tracked dict."
    if len(tracked) == len(names):
        remedy = "add them to the object's state_dict, or keep them in a tracked dict."
    return [
        f"If training depends on them:  {remedy}",
        f"If it does not:               runmgr.untracked: [{', '.join(names)}]",
    ]


def _can_be_named(value: Any) -> bool:
    """Whether `restore` could update it in place. A tensor or an array is usually bound anew."""
    kind = type(value)
    is_value = (
        value is None or issubclass(kind, int | float | str | tuple) or hasattr(kind, "dtype")
    )
    return not (
        is_value or hasattr(kind, "__next__") or kind.__name__ in ("function", "DataLoader")
    )


def _detail(survey: Survey, found: list[tuple[Leaf, Then]], was_unset: bool) -> str:
    for leaf, then in found:
        if not (was_unset or math.isnan(then.number) or math.isnan(now := _number(leaf))):
            was = int(then.number) if then.number.is_integer() else then.number
            texts = number(was), number(leaf.value)
            texts = (repr(was), repr(now)) if texts[0] == texts[1] else texts
            return f"{survey.shown(leaf)} was {texts[0]} and is {texts[1]}"
    leaf = found[0][0]
    if was_unset or leaf.value is None:
        return f"{survey.shown(leaf)} had a value, and starts again without one"
    if is_a(leaf.value, nn.Module) and found[0][1].digest < 1000:
        return f"{survey.shown(leaf)} had {found[0][1].digest} hooks and has {leaf.digest}"
    if hasattr(type(leaf.value), "__next__"):
        return f"{survey.shown(leaf)} is an iterator that starts again"
    return f"other values in {survey.shown(leaf)}" if leaf.path else "other values"


def _names(leaves: Iterable[Leaf]) -> set[int]:
    lasts = {leaf.path[-1] if leaf.path else f".{leaf.root.name}" for leaf in leaves}
    return {hashed(last[1:]) % 2**32 for last in lasts if isinstance(last, str)}


def _is_simple(survey: Survey, root: Root) -> bool:
    """An optimizer or a buffer that was built from a changed value still has a state to lose."""
    return root in survey.plain and not any(
        leaf.root is root and leaf.path and leaf.sort is Sort.VALUES
        for leaf in survey.leaves.values()
    )


def _methods(owner: Any, *names: str) -> list[Any]:
    """The files and sources of its class's methods: those named, or all."""
    members = [item for kind in type(owner).__mro__ for item in vars(kind).items()]
    codes = [getattr(f, "__code__", None) for name, f in members if name in names or not names]
    users = (code for code in codes if code and is_users_file(code.co_filename))
    return [found for code in users if (found := source_of(code))]


def _files(survey: Survey, leaf: Leaf) -> set[Any]:
    return {*survey.files(), *(file for file, _ in _methods(leaf.owner))} if leaf.path else set()


def _is_cache(leaf: Leaf) -> bool:
    if any(map(_CACHE.search, _words(leaf))):
        return True
    if leaf.value is None and is_a(leaf.owner, Dataset):  # A file that is opened on demand.
        return True
    methods = _methods(leaf.owner, "forward", "__call__") if leaf.path else []
    return any(sets_before_use(method, _words(leaf)[-1]) for _, method in methods)


def _is_made_on_demand(survey: Survey, leaf: Leaf) -> bool:
    is_attribute = bool(leaf.path) and isinstance(leaf.path[-1], str)
    return is_attribute and any(is_probed(file, leaf.path[-1][1:]) for file in _files(survey, leaf))
