"""Bringing the user's code back to the place of a checkpoint, and keeping count from there.

Python cannot jump into a loop. So a resumed program *replays*: its code runs from the top, with
earlier loops yielding nothing and its logs dropped, until it comes to the place where the
checkpoint was taken. There it *goes live*: all state is loaded again, which undoes the replay.
"""

import enum
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Literal

from runmgr.data import sources
from runmgr.data.feeds import Feed, Feeds
from runmgr.data.opening import Opening
from runmgr.data.passes import Pass
from runmgr.errors import CheckpointError
from runmgr.messages import listed
from runmgr.objects import rng
from runmgr.objects.loaders import memories
from runmgr.ranks import ddp
from runmgr.ranks.group import Ranks
from runmgr.ranks.lead import Role
from runmgr.resume.bookmarks import Bookmarks, FirstStates, Generators
from runmgr.resume.checks import Checks
from runmgr.resume.limits import Limits
from runmgr.resume.position import Position
from runmgr.resume.restorer import Restorer
from runmgr.resume.start import Start
from runmgr.store.outputs import EarlierFiles
from runmgr.store.paths import shown
from runmgr.tracked.kinds.base import GENERATOR, MODULE
from runmgr.tracked.results import Results
from runmgr.tracked.unnamed import Unnamed

Unit = Literal["step", "epoch"]


class Phase(enum.Enum):
    NOT_BEGUN = enum.auto()  # The code has not yet called restore, save or a loop.
    REPLAYING = enum.auto()
    LIVE = enum.auto()


class Replay:
    """The position in the loops, and the phase. The loops tell it of each place that they pass."""

    def __init__(
        self,
        start: Start,
        seed: int,
        ranks: Ranks,
        role: Role,
        unnamed: Unnamed,
        generators: Generators,
        feeds: Feeds,
        checks: Checks,
        cleanup: ExitStack,
    ) -> None:
        self.phase = Phase.NOT_BEGUN
        self.position = Position()
        self.loops = 0  # Outermost loops that this attempt's code has come to,
        self.inner = 0  # `steps` loops in its current epoch,
        self._saves = 0  # and calls of `run.save` since the last loop.
        self.limits = Limits(start, role)
        self.results = Results(unnamed, start.records.get("results", {}))
        orders = start.records.get("buckets") if start.checkpoint else {}
        self.buckets = ddp.Buckets(ranks.size, orders)
        self.on_first_loop: Callable[[], None] = lambda: None
        self.on_live: Callable[[], None] | None = None  # For whoever guards the program's files.
        self.on_loop_over: Callable[[int], None] = lambda slot: None  # One that was not skipped.
        self.asks_again = False  # Whether a framework decides anew if a loop that it left goes on.
        self._was_left = False
        self._cleanup = cleanup
        self._checks = checks
        self._start = start
        self._seed = seed
        self._ranks = ranks
        self._role = role
        self._unnamed, self._tracker = unnamed, unnamed.tracker
        self._loop_ends: dict[int, Callable[[], None]] = {}  # By slot: notes what it leaves.
        self._generators = generators
        self._feeds = feeds
        self._between_loops = Bookmarks(generators, "loop")
        self._within_epoch = Bookmarks(generators, "inner")
        self._first_states = FirstStates(generators, start.records.get("first_states", {}))
        if start.checkpoint:
            self._load(start.records)

    def _load(self, records: Mapping[str, Any]) -> None:
        record, rest = records["position"], records.get("bookmarks", ({}, {}))
        self.position = position = Position.from_record(record)
        position.is_finished &= not self._start.changes
        # A loop that was left by `break` stays ended, unless a finished run gets other values.
        is_extended = self._start.was_finished and self._start.changes
        self._was_left = bool(records.get("left")) and not position.has_loop_ended
        position.has_loop_ended |= self._was_left and not is_extended
        self._between_loops.load(record.get("marks", {}), rest[0], position.loop)
        self._within_epoch.load(record.get("marks", {}), rest[1], position.inner)
        states, notes = record.get("streams", {}), records.get("data", {})
        is_same = self._start.has_same_ranks
        self._feeds.load(states, notes, self._start.ranks, lambda: self.phase is Phase.LIVE)
        if is_same:
            return
        if current := position.current:
            current.samples = current.samples * self._start.ranks // self._ranks.size
        if self._ranks.rank:  # The stored generators may be rank 0's, which no other must repeat.
            self._between_loops.forget_tracked()
            self._within_epoch.forget_tracked()
            self._first_states.kept.clear()
            if current:
                own = self._start.names_of(GENERATOR)
                current.opening = {k: v for k, v in current.opening.items() if k not in own}

    def to_records(self) -> dict[str, Any]:
        """This rank's share of a checkpoint's `loop` section."""
        # Read this first, as asking data for its state may draw random numbers.
        state = self._start.records["rng"] if self.is_replaying else self._generators.global_state()
        outer, inner = self._between_loops.to_records(), self._within_epoch.to_records()
        streams, notes = self._feeds.to_records()
        loop, inner_loop = self.position.loop, self.position.inner
        running = () if self.position.saves_after_loop else ((loop, 0), (loop, inner_loop))
        position = self.position.to_record() | {"marks": outer[0] | inner[0], "streams": streams}
        return {
            "position": position,
            "rng": state,
            "bookmarks": (outer[1], inner[1]),
            "first_states": self._first_states.kept,
            "data": notes,
            "buckets": self._start.records.get("buckets")
            if self.is_replaying
            else self.buckets.to_record(),
            "results": self.results.to_record(running),
        } | self.limits.to_records()

    # The phases.

    @property
    def is_replaying(self) -> bool:
        return self.phase is Phase.REPLAYING

    def begin(self) -> None:
        """The code's first call of restore, save or a loop."""
        if self.phase is not Phase.NOT_BEGUN:
            return
        self._generators.note_draws()
        self.phase = Phase.REPLAYING if self.position.loop else Phase.LIVE
        if self._start.checkpoint and not self.is_replaying:
            # The checkpoint is from before any loop, so there is nothing to replay.
            self.buckets.end_replay()
            self._generators.set_global_state(self._start.records["rng"])
            self._checks.on_resume(is_in_loops=False)
            self._start.open_logs()

    def on_tracked(self, names: list[str]) -> None:
        """`restore` has new objects, which take the checkpoint's state."""
        self.begin()
        self._start.load(names, self.loops)
        if self.is_replaying:
            self._first_states.rewind(names, self.loops)
        else:
            self._first_states.note(names, self.loops)

    def start_at(self, step: int, epoch: int) -> None:
        """Before the first loop of a new run: its state is that of a framework's own checkpoint."""
        self.position.step, self.position.epoch = step, epoch
        self.position.epoch_of_step = self.position.passes = epoch

    @property
    def _restorer(self) -> Restorer:
        assert self._start.restorer
        return self._start.restorer

    def await_data(self) -> None:
        self._feeds.await_threads()

    def meet_ddp(self) -> None:
        self.buckets.meet(self._tracker.of_kind(MODULE))

    def _go_live(self) -> None:
        """The only way out of the replay."""
        if self.is_replaying:
            self.meet_ddp()  # First, since that runs DDP's hook, which may have a state.
            self._restorer.load_again(self._feeds.holders(), self._checks.wrappers.live())
            self.meet_ddp()
            self.buckets.end_replay()
            if self.buckets.are_unknown:
                self._checks.doubt_rounding(ddp.DOUBT)
            self._start.release()
            memories.take_effect(self._start.records.get("workers", []), self._unnamed.covers)
            self._generators.set_global_state(self._start.records["rng"])
            self._seed_if_changed()
            self._checks.on_resume(is_in_loops=True)
            self.phase = Phase.LIVE
            if self.on_live:
                self.on_live()
            self._start.drop_replayed_logs()
            self._start.open_logs()

    def _go_live_elsewhere(self, goes_on: bool) -> None:
        """The code has passed the checkpoint's loop without coming to its place."""
        position, records = self.position, self._start.records
        is_missed = not position.has_loop_ended or (goes_on and position.saves_after_loop)
        # Format 1 does not say which checkpoints were taken after a `break`.
        if self.is_replaying and is_missed and "checks" in records and "left" not in records:
            self._checks.findings.report(
                "the code did not come back to where that was saved, which is in or after loop "
                f"{position.loop}. An `if` on the way, such as one that tests run.step, has taken "
                "another branch than it did before."
            )
        self._go_live()

    def _missed_place(self) -> CheckpointError:
        position = self.position
        inner = f", run.steps number {position.inner} of its epoch" if position.inner else ""
        return CheckpointError(
            f"{self._role.folder} was saved in loop {position.loop}{inner}, which the code did not "
            "come to. A resumed run must call run.epochs and run.steps in the same order as "
            "before. To end training early, call run.finish()."
        )

    def limit_of(self, limit: int | None, unit: Unit, is_inner: bool) -> int | None:
        """The limit in force for the loop that is about to be entered."""
        position, seen = self.position, getattr(self.position, unit)
        if (
            self.phase is Phase.LIVE
            or not position.loop
            or (not is_inner and self.loops >= position.loop)
        ):
            return self.limits.note(is_inner, limit, seen)
        is_interrupted = (
            self.inner + 1 == position.inner if is_inner else self.loops + 1 == position.loop
        )
        is_late = self.loops > 0
        return self.limits.as_before(is_inner, limit, seen, is_late) if is_interrupted else limit

    # Outermost loops.

    def enter_loop(self, limit: int | None, unit: Unit, data: Any = None) -> bool:
        """Returns whether the loop is to run."""
        self._start.require_checkpoints()
        self.begin()
        self._checks.wrappers.enter_outermost()
        self._unnamed.data = sources.to_store(data)
        self._unnamed.begin_loop()
        self.meet_ddp()
        if not self.loops:
            self.on_first_loop()
        self._start.warm_up()
        position = self.position
        if position.is_finished and self.loops >= position.loop:
            return False
        self.loops, self.inner, self._saves = self.loops + 1, 0, 0
        self._tracker.note_shapes(begins_loop=True)
        if not self.is_replaying or self.loops > position.loop:
            self._begin_new_loop(limit, unit)
            return True
        if self.loops == position.loop and self._carries_on(limit):
            position.has_loop_ended, position.limit, position.saves_after_loop = False, limit, 0
            self._between_loops.erase(self.loops)
            if unit == "epoch" and not position.inner:
                self._go_live()
            return True
        is_idle = self.loops == position.loop and self._start.was_finished
        if is_idle and self._was_left and not position.is_finished:
            self._role.say(
                f"the loop was left by `break` at step {position.step}, so it is over. To leave a "
                "loop and go on with it later, call run.stop() instead"
            )
        if self.loops == position.loop and not position.saves_after_loop:
            self._go_live()
            self.on_loop_over(0)
            return False
        is_raised = self._start.changes and (limit or 0) > getattr(position, unit)
        if self.loops < position.loop and is_raised:
            self._role.warn_once(
                f"Loop {self.loops} finished in an earlier attempt, and a later loop has begun. So "
                f"raising its limit to {limit} has no effect."
            )
        self._skip(0)
        return False

    def _skip(self, slot: int) -> None:
        """Prepare for the code after a loop that has ended in an earlier attempt."""
        self._unnamed.variables.skip_loop()
        self._restorer.put_back_results(self.results, (self.loops, slot))
        bookmarks, number = self._bookmarks(slot)
        bookmarks.rewind(number)
        self.on_live = self.on_live or self._guard_files()

    def _guard_files(self) -> Callable[[], None]:
        """The code after a skipped loop has other weights than it had, and must not save those."""
        assert self._start.checkpoint
        stack = self._cleanup.enter_context(ExitStack())
        files = EarlierFiles(self._role.folder, stack, self._start.checkpoint.path)

        def go_on() -> None:
            files.go_on({})
            stack.close()
            if files.spared and not self._start.goes_on_alike:
                names = listed(map(shown, files.spared))
                self._role.say(f"code that a resume runs again has not overwritten {names}")

        return go_on

    def _carries_on(self, limit: int | None) -> bool:
        """Whether the checkpoint's own loop has more to do."""
        position = self.position
        is_longer = limit is not None and bool(limit > (position.limit or 0) or self._start.changes)
        is_longer |= self.asks_again and self._was_left and self._start.was_finished
        return not position.has_loop_ended or bool(is_longer and not position.is_finished)

    def _begin_new_loop(self, limit: int | None, unit: Unit) -> None:
        position = self.position
        self._go_live_elsewhere(goes_on=True)
        self._start.release()
        self._start.open_logs()
        self._between_loops.end_stretch(position.loop)
        self._first_states.end_stretch()
        if position.inner:  # The loop before was left in the middle of an epoch.
            self.end_epoch()
        if position.loop and limit is not None and 0 < limit <= getattr(position, unit):
            self._role.warn_once(
                f"This loop has nothing to do. Its limit of {limit} counts from the start of the "
                f"run, not of the loop, and the run is at {unit} {getattr(position, unit)}."
            )
        self.results.end_epoch(None)
        position.loop, position.limit, position.current = self.loops, limit, None
        position.has_loop_ended, position.saves_after_loop = False, 0
        self._feeds.clear()

    def end_loop(self) -> None:
        self._go_live()
        self._note_end(0)
        self.position.has_loop_ended = True
        self._between_loops.place(self.loops)

    def begin_running(self, slot: int) -> None:
        """A loop that is not skipped begins. Slot 0 is an outermost loop."""
        self._loop_ends[bool(slot)] = self._unnamed.variables.before_loop()

    def _note_end(self, slot: int) -> None:
        if note := self._loop_ends.pop(bool(slot), None):
            note()
        self._unnamed.drop_data()
        self.on_loop_over(slot)

    def _bookmarks(self, slot: int) -> tuple[Bookmarks, int]:
        return (self._within_epoch, slot) if slot else (self._between_loops, self.loops)

    def pause_loop(self, slot: int) -> None:
        """A `for` has let go of a loop, which another may take up. Slot 0 is an outermost loop."""
        if not self.is_replaying:
            bookmarks, number = self._bookmarks(slot)
            bookmarks.pencil(number)
            self._loop_ends.get(bool(slot), lambda: None)()
            if not slot:
                self._unnamed.on_break()

    def take_up_loop(self, slot: int) -> None:
        bookmarks, number = self._bookmarks(slot)
        bookmarks.erase(number)
        self._unnamed.variables.at_break = None

    def leave_loop(self, slot: int) -> None:
        """A loop is over before its end."""
        if not self.is_replaying:
            bookmarks, number = self._bookmarks(slot)
            bookmarks.place(number)

    # Epochs, and the loops inside them.

    def begin_epoch(self) -> None:
        self.inner = 0
        if self.is_replaying:
            self._restorer.put_back_early(self._checks.wrappers.live())
            self._within_epoch.rewind(0)
        else:
            self._within_epoch.clear()
            self._within_epoch.place(0)

    def end_epoch(self) -> None:
        if self.is_replaying:
            raise self._missed_place()
        position = self.position
        position.epoch_of_step, position.epoch = position.epoch, position.epoch + 1
        self.results.end_epoch(position.inner)
        position.inner, position.current = 0, None
        self._unnamed.drop_data()
        self._within_epoch.clear()

    def enter_inner(self, data: Any) -> bool:
        """Returns whether the loop is to run."""
        self.inner += 1
        self._checks.wrappers.enter_inner(is_first=self.inner == 1)
        self._unnamed.data = sources.to_store(data)
        self._unnamed.name_new()
        if not self.is_replaying:
            self._within_epoch.end_stretch(self.inner - 1)
            self._first_states.end_stretch()
            self.position.inner, self.position.current = self.inner, None
        elif self.inner < self.position.inner:
            self._skip(self.inner)
            return False
        else:
            self._within_epoch.erase(self.inner)
        return True

    def end_inner(self) -> None:
        self._go_live()
        self._note_end(self.inner)
        self._within_epoch.place(self.inner)

    # Passes and steps.

    def data_as_before(self, data: Any) -> Any:
        """For the interrupted loop, the data that it had, as the code above saw later state."""
        position = self.position
        is_there = self.loops == position.loop and self.inner == position.inner
        if data is None or not (self.is_replaying and is_there and position.current):
            return data
        self._restorer.put_back_early()
        return sources.with_stored(data, self._unnamed.data)

    def accumulate_as_before(self, given: int | None) -> int | None:
        """The same for the size of a step, unless the set-up has given it."""
        is_late = self.loops > 1 or self.inner > 0
        is_kept = self.is_replaying and is_late and self._start.goes_on_alike
        self.limits.accumulate = self.limits.keep_accumulate(given) if is_kept else given
        return self.limits.accumulate

    def open_feed(self, slot: int, data: Any) -> Feed | None:
        """None for the data of an earlier outermost loop, which is never read again."""
        if self.loops != self.position.loop:
            return None
        is_mid_pass = self.position.current is not None and slot == self.position.inner
        return self._feeds.open(slot, data, is_mid_pass)

    def open_pass(self, data: Any, opened: Opening | None) -> tuple[Pass, Opening | None]:
        """A new pass and its opening, or the interrupted one with the state that it first met."""
        position = self.position
        if position.current is None:
            self._go_live()
            if self.inner:
                self._tracker.note_shapes(begins_loop=False)
            opening = self._tracker.opening(sources.order_sources(data))
            opened = opened or Opening(data)
            self._unnamed.begin_pass(opened.noted, opened.trial)
            self._unnamed.edits.keep(sources.read_at_opening(data))
            workers = sources.workers_of(data)
            position.current = Pass(position.passes, self._seed, workers, opening=opening)
            position.passes += 1
            return position.current, opened
        if self.is_replaying:
            self._restorer.load_for_data(skip=self._feeds.holders())
            self._unnamed.take_up_pass(sources.readers(data), position.current.opening)
            self._unnamed.edits.trial = sources.trial(data)
            self._unnamed.edits.keep(sources.read_at_opening(data))
        return position.current, None

    def end_pass(self, is_epoch: bool) -> None:
        self.position.current = None
        self.position.epoch += is_epoch

    def reach_step(self) -> None:
        """The data has another batch, and this is the place before its step."""
        self._go_live()

    def _seed_if_changed(self) -> None:
        """Another `seed` gives other numbers from here on, and a new rank gets its own."""
        position, rank = self.position, self._ranks.rank
        seed, ranks = position.seeded_for or (self._seed, self._ranks.size)
        if seed != self._seed or rank >= ranks:
            rng.seed_all(rng.derive(self._seed, "rank", rank, position.step))

    def begin_step(self) -> None:
        rng.drop_rnn_dropout_state()
        self.position.step += 1
        self.position.seeded_for = self._seed, self._ranks.size
        self.position.epoch_of_step = self.position.epoch

    def take_back_step(self) -> None:
        """The step that has begun has done nothing."""
        self.position.step -= 1
        if self.position.current:
            self.position.current.batches -= 1

    def finish(self) -> None:
        self.position.is_finished = True

    # Outside the loops.

    def reach_save(self, metrics: Mapping[str, Any], ends_loop: bool) -> bool:
        """A `run.save` outside the loops. Returns whether it is new, and no replayed one."""
        self._start.require_checkpoints()
        self.begin()
        position = self.position
        self._saves += 1
        if self.is_replaying:
            if not self.loops and self._saves > position.saves_before_loops:
                # A save that the checkpoint's code never made, as from a notebook.
                self._start.require_fit()
                self._start.open_logs(keep_additions=True)
                return True
            here = self.loops, self._saves
            if position.has_loop_ended and here == (position.loop, position.saves_after_loop):
                self._go_live()
            return False
        if self.loops:
            if ends_loop:
                position.has_loop_ended, position.saves_after_loop = True, self._saves
            return True
        if self._saves == position.saves_before_loops == 1 and self._start.holds_this(metrics):
            self._restorer.load_again()
            self._generators.set_global_state(self._start.records["rng"])
            return False
        self._checks.before_own_save()
        position.saves_before_loops = self._saves
        self._start.open_logs()
        return True

    def reach_exit(self) -> None:
        self.begin()
        if self.is_replaying and self.loops:
            if self.loops < self.position.loop:
                raise self._missed_place()
            self._go_live_elsewhere(goes_on=False)
        elif self.is_replaying and (names := self._restorer.unloaded_names()):
            self._role.warn_once(
                f"{listed(names)} did not get the checkpoint's state, since the code came to no "
                "loop. To load an object before the loop, pass it to run.restore."
            )
        self._start.require_fit()
        self._start.open_logs(keep_additions=True)
