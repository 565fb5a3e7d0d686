"""What the passes of one `run.steps` have shown of its data, for the checks on a resume."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from runmgr.objects import rng
from runmgr.objects.compare import fingerprint
from runmgr.objects.loaders.batches import Digest, digest, hashed, is_same
from runmgr.objects.loaders.components import attributes, carried_attributes, named

# After this many passes of equal length, a different length is reported.
_ENOUGH_PASSES = 2
_ENOUGH_RANDOM_PASSES = 6
_CARRIED = (int, list, np.ndarray, *rng.GENERATOR_TYPES)


@dataclass
class History:
    """Digests and counts only. `Feed` keeps it up to date, and a checkpoint stores it."""

    kind: int = 0  # A hash of the data's classes, to recognise it in a later loop.
    passes: int = 0
    first: Digest | None = None  # The digest of the first pass's beginning.
    has_varied: bool = False  # Whether a later pass began differently.
    is_random: bool = False
    sizes: int | None = None  # A hash of the data's numbers and lengths at the last pass's start.
    length: int | None = None
    steady: int = 0  # Passes that had that length and those sizes; -1 once one has not.
    was_left: bool = False  # Whether the last pass was left before its end.
    initial: dict[str, int] = field(default_factory=dict)  # `carried` before the first pass.

    # As at the checkpoint.
    carried: dict[str, int] = field(default_factory=dict)
    # An iterator kept across passes: "place" if it has a position, else "unknown".
    iterator: str | None = None
    workers: int | None = None
    calls: dict[str, tuple[int | None, ...]] = field(default_factory=dict)
    stages: dict[str, int] = field(default_factory=dict)
    iteration: int | None = None  # A prepared loader's own count of its passes.

    def begin(self, sizes: int, carried: dict[str, int]) -> None:
        if not self.passes:
            self.initial = carried
        else:
            # Drop values that are back at their start: the user resets them or rebuilds the data.
            self.initial = {k: v for k, v in self.initial.items() if carried.get(k, v) != v}
        if self.sizes not in (None, sizes):
            self.steady = -1
        self.passes, self.sizes, self.was_left = self.passes + 1, sizes, True

    def note_first(self, first: Digest | None) -> None:
        if self.passes == 1:
            self.first = first
        elif not is_same(first, self.first):
            self.has_varied = True

    def lost(self, carried: dict[str, int]) -> list[str]:
        """The attributes that earlier passes had changed, but that have their first values now."""
        if self.passes > 1 and not self.has_varied:
            return []  # It has made no difference.
        return [
            name
            for name, value in self.initial.items()
            if carried.get(name) == value != self.carried.get(name, value)
        ]

    def is_odd(self, length: int, has_changed: bool) -> bool:
        """Whether a pass's length differs from a steady one, and so should be reported.

        `has_changed` says that the data's sizes differ from those at the start of this same pass.
        """
        enough = _ENOUGH_RANDOM_PASSES if self.is_random or self.has_varied else _ENOUGH_PASSES
        return length != self.length and self.steady >= (1 if has_changed else enough)

    def end(self, length: int) -> None:
        is_steady = self.steady >= 0 and self.length in (None, length)
        self.length, self.steady = length, self.steady + 1 if is_steady else -1
        self.was_left = False


def carried_state(found: Iterable[Any], without: Iterable[Any]) -> dict[str, int]:
    """Digests of the counters, generators and shuffled lists that these parts build on."""
    state, skipped = {}, set(map(id, without))
    for label, part in named(each for each in found if attributes(each)).items():
        if id(part) in skipped or type(part).__module__.startswith(("torch.", "torchdata.")):
            continue
        held = attributes(part)
        if not any(type(value) in _CARRIED for value in held.values()):
            continue
        kind: type = type(part)
        for name, is_shuffled in carried_attributes(kind).items():
            value, key = held.get(name), f"{label.removesuffix(' 1')}.{name}"
            if id(value) in skipped or value is torch.default_generator:
                continue
            if type(value) is int:
                state[key] = hashed(value)
            elif type(value) in (list, np.ndarray) and is_shuffled:
                state[key] = hashed(digest(value))
            elif type(value) in rng.GENERATOR_TYPES:
                state[key] = hashed(fingerprint(rng.generator_state(value)))
    return state
