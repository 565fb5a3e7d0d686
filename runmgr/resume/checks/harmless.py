"""Differences that are no fault: clocks, caches, changed hyperparameters, and exemptions."""

import ast
import re
import time
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch.utils.data import Dataset

from runmgr.config.hparams import Change
from runmgr.resume.checks import derived
from runmgr.resume.checks.looks import Sort, is_a
from runmgr.resume.checks.readings import Reading
from runmgr.resume.checks.source import Scope, sets_before_use, source_of
from runmgr.resume.checks.survey import Survey
from runmgr.resume.checks.walk import Leaf, Root
from runmgr.usercode import is_users_file

_CACHE = re.compile(r"cache|memo(?!r)", re.IGNORECASE)


def is_exempt(patterns: Sequence[str], *names: str) -> bool:
    """Whether the setting `untracked` covers one of these names, or something that holds it."""
    return "all" in patterns or any(
        name == pattern
        or fnmatchcase(name, pattern)
        or name.startswith((f"{pattern}.", f"{pattern}["))
        for name in names
        for pattern in patterns
    )


class Harmless:
    """The rules by which a value may differ after this attempt's resume."""

    def __init__(self, untracked: Sequence[str], changes: Sequence[Change]) -> None:
        self._untracked = untracked
        self._changed = frozenset(change.key.rpartition(".")[2] for change in changes)
        self._began = time.monotonic() - 3600  # The program's set-up came before.
        self._expected: dict[str, tuple[bool, bool]] = {}  # By the variable's key.

    def covers(self, survey: Survey, leaf: Leaf, then: Reading) -> bool:
        if leaf.root.key not in self._expected:
            self._expected[leaf.root.key] = self._is_expected(survey, leaf.root)
        always, if_unmoved = self._expected[leaf.root.key]
        return bool(
            always
            # After a change of hyperparameters, anything that the set-up builds may differ.
            or (not then.has_moved and (if_unmoved or self._changed))
            or self._changed.intersection(_words(leaf))
            or self._is_clock(survey, leaf, then)
            or _is_cache(leaf)
            or is_exempt(self._untracked, leaf.root.name, survey.shown(leaf))
        )

    def _is_expected(self, survey: Survey, root: Root) -> tuple[bool, bool]:
        """Whether a variable is meant to differ; and whether it is, if the set-up made it."""
        runs = {v.name for v in survey.variables() if type(v.value).__module__ == "runmgr.run"}
        sources = [source_of(frame.f_code) for frame in survey.holders(root)]
        always, if_unmoved = set[str](), set[str]()
        for scope in [found[1] for found in sources if found] or survey.files():
            always |= derived.from_the_clock(scope)
            if self._changed:
                always |= derived.from_hyperparameters(scope, self._changed)
            if_unmoved |= derived.from_the_resume(scope, runs | {"run"})
        return root.name in always and _is_simple(survey, root), root.name in if_unmoved

    def is_recent(self, value: Any) -> bool:
        """Whether it looks like a reading of the monotonic clock, taken by this program."""
        if type(value) is int:
            return 1e10 < value < 1e19 and self._began < value / 1e9 <= time.monotonic()
        is_late = type(value) is float and max(10, self._began) < value <= time.monotonic()
        return is_late and round(value, 9) == value != round(value, 4)  # In nanoseconds.

    def _is_clock(self, survey: Survey, leaf: Leaf, then: Reading) -> bool:
        if derived.is_wall_clock(then.number) or (then.is_recent and self.is_recent(leaf.value)):
            return True
        *holders, own = _words(leaf)
        # A timer's count of calls is no more state than its total.
        if any(map(derived.sounds_like_a_timer, holders)):
            return leaf.sort in (Sort.NUMBER, Sort.HOLDER)
        is_fraction = leaf.sort is Sort.NUMBER and not then.number.is_integer()
        if is_fraction and derived.sounds_like_a_timer(own):
            return True
        symbols = {f".{word}" for word in _words(leaf)[1:]}
        return any(symbols & derived.from_the_clock(file) for file in files_about(survey, leaf))


def _words(leaf: Leaf) -> list[str]:
    parts = (part[1:] if isinstance(part, str) else part[0] for part in leaf.path)
    return [leaf.root.name, *(part for part in parts if isinstance(part, str))]


def _is_simple(survey: Survey, root: Root) -> bool:
    """An optimizer or a buffer that was built from a changed value still has a state to lose."""
    leaves = (leaf for leaf in survey.leaves.values() if leaf.root is root)
    return root in survey.plain and not any(
        leaf.path and leaf.sort is Sort.VALUES for leaf in leaves
    )


def _methods(owner: Any, *names: str) -> list[tuple[ast.Module, Scope]]:
    """The sources of its class's methods: those named, or all."""
    members = [item for kind in type(owner).__mro__ for item in vars(kind).items()]
    codes = [getattr(f, "__code__", None) for name, f in members if name in names or not names]
    users = (code for code in codes if code and is_users_file(code.co_filename))
    return [found for code in users if (found := source_of(code))]


def files_about(survey: Survey, leaf: Leaf) -> set[ast.Module]:
    """Those that may assign this attribute or key."""
    return {*survey.files(), *(file for file, _ in _methods(leaf.owner))} if leaf.path else set()


def _is_cache(leaf: Leaf) -> bool:
    if any(map(_CACHE.search, _words(leaf))):
        return True
    if leaf.value is None and is_a(leaf.owner, Dataset):  # A file that is opened on demand.
        return True
    methods = _methods(leaf.owner, "forward", "__call__") if leaf.path else []
    return any(sets_before_use(method, _words(leaf)[-1]) for _, method in methods)
