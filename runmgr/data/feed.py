"""The data of one `run.steps`: beginning its passes, and checking those that follow a resume."""

import copy
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from runmgr.data import components, epochs, indexed, libraries, sources
from runmgr.data.digests import Digest, hashed, is_same
from runmgr.data.finder import Finder
from runmgr.data.history import History, carried_state
from runmgr.data.holders import Holder
from runmgr.data.indexed import Indexed
from runmgr.data.iterated import Iterated, Rebatched
from runmgr.data.order import Order
from runmgr.data.passes import Pass, Plan
from runmgr.data.prepared import Prepared
from runmgr.data.readers import Reader
from runmgr.data.seeding import RankSeeds, Seeding
from runmgr.data.sources import END
from runmgr.data.streams import Stream
from runmgr.data.workers import carries_random_state
from runmgr.ranks.group import Ranks
from runmgr.ranks.lead import Role
from runmgr.tracked.kinds.stateful import has_state
from runmgr.tracked.tracker import Tracker
from runmgr.tracked.unnamed import Unnamed

_BEGINNING_OF_A_PASS = 7  # A tag for `Ranks.agree` that differs from all of the boundary's.


class Surroundings(NamedTuple):
    """What all feeds of an attempt share."""

    unnamed: Unnamed
    tracker: Tracker
    ranks: Ranks
    role: Role
    report: Callable[[str, bool], None]
    seeds: RankSeeds


class Feed:
    """The data of one call of `run.steps`."""

    def __init__(self, given: Any, slot: int, around: Surroundings) -> None:
        self._slot = slot
        self._around = around
        self.data = data = sources.unwrapped(given)
        self._given, loader = given, sources.without_bar(given)
        self.bar = None if given is loader else given
        is_prepared = libraries.is_prepared(loader)
        self.prepared = Prepared(loader, loader is not data) if is_prepared else None
        self.follows_format_1 = False  # Whether the checkpoint has format 1.
        self.holder: Holder | None = None
        self.workers = sources.workers_of(data)
        self.is_rebuilt = False  # Whether each epoch gives this loop another object.
        self.seeding = Seeding(data, around.ranks, loader if is_prepared else None)
        self.kind = hashed(sources.describe(data), sources.length(data), *self.seeding.settable)
        self.history = History(self.kind)
        self.is_unchecked = False  # Whether it has had no pass since the checkpoint.
        self.interrupted: Plan | None = None  # The pass that the checkpoint lies in.
        self.plan: Plan | None = None
        self.iterators = self._iterators()
        # Found now, as an exhausted wrapper drops them.
        self._loaders = self._persistent_iterators()
        self.reused: list[Any] = []  # The iterators that an earlier loop has also read from.
        # A weak reference, or it would keep the workers alive.
        self._reader: Callable[[], Reader | None] = lambda: None

    def _iterators(self) -> list[Any]:
        data = self.data
        if sources.state_holder(data) is not None or sources.is_indexed(data):
            return []
        owners = [data, components.attributes(data).get("dataset")]
        held = [value for owner in owners for value in components.attributes(owner).values()]
        found = components.iterators(data, *(() if components.is_iterator(data) else held))
        return [each for each in found if not self._around.tracker.names_of([each])]

    def _persistent_iterators(self) -> list[Any]:
        found = components.parts(self.data) if components.is_iterator(self.data) else []
        return [x for x in found if components.is_persistent(x) or issubclass(type(x), DataLoader)]

    def _report(self, text: str, goes_on: bool = False) -> None:
        where = f" number {self._slot} of the epoch" if self._slot > 1 else ""
        subject = f"The data of run.steps{where}, {sources.describe(self.data)}"
        self._around.report(f"{subject}, {text}", goes_on)

    # Beginning a pass.

    def read(self, current: Pass) -> Reader:
        """Begin a pass, or continue the interrupted one. All ranks call this."""
        plan, self.interrupted = self.interrupted, None
        is_new, self.workers = plan is None, current.workers
        self.plan = plan = plan or self._new_plan(current)
        # Format 1 has the place in wrapped data as a stream's, so its pass is finished as one.
        if plan.is_old and self._given is not self.data:
            if self.prepared:
                self.prepared.loader.iteration = current.number
            reader = self._read_stream(self._given, current, plan, is_new)
        else:
            reader = self._read(current, plan, is_new)
            reader.prepared = self.prepared
            if (bar := self.bar) is not None:
                reader.bar, bar.n, bar.last_print_n = bar, current.batches, current.batches
        self.is_unchecked = self.follows_format_1 = False
        self._reader = weakref.ref(reader)
        return reader

    def _new_plan(self, current: Pass) -> Plan:
        plan = Plan(current.number, batch_size=sources.batch_size_of(self.data))
        if self.prepared and self.follows_format_1:  # That format lacks the count.
            self.prepared.take_count(current.number)
        self.seeding.plan(plan)
        ranks, seeds, is_first = self._around.ranks, self._around.seeds, not current.number
        has_sampler = isinstance(self.data, DataLoader)
        if ranks.size > 1 and ranks.agree(_BEGINNING_OF_A_PASS, is_first or has_sampler):
            plan.groups = seeds.groups(ranks.each(lambda: seeds.own(self.data, is_first)), is_first)
        return plan

    def _read(self, current: Pass, plan: Plan, is_new: bool) -> Reader:
        order = self._draw_order(current, plan, is_new)
        if order is not None:
            return Indexed(self.data, current, plan, order, self._around.ranks.rank, self._report)
        if self.data is None:
            return Reader(current)
        return self._read_stream(self.data, current, plan, is_new)

    def _draw_order(self, current: Pass, plan: Plan, is_new: bool) -> Order | None:
        """The order of the pass, or None if the data has no indices.

        All ranks first get the same seeds, as some samplers each take a slice of one permutation.
        If ranks that the user seeded differently then get the same indices, they are seeded apart.
        """
        ranks, is_indexed = self._around.ranks, sources.is_indexed(self.data)

        def draw() -> Order | None:
            return Order(self.data, current, plan, self.seeding, ranks.rank) if is_indexed else None

        def beginnings() -> list[int | None]:
            first = order and order.beginning()
            return ranks.each(lambda: hashed(first, sources.length(self.data)) if first else None)

        if not is_new:
            return draw()
        if is_indexed:
            self._begin(0)
        is_shared = ranks.size > 1 and ranks.agree(_BEGINNING_OF_A_PASS, is_indexed)
        groups, plan.groups = plan.groups, {} if is_indexed else plan.groups
        samplers = sources.samplers(self.data) if is_indexed and groups else []
        before = [copy.copy(components.attributes(sampler)) for sampler in samplers]
        order = draw()
        if is_shared:
            firsts = beginnings()
            equals = [firsts.index(first) if first else rank for rank, first in enumerate(firsts)]
            if any(g[a] != g[b] for g in _of_size(groups, ranks) for a, b in enumerate(equals)):
                for sampler, held in zip(samplers, before, strict=True):
                    components.attributes(sampler).update(held)
                self._around.unnamed.rewind_pass(current.opening)
                plan.groups, order = groups, None
                order = draw()
                firsts = beginnings()
            if len(set(firsts)) == 1 and firsts[0] is not None:
                self._around.role.warn_once(
                    "Every rank draws the same indices from this DataLoader. Unless each rank has "
                    "a dataset of its own, give the loader a DistributedSampler."
                )
        if order is not None:
            self.history.note_first(order.beginning())
        return order

    def _read_stream(self, data: Any, current: Pass, plan: Plan, is_new: bool) -> Reader:
        holder = self.holder if data is self.data else None
        state = END if holder is None else holder.pending
        rank, unnamed = self._around.ranks.rank, self._around.unnamed
        stream = Stream(data, current, plan, self.seeding, rank, holder is not None)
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
                    holder, state, lambda: self.seeding.set_users_epochs(plan, again=True)
                )
            else:
                finder.restore(holder, state)
        elif not is_new:
            finder.replay()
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
            self._report(
                f"has another number of workers: num_workers went from {current.workers} to "
                f"{data.num_workers}. This pass is finished with {current.workers}. Later passes "
                "match an uninterrupted run only if their order does not depend on the number of "
                "workers.",
                goes_on=True,
            )
        length = sources.length(data)
        if None not in (length, plan.length) and length != plan.length:
            self._report(
                f"has {length:,} batches, and had {plan.length:,} in this pass before the stop. "
                "Either it has changed, or it depends on something outside the program."
            )
            plan.length, self.history.steady = length, -1

    def _carried(self) -> dict[str, int]:
        data = self.data
        if self.holder is not None:
            return {}
        if sources.is_indexed(data):
            found = components.parts(*sources.samplers(data), without=[data.dataset])
        else:
            found = components.parts(data)
        tracked = [each.value for each in self._around.tracker.objects.values()]
        return carried_state(found, [*tracked, *sources.reseeded_generators(data)])

    def _begin(self, sizes: int) -> None:
        """Note a new pass.

        The first after a resume has no batch to compare, so check the history.
        """
        history, carried = self.history, self._carried()
        if self.is_unchecked and (lost := history.lost(carried)):
            self._report(
                f"starts over: earlier passes had changed {', '.join(lost)}, and that change was "
                "lost in the resume. Give the class state_dict() and load_state_dict(). If it is a "
                "sampler or a generator, also pass it to run.restore."
            )
        elif self.is_unchecked and history.iterator == "place":
            self._report_iterator()
        elif self.is_unchecked and history.has_random_workers:
            self._report(
                "has persistent workers that draw random numbers, and their random state cannot be "
                "restored. Set persistent_workers=False."
            )
        history.begin(sizes, carried)

    def _report_iterator(self) -> None:
        self._report(
            "reads from an iterator that is kept from pass to pass, and the resume starts that "
            "iterator from the beginning. Pass the DataLoader itself, or use one "
            "run.steps(..., until=) for all of the steps."
        )

    def _follow(self, reader: Iterated, stream: Stream, is_new: bool, has_changed: bool) -> None:
        history, is_unchecked = self.history, self.is_unchecked
        may_start_over = is_unchecked and is_new and history.iterator == "unknown"

        def on_first(first: Digest) -> None:
            if may_start_over and is_same(first, history.first):
                self._report_iterator()
            history.is_random |= stream.has_drawn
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
            if name in self.seeding.settable:
                epochs.make_up_for(self.seeding.settable[name], *calls)
        self.seeding.set_stage_epochs(history.stages)
        if self.prepared and history.iteration is not None:
            self.prepared.take_count(history.iteration)

    def end_pass(self) -> None:
        """The data has run out."""
        self.forget()
        if self.prepared and self.plan and self.plan.iteration is not None:
            self.prepared.end_pass(self.plan.iteration)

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
        return bool((reader := self._reader()) and reader.has_step(size))

    def forget(self) -> None:
        if self.holder is not None:
            self.holder.forget()

    def lasting_iterator(self, look_at_code: bool) -> str | None:
        lasting = self.reused
        if look_at_code and self.iterators and not lasting:
            lasting = [each for each in self.iterators if components.outlives_the_loop(each)]
            if not components.is_iterator(self.data) and components.outlives_the_loop(self.data):
                lasting = [a for a in self._iterators() if any(a is b for b in self.iterators)]
        # A generator that reads from no other iterator may only draw random numbers, and have no
        # position to lose.
        has_place = not all(map(inspect.isgenerator, components.iterators(*lasting)))
        return "place" if has_place else "unknown" if lasting else None

    def note(self, is_between_passes: bool) -> None:
        """Bring the history and the plan up to this moment."""
        history = self.history
        calls = self.seeding.users_calls().items()
        history.calls = {name: (each.first, each.latest, each.is_fresh) for name, each in calls}
        history.stages = self.seeding.stage_epochs()
        history.iteration = self.prepared.loader.iteration if self.prepared else None
        if self.plan is None:
            return
        reader = self._reader()
        self.plan.upcoming = reader.upcoming() if reader else None
        history.carried = self._carried()
        history.iterator = self.lasting_iterator(is_between_passes and bool(self._slot))
        if sources.is_indexed(self.data):
            loaders = [indexed.persistent.get(self.data)]
        else:  # A loader without state has new workers in each pass.
            is_plain = self.holder is None and isinstance(self.data, DataLoader)
            loaders = [] if is_plain else [*self._loaders, *components.parts(self.data)]
        history.has_random_workers = any(map(carries_random_state, loaders))

    @property
    def is_reading(self) -> bool:
        return self._reader() is not None

    def managed(self) -> list[Any]:
        """The objects whose place in the pass this restores, so that nothing else may."""
        found = [*self.iterators, *self.reused, *(self.holder.owners() if self.holder else ())]
        found += [self.data] if components.is_iterator(self.data) else []
        return found + [each for each in sources.place_keepers(self.data) if has_state(each)]


def _of_size(groups: dict[str, list[int]], ranks: Ranks) -> list[list[int]]:
    return [
        each if len(each) == ranks.size else list(range(ranks.size)) for each in groups.values()
    ]
