"""Stop a PyTorch run anywhere; the same command finishes it with bit-identical weights."""

from typing import TYPE_CHECKING, Any

from runmgr import python_random as _python_random  # noqa: F401  It must see the state early.
from runmgr.checkpoint import Checkpoint
from runmgr.errors import (
    CheckpointError,
    ConfigError,
    DamagedCheckpointError,
    RunBusyError,
    RunError,
    RunWarning,
    Stopped,
)
from runmgr.run import Run
from runmgr.version import __version__ as __version__

if TYPE_CHECKING:
    from runmgr.commands.tables import ls, metrics
    from runmgr.solver import Solver

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "ConfigError",
    "DamagedCheckpointError",
    "Run",
    "RunBusyError",
    "RunError",
    "RunWarning",
    "Solver",
    "Stopped",
    "ls",
    "metrics",
]


def __getattr__(name: str) -> Any:
    # Solver needs torch, which reading a run must not import.
    if name == "Solver":
        from runmgr.solver import Solver

        return Solver
    if name in ("ls", "metrics"):
        from runmgr.commands import tables

        return getattr(tables, name)
    raise AttributeError(f"module 'runmgr' has no attribute {name!r}")
