"""Differences that are no fault: clocks, caches, changed hyperparameters, and exemptions."""

import ast
import io
import os
import re
import time
import types
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from runmgr.config.hparams import Change
from runmgr.resume.checks import derived, draws, resets
from runmgr.resume.checks.looks import MEMOIZED, Sort, hooks_of, is_a, is_users_class
from runmgr.resume.checks.readings import Reading
from runmgr.resume.checks.samples import hashed
from runmgr.resume.checks.source import (
    Scope,
    asks_whether_filled,
    last_word,
    sets_before_use,
    source_of,
    spot_of,
)
from runmgr.resume.checks.survey import Survey
from runmgr.resume.checks.walk import DATA_PLACE, Leaf, Root
from runmgr.usercode import is_users_file

# Calls that do not read what training's objects hold.
_LIGHT_CALL = re.compile(
    r"set_\w+|train|eval|zero_grad|print|info|time|perf_counter|min|max|int|float"
)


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
        self._began = time.monotonic() - 3600  # Allow an hour for the program's set-up.
        self._expected: dict[str, tuple[bool, bool]] = {}  # By the variable's key.

    def covers(
        self, survey: Survey, leaf: Leaf, then: Reading, readings: Mapping[int, Reading]
    ) -> bool:
        """`then` is the checkpoint's reading of this leaf, and `readings` are all of them."""
        if leaf.root.key not in self._expected:
            self._expected[leaf.root.key] = self._is_expected(survey, leaf.root)
        always, if_unmoved = self._expected[leaf.root.key]
        # The loader is first seen inside the loop, so `has_moved` says nothing about it.
        has_moved = then.has_moved and leaf.root.place != DATA_PLACE
        return bool(
            always
            # After a change of hyperparameters, anything that the set-up builds may differ.
            or (not has_moved and (if_unmoved or self._changed or _words(leaf)[-1] == "batch_size"))
            or self._changed.intersection(_words(leaf))
            or self._is_clock(survey, leaf, then)
            or _is_part_of_a_timer(survey, leaf, readings)
            or _is_cache(survey, leaf)
            or ("pid" in _words(leaf)[-1] and type(leaf.value) is int and leaf.value == os.getpid())
            or _is_set_in_each_turn(survey, leaf)
            or _is_filled_by_a_hook(survey, leaf)
            or _is_mode_set_by_the_code(survey, leaf)
            or _is_spent_gradient(survey, leaf)
            or _is_read_at_random(survey, leaf)
            or is_exempt(self._untracked, leaf.root.name, survey.shown(leaf))
        )

    def _is_expected(self, survey: Survey, root: Root) -> tuple[bool, bool]:
        """Two answers: may the variable always differ, and may it if training never changed it?"""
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
        files, symbols = files_about(survey, leaf), _symbols(leaf)
        if leaf.sort is Sort.NUMBER and not then.number.is_integer():
            is_simulated = any(symbols[-1] in derived.from_constants(file) for file in files)
            if derived.sounds_like_a_timer(symbols[-1]) and not is_simulated:
                return True
        return any(derived.from_the_clock(file).intersection(symbols[1:]) for file in files)


def _is_part_of_a_timer(survey: Survey, leaf: Leaf, readings: Mapping[int, Reading]) -> bool:
    """A timer's count of calls is exempt too. But what holds only counts is not a timer."""
    timer = next(filter(derived.sounds_like_a_timer, _words(leaf)[:-1]), None)
    if timer is None or leaf.sort is not Sort.NUMBER:
        return timer is not None and leaf.sort is Sort.HOLDER

    def is_count(key: str, part: Leaf) -> bool:
        was = then.number if (then := readings.get(hashed(key))) else 0.0
        return type(part.value) is int and was.is_integer() and abs(was) < 1e6

    return not all(
        is_count(key, part)
        for key, part in survey.leaves.items()
        if part.root is leaf.root and timer in _words(part)[:-1] and part.path[-1] != ".class"
    )


def _symbols(leaf: Leaf) -> list[str]:
    variable, *parts = _words(leaf)
    return [variable, *(f".{word}" for word in parts)]


def _words(leaf: Leaf) -> list[str]:
    parts = (part[1:] if isinstance(part, str) else part[0] for part in leaf.path)
    return [leaf.root.name, *(part for part in parts if isinstance(part, str))]


def _is_simple(survey: Survey, root: Root) -> bool:
    """Whether it holds only numbers and text.

    An optimizer or a buffer has state to lose, even if it was built from a changed value.
    """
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
    """The source files that may assign this attribute or key."""
    return {*survey.files(), *(file for file, _ in _methods(leaf.owner))}


def _is_cache(survey: Survey, leaf: Leaf) -> bool:
    if type(leaf.value) is MEMOIZED:
        found = source_of(leaf.value.__wrapped__.__code__)
        return not (found and draws.draws(found[1].body))
    if named := set(filter(derived.sounds_like_a_cache, _symbols(leaf))):
        return not any(
            named & (derived.from_themselves(file) | draws.filled_with_draws(file))
            for file in files_about(survey, leaf)
        )
    if leaf.value is None and is_a(leaf.owner, Dataset):  # A file that is opened on demand.
        return True
    methods = _methods(leaf.owner, "forward", "__call__") if leaf.path else []
    return any(sets_before_use(method.body, _words(leaf)[-1]) for _, method in methods)


def _is_set_in_each_turn(survey: Survey, leaf: Leaf) -> bool:
    """Whether the running loop assigns this attribute first thing, directly or by a setter."""
    spots = (spot.statement for frame in survey.frames[:1] if (spot := spot_of(frame)))
    loop = next((each for each in spots if isinstance(each, ast.For)), None)
    attributes = [part[1:] for part in leaf.path if isinstance(part, str)]
    if loop is None or not attributes:
        return False
    for statement in loop.body:
        if any(sets_before_use([statement], name) for name in attributes):
            return True
        calls = [last_word(n.func) for n in ast.walk(statement) if isinstance(n, ast.Call)]
        if isinstance(statement, ast.Expr) and calls:
            setters = _methods(leaf.owner, calls[0])
            if any(sets_before_use(method.body, attributes[-1]) for _, method in setters):
                return True
        is_read = attributes[-1] in map(last_word, ast.walk(statement))
        if is_read or not all(map(_LIGHT_CALL.fullmatch, calls)):
            break
    return False


def _is_mode_set_by_the_code(survey: Survey, leaf: Leaf) -> bool:
    """Whether it is a module's `training` flag, which the code sets itself before it matters."""
    return leaf.path[-1:] == (".training",) and resets.sets_mode(survey, _words(leaf)[:-1])


def _is_spent_gradient(survey: Survey, leaf: Leaf) -> bool:
    """Whether it is a tensor's `.grad` that nothing reads, or that is cleared in each turn."""
    if not is_a(leaf.owner, torch.Tensor):
        return False
    if not resets.reads_gradient(survey, name := _words(leaf)[-2]):
        return True
    modules = set[str]()
    for holder in survey.leaves.values():
        if any(parameter is leaf.owner for parameter in _parameters(holder.value)):
            if holder.root.place == "tracked" or is_a(holder.value, Optimizer):
                return True  # The checkpoint, or the optimizer's `zero_grad`, takes care of it.
            modules.update(_words(holder))
    return resets.clears_gradient(survey, name, modules)


def _parameters(holder: Any) -> Iterable[Any]:
    if is_a(holder, Optimizer):
        return (parameter for group in holder.param_groups for parameter in group["params"])
    return vars(holder)["_parameters"].values() if is_a(holder, nn.Module) else ()


def _is_filled_by_a_hook(survey: Survey, leaf: Leaf) -> bool:
    """Whether a hook fills it in each forward pass, as with a dict of features for the loss."""
    if not (leaf.value is None or (is_a(leaf.value, dict) and not dict.__len__(leaf.value))):
        return False
    if any(asks_whether_filled(file, _words(leaf)[-1]) for file in files_about(survey, leaf)):
        return False  # So it is read before the hook has run.
    modules = (each.value for each in survey.leaves.values() if is_a(each.value, nn.Module))
    hooks = [getattr(hook, "__func__", hook) for module in modules for hook in hooks_of(module)]
    codes = {hook.__code__ for hook in hooks if type(hook) is types.FunctionType}
    sources = filter(None, (source_of(code) for code in codes if is_users_file(code.co_filename)))
    return any(derived.overwritten_by(hook).intersection(_symbols(leaf)) for _, hook in sources)


def _is_read_at_random(survey: Survey, leaf: Leaf) -> bool:
    """Whether it is a file whose position is irrelevant, as the code or a library seeks in it."""
    if not is_a(leaf.value, io.IOBase):
        return False
    is_users = (
        leaf.owner is None or type(leaf.owner) in (list, dict) or is_users_class(type(leaf.owner))
    )
    nodes = (node for file in files_about(survey, leaf) for node in ast.walk(file))
    return not is_users or any(isinstance(n, ast.Attribute) and n.attr == "seek" for n in nodes)
