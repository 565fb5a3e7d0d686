"""Which run a framework's Trainer works in."""

import os
from typing import Any

from runmgr.run import Run, entered_runs
from runmgr.store import launcher
from runmgr.store.paths import PathLike

_replaced: dict[str, str | None] = {}  # For the launcher's run, the folder that it stands for.


def chosen(run: Run | None, folder: PathLike | None, hparams: Any = None) -> Run:
    """The given run; else the one that the code is inside, the launcher's, or that at `folder`.

    With no folder either, it is the one that `Run()` names after the script.
    """
    if run or entered_runs():
        return run or entered_runs()[-1]
    launch, own = launcher.announced(), None if folder is None else os.path.abspath(folder)
    # A second Trainer with another folder, such as one that fine-tunes, is another run.
    is_launchers = launch and _replaced.setdefault(launch.path, own) == own
    return Run(None if is_launchers else folder, hparams)


def is_rehearsal() -> bool:
    """If so, a Trainer should write nothing outside the run's folder."""
    launch = launcher.announced()
    return bool(launch and launch.is_rehearsal)
