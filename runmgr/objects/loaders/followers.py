"""Following an iterator over a DataLoader that has no tap, so that a resume can read it again."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterableDataset

from runmgr.objects import openings
from runmgr.objects.loaders import batches, components, draws, orders
from runmgr.objects.loaders.draws import Draws

_FOLLOWER = "runmgr_follower"  # An attribute of an iterator.


class Follower:
    """For one that is not torch's own, or was opened before the run was entered.

    It is made just before the `loader` is opened, or else as the iterator is first seen.
    """

    def __init__(self, loader: Any, sources: list[Any]) -> None:
        own = {} if loader is None else orders.generators_of(loader)
        self.loader: Any = (lambda: None) if loader is None else weakref.ref(loader)
        self.state = components.attributes(loader).get("next_iter_state")  # torchdata's.
        self.noted = openings.note(sources)
        self.opening = {} if loader is None else draws.snapshot(own)
        self.draws, self.edits = Draws(own), openings.Edits()
        self.edits.keep([] if loader is None else orders.read_at_opening(loader))
        self.count = 0
        self.first: int | None = None  # The batches that it had given before.
        self.given: batches.Digest | None = None  # Of the latest batch, or of its indices.

    def attach(self, iterator: Any) -> None:
        reference, name = weakref.ref(iterator), step_of(iterator)
        self.first = iterator._num_yielded if self.first is None else self.first
        vars(iterator).update({_FOLLOWER: self, name: lambda: self._take(reference(), name)})

    def take_up(self, place: Mapping[str, Any]) -> None:
        """It is to repeat the calls of an earlier attempt."""
        self.draws, self.edits.log = Draws(self.draws.own, place["draws"]), dict(place["edits"])

    def _take(self, iterator: Any, name: str) -> Any:
        with self.edits.fetching(self.count, [] if iterator._num_workers else self.noted):
            found = self.draws.call(self.count, lambda: getattr(type(iterator), name)(iterator))
        self.count, self.given = self.count + 1, batches.digest(found, may_wait=False)
        return found

    def place(self, iterator: Any) -> dict[str, Any]:
        return {
            "taken": iterator._num_yielded,
            "first": self.first,
            "count": self.count,
            "given": self.given,
            "state": self.state,
            "opening": self.opening,
            "draws": self.draws.to_record(),
            "edits": dict(self.edits.log),
            "sources": openings.differing(self.noted, self.edits.kept),
        }


def step_of(iterator: Any) -> str:
    """The method that moves it on. Where the indices decide all, nothing need be loaded."""
    is_indexed = not (iterator._num_workers or isinstance(iterator._dataset, IterableDataset))
    return "_next_index" if is_indexed else "_next_data"


def sources_of(iterator: Any) -> list[Any]:
    """What it depends on, where its loader is not known."""
    is_read_here = isinstance(iterator._dataset, IterableDataset) and not iterator._num_workers
    return components.with_globals(components.parts(iterator._dataset)) if is_read_here else []


def of(iterator: Any) -> Follower:
    if _FOLLOWER not in vars(iterator):
        Follower(None, sources_of(iterator)).attach(iterator)
    found: Follower = vars(iterator)[_FOLLOWER]
    return found
