"""One process's turn at a run: its parts, and the calls that `Run` passes on to them."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from runmgr import pulse
from runmgr.attempt import helpers, seeding
from runmgr.attempt.boundary import Boundary, Due
from runmgr.attempt.foreign_trainers import ForeignTrainers
from runmgr.attempt.handlers import Handlers
from runmgr.attempt.identity import Identity
from runmgr.attempt.keeper import Keeper
from runmgr.attempt.loops import Loops
from runmgr.attempt.saver import Saver
from runmgr.attempt.signals import Signals
from runmgr.checkpoint import Checkpoint, list_checkpoints
from runmgr.config.hparams import Values
from runmgr.config.settings import read_settings
from runmgr.data.feeds import Feeds
from runmgr.data.workers import Shield
from runmgr.logs.logbook import Logbook
from runmgr.logs.output import Output
from runmgr.logs.progress import ProgressLine
from runmgr.messages import batches
from runmgr.objects.loaders import taps
from runmgr.ranks.group import Ranks, is_choice_of_gpus_ignored, local_device
from runmgr.ranks.lead import Role
from runmgr.resume.bookmarks import Generators
from runmgr.resume.checks import Checks
from runmgr.resume.findings import Findings
from runmgr.resume.position import Position
from runmgr.resume.replay import Phase, Replay
from runmgr.resume.start import Start
from runmgr.store.record import Verdict
from runmgr.tensors import cuda_graphs
from runmgr.tracked.tracker import Tracker
from runmgr.tracked.unnamed import Unnamed

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class _DataListener(taps.Listener):
    """Turns what the loaders find on a resume into its verdict."""

    findings: Findings
    replay: Replay
    resumes = False

    def __init__(self, role: Role) -> None:
        self._role = role

    def is_replaying(self) -> bool:
        return self.resumes and self.replay.phase is not Phase.LIVE

    def on_loss(self, text: str) -> None:
        self.findings.report(text)

    def on_change(self, text: str) -> None:
        self.findings.lower(Verdict.CHANGED, text)

    def on_doubt(self, why: str = "") -> None:
        self.findings.lower(Verdict.UNCHECKED, why)

    def on_loading(self, count: int) -> None:
        if count:
            self._role.say(f"replaying {batches(count)}, as this data cannot skip ahead")


class Observer:
    """Whoever watches the steps, as a rehearsal does. This one does nothing."""

    longest_pass = math.inf  # In steps.
    attempt: "Attempt"  # Set before the first step.

    def on_step(self, batch: Any) -> None:
        """Called just before each step."""


class Attempt:
    """What `Run` does while it is entered."""

    def __init__(
        self,
        values: Values,
        ranks: Ranks,
        role: Role,
        signals: Signals,
        output: Output,
        observer: Observer,
        cleanup: ExitStack,
    ) -> None:
        settings, device = read_settings(values), local_device()
        self.values, self.ranks, self.role, self.signals = values, ranks, role, signals
        self.logbook = logbook = Logbook(role, values)
        self.saver = saver = Saver(role, ranks, values, logbook, device)
        cleanup.callback(saver.close)
        self.tracker = tracker = Tracker(
            ranks.rank, lambda each: keeper.before_optimizer_step(each)
        )
        cleanup.callback(tracker.close)
        self.unnamed = unnamed = Unnamed(tracker, settings.untracked, role.warn_once, role.say)
        cleanup.callback(unnamed.close)
        cleanup.enter_context(unnamed.imports.watched())
        cleanup.enter_context(unnamed.fed.watched())
        self.handlers = handlers = Handlers(lambda: unnamed.held)
        cleanup.enter_context(handlers.watched())
        self._shield = cleanup.enter_context(Shield(listener := _DataListener(role)))
        self.generators = generators = Generators(unnamed, device, ranks.size == 1)
        cleanup.enter_context(cuda_graphs.watched(saver.release_optimizers))

        self.start = start = Start(values, ranks, role, device, unnamed, logbook)
        if start.checkpoint:
            saver.follow(start.checkpoint, start.frozen)
        findings = Findings(ranks, role, start.checkpoint, is_fatal=settings.on_inexact == "stop")
        self.feeds = feeds = Feeds(unnamed, ranks, role, findings.report)
        tracker.left_alone = feeds.managed
        cleanup.callback(feeds.close)
        self.checks = checks = Checks(role, device, unnamed, start, findings)
        self.replay = replay = Replay(
            start, settings.seed, ranks, role, unnamed, generators, feeds, checks, cleanup
        )
        self.keeper = keeper = Keeper(
            ranks,
            role,
            device,
            unnamed,
            generators,
            start,
            replay,
            saver,
            logbook,
            checks,
            handlers,
        )
        self.boundary = Boundary(
            settings.save_every, ranks, role, signals, replay, keeper, saver, logbook, checks
        )
        self.loops = Loops(
            role, replay, self.boundary, keeper, checks, observer.on_step, observer.longest_pass
        )

        cleanup.enter_context(self.boundary.opened())
        cleanup.enter_context(helpers.watched(self.boundary.on_death))
        self._foreign_trainers = ForeignTrainers(role)
        cleanup.callback(self._foreign_trainers.close)
        observer.attempt = self
        self.is_saving = False
        self.boundary.is_in_loop = lambda: self.loops.is_inside
        if role.keeps_logs:
            self.boundary.on_tick = functools.partial(self._show_progress, ProgressLine(output))
        signals.has_unsaved_work, signals.awaited = self._has_unsaved_work, self._awaited
        logbook.trackers.enable(
            settings.trackers if type(observer) is Observer else (),  # A rehearsal sends nothing.
            step=lambda: self.position.step,
            is_signalled=lambda: bool(signals.received or signals.interrupted),
        )
        cleanup.callback(logbook.trackers.close)
        listener.findings, listener.replay = findings, replay
        listener.resumes = start.checkpoint is not None
        self.identity = identity = Identity(ranks, role, start, replay, unnamed, findings, cleanup)
        replay.on_first_loop, replay.on_loop_over = identity.check, keeper.note_results
        # More for a checkpoint's `loop` section.
        self.records: dict[str, Callable[[], Any]] = {"datasets": lambda: identity.datasets}
        self.records["inputs"] = identity.inputs.to_record
        keeper.more_records = lambda: {key: make() for key, make in self.records.items()}

    def take_random_state(self, cleanup: ExitStack, may_seed: bool) -> None:
        """Every attempt enters the run with the random state with which the first did."""
        generators = self.generators
        if may_seed:
            cleanup.enter_context(seeding.for_a_run(self.values, self.ranks, self.role, generators))
        generators.note_draws()
        entry = self.start.records.get("entry") or generators.global_state()
        generators.set_global_state(entry)
        self.records["entry"] = lambda: entry

    @property
    def position(self) -> Position:
        return self.replay.position

    @property
    def has_loops(self) -> bool:
        return self.replay.loops > 0

    def counts(self) -> Position:
        """For `run.step` and `run.epoch`."""
        self.replay.limits.was_count_read = True
        return self.replay.position

    def restore(self, named: Mapping[str, Any], per_rank: set[str]) -> Checkpoint | None:
        if not self.tracker.objects:
            self._check_choice_of_gpus()
        self._shield.extend()
        self.unnamed.variables.note_caller()
        self.keeper.restore(named, per_rank, self.loops.is_inside)
        return self.start.checkpoint

    def _check_choice_of_gpus(self) -> None:
        if not is_choice_of_gpus_ignored():
            return
        where = "in the shell, as each rank takes its GPU before your code is imported"
        if self.ranks.size == 1:
            where = "in the shell, or at the top of your Python file"
        self.role.warn_once(
            "CUDA_VISIBLE_DEVICES was changed after CUDA had started, so it has no effect on this "
            f"process. Set it {where}."
        )

    def epochs(self, n: int) -> Iterator[int]:
        self._foreign_trainers.close()
        self.unnamed.variables.note_caller()
        return self.loops.epochs(n)

    def steps(self, data: Any, until: int | None, accumulate: int | None) -> Iterator[Any]:
        self._foreign_trainers.close()
        self._shield.extend()
        self.unnamed.variables.note_caller()
        return self.loops.steps(data, until, accumulate)

    def log(self, values: Mapping[str, Any]) -> None:
        if (
            not self.replay.loops
        ):  # In the user's own loop, only this tells the watchdog of progress.
            pulse.beat()
        self.keeper.log(values)

    @functools.cached_property
    def tensorboard(self) -> "SummaryWriter":
        from runmgr.logs.summary_writer import RunSummaryWriter

        folder = self.role.folder.tensorboard
        return RunSummaryWriter(folder, self.logbook.add_event, lambda: self.position.step)

    def save(self, metrics: dict[str, Any], wait: bool) -> None:
        self.unnamed.variables.note_caller()
        self.is_saving = True
        try:
            self.saver.choose_best_metric(metrics)
            self.loops.save(metrics, wait)
        finally:
            self.is_saving = False

    def finish(self) -> None:
        self.loops.finish()

    def stop(self) -> None:
        self.boundary.ask(Due.SIGNAL)
        self.boundary.own_reason = "run.stop()"

    def settle(self) -> None:
        """Put on disk what has been saved and logged so far, for a read that follows."""
        self.saver.wait()
        self.logbook.flush()

    def checkpoints(self, as_latest: bool) -> list[Checkpoint]:
        self.settle()
        found = list_checkpoints(self.role.folder)
        self.keeper.watch_loading(found, as_latest and self.loops.is_inside)
        return found

    def step_in_loop(self) -> int | None:
        return self.position.step if self.loops.is_inside else None

    def _has_unsaved_work(self) -> bool:
        return self.loops.is_inside or self.is_saving or self.boundary.is_dirty

    def _awaited(self) -> str | None:
        if self.boundary.stop:
            return None
        if self.saver.is_busy:
            return "the checkpoint to be written"
        if self.loops.is_inside and not self.replay.is_replaying:
            return f"step {self.position.step} to end, or the code after it, to save there"
        return "the next loop or run.save, or the end of the `with` block, to stop there"

    def _show_progress(self, progress: ProgressLine) -> None:
        if self.loops.is_inside and not self.replay.is_replaying:
            position, latest = self.position, self.logbook.latest
            progress.update(position.step, self.loops.total_steps, position.epoch, latest)
