"""The data of one `run.steps`: beginning its passes, and checking those that follow a resume."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from runmgr.data import epochs, lasting, prepared, sources
from runmgr.data.finder import Finder
from runmgr.data.history import History
from runmgr.data.holders import Holder
from runmgr.data.iterated import Iterated, Rebatched
from runmgr.data.older import Seeds
from runmgr.data.opening import Opening
from runmgr.data.pass_epochs import PassEpochs
from runmgr.data.passes import Pass, Plan
from runmgr.data.readers import Reader
from runmgr.data.skipping import Skipping
from runmgr.data.sources import END
from runmgr.data.streams import Stream
from runmgr.objects.loaders import components, places, taps
from runmgr.objects.loaders.batches import Digest, hashed, is_same
from runmgr.ranks.group import Ranks
from runmgr.ranks.lead import Role
from runmgr.tracked.tracker import Tracker
from runmgr.tracked.unnamed import Unnamed


class Surroundings(NamedTuple):
    """What all feeds of an attempt share."""

    unnamed: Unnamed
    tracker: Tracker
    ranks: Ranks
    role: Role
    report: Callable[[str, bool], None]


class Feed:
    """The data of one call of `run.steps`."""

    def __init__(self, given: Any, slot: int, around: Surroundings, sets_epochs: bool) -> None:
        self._slot = slot
        self._around = around
        self.data = data = sources.unwrapped(given)
        self._given, self._source = given, sources.without_bar(given)
        self.bar = None if given is self._source else given
        self.prepared = sources.prepared_in(given)
        self.is_skippable = sources.is_skippable(given)
        self.follows_format_1 = False  # Whether the checkpoint has format 1.
        self.holder: Holder | None = None
        self.workers = sources.workers_of(data)
        self.is_rebuilt = False  # Whether each epoch gives this loop another object.
        self.epochs = PassEpochs(given, sets_epochs)
        self._loaders = sources.loaders_of(given)
        self.kind = hashed(sources.describe(data), sources.length(data), *self.epochs.settable)
        self.history = History(self.kind)
        self.is_unchecked = False  # Whether it has had no pass since the checkpoint.
        self.interrupted: Plan | None = None  # The pass that the checkpoint lies in.
        self.plan: Plan | None = None
        self.iterators = self._iterators()
        has_state = sources.state_holder(data) is not None
        is_stream = not (self.is_skippable or sources.is_inert(data) or has_state)
        self._by_name = lasting.by_name(data) if is_stream else []
        self.can_be_held = is_stream and self._is_storable()
        self.reused: list[Any] = []  # The iterators that an earlier loop has also read from.
        # A weak reference, or it would keep the workers alive.
        self._reader: Callable[[], Reader | None] = lambda: None

    def _iterators(self) -> list[Any]:
        data = self.data
        if sources.state_holder(data) is not None or sources.is_indexed(data):
            return []
        owners = [data, components.attributes(data).get("dataset")]
        values = [value for owner in owners for value in components.attributes(owner).values()]
        found = components.iterators(data, *(() if components.is_iterator(data) else values))
        return [each for each in found if not self._around.tracker.names_of([each])]

    def _is_storable(self) -> bool:
        baseline = self._around.tracker.set_up.baseline
        return lasting.is_possible(self.data, self._iterators() + self._by_name, baseline)

    def _report(self, text: str, goes_on: bool = False) -> None:
        where = f" number {self._slot} of the epoch" if self._slot > 1 else ""
        subject = f"The data of run.steps{where}, {sources.describe(self.data)}"
        self._around.report(f"{subject}, {text}", goes_on)

    # Beginning a pass.

    def read(self, current: Pass, opening: Opening | None) -> Reader:
        """Begin a pass, or with no `opening` continue the interrupted one. All ranks call this."""
        plan, self.interrupted = self.interrupted, None
        self.workers = current.workers
        self.plan = plan = plan or self._new_plan(current)
        # Format 1 has the place in wrapped data as a stream's, so its pass is finished as one.
        if plan.number < 0 and self._given is not self.data:
            if self.prepared is not None:
                self.prepared.iteration = current.number
            reader = self._read_stream(self._given, current, plan, opening)
        else:
            reader = self._read(current, plan, opening)
            reader.prepared = self.prepared
            if (bar := self.bar) is not None:
                reader.bar, bar.n, bar.last_print_n = bar, current.batches, current.batches
        self.is_unchecked = self.follows_format_1 = False
        self._reader = weakref.ref(reader)
        return reader

    def _new_plan(self, current: Pass) -> Plan:
        plan = Plan(current.number, batch_size=sources.batch_size_of(self.data))
        if self.prepared is not None and self.follows_format_1:  # That format lacks the count.
            prepared.take_count(self.prepared, current.number)
        self.epochs.plan(plan)
        return plan

    def _read(self, current: Pass, plan: Plan, opening: Opening | None) -> Reader:
        if self.data is None:
            return Reader(current)
        if plan.is_old and (loader := self._as_older_releases_skipped()):
            return self._finish_old(loader, current, plan)
        if plan.is_held or (opening and self._must_be_held()):
            return self._hold(current, plan, opening)
        if plan.is_old or not self.is_skippable:
            return self._read_stream(self._source, current, plan, opening)
        reader = Skipping(self._source, current, plan, self._report)
        rewind = functools.partial(self._rewind, current, plan)
        if opening is None:
            self.epochs.give(current, plan)
            return reader.resume(rewind, None)
        self._begin(0)
        if self.epochs.give(current, plan) and reader.has_drawn():
            reader.note(waits=False)  # The loader was opened before it had its epoch.
            return reader.begin_again(rewind)
        return reader.begin(opening)

    def _must_be_held(self) -> bool:
        """Whether it reads from an iterator that was there before this pass."""
        baseline, written = self._around.tracker.set_up.baseline, self._around.unnamed.written
        is_put_back = self.is_unchecked and self.history.is_held

        def is_old(each: Any) -> bool:
            if baseline.number_of(each) is not None:
                return is_put_back or components.is_own(each)
            return is_put_back and id(each) in written

        is_due = self.reused or self._by_name or any(map(is_old, self.iterators))
        return self.can_be_held and bool(is_due)

    def _hold(self, current: Pass, plan: Plan, opening: Opening | None) -> Reader:
        unnamed, plan.is_held = self._around.unnamed, True
        if opening:
            self.history.begin(0)
        self.epochs.give(current, plan)
        iterator = opening and opening.iterator
        unnamed.hold_stream(iter(self._source) if iterator is None else iterator)
        return lasting.Held(unnamed, current)

    def _rewind(self, current: Pass, plan: Plan) -> None:
        self._around.unnamed.rewind_pass(current.opening)
        self.epochs.give(current, plan, again=self.prepared is not None)

    def _as_older_releases_skipped(self) -> Any:
        """The map-style loader to finish an old pass with, or None for a stream."""
        data = self.data
        if sources.is_indexed(data):
            return self._source
        if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
            return None
        if self.holder is None or self.holder.pending is not END:
            return None
        plain = object.__new__(DataLoader)  # torchdata's loader had its state left out.
        vars(plain).update(vars(getattr(data, "base_dataloader", data)), _iterator=None)
        return plain

    def _finish_old(self, data: Any, current: Pass, plan: Plan) -> Reader:
        loader = sources.unwrapped(data)
        seeds = Seeds(loader, current, plan, self._around.ranks)
        plan.places = [each or {} for each in plan.places[:1]] or [{}]
        plan.places[0] = (
            places.place_by_count(current.batches, current.samples, loader) | plan.places[0]
        )
        sampler = loader._index_sampler

        def rewind() -> None:
            self._rewind(current, plan)
            seeds.seed_samplers(self.epochs.settable)

        self.epochs.give(current, plan)
        return Skipping(data, current, plan, self._report).resume(rewind, seeds.of(sampler))

    def _read_stream(self, data: Any, current: Pass, plan: Plan, opening: Opening | None) -> Reader:
        holder = (
            self.holder
            if (sources.unwrapped(data) is self.data and plan.number >= 0) or data is self.data
            else None
        )
        state, is_new = END if holder is None else holder.pending, opening is not None
        unnamed = self._around.unnamed
        if opening:
            plan.random, plan.memories = opening.random, opening.memories
        seeds = Seeds(data, current, plan, self._around.ranks) if plan.is_old else None
        stream = Stream(data, current, plan, self.epochs, seeds, unnamed.fed)
        stream.fetching = unnamed.fetching
        finder = Finder(
            stream,
            current,
            plan,
            lambda: unnamed.rewind_pass(current.opening),
            self._report,
        )
        sizes = hashed(*components.sizes(components.parts(data)))
        has_changed = not is_new and sizes != self.history.sizes and self.history.steady > 0
        if is_new:
            plan.length = sources.length(data)
            self._begin(sizes)
        else:
            self._check_settings(data, current, plan)

        if holder is not None and state is not END:
            if is_new:
                finder.begin_after(
                    holder,
                    state,
                    unnamed.written,
                    lambda: self.epochs.give(current, plan, again=True),
                )
            else:
                finder.restore(holder, state)
        elif not is_new:
            finder.replay()
        elif opening and opening.iterator is not None:
            stream.take_over(opening.iterator)
        elif holder is not None:
            finder.begin(holder)
        else:
            stream.open()
        if holder is not None:
            holder.pending, holder.has_been_read = END, True
            holder.is_spoilt = stream.is_raw

        reader = (Rebatched if stream.is_raw else Iterated)(stream, finder.fetched, current, plan)
        self._follow(reader, stream, is_new, has_changed)
        return reader

    # The checks.

    def _check_settings(self, data: Any, current: Pass, plan: Plan) -> None:
        if issubclass(type(data), DataLoader) and data.num_workers != current.workers:
            taps.watch.listeners[-1].on_change(
                f"num_workers went from {current.workers} to {data.num_workers}. This pass is "
                f"finished with {current.workers}; later passes may have another order"
            )
        length = sources.length(data)
        if None not in (length, plan.length) and length != plan.length:
            self._report(
                f"has {length:,} batches, and had {plan.length:,} in this pass before the stop. "
                "Either it has changed, or it depends on something outside the program."
            )
            plan.length, self.history.steady = length, -1

    def _begin(self, sizes: int) -> None:
        """Note a new pass.

        The first after a resume has no batch to compare, so check the history.
        """
        history = self.history
        if self.is_unchecked and history.iterator == "place" and not history.is_held:
            self._report_iterator()
        if self.is_unchecked and history.workers not in (None, self.workers):
            taps.watch.listeners[-1].on_change(taps.other_workers(history.workers, self.workers))
        history.begin(sizes)

    def _report_iterator(self) -> None:
        self._report(
            "reads from an iterator that is kept from pass to pass, and the resume starts that "
            "iterator from the beginning. Pass the DataLoader itself, or use one "
            "run.steps(..., until=) for all of the steps."
        )

    def _follow(self, reader: Iterated, stream: Stream, is_new: bool, has_changed: bool) -> None:
        history, is_unchecked = self.history, self.is_unchecked
        may_start_over = is_unchecked and is_new and history.iterator == "unknown"
        may_start_over &= not history.is_held

        def on_first(first: Digest) -> None:
            if may_start_over and is_same(first, history.first):
                self._report_iterator()
            history.is_random |= stream.draws.has_drawn
            history.note_first(first)

        def on_end(length: int) -> None:
            if is_unchecked and not stream.is_raw and history.is_odd(length, has_changed):
                self._report(
                    f"had {length:,} batches in this pass, and {history.length:,} in each pass "
                    "before the stop. Either it has changed, or it depends on something "
                    "outside the program."
                )
            history.end(length)

        reader.on_first, reader.on_end = on_first, on_end

    # Around a checkpoint.

    def take_over(self, history: History) -> None:
        """Restore the epochs in a checkpoint's history, as the replayed code may not set them."""
        for name, calls in history.calls.items():
            if name in self.epochs.settable:
                epochs.make_up_for(self.epochs.settable[name], *calls[:2])
        self.epochs.set_stage_epochs(history.stages)
        if self.prepared is not None and history.iteration is not None:
            prepared.take_count(self.prepared, history.iteration)

    def leave(self, reader: Reader) -> None:
        """A pass is left before its end, and its workers are about to go."""
        if self.plan is not None:
            reader.note(waits=False)
            self.plan.upcoming = None

    def check_ranks(self, reader: Reader) -> None:
        """After the first batch of a run's first pass. All ranks call this."""
        orders = self._around.ranks.each(reader.first_order)
        if len(orders) > 1 and len(set(orders)) == 1 and orders[0] is not None:
            self._around.role.warn_once(
                "Every rank draws the same indices from this DataLoader. Unless each rank has a "
                "dataset of its own, give the loader a DistributedSampler."
            )

    def settle(self) -> None:
        """The loop is over."""
        if self.holder is not None:
            self.holder.settle()
        if self.bar is not None:
            self.bar.close()

    def remember(self) -> None:
        if self.holder is not None:
            self.holder.remember()

    def look_ahead(self, size: int) -> bool:
        """Whether the data has another step. Called during a step."""
        self.remember()
        return bool((reader := self._reader()) and reader.look_ahead(size))

    def take_more(self) -> list[Any]:
        """Another batch for the step that is running, if there is one."""
        self.forget()
        return reader.take(1) if (reader := self._reader()) else []

    def end_here(self) -> None:
        """The pass ends after this step, and the data is not asked again."""
        if reader := self._reader():
            reader.is_over = True

    def forget(self) -> None:
        if self.holder is not None:
            self.holder.forget()

    def lasting_iterator(self, look_at_code: bool) -> str | None:
        kept = self.reused
        if look_at_code and self.iterators and not kept:
            kept = [each for each in self.iterators if components.outlives_the_loop(each)]
            if not components.is_iterator(self.data) and components.outlives_the_loop(self.data):
                kept = [a for a in self._iterators() if any(a is b for b in self.iterators)]
        # A generator that reads from no other iterator may only draw random numbers, and have no
        # position to lose.
        has_place = not all(map(inspect.isgenerator, components.iterators(*kept)))
        return "place" if has_place else "unknown" if kept else None

    def note(self, is_between_passes: bool) -> None:
        """Bring the history and the plan up to this moment."""
        history = self.history
        calls = self.epochs.users_calls().items()
        history.calls = {name: (each.first, each.latest) for name, each in calls}
        history.stages = self.epochs.stage_epochs()
        history.iteration = None if self.prepared is None else self.prepared.iteration
        if self.plan is None:
            return
        if reader := self._reader():
            reader.note(waits=True)
        history.workers = self.workers
        history.iterator = self.lasting_iterator(is_between_passes and bool(self._slot))
        is_due = self.can_be_held and bool(self._slot) and not self.plan.is_held
        history.is_held = self.plan.is_held or (is_due and self._is_storable())

    def await_thread(self) -> None:
        if isinstance(reader := self._reader(), Iterated):
            reader.stream.await_thread()

    @property
    def is_reading(self) -> bool:
        return self._reader() is not None

    def managed(self) -> list[Any]:
        """The objects whose place in the pass this restores, so that nothing else may."""
        plan = self.interrupted or self.plan
        if (plan and plan.is_held) or (self.history.is_held and not self.is_reading):
            return []
        found = [*self.iterators, *self.reused, *(self.holder.owners() if self.holder else ())]
        is_own = components.is_iterator(self.data) and not components.is_rewound(self.data)
        found += [self.data] if is_own else []
        return found + sources.place_keepers(self._source)
