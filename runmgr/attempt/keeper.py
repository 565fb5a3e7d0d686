"""The run's state in this attempt: resumed from one checkpoint, and saved into the next.

Python cannot jump into a loop. So a resumed program *replays*: its code runs from the top, with
earlier loops yielding nothing and its logs dropped, until it comes to the place where the
checkpoint was taken. There it *re-enters*: all state is loaded again, which undoes the replay.
"""

from collections.abc import Mapping
from typing import Any

import torch

from runmgr.attempt.saver import Saver
from runmgr.checkpoint import Checkpoint
from runmgr.config.hparams import Change, Values, diff
from runmgr.config.settings import read_settings
from runmgr.data import sources
from runmgr.data.passes import Pass
from runmgr.data.streams import Streams
from runmgr.logs.logbook import Logbook
from runmgr.messages import listed, notice, warn
from runmgr.ranks import ddp
from runmgr.ranks.group import Ranks, local_device
from runmgr.resume.choosing import newest_sound
from runmgr.resume.position import Position
from runmgr.resume.restorer import Restorer
from runmgr.resume.warm_start import warm_start
from runmgr.state import rng
from runmgr.state.objects import GENERATOR, MODULE
from runmgr.state.tracker import Capture, Tracker
from runmgr.store import catalog, logs
from runmgr.store.claim import Claim
from runmgr.store.manifest import LogLengths, Manifest
from runmgr.store.paths import RunFolder
from runmgr.store.snapshot import checkpoint_hparams

_MOST_MARKS = 16


class Keeper:
    def __init__(
        self, folder: RunFolder, claim: Claim | None, ranks: Ranks, values: Values
    ) -> None:
        self.folder = folder
        self.ranks = ranks
        self.settings = read_settings(values)
        self.device = local_device()
        self.position = Position()
        self.streams = Streams()
        self.logbook = Logbook(claim, values)
        self.tracker = Tracker(ranks.rank, self._before_optimizer_step)
        self.saver = Saver(folder, claim, ranks, values, self.logbook, self.device)
        self.resumed: Checkpoint | None = None
        self.changes: list[Change] = []  # How the hyperparameters differ from that checkpoint's.
        self.is_replaying = False
        self.awaits_metrics_save = False
        self._claim = claim
        self._values = values
        self._has_begun = False
        self._restorer: Restorer | None = None
        self._saved_rng: dict[str, Any] | None = None
        self._has_new_objects = False
        self._is_warm = False
        self._warned: set[str] = set()

    def warn_once(self, text: str) -> None:
        if text not in self._warned and self.ranks.rank == 0:
            self._warned.add(text)
            warn(text)

    def open_logs_if_new(self) -> None:
        """Nothing can be a replay in a run without checkpoints; but a finished one's logs stay."""
        if self._claim and not catalog.has_checkpoints(self.folder):
            earlier = self._claim.record.attempts[:-1]
            if not earlier or earlier[-1].ending != "finished":
                self.open_logs()

    def begin(self) -> None:
        """Read the checkpoint to go on from. All ranks come here, when it is first needed."""
        if self._has_begun:
            return
        saved = newest_sound(self.folder, self._claim, self.ranks)
        self._has_begun = True
        if saved is None:
            return
        self.resumed = Checkpoint(saved.path, saved.manifest)
        self.changes = diff(checkpoint_hparams(saved.manifest), self._values)
        self.position = position = Position.from_state(saved.get("loop", "position"))
        self._saved_rng = saved.get("loop", "rng")
        self._restorer = Restorer(saved, self.tracker, self.ranks, self.device, self.changes)
        position.finished = position.finished and not self.changes
        self.is_replaying = position.loop > 0
        if self._claim:
            self._claim.rescan()
            if self._claim.record.attempts[-1].first_step != position.step:
                self._claim.update_attempt(first_step=position.step)
            notice(f"resuming at step {position.step} from {saved.path.name}")
        if saved.manifest.ranks != self.ranks.size:
            self._change_ranks(saved.manifest)
        if not self.is_replaying:
            # Saved before any loop: there is no place to come back to but this one.
            self._apply_saved_rng()
            self.open_logs()

    def _change_ranks(self, manifest: Manifest) -> None:
        position, before = self.position, manifest.ranks
        position.streams = {}
        if position.current:
            position.current.samples = position.current.samples * before // self.ranks.size
            position.current.index_sum = None
        if self.ranks.rank:  # The stored generators may be rank 0's, which no other must repeat.
            position.forget([name for name, kind in manifest.objects.items() if kind == GENERATOR])
        if self._claim:
            notice(
                f"going from {before} to {self.ranks.size} ranks: weights, optimizer and the place "
                "in the epoch carry over, but the result is no longer bit-identical"
            )

    def _apply_saved_rng(self) -> None:
        if self._saved_rng:
            rng.apply(self._saved_rng, self.device, self.ranks.size == 1)

    def _capture_rng(self) -> dict[str, Any]:
        return rng.capture(self.device, self.ranks.size == 1)

    def open_logs(self, keep_additions: bool = False) -> None:
        """`keep_additions`: nothing is trained again, so rows added at the last step may stay."""
        step, metrics, cut = 0, {}, LogLengths()
        if self.resumed:
            step, metrics, cut = (
                self.resumed.step,
                self.resumed.metrics,
                self.resumed._manifest.logs,
            )
        if keep_additions and self._claim and not self.logbook.is_open:
            is_stale = self.resumed and any(
                row["step"] > step for row in logs.last_rows(self.folder)
            )
            self.logbook.open(cut if is_stale else None, step, metrics)
        else:
            self.logbook.open(cut, step, metrics)

    def restore(
        self, named: Mapping[str, Any], per_rank: set[str], loops: int
    ) -> Checkpoint | None:
        before = self._capture_rng()
        names = self.tracker.track(named, per_rank, loops)
        # Asking an object for its state may draw random numbers, as a StatefulDataLoader does.
        rng.apply(before, self.device, self.ranks.size == 1)
        self._has_new_objects = True
        self.begin()
        if self._restorer:
            self._restorer.load(names, loops)
        elif self.settings.warm_start and not self._is_warm and self.tracker.of_kind(MODULE):
            self._is_warm = True
            warm_start(self.folder, self.settings, self.tracker.of_kind(MODULE))
        return self.resumed

    def mark(self, key: str) -> None:
        """Note the random state here, for when the code that follows is replayed."""
        marks = self.position.marks
        marks.pop(key, None)
        marks[key] = {"rng": self._capture_rng(), "generators": self.tracker.generator_states()}
        if len(marks) > _MOST_MARKS:
            del marks[next(key for key in marks if key != "epoch")]

    def rewind(self, key: str) -> None:
        if mark := self.position.marks.get(key):
            rng.apply(mark["rng"], self.device, self.ranks.size == 1)
            for name, generator in self.tracker.of_kind(GENERATOR).items():
                if name in mark["generators"]:
                    rng.set_generator_state(generator, mark["generators"][name])

    def open_pass(self, data: Any) -> Pass:
        """A new pass, or the interrupted one, with the state that its data met the first time."""
        position = self.position
        if position.current is None:
            self.reenter()
            self.tracker.note_added_groups()
            opening = self.tracker.opening(sources.order_sources(data))
            workers = sources.workers_of(data)
            position.current = Pass(position.passes, self.settings.seed, workers, opening=opening)
            position.passes += 1
        elif self.is_replaying and self._restorer:
            self._restorer.load_for_data(skip=self.streams.holders.values())
            self.tracker.load_opening(position.current.opening)
        return position.current

    def reenter(self) -> None:
        if self.is_replaying and self._restorer:
            self._restorer.load_again(skip=self.streams.holders.values())
            self._restorer.release()
            self._apply_saved_rng()
            self.is_replaying = False
            self.logbook.discard()
            self.open_logs()

    def start_training(self) -> None:
        """A loop begins that is no replay."""
        self.reenter()
        if self._restorer:
            self._restorer.release()
        self.open_logs()

    def repeats_opening_save(self, metrics: Mapping[str, Any]) -> bool:
        """Whether this `run.save`, before any loop, is the one that was resumed from."""
        restorer = self._restorer
        if not (restorer and self.resumed) or self.position.opening_saves != 1 or self.changes:
            return False
        is_new = bool(metrics.keys() - self.resumed.metrics.keys())
        if not all(self.ranks.each(lambda: not is_new and restorer.is_unchanged())):
            return False
        restorer.load_again()
        self._apply_saved_rng()
        return True

    def before_step(self) -> None:
        basis = self.settings.seed, self.ranks.size
        if self.position.seeded_for != basis:
            if self.position.seeded_for or self.ranks.size > 1:
                rng.seed_all(rng.derive(basis[0], "rank", self.ranks.rank, self.position.step))
            self.position.seeded_for = basis
        if self._has_new_objects:
            self._has_new_objects = False
            if self.ranks.size > 2:
                ddp.settle_buckets(self.tracker.of_kind(MODULE).values())
            if names := self.tracker.untracked_parameters():
                self.warn_once(
                    f"{listed(names)} trains parameters that no tracked object holds, so no "
                    "checkpoint will. Pass their module to run.restore."
                )

    def _before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.saver.release_optimizers()
        if self.is_replaying and self._restorer:
            self._restorer.before_step(optimizer)
        if self.awaits_metrics_save:
            self.warn_once(
                "An optimizer stepped between run.save(metrics) and its checkpoint, so the metrics "
                "describe other weights. Call run.save after optimizer.step()."
            )

    def capture(self) -> Capture:
        random_state = self._capture_rng()
        if self._restorer:
            self._restorer.carry_the_rest()
        position = self.position.state() | {"streams": self.streams.states(self.position)}
        saved_rng = self._saved_rng if self.is_replaying else random_state
        loop = {"position": position, "rng": saved_rng, "device": str(self.device)}
        capture = self.tracker.capture(loop)
        rng.apply(random_state, self.device, self.ranks.size == 1)
        return capture

    def save(self, metrics: bool = True, wait: bool = False) -> None:
        if not self.tracker.objects and not self.tracker.carried:
            self.warn_once("The checkpoint holds no model: pass yours to run.restore first.")
        self.awaits_metrics_save = False
        self.saver.save(self.capture, self.position, metrics, wait)
