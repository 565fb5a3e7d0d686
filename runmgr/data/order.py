"""The order of a pass: a loader's own sampler, drawn so that a resume can draw it again."""

import copy
import itertools
import operator
from collections import deque
from collections.abc import Collection, Sized
from contextlib import suppress
from typing import Any

import torch

from runmgr.data.passes import Pass
from runmgr.data.sources import samplers
from runmgr.messages import warn
from runmgr.state import rng

Request = tuple[int, Any]  # A batch's seed and its indices.
_PIECE = 64  # Batches drawn at once, since a sampler may have no end.


def seed_samplers(loader: Any, current: Pass) -> None:
    if hasattr(loader, "set_epoch"):  # It would pass its own count on to them.
        loader.set_epoch(current.number)
    for index, sampler in enumerate(samplers(loader)):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(current.number)
        for name, value in getattr(sampler, "__dict__", {}).items():
            if isinstance(value, rng.GENERATOR_TYPES) and value is not torch.default_generator:
                rng.reseed(value, rng.derive(current.seed, current.number, "sampler", index, name))


def _sum(indices: Any) -> int:
    """The same for the same samples, in batches of any size. 0 where they are not numbers."""
    with suppress(TypeError):
        return sum(map(operator.index, indices if isinstance(indices, Collection) else [indices]))
    return 0


class Order:
    """Iterates over the requests that are left. Workers take them long before a step does."""

    def __init__(self, loader: Any, current: Pass, rank: int) -> None:
        self._pass = current
        self._rank = rank
        self._is_batched = loader.batch_sampler is not None
        self._waiting: deque[Request] = deque()
        self._unused: deque[tuple[int, int]] = deque()  # Samples and their sum, of each batch.
        self._pieces = 0
        self._has_ended = False
        with rng.Apart(rng.derive(current.seed, current.number, "begin")):
            seed_samplers(loader, current)
        with rng.Apart(rng.derive(current.seed, current.number, "order")):
            self._draws = iter(loader.batch_sampler if self._is_batched else loader.sampler)
        self._skip()

    def _skip(self) -> None:
        current, samples, total = self._pass, 0, 0
        # By samples, so that the place holds under another batch size.
        while self.has_more() and samples + self._unused[0][0] <= current.samples:
            self._waiting.popleft()
            size, part = self._unused.popleft()
            samples, total = samples + size, total + part
        is_comparable = samples == current.samples or not self.has_more()
        if is_comparable and current.index_sum not in (None, total):
            warn(
                "The sampler's order is not what it was before the stop, so this pass repeats "
                "some samples and misses others. Either the dataset has changed, or the sampler "
                "depends on state that run.restore was not given."
            )
        current.samples, current.index_sum = samples, total
        # As far as the checkpoint had drawn, which is where a tracked sampler's state stands.
        while self._pieces < current.pieces and not self._has_ended:
            self._draw()

    def _draw(self) -> None:
        current = self._pass
        with rng.Apart(rng.derive(current.seed, current.number, "order", self._pieces)):
            # Copied: some samplers refill one list.
            drawn = [copy.copy(indices) for indices in itertools.islice(self._draws, _PIECE)]
        for number, indices in enumerate(drawn, self._pieces * _PIECE):
            size = max(1, len(indices)) if self._is_batched and isinstance(indices, Sized) else 1
            seed = rng.derive(current.seed, current.number, self._rank, number)
            self._waiting.append((seed, indices))
            self._unused.append((size, _sum(indices)))
        self._pieces += 1
        self._has_ended = len(drawn) < _PIECE
        current.pieces = max(current.pieces, self._pieces)

    def __iter__(self) -> "Order":
        return self

    def __next__(self) -> Request:
        if not self._waiting and not self._has_ended:
            self._draw()
        if not self._waiting:
            raise StopIteration
        return self._waiting.popleft()

    def has_more(self) -> bool:
        """Whether there is a batch that no step has used."""
        if not self._unused and not self._has_ended:
            self._draw()
        return bool(self._unused)

    def use(self) -> None:
        size, part = self._unused.popleft()
        self._pass.samples += size
        self._pass.index_sum = (self._pass.index_sum or 0) + part
