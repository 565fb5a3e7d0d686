"""The files that the user's code has put into a run's folder, such as predictions."""

import os
from contextlib import suppress
from pathlib import Path

from runmgr.config.experiment import entry_file
from runmgr.store.paths import RunFolder
from runmgr.store.record import RunRecord

_OURS = frozenset(
    "annotations checkpoints code hparams.yaml job.sbatch logs metrics.jsonl "  # noqa: SIM905
    "outputs.jsonl run.json slurm.json tensorboard wandb".split()
)


def is_name(name: str) -> bool:
    """Whether such a file may have this path within the folder. A hidden one may hold a secret."""
    parts = name.split("/")
    is_plain = all(part and part[0] != "." and "\0" not in part for part in parts)
    return is_plain and parts[0] not in _OURS and parts[-1] != "run.json"


def holds_the_project(folder: RunFolder, record: RunRecord) -> bool:
    """As with `Run(".")`. Its other files are then no results, but code and data."""
    places = Path.cwd(), entry_file(record.entry or ""), record.script and record.script.directory
    return any(
        Path(each).resolve().is_relative_to(folder.path.resolve()) for each in places if each
    )


def listing(folder: RunFolder, record: RunRecord) -> dict[str, os.stat_result]:
    """By their paths within the folder. Links are left out, and so are runs inside this one."""
    found, pending = {}, [] if holds_the_project(folder, record) else [""]
    while pending:
        prefix = pending.pop()
        with suppress(OSError):  # The code may be deleting them meanwhile.
            entries = list(os.scandir(folder.path / prefix))
            if prefix and any(entry.name == folder.record.name for entry in entries):
                continue
            for entry in entries:
                if is_name(name := prefix + entry.name):
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(f"{name}/")
                    elif entry.is_file(follow_symlinks=False):
                        with suppress(FileNotFoundError):
                            found[name] = entry.stat()
    return dict(sorted(found.items()))
