"""Reading a stream, in batches of the size that is asked for now."""

from collections import deque
from collections.abc import Callable
from typing import Any

from runmgr.data.passes import Pass, Plan
from runmgr.data.readers import Reader
from runmgr.data.sources import END
from runmgr.data.streams import Stream
from runmgr.objects.loaders.batches import Digest, digest
from runmgr.objects.loaders.draws import States


class Iterated(Reader):
    """The batches of a stream that stands at its place."""

    def __init__(self, stream: Stream, fetched: list[Any], current: Pass, plan: Plan) -> None:
        """`fetched`: the next batch or END, if it has been taken from the stream already."""
        super().__init__(current)
        self.on_first: Callable[[Digest], None] = lambda first: None
        self.on_end: Callable[[int], None] = lambda length: None
        self.stream = stream
        self._plan = plan
        self._early = fetched
        self._fetched: list[Any] = []
        self._has_ended = False
        self._before: States = plan.before_upcoming  # The generators, before those were fetched.

    def _from_stream(self) -> Any:
        if self._early:
            return self._early.pop()
        return self.stream.next() if self.stream.count else self.stream.next_with_digest()[0]

    def _next(self) -> Any:
        batch = self._from_stream()
        if batch is END:
            if not self._has_ended:
                self._has_ended = True
                self.on_end(self._pass.batches + len(self._fetched))
        elif not self._pass.batches and not self._fetched:
            self._plan.first = first = digest(batch)
            self.on_first(first)
        return batch

    def has_step(self, size: int) -> bool:
        """Fetches the step's batches, as a stream cannot tell otherwise whether it has any."""
        while len(self._fetched) < size and not self._has_ended:
            if self._fetched and self.prepared is not None and self.prepared.end_of_dataloader:
                break  # Asked once more, it would end the pass before its last step.
            if (batch := self._next()) is not END:
                self._before = (
                    self._before if self._fetched else self.stream.draws.before or self._before
                )
                self._fetched.append(batch)
        return bool(self._fetched)

    def _batches_of_step(self, size: int) -> list[Any]:
        self.has_step(size)
        batches, self._fetched = self._fetched[:size], self._fetched[size:]
        return batches

    def note(self, waits: bool) -> None:
        self._plan.draws, self._plan.before_upcoming = self.stream.draws.to_record(), self._before
        self._plan.worker_draws |= self.stream.in_workers()[0]
        self._plan.upcoming = digest(self._fetched[0]) if self._fetched else None
        self._plan.inside = self.stream.count, self.stream.inside()


class Rebatched(Iterated):
    """The rest of a pass that began with another batch size: its samples, collated anew."""

    def __init__(self, stream: Stream, fetched: list[Any], current: Pass, plan: Plan) -> None:
        super().__init__(stream, fetched, current, plan)
        self._count, self._used = plan.place = plan.place or (current.batches, 0)
        self._samples: deque[tuple[Any, tuple[int, int]]] = deque()  # With the place after each.
        self._place = plan.place  # After the batches that have been fetched.

    def _next(self) -> Any:
        loader = self.stream.data
        size, drop_last = loader.batch_sampler.batch_size, loader.batch_sampler.drop_last
        while len(self._samples) < size and (samples := self._from_stream()) is not END:
            for index in range(self._used, len(samples)):
                self._samples.append((samples[index], (self._count, index + 1)))
            self._count, self._used = self._count + 1, 0
        if len(self._samples) < (size if drop_last else 1):
            self._has_ended = True
            self.on_end(0)
            return END
        taken = [self._samples.popleft() for _ in range(min(size, len(self._samples)))]
        self._place = taken[-1][1]
        return loader.collate_fn([sample for sample, _ in taken])

    def _batches_of_step(self, size: int) -> list[Any]:
        self._plan.place = self._place
        return super()._batches_of_step(size)

    def note(self, waits: bool) -> None:
        super().note(waits)
        self._plan.upcoming = None
