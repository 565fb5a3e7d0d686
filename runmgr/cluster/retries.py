"""Which endings deserve another start, here or on Slurm, and how such starts are counted."""

import signal
from collections.abc import Collection

from runmgr.errors import EXIT_STOPPED, ConfigError, RunBusyError
from runmgr.store import catalog
from runmgr.store.paths import RunFolder
from runmgr.store.record import AttemptRecord, Cause, Verdict

# This variable is set for a process that `launch` or Slurm will start again if it fails.
SUPERVISED = "RUNMGR_SUPERVISED"
EXIT_MISTAKE = 2  # The exit status after a ConfigError, and after an error in argparse.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
# The status is ours if a stop signal was handled, and 128 + N if it came before the handler.
STOP_STATUSES = {EXIT_STOPPED, *(128 + each for each in STOP_SIGNALS)}
EXIT_INTERRUPTED = 128 + signal.SIGINT
# No retry helps after a user's mistake, or once another writer has taken the run. They are
# recognised by the recorded reason, as some launchers hide the exit status.
_FINAL_ERRORS = (f"{ConfigError.__name__}:", f"{RunBusyError.__name__}:")


def is_worth_retrying(attempt: AttemptRecord | None, statuses: Collection[int | None]) -> bool:
    """Whether a failed start was a crash, a kill or a hang.

    `attempt` is None if it failed before an attempt began. `statuses` are the exit statuses of its
    processes.
    """
    if EXIT_MISTAKE in statuses or EXIT_INTERRUPTED in statuses:
        return False
    if attempt is None:
        return True
    if attempt.verdict == Verdict.INEXACT and str(attempt.reason).startswith("CheckpointError:"):
        return False  # The resume was refused, and would be again.
    if str(attempt.reason).startswith(_FINAL_ERRORS):
        return False
    return attempt.ending != "stopped" and attempt.cause in (None, Cause.ERROR, Cause.HANG)


def progress(folder: RunFolder) -> list[int]:
    """The step and epoch of the latest checkpoint.

    The checkpoint's name would not do: code that saves as it starts and then crashes gets a new
    name each time, and would be retried for ever.
    """
    entries = catalog.scan(folder).entries
    return [entries[-1].manifest.step, entries[-1].manifest.epoch] if entries else [0, 0]


def used_up(limit: int) -> str:
    return f"runmgr.retries is {limit}, and that many retries in a row saved no new checkpoint."
