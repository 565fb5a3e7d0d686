"""`requeue`: the last line of a batch script, which decides whether the job comes back."""

import signal
from contextlib import suppress

from runmgr.cluster import slurm
from runmgr.config.settings import read_settings
from runmgr.errors import EXIT_STOPPED, ConfigError, RunError
from runmgr.messages import notice
from runmgr.store import catalog, provenance
from runmgr.store.paths import PathLike, RunFolder, all_runs, existing_run, runs_root
from runmgr.store.record import AttemptRecord, Cause, read_record
from runmgr.store.snapshot import read_snapshot

# How a task ends that a stop signal reached before it had a handler, or after.
_SIGNALLED = {
    EXIT_STOPPED,
    *(128 + each for each in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)),
}


def requeue(
    run: PathLike | None = None,
    *,
    status: int | None = None,
    if_out_of_time: bool = False,
    root: PathLike | None = None,
) -> bool:
    """Requeue this job if its run was interrupted. `status` is the exit status of its tasks.

    Without `run`, it is the one that this job last worked on. Returns whether it did.
    """
    if not (job := provenance.job_id()):
        raise ConfigError(
            "`runmgr requeue` belongs in a batch script; there is no SLURM_JOB_ID here."
        )
    folder = existing_run(run, root) if run else _run_of(job, root)
    attempt = _own_attempt(folder, job) if folder else None
    state = slurm.states([job]).get(job)
    is_out_of_time = state == ("COMPLETING", "TimeLimit")
    if if_out_of_time and not is_out_of_time:
        return False

    if attempt and attempt.ending:
        # Not the exit status: torchrun exits 1 after a signal, whatever its workers did.
        is_interrupted = attempt.ending == "stopped" and attempt.cause == Cause.SIGNAL
        is_interrupted |= attempt.ending == "failed" and is_out_of_time
        # In a sweep, the signal may have come between two runs.
        is_late = attempt.cause == Cause.SIGNAL or (not attempt.cause and status in _SIGNALLED)
        is_interrupted |= attempt.ending == "finished" and not run and is_late
    else:
        is_interrupted = is_out_of_time or status in _SIGNALLED
    # Otherwise it was cancelled, which a requeue would undo, or Slurm is requeueing it itself.
    if not is_interrupted or not (is_out_of_time or (state and state.state == "RUNNING")):
        return False

    limit = read_settings((folder and read_snapshot(folder)) or {}).slurm.max_stalls
    if (stalls := _stalls(folder, job)) >= limit:
        notice(f"{stalls} attempts in a row saved no checkpoint, so job {job} is not requeued")
        return False
    notice(f"requeueing job {job}")
    slurm.requeue(job)
    return True


def _run_of(job: str, root: PathLike | None) -> RunFolder | None:
    latest: list[tuple[str, bool, str]] = []
    for name, folder in all_runs(root).items():
        with suppress(RunError):
            attempts = read_record(folder).attempts
            if attempts and attempts[-1].job == job:
                latest.append((attempts[-1].started, attempts[-1].ending != "finished", name))
    return RunFolder(runs_root(root) / max(latest)[2]) if latest else None


def _own_attempt(folder: RunFolder, job: str) -> AttemptRecord | None:
    attempts = read_record(folder).attempts
    is_own = attempts and (attempts[-1].job, attempts[-1].restart) == (
        job,
        provenance.restart_count(),
    )
    return attempts[-1] if is_own else None


def _stalls(folder: RunFolder | None, job: str) -> int:
    """Starts of this job in a row, this one included, that have saved nothing."""
    starts = provenance.restart_count() + 1
    if folder is None:
        return starts
    entries = catalog.scan(folder).entries
    latest = entries[-1].path.name if entries else None
    seen = slurm.read_job(folder)
    if seen is None or seen.id != job or seen.checkpoint != latest:
        seen = slurm.Job(job, latest, starts if latest else 0)
        with suppress(OSError):
            slurm.write_job(folder, seen)
    return starts - seen.since_restart
