"""The user's objects in one attempt: tracked and loaded, then captured for each checkpoint."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from runmgr.attempt.saver import Saver
from runmgr.checkpoint import Checkpoint
from runmgr.logs.logbook import Logbook
from runmgr.messages import listed
from runmgr.ranks import ddp
from runmgr.ranks.group import Ranks
from runmgr.ranks.lead import Role
from runmgr.resume.bookmarks import Generators
from runmgr.resume.checks.checks import Checks
from runmgr.resume.checks.early import weights
from runmgr.resume.replay import Replay
from runmgr.resume.start import Start
from runmgr.state.objects import MODULE, OPTIMIZER
from runmgr.state.tracker import Capture, Tracker
from runmgr.store.manifest import Occasion


class Keeper:
    """The way from the user's objects into a checkpoint."""

    def __init__(
        self,
        ranks: Ranks,
        role: Role,
        device: torch.device,
        tracker: Tracker,
        generators: Generators,
        start: Start,
        replay: Replay,
        saver: Saver,
        logbook: Logbook,
        checks: Checks,
    ) -> None:
        self._ranks = ranks
        self._role = role
        self._device = device
        self._tracker = tracker
        self._generators = generators
        self._start = start
        self._replay = replay
        self._saver = saver
        self._logbook = logbook
        self._checks = checks
        self._has_new_objects = False
        self._steps = 0
        self._has_optimizer_stepped = self._are_buffers_ready = False
        self._scored: dict[tuple[str, str], int] | None = (
            None  # The weights at `run.save(metrics)`.
        )
        self._is_at_exit = self._is_torn = False
        self._left: bool | None = None

    def restore(self, named: Mapping[str, Any], per_rank: set[str], is_in_loop: bool) -> None:
        before = self._generators.global_state()
        names = self._tracker.track(named, per_rank, self._replay.loops)
        # Asking an object for its state may draw random numbers, as a StatefulDataLoader does.
        self._generators.set_global_state(before)
        self._has_new_objects = True
        self._replay.on_tracked(names)
        if names:
            self._checks.after_restore(named)
        elif named and is_in_loop and not self._replay.is_replaying:
            self._role.warn_once(
                f"run.restore loads nothing here: it already tracks {listed(named)}, and loads "
                "each object only once. To roll a model back, call run.latest().load_into(model); "
                'for an optimizer, optimizer.load_state_dict(run.latest().load("optimizer")).'
            )

    def watch_loading(self, checkpoints: list[Checkpoint], as_latest: bool) -> None:
        """Training must not depend on a checkpoint that another attempt would not have taken."""

        def on_load() -> None:
            self._role.warn_once(
                "The code loads a checkpoint that run.save did not ask for, so its result depends "
                "on when the run was stopped or saved. Call run.save(metrics) and use run.best(), "
                "or keep a copy of the weights in a tracked dict."
            )

        # A stop may come between two of those that `save_every` counts out.
        unsure = (Occasion.CHANCE, Occasion.COUNT) if as_latest else (Occasion.CHANCE,)
        for checkpoint in checkpoints if self._replay.loops else ():
            if checkpoint._manifest.occasion in unsure:
                checkpoint._on_load = on_load

    def log(self, values: Mapping[str, Any]) -> None:
        step = self._replay.position.step
        if "step" in values:  # As other loggers take it. A row's own `step` is the run's.
            values = dict(values)
            if (own := values.pop("step")) != step:
                values["own_step"] = own
        self._checks.on_log(step, self._logbook.log(step, values))

    def before_step(self) -> None:
        self._steps += 1
        if not self._are_buffers_ready and self._steps > 1 and self._is_state_complete():
            self._are_buffers_ready = True
            self._saver.prepare(self._capture)
        if not self._has_new_objects:
            return
        self._has_new_objects = False
        if self._ranks.size > 2:
            ddp.settle_buckets(self._tracker.of_kind(MODULE).values())
        for name in self._tracker.untracked_parameters():
            self._role.warn_once(
                f"{name} trains parameters that no tracked object holds, so no "
                "checkpoint will. Pass their module to run.restore."
            )

    def _is_state_complete(self) -> bool:
        """An optimizer makes its state in its first step, which a GradScaler may put off."""
        optimizers = self._tracker.of_kind(OPTIMIZER).values()
        return self._has_optimizer_stepped or not optimizers or any(o.state for o in optimizers)

    def before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._has_optimizer_stepped = True
        self._saver.release_optimizers()
        if self._replay.is_replaying:
            self._start.before_optimizer_step(optimizer)
        if self._scored is not None:
            self._scored = None
            self._role.warn_once(
                "An optimizer stepped between run.save(metrics) and its checkpoint, so the metrics "
                "describe other weights. Call run.save after optimizer.step()."
            )

    def expect_metrics(self) -> None:
        """The next checkpoint is to have metrics that describe the weights as they are now."""
        self._scored = weights(self._tracker.of_kind(MODULE))

    def rescored(self) -> list[str] | None:
        """The modules whose weights have changed since `run.save(metrics)`, if that is pending."""
        if self._scored is None:
            return None
        now = weights(self._tracker.of_kind(MODULE))
        return sorted({key[0] for key, then in self._scored.items() if now.get(key, then) != then})

    @contextmanager
    def saving(
        self, is_torn: bool = False, is_at_exit: bool = False, left: bool | None = None
    ) -> Iterator[None]:
        """Say what is unusual about a save. `left`: after a `break`, whether the user chose it."""
        self._is_torn, self._is_at_exit, self._left = is_torn, is_at_exit, left
        try:
            yield
        finally:
            self._is_torn, self._is_at_exit, self._left = False, False, None

    def _capture(self) -> Capture:
        # The checks have a time limit, which waiting for the step's kernels would use up.
        for module in self._tracker.of_kind(MODULE).values() if self._device.type == "cuda" else ():
            if (first := next(module.parameters(), None)) is not None and first.is_cuda:
                torch.cuda.current_stream(first.device).synchronize()
        random_state = self._generators.global_state()
        self._start.carry_the_rest()
        records = self._replay.to_records() | {"device": str(self._device), "left": self._left}
        if self._replay.is_replaying:  # Nothing has trained, so all is as the checkpoint had it.
            records |= {key: self._start.records.get(key) for key in ("checks", "left")}
        else:
            records["checks"] = self._checks.to_record(self._is_at_exit, self._is_torn)
        capture = self._tracker.capture(records)
        self._generators.set_global_state(random_state)
        return capture

    def _check_shapes(self, in_steps: bool) -> None:
        for changed in self._tracker.reshaped(in_steps):
            self._role.warn_once(
                f"A resume could not rebuild {changed}: these keys came or went inside a loop, in "
                "code that does not run again. End the loop, change the model, and start another."
            )

    def save(self, metrics: bool, wait: bool, occasion: Occasion) -> None:
        if not self._tracker.objects and not self._tracker.carried:
            self._role.warn_once("The checkpoint holds no model: pass yours to run.restore first.")
        if metrics and (names := self.rescored()):
            self._role.warn_once(
                f"The weights of {listed(names)} changed between run.save(metrics) and its "
                "checkpoint, which is taken after the step or epoch, so the metrics describe other "
                "weights. Call run.save last; to score an average, track it as a module of its own."
            )
        position = self._replay.position
        if position.loop and not (position.saves_after_loop or self._is_at_exit or self._is_torn):
            self._check_shapes(in_steps=bool(position.inner))
        self._scored = None
        self._are_buffers_ready |= self._steps > 0 and self._is_state_complete()
        self._saver.save(self._capture, self._replay.position, metrics, wait, occasion)
