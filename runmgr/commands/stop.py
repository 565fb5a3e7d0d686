"""`stop`: save, end, and do not come back."""

import os
import shlex
import time
from contextlib import suppress
from pathlib import Path

from runmgr.cluster import slurm
from runmgr.errors import RunError
from runmgr.messages import failing_to, notice
from runmgr.store import lease
from runmgr.store.paths import PathLike, RunFolder, find_run
from runmgr.store.record import Cause, read_record, trained_in
from runmgr.store.stop_requests import launcher_lease, no_restart

_PATIENCE = 45.0  # Seconds in which a run must end, or be seen to write a checkpoint.


def stop(run: PathLike, *, root: PathLike | None = None) -> bool:
    """Returns once the run has saved and ended; False if it was neither running nor queued.

    If the run does not answer, this raises a RunError, and the request stays in force.
    """
    folder = find_run(run, root)
    was_running = _ask_and_wait(folder)

    # Cancel only a job from `submit`. One that the user started may be their shell, or have other
    # work to do.
    job = slurm.read_job(folder)
    if job and (_last_ran_in(folder, job) or not was_running):
        return slurm.patiently(lambda: _cancel(folder, job.id), slurm.PATIENCE) or was_running
    return was_running


def _last_ran_in(folder: RunFolder, job: slurm.Job) -> bool:
    attempts = read_record(trained_in(folder)).attempts
    return bool(attempts) and attempts[-1].job == slurm.local_id(job.id)


def _cancel(folder: RunFolder, job: str) -> bool:
    if not (state := slurm.states([job]).get(job)):
        return False
    if state.state == "RUNNING":  # It may be about to requeue itself, which would revive it.
        _forbid_restart(trained_in(folder))
    slurm.cancel(job)
    return True


def _forbid_restart(folder: RunFolder) -> list[Path]:
    attempts = read_record(folder).attempts
    if not attempts or attempts[-1].cause == Cause.REQUEST:
        return []
    with failing_to(f"ask {folder} to stop"):
        (mark := no_restart(folder, len(attempts))).touch()
    return [mark]


def _ask_and_wait(folder: RunFolder) -> bool:
    """Returns whether anything was running."""
    # Files rather than a signal: they reach any host, and no kill follows after 30 seconds.
    requests: set[Path] = set()
    marks: set[Path] = set()
    written, deadline = 0, time.monotonic() + _PATIENCE
    while True:
        trained = trained_in(folder)
        launcher = lease.sure_holder(launcher_lease(folder))
        writer = lease.sure_holder(trained.lease)
        if not (holder := writer or launcher):
            break
        if writer:  # First, as the attempt may crash or hang before it sees the request.
            marks.update(_forbid_restart(trained))
        for place, each in ((folder, launcher), (trained, writer)):
            if each and (request := place.stop_request(each.token)) not in requests:
                with failing_to(f"ask {folder} to stop"):
                    request.touch()
                requests.add(request)
                if each is holder:
                    notice(f"waiting for {holder} to save")
        if written != (written := _bytes_being_written(trained)):
            deadline = time.monotonic() + _PATIENCE
        if time.monotonic() > deadline:
            raise _no_answer(folder, holder)
        time.sleep(0.2)

    # If the lease is still there, its holder may yet wake and must find the request.
    if not os.path.exists(trained.lease):
        attempts = read_record(trained).attempts
        is_answered = attempts and attempts[-1].cause == Cause.REQUEST
        for path in requests | marks if is_answered else requests:
            with suppress(OSError):
                path.unlink()
    return bool(requests)


def _bytes_being_written(folder: RunFolder) -> int:
    total = 0
    with suppress(OSError):  # They are renamed as we look.
        for path in folder.checkpoints.glob(".*/**/*"):
            total += path.stat().st_size
    return total


def _no_answer(folder: RunFolder, holder: lease.LeaseHolder) -> RunError:
    if (job := slurm.read_job(folder)) and _last_ran_in(folder, job):
        way = shlex.join(slurm.cancel_command(job.id))
    else:
        way = f"kill -KILL {holder.pid}  (on {holder.whereabouts()})"
    return RunError(
        f"{folder} has not stopped after {_PATIENCE:g} s: {holder} is in a long step or save, or "
        "it hangs. The request stays in force: the run will save and end as soon as it can, and "
        "will not be retried.\n"
        f"To wait some more:  runmgr stop {folder.argument()}\n"
        f"To end it now, and lose the steps since its last checkpoint:  {way}"
    )
