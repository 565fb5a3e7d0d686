"""What an attempt starts from: a checkpoint, first weights, or nothing."""

from collections.abc import Mapping
from typing import Any

import torch

from runmgr.checkpoint import Checkpoint
from runmgr.config.hparams import Change, Values, diff
from runmgr.config.settings import read_settings
from runmgr.errors import CheckpointError
from runmgr.interchange.warm_start import warm_start
from runmgr.logs.logbook import Logbook
from runmgr.ranks.group import Ranks
from runmgr.ranks.lead import Role
from runmgr.resume.choosing import newest_sound, vanished
from runmgr.resume.restorer import Restorer
from runmgr.store.logs import Row
from runmgr.store.manifest import LogLengths
from runmgr.store.snapshot import checkpoint_hparams
from runmgr.tracked.kinds.base import MODULE
from runmgr.tracked.unnamed import Unnamed

_RECORDS = (
    "tables",
    "position",
    "rng",
    "bookmarks",
    "first_states",
    "data",
    "checks",
    "limits",
    "accumulate",
    "left",
    "workers",
    "buckets",
    "entry",
    "script",
    "datasets",
    "inputs",
    "results",
)


class Start:
    """The checkpoint that this attempt resumes from, if any: its objects and its logs."""

    def __init__(
        self,
        values: Values,
        ranks: Ranks,
        role: Role,
        device: torch.device,
        unnamed: Unnamed,
        logbook: Logbook,
    ) -> None:
        """All ranks come here together, and read the newest sound checkpoint."""
        self.checkpoint: Checkpoint | None = None
        self.records: dict[str, Any] = {"rng": None}  # The checkpoint's `loop` section.
        self.frozen: dict[str, Any] = {}  # What the next checkpoint may share with it.
        self.changes: list[Change] = []  # How the hyperparameters differ from the checkpoint's.
        self.ranks = ranks.size  # How many saved it.
        self.has_same_ranks = True
        self.was_finished = False  # Whether the last attempt got to the end undisturbed.
        self.edited = ranks.first(role.note_code)  # The files that differ from the last attempt's.
        # With the checkpoint's code, values and ranks: what the replay computes anew is put back.
        self.goes_on_alike = False
        self.loss: str | None = None  # If the run has had checkpoints, and they are gone.
        self._settings = read_settings(values)
        self._group = ranks
        self._role = role
        self._tracker = unnamed.tracker
        self._logbook = logbook
        self.restorer: Restorer | None = None
        self._awaits_warm_start = False

        if (saved := newest_sound(role, ranks, device)) is None:
            self._start_afresh()
            return
        self.checkpoint, self.ranks = Checkpoint(saved.path, saved.manifest), saved.manifest.ranks
        self.records |= {k: v for k in _RECORDS if (v := saved.get("loop", k)) is not None}
        self.frozen = saved.frozen_record()
        self.changes = diff(checkpoint_hparams(saved.manifest), values)
        self.restorer = Restorer(saved, unnamed, ranks, device, self.changes, bool(self.edited))
        role.record(first_step=saved.manifest.step)
        role.say(f"resuming at step {saved.manifest.step} from {saved.path.name}")
        previous = role.previous_attempt()
        is_over = bool(previous and previous.ending == "finished" and not previous.cause)
        self.was_finished = ranks.first(lambda: is_over)
        self.has_same_ranks = self.ranks == ranks.size
        is_other = self.edited or self.changes or self.was_finished
        self.goes_on_alike = self.restorer.goes_on_alike = self.has_same_ranks and not is_other
        if not self.has_same_ranks:
            role.say(
                f"going from {self.ranks} to {ranks.size} ranks: weights, optimizer and the place "
                "in the epoch carry over, but the result is no longer bit-identical"
            )

    def _start_afresh(self) -> None:
        self.loss = self._group.first(lambda: vanished(self._role.claim))
        self._awaits_warm_start = bool(self._settings.warm_start and not self.loss)
        previous = self._role.previous_attempt()
        if self.loss:  # Code that only reads the run may go on.
            self._role.warn_once(self.loss)
        elif not previous or previous.ending != "finished":
            self.open_logs()  # Nothing can be a replay; but a finished run's logs stay.

    def require_checkpoints(self) -> None:
        if self.loss:
            raise CheckpointError(self.loss)

    def names_of(self, kind: str) -> list[str]:
        objects = self.checkpoint._manifest.objects if self.checkpoint else {}
        return [name for name in objects if objects[name] == kind]

    def load(self, names: list[str], loops: int) -> None:
        """Give objects that have just been tracked their state."""
        if self.restorer:
            self.restorer.load(names, loops)
        else:
            self.warm_up()

    def warm_up(self) -> None:
        """Give the first modules that have names the weights that `warm_start` names."""
        if self._awaits_warm_start and (modules := self._tracker.of_kind(MODULE)):
            self._awaits_warm_start = False
            warm_start(self._role.folder, self._settings, modules)

    def require_fit(self) -> None:
        if self.restorer:
            self.restorer.require_fit()

    def release(self) -> None:
        if self.restorer:
            self.restorer.release()

    def holds_this(self, metrics: Mapping[str, Any]) -> bool:
        """Whether a save with these metrics would only repeat the checkpoint."""
        restorer = self.restorer
        if not (restorer and self.checkpoint) or self.changes:
            return False
        is_new = bool(metrics.keys() - self.checkpoint.metrics.keys())
        return all(self._group.each(lambda: not is_new and restorer.is_unchanged()))

    def rows_to_cut(self, most: int) -> list[Row]:
        """What the last attempt logged after the checkpoint, if this one should log the same."""
        previous = self._role.previous_attempt()
        if not (self.checkpoint and previous) or previous.ranks != self.ranks:
            return []
        if previous.changes and not previous.has_saved:
            return []
        rows = self._role.rows_after(self.checkpoint._manifest.logs, most)
        # A `finally` may have logged from the state of half a step.
        return rows[:-1] if previous.ending in ("stopped", "failed") else rows

    def drop_replayed_logs(self) -> None:
        self._logbook.discard()

    def open_logs(self, keep_additions: bool = False) -> None:
        """`keep_additions`: nothing is trained again, so rows added at the last step may stay."""
        if self._logbook.is_open or self.loss:
            return
        step, metrics, cut = 0, {}, LogLengths()
        if checkpoint := self.checkpoint:
            step, metrics, cut = checkpoint.step, checkpoint.metrics, checkpoint._manifest.logs
        keeps = keep_additions and not (checkpoint and self._role.last_logged_step() > step)
        self._logbook.open(None if keeps else cut, step, metrics)
