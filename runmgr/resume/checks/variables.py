"""The check on variables: what they were at the checkpoint, against what they are on the resume."""

import functools
import sys
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from torch import nn

from runmgr.resume.checks import readings, wording
from runmgr.resume.checks.harmless import Harmless, files_about
from runmgr.resume.checks.looks import Sort, is_a, is_users_class
from runmgr.resume.checks.readings import Reading, number_in
from runmgr.resume.checks.samples import hashed
from runmgr.resume.checks.source import is_probed
from runmgr.resume.checks.survey import Survey
from runmgr.resume.checks.walk import DATA_PLACE, Leaf, Root

_KNOWN = {"torch", *sys.stdlib_module_names}


class Differences(NamedTuple):
    """What a comparison has found."""

    text: str | None  # A warning.
    printed: list[str]  # Variables that differ, but are only printed.


class Variables:
    """What this attempt's variables started from, and what the checkpoint's were."""

    def __init__(self, harmless: Harmless) -> None:
        self.reported: dict[str, str] = {}  # The class of each variable that differs, by name.
        self._harmless = harmless
        self._given: set[tuple[str, int]] = set()
        self._before_loops: dict[str, int] = {}
        self._then: dict[int, Reading] = {}
        self._present: set[str] = set()  # The keys that were there as the resume went live.
        self._unset: set[str] = set()  # Those that were None, and may be caches.
        self._missing: set[int] = set()  # Hashes of the names that the resume lacks.

    def note_given(self, survey: Survey) -> None:
        """Note the plain values from before `restore`. Those that never change are arguments."""
        leaves = survey.leaves.items()
        self._given = {_as_given(key, leaf) for key, leaf in leaves if leaf.sort is not Sort.VALUES}

    def note_first_loop(self, survey: Survey) -> None:
        self._before_loops = {key: leaf.digest for key, leaf in survey.leaves.items()}

    def to_record(self, survey: Survey) -> dict[str, bytes]:
        found = {}
        for key, leaf in survey.leaves.items():
            has_moved = self._before_loops.get(key) != leaf.digest
            # Training may change a value to one that an argument of the same name happens to have.
            was_changed = has_moved and key in self._before_loops
            is_argument = not was_changed and _as_given(key, leaf) in self._given
            # Text that the set-up makes, such as the name of a folder, is often new each time.
            if not is_argument and (has_moved or leaf.sort is not Sort.TEXT):
                is_recent = self._harmless.is_recent(leaf.value)
                found[key] = Reading(leaf.digest, number_in(leaf), has_moved, is_recent)
        names = np.array(sorted(_names(survey.leaves.values())), "<u4")
        return {"values": readings.packed(found), "names": names.tobytes()}

    def compare(self, record: Mapping[str, bytes], survey: Survey, goes_on: bool) -> Differences:
        """Compare as the resume goes live. `goes_on` is False if the loop is about to end."""
        self._then, self._present = readings.unpacked(record["values"]), set(survey.leaves)
        stored = set(np.frombuffer(record["names"], "<u4").tolist())
        self._missing = stored - _names(survey.leaves.values())

        differing = self._differing(survey, survey.leaves)
        roots = {leaf.root for leaf in differing.values()}
        needed = survey.needed(roots, goes_on)
        printed = survey.needed(roots - needed, goes_on, counts_printing=True)
        differing = {key: leaf for key, leaf in differing.items() if leaf.root in needed}

        # Only a further step can show that a None is an empty cache. If none follows, assume so for
        # a module's attributes.
        unset = {key for key, leaf in differing.items() if leaf.value is None}
        self._unset = {key for key in unset if goes_on or is_a(differing[key].owner, nn.Module)}
        if differing.keys() - self._unset:  # Then one warning names the plain variables too.
            self._unset = {key for key in self._unset if differing[key].path}
        certain = {key: leaf for key, leaf in differing.items() if key not in self._unset}
        return Differences(self._text(survey, certain), sorted(root.name for root in printed))

    def compare_again(self, survey: Survey) -> str | None:
        """Compare again after one step. A missing value was a cache if the step has rebuilt it."""
        within = tuple(f"{key}\0" for key in self._unset)
        late = {
            key: leaf
            for key, leaf in survey.leaves.items()
            if f"{key}\0".startswith(within)
            or (key not in self._present and _is_made_on_demand(survey, leaf))
        }
        text = self._text(survey, self._differing(survey, late), were_unset=True)
        self._then, self._present, self._unset = {}, set(), set()
        return text

    def lacks(self, name: str) -> bool:
        """Whether a variable or attribute of this name existed at the checkpoint, but not now."""
        return hashed(name) % 2**32 in self._missing

    def _differing(self, survey: Survey, leaves: Mapping[str, Leaf]) -> dict[str, Leaf]:
        return {
            key: leaf
            for key, leaf in leaves.items()
            if (then := self._then.get(hashed(key)))
            and then.digest != leaf.digest
            and not self._harmless.covers(survey, leaf, then, self._then)
        }

    def _text(
        self, survey: Survey, leaves: Mapping[str, Leaf], were_unset: bool = False
    ) -> str | None:
        found: dict[Root, wording.Pairs] = {}
        owners = {id(leaf.owner) for leaf in leaves.values() if leaf.root.place != DATA_PLACE}
        for key, leaf in leaves.items():
            if leaf.root.place == DATA_PLACE and id(leaf.owner) in owners:
                continue  # A variable leads there too, and is the better name.
            found.setdefault(leaf.root, []).append((leaf, self._then[hashed(key)]))
        self.reported |= {root.name: type(root.value).__name__ for root in found}
        return wording.describe(survey, found, were_unset) if found else None


def _as_given(key: str, leaf: Leaf) -> tuple[str, int]:
    """Identify a value by its last name, which it usually keeps when passed to a function."""
    last = leaf.path[-1] if leaf.path else leaf.root.name
    name = last.lstrip(".") if isinstance(last, str) else last[0]
    return name if isinstance(name, str) else key, leaf.digest


def _names(leaves: Iterable[Leaf]) -> set[int]:
    lasts = {leaf.path[-1] if leaf.path else f".{leaf.root.name}" for leaf in leaves}
    return {hashed(last[1:]) % 2**32 for last in lasts if isinstance(last, str)}


def _is_made_on_demand(survey: Survey, leaf: Leaf) -> bool:
    last = leaf.path[-1] if leaf.path else None
    if not isinstance(last, str):
        return False
    # We do not read a library's source, so assume that an array which it adds to an object, as by
    # fitting it, is state.
    kind = type(leaf.owner)
    is_librarys = not (is_users_class(kind) or kind.__module__.partition(".")[0] in _KNOWN)
    if is_librarys and not is_a(leaf.owner, nn.Module) and leaf.sort is Sort.VALUES:
        return True
    if any(type(vars(base).get(last[1:])) is functools.cached_property for base in kind.__mro__):
        return is_users_class(kind)
    return any(is_probed(file, last[1:]) for file in files_about(survey, leaf))
