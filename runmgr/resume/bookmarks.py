"""Giving code that runs again the random state that it had the first time.

A *stretch* is the code between the end of one loop and the start of the next. A *bookmark* holds
the state of the generators at the start of a stretch. There may be any number of stretches, so:

- The newest bookmarks are kept whole.
- Of an older one, only the generators that its stretch drew from are kept.
"""

from collections.abc import Mapping
from typing import Any

import torch

from runmgr.objects import rng
from runmgr.objects.compare import fingerprint
from runmgr.tracked.kinds.base import GENERATOR
from runmgr.tracked.unnamed import Unnamed

_MOST_WHOLE = 16

Name = tuple[str, str]  # ("rng", library) for a global generator; ("generators", name) for another.
States = dict[Name, Any]


class Generators:
    """Every generator that this rank's code may draw from: the global ones and its own."""

    def __init__(self, unnamed: Unnamed, device: torch.device, is_alone: bool) -> None:
        self._unnamed, self._tracker = unnamed, unnamed.tracker
        self._devices = device, is_alone

    def global_state(self) -> dict[str, Any]:
        return rng.capture(*self._devices)

    def set_global_state(self, state: dict[str, Any] | None) -> None:
        rng.apply(state or {}, *self._devices)

    def note_draws(self) -> None:
        self._tracker.set_up.draws.append(fingerprint(self.global_state()))

    def tracked_states(self) -> dict[str, Any]:
        return self._tracker.generator_states()

    def _own(self) -> dict[str, Any]:
        return self._unnamed.generators() | self._tracker.of_kind(GENERATOR)

    def states(self) -> States:
        own = {name: rng.generator_state(each) for name, each in self._own().items()}
        return _flat({"rng": self.global_state(), "generators": own})

    def set_states(self, states: States) -> None:
        nested = _nested(states)
        self.set_global_state(nested["rng"])
        for name, generator in self._own().items() if nested["generators"] else ():
            if name in nested["generators"]:
                rng.set_generator_state(generator, nested["generators"][name])


def _flat(nested: Mapping[str, Mapping[str, Any]]) -> States:
    return {(group, name): state for group in nested for name, state in nested[group].items()}


def _nested(states: States) -> dict[str, dict[str, Any]]:
    groups = ("rng", "generators")
    return {g: {name: s for (group, name), s in states.items() if group == g} for g in groups}


class Bookmarks:
    """The bookmarks of a series of stretches, numbered by the loop that comes before each."""

    def __init__(self, generators: Generators, label: str) -> None:
        """`label` names the series in a checkpoint: "loop" for a run's, "inner" for an epoch's."""
        self._generators = generators
        self._label = label
        self._whole: dict[int, States] = {}
        self._idle: dict[int, list[Name]] = {}  # Generators that a replay need not set.
        self._kept: dict[Name, dict[int, Any]] = {}

    def clear(self) -> None:
        self._whole, self._idle, self._kept = {}, {}, {}

    def pencil(self, number: int) -> None:
        """The stretch begins here, unless the loop before it is taken up again."""
        rng.drop_rnn_dropout_state()  # As `rewind` will.
        self._whole[number], self._idle[number] = self._generators.states(), []

    def erase(self, number: int) -> None:
        self._whole.pop(number, None)

    def place(self, number: int) -> None:
        """The stretch begins here, or began where it was pencilled in."""
        if number not in self._whole:
            self.pencil(number)
        while len(self._whole) > _MOST_WHOLE:
            self._thin_out(next(iter(self._whole)))

    def _thin_out(self, number: int) -> None:
        idle = self._idle.pop(number, [])
        for name, state in self._whole.pop(number).items():
            if name not in idle:
                self._kept.setdefault(name, {})[number] = state

    def _unchanged(self, number: int) -> list[Name]:
        then, now = self._whole[number], self._generators.states()
        return [name for name in then if name in now and rng.is_same(then[name], now[name])]

    def end_stretch(self, number: int) -> None:
        if number in self._whole:
            self._idle[number] = sorted({*self._idle.get(number, ()), *self._unchanged(number)})

    def rewind(self, number: int) -> None:
        """Put the generators as they were when this stretch began."""
        kept = {name: states[number] for name, states in self._kept.items() if number in states}
        self._generators.set_states(self._whole.get(number, kept))

    def forget_tracked(self) -> None:
        for states in (*self._whole.values(), self._kept):
            for name in [name for name in states if name[0] != "rng"]:
                del states[name]

    def _key(self, number: int) -> str:
        return f"{self._label} {number}" if number else "epoch"

    def to_records(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The whole bookmarks, and the rest."""
        whole = {self._key(number): _nested(states) for number, states in self._whole.items()}
        return whole, {"idle": self._idle, "kept": self._kept}

    def load(self, whole: Mapping[str, Any], rest: Mapping[str, Any], count: int) -> None:
        """`count`: how many loops of this series had begun."""
        numbers = range(self._label == "loop", count + 1)
        self._whole = {n: _flat(whole[self._key(n)]) for n in numbers if self._key(n) in whole}
        self._idle, self._kept = rest.get("idle", {}), rest.get("kept", {})


class FirstStates:
    """Tracked generators as `restore` left them, where the code draws from them before a loop."""

    def __init__(self, generators: Generators, kept: dict[tuple[int, str], Any]) -> None:
        self.kept = kept  # By the number of loops before, and the name.
        self._generators = generators
        self._pending: dict[tuple[int, str], Any] = {}

    def note(self, names: list[str], loops: int) -> None:
        states = self._generators.tracked_states()
        self._pending |= {(loops, name): states[name] for name in names if name in states}

    def end_stretch(self) -> None:
        states = self._generators.tracked_states() if self._pending else {}
        for key, then in self._pending.items():
            if not rng.is_same(then, states.get(key[1], then)):
                self.kept[key] = then
        self._pending = {}

    def rewind(self, names: list[str], loops: int) -> None:
        known = (name for name in names if (loops, name) in self.kept)
        self._generators.set_states({("generators", n): self.kept[loops, n] for n in known})
