"""Everything that runmgr raises."""

EXIT_STOPPED = 75  # EX_TEMPFAIL: try again later.


class RunError(Exception):
    """Something went wrong with a run. The message says where, what, and what to do."""


class ConfigError(RunError):
    """An experiment, override, setting or name is wrong."""


class CheckpointError(RunError):
    """State cannot be stored in a checkpoint, or does not fit the one being loaded."""


class Misfit(CheckpointError):
    """A value cannot be put back now. Code that has yet to run again may change that."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are not what was written."""


class NotFiniteError(RunError):
    """The weights hold NaN or infinity, and `on_nan` is `stop`."""


class RunBusyError(RunError):
    """Another process writes to this run."""


class RunWarning(UserWarning):
    """Training continues, but something needs the user's attention."""


class Stopped(SystemExit):
    """Raised from the loop once a stop request has been answered with a checkpoint."""

    def __init__(self, code: int = EXIT_STOPPED) -> None:
        super().__init__(code)
