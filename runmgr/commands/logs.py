"""`logs`: what a run's attempts have printed."""

import codecs
import time
from collections.abc import Iterator

from runmgr.commands.reports import is_under_way
from runmgr.errors import RunError
from runmgr.messages import failing_to
from runmgr.store.paths import PathLike, find_run

_POLL_SECONDS = 0.2
_ASK_SLURM_SECONDS = 5.0


def logs(
    run: PathLike,
    *,
    follow: bool = False,
    rank: int = 0,
    slurm: bool = False,
    root: PathLike | None = None,
) -> Iterator[str]:
    """The output so far. With `follow`, also new output while the run is running or queued."""
    folder = find_run(run, root)
    path = folder.output(rank)
    # A job that failed before its attempt began has printed only to Slurm's log.
    if slurm or (not follow and not rank and not path.exists() and folder.job_log.exists()):
        path = folder.job_log
    if not follow and not path.exists():
        raise RunError(f"{folder} has no {path.name} yet.")
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    offset, next_check = 0, 0.0
    while True:
        if follow and time.monotonic() >= next_check:
            follow, next_check = is_under_way(folder), time.monotonic() + _ASK_SLURM_SECONDS
        if path.exists():
            with failing_to(f"read the log of {folder}"), open(path, "rb") as file:
                file.seek(offset)
                while piece := file.read(1 << 20):
                    offset += len(piece)
                    yield decoder.decode(piece)
        if not follow:
            return
        time.sleep(_POLL_SECONDS)
