"""How a framework's Trainer drives an attempt, beyond the calls that `Run` gives to everyone."""

import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import datetime
from typing import Any, NamedTuple, Protocol, TypeVar

from runmgr.attempt.attempt import Attempt
from runmgr.attempt.boundary import Due, Place
from runmgr.attempt.loops import ENDLESS
from runmgr.checkpoint import Checkpoint
from runmgr.errors import RunError
from runmgr.objects.parts import Selection
from runmgr.patching import replaced
from runmgr.resume import older_trainers
from runmgr.store.record import read_record

__all__ = ["ENDLESS", "Batches", "Past", "Steering"]

T = TypeVar("T")


class Past(NamedTuple):
    """What the run's earlier attempts have left."""

    checkpoint: Checkpoint | None
    kinds: Mapping[str, str]  # Of that checkpoint's objects, by their names.
    has_changes: bool  # Whether the hyperparameters differ from its own.
    was_finished: bool
    began: datetime | None  # When the first of them did.


class Batches(Protocol):
    """The data of the step that is running."""

    def look_ahead(self, size: int) -> bool: ...
    def take_more(self) -> list[Any]: ...
    def end_here(self) -> None: ...


class Steering:
    """One training by a Trainer. No integration reaches further into the attempt than this."""

    def __init__(self, attempt: object, stack: ExitStack) -> None:
        """All ranks call this. `stack` lasts as long as the training."""
        if not isinstance(attempt, Attempt):
            raise RunError("A Trainer cannot train while the run is in test mode.")
        self._attempt, self._stack, start = attempt, stack, attempt.start
        self.role = attempt.role  # For speaking to the user.
        self.values, self.position = attempt.values, attempt.position
        self.longest_pass = attempt.loops.longest_pass  # In steps. A rehearsal shortens the epochs.
        earlier = self.on_rank_zero(
            lambda: [each.started for each in read_record(self.role.folder).attempts[:-1]]
        )
        self.past = Past(
            start.checkpoint,
            start.checkpoint._manifest.objects if start.checkpoint else {},
            bool(start.changes),
            start.was_finished,
            datetime.fromisoformat(earlier[0]) if earlier else None,
        )
        attempt.replay.asks_again = True
        attempt.saver.default_to(share_frozen=True)
        stack.enter_context(replaced(attempt.feeds, "sets_epochs", False))  # The Trainer does that.

    def default_to(self, **settings: Any) -> None:
        """The framework's own choices, which hold where the run's settings are silent."""
        self._attempt.saver.default_to(**settings)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """All ranks get its result."""
        return self._attempt.ranks.first(work)

    def stop_on(self, number: int) -> Callable[[], bool]:
        """Save and stop on this signal too. Returns a way to ask whether it has come."""
        (signals := self._attempt.signals).catch(signal.Signals(number))
        return lambda: signals.received == number

    # The Trainer's objects.

    def hold_callbacks(
        self, roots: Mapping[str, Any], loads_itself: Callable[[Any], bool] = lambda value: False
    ) -> None:
        """Keep whatever changes in these from now on, since their first hooks see loaded state."""
        self._attempt.unnamed.hold_at_once(roots, loads_itself)

    def hold(
        self,
        roots: Mapping[str, Any],
        stop_flag: Selection | None = None,
        is_data_fixed: bool = True,
    ) -> None:
        """Keep whatever the loops change in these.

        `stop_flag` is where a signal handler of the user's may ask the Trainer to stop. Data is not
        fixed if the Trainer builds its loaders from loaded state.
        """
        self._attempt.unnamed.hold(roots)
        self._attempt.identity.is_data_fixed = is_data_fixed
        if stop_flag:
            self._attempt.handlers.also_watch(stop_flag)

    def is_tracked(self, name: str) -> bool:
        return name in self._attempt.tracker.objects

    def track(self, named: Mapping[str, Any], per_rank: Iterable[str], learners: list[Any]) -> None:
        """As `run.restore`, for those that have no name yet. Only the Trainer makes `learners`."""
        attempt = self._attempt
        if new := {k: v for k, v in named.items() if not attempt.tracker.names_of([v])}:
            attempt.unnamed.out_of_reach.update(k for k, v in new.items() if v in learners)
            attempt.restore(new, set(per_rank))

    def of_format_2(self, roots: Mapping[str, Any]) -> older_trainers.Objects:
        return older_trainers.Objects(self._attempt.start, self._attempt.unnamed, roots)

    def record(self, key: str, make: Callable[[], Any]) -> Any:
        """Put what `make` gives into each checkpoint. Returns what the last attempt's gave."""
        attempt, number = self._attempt, str(self.loops_begun)
        stored, earlier = attempt.start.records.get(key, {}), attempt.records.get(key, dict)()
        attempt.records[key] = lambda: stored | earlier | {number: make()}
        return stored.get(number)

    # The loops.

    @property
    def loops_begun(self) -> int:
        return self._attempt.replay.loops

    @property
    def is_replaying(self) -> bool:
        return self._attempt.replay.is_replaying

    @property
    def batches(self) -> Batches:
        return self._attempt.feeds.current

    def start_at(self, step: int, epoch: int) -> None:
        """Before a new run's first loop, whose state is that of the framework's own checkpoint."""
        self._attempt.replay.start_at(step, epoch)

    def end_replay(self) -> None:
        """The checkpoint's place is here, although no step follows."""
        self._attempt.replay.reach_step()

    def close_loops(self) -> None:
        self._attempt.loops.close()

    def hide_progress(self) -> None:
        """The Trainer shows its own."""
        self._stack.enter_context(replaced(self._attempt.boundary, "on_tick", lambda: None))

    def expect_steps(self, total: int | None) -> None:
        """For the line of progress, until the pass ends."""
        self._attempt.loops.total_steps = total

    @contextmanager
    def same_random_state(self) -> Iterator[None]:
        """For code that may draw random numbers, and that another attempt may not run."""
        before = self._attempt.generators.global_state()
        yield
        self._attempt.generators.set_global_state(before)

    # Checkpoints.

    @property
    def kept_steps(self) -> tuple[int, ...]:
        """Those whose checkpoints are not pruned."""
        return self._attempt.saver.needs

    @kept_steps.setter
    def kept_steps(self, steps: tuple[int, ...]) -> None:
        self._attempt.saver.needs = steps

    def save(self, is_between_steps: bool = False) -> None:
        """Ask for a checkpoint at the loops' next place, or say that this is such a place."""
        boundary = self._attempt.boundary
        if is_between_steps:
            boundary.answer(boundary.vote(Place.BEFORE_STEP, Due.ASKED))
        elif not self.is_replaying:
            boundary.ask(Due.ASKED)
