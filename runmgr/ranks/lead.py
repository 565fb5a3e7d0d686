"""What only rank 0 does. Every rank makes the same calls; on the others they do nothing."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from runmgr import credentials
from runmgr.config.hparams import SETTINGS_KEY, Values, merge
from runmgr.config.settings import Settings, read_settings
from runmgr.errors import CheckpointError, ConfigError
from runmgr.messages import failing_to, listed, notice, warn
from runmgr.mirror.joining import mirroring
from runmgr.mirror.offer import Offer, offer_of
from runmgr.mirror.sender import Sender
from runmgr.store import (
    annotating,
    code,
    commit,
    files,
    logs,
    progress,
    provenance,
    pruner,
    pruning,
    series,
    snapshot,
)
from runmgr.store.annotations import read_annotations
from runmgr.store.claim import Claim, Origin, claimed
from runmgr.store.log_writer import LogWriter
from runmgr.store.manifest import LogLengths, Manifest
from runmgr.store.paths import RunFolder, shown
from runmgr.store.record import AttemptRecord, Ending
from runmgr.store.retention import Rules

_BACKLOG = 10  # Checkpoints that are kept only for a follower, before the user is told.


class Role:
    """A rank's part in speaking to the user and changing the run's folder: by default, none."""

    keeps_logs = False

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    @property
    def claim(self) -> Claim:
        """For work that is passed to `Ranks.first`."""
        raise AssertionError("Only rank 0 holds the run.")

    def say(self, text: str) -> None:
        """Print a notice."""

    def warn_once(self, text: str) -> None:
        """Warn, unless this attempt has already given the same warning."""

    def note(self, text: str) -> None:
        """Print a notice, and keep it in `run.json`."""

    def record(self, **values: Any) -> None:
        """Change this attempt's entry in `run.json`."""

    def end(self, ending: Ending, counts: dict[str, Any]) -> None:
        """Record how the attempt ended, and wait for the mirror. The other ranks wait for this."""

    def hurry(self) -> None:
        """Do not wait for the mirror at the end."""

    def is_asked_to_stop(self) -> bool:
        return False

    def uploading_until(self) -> float:
        """When the mirror was last being sent something; infinite while it is."""
        return 0.0

    def mark_progress(self, step: int, epochs: int | None = None, is_final: bool = False) -> None:
        """Note that this step, and perhaps an epoch, is done. A checkpoint makes it final."""

    def command(self) -> str:
        """One that carries this run on."""
        return shlex.join(credentials.hide_arguments(sys.orig_argv))

    def keep(self, manifest: Manifest) -> None:
        """Pin the checkpoint that this attempt goes on from, as the way back."""

    def remember(self, **settings: Any) -> None:
        """Add these to the run's settings on the disk."""

    def note_code(self) -> list[str]:
        """Store the code that has been imported. Returns the files that have been edited."""
        return []

    def refuse_stale_result(self, edited: list[str], other_data: list[str]) -> None:
        """The run has finished. Raise if its result would pass for that of other code or data."""

    def previous_attempt(self) -> AttemptRecord | None:
        return None

    def last_logged_step(self) -> int:
        return 0

    def rows_after(self, cut: LogLengths, most: int) -> list[logs.Row]:
        return []

    def open_logs(self, cut: LogLengths | None, step: int, values: Values) -> LogWriter | None:
        """Cut the logs back, and start appending to them after `step`."""
        return None

    def publish(self, staging: Path, manifest: Manifest, settings: Settings) -> None:
        """Commit a checkpoint whose files are on the disk, and prune."""

    def discard(self, staging: Path) -> None:
        """Remove what is left of a save."""


class Lead(Role):
    """Rank 0's part: it holds the lease, and the mirror if there is one."""

    keeps_logs = True

    def __init__(
        self,
        claim: Claim,
        settings: Settings,
        mirror: Sender | None,
        origin: Origin,
        allow_changes: bool,
    ) -> None:
        super().__init__(claim.folder)
        self._origin, self._allow_changes = origin, allow_changes
        self._code: code.Noting | None = None
        self._entry_digest: str | None = None
        self._is_withdrawn = False
        self._progress: progress.ProgressWriter | None = None
        self._claim = claim
        self._settings = settings
        self._mirror = mirror
        self._warned: set[str] = set()
        self._has_told_backlog = self._has_told_user_files = False

    @property
    def claim(self) -> Claim:
        return self._claim

    def say(self, text: str) -> None:
        notice(text)

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warn(text)

    def note(self, text: str) -> None:
        notice(text)
        self.record(notes=[*self._claim.record.attempts[-1].notes, text])

    def record(self, **values: Any) -> None:
        if not self._is_withdrawn:
            self._claim.update_attempt(**values)

    def end(self, ending: Ending, counts: dict[str, Any]) -> None:
        try:
            self.record(ending=ending.state, cause=ending.cause, reason=ending.reason, **counts)
        finally:  # If this disk has failed, the mirror matters all the more.
            mirror, self._mirror = self._mirror, None
            failure = mirror and mirror.finish(self._offer())
        if failure:
            self.record(notes=[*self._claim.record.attempts[-1].notes, failure])
            warn(failure)

    def hurry(self) -> None:
        if self._mirror:
            self._mirror = None
            notice("not waiting for the mirror; the same command sends what it lacks")

    def _offer(self) -> Offer:
        with failing_to(f"read {self.folder}"):
            return offer_of(self._claim, Rules(self._settings, ends=self._claim.record.ends()))

    def is_asked_to_stop(self) -> bool:
        # A request is for one lease, so one that is left behind cannot stop a later attempt.
        return os.path.exists(self.folder.stop_request(self._claim.lease.token))

    def uploading_until(self) -> float:
        return self._mirror.busy_until if self._mirror else 0.0

    def mark_progress(self, step: int, epochs: int | None = None, is_final: bool = False) -> None:
        if self._progress:
            self._progress.mark(step, epochs, is_final)

    def command(self) -> str:
        if self._claim.record.entry:
            return shlex.join(["runmgr", "resume", str(self.folder)])
        return super().command()

    def keep(self, manifest: Manifest) -> None:
        annotations = read_annotations(self.folder)
        # It may be gone by the time that a step shows a difference.
        with suppress(CheckpointError):
            if manifest.name not in annotations.pins:
                annotating.pin(annotations, manifest)

    def remember(self, **settings: Any) -> None:
        values = merge(snapshot.read_snapshot(self.folder) or {}, {SETTINGS_KEY: settings})
        self._settings = read_settings(values)
        with failing_to(f"write to {self.folder}"):
            snapshot.write_snapshot(self.folder, values, self._claim.lease.check)

    def note_code(self) -> list[str]:
        origin, claim = self._origin, self._claim
        project = code.Project(self.folder, origin.entry, is_frozen=origin.version is not None)
        with failing_to(f"write to {self.folder}"):
            self._entry_digest = code.digest_of_entry(origin.entry)
            self._code = code.Noting(self.folder, project, claim.record.code)
            self.record(code=self._code.version(claim.lease.check))
        return self._code.edited

    def refuse_stale_result(self, edited: list[str], other_data: list[str]) -> None:
        origin, claim = self._origin, self._claim
        is_meant = self._allow_changes or origin.is_resume or provenance.is_restart()
        if is_meant or not (edited or other_data) or claim.record.attempts[-2].has_script_failed:
            return
        claim.withdraw_attempt()
        self._is_withdrawn = True
        what = f"{listed(edited)} changed" if edited else f"its data has changed ({other_data[0]})"
        if origin.first and origin.is_named_by_us:
            name = self.folder.name.rpartition("/")
            first = RunFolder(
                self.folder.path.with_name(origin.first), name[0] + name[1] + origin.first
            )
            with claimed(series.following(first)) as new:
                new.configure(None, False, origin)
                new.write()
            raise series.refusal(
                self.folder, what, (f"To train anew, in {new.folder}", "run the same command again")
            )
        raise series.refusal(
            self.folder,
            what,
            ("Train from the start", "give the run another folder"),
            ("Go on with this run", "Run(path, hparams, allow_changes=True)"),
        )

    def previous_attempt(self) -> AttemptRecord | None:
        return next(reversed(self._claim.record.attempts[:-1]), None)

    def last_logged_step(self) -> int:
        return max((row["step"] for row in logs.last_rows(self.folder)), default=0)

    def rows_after(self, cut: LogLengths, most: int) -> list[logs.Row]:
        return logs.rows_after(self.folder, cut, most)

    def open_logs(self, cut: LogLengths | None, step: int, values: Values) -> LogWriter:
        fence = self._claim.lease.check
        with failing_to(f"write the logs of {self.folder}"):
            logs.cut_back(self.folder, cut, fence)
            writer = LogWriter(self.folder, step + 1 if step else 0, values, fence)
        self._progress = progress.ProgressWriter(self.folder, step, fence)
        if self._mirror:  # Not sooner: from here on the logs only grow.
            self._mirror.offer(self._offer())
        return writer

    def publish(self, staging: Path, manifest: Manifest, settings: Settings) -> None:
        claim, fence = self._claim, self._claim.lease.check
        manifest = manifest._replace(run=claim.id, attempt=len(claim.record.attempts))
        claim.entries.append(commit.commit(self.folder, staging, manifest, fence))
        claim.record.code = self._code and self._code.version(fence)  # type: ignore[assignment]
        claim.record.entry_digest = self._entry_digest
        claim.record.environment = claim.record.attempts[-1].environment
        claim.update_attempt(has_saved=True, code=claim.record.code)
        rules, mirror = Rules(settings, ends=claim.record.ends()), self._mirror
        decision = pruner.plan(claim, rules)
        with mirror.paused() if mirror else nullcontext():
            moved = pruner.take_out(claim, rules, decision)
            if mirror:
                mirror.offer(self._offer())
                moved = mirror.keep_until_sent(moved)
        self._report(decision, [kept for kept in map(pruning.delete, moved.values()) if kept])
        if mirror and mirror.error:
            raise mirror.error

    def _report(self, decision: pruner.Decision, user_files: list[Path]) -> None:
        for problem in self._claim.annotations.problems:
            self.warn_once(f"{problem} Nothing is pruned meanwhile, since it may hold a pin.")
        if len(decision.held) >= _BACKLOG and not self._has_told_backlog:
            self._has_told_backlog = True
            followers = listed(each.follower for each in decision.holds if each.is_live)
            notice(
                f"{len(decision.held)} checkpoints are kept until a follower has read them "
                f"({followers})"
            )
        if user_files and not self._has_told_user_files:
            self._has_told_user_files = True
            notice(
                f"a pruned checkpoint held files of yours; they are kept in {shown(user_files[0])}"
            )

    def discard(self, staging: Path) -> None:
        with suppress(OSError):
            files.discard(staging)


@contextmanager
def leading(
    folder: RunFolder,
    given: Values | None,
    allow_changes: bool,
    origin: Origin,
    ranks: int,
    versions: dict[str, str],
) -> Iterator[tuple[Lead, Values]]:
    """Take the run and begin an attempt. Yields the hyperparameters that it is to have."""
    with (
        claimed(folder) as claim,
        mirroring(claim, given, origin, allow_changes) as (mirror, given),
    ):
        if claim.record.is_stripped:
            raise ConfigError(
                f"{folder} has finished, and `prune --only` has deleted its last checkpoint, so it "
                "cannot go on. Fork one that is left, or train anew under another name."
            )
        values = claim.configure(given, allow_changes, origin)
        claim.begin_attempt(origin, ranks, versions)
        yield Lead(claim, read_settings(values), mirror, origin, allow_changes), values
