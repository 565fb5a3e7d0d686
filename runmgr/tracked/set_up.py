"""What the set-up has built: the baseline, and digests that tell if it builds the same again."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

from runmgr.credentials import is_withheld
from runmgr.objects import buffers, changes, foresight, parts, recipes, services, tally
from runmgr.objects.baseline import Baseline
from runmgr.objects.search import give_up_unreached, note_data
from runmgr.tensors.bulk import Numbers

_NUMBERS = (bool, int, float, type(None))
_WIDEST_SETTING = 64


class SetUp:
    """A named object joins the baseline before it is loaded, and all else at the first loop."""

    def __init__(self) -> None:
        self.baseline = Baseline()
        self.is_over = False
        self.awaits_state = False  # Whether a checkpoint has yet to be put back.
        self.loaded: list[Any] = []  # What loading has made. It is training's, not the set-up's.
        self.loads: list[changes.Edit] = []  # What it has assigned in the objects of the set-up.
        self.containers: set[str] = set()  # The roots that are stored whole.
        self._held_outside: dict[str | None, Numbers] = {}
        self.settings: dict[str, int] = {}  # By class and attribute.
        self.supplies: set[str] = set()  # Describes each kind of thing that a resume finds made.
        self.tally: tally.Tally | None = None
        self.draws: list[str] = []  # Of the random state: as the run is entered, and as it begins.
        self._roots: dict[str, Any] = {}  # Only until it is over.
        self._values: dict[str, set[str]] = {}  # Of each setting, in all objects of its class.

    @contextmanager
    def noting(
        self, roots: Mapping[str, Any], kept: Collection[int] = ()
    ) -> Iterator[list[Numbers]]:
        """Add these. The block lists the addresses of those whose data is stored in any case."""
        baseline, stored = self.baseline, [np.zeros(0, np.int64)]
        if is_due := roots and not self.is_over:
            give_up_unreached(baseline, self._roots.values())
            self._roots |= roots
        groups = baseline.add(roots, set(map(id, self.loaded)), kept) if is_due else []
        self._held_outside = {} if groups else self._held_outside
        self.supplies |= foresight.supplied_by(groups)
        try:
            yield stored
            note_data(groups, np.concatenate(stored), keeps_copies=self.awaits_state)
        finally:
            if groups and not self.awaits_state:
                baseline.let_go()

    def end(self) -> None:
        self.is_over, self.loaded, self.loads, self._roots = True, [], [], {}

    def add_late(self, roots: Mapping[str, Any], known: list[Any], apart: list[Any]) -> None:
        """What a resume makes again in the same way. `known` lead to all the rest that is used."""
        give_up_unreached(self.baseline, known)
        groups = self.baseline.add(roots, set(map(id, apart)))
        note_data(groups, np.zeros(0, np.int64), keeps_copies=self.awaits_state)
        self._held_outside = {}
        self.supplies |= foresight.supplied_by(groups)
        if not self.awaits_state:
            self.baseline.let_go()

    def held_outside(self, root: str | None) -> Numbers:
        """The addresses of what is reached other than through this root or a named container."""
        if root not in self._held_outside:
            self._held_outside[root] = self.baseline.addresses_outside(
                {*self.containers, root or ""}
            )
        return self._held_outside[root]

    def foreign_attributes(self, root: str, value: Any) -> set[str] | None:
        """Those of a root that lead to something written in C. None if it has no others."""
        if not parts.is_plain(type(value)):
            return None
        if self.is_over:
            (baseline := Baseline()).add({root: value})
        else:
            baseline = self.baseline
        roots = [index for index, name in enumerate(baseline.roots) if name == root]
        roles = parts.Treatment.FOREIGN, parts.Treatment.CODE  # The others may have millions.
        steps = {
            baseline.path(group.first + row)[1]
            for group in baseline.groups
            if group.shape.role in roles
            for row in np.flatnonzero(np.isin(group.roots, roots)).tolist()
            if _is_foreign(group.kinds[row])
        }
        is_divided = not self.is_over and all(step[0] == "." for step in steps)
        return {step[1:] for step in steps} if is_divided or not steps else None

    def note_settings(self, values: Iterable[Any]) -> None:
        """Of these, and of every module. A setting is a public attribute's number."""
        if self.is_over:
            return
        modules = (module for _, module in self.baseline.of_kind(torch.nn.Module))
        for value in (*values, *modules):
            # A callback's texts are mostly folders, which may be named after the time.
            kinds = (*_NUMBERS, str) if isinstance(value, torch.nn.Module) else _NUMBERS
            for name, item in parts.own_attributes(value).items():
                if is_setting(name, item, kinds) and not is_withheld(name, item):
                    self._values.setdefault(setting_name(value, name), set()).add(ascii(item))
        self.settings = {
            key: xxhash.xxh3_64_intdigest(ascii(sorted(each)).encode()) % 2**63
            for key, each in self._values.items()
        }

    def release(self) -> None:
        self.awaits_state, self.loaded = False, [] if self.is_over else self.loaded
        self.baseline.let_go()


def _is_foreign(kind: type) -> bool:
    is_in_c = parts.shape_of(kind).role is parts.Treatment.FOREIGN or services.is_fixed(kind)
    return is_in_c and not (recipes.is_refilled(kind) or buffers.holds_c_numbers(kind))


def setting_name(owner: Any, attribute: str) -> str:
    return f"{type(owner.owner if type(owner) is parts.Selection else owner).__name__}.{attribute}"


def is_setting(name: Any, value: Any, kinds: tuple[type, ...] = _NUMBERS) -> bool:
    if type(name) is not str or name.startswith("_"):
        return False
    if type(value) in (tuple, list, dict) and 0 < len(value) <= _WIDEST_SETTING:
        return all(
            type(each) in kinds for each in (value.values() if type(value) is dict else value)
        )
    return type(value) in kinds
