"""The user's objects in one attempt: tracked and loaded, then captured for each checkpoint."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from runmgr.attempt.handlers import Handlers
from runmgr.attempt.saver import Saver
from runmgr.checkpoint import Checkpoint
from runmgr.logs.logbook import Logbook
from runmgr.messages import listed
from runmgr.objects.loaders import memories
from runmgr.ranks.group import Ranks
from runmgr.ranks.lead import Role
from runmgr.resume.bookmarks import Generators
from runmgr.resume.checks import Checks
from runmgr.resume.replay import Replay
from runmgr.resume.start import Start
from runmgr.store.manifest import Occasion
from runmgr.tensors import bulk
from runmgr.tracked.capture import Capture
from runmgr.tracked.kinds.base import MODULE, OPTIMIZER
from runmgr.tracked.modules import stamps
from runmgr.tracked.unnamed import Unnamed


class Keeper:
    """The way from the user's objects into a checkpoint."""

    def __init__(
        self,
        ranks: Ranks,
        role: Role,
        device: torch.device,
        unnamed: Unnamed,
        generators: Generators,
        start: Start,
        replay: Replay,
        saver: Saver,
        logbook: Logbook,
        checks: Checks,
        handlers: Handlers,
    ) -> None:
        self._ranks = ranks
        self._role = role
        self._device = device
        self._unnamed, self._tracker = unnamed, unnamed.tracker
        self._handlers = handlers
        self._generators = generators
        self._start = start
        self._replay = replay
        self._saver = saver
        self._logbook = logbook
        self._checks = checks
        self._steps = 0
        self._has_optimizer_stepped = self._are_buffers_ready = False
        self._has_updated = True  # In the latest step.
        self._scored: dict[str, Any] | None = None  # The weights at `run.save(metrics)`.
        self._is_torn = False
        self._has_loaded = False  # Whether the code has loaded a checkpoint since then.
        self._left: bool | None = None
        self.more_records: Callable[[], dict[str, Any]] = dict  # For the `loop` section.

    def restore(self, named: Mapping[str, Any], per_rank: set[str], is_in_loop: bool) -> None:
        before = self._generators.global_state()
        self._unnamed.before_restore()
        names = self._tracker.track(named, per_rank, self._replay.loops)
        # Asking an object for its state may draw random numbers, as a StatefulDataLoader does.
        self._generators.set_global_state(before)
        self._replay.on_tracked(names)
        if (
            not names
            and any(v is not None for v in named.values())
            and is_in_loop
            and not self._replay.is_replaying
        ):
            self._role.warn_once(
                f"run.restore loads nothing here: it already tracks {listed(named)}, and loads "
                "each object only once. To roll a model back, call run.latest().load_into(model); "
                'for an optimizer, optimizer.load_state_dict(run.latest().load("optimizer")).'
            )

    def watch_loading(self, checkpoints: list[Checkpoint], as_latest: bool) -> None:
        """Training must not depend on a checkpoint that another attempt would not have taken."""

        def on_load(is_unsure: bool) -> None:
            self._has_loaded = True
            if is_unsure:
                self._role.warn_once(
                    "The code loads a checkpoint that run.save did not ask for, so its result "
                    "depends on when the run was stopped or saved. Call run.save(metrics) and use "
                    "run.best(), or keep a copy of the weights in a variable."
                )

        # A stop may come between two of those that `save_every` counts out.
        unsure = (Occasion.CHANCE, Occasion.COUNT) if as_latest else (Occasion.CHANCE,)
        for checkpoint in checkpoints if self._replay.loops else ():
            checkpoint._on_load = functools.partial(
                on_load, checkpoint._manifest.occasion in unsure
            )

    def log(self, values: Mapping[str, Any]) -> None:
        step = self._replay.position.step
        if "step" in values:  # As other loggers take it. A row's own `step` is the run's.
            values = dict(values)
            if (own := values.pop("step")) != step:
                values["own_step"] = own
        self._checks.on_log(step, self._logbook.log(step, values))

    def before_step(self) -> None:
        self._steps, self._has_updated = self._steps + 1, False
        if not self._are_buffers_ready and self._steps > 1 and self._is_state_complete():
            self._are_buffers_ready = True
            self._saver.prepare(self._capture)
        if self._ranks.size > 1:
            self._replay.meet_ddp()

    def _is_state_complete(self) -> bool:
        """An optimizer makes its state in its first step, which a GradScaler may put off."""
        optimizers = self._tracker.of_kind(OPTIMIZER).values()
        return self._has_optimizer_stepped or not optimizers or any(o.state for o in optimizers)

    def before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._has_optimizer_stepped = self._has_updated = True
        self._saver.release_optimizers()
        if self._replay.is_replaying and self._start.restorer:
            self._start.restorer.before_step(optimizer)
        if self._scored is not None:
            self._scored = None
            self._role.warn_once(
                "An optimizer stepped between run.save(metrics) and its checkpoint, so the metrics "
                "describe other weights. Call run.save after optimizer.step()."
            )

    def expect_metrics(self) -> None:
        """The next checkpoint is to have metrics that describe the weights as they are now."""
        self._scored, self._has_loaded = stamps(self._tracker.of_kind(MODULE)), False

    def rescored(self) -> list[str] | None:
        """The modules whose weights have changed since `run.save(metrics)`, if that is pending."""
        if self._scored is None:
            return None
        now = stamps(self._tracker.of_kind(MODULE))
        return sorted({key for key, then in self._scored.items() if now.get(key, then) != then})

    @contextmanager
    def saving(self, is_torn: bool = False, left: bool | None = None) -> Iterator[None]:
        """Say what is unusual about a save. `left`: after a `break`, whether the user chose it."""
        self._is_torn, self._left = is_torn, left
        try:
            yield
        finally:
            self._is_torn, self._left = False, None

    def note_results(self, slot: int, is_end: bool = True) -> None:
        """As a loop ends, or else begins. Slot 0 is an outermost loop."""
        results, key = self._replay.results, (self._replay.loops, slot)
        if not self._replay.is_replaying and results.is_due(key):
            self._saver.release_optimizers()
            random_state = self._generators.global_state()
            with self._handlers.undone(), bulk.no_collection():
                results.end(key) if is_end else results.begin(key)
            self._generators.set_global_state(random_state)

    @property
    def has_doubts(self) -> bool:
        return bool(self._unnamed.obstacles.doubtful)

    def settle_doubts(self) -> None:
        """Between two epochs: look at what a checkpoint would hold here."""
        self._saver.release_optimizers()
        self._capture()
        self._unnamed.obstacles.settle()

    @property
    def awaits_update(self) -> bool:
        return not self._has_updated and bool(self._tracker.of_kind(OPTIMIZER))

    def capture_without_graph(self) -> Capture | None:
        """For a save at this place. None if any rank holds a part of an autograd graph."""
        self._saver.wait()
        self._note_buckets()
        started = time.monotonic()
        with bulk.no_collection():
            capture = self._capture()
        self._saver.blocked += time.monotonic() - started
        return None if any(self._ranks.each(lambda: capture.has_graph)) else capture

    def _note_buckets(self) -> None:
        if self._ranks.size > 1 and self._tracker.set_up.is_over and not self._replay.is_replaying:
            self._unnamed.name_new()  # As the capture would: an epoch may have made a model.
            self._replay.meet_ddp()
            self._replay.buckets.note()

    def _capture(self) -> Capture:
        self._replay.await_data()
        random_state = self._generators.global_state()
        if self._start.restorer:
            self._start.restorer.carry_the_rest(self._replay.is_replaying)
        records = self._replay.to_records() | {"device": str(self._device), "left": self._left}
        if self._replay.is_replaying:  # Nothing has trained, so all is as the checkpoint had it.
            records |= {key: self._start.records.get(key) for key in ("checks", "left")}
        else:
            records["checks"] = self._checks.to_record(self._is_torn)
        records |= self.more_records()
        position = self._replay.position
        is_over = position.has_loop_ended or position.saves_after_loop or self._left is not None
        is_sure = not (is_over or self._is_torn or self._replay.is_replaying)
        self._unnamed.obstacles.stand_at(position.loop if is_sure else 0, bool(position.inner))
        with self._handlers.undone(), memories.attached() as workers:
            records["workers"] = (
                self._start.records.get("workers", []) if self._replay.is_replaying else workers
            )
            capture = self._tracker.capture(records, self._unnamed)
        self._generators.set_global_state(random_state)
        return capture

    def save(self, metrics: bool, wait: bool, occasion: Occasion, ready: Capture | None) -> None:
        if not (self._tracker.objects or self._tracker.carried or self._replay.loops):
            self._role.warn_once("The checkpoint holds no model: pass yours to run.restore first.")
        if metrics and self._has_loaded and self.rescored():
            metrics = False  # A rollback: the weights that they describe have been given up.
        elif metrics and (names := self.rescored()):
            self._role.warn_once(
                f"The weights of {listed(names)} changed between run.save(metrics) and its "
                "checkpoint, which is taken after the step or epoch, so the metrics describe other "
                "weights. Call run.save last; to score an average, keep it in a module of its own."
            )
        self._scored = None
        self._note_buckets()
        self._are_buffers_ready |= self._steps > 0 and self._is_state_complete()
        capture = (lambda: ready) if ready else self._capture
        self._saver.save(capture, self._replay.position, metrics, wait, occasion)
