"""`stop`: save, end, and do not come back."""

import time

from runmgr.cluster import slurm
from runmgr.messages import failing_to, notice
from runmgr.store import lease
from runmgr.store.paths import PathLike, find_run
from runmgr.store.record import read_record


def stop(run: PathLike, *, root: PathLike | None = None) -> bool:
    """Returns once the run has saved and ended; False if it was neither running nor queued."""
    folder = find_run(run, root)
    if holder := lease.live_holder(folder.lease):
        # A file rather than a signal: it reaches any host, and no kill follows after 30 seconds.
        request = folder.stop_request(holder.token)
        with failing_to(f"ask {folder} to stop"):
            request.touch()
        notice(f"waiting for {holder} to save")
        while lease.live_holder(folder.lease) == holder:
            time.sleep(0.1)
        request.unlink(missing_ok=True)

    # Only a job of `submit`: one that the user started may be their shell, or have other work.
    job = slurm.read_job(folder)
    if (
        job
        and (not holder or read_record(folder).attempts[-1].job == job.id)
        and job.id in slurm.states([job.id])
    ):
        slurm.cancel(job.id)
        return True
    return holder is not None
