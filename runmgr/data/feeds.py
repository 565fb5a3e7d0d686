"""The data of each `run.steps`, and what a checkpoint stores of it."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

from runmgr.data import epochs, lasting, sources
from runmgr.data.feed import Feed, Surroundings
from runmgr.data.history import History
from runmgr.data.holders import Holder
from runmgr.data.passes import Plan, from_record
from runmgr.data.sources import END
from runmgr.objects import masking
from runmgr.objects.records import everything_in
from runmgr.ranks.group import Ranks
from runmgr.ranks.lead import Role
from runmgr.tracked.unnamed import Unnamed

__all__ = ["Feed", "Feeds"]

_MOST_CHECKED = 64  # How many `run.steps` loops of one epoch are checked.
_MOST_EARLIER = 8  # How many kinds of data from earlier loops are remembered, in case one returns.


class Feeds:
    """The feeds of the current outermost loop: one slot for each `run.steps` of an epoch."""

    def __init__(
        self, unnamed: Unnamed, ranks: Ranks, role: Role, report: Callable[[str, bool], None]
    ) -> None:
        """`report` is told, in a sentence or two, of any way in which a resume is not exact."""
        self._around = Surroundings(unnamed, unnamed.tracker, ranks, role, report)
        self.sets_epochs = True  # Whether a loader gets `set_epoch` where the user gives none.
        self._feeds: dict[int, Feed] = {}
        self._latest: Feed | None = None
        self._holders: list[Holder] = []
        self._earlier: dict[int, History] = {}  # Of earlier loops, by kind.

        # From the checkpoint, for data that has not been met since.
        self._states: dict[int, dict[str, Any]] = {}
        self._histories: dict[int, History] = {}
        # The kinds in `_earlier` that have had no pass since the resume.
        self._unmet: set[int] = set()
        self._plan: Plan | None = None
        self._is_from_format_1 = False

    def clear(self) -> None:
        """Another outermost loop begins."""
        self._note()
        unchecked = {feed.history.kind for feed in self._feeds.values() if feed.is_unchecked}
        self._unmet |= unchecked | {each.kind for each in self._histories.values()}
        for history in self._all_histories().values():
            self._earlier.pop(history.kind, None)
            self._earlier[history.kind] = history
        self._earlier = dict(list(self._earlier.items())[-_MOST_EARLIER:])
        self._feeds, self._states, self._histories, self._plan = {}, {}, {}, None
        self._is_from_format_1 = False

    def close(self) -> None:
        """Let go of the user's data. Else its workers would live until the next garbage collection,
        where torch may wait five seconds for each."""
        self._feeds, self._latest, self._holders = {}, None, []

    def open(self, slot: int, data: Any, is_mid_pass: bool) -> Feed:
        """All ranks call this. `is_mid_pass`: the checkpoint lies inside a pass of this loop."""
        feed, before = Feed(data, slot, self._around, self.sets_epochs), self._feeds.get(slot)
        self._feeds[slot] = feed
        feed.follows_format_1 = self._is_from_format_1 and before is None
        tracker = self._around.tracker
        for name in tracker.names_of(sources.place_keepers(data)):
            tracker.forget(name)
        self._give_history(slot, feed, before)
        if is_mid_pass:
            feed.interrupted = self._plan or Plan(is_old=True)
        self._give_holder(slot, feed, before)
        self._check_iterators(feed, before)
        self._latest = feed
        return feed

    def _is_tracked(self, value: Any) -> bool:
        return bool(self._around.tracker.names_of([value]))

    def _give_history(self, slot: int, feed: Feed, before: Feed | None) -> None:
        for part in feed.epochs.settable.values():
            # These may have got their epochs from the checkpoint.
            if not (self._is_tracked(part) or id(part) in self._around.unnamed.written):
                epochs.note_earlier_call(part)
        if before is not None:
            if before.kind == feed.kind:
                feed.history, feed.is_unchecked = before.history, before.is_unchecked
        elif (saved := self._histories.pop(slot, None)) is not None:
            feed.take_over(saved)
            if saved.kind == feed.kind:
                feed.history, feed.is_unchecked = saved, True
        elif (earlier := self._earlier.get(feed.kind)) is not None:
            feed.history = replace(earlier)
            if feed.kind in self._unmet:
                self._unmet.remove(feed.kind)
                feed.take_over(earlier)
                feed.is_unchecked = True

    def _give_holder(self, slot: int, feed: Feed, before: Feed | None) -> None:
        saved, value = self._states.pop(slot, None), sources.state_holder(feed.data)
        if value is None:
            return
        known = [each for each in self._holders if each.value is value]
        feed.holder = holder = known[0] if known else Holder(value, self._is_tracked)
        for each in (each for each in self._holders if each.dataset is holder.dataset):
            holder.fresh = each.fresh
        in_use = [each.holder for each in self._feeds.values()]
        for each in [h for h in self._holders if h not in in_use and h.pending is END]:
            each.forget_place()  # Its dataset may live on in another loader.
            self._holders.remove(each)
        self._holders += [] if known else [holder]
        if before and before.holder is not None:
            feed.is_rebuilt = before.is_rebuilt or before.holder is not holder
        if not saved or holder.has_been_read:
            return
        saved = self._unmasked(saved)
        if feed.interrupted:
            feed.interrupted.states = self._unmasked(feed.interrupted.states)
        holder.fresh = saved.get("fresh")
        if feed.interrupted or (not saved["rebuilt"] and saved["workers"] == feed.workers):
            holder.pending, holder.is_loaded = saved["state"], False
            holder.was_left = feed.history.was_left

    def _unmasked(self, state: Any) -> Any:
        if not any(map(masking.is_masked, everything_in(state))):
            return state
        with closing(self._around.tracker.lookup()) as lookup:
            return lookup.loader().revived(None, state, "the data's state")

    def _check_iterators(self, feed: Feed, before: Feed | None) -> None:
        earlier = {
            id(each) for other in (before, self._latest) if other for each in other.iterators
        }
        feed.reused = [each for each in feed.iterators if id(each) in earlier]
        if feed.can_be_held or lasting.may_start_over(feed.data):
            return
        if id(feed.data) in earlier or feed.lasting_iterator(look_at_code=False) == "place":
            self._around.role.warn_once(
                "run.steps was given the same iterator again, and a resume cannot restore that "
                "iterator's position. Pass the DataLoader itself, or a new iterator for each loop."
            )

    @property
    def current(self) -> Feed:
        """That of the step which is running."""
        assert self._latest
        return self._latest

    def holders(self) -> list[Any]:
        """The objects whose state the feeds restore, so that nothing else may."""
        return [feed.holder.value for feed in self._feeds.values() if feed.holder is not None]

    def managed(self) -> list[Any]:
        """The objects that a resume puts in place by itself, and that are no unnamed state."""
        return [each for feed in self._feeds.values() for each in feed.managed()]

    def await_threads(self) -> None:
        for feed in self._feeds.values():
            feed.await_thread()

    def _note(self) -> None:
        is_between_passes = not any(feed.is_reading for feed in self._feeds.values())
        for feed in self._feeds.values():
            feed.note(is_between_passes)

    def _all_histories(self) -> dict[int, History]:
        return self._histories | {slot: feed.history for slot, feed in self._feeds.items()}

    def _kept_histories(self) -> dict[int, History]:
        """The histories to store. Later loops of an epoch are restored too, but not checked."""
        needed = {*self._states, *(slot for slot, f in self._feeds.items() if f.holder)}
        return {
            slot: each
            for slot, each in self._all_histories().items()
            if slot <= _MOST_CHECKED
            or slot in needed
            or each.calls
            or each.stages
            or each.iteration
        }

    def to_records(self) -> tuple[dict[int, Any], dict[str, Any]]:
        """The state of data that has its own, by slot; and what else a resume needs to know."""
        self._note()
        states = self._states | {
            slot: {"state": f.holder.to_record(), "workers": f.workers, "rebuilt": f.is_rebuilt}
            | {"fresh": f.holder.fresh}
            for slot, f in self._feeds.items()
            if f.holder is not None
        }
        plan = (self._latest and self._latest.plan) or self._plan
        return states, {
            "plan": plan and dict(vars(plan)),
            "histories": {slot: dict(vars(each)) for slot, each in self._kept_histories().items()},
            "earlier": [dict(vars(each)) for each in self._earlier.values()],
        }

    def load(
        self,
        states: dict[int, Any],
        notes: dict[str, Any],
        ranks: int,
        is_live: Callable[[], bool],
    ) -> None:
        """`ranks`: how many saved the checkpoint. `is_live`: whether the code's replay is over."""
        epochs.expect_replay(is_live)
        self._states, self._is_from_format_1 = states, not notes
        self._plan = from_record(Plan, notes["plan"]) if notes.get("plan") else None
        histories = notes.get("histories", {})
        self._histories = {slot: from_record(History, each) for slot, each in histories.items()}
        earlier = [from_record(History, each) for each in notes.get("earlier", ())]
        self._earlier = {each.kind: each for each in earlier}
        self._unmet = set(self._earlier)
        if self._plan and "places" not in notes["plan"]:
            self._plan.is_old = True
        if ranks != self._around.ranks.size:
            self._keep_only_the_order(ranks)

    def _keep_only_the_order(self, ranks: int) -> None:
        """After a change in the number of ranks, batches can be neither restored nor compared."""
        self._states, self._earlier = {}, {}
        for slot, old in self._histories.items():
            self._histories[slot] = History(
                old.kind, calls=old.calls, stages=old.stages, iteration=old.iteration
            )
        if plan := self._plan:
            unknown = dict.fromkeys(("order", "upcoming", "memory", "last")) | {
                "states": [],
                "drawn": 0,
            }
            size = self._around.ranks.size
            places = [
                p and p | unknown | {"samples": p["samples"] * ranks // size} for p in plan.places
            ]
            self._plan = replace(
                plan, length=None, first=None, upcoming=None, held=None, states=[], places=places
            )
