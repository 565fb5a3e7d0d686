"""The user's objects in one attempt: tracked and loaded, then captured for each checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch

from runmgr.attempt.saver import Saver
from runmgr.ranks import ddp
from runmgr.ranks.group import Ranks
from runmgr.ranks.lead import Role
from runmgr.resume.bookmarks import Generators
from runmgr.resume.replay import Replay
from runmgr.resume.start import Start
from runmgr.state.objects import MODULE
from runmgr.state.tracker import Capture, Tracker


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
    ) -> None:
        self._ranks = ranks
        self._role = role
        self._device = device
        self._tracker = tracker
        self._generators = generators
        self._start = start
        self._replay = replay
        self._saver = saver
        self._has_new_objects = False
        self._steps = 0
        self._awaits_metrics = False

    def restore(self, named: Mapping[str, Any], per_rank: set[str]) -> None:
        before = self._generators.global_state()
        names = self._tracker.track(named, per_rank, self._replay.loops)
        # Asking an object for its state may draw random numbers, as a StatefulDataLoader does.
        self._generators.set_global_state(before)
        self._has_new_objects = True
        self._replay.begin()
        self._start.load(names, self._replay.loops)

    def before_step(self) -> None:
        self._steps += 1
        if self._steps == 2:  # By now the optimizer has its state.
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

    def before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._saver.release_optimizers()
        if self._replay.is_replaying:
            self._start.before_optimizer_step(optimizer)
        if self._awaits_metrics:
            self._role.warn_once(
                "An optimizer stepped between run.save(metrics) and its checkpoint, so the metrics "
                "describe other weights. Call run.save after optimizer.step()."
            )

    def expect_metrics(self) -> None:
        """The next checkpoint is to have metrics that describe the weights as they are now."""
        self._awaits_metrics = True

    def _capture(self) -> Capture:
        random_state = self._generators.global_state()
        self._start.carry_the_rest()
        capture = self._tracker.capture(self._replay.to_records() | {"device": str(self._device)})
        self._generators.set_global_state(random_state)
        return capture

    def save(self, metrics: bool, wait: bool) -> None:
        if not self._tracker.objects and not self._tracker.carried:
            self._role.warn_once("The checkpoint holds no model: pass yours to run.restore first.")
        self._awaits_metrics = False
        self._saver.save(self._capture, self._replay.position, metrics, wait)
