"""Tracked random generators."""

import random
from typing import Any

from runmgr.objects import rng
from runmgr.tracked.kinds.base import GENERATOR, Lookup, Stored, Tracked


class TrackedGenerator(Tracked):
    """A generator's state, which each rank keeps for itself."""

    kind = GENERATOR
    is_random = True
    shows_changes = False

    @staticmethod
    def accepts(value: Any) -> bool:
        return isinstance(value, rng.GENERATOR_TYPES)

    def refusal(self) -> str | None:
        if isinstance(self.value, random.SystemRandom):
            return "has no state that could be restored. Use random.Random instead."
        return None

    def state(self) -> Any:
        return rng.generator_state(self.value)

    def begin(self, state: Any) -> None:
        self.first = {}

    def stored_whole(self) -> list[Any]:
        return []

    def stored_contents(self, lookup: Lookup) -> list[Any]:
        return [self.value]

    def load(self, stored: Stored, lookup: Lookup) -> None:
        rng.set_generator_state(self.value, stored.state)
