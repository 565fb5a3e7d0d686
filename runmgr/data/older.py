"""A pass that a checkpoint of format 1 or 2 lies in. Its order came from seeds that runmgr gave.

It is finished with the samples that are left. Every later pass is read as plain Python reads it.
"""

import copy
import inspect
import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader

from runmgr.data.passes import Pass, Plan
from runmgr.objects import rng
from runmgr.objects.loaders import components, draws, orders
from runmgr.objects.loaders.draws import Draws
from runmgr.ranks.group import Ranks

T = TypeVar("T")
_PIECE = 64  # Batches were drawn this many at a time.


def seed_cpu(seed: int) -> None:
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed >> 31)


class Seeds(Draws):
    """The seeds of that pass."""

    def __init__(self, data: Any, current: Pass, plan: Plan, ranks: Ranks) -> None:
        super().__init__({})
        self._data = data
        self._plan = plan
        self._ranks = ranks
        self._basis = current.seed, current.number

    def _own(self, seed: int, generator: str) -> int:
        """Ranks that the user had seeded differently were seeded apart."""
        groups, ranks = self._plan.groups.get(generator, [0]), self._ranks
        group = groups[ranks.rank] if len(groups) == ranks.size else ranks.rank * any(groups)
        return rng.derive(seed, generator, group) if group else seed

    @contextmanager
    def _seeded(self, *parts: int | str, by_group: bool) -> Iterator[None]:
        seed, before = rng.derive(*self._basis, *parts), draws.snapshot({})
        seed_cpu(seed)
        for name in ("python", "numpy", "torch") if by_group else ():
            if (own := self._own(seed, name)) != seed:
                rng.seed_global(name, own)
        try:
            yield
        finally:
            draws.put(before, {})

    def seed_samplers(self, settable: dict[str, Any]) -> None:
        seeded = [settable[name] for name in self._plan.seeded if name in settable]
        for key, generator in orders.held_generators(self._data).items():
            index, _, name = key.partition("/")
            sampler = orders.samplers(self._data)[int(index)] if name else None
            if name and not (any(sampler is s for s in seeded) and _seeds_itself(sampler, name)):
                seed = rng.derive(*self._basis, "sampler", int(index), name)
                rng.reseed(generator, self._own(seed, key))

    def of(self, sampler: Any) -> "Seeds":
        """As the sampler of a map-style loader."""
        self._sampler = sampler
        return self

    def __iter__(self) -> Iterator[Any]:
        with self._seeded("order", by_group=True):
            drawing = iter(self._sampler)
        for number in itertools.count():
            with self._seeded("order", number, by_group=True):
                piece = [copy.copy(each) for each in itertools.islice(drawing, _PIECE)]
            yield from piece
            if len(piece) < _PIECE:
                return

    def call(self, number: int, function: Callable[[], T]) -> T:
        """A stream's opening, or one of its batches."""
        data, rank = self._data, self._ranks.rank
        if not number and isinstance(data, DataLoader) and data.generator is not None:
            data.generator.manual_seed(rng.derive(*self._basis, rank, "loader"))
        with self._seeded(rank, number - 1 if number else "begin", by_group=False):
            return function()


def _seeds_itself(sampler: Any, attribute: str) -> bool:
    method = type(sampler).set_epoch
    return inspect.isfunction(method) and attribute in components.code_of(method).co_names
