"""Which endings deserve another start, here or on Slurm, and how such starts are counted."""

import signal
from collections.abc import Collection

from runmgr.config.settings import Settings
from runmgr.errors import EXIT_STOPPED, ConfigError, RunBusyError
from runmgr.store import catalog
from runmgr.store.paths import RunFolder
from runmgr.store.record import AttemptRecord, Cause, Verdict

# In the environment of a process that something else will start again: `launch`, or Slurm.
SUPERVISED = "RUNMGR_SUPERVISED"
EXIT_MISTAKE = 2  # Of a ConfigError, and of argparse.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
# As a shell reports a process that a stop signal reached after it had a handler, or before.
STOP_STATUSES = {EXIT_STOPPED, *(128 + each for each in STOP_SIGNALS)}
EXIT_INTERRUPTED = 128 + signal.SIGINT
# A mistake under a launcher that hides the exit status; and another writer has taken the run.
_FINAL_ERRORS = (f"{ConfigError.__name__}:", f"{RunBusyError.__name__}:")


def is_worth_retrying(
    attempt: AttemptRecord | None, statuses: Collection[int | None], settings: Settings
) -> bool:
    """Whether a start that has gone wrong was a crash, a kill or a hang.

    `attempt` is None if it did not get as far as one. `statuses` are those of its processes.
    """
    if EXIT_MISTAKE in statuses or EXIT_INTERRUPTED in statuses:
        return False
    if attempt is None:
        return True
    if attempt.verdict == Verdict.INEXACT and settings.on_inexact == "stop":
        return False
    if str(attempt.reason).startswith(_FINAL_ERRORS):
        return False
    return attempt.ending != "stopped" and attempt.cause in (None, Cause.ERROR, Cause.HANG)


def progress(folder: RunFolder) -> list[int]:
    """The step and epoch of the latest checkpoint.

    Not its name: code that saves as it starts and then crashes would be started for ever.
    """
    entries = catalog.scan(folder).entries
    return [entries[-1].manifest.step, entries[-1].manifest.epoch] if entries else [0, 0]


def used_up(limit: int) -> str:
    return f"runmgr.retries is {limit}, and that many retries in a row saved no new checkpoint."
