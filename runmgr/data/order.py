"""The order of a pass: a loader's own sampler, drawn so that a resume can draw it again."""

import copy
import itertools
import operator
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sized
from contextlib import suppress
from typing import Any

from runmgr import pulse
from runmgr.data.digests import Digest, digest
from runmgr.data.passes import Pass, Plan
from runmgr.data.seeding import Seeding
from runmgr.data.sources import batch_size_of
from runmgr.objects import rng

Request = tuple[int, Any]  # A batch's seed and its indices.
_PIECE = 64  # Batches are drawn this many at a time, since a sampler may have no end.


def _sum(indices: Any) -> int:
    """A checksum of indices that does not depend on the batch size. 0 if they are not integers."""
    with suppress(TypeError):
        return sum(map(operator.index, indices if isinstance(indices, Collection) else [indices]))
    return 0


class _Shortened:
    """A sampler without its first few indices, so that a batch begins at the checkpoint's place."""

    def __init__(self, sampler: Any, count: int) -> None:
        self.left_out: list[Any] = []
        self._sampler = sampler
        self._count = count

    def __iter__(self) -> Iterator[Any]:
        return self._rest(iter(self._sampler))

    def _rest(self, indices: Iterator[Any]) -> Iterator[Any]:
        self.left_out += itertools.islice(indices, self._count)
        yield from indices


class Order:
    """The requests left in a pass. Workers take them long before a step uses the batches."""

    def __init__(self, loader: Any, current: Pass, plan: Plan, seeding: Seeding, rank: int) -> None:
        self._pass = current
        self._rank = rank
        self._apart = lambda *parts: seeding.apart(
            rng.derive(current.seed, current.number, *parts), plan
        )
        self._is_batched = loader.batch_sampler is not None
        self._waiting: deque[Request] = deque()
        self._unused: deque[tuple[int, int]] = deque()  # Samples and their sum, of each batch.
        self._pieces = 0
        self._has_ended = False
        source = loader.batch_sampler if self._is_batched else loader.sampler
        self._shortened = _Shortened(None, 0)
        if (size := batch_size_of(loader)) and current.samples % size:
            source = copy.copy(source)
            source.sampler = self._shortened = _Shortened(source.sampler, current.samples % size)
        with self._apart("begin"):
            seeding.set_users_epochs(plan)
            seeding.seed_samplers(current, plan)
        with self._apart("order"):
            self._draws = iter(source)

    def first_request(self) -> Request | None:
        return self._waiting[0] if self.has_more() else None

    def beginning(self) -> Digest | None:
        """A digest of the first indices, before any is taken."""
        return digest([indices for _, indices in self._waiting]) if self.has_more() else None

    def skip(self, load: Callable[[], object] | None = None) -> bool:
        """Skip to the checkpoint's place in the pass. With `load`, each skipped batch is also made.

        Returns whether the skipped samples were those that had been trained on.
        """
        current = self._pass
        self.has_more()
        samples, total = len(self._shortened.left_out), _sum(self._shortened.left_out)
        # By samples, so that the place holds under another batch size.
        while self.has_more() and samples + self._unused[0][0] <= current.samples:
            pulse.beat()
            (load or self._waiting.popleft)()
            size, part = self._unused.popleft()
            samples, total = samples + size, total + part
        if samples < current.samples and self.has_more() and not load:
            (seed, indices), used = self._waiting[0], current.samples - samples
            rest = list(indices)[used:]
            samples, total = current.samples, total + _sum(list(indices)[:used])
            self._waiting[0], self._unused[0] = (seed, rest), (len(rest), _sum(rest))
        is_same = current.index_sum in (None, total)
        current.samples, current.index_sum = samples, total
        # Draw as far as the earlier attempt had, as a tracked sampler's state is from there.
        while self._pieces < current.pieces and not self._has_ended:
            self._draw()
        return is_same

    def _draw(self) -> None:
        current = self._pass
        with self._apart("order", self._pieces):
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
