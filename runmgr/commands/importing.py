"""`import`: another project's checkpoints as a run."""

import os
from pathlib import Path

from runmgr.errors import ConfigError
from runmgr.interchange.importers.history import write_history
from runmgr.run import Run
from runmgr.store.creation import creating
from runmgr.store.paths import PathLike, RunFolder, named_run
from runmgr.store.record import now
from runmgr.store.snapshot import write_snapshot


def import_run(source: PathLike, *, name: str, root: PathLike | None = None) -> Run:
    """Make a run from a checkpoint file or a folder of them. They are only read, never executed."""
    folder = named_run(name, root)
    if not os.path.exists(source):
        raise ConfigError(f"There is no file or folder {source}.")
    if RunFolder(source).exists():
        raise ConfigError(
            f"{source} is a run already. To start a new run from it, use `runmgr fork`."
        )
    with creating(folder) as (draft, record):
        values, format, left_out = write_history(Path(source), draft, record.id or "")
        write_snapshot(draft, values)
        origin = {"kind": "import", "source": os.path.abspath(source), "format": format}
        record.lineage.append(origin | {"left_out": left_out, "time": now()})
    return Run(folder.path)
