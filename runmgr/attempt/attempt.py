"""One process's turn at a run, from taking the lease to recording how it ended."""

import functools
import platform
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from signal import Signals as SignalNumber
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from runmgr.attempt import pacer as paces
from runmgr.attempt.keeper import Keeper
from runmgr.attempt.loops import Loops
from runmgr.attempt.pacer import Pacer
from runmgr.attempt.signals import Signals
from runmgr.checkpoint import Checkpoint
from runmgr.config import yaml_io
from runmgr.config.hparams import Values
from runmgr.data.workers import Shield
from runmgr.errors import RunError
from runmgr.logs.output import Output
from runmgr.logs.progress import Progress
from runmgr.messages import failing_to, notice, warn
from runmgr.ranks.group import Ranks
from runmgr.resume.position import Position
from runmgr.state import rng
from runmgr.store.claim import Claim, Origin, claimed
from runmgr.store.paths import RunFolder
from runmgr.store.record import now
from runmgr.version import __version__

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class Attempt:
    """What `Run` does while it is entered."""

    def __init__(
        self, keeper: Keeper, claim: Claim | None, values: Values, signals: Signals, shield: Shield
    ) -> None:
        self.values = values
        self.keeper = keeper
        self.ranks = keeper.ranks
        self.pacer = Pacer(keeper, claim, signals)
        self.loops = Loops(keeper, self.pacer)
        self.was_asked_to_stop = False  # By a signal that came too late to stop any loop.
        self._claim = claim
        self._signals = signals
        self._shield = shield
        self._is_saving = False
        signals.has_unsaved_work = lambda: self.loops.is_inside or self._is_saving

    @property
    def position(self) -> Position:
        return self.keeper.position

    def restore(self, named: Mapping[str, Any], per_rank: set[str]) -> Checkpoint | None:
        self._shield.extend()
        return self.keeper.restore(named, per_rank, self.loops.begun)

    def epochs(self, n: int) -> Iterator[int]:
        return self.loops.epochs(n)

    def steps(self, data: Any, until: int | None, accumulate: int | None) -> Iterator[Any]:
        self._shield.extend()
        return self.loops.steps(data, until, accumulate)

    def log(self, values: Mapping[str, Any]) -> None:
        self.keeper.logbook.log(self.keeper.position.step, values)

    @functools.cached_property
    def tensorboard(self) -> "SummaryWriter":
        from runmgr.logs.summary_writer import RunSummaryWriter

        keeper = self.keeper
        folder = keeper.folder.tensorboard
        return RunSummaryWriter(folder, keeper.logbook.add_event, lambda: keeper.position.step)

    def save(self, metrics: dict[str, Any], wait: bool) -> None:
        self._is_saving = True
        try:
            self.loops.save(metrics, wait)
        finally:
            self._is_saving = False

    def finish(self) -> None:
        self.loops.finish()

    def settle(self) -> None:
        """Put on disk what has been saved and logged so far, for a read that follows."""
        self.keeper.saver.wait()
        self.keeper.logbook.flush()

    def show_progress(self, progress: Progress) -> None:
        if self.loops.is_inside and not self.keeper.is_replaying:
            position, latest = self.position, self.keeper.logbook.latest
            progress.update(position.step, self.loops.total_steps, position.epoch, latest)

    def complete(self) -> tuple[str, str | None]:
        """The `with` block ended without an exception. Returns the ending, and its reason."""
        keeper, pacer = self.keeper, self.pacer
        self.loops.close()
        if pacer.stop_reason or self._signals.forced:  # The user caught what was raised.
            return "stopped", pacer.stop_reason or "Ctrl-C"
        self._is_saving = True
        keeper.begin()
        keeper.saver.wait()
        if keeper.is_replaying:
            if 0 < self.loops.begun < self.position.loop:
                raise self.loops.missed_place()
            if self.loops.begun:
                keeper.reenter()
        keeper.open_logs(keep_additions=True)
        flags = pacer.vote(paces.EXIT)
        self.was_asked_to_stop = bool(flags & paces.SIGNAL)
        if pacer.is_dirty or flags & paces.SAVE:
            was_left = bool(self.loops.begun) and not self.position.closed
            if was_left and not self.position.finished and self._claim:
                warn(
                    f"The loop was left at step {self.position.step}, which is saved now, without "
                    "metrics. To end early for good, call run.finish() instead of `break`."
                )
            pacer.answer(paces.SAVE | paces.WAIT, metrics=not was_left)
        keeper.logbook.close()
        if keeper.is_replaying and not self.position.closed:
            return "stopped", "ran no loop"
        return "finished", None

    def abandon(self, error: BaseException) -> tuple[str, str | None]:
        """Nothing more is saved, as the state may be torn; but a save in flight is sound."""
        self.loops.close()
        if not self._signals.forced:
            try:
                self.keeper.saver.wait()
            except RunError as failure:
                notice(str(failure))
        with suppress(RunError):
            self.keeper.logbook.close()
        if self.pacer.stop_reason or isinstance(error, KeyboardInterrupt):
            return "stopped", self.pacer.stop_reason or "Ctrl-C"
        Ranks.has_failed = True
        return "failed", f"{type(error).__name__}: {error}".partition("\n")[0][:300]

    def record(self, ending: str, reason: str | None) -> None:
        if self._claim:
            saver = self.keeper.saver
            self._claim.update_attempt(
                ending=ending,
                reason=reason,
                last_step=max(self.position.step, self._claim.record.attempts[-1].first_step),
                seconds=round(time.monotonic() - saver.began, 3),
                blocked=round(saver.blocked, 3),
            )


def _versions() -> dict[str, str]:
    return {
        "runmgr": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
    }


@contextmanager
def attempt(
    folder: RunFolder, given: Values | None, allow_changes: bool, origin: Origin, signals: Signals
) -> Iterator[Attempt]:
    ranks = Ranks.join(folder)
    claim: Claim | None = None
    exiting: SystemExit | None = None
    with ExitStack() as stack:

        def take() -> str:
            nonlocal claim
            claim = stack.enter_context(claimed(folder))
            values = claim.configure(given, allow_changes, origin)
            claim.begin_attempt(origin, ranks.size, _versions())
            return yaml_io.dump(values)

        values = yaml_io.parse(ranks.first(take), str(folder.hparams))[0]
        keeper = Keeper(folder, claim, ranks, values)
        stack.callback(keeper.tracker.close)
        current = Attempt(keeper, claim, values, signals, stack.enter_context(Shield()))
        signals.catch(SignalNumber[f"SIG{keeper.settings.slurm.signal}"])
        output = Output(folder.output(ranks.rank))
        current.pacer.on_tick = functools.partial(current.show_progress, Progress(output))
        try:
            with failing_to(f"write to {folder}"):
                stack.enter_context(output)
            output.record(f"--- {now()} on {platform.node()}\n")
            keeper.open_logs_if_new()
            rng.seed_all(keeper.settings.seed)
            try:
                yield current
            except SystemExit as error:
                # sys.exit(0) after the loops is a way to finish.
                if error.code or current.pacer.is_dirty:
                    raise
                exiting = error
            current.record(*current.complete())
        except BaseException as error:
            ending, reason = current.abandon(error)
            if ending == "failed":
                output.record("".join(traceback.format_exception(error)))
            with suppress(RunError):
                current.record(ending, reason)
            if current.pacer.stop_reason:
                _leave_together(ranks)
            raise
        _leave_together(ranks)
    if exiting:
        raise exiting


def _leave_together(ranks: Ranks) -> None:
    # torchrun kills the other ranks when one exits, and rank 0 may still be recording.
    with suppress(RunError):
        ranks.first(lambda: None)
