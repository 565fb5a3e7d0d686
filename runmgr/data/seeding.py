"""The epochs and seeds that the samplers get at the start of a pass."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from runmgr.data import epochs, libraries, sources
from runmgr.data.components import code_of, named, parts
from runmgr.data.digests import hashed
from runmgr.data.passes import Pass, Plan
from runmgr.objects import rng
from runmgr.objects.compare import fingerprint
from runmgr.ranks.group import Ranks

_GLOBALS = "python", "numpy", "torch"
_MOST_REMEMBERED = 64
_LARGEST_USERS_SEED = 2**40  # Ours have 63 bits.


class Seeding:
    """The parts of one piece of data that take an epoch or a seed."""

    def __init__(self, data: Any, ranks: Ranks, prepared: Any = None) -> None:
        """`prepared`: Accelerate's loader, which gives the other parts their epochs."""
        self._data = data
        self._prepared = prepared
        self._ranks = ranks
        self._samplers = sources.samplers(data) if isinstance(data, DataLoader) else []
        found = parts(data, *self._samplers)
        self.settable = named(filter(epochs.has_set_epoch, found))
        self.stages = named(filter(libraries.counts_epochs, found))
        epochs.watch(self.settable.values())
        libraries.replace_clock_seeds(found)

    def users_calls(self) -> dict[str, epochs.Calls]:
        calls = {name: epochs.calls_of(part) for name, part in self.settable.items()}
        return {name: each for name, each in calls.items() if each.is_users}

    def stage_epochs(self) -> dict[str, int]:
        return {name: stage.epoch for name, stage in self.stages.items()}

    def set_stage_epochs(self, values: dict[str, int]) -> None:
        for name in values.keys() & self.stages.keys():
            self.stages[name].epoch = values[name]

    def plan(self, plan: Plan) -> None:
        """Record in `plan` the epochs that the parts have at the start of a new pass."""
        plan.stages = self.stage_epochs()
        if self._prepared is not None:
            plan.iteration = self._prepared.iteration
        for name, calls in self.users_calls().items():
            plan.epochs[name] = calls.latest
            plan.seeded += [name] if calls.is_fresh else []
            calls.is_fresh = False

    def set_users_epochs(self, plan: Plan, again: bool = False) -> None:
        """Give the parts the epochs in `plan`.

        With `again`, also repeat the user's calls since the resume, which a loaded state has
        undone.
        """
        for name, epoch in plan.epochs.items():
            if epoch is not None and (part := self.settable.get(name)) is not None:
                calls = epochs.calls_of(part)
                if calls.given != epoch or (again and calls.is_live):
                    epochs.give(part, epoch)
        self.set_stage_epochs(plan.stages)
        if self._prepared is not None and plan.iteration is not None:
            self._prepared.set_epoch(plan.iteration)

    def seed_samplers(self, current: Pass, plan: Plan) -> None:
        users = {id(self.settable.get(name)) for name in plan.epochs}
        seeded = {id(self.settable.get(name)) for name in plan.seeded}
        if plan.iteration is not None:
            users.add(id(self._data))
        is_ours = users.isdisjoint(map(id, (self._data, *self._samplers)))
        # Otherwise the loader would pass its own count on to the samplers.
        if hasattr(self._data, "set_epoch") and id(self._data) not in users:
            epochs.give(self._data, current.number)
        for index, sampler in enumerate(self._samplers):
            if is_ours and hasattr(sampler, "set_epoch"):
                epochs.give(sampler, current.number)
            for (at, name), generator in sources.held_generators(self._data).items():
                if at == index and not (id(sampler) in seeded and _is_seeded_by_it(sampler, name)):
                    seed = rng.derive(current.seed, current.number, "sampler", index, name)
                    rng.reseed(generator, self._own(seed, plan, f"{index}/{name}"))

    def _own(self, seed: int, plan: Plan, generator: str) -> int:
        groups = plan.groups.get(generator, [0])
        if len(groups) == self._ranks.size:
            group = groups[self._ranks.rank]
        else:  # The number of ranks has changed.
            group = self._ranks.rank if any(groups) else 0
        return rng.derive(seed, generator, group) if group else seed

    @contextmanager
    def apart(self, seed: int, plan: Plan) -> Iterator[None]:
        """Seed the global generators for a sampler, and put them back afterwards."""
        with rng.Apart(seed):
            for name in _GLOBALS if plan.groups else ():
                if (own := self._own(seed, plan, name)) != seed:
                    rng.seed_global(name, own)
            yield


def _is_seeded_by_it(sampler: Any, attribute: str) -> bool:
    method = type(sampler).set_epoch
    return inspect.isfunction(method) and attribute in code_of(method).co_names


class RankSeeds:
    """Which ranks the user gave equal seeds, noted before our own seeding hides that."""

    def __init__(self) -> None:
        self.of_globals: dict[str, list[int]] = {}
        self._first_seen: dict[int, tuple[Any, int]] = {}

    def own(self, data: Any, is_first_pass: bool) -> dict[str, int]:
        """This rank's digest of each generator that a sampler may draw from."""
        found = {}
        if is_first_pass:
            states = rng.capture(torch.device("cpu"), alone=False)
            found = {name: hashed(fingerprint(states[name])) for name in _GLOBALS}
        elif torch.initial_seed() < _LARGEST_USERS_SEED:
            found["torch"] = torch.initial_seed()
        held = sources.held_generators(data) if isinstance(data, DataLoader) else {}
        for (index, name), generator in held.items():
            seen = self._first_seen.pop(id(generator), None)
            seen = seen or (generator, hashed(fingerprint(rng.generator_state(generator))))
            self._first_seen[id(generator)], found[f"{index}/{name}"] = seen, seen[1]
        while len(self._first_seen) > _MOST_REMEMBERED:
            del self._first_seen[next(iter(self._first_seen))]
        return found

    def groups(self, everyones: list[dict[str, int]], is_first_pass: bool) -> dict[str, list[int]]:
        """For each generator that differs among the ranks: the group of each rank.

        A group is named by its lowest rank, and its ranks have the same state.
        """
        found = {}
        for name in everyones[0]:
            values = [each.get(name) for each in everyones]
            if None not in values and len(set(values)) > 1:
                found[name] = [values.index(value) for value in values]
        if is_first_pass:
            self.of_globals = {name: found[name] for name in _GLOBALS if name in found}
        return self.of_globals | found
