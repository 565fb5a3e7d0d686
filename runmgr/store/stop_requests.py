"""The files by which `runmgr stop` reaches a run on any host.

Each names its addressee, so one that is left behind cannot stop a later attempt.
"""

from pathlib import Path

from runmgr.store.paths import RunFolder


def launcher_lease(folder: RunFolder) -> Path:
    """Held by a `launch` that starts other processes, also while none of them holds the run."""
    return folder.path / ".launcher"


def no_restart(folder: RunFolder, attempt: int) -> Path:
    """Says that the attempt with this number is not to be started again, however it ends."""
    return folder.stop_request(f"attempt{attempt}")
