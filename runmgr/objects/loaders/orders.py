"""The indices of one pass over a DataLoader, as its own sampler gives them."""

import array
import copy
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from typing import Any, NamedTuple

import xxhash
from torch.utils.data import IterableDataset

from runmgr import pulse
from runmgr.objects import openings, parts
from runmgr.objects.loaders import components, draws
from runmgr.objects.loaders.batches import Digest
from runmgr.objects.loaders.draws import Draws


def samplers(loader: Any) -> list[Any]:
    found: list[Any] = []
    pending = [loader.batch_sampler, loader.sampler]
    while pending:
        if (sampler := pending.pop()) is not None and not any(sampler is s for s in found):
            found.append(sampler)
            pending += [getattr(sampler, name, None) for name in ("sampler", "batch_sampler")]
    return found


def is_torchs(sampler: Any) -> bool:
    return type(sampler).__module__.startswith(("torch.", "torchdata."))


def order_sources(loader: Any) -> list[Any]:
    """The samplers and what they hold. Not the dataset, whose state may be of any size."""
    found = samplers(loader)
    found += [value for sampler in found for value in components.attributes(sampler).values()]
    return [value for value in found if value is not loader.dataset]


def opening_sources(loader: Any) -> list[Any]:
    """What a pass depends on as it was at its start."""
    if not isinstance(loader.dataset, IterableDataset):
        found = _reached(loader)
    elif loader.num_workers:
        return copied(loader)
    else:
        found = components.with_globals(components.parts(loader.dataset))
    return found + openings.smallest(components.arrays(found)) + copied(loader)


def copied(loader: Any) -> list[Any]:
    """What its workers copy as they start. The steps' later changes do not reach them."""
    if not loader.num_workers:
        return []
    roots = loader.dataset, loader.collate_fn
    found = components.with_globals(components.parts(*roots))
    if apart := list(filter(parts.is_service, found)):  # A resume must not rewind their insides.
        found = components.with_globals(components.parts(*roots, without=apart), apart)
    if loader.persistent_workers:  # They have their copies from the first pass.
        is_stream = isinstance(loader.dataset, IterableDataset)
        return [each for each in found if is_stream or type(each) is not list]
    return found + openings.smallest(filter(openings.is_private, components.arrays(found)))


def read_at_opening(loader: Any) -> list[Any]:
    """Those of them whose content counts as it was then, whatever the steps do to it."""
    return order_sources(loader) + ([] if loader.persistent_workers else copied(loader))


def _reached(loader: Any) -> list[Any]:
    """The `order_sources`, and all that the user's samplers lead to, but for the dataset."""
    found = order_sources(loader)
    held = (components.attributes(e).values() for e in samplers(loader) if not is_torchs(e))
    deeper = components.parts(*itertools.chain(*held), without=[loader.dataset])
    found = list({id(each): each for each in found + deeper}.values())
    return components.with_globals(found, without=[loader.dataset])


def held_generators(loader: Any) -> dict[str, Any]:
    """The loader's generator, and those of its samplers by number and attribute."""
    held = {
        f"{index}/{name}": value
        for index, sampler in enumerate(samplers(loader))
        for name, value in components.attributes(sampler).items()
    }
    return {k: v for k, v in (held | {"loader": loader.generator}).items() if draws.has_state(v)}


def generators_of(loader: Any) -> dict[str, Any]:
    """Those, and any other that its samplers' or its stream's code can reach."""
    is_stream = isinstance(loader.dataset, IterableDataset)
    reached = (
        components.with_globals(components.parts(loader.dataset)) if is_stream else _reached(loader)
    )
    return with_others(held_generators(loader), reached)


def with_others(held: dict[str, Any], reached: Iterable[Any]) -> dict[str, Any]:
    """The generators among both. Only the first have names so far."""
    known = set(map(id, held.values()))
    others = components.named(e for e in reached if draws.has_state(e) and id(e) not in known)
    return {name: each for name, each in held.items() if draws.has_state(each)} | others


def batch_size_of(loader: Any) -> int | None:
    """None unless torch's code makes the batches, so that we can make them in another size."""
    is_known = loader.batch_sampler is not None and is_torchs(loader.batch_sampler)
    return getattr(loader.batch_sampler, "batch_size", None) if is_known else None


class Drawn(NamedTuple):
    """A batch's indices, with the count and the hash of all samples up to its end."""

    indices: Any
    samples: int
    order: int


class Order:
    """Made just before a pass is opened. It notes what a resume needs to draw the same again."""

    def __init__(self, loader: Any, record: dict[str, Any] | None = None) -> None:
        """With the `record` of its draws, it is a pass that an earlier attempt has begun."""
        own = generators_of(loader)
        self.noted = openings.note(opening_sources(loader))
        self.edits = openings.Edits()
        self.edits.keep(read_at_opening(loader))
        self.given: Digest | None = None  # Of a stream's latest batch.
        self.draws = Draws(own, record)
        self.opening = draws.snapshot(own)
        self.count = 0  # Of the batches that have been given out, or skipped.
        self.is_batched = loader.batch_sampler is not None
        self.size, self._drops_last = (
            batch_size_of(loader),
            getattr(loader.batch_sampler, "drop_last", False),
        )
        # torch's and Accelerate's samplers use a global generator only for their first index.
        self._draws_once = all(
            is_torchs(each)
            or type(each).__module__.startswith("accelerate.")
            or type(each) is range
            for each in samplers(loader)
        )
        self._indices: Iterator[Any] = iter(())
        self._calls = 0
        self._early: deque[Any] = deque()  # Drawn, but not yet given out.
        self._hash = xxhash.xxh3_64()
        ahead = loader.num_workers * (loader.prefetch_factor or 0)
        self._latest = deque([Drawn(None, 0, self._hash.intdigest())], maxlen=ahead + 2)

    def open(self, sampler: Iterable[Any]) -> None:
        self._indices = iter(sampler)

    def _draw(self) -> Any:
        if self._calls and self._draws_once:
            return next(self._indices)
        self._calls += 1
        return self.draws.call(self._calls, self._indices.__next__)

    def draw_early(self) -> bool:
        """Returns whether there was another batch."""
        try:
            self._early.append(copy.copy(self._draw()))  # Some samplers refill one list.
        except StopIteration:
            self._indices = iter(())
            return False
        return True

    def has_more(self) -> bool:
        return bool(self._early) or self.draw_early()

    def samples_drawn(self) -> int:
        return self._latest[-1].samples + sum(map(self._length, self._early))

    def draw_up_to(self, samples: int) -> None:
        while self.samples_drawn() < samples and self.draw_early():
            pass

    def _length(self, indices: Any) -> int:
        return len(indices) or 1 if self.is_batched and isinstance(indices, Sized) else 1

    def _count(self, indices: Any) -> None:
        with suppress(TypeError, ValueError, OverflowError):  # They need not be numbers.
            is_many = type(indices) is list or (self.is_batched and isinstance(indices, Sized))
            self._hash.update(array.array("q", indices if is_many else [indices]))
        samples = self._latest[-1].samples + self._length(indices)
        self._latest.append(Drawn(indices, samples, self._hash.intdigest()))

    def __next__(self) -> Any:
        indices = self._early.popleft() if self._early else self._draw()
        self._count(indices)
        self.count += 1
        return indices

    def after(self, taken: int) -> Drawn:
        """The last of that many batches, which must be a recent one."""
        return self._latest[taken - self.count - 1]

    def skip(self, samples: int, taken: int) -> int | None:
        """By samples, so that the place holds under another batch size. Returns their hash."""
        while (left := samples - self._latest[-1].samples) > 0 and self.has_more():
            pulse.beat()
            indices = self._early.popleft()
            if self._length(indices) > left:
                indices, rest = list(indices)[:left], list(indices)[left:]
                self._begin_with(rest)
            self._count(indices)
        self.count = taken
        return None if left > 0 else self._latest[-1].order

    def _begin_with(self, rest: list[Any]) -> None:
        if not (size := self.size):
            self._early.appendleft(rest)
            return
        flat = itertools.chain(rest, *self._early, itertools.chain.from_iterable(self._indices))
        batches = iter(lambda: list(itertools.islice(flat, size)), [])
        drops_last, self._early = self._drops_last, deque()
        self._indices = (each for each in batches if len(each) == size or not drops_last)
