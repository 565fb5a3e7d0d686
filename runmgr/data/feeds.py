"""The data of each `run.steps`, and the state that it carries from one pass to the next."""

import copy
from collections.abc import Callable
from typing import Any

from runmgr.data import sources
from runmgr.data.passes import Pass
from runmgr.data.readers import Reader, open_reader
from runmgr.data.sources import END
from runmgr.messages import warn
from runmgr.ranks.group import Ranks
from runmgr.ranks.lead import Role
from runmgr.state.tracker import Tracker


class Feed:
    """The data of one call of `run.steps`."""

    def __init__(self, data: Any, rank: int) -> None:
        self.data = data
        self.holder = sources.state_holder(data)
        self.workers = sources.workers_of(data)
        self.is_rebuilt = False  # Whether each epoch gives this loop another object.
        self.pending: Any = END  # Saved state that the holder has not been given yet.
        self._rank = rank
        self._remembered: Any = END

    def read(self, current: Pass) -> Reader:
        self.workers = current.workers
        state, self.pending = self.pending, END
        return open_reader(self.data, current, self._rank, state)

    def settle(self) -> None:
        """The loop is over. If it made no pass, its data still takes the saved state."""
        if self.pending is not END:
            self.holder.load_state_dict(self.pending)
            self.pending = END

    def remember(self) -> None:
        """Called before a fetch: a checkpoint that follows it must not count that batch."""
        self._remembered = copy.deepcopy(self.holder.state_dict())

    def forget(self) -> None:
        self._remembered = END

    def to_record(self) -> dict[str, Any]:
        state = self.holder.state_dict() if self._remembered is END else self._remembered
        return {"state": state, "workers": self.workers, "rebuilt": self.is_rebuilt}


class Feeds:
    """The feeds of the current outermost loop: one slot for each `run.steps` of an epoch."""

    def __init__(
        self, tracker: Tracker, ranks: Ranks, role: Role, report: Callable[[str], None]
    ) -> None:
        """`report` is told, in a sentence or two, of any way in which a resume is not exact."""
        self._tracker = tracker
        self._ranks = ranks
        self._role = role
        self._report = report
        self._feeds: dict[int, Feed] = {}
        self._saved: dict[int, dict[str, Any]] = {}  # For slots that have no feed yet.
        self._iterator: Any = None

    def clear(self) -> None:
        self._feeds, self._saved = {}, {}

    def open(self, slot: int, data: Any, is_mid_pass: bool) -> Feed:
        """All ranks call this. `is_mid_pass`: the checkpoint lies inside a pass of this loop."""
        feed, before = Feed(data, self._ranks.rank), self._feeds.get(slot)
        self._feeds[slot] = feed
        self._check(feed)
        for name in self._tracker.names_of(sources.place_keepers(data)):
            self._tracker.forget(name)
        saved = self._saved.pop(slot, None)
        if feed.holder is None:
            return feed
        if before and before.holder is not None:
            feed.is_rebuilt = before.is_rebuilt or before.holder is not feed.holder
        if saved and (is_mid_pass or (not saved["rebuilt"] and saved["workers"] == feed.workers)):
            feed.pending = saved["state"]
        return feed

    def _check(self, feed: Feed) -> None:
        if self._ranks.size > 1 and sources.is_unsharded(feed.data):
            self._role.warn_once(
                "Every rank draws the same indices from this DataLoader. Unless each has a "
                "dataset of its own, give it a DistributedSampler."
            )
        if hasattr(feed.data, "__next__") and feed.holder is None:
            if feed.data is self._iterator:
                warn(
                    "run.steps was given the same iterator again. A resume cannot find its place "
                    "in that: pass the DataLoader itself, or a new iterator for each loop."
                )
            self._iterator = feed.data

    def holders(self) -> list[Any]:
        """The objects whose state the feeds restore, so that nothing else may."""
        return [feed.holder for feed in self._feeds.values() if feed.holder is not None]

    def managed(self) -> list[Any]:
        """The objects that a resume puts in place by itself, which need not be tracked."""
        found = self.holders()
        for feed in self._feeds.values():
            found += sources.reseeded_generators(feed.data)
            found += [feed.data] if hasattr(feed.data, "__next__") else []
        return found

    def to_records(self) -> tuple[dict[int, Any], dict[str, Any]]:
        """The state of data that has its own, by slot; and what else a resume needs to know."""
        own = {s: feed.to_record() for s, feed in self._feeds.items() if feed.holder is not None}
        return self._saved | own, {}

    def load(self, states: dict[int, Any], notes: dict[str, Any]) -> None:
        self._saved = states
