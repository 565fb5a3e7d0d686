"""Which run a framework's Trainer works in."""

import os
from pathlib import Path
from typing import Any

from runmgr.config import hydra
from runmgr.run import Run, entered_runs
from runmgr.store import launcher
from runmgr.store.paths import PathLike
from runmgr.store.record import read_record
from runmgr.store.snapshot import read_snapshot

# For a launcher's run: the folder of the Trainer that took it.
_replaced: dict[str, str | None] = {}


def lasting(folder: PathLike | None) -> PathLike | None:
    """None for a folder that is a new one at every start, as Hydra's output folder is."""
    dated = (job := hydra.current_job()) and job.dated_output
    return None if dated and Path(folder or "").absolute().is_relative_to(dated) else folder


def chosen(run: Run | None, folder: PathLike | None, hparams: Any = None) -> Run:
    """The first of: the given run, the entered run, the launcher's run, and the run at `folder`.

    If `folder` is None too, it is the run that `Run()` names after the script.
    """
    if run or entered_runs():
        return run or entered_runs()[-1]
    launch, own = launcher.announced(), None if folder is None else os.path.abspath(folder)
    # A second Trainer with another folder, such as one that fine-tunes, is another run.
    is_launchers = launch and _replaced.setdefault(launch.path, own) == own
    return Run(None if is_launchers else folder, hparams)


def with_further(run: Run, values: dict[str, Any]) -> Run:
    """Add hyperparameters that earlier releases did not record, unless the run is theirs."""
    if run._given is not None and run not in entered_runs():
        stored = read_snapshot(run._folder) if read_record(run._folder).attempts else None
        run._given = {k: v for k, v in values.items() if stored is None or k in stored} | run._given
    return run


def is_rehearsal() -> bool:
    """Whether this is a rehearsal, in which a Trainer must write only inside the run's folder."""
    launch = launcher.announced()
    return bool(launch and launch.is_rehearsal)
