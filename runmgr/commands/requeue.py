"""`requeue`: the last line of a batch script, which decides whether the job comes back."""

import functools
import os
from contextlib import suppress
from itertools import takewhile

from runmgr.cluster import retries, slurm
from runmgr.config.settings import Settings, read_settings
from runmgr.errors import ConfigError, RunError
from runmgr.messages import notice
from runmgr.store import catalog, provenance
from runmgr.store.paths import PathLike, RunFolder, all_runs, existing_run, runs_root
from runmgr.store.record import Cause, read_record, trained_in
from runmgr.store.snapshot import read_snapshot
from runmgr.store.stop_requests import no_restart

_PATIENCE = 1800.0  # Seconds to retry a silent controller. Giving up ends the chain of jobs.


def requeue(
    run: PathLike | None = None,
    *,
    status: int | None = None,
    if_out_of_time: bool = False,
    root: PathLike | None = None,
) -> bool:
    """Requeue this job if its run was interrupted, or has crashed and has `retries` left.

    `status` is the exit status of its tasks. `run` defaults to the run that this job last worked
    on. Returns whether the job was requeued.
    """
    if not (job := provenance.job_id()):
        raise ConfigError(
            "`runmgr requeue` belongs in a batch script; there is no SLURM_JOB_ID here."
        )
    start = _Start(job, existing_run(run, root) if run else _run_of(job, root), status, not run)
    if not (start.is_interrupted(is_cut_off=True) or start.has_crashed()):
        return False

    # Asked anew before each try: a requeue whose answer was lost may have been carried out.
    def decide() -> bool:
        state = slurm.states([job]).get(job)
        is_cut_off = slurm.is_cut_off(job, state)
        is_running = state is not None and state.state == "RUNNING"
        # In any other state the job was cancelled, which a requeue would undo, or Slurm is already
        # requeueing it.
        if not (is_cut_off or (is_running and not if_out_of_time)) or start.was_asked_to_stop():
            return False
        if start.is_interrupted(is_cut_off):
            is_due = start.may_go_on
        else:
            is_due = start.has_crashed() and start.may_retry
        if is_due:
            slurm.requeue(job)
        return is_due

    return slurm.patiently(decide, _PATIENCE)


def _run_of(job: str, root: PathLike | None) -> RunFolder | None:
    latest: list[tuple[str, bool, str]] = []
    for name, folder in all_runs(root).items():
        with suppress(RunError):
            attempts = read_record(trained_in(folder)).attempts
            if attempts and attempts[-1].job == job:
                latest.append((attempts[-1].started, attempts[-1].ending != "finished", name))
    return RunFolder(runs_root(root) / max(latest)[2]) if latest else None


def _settings(folder: RunFolder | None) -> Settings:
    return read_settings((folder and read_snapshot(folder)) or {})


class _Start:
    """What has become of the run in this start of the job, and whether another is allowed."""

    def __init__(
        self, job: str, folder: RunFolder | None, status: int | None, may_be_sweep: bool
    ) -> None:
        self._job = job
        self._folder = folder
        self._status = status
        self._may_be_sweep = may_be_sweep
        self._trained = folder and trained_in(folder)
        self._attempts = read_record(self._trained).attempts if self._trained else []
        self._starts = provenance.restart_count() + 1
        this = job, provenance.restart_count()
        # Several, if `launch` has retried by itself in a batch script of the user's own.
        self._own = [each for each in self._attempts if (each.job, each.restart) == this]
        self._attempt = self._own[-1] if self._own and self._own[-1] is self._attempts[-1] else None
        script = folder and read_record(folder).script
        self._has_code_left = bool(script and not script.has_returned)  # After `with run:`.

    def is_interrupted(self, is_cut_off: bool) -> bool:
        """Whether the run was stopped from outside, and has more to do.

        `is_cut_off` says that Slurm is ending the job, at its time limit or to preempt it.
        """
        attempt, is_signalled = self._attempt, self._status in retries.STOP_STATUSES
        if not (attempt and attempt.ending):
            return is_cut_off or is_signalled
        # Not by the exit status: torchrun exits 1 after a signal, whatever its workers did.
        if attempt.ending == "stopped":
            return attempt.cause == Cause.SIGNAL
        if attempt.ending == "failed":
            return is_cut_off and self._is_worth_retrying()
        is_late = attempt.cause == Cause.SIGNAL or (not attempt.cause and is_signalled)
        if self._has_code_left:
            return is_late or (is_cut_off and not attempt.cause)
        return self._may_be_sweep and is_late  # The signal came between two runs.

    def has_crashed(self) -> bool:
        """Whether the run crashed, was killed or hung, and has the setting `retries`."""
        attempt = self._attempt
        if attempt and attempt.ending != "finished":
            is_unfinished = True
        else:
            is_unfinished = bool(self._status) and (not attempt or self._has_code_left)
        return is_unfinished and _settings(self._folder).retries > 0 and self._is_worth_retrying()

    def _is_worth_retrying(self) -> bool:
        return retries.is_worth_retrying(self._attempt, [self._status])

    def was_asked_to_stop(self) -> bool:
        if not (self._trained and self._attempts and self._attempts[-1].job == self._job):
            return False
        return os.path.exists(no_restart(self._trained, len(self._attempts)))

    @functools.cached_property
    def may_go_on(self) -> bool:
        """False once `max_stalls` starts in a row, this one included, have saved nothing."""
        seen = self._seen()
        stalls = self._starts - (seen.since_restart if self._remember(seen) else 0)
        if stalls >= _settings(self._folder).slurm.max_stalls:
            cause = f"{stalls} attempts in a row saved no checkpoint"
            notice(f"{cause}, so job {self._job} is not requeued")
            return False
        notice(f"requeueing job {self._job}")
        return True

    @functools.cached_property
    def may_retry(self) -> bool:
        assert self._trained
        seen, reached = self._seen(), retries.progress(self._trained)
        used = seen.retries if seen.reached and reached <= seen.reached else 0
        used += len(list(takewhile(lambda each: not each.has_saved, reversed(self._own[1:]))))
        limit = _settings(self._folder).retries
        # A crash counts towards `retries`, not towards `max_stalls`.
        since = min(seen.since_restart + 1, self._starts)
        seen = seen._replace(since_restart=since, reached=reached, retries=used + 1)
        if used < limit and not self._remember(seen):
            used = self._starts - 1
        if used >= limit:
            notice(f"job {self._job} is not requeued. {retries.used_up(limit)}")
            return False
        notice(f"requeueing job {self._job} after a failure (retry {used + 1} of {limit})")
        return True

    def _seen(self) -> slurm.Job:
        """`slurm.json`, brought up to date."""
        if not (self._folder and self._trained):
            return slurm.Job(self._job)
        entries = catalog.scan(self._trained).entries
        latest = entries[-1].path.name if entries else None
        seen = slurm.read_job(self._folder)
        if seen is None or slurm.local_id(seen.id) != self._job:
            seen = slurm.Job(self._job)
        if seen.checkpoint != latest:
            return seen._replace(checkpoint=latest, since_restart=self._starts if latest else 0)
        return seen

    def _remember(self, seen: slurm.Job) -> bool:
        """Write `slurm.json`, and return whether that worked.

        If it fails, as on a full disk, the caller counts every start. Otherwise the job would be
        requeued for ever.
        """
        with suppress(OSError):
            if self._folder:
                if seen != slurm.read_job(self._folder):
                    slurm.write_job(self._folder, seen)
                return True
        return False
